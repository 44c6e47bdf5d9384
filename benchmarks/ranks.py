"""ZeRO-2 on two ranks beside Hugging Face's Trainer, and each engine on two ranks beside one."""

import argparse
import statistics
from collections.abc import Sequence

from benchmarks.contest import Contestant, Turn, median_seconds, speed_ups, spread, take_turns, workspace
from benchmarks.step import SHAPES
from benchmarks.trainers import SEQ_LEN, STEPS_PER_TURN, with_tinyds, with_trainer
from tinyds.report.console import say, show_table

ENGINES = {"ddp": (None, "ddp"), "fsdp": (None, "fsdp"), **{name: (name, "zero") for name in ("z1", "z2", "z3")}}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks ranks", description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(arguments)
    shape, rows = SHAPES[0], []

    def row(name: str, turns: list[Turn], *more: str) -> list[str]:
        pace = STEPS_PER_TURN * shape.batch * SEQ_LEN / median_seconds(turns)
        return [name, f"{pace:,.0f}", f"{turns[-1].peak_bytes / 1e6:,.0f}", *more]

    say(str(shape))
    with workspace() as scratch:
        shape.save_model(scratch)
        for name in args.engines:
            ds_config, engine = ENGINES[name]
            work = (with_tinyds, scratch, shape.batch, ds_config, {"engine": engine})
            contestants = [Contestant(*work, ranks=2), Contestant(*work)]
            contestants += [Contestant(with_trainer, scratch, shape.batch, ranks=2)] if name == "z2" else []
            two, one, *rivals = take_turns(contestants, 2, args.rounds)
            rows.append(row(name, two, spread(speed_ups(two, one))))
            for trainer in rivals:
                rows.append(row("Trainer, z2", trainer, ""))
                losses = [[statistics.mean(turn.result) for turn in turns] for turns in (two, trainer)]
                gap = max(abs(ours - theirs) for ours, theirs in zip(*losses, strict=True))
                say(
                    f"against Trainer: {spread(speed_ups(two, trainer))} times the speed, in "
                    f"{two[-1].peak_bytes / trainer[-1].peak_bytes:.2f} of the memory; "
                    f"losses differ by {gap:.1e} at most"
                )
    show_table(("on 2 ranks", "tokens/s", "peak MB a rank", "against 1 rank with all the cores"), rows)
