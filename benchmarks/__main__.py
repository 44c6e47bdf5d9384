"""Run benchmarks: all that suit this machine, or one with its own options (`python -m benchmarks step --help`)."""

import importlib
import sys

from benchmarks import wheels

BENCHMARKS = (
    "step",
    "own",
    "scaling",
    "ranks",
    "masking",
    "long",
    "chat",
    "lora",
    "distill",
    "dpo",
    "recipe",
    "tasks",
    "sweep",
    "memory",
    "saving",
    "uploading",
    "startup",
    "prep",
    "dedup",
    "cluster",
)
# These run only when they are named. Each prepares its process before torch or tinyds is imported.
COMMANDS = ("card", "trace")


def main(arguments: list[str]) -> None:
    wheels.use_where_not_installed()
    if arguments and arguments[0] in COMMANDS:
        sys.exit(importlib.import_module(f"benchmarks.{arguments[0]}.command").main(arguments[1:]))
    if arguments and arguments[0] not in BENCHMARKS:
        raise SystemExit(f"{__doc__}\nThe benchmarks: {', '.join(BENCHMARKS + COMMANDS)}")

    import torch

    from tinyds.core.console import say

    for name in arguments[:1] or (("step", "own", "masking") if torch.cuda.is_available() else BENCHMARKS):
        benchmark = importlib.import_module(f"benchmarks.{name}")
        say(f"\n{name}: {(benchmark.__doc__ or '').splitlines()[0]}", style="bold")
        benchmark.main(arguments[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
