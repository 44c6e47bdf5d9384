"""Train a model. The same command resumes an unfinished run, on any engine and number of ranks."""

import argparse

from tinyds import api
from tinyds.cli import options

add_arguments = options.add_settings


def run(args: argparse.Namespace) -> None:
    result = api.train(options.overrides_from(args), config=args.config, ds_config=args.ds_config)
    if result.finished and result.diverged:
        from tinyds.runs.divergence import Diverged

        raise Diverged(f"{result.run} ended with a diverged model.")
