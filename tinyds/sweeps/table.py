"""Reports on many runs, for `tinyds sweep` and `tinyds inspect` alike."""

import collections
import dataclasses
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

from tinyds.core import console, formatting
from tinyds.core.errors import TinydsError, UserError, first_line
from tinyds.core.options import option
from tinyds.storage.urls import local_path
from tinyds.sweeps.grid import BUDGET, brief, short_names
from tinyds.sweeps.rows import FINISHED, RunRow, SeedGroup, ranked_groups
from tinyds.sweeps.scaling import ScalingFit, fit_scaling

_KEYS_ALWAYS_SHOWN = 3
METRIC_NAMES = {"eval_loss": "validation loss", "train_loss": "training loss"}

_PLOT_FORMATS = (".png", ".pdf", ".svg")


def labelled(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """The groups, with the points to show. Runs that differ in many ways, and not as a grid, go by their paths."""
    if len(groups[0].point) <= _KEYS_ALWAYS_SHOWN:
        return list(groups)
    keys = [key for key in groups[0].point if _differs(groups, key)]
    is_a_grid = len(groups) >= 2 ** len(keys)
    if is_a_grid or len(keys) <= _KEYS_ALWAYS_SHOWN:
        return [dataclasses.replace(group, point={key: group.point[key] for key in keys}) for group in groups]
    return [dataclasses.replace(group, point={"run": _runs(group)}) for group in groups]


def show_results(ranked: Sequence[SeedGroup], names_runs: bool = False) -> None:
    """Print a line for each group. Figures that are the same for all go under the table, to keep it narrow."""
    groups = labelled(ranked)
    names = short_names(list(groups[0].point))
    columns = {"run": [_runs(group) for group in groups]} if names_runs else {}
    columns |= {name: [brief(group.point[key]) for group in groups] for key, name in names.items()}
    columns[METRIC_NAMES[groups[0].metric]] = [_loss(group) for group in groups]
    if any(len(group.rows) > 1 for group in groups):
        columns["seeds"] = [str(len(group.losses)) for group in groups]

    shared = []
    for title, figure in (("parameters", "parameters"), ("tokens", "tokens"), ("FLOPs", "flops")):
        cells = [_figure(group, figure) for group in groups]
        if title == "FLOPs" and BUDGET in names:
            continue
        if len(set(cells)) > 1 or title == "parameters":
            columns[title] = cells
        elif cells[0] != "-":
            shared.append(f"{cells[0]} {title}")
    if any(notes := [_note(group) for group in groups]):
        columns["note"] = notes

    console.show_table(list(columns), zip(*columns.values(), strict=True))
    if shared:
        console.say(f"Each run: {', '.join(shared)}.", style="dim")
    if any(group.spread is not None for group in groups):
        console.say("Losses are the mean ± the standard deviation.", style="dim")
    if others := [key for key in ranked[0].point if key not in names and _differs(ranked, key)]:
        console.say(textwrap.fill(f"The runs differ in {', '.join(short_names(others).values())}.", 80), style="dim")
    if "data.path" in ranked[0].point:
        console.say("Each run is scored on its own data, so losses may not be comparable.", style="dim")


def _differs(groups: Sequence[SeedGroup], key: str) -> bool:
    return any(group.point[key] != groups[0].point[key] for group in groups)


def _runs(group: SeedGroup) -> str:
    first, *others = group.rows
    return f"{first.run} +{len(others)}" if others else str(first.run)


def _loss(group: SeedGroup) -> str:
    if group.mean is None:
        return "-"
    return f"{group.mean:.4f}" if group.spread is None else f"{group.mean:.4f} ± {group.spread:.4f}"


def _figure(group: SeedGroup, name: str) -> str:
    value = max(getattr(row, name) or 0 for row in group.counted or group.rows)
    if not value:
        return "-"
    return _rounded(value) if name == "flops" else formatting.abbreviated(value)


def _rounded(number: float) -> str:
    return brief(float(f"{number:.3g}"))


def _note(group: SeedGroup) -> str:
    counts = collections.Counter(row.status for row in group.rows if row.status != FINISHED)
    return ", ".join(status if len(group.rows) == 1 else f"{count} {status}" for status, count in counts.items())


def show_scaling(fit: ScalingFit) -> None:
    """Print the best size for each budget, and the power law through them."""
    rows = []
    for best in fit.budgets:
        size = formatting.abbreviated(best.parameters)
        figures = (formatting.abbreviated(best.tokens), _rounded(best.tokens / best.parameters), f"{best.loss:.4f}")
        if best.edge:
            rows.append((brief(best.flops), f"{size}, at the edge", "-", "-", "-"))
        else:
            rows.append((brief(best.flops), size, *figures))
    console.show_table(("FLOPs", "best size", "tokens", "per parameter", "loss"), rows)
    for best in fit.budgets:
        if best.edge:
            advice = {"smallest": "smaller", "largest": "larger", "only": "smaller and larger"}[best.edge]
            console.say(
                f"At {brief(best.flops)} FLOPs the {best.edge} size is best, so none is fitted. Add {advice} ones."
            )
    if fit.parameters and fit.tokens:
        for name, law in (("parameters", fit.parameters), ("tokens", fit.tokens)):
            error = "" if law.exponent_error is None else f" (exponent ± {law.exponent_error:.3f})"
            console.say(f"best {name} = {law.coefficient:.3g} x FLOPs^{law.exponent:.3f}{error}")
    else:
        console.say("A power law needs two budgets whose best size is inside the grid.")


def plot_path(name: str | os.PathLike[str]) -> Path:
    """The file that --plot names, checked before any work is done."""
    path = local_path(name)
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise UserError(
            f"{option('plot')} {name} does not name a format. End it with one of {', '.join(_PLOT_FORMATS)}."
        )
    return path


def show_tables(rows: Sequence[RunRow], names_runs: bool = False) -> None:
    groups = ranked_groups(rows)
    show_results(groups, names_runs)
    if fit := fit_scaling(groups):
        console.say()
        show_scaling(fit)


def write_plot(paths: Sequence[Path], rows: Sequence[RunRow]) -> None:
    try:
        from tinyds.sweeps.plot import save_figure
    except ImportError as error:
        raise TinydsError(f"cannot plot: {first_line(error)}. Run `pip install matplotlib`.") from error
    groups = ranked_groups(rows)
    save_figure(paths, groups, fit_scaling(groups))
