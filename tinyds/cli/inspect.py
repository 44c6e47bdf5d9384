"""Describe packed data, a checkpoint or a run, and verify its checksums. Several runs make one table.

A sweep's folder stands for its trials.
"""

import argparse
from pathlib import Path

from tinyds.cli import options
from tinyds.core.errors import TinydsError, UserError
from tinyds.storage.urls import local_path
from tinyds.sweeps.folder import SweepFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="packed data, a checkpoint, a run or a sweep")
    parser.add_argument("--blocks", type=int, default=1, metavar="N", help="training blocks to decode (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON document: a list, for several paths")
    parser.add_argument("--csv", metavar="FILE", help="write the runs' results here, a row for each")
    parser.add_argument("--plot", metavar="FILE", help="plot the runs' loss against tokens, as .png, .pdf or .svg")


def run(args: argparse.Namespace) -> None:
    from tinyds.cli.inspection import show
    from tinyds.inspection import describe, expanded, local_copy
    from tinyds.sweeps.rows import rows_of, write_csv
    from tinyds.sweeps.table import plot_path, show_tables, write_plot

    csv = local_path(args.csv) if args.csv else None
    plot = plot_path(args.plot) if args.plot else None
    found = [describe(path, args.blocks) for path in expanded([local_copy(path) for path in args.paths])]
    runs = [Path(each["path"]) for each in found if each["kind"] == "run"]
    if (csv or plot) and not runs:
        raise UserError(f"{'--csv' if csv else '--plot'} needs a run's folder or a sweep's, and none was given.")
    shows_table = len(runs) > 1 and not args.json
    rows = rows_of(runs) if shows_table or csv or plot else []
    if args.json:
        options.print_json(found if len(found) > 1 else found[0])
    else:
        show(found)
    if shows_table:
        show_tables(rows, names_runs=not all(SweepFolder(run.parent).is_sweep for run in runs))
    if csv:
        write_csv(csv, rows)
    if plot:
        write_plot([plot], rows)
    # A run survives a damaged checkpoint, and its listing says which. Damage to anything else is an error.
    if problems := [problem for each in found for problem in each.get("damage", ())]:
        raise TinydsError(f"{problems[0]}. Copy it again, or make it again.")
