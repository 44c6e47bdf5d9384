"""A training step of tinyds beside a plain loop over stock GPT-2, eager or compiled, whichever is faster."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.contest import (
    DEVICE,
    ON_GPU,
    Clock,
    Contestant,
    Turn,
    median_seconds,
    speed_ups,
    spread,
    take_turns,
    workspace,
)
from benchmarks.plain_loop import MODES
from benchmarks.trainers import PRECISION, SEQ_LEN, STEPS_PER_TURN, Shape, settings, with_a_plain_loop, with_tinyds
from tinyds.core.console import say, show_table
from tinyds.models.parameters import ModelSize
from tinyds.models.skeleton import adapt_stock
from tinyds.runtime.hardware import DTYPES, device_name, fast_matrix_products, peak_flops

SHAPES = [Shape(128, 4, 4, 50257, 2), Shape(256, 4, 4, 8192, 4), Shape(768, 12, 12, 50257, 1)]
_PRODUCT_SIZE = 8192 if ON_GPU else 4096


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks step", description=__doc__)
    parser.add_argument("--shapes", type=int, nargs="+", choices=[1, 2, 3], default=[1, 3] if ON_GPU else [1, 2, 3])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-compile", action="store_true", help="for a machine with no compiler")
    args = parser.parse_args(arguments)
    say(f"{device_name(DEVICE)}, {torch.get_num_threads()} threads, {PRECISION}, sequences of {SEQ_LEN:,} tokens")
    with workspace() as scratch:
        for shape in (SHAPES[number - 1] for number in args.shapes):
            if ON_GPU:  # a CPU's batch would measure only the launching of kernels
                shape = shape._replace(batch=16 if torch.cuda.get_device_properties(0).total_memory > 60e9 else 2)
            compare(shape, scratch, args.rounds, MODES[:1] if args.no_compile else MODES)


def compare(shape: Shape, scratch: Path, rounds: int, modes: Sequence[str]) -> None:
    size = ModelSize.of(adapt_stock(shape.save_model(scratch)))
    contestants = [
        Contestant(with_tinyds, settings(scratch, shape.batch)),
        Contestant(large_product),
        *(Contestant(with_a_plain_loop, scratch, shape.batch, mode) for mode in modes),
    ]
    ours, product, *plain = take_turns(contestants, 2, rounds)
    best, tokens = min(plain, key=median_seconds), STEPS_PER_TURN * shape.batch * SEQ_LEN

    def row(name: str, turns: list[Turn]) -> list[str]:
        own = [name, f"{tokens / median_seconds(turns):,.0f}", f"{turns[-1].peak_bytes / 1e6:,.0f}"]
        ratios = [spread(speed_ups(ours, turns)), f"{ours[-1].peak_bytes / turns[-1].peak_bytes:.2f}"]
        return own + (["", ""] if turns is ours else ratios)

    # Only the causal half of attention is work that must be done. MFU, by convention, counts all of it.
    flops = size.flops_per_token(SEQ_LEN // 2) * tokens / median_seconds(ours)
    ceiling = 2 * _PRODUCT_SIZE**3 * STEPS_PER_TURN / statistics.median(turn.seconds for turn in product)
    peak = peak_flops(device_name(DEVICE), PRECISION)
    mfu = f"; MFU {size.flops_per_token(SEQ_LEN) * tokens / median_seconds(ours) / peak:.0%}" if peak else ""
    gap = max(abs(one.result[0] - other.result[0]) for one, other in zip(ours, best, strict=True))
    say(f"\n{shape}")
    rows = [row(f"plain, {mode}" + " *" * (turns is best), turns) for mode, turns in zip(modes, plain, strict=True)]
    show_table(("* the fastest", "tokens/s", "peak MB", "tinyds: speed", "memory"), [*rows, row("tinyds", ours)])
    say(f"{flops / 1e9:,.0f} GFLOP/s, {flops / ceiling:.0%} of a large product's {ceiling / 1e9:,.0f}{mfu}")
    say(f"losses differ by {gap:.1e} at most")


def large_product(clock: Clock) -> None:
    left, right, out = torch.randn(3, _PRODUCT_SIZE, _PRODUCT_SIZE, dtype=DTYPES[PRECISION], device=DEVICE)
    with fast_matrix_products(DEVICE, tf32=True):  # the same matrix library as tinyds
        while True:
            for _ in range(STEPS_PER_TURN):
                torch.mm(left, right.T, out=out)
            clock.end_turn()
