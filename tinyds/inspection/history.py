"""Which sample each step of a run got, and which steps got a sample. Both follow from the order, with no log."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tinyds.core.errors import UserError
from tinyds.data.manifest import MANIFEST
from tinyds.data.order import DataPosition, SampleOrder
from tinyds.data.packed import PackedFolder, TokenStream, shares_of
from tinyds.runs.data_record import DataRecord
from tinyds.storage.urls import is_storage_url


class DataSource(NamedTuple):
    name: str  # as data.path gave it
    weight: float
    stream: TokenStream

    @property
    def fingerprint(self) -> str:
        return self.stream.folder.manifest.fingerprint


class DataEra:
    """The steps that one run took on its own data: those after `position`, up to `last_step`."""

    def __init__(
        self,
        sources: list[DataSource],
        seed: int,
        position: DataPosition,
        seq_len: int,
        batch_size: int,
        last_step: int,
    ) -> None:
        self.sources = sources
        self.position = position
        self.seq_len = seq_len
        self.batch_size = batch_size
        self.last_step = last_step
        self.mixture = [(source.fingerprint, source.weight) for source in sources]
        sizes = [source.stream.samples(seq_len) for source in sources]
        starts = list(position.starts(self.mixture, seq_len).values())
        self._order = SampleOrder(sizes, [source.weight for source in sources], seed, starts)

    def samples_of(self, step: int) -> Iterator[tuple[DataSource, int]]:
        """Yield each sample's source and its window there, in the order of the batch."""
        first = self.position.first_sample_of(step, self.batch_size)
        for number in range(first, first + self.batch_size):
            source, window = self._order[number]
            yield self.sources[source], window

    def steps_with(self, source: int, window: int, up_to_step: int) -> Iterator[int]:
        end = self.position.first_sample_of(min(up_to_step, self.last_step) + 1, self.batch_size)
        for number in self._order.numbers_of(source, window, range(self.position.sample, end)):
            yield self.position.step + 1 + (number - self.position.sample) // self.batch_size

    def position_for(self, sources: list[DataSource], seq_len: int) -> DataPosition:
        """Where a branch starts that goes on from the last step, with these sources."""
        position = self.position.at(self.last_step, self.batch_size, self.seq_len)
        is_same = _identity(sources) == _identity(self.sources) and seq_len == self.seq_len
        return position if is_same else position.leaving(self.mixture, self.seq_len)


def own_era(record: DataRecord) -> DataEra:
    sources = _open(record.path, record)
    for source, fingerprint in zip(sources, record.fingerprints, strict=True):
        if source.fingerprint != fingerprint:
            raise UserError(
                f"{source.name} is not the data that this run trained on: it has been packed again since. Pack the "
                "same text with the same settings there."
            )
    return DataEra(sources, record.seed, record.position, record.seq_len, record.global_batch_size, record.max_steps)


def all_eras(record: DataRecord) -> list[DataEra]:
    """Those of the runs that it is a branch of, oldest first, and then its own. Those runs' folders are not needed."""
    own = own_era(record)
    has_kept_its_data = not record.position.sources  # a position lists sources only once they have changed
    eras: list[DataEra] = []
    for ancestor in record.lineage:
        sources = own.sources if has_kept_its_data else _open(ancestor.data, record)
        position = eras[-1].position_for(sources, ancestor.seq_len) if eras else DataPosition()
        eras.append(
            DataEra(sources, record.seed, position, ancestor.seq_len, ancestor.global_batch_size, ancestor.step)
        )
    if eras and eras[-1].position_for(own.sources, own.seq_len) != own.position:  # which has their fingerprints
        names = ", ".join(dict.fromkeys(source.name for era in eras for source in era.sources))
        raise UserError(
            f"the steps up to {own.position.step:,} were those of the run that this is a branch of, and their data "
            f"({names}) has been packed again since, so they cannot be traced."
        )
    return [*eras, own]


def _open(path: str | dict[str, float], record: DataRecord) -> list[DataSource]:
    weights = {path: 1.0} if isinstance(path, str) else path
    return [DataSource(name, weight, _folder(name, record).stream("train")) for name, weight in weights.items()]


def _folder(name: str, record: DataRecord) -> PackedFolder:
    """Look for a relative path from where the run was started, and then from here."""
    if is_storage_url(name):
        return PackedFolder(name)
    places = [folder / Path(name).expanduser() for folder in (Path(record.working_directory), Path())]
    folders = [PackedFolder(place) for place in places if (place / MANIFEST).is_file()]
    if not folders:
        raise UserError(f"the run trained on {name}, which is not there now. Put it back, or link to it from there.")
    return max(folders, key=lambda folder: folder.manifest.fingerprint in record.fingerprints)


def _identity(sources: list[DataSource]) -> list[tuple[str, float]]:
    shares = shares_of([source.weight for source in sources])
    return [(source.fingerprint, share) for source, share in zip(sources, shares, strict=True)]
