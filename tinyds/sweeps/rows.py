"""Runs' results as the rows of a table, whether or not a sweep made them, and those rows gathered over seeds."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.core.errors import UserError
from tinyds.core.formatting import shown
from tinyds.core.libraries import quiet_libraries
from tinyds.runs.run_folder import RunFolder
from tinyds.storage.urls import location_of
from tinyds.sweeps.folder import Failure, SweepFolder
from tinyds.sweeps.grid import BUDGET, SEED, Point

FINISHED, DIVERGED, FAILED, UNFINISHED, NOT_STARTED = "finished", "diverged", "failed", "unfinished", "not started"


@dataclass(frozen=True)
class RunRow:
    run: Path
    point: Point
    status: str
    eval_loss: float | None = None
    bits_per_byte: float | None = None
    train_loss: float | None = None
    parameters: int | None = None
    tokens: int = 0  # so far, as are the rest
    flops: int | None = None
    steps: int = 0
    train_seconds: float | None = None
    error: str | None = None
    budget: float | None = None  # training.max_flops, as a sweep was given it

    def as_dict(self) -> dict[str, Any]:
        """The row as the CSV has it."""
        figures = {name: value for name, value in vars(self).items() if name not in ("run", "point", "budget")}
        return {"run": location_of(self.run), **self.point, **figures}


def has_result(run: Path) -> bool:
    """Whether a run has finished, or has diverged so that it cannot go on."""
    failure = Failure.read(run)
    return RunFolder(run).finished_at() is not None or bool(failure and failure.diverged)


def read_row(
    path: Path,
    point: Point,
    parameters: int | None = None,
    flops_per_token: int | None = None,
    budget: float | None = None,
) -> RunRow:
    """Read a run's row from its folder. The model's figures serve for a run that has not written its own."""
    run, failure = RunFolder(path), Failure.read(path)
    steps, is_finished, divergence, last, _ = run.status()
    training, validation = (run.results("train"), run.results("eval")) if is_finished else ({}, {})

    if is_finished:
        status = DIVERGED if divergence else FINISHED
    elif failure:
        status = DIVERGED if failure.diverged else FAILED
    elif divergence:
        status = DIVERGED
    else:
        status = UNFINISHED if steps else NOT_STARTED
    if status == UNFINISHED:  # not for a run that broke down, whose last evaluation would flatter it
        validation = {name: last.get(f"eval/{name}") for name in ("loss", "bits_per_byte")}

    tokens = training.get("tokens", last.get("train/tokens_seen", 0))
    return RunRow(
        run=path,
        point=point,
        status=status,
        eval_loss=validation.get("loss"),
        bits_per_byte=validation.get("bits_per_byte"),
        train_loss=training.get("loss", last.get("train/loss")),
        parameters=training.get("parameters", parameters),
        tokens=int(tokens),
        flops=training.get("flops", flops_per_token and int(tokens) * flops_per_token),
        steps=steps,
        train_seconds=training.get("train_seconds", last.get("perf/train_seconds")),
        error=failure.reason.splitlines()[0] if failure and not is_finished else None,
        budget=budget,
    )


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed."""

    point: Point  # without the seed
    rows: list[RunRow]
    metric: str  # the field of a row that it is ranked by

    @property
    def counted(self) -> list[RunRow]:
        """The runs that the mean is over: the finished ones or, if there are none, those on their way."""
        measured = [row for row in self.rows if getattr(row, self.metric) is not None]
        finished = [row for row in measured if row.status == FINISHED]
        return finished or [row for row in measured if row.status == UNFINISHED]

    @property
    def losses(self) -> list[float]:
        return [getattr(row, self.metric) for row in self.counted]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.losses) if self.losses else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None

    @property
    def has_final_loss(self) -> bool:
        """Whether the mean is of finished runs, and leaves out no seed that diverged."""
        statuses = {row.status for row in self.rows}
        return bool(self.losses) and FINISHED in statuses and DIVERGED not in statuses


def ranked_groups(rows: Sequence[RunRow]) -> list[SeedGroup]:
    """Gather rows over seeds, with the lowest loss first. Groups that diverged or have not finished come last."""
    has_validation = any(row.eval_loss is not None for row in rows)
    groups: dict[str, SeedGroup] = {}
    for row in rows:
        point = {key: value for key, value in row.point.items() if key != SEED}
        new = SeedGroup(point, [], "eval_loss" if has_validation else "train_loss")
        groups.setdefault(shown(point), new).rows.append(row)
    return sorted(groups.values(), key=lambda group: (not group.has_final_loss, _or_infinity(group.mean)))


def ranked_rows(rows: Sequence[RunRow]) -> list[RunRow]:
    """The rows with the lowest loss first. Those that diverged or have not finished come last."""
    return sorted(
        rows, key=lambda row: (row.status != FINISHED, _or_infinity(row.eval_loss), _or_infinity(row.train_loss))
    )


def _or_infinity(loss: float | None) -> float:
    return math.inf if loss is None else loss


def write_csv(path: Path, rows: Sequence[RunRow]) -> None:
    """Write a line for each run, best first. What is unknown is an empty cell."""
    records = [row.as_dict() for row in ranked_rows(rows)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, records[0]))
    for record in records:
        writer.writerow(map(_cell, record.values()))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text.getvalue(), encoding="utf-8")


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets the apostrophe that marks it as text."""
    text = "" if value is None else shown(value)
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


def rows_of(runs: Sequence[Path]) -> list[RunRow]:
    """A row for each run. Its point is its sweep's if all are trials of one, and otherwise the settings that differ."""
    runs = list({run.resolve(): run for run in runs}.values())
    parents = {run.resolve().parent for run in runs}
    record = SweepFolder(runs[0].resolve().parent).record()
    recorded = {trial.name: trial for trial in record.trials}
    if len(parents) == 1 and all(run.resolve().name in recorded for run in runs):
        trials = [recorded[run.resolve().name] for run in runs]
        points = [record.point_of(trial) for trial in trials]
        budgets = [trial.settings.get(BUDGET) for trial in trials]
    else:
        points, budgets = _points_that_differ(runs), [None] * len(runs)
    return [
        read_row(run, point, *_model_figures(RunFolder(run)), budget)
        for run, point, budget in zip(runs, points, budgets, strict=True)
    ]


def _points_that_differ(runs: Sequence[Path]) -> list[Point]:
    """Tell runs apart by what they learn with or, if that is not enough, by how they ran, or else by their paths."""
    from tinyds.sweeps.trials import INCIDENTAL_KEYS

    settings = [RunFolder(run).settings() for run in runs]
    keys = list(dict.fromkeys(key for each in settings for key in each))
    # Any other key that a run lacks is from a later release, while a model's field may be one that it left unset.
    keys = [key for key in keys if key.startswith("model.") or all(key in each for each in settings if each)]
    keys = [key for key in keys if len({shown(each.get(key)) for each in settings}) > 1]
    incidental = {*INCIDENTAL_KEYS, "training.gradient_accumulation_steps"}
    for left_out in (incidental, {"training.output_dir"}):
        points = [{key: each.get(key) for key in keys if key not in left_out} for each in settings]
        if len({shown(point) for point in points}) == len(points):
            return points
    return [{"run": location_of(run)} | point for run, point in zip(runs, points, strict=True)]


def _model_figures(run: RunFolder) -> tuple[int | None, int | None]:
    """The parameters and FLOPs a token of a run whose results lack them. A user's own code is not run to find out."""
    state = run.checkpoints.newest_state()
    has_results = state and run.finished_at() == state.progress.step and "flops" in run.results("train")
    if state is None or has_results or state.model.get("module"):
        return None, None
    with quiet_libraries():
        from tinyds.models.config import recorded_config
        from tinyds.models.parameters import ModelSize
        from tinyds.models.skeleton import adapt_stock, skeleton

        tied: dict[Any, int] = state.model.get("tied_layers") or {}
        try:
            model = skeleton(recorded_config(state.model), {int(block): source for block, source in tied.items()})
        except UserError:  # this release of transformers lacks the architecture
            return None, None
    size = ModelSize.of(adapt_stock(model))
    return size.parameters, size.flops_per_token(state.settings["data.seq_len"])
