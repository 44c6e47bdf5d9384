"""What training tells a tracker, what the run folder remembers of it, and the interface to its client."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

Ending = Literal["finished", "paused", "failed"]
Row = tuple[int, dict[str, float]]  # a step and its scalars, by tag


class Deadlines(BaseModel):
    call_seconds: float = 20.0  # a client that takes longer over one call counts as hanging
    exit_seconds: float = 30.0  # for all that is left to send when training ends


class RunDescription(BaseModel):
    name: str  # for a tracked run that is given no other
    given_name: str | None
    folder: Path  # for the cursors, and the clients' own files
    metrics: Path
    resumed_at: int
    has_checkpoint: bool  # of its own
    steps: int
    recipe: str  # a digest of the settings that decide the loss at each step
    hyperparameters: dict[str, Any]
    config_text: str


class TrackerCursor(BaseModel):
    """Which tracked run a run folder logs to, and how far it has got. It holds no address and no credential."""

    id: str | None = None
    project: str | None = None
    entity: str | None = None
    recipe: str = ""
    step: int = -1  # the last that was sent
    tags: list[str] = []  # that were sent for that step. The last step's evaluation comes after its other figures
    ended_as: str | None = None  # once the tracker has all that the last command logged, and its ending

    def lacks(self, step: int, tag: str) -> bool:
        """Whether this is yet to be sent."""
        return step > self.step or (step == self.step and tag not in self.tags)

    def advance(self, step: int, tags: list[str]) -> None:
        self.tags = self.tags + tags if step == self.step else tags
        self.step = step

    def rewind(self, step: int) -> None:
        """Count the steps after `step` as not sent."""
        if step < self.step:
            self.step, self.tags = step + 1, []


def has_whole_log(folder: Path, tracker: str, ending: Ending) -> bool:
    try:
        cursor = TrackerCursor.model_validate_json((folder / f"{tracker}.json").read_bytes())
    except (OSError, ValueError):
        return False
    return cursor.ended_as == ending


class TrackerClient(ABC):
    """A tracker's library. Any method may raise, or never return."""

    def __init__(self, run: RunDescription) -> None:
        self.run = run

    @abstractmethod
    def open(self, cursor: TrackerCursor) -> None:
        """Continue the cursor's tracked run or start one, and make the cursor say what the tracker holds."""

    @abstractmethod
    def describe(self) -> None:
        """Log the hyperparameters and the config."""

    @abstractmethod
    def scalars(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def samples(self, step: int, texts: Sequence[str]) -> None:
        """Log a step's samples. They come before its scalars."""

    @abstractmethod
    def finish(self, ending: Ending) -> None: ...
