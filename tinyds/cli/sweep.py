"""Train a run for each point of a grid, side by side, and compare them.

The same command resumes a sweep, and with more values in --grid it adds their trials.
"""

import argparse

from tinyds import api
from tinyds.cli import options
from tinyds.core.errors import TinydsError
from tinyds.sweeps.grid import parse_grid


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grid",
        action="append",
        required=True,
        metavar="KEY=A,B",
        help="a setting, or config or ds_config, and the values to try; may be repeated",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the trials and their results")
    parser.add_argument("--jobs", type=int, metavar="N", help="trials at a time (default: one a free GPU or core)")
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="ranks for each trial (default: 1)")
    parser.add_argument("--plot", metavar="FILE", help="also write the plot here, as .pdf, .svg or .png")
    options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    result = api.sweep(
        options.overrides_from(args),
        grid=parse_grid(args.grid),
        out=args.out,
        config=args.config,
        ds_config=args.ds_config,
        jobs=args.jobs,
        ranks=args.ranks,
        plot=args.plot,
    )
    if failed := sum(row["status"] == "failed" for row in result.rows):
        raise TinydsError(f"{failed} of {len(result.rows)} trials failed. The same command tries those again.")
