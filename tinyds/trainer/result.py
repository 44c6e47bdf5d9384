"""What `tinyds.train` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.runs.metrics import read_metrics


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    `model` is the final model or, for a paused run, its checkpoint. `results` has a finished run's results files, under
    train, eval and test. `diverged` is whether the loss blew up and has not come back. `steps_trained` is by this call.
    """

    run: Path
    model: Path
    step: int
    finished: bool
    results: dict[str, dict[str, Any]]
    diverged: bool = False
    steps_trained: int = 0

    @property
    def trained(self) -> bool:
        """False if the run was already finished or paused, so that this call took no step."""
        return self.steps_trained > 0

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl up to `step`, those from before a resume included."""
        return [row for row in read_metrics(self.run / "metrics.jsonl") if row["step"] <= self.step]
