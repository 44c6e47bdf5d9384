"""Reports on many runs, for `tinyds sweep` and `tinyds inspect` alike."""

import os
from collections.abc import Sequence
from pathlib import Path

from tinyds.core import console
from tinyds.core.errors import TinydsError, UserError, first_line
from tinyds.core.options import option
from tinyds.storage.urls import local_path
from tinyds.sweeps.rows import RunRow, ranked_groups
from tinyds.sweeps.scaling import fit_scaling
from tinyds.sweeps.table import show_results, show_scaling

_PLOT_FORMATS = (".png", ".pdf", ".svg")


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
