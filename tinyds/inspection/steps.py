"""From a step of a run to the text that it trained on, and from a text to its steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.inspection.facts import decoder_of
from tinyds.inspection.history import DataEra, DataSource, all_eras, own_era
from tinyds.runs.checkpoint import STATE, Checkpoint
from tinyds.runs.data_record import DataRecord
from tinyds.runs.directory import CheckpointDirectory, newest_before
from tinyds.runs.locate import run_of
from tinyds.runs.run_folder import RunFolder
from tinyds.storage.urls import is_storage_url, location_of
from tinyds.tokenization.byte_level import without_cut_characters
from tinyds.tokenization.chat import marks


class Sample(NamedTuple):
    source: DataSource
    window: int
    tokens: np.ndarray  # its inputs, and one more as the last target


@dataclass(frozen=True)
class TracedRun:
    path: Path  # a run, or a checkpoint or the final model of one
    run: RunFolder | None
    record: DataRecord
    step: int  # that it has reached

    @classmethod
    def at(cls, path: Path) -> "TracedRun":
        run = RunFolder(path) if RunFolder(path).is_run else run_of(str(path))
        record = run.data_record() if run else None
        if (path / STATE).is_file():
            state = Checkpoint(path).state()
            return cls(path, run, record or DataRecord.of(state), state.progress.step)
        if run is None:
            raise UserError(f"{path} is not a run folder or a checkpoint, so it has no steps. Give one of those.")
        if record is None:
            raise UserError(f"{path} has no checkpoint, and no other record of its data. Train it until it saves.")
        return cls(path, run, record, max(run.status().step, record.position.step))

    def era_of(self, step: int) -> DataEra:
        if not 1 <= step <= self.record.max_steps:
            raise UserError(f"{self.path} has no step {step:,}. Its steps are 1 to {self.record.max_steps:,}.")
        if step > self.record.position.step:
            return own_era(self.record)
        return next(era for era in all_eras(self.record) if step <= era.last_step)

    def model_for(self, step: int) -> tuple[str, int]:
        """Where a model is, and its step: the one that was named, else the newest before `step`, else the oldest."""
        if (self.path / STATE).is_file() or self.run is None:
            return location_of(self.path), self.step
        places = self._inherited_checkpoints() | _by_step(self.run.checkpoints)
        finished_at = self.run.finished_at()
        if finished_at and (not places or self.path.resolve() == self.run.final.resolve()):
            return location_of(self.run.final), finished_at
        if not places:
            raise UserError(f"{self.path} has no checkpoint yet, so its samples cannot be ranked. Leave out --rank.")
        chosen = newest_before(list(places), step) or min(places)
        return places[chosen], chosen

    def _inherited_checkpoints(self) -> dict[int, str]:
        """Each one that it is a branch of, and the earlier ones beside that."""
        places = {}
        for ancestor in self.record.lineage:
            path = Path(self.record.working_directory, ancestor.checkpoint)
            if is_storage_url(ancestor.checkpoint):
                places[ancestor.step] = ancestor.checkpoint
            elif (path / STATE).is_file():
                beside_it = _by_step(CheckpointDirectory(path.parent)) if run_of(str(path)) else {}
                places |= {step: place for step, place in beside_it.items() if step < ancestor.step}
                places[ancestor.step] = location_of(path)
        return places


def _by_step(checkpoints: CheckpointDirectory) -> dict[int, str]:
    return {step: location_of(checkpoints.at(step).path) for step in checkpoints.steps()}


def samples_of(era: DataEra, step: int) -> list[Sample]:
    return [
        Sample(source, window, source.stream.window(window, era.seq_len)) for source, window in era.samples_of(step)
    ]


def describe_step(traced: TracedRun, era: DataEra, step: int, samples: list[Sample]) -> dict[str, Any]:
    decoders = {source.name: decoder_of(source.stream.folder) for source in era.sources}
    described = []
    for row, (source, window, tokens) in enumerate(samples):
        decoder, folder = decoders[source.name], source.stream.folder
        facts: dict[str, Any] = {"row": row, "source": source.name, "first_token": window * era.seq_len}
        if folder.is_chat:
            conversations = marks.decoded_conversations(tokens[: era.seq_len], decoder)
            ids = marks.ids_of(np.concatenate(marks.conversations_in(tokens[: era.seq_len]))).tolist()
            facts |= {"conversations": conversations, "pairs": folder.has_pairs}
        else:
            ids = without_cut_characters(tokens.tolist(), decoder)
        described.append(facts | {"text": decoder.decode(ids, skip_special_tokens=False)})
    return {
        "path": str(traced.path),
        "step": step,
        "reached": step <= traced.step,
        "left_out": step in traced.record.left_out_steps,
        "samples": described,
    }


def find_text(traced: TracedRun, text: str, observer: Observer) -> dict[str, Any]:
    """The steps so far that had the text in their batch. Those that made no update are listed apart."""
    from tinyds.inspection.search import TextSearch

    try:
        eras = all_eras(traced.record)
    except UserError as error:
        eras = [own_era(traced.record)]  # which raises again if the fault is in its own data
        observer.warn(f"only this branch's own steps are searched: {error}")
    # A source that several eras cut alike is searched once.
    uses: dict[tuple[str, int], list[tuple[DataEra, int]]] = {}
    for era in eras:
        for number, source in enumerate(era.sources):
            uses.setdefault((source.fingerprint, era.seq_len), []).append((era, number))

    steps: set[int] = set()
    is_in_the_data = False
    for its_uses in uses.values():
        era, number = its_uses[0]
        source = era.sources[number]
        search = TextSearch(decoder_of(source.stream.folder), text)
        samples = source.stream.samples(era.seq_len)
        for window in search.windows_in(source.stream, era.seq_len, observer):
            is_in_the_data = True
            if window >= samples:  # the tail, which no step gets
                continue
            for each, its_number in its_uses:
                steps.update(each.steps_with(its_number, window, traced.step))
    left_out = steps.intersection(traced.record.left_out_steps)
    return {
        "path": str(traced.path),
        "from_step": eras[0].position.step + 1,
        "up_to_step": traced.step,
        "in_the_data": is_in_the_data,
        "steps": sorted(steps - left_out),
        "left_out_steps": sorted(left_out),
    }
