"""What a run shows and records as it goes. A log that fails does not stop the run."""

import contextlib
import functools
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from tinyds.core import console, formatting
from tinyds.core.errors import cause_of
from tinyds.runs.metrics import MetricsFile
from tinyds.tracking.evaluation import evaluation_lines, reward_figures
from tinyds.tracking.tensorboard import TensorBoardLog
from tinyds.tracking.trackers.process import Trackers

Log = TypeVar("Log")


class GuardedLog(Generic[Log]):
    """A log whose first failure is a warning. It is then opened again for the next write."""

    def __init__(self, name: str, open_after: Callable[[int], Log], resumed_at: int) -> None:
        """`open_after` opens the log, and drops what it holds of the steps after the given one."""
        self._name = name
        self._open_after = open_after
        self._log: Any = None
        self._has_warned = False
        self.write(resumed_at, lambda log: None)

    def write(self, after_step: int, entry: Callable[[Log], None]) -> None:
        """Have `entry` write to the log, which holds the steps up to `after_step`."""
        try:
            if self._log is None:
                self._log = self._open_after(after_step)
            entry(self._log)
        except Exception as error:  # TensorBoard raises classes of its own
            if not self._has_warned:
                console.warn(
                    f"cannot log to {self._name}: {cause_of(error)}. Training goes on, with a gap in that log."
                )
            self._has_warned = True
            self.close()

    def close(self) -> None:
        if self._log is not None:
            with contextlib.suppress(Exception):
                self._log.close()
        self._log = None


class Report:
    """The report of every rank but the first: it shows nothing, so the loop needs no rank checks."""

    def describe(self, config_text: str, settings: Mapping[str, Any]) -> None: ...
    def training(self, step: int, scalars: Mapping[str, float]) -> None: ...
    def evaluation(self, step: int, scalars: Mapping[str, float], samples: Sequence[str]) -> None: ...
    def add(self, scalars: Mapping[str, float]) -> None: ...

    def step_done(self, step: int) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class LeaderReport(Report):
    """The first rank's report: the terminal, metrics.jsonl, TensorBoard and any trackers."""

    def __init__(self, metrics: Path, tensorboard: Path, resumed_at: int, steps: int, trackers: Trackers) -> None:
        self._trackers = trackers
        self._metrics = GuardedLog(str(metrics), functools.partial(MetricsFile, metrics), resumed_at)
        self._tensorboard = GuardedLog(str(tensorboard), functools.partial(TensorBoardLog, tensorboard), resumed_at)
        self._step = resumed_at  # the last that was done
        self._steps = steps
        self._skipped = 0.0
        self._scalars: dict[str, float] = {}
        self._first_done: tuple[int, float] | None = None  # the first step is slow, so the pace is taken after it
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            BarColumn(12, table_column=Column(no_wrap=True)),
            TextColumn("{task.description}", markup=False, table_column=Column()),  # folds in a narrow terminal
        )
        self._bar = Progress(*columns, console=console.console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("", total=steps, completed=resumed_at)
        if console.console.is_terminal:
            self._bar.start()

    def describe(self, config_text: str, settings: Mapping[str, Any]) -> None:
        self._tensorboard.write(self._step, lambda log: log.describe(config_text, settings))

    def training(self, step: int, scalars: Mapping[str, float]) -> None:
        self._scalars |= scalars
        if (skipped := scalars["train/skipped_steps"]) > self._skipped:
            console.warn(f"step {step}: {skipped:.0f} step(s) skipped so far, for gradients that were not finite.")
            self._skipped = skipped
        absent = "no finite" if skipped else "no"  # as for a step that is left out
        parts = [
            f"loss {scalars['train/loss']:.4f}" if "train/loss" in scalars else f"{absent} loss",
            *reward_figures(scalars, "train/"),
            f"lr {scalars['train/learning_rate']:.2e}",
            f"grad norm {scalars['train/grad_norm']:.3f}" if "train/grad_norm" in scalars else f"{absent} grad norm",
            f"{scalars['perf/tokens_per_second']:,.0f} tokens/s",
            f"{scalars['perf/steps_per_second']:.3g} steps/s",
        ]
        if self._first_done and step < self._steps:
            first_step, first_time = self._first_done
            seconds_per_step = (time.monotonic() - first_time) / (step - first_step)
            parts.append(f"{formatting.duration(seconds_per_step * (self._steps - step))} left")
        self._bar.update(self._task, description="  ".join(parts))
        if not console.console.is_terminal:
            console.say(f"{self._label(step)}  {'  '.join(parts)}")

    def evaluation(self, step: int, scalars: Mapping[str, float], samples: Sequence[str]) -> None:
        self._scalars |= scalars
        if scalars:
            for line in evaluation_lines(scalars):
                console.say(f"{self._label(step)}  {line}", style="bold")
        if samples:
            self._tensorboard.write(self._step, lambda log: log.samples(step, list(samples)))
            self._trackers.samples(step, samples)
            quoted = [textwrap.indent(text.strip("\n"), "  | ", lambda line: True) for text in samples]
            console.say("\n\n".join(quoted), style="dim")

    def add(self, scalars: Mapping[str, float]) -> None:
        """Log a callback's own figures with this step's, which they never replace."""
        self._scalars |= {tag: value for tag, value in scalars.items() if tag not in self._scalars}

    def step_done(self, step: int) -> None:
        if self._scalars:
            self._metrics.write(self._step, lambda log: log.append(step, self._scalars))
            self._tensorboard.write(self._step, lambda log: log.scalars(step, self._scalars))
            self._trackers.scalars(step, self._scalars)
            self._scalars = {}
        self._step = step
        if step:  # step 0 is only an evaluation
            self._first_done = self._first_done or (step, time.monotonic())
        self._bar.update(self._task, completed=step)

    def flush(self) -> None:
        """Put the logs on disk. This comes before each checkpoint, which must never be ahead of them."""
        self._metrics.write(self._step, MetricsFile.flush)
        self._tensorboard.write(self._step, TensorBoardLog.flush)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        self._tensorboard.close()

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._steps))}}/{self._steps}"
