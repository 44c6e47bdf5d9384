"""ZeRO-2 on two ranks, beside Hugging Face's Trainer with the same ds_config."""

import argparse
import statistics
from collections.abc import Sequence

from benchmarks.contest import Contestant, Turn, median_seconds, speed_ups, spread, take_turns, workspace
from benchmarks.step import SHAPES
from benchmarks.trainers import SEQ_LEN, STEPS_PER_TURN, settings, with_tinyds, with_trainer
from tinyds.core.console import say, show_table


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks ranks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args(arguments).rounds
    shape = SHAPES[0]

    def row(name: str, turns: list[Turn]) -> list[str]:
        tokens_per_second = STEPS_PER_TURN * shape.batch * SEQ_LEN / median_seconds(turns)
        return [name, f"{tokens_per_second:,.0f}", f"{turns[-1].peak_bytes / 1e6:,.0f}"]

    say(str(shape))
    with workspace() as scratch:
        shape.save_model(scratch)
        contestants = [
            Contestant(with_tinyds, settings(scratch, shape.batch, ranks=2), "z2", ranks=2),
            Contestant(with_trainer, scratch, shape.batch, ranks=2),
        ]
        ours, theirs = take_turns(contestants, 2, rounds)
    show_table(("ZeRO-2 on 2 ranks", "tokens/s", "peak MB a rank"), [row("tinyds", ours), row("Trainer", theirs)])
    gap = max(
        abs(statistics.mean(one.result) - statistics.mean(other.result))
        for one, other in zip(ours, theirs, strict=True)
    )
    say(
        f"{spread(speed_ups(ours, theirs))} times the speed, in {ours[-1].peak_bytes / theirs[-1].peak_bytes:.0%} of "
        f"the memory; losses differ by {gap:.1e} at most"
    )
