"""Rows for any runs, whether or not a sweep made them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinyds.core.errors import UserError
from tinyds.core.formatting import shown
from tinyds.core.libraries import quiet_libraries
from tinyds.runs.run_folder import RunFolder
from tinyds.storage.urls import with_urls
from tinyds.sweeps.folder import SweepFolder
from tinyds.sweeps.grid import Point
from tinyds.sweeps.rows import RunRow, read_row
from tinyds.sweeps.scaling import BUDGET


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
    return [{"run": with_urls(str(run))} | point for run, point in zip(runs, points, strict=True)]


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
