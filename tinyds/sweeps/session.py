"""One invocation of a sweep, from a grid to its table, and what it shows meanwhile."""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from tinyds.core import console, formatting
from tinyds.core.errors import TinydsError, UserError, explained
from tinyds.core.files import write_json
from tinyds.core.options import option
from tinyds.runs.metrics import read_metrics
from tinyds.runs.run_folder import RunFolder
from tinyds.runtime.device import choose_device
from tinyds.runtime.hardware import Machine
from tinyds.sweeps.folder import LOG, SweepFolder, SweepRecord, SweepResult
from tinyds.sweeps.grid import BUDGET, Point, label_of
from tinyds.sweeps.rows import (
    FAILED,
    FINISHED,
    UNFINISHED,
    RunRow,
    has_result,
    ranked_groups,
    ranked_rows,
    read_row,
    write_csv,
)
from tinyds.sweeps.runner import TrialRunner
from tinyds.sweeps.scaling import fit_scaling
from tinyds.sweeps.slots import Slot, slots_for
from tinyds.sweeps.table import show_tables, write_plot
from tinyds.sweeps.trials import TrainArguments, Trial, plan_trials, warnings_about
from tinyds.trainer.stopping import Interruptions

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


def run_sweep(
    shared: TrainArguments,
    points: list[Point],
    folder: SweepFolder,
    ranks: int,
    jobs: int | None,
    plot: Path | None,
    runner: TrialRunner,
    train: Callable[..., Any],
) -> SweepResult:
    """Plan every trial, run those that have no result yet with `train`, and report on all."""
    if RunFolder(folder.path).is_run:
        raise UserError(
            f"{folder.path} is a run, and a sweep needs a folder of its own. Choose another {option('out')}."
        )
    machine = Machine.of(choose_device(0, ranks), ranks, ranks)
    trials, record = plan_trials(shared, points, folder, machine)
    for warning in warnings_about(trials):
        console.warn(warning)

    with folder.claimed():
        folder.write_record(record)
        waiting = [trial for trial in trials if not has_result(trial.run)]
        waiting.sort(key=lambda trial: -trial.flops)  # so that the sweep does not end on one long trial
        if waiting:
            memory = max(trial.memory_bytes for trial in waiting)
            slots = slots_for(len(waiting), ranks, jobs, machine.on_gpu, memory)
            _announce(trials, waiting, slots)
            _run(waiting, slots, runner, train, lambda: write_csv(folder.csv, _rows(folder, record, trials)))
        else:
            console.say(f"Nothing to train: {folder.path} has a result for every trial.")
        return _report(folder, _rows(folder, record, trials), plot)


def _announce(trials: list[Trial], waiting: list[Trial], slots: list[Slot]) -> None:
    slot = slots[0]
    place = (
        formatting.counted(len(slot.gpus), "GPU")
        if slot.gpus
        else formatting.counted(slot.ranks * slot.threads, "core")
    )
    ranks = f" as {slot.ranks} ranks" if slot.ranks > 1 else ""
    done = f", of which {len(trials) - len(waiting):,} done" if len(waiting) < len(trials) else ""
    console.say(f"{formatting.counted(len(trials), 'trial')}{done}. {len(slots)} at a time, each on {place}{ranks}.")


def _run(
    waiting: list[Trial],
    slots: list[Slot],
    runner: TrialRunner,
    train: Callable[..., Any],
    on_result: Callable[[], None],
) -> None:
    work = [(trial.run, functools.partial(train, **vars(trial.arguments))) for trial in waiting]
    # The models' code that planning needed. Some of transformers' other modules are aliases that cannot be imported.
    kinds = {"auto", *(trial.model_type for trial in waiting)}
    modules = [name for kind in kinds if (name := f"transformers.models.{kind}.modeling_{kind}") in sys.modules]
    if any(trial.uses_zero for trial in waiting) and not slots[0].gpus:  # importing DeepSpeed would start CUDA
        modules.append("tinyds.engines.zero.engine")
    interruptions = Interruptions()
    with interruptions.catching_signals(), TrialProgress(waiting) as progress:
        for event, run in runner.run(work, slots, modules, lambda: bool(interruptions.reason(None))):
            progress.update(event, run)
            if event == "ended":
                on_result()


def _rows(folder: SweepFolder, record: SweepRecord, trials: list[Trial]) -> list[RunRow]:
    """A row for each of this command's trials, and for each earlier one that has a result."""
    planned = {trial.run: trial for trial in trials}
    rows = []
    for each in record.trials:
        run, point = folder.path / each.name, record.point_of(each)
        budget = each.settings.get(BUDGET)
        if trial := planned.get(run):
            rows.append(read_row(run, point, trial.parameters, trial.flops_per_token, budget))
        elif has_result(run):
            rows.append(read_row(run, point, budget=budget))
    return rows


def _report(folder: SweepFolder, rows: list[RunRow], plot: Path | None) -> SweepResult:
    """Show and write the results. The plot comes last, so that nothing else is lost if it cannot be drawn."""
    console.say()
    show_tables(rows)
    write_csv(folder.csv, rows)
    groups = ranked_groups(rows)
    fit = fit_scaling(groups)
    scaling = fit.as_dict() if fit else None
    files = [("results", str(folder.csv))]
    if scaling:
        write_json(folder.scaling, scaling)
        files.append(("fit", str(folder.scaling)))
    try:
        write_plot([folder.plot, plot] if plot else [folder.plot], rows)
        files.append(("plot", str(plot or folder.plot)))
    except (TinydsError, OSError) as error:
        console.warn(str(explained(error, "write the plot") if isinstance(error, OSError) else error))
    if groups[0].has_final_loss:
        files.append(("best run", str(ranked_rows(groups[0].rows)[0].run)))
    console.say()
    console.show_facts(files)
    left = [row for row in rows if not has_result(row.run)]
    if left:
        console.say(f"{formatting.counted(len(left), 'trial')} did not finish. The same command resumes.")
    return SweepResult(folder.path, [row.as_dict() for row in ranked_rows(rows)], not left, scaling)
