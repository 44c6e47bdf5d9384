"""What a sweep shows while its trials run: a line as each ends and, on a terminal, a bar for each that is running."""

import time
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from tinyds.core import console
from tinyds.runs.metrics import read_metrics
from tinyds.runs.run_folder import RunFolder
from tinyds.sweeps.folder import LOG
from tinyds.sweeps.grid import label_of
from tinyds.sweeps.rows import FAILED, FINISHED, UNFINISHED, read_row
from tinyds.sweeps.trials import Trial

_REFRESH_SECONDS = 2


class TrialProgress:
    def __init__(self, trials: list[Trial]) -> None:
        self._trials = {trial.run: trial for trial in trials}
        self._ended = 0
        self._refreshed = time.monotonic()
        columns = (TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn())
        self._bars = Progress(*columns, console=console.console, transient=True, refresh_per_second=2)
        self._tasks: dict[Path, TaskID] = {}

    def __enter__(self) -> "TrialProgress":
        if console.console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def update(self, event: str, run: Path | None) -> None:
        if run and event == "started":
            trial = self._trials[run]
            self._tasks[run] = self._bars.add_task(console.printable(label_of(trial.point)), total=trial.steps)
        elif run:
            self._bars.remove_task(self._tasks.pop(run))
            self._show_end(self._trials[run])
        elif self._bars.live.is_started and time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refreshed = time.monotonic()
            for running, task in self._tasks.items():
                steps = (row["step"] for row in read_metrics(RunFolder(running).metrics))
                self._bars.update(task, completed=max(steps, default=0))

    def _show_end(self, trial: Trial) -> None:
        self._ended += 1
        row, label, total = read_row(trial.run, trial.point), label_of(trial.point), str(len(self._trials))
        outcome = row.status
        if row.status == FINISHED and row.eval_loss is not None:
            outcome = f"validation loss {row.eval_loss:.4f}"
        elif row.status == UNFINISHED:
            outcome = f"paused at step {row.steps:,} of {trial.steps:,}"
        console.say(f"{self._ended:>{len(total)}}/{total}  {label}  {outcome}")
        if row.status == FAILED:
            console.warn(f"trial {label} failed: {row.error} See {trial.run / LOG}.")
