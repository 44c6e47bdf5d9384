"""Count one training step on a dry GPU. It takes the arguments of `tinyds train`, and needs no card."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.trace import before_torch
from benchmarks.trace.cards import CARDS, RANKS_PER_NODE
from tinyds.cli import options
from tinyds.config.resolve import load_config
from tinyds.core.errors import TinydsError, UserError, first_line
from tinyds.core.libraries import quiet_libraries

_MOST_RANKS = 64


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks trace", description=__doc__)
    options.add_settings(parser)
    parser.epilog = None
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--world-size", type=int, default=1, metavar="N", help="the number of ranks (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    try:
        _run(parser.parse_intermixed_args(arguments))
    except TinydsError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    return 0


def _run(args: argparse.Namespace) -> None:
    ranks, card = args.world_size, CARDS[args.card]
    if not 1 <= ranks <= _MOST_RANKS or ranks % min(ranks, RANKS_PER_NODE):
        raise UserError(
            f"--world-size cannot be {ranks}. Give 1 to {RANKS_PER_NODE} ranks, or whole nodes of {RANKS_PER_NODE} up "
            f"to {_MOST_RANKS}."
        )
    config = load_config(args.config, args.ds_config, options.overrides_from(args))
    before_torch.prepare()
    with quiet_libraries():
        from benchmarks.trace import dry_gpu

        dry_gpu.install(card)
        from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

        from benchmarks.trace import figures, step

        plan = step.plan_for(config, card, ranks)
        try:
            trace = step.trace(plan)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UserError(
                f"this model's step depends on its values ({first_line(error)}), and a dry GPU has none."
            ) from error
    totals = figures.figures_of(trace, card)
    if args.json:
        options.print_json(totals)
    else:
        figures.show(trace, totals)
