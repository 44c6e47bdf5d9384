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
from tinyds.runs.directory import newest_before
from tinyds.runs.locate import run_of
from tinyds.runs.run_folder import RunFolder
from tinyds.storage.urls import is_storage_url, location_of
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

    def checkpoint_for(self, step: int) -> str:
        """The checkpoint that was named. Else the newest that has not trained on the step, or else the oldest."""
        if (self.path / STATE).is_file() or self.run is None:
            return location_of(self.path)
        places = {
            ancestor.step: ancestor.checkpoint
            for ancestor in self.record.lineage
            if is_storage_url(ancestor.checkpoint) or Path(ancestor.checkpoint, STATE).is_file()
        }
        places |= {saved: location_of(self.run.checkpoints.at(saved).path) for saved in self.run.checkpoints.steps()}
        if not places and self.run.finished_at():
            return location_of(self.run.final)
        if not places:
            raise UserError(f"{self.path} has no checkpoint yet, so its samples cannot be ranked. Leave out --rank.")
        return places[newest_before(list(places), step) or min(places)]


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
            ids = marks.ids_of(np.concatenate(marks.conversations_in(tokens[: era.seq_len])))
            facts |= {"conversations": conversations, "pairs": folder.has_pairs}
        else:
            ids = tokens
        described.append(facts | {"text": decoder.decode(ids.tolist(), skip_special_tokens=False)})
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

    eras = all_eras(traced.record)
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
        for window in search.windows_in(source.stream, era.seq_len, observer):
            is_in_the_data = True
            for each, its_number in its_uses:
                steps.update(each.steps_with(its_number, window, traced.step))
    left_out = steps.intersection(traced.record.left_out_steps)
    return {
        "path": str(traced.path),
        "up_to_step": traced.step,
        "in_the_data": is_in_the_data,
        "steps": sorted(steps - left_out),
        "left_out_steps": sorted(left_out),
    }
