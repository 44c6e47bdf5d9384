"""Describe packed data, a checkpoint or a run, and verify its checksums. Several runs make one table.

A sweep's folder stands for its trials. With --step or --find, go from a run's step to its text, or back.
"""

import argparse
from pathlib import Path

from tinyds.cli import options
from tinyds.core.errors import TinydsError, UserError
from tinyds.core.options import ALLOW
from tinyds.storage.urls import local_path
from tinyds.sweeps.folder import SweepFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="packed data, a checkpoint, a run or a sweep")
    parser.add_argument("--blocks", type=int, default=1, metavar="N", help="training blocks to decode (default: 1)")
    tracing = parser.add_mutually_exclusive_group()
    tracing.add_argument("--step", type=int, metavar="N", help="show the samples of this step of a run, as text")
    tracing.add_argument("--find", metavar="TEXT", help="list the steps of a run that trained on this text")
    parser.add_argument("--rank", action="store_true", help="sort --step's samples by their loss under a checkpoint")
    parser.add_argument("--trust-remote-code", action="store_true", help="for --rank: run the code of the run's model")
    parser.add_argument("--allow", action="append", metavar=ALLOW.metavar, help=ALLOW.help)
    parser.add_argument("--json", action="store_true", help="print one JSON document: a list, for several paths")
    parser.add_argument("--csv", metavar="FILE", help="write the runs' results here, a row for each")
    parser.add_argument("--plot", metavar="FILE", help="plot the runs' loss against tokens, as .png, .pdf or .svg")


def run(args: argparse.Namespace) -> None:
    if args.rank and args.step is None:
        raise UserError("--rank sorts the samples of one step. Add --step N.")
    if args.step is None and args.find is None:
        _describe(args)
        return
    if len(args.paths) > 1 or args.csv or args.plot:
        raise UserError("--step and --find take one run, and neither --csv nor --plot. Put a text in quotes.")
    from tinyds.cli.steps import show_step, show_steps_with_text
    from tinyds.inspection.facts import local_copy

    show = show_steps_with_text if args.step is None else show_step
    show(local_copy(args.paths[0]), args)


def _describe(args: argparse.Namespace) -> None:
    from tinyds.cli.inspection import show
    from tinyds.inspection.facts import describe, expanded, local_copy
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
