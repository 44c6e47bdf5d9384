"""A sweep's folder: its files, the record of its trials, and the result that `tinyds.sweep` returns."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tinyds.core.errors import UserError
from tinyds.core.files import write_text
from tinyds.core.locks import LockHeld, locked
from tinyds.core.options import option
from tinyds.sweeps.grid import Point

LOG = "train.log"  # in each trial's folder: what `tinyds train` would have printed


class TrialRecord(BaseModel):
    name: str  # of its folder
    point: Point
    settings: dict[str, Any]  # all of them as they were given, by `section.key`
    earlier_defaults: dict[str, Any] = {}  # those of the release that began the sweep, where this one has others


class SweepRecord(BaseModel):
    keys: list[str] = []  # all that any command has swept in this folder
    trials: list[TrialRecord] = []

    def point_of(self, trial: TrialRecord) -> Point:
        """A trial's value for each key, those that were first swept after it was trained included."""
        return {key: trial.settings.get(key) for key in self.keys}


class Failure(BaseModel):
    """The error that ended a trial. It is kept in the trial's folder, until that is tried again."""

    diverged: bool
    reason: str

    @staticmethod
    def file(run: Path) -> Path:
        return run / ".tinyds-failed"

    @classmethod
    def read(cls, run: Path) -> "Failure | None":
        try:
            return cls.model_validate_json(cls.file(run).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, run: Path) -> None:
        """Keep this failure, unless another rank's came first."""
        with contextlib.suppress(OSError), self.file(run).open("x", encoding="utf-8") as file:
            file.write(self.model_dump_json())


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.csv = path / "results.csv"
        self.plot = path / "results.png"
        self.scaling = path / "scaling.json"
        self._record = path / ".tinyds-sweep"

    @property
    def is_sweep(self) -> bool:
        return self._record.is_file()

    def record(self) -> SweepRecord:
        if not self.is_sweep:
            return SweepRecord()
        try:
            return SweepRecord.model_validate_json(self._record.read_bytes())
        except ValidationError as error:
            raise UserError(f"{self._record} is damaged. Delete it, and run the sweep's command again.") from error

    def write_record(self, record: SweepRecord) -> None:
        write_text(self._record, record.model_dump_json())

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and lock it for this command."""
        lock_file = self.path / ".tinyds-sweep-lock"
        taken = [path.name for path in (self.csv, self.plot, self.scaling) if path.exists()]
        if taken and not (self.is_sweep or lock_file.exists()):
            raise UserError(
                f"{self.path} is not a sweep's folder, and has its own {taken[0]}. Choose another {option('out')}."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        lock = contextlib.ExitStack()
        try:
            lock.enter_context(locked(lock_file))
        except LockHeld:
            raise UserError(
                f"another sweep is running in {self.path}. Stop it, or choose another {option('out')}."
            ) from None
        with lock:
            yield


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns.

    `rows` are those of results.csv, best first. It is `finished` once every trial has finished or diverged. `scaling`
    is scaling.json, for a sweep over size and training.max_flops.
    """

    folder: Path
    rows: list[dict[str, Any]]
    finished: bool
    scaling: dict[str, Any] | None = None
