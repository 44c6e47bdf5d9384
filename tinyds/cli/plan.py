"""Show what `tinyds train` would do with the same arguments, and what it would need. Nothing is trained."""

import argparse
import math

from tinyds.cli import options
from tinyds.config.resolve import load_config
from tinyds.core import console
from tinyds.core.errors import UserError
from tinyds.core.libraries import quiet_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    parser.add_argument("--world-size", type=int, default=1, metavar="N", help="the number of ranks (default: 1)")
    parser.add_argument("--gpu", action="store_true", help="plan for 80 GB GPUs, though this machine has none")
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="plan for GPUs with this much memory")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> None:
    if args.world_size < 1:
        raise UserError(f"--world-size must be at least 1, not {args.world_size}.")
    if args.gpu_memory is not None and not 0 < args.gpu_memory < math.inf:
        raise UserError(f"--gpu-memory must be a number of gigabytes above 0, not {args.gpu_memory:g}.")
    config = load_config(args.config, args.ds_config, options.overrides_from(args))
    with quiet_libraries():
        from tinyds.cli import preview
        from tinyds.planning.make import make_plan
        from tinyds.publish.gguf.support import GgufSupport

        plan = make_plan(config, preview.machine_to_plan_for(args.world_size, args.gpu, args.gpu_memory))
    figures = preview.figures_of(plan, config.settings.training)
    gguf = GgufSupport.of(plan.model.config, plan.data.tokenizer, is_own=not plan.model.is_stock)
    if args.json:
        options.print_json(figures | {"gguf": gguf.figures()})
    else:
        preview.show(plan, figures, gguf.facts())
    for warning in figures["warnings"]:
        console.warn(warning)
