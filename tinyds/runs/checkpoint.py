"""A checkpoint and a final model: `transformers` folders in fp32, whose files are listed in checksums.sha256.

A checkpoint also has the optimizer's state and the trainer's. `sha256sum -c` reads the list.
"""

import contextlib
import fnmatch
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from tinyds import migrations
from tinyds.core.errors import TinydsError, UserError
from tinyds.core.files import flush_to_disk, inside, sha256_of, unused_path, write_files
from tinyds.runs.state import FORMAT_VERSION, TrainerState
from tinyds.storage.mirror import fetch_again, fetch_rest
from tinyds.storage.urls import url_of

DIVERGENCE = "divergence.json"  # in a final model that is from after one, so that a copy of it says so too
CHECKSUMS = "checksums.sha256"
_LINE = re.compile(r"([0-9a-f]{64})  ((?:\w+/)*[^/\\\x00-\x1f]+)\n")

STATE = "trainer_state.json"
OPTIMIZER_PREFIX = "optimizer"
TRAINED_PREFIX = "trained"  # in place of "model", so that transformers never takes a part of the weights for all

LAST_ENTRY = "config.json"
_WEIGHTS = "model*.safetensors*"
# People edit these on purpose, for example to add a chat template. A change to one is named, but stops nothing.
_EDITABLE = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")


WeightsWriter = Callable[
    [Path], dict[str, str]
]  # writes a whole model's weights in a folder, and gives their checksums


class Damaged(TinydsError):
    """A stored file is missing, or is not what was written."""


def checksums_file(checksums: Mapping[str, str], last: str) -> bytes:
    """The file's content. It ends with the entry `last`, so that a reader can tell if it was cut short."""
    names = sorted(checksums, key=lambda name: (name == last, name))
    return "".join(f"{checksums[name]}  {name}\n" for name in names).encode()


def parse_checksums(content: bytes, last: str) -> dict[str, str]:
    """Raises ValueError if the file is damaged."""
    lines = content.decode("utf-8", "replace").splitlines(keepends=True)
    entries = [match for line in lines if (match := _LINE.fullmatch(line))]
    if not entries or len(entries) < len(lines) or entries[-1][2] != last:
        raise ValueError(f"{CHECKSUMS} is damaged")
    return {entry[2]: entry[1] for entry in entries}


def read_checksums(folder: Path, last: str) -> dict[str, str]:
    try:
        return _read_checksums(folder, last)
    except Damaged:
        if not fetch_again(folder, CHECKSUMS):
            raise
    return _read_checksums(folder, last)


def _read_checksums(folder: Path, last: str) -> dict[str, str]:
    try:
        return parse_checksums(inside(folder, CHECKSUMS).read_bytes(), last)
    except FileNotFoundError:
        raise Damaged(f"{folder / CHECKSUMS} is missing") from None
    except ValueError:
        raise Damaged(f"{folder / CHECKSUMS} is damaged") from None


def fetch_missing(folder: Path, last: str) -> None:
    """If the folder stands for one in object storage, and is not all here, fetch the rest."""
    if url_of(folder):
        with contextlib.suppress(Damaged):
            if all(inside(folder, name).is_file() for name in read_checksums(folder, last)):
                return
        fetch_rest(folder)


def damage_to(folder: Path, name: str, checksum: str) -> str | None:
    """What is wrong with a file. One in object storage is fetched again first, as the fault may be in this copy."""
    problem = _damage_to(folder, name, checksum)
    if problem and fetch_again(folder, name):
        return _damage_to(folder, name, checksum)
    return problem


def _damage_to(folder: Path, name: str, checksum: str) -> str | None:
    if not (path := inside(folder, name)).is_file():
        return f"{path} is missing, though {CHECKSUMS} lists it"
    return None if sha256_of(path) == checksum else f"{path} does not match its entry in {CHECKSUMS}"


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    def state(self) -> TrainerState:
        """Read and verify the trainer state. That costs little, unlike verifying the tensors."""
        self._refuse_newer_format()
        if problem := damage_to(self.path, STATE, self._checksums()[STATE]):
            raise Damaged(problem)
        try:
            fields = json.loads((self.path / STATE).read_bytes())
            return TrainerState.model_validate(migrations.upgrade_trainer_state(fields))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{self.path / STATE} is not a trainer state") from error

    def damage(self, rank: int = 0, ranks: int = 1) -> list[str]:
        """Verify this rank's share of the files, and say what is wrong with them."""
        fetch_missing(self.path, last=STATE)
        try:
            self.state()
            share = sorted(self._checksums().items())[rank::ranks]
        except Damaged as error:
            return [str(error)]
        return [problem for name, checksum in share if (problem := damage_to(self.path, name, checksum))]

    def tensors(
        self, parameters: Collection[str], buffers: Collection[str] = ()
    ) -> Iterator[tuple[str, str | None, torch.Tensor]]:
        """Yield (parameter, moment or None, whole tensor) for each of `parameters`, and any of `buffers` that it has.

        Each tensor is memory-mapped, so a rank loads only the piece that it keeps.
        """
        unseen = set(parameters)
        files = [name for name in self._checksums() if name.endswith(".safetensors")]
        for name in sorted(files, key=_is_optimizers):  # the weights first, since a changed shape is explained there
            with safe_open(self.path / name, "pt") as file:
                keys = file.keys()
            for key in keys:
                parameter, moment = key, None
                if _is_optimizers(name):
                    parameter, _, moment = key.rpartition(".")
                if parameter in parameters or parameter in buffers:  # a tied layer's copy is not
                    with safe_open(self.path / name, "pt") as file:  # anew, to let go of the last tensor's pages
                        yield parameter, moment, file.get_tensor(key)
                if moment is None:
                    unseen.discard(parameter)
        if unseen:
            raise UserError(f"{self.path} has no {min(unseen)}. Resume with the transformers release that wrote it.")

    def model_checksums(self) -> dict[str, str]:
        """The checksums of the files that make up the model, without the state of its training."""
        checksums = self._checksums().items()
        return {name: each for name, each in checksums if name != STATE and not _is_optimizers(name)}

    def trained_files(self) -> list[Path]:
        """The files of weights, if the checkpoint holds only what trains."""
        return [
            self.path / name for name in self._checksums() if fnmatch.fnmatch(name, f"{TRAINED_PREFIX}*.safetensors")
        ]

    def trained_parameters(self) -> set[str]:
        """The parameters that the optimizer has state for."""
        names = set()
        for name in filter(_is_optimizers, self._checksums()):
            with safe_open(self.path / name, "pt") as file:
                names |= {key.rpartition(".")[0] for key in file.keys()}  # noqa: SIM118
        return names

    def copy_weights(self, folder: Path) -> dict[str, str]:
        """Copy the files of a whole model's weights, and return their checksums."""
        weights = {name: each for name, each in self.model_checksums().items() if fnmatch.fnmatch(name, _WEIGHTS)}
        for name in weights:
            shutil.copyfile(self.path / name, folder / name)
        return weights

    def set_aside(self) -> Path:
        """Rename a damaged checkpoint, so that it is kept but not used."""
        return self.path.rename(unused_path(self.path.with_suffix(".damaged")))

    def remove(self) -> None:
        """Delete the files that were written. If somebody has added others, the folder is renamed and kept."""
        names = [*self._checksums(), CHECKSUMS]
        pruned = self.path.rename(self.path.with_suffix(".pruned"))  # a half-deleted one must not look damaged
        for name in names:
            if (pruned / name).parent.resolve().is_relative_to(pruned.resolve()):
                (pruned / name).unlink(missing_ok=True)
        for folder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
            with contextlib.suppress(OSError):  # it holds something else
                (pruned / folder).rmdir()
        if any(pruned.iterdir()):
            pruned.rename(unused_path(self.path.with_suffix(".leftovers")))
        else:
            pruned.rmdir()

    def _checksums(self) -> dict[str, str]:
        return read_checksums(self.path, last=STATE)

    def _refuse_newer_format(self) -> None:
        try:
            version = json.loads(inside(self.path, STATE).read_bytes())["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            return  # the checksum will name it
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} is in format {version}, and this tinyds reads up to {FORMAT_VERSION}. Upgrade tinyds."
            )


def _is_optimizers(name: str) -> bool:
    return name.startswith(OPTIMIZER_PREFIX) and name.endswith(".safetensors")


class FinalModel:
    def __init__(self, path: Path, checkpoint: Checkpoint | None = None) -> None:
        """`checkpoint` is the one that it is a copy of. It vouches for a final model that has no checksums."""
        self.path = path
        self._checkpoint = checkpoint

    def verify(self) -> tuple[list[str], list[str]]:
        """Check every file. Returns the damage, and apart from that the changes to files that people edit."""
        fetch_missing(self.path, LAST_ENTRY)
        try:
            checksums = self._checksums()
        except Damaged as error:
            return [str(error)], []
        damage, edits = [], []
        for name, checksum in checksums.items():
            problem = damage_to(self.path, name, checksum)
            if problem and name in _EDITABLE and (self.path / name).is_file():
                edits.append(f"{self.path / name} has changed since the run wrote it")
            elif problem:
                damage.append(problem)
        return damage, edits

    def write(self, write_weights: WeightsWriter, metadata: Mapping[str, bytes], earlier_name: str) -> None:
        """Write the model. A different one that is there is renamed to `earlier_name`, and kept.

        `metadata` has the files other than the weights. They may be repaired versions of the checkpoint's own.
        """
        partial = self.path.with_name(".final.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        weights = write_weights(partial)
        checksums = weights | {name: hashlib.sha256(content).hexdigest() for name, content in metadata.items()}
        listing = checksums_file(checksums, LAST_ENTRY)
        if (self.path / CHECKSUMS).is_file() and (self.path / CHECKSUMS).read_bytes() == listing:
            damage, _ = self.verify()
            if not damage:
                shutil.rmtree(partial)
                return
        for name in weights:
            flush_to_disk(partial / name)
        write_files(partial, {**metadata, CHECKSUMS: listing})
        if self.path.is_dir():
            self._copy_added_files_to(partial)
        if self.path.exists() or self.path.is_symlink():
            self.path.rename(unused_path(self.path.with_name(earlier_name)))
        partial.rename(self.path)
        flush_to_disk(self.path)
        flush_to_disk(self.path.parent)

    def _copy_added_files_to(self, folder: Path) -> None:
        """Carry over the files that somebody added, such as notes."""
        for path in self.path.iterdir():
            is_ours = (folder / path.name).exists() or path.name == DIVERGENCE or fnmatch.fnmatch(path.name, _WEIGHTS)
            if path.is_file() and not is_ours:
                shutil.copy2(path, folder)

    def _checksums(self) -> dict[str, str]:
        if (self.path / CHECKSUMS).exists():
            return read_checksums(self.path, LAST_ENTRY)
        try:
            return self._checkpoint.model_checksums() if self._checkpoint else {}
        except Damaged:  # the checkpoint is gone
            return {}
