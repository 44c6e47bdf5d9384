"""How much sooner `tinyds sweep` finishes 12 short trials than a shell loop over `tinyds train`."""

import argparse
import csv
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contest import spread, workspace
from tinyds.core.console import say

LEARNING_RATES = ("1e-3", "2e-3", "5e-3", "1e-2")
TINYDS = shlex.join([sys.executable, "-m", "tinyds"])


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks sweep", description=__doc__)
    parser.add_argument("--rates", type=int, default=4, choices=range(1, 5), help="how many learning rates")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=20_000, help="the length of each trial")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args(arguments)
    rates, seeds = LEARNING_RATES[: args.rates], [str(seed) for seed in range(args.seeds)]
    gains = []
    with workspace(validation=0.02) as scratch:
        shared = shlex.join(["--config", "fast", f"data.path={scratch / 'data'}", f"training.max_tokens={args.tokens}"])
        for number in range(args.rounds):
            looped, swept = scratch / f"loop-{number}", scratch / f"sweep-{number}"
            slow = timed(
                f"for rate in {' '.join(rates)}; do for seed in {' '.join(seeds)}; do "
                f"{TINYDS} train {shared} training.learning_rate=$rate training.seed=$seed "
                f"training.output_dir={shlex.quote(str(looped))}/$rate-$seed || exit; done; done"
            )
            quick = timed(
                f"{TINYDS} sweep {shared} --grid training.learning_rate={','.join(rates)} "
                f"--grid training.seed={','.join(seeds)} --out {shlex.quote(str(swept))}"
            )
            say(
                f"{len(rates) * len(seeds)} trials of {args.tokens:,} tokens: loop {slow:.1f} s, sweep {quick:.1f} s; "
                f"their losses differ by at most {largest_difference(looped, swept, rates):.1g}"
            )
            gains.append(slow / quick)
    say(f"times sooner: {spread(gains, '.1f')}")


def timed(script: str) -> float:
    started = time.perf_counter()
    subprocess.run(script, shell=True, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def largest_difference(looped: Path, swept: Path, rates: Sequence[str]) -> float:
    """Compare the validation losses. A trial has fewer threads in a sweep, so its sums round differently."""
    spelling = {float(rate): rate for rate in rates}
    differences = []
    for row in csv.DictReader((swept / "results.csv").read_text().splitlines()):
        run = looped / f"{spelling[float(row['training.learning_rate'])]}-{row['training.seed']}"
        differences.append(abs(json.loads((run / "eval_results.json").read_text())["loss"] - float(row["eval_loss"])))
    return max(differences)
