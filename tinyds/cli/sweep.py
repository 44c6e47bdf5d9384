"""Train a run for each point of a grid, side by side, and compare them.

The same command resumes a sweep, and with more values in --grid it adds their trials.
"""

import argparse
import inspect

from tinyds import api
from tinyds.cli import options
from tinyds.core.errors import TinydsError
from tinyds.sweeps.grid import parse_grid


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_flags_of(api.sweep, parser)
    options.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    flags = {name: value for name, value in vars(args).items() if name in inspect.signature(api.sweep).parameters}
    flags |= {"settings": options.overrides_from(args), "grid": parse_grid(args.grid)}
    result = api.sweep(**flags)
    if failed := sum(row["status"] == "failed" for row in result.rows):
        raise TinydsError(f"{failed} of {len(result.rows)} trials failed. The same command tries those again.")
