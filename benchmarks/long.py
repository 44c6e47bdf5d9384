"""A rank's activations when two ranks split one long sequence, beside those of one process."""

import argparse
from collections.abc import Sequence
from typing import Any
from unittest import mock

import psutil

import tinyds
from benchmarks.contest import DEVICE, Clock, Contestant, workspace
from tinyds.core.console import say, show_table
from tinyds.engines.base import Engine
from tinyds.runtime import hardware
from tinyds.trainer.loop import Loop

RANKS = 2
ENGINES = ("ddp", "fsdp", "z2")
LLAMA = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "num_attention_heads": 4}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks long", description=__doc__)
    parser.add_argument("--seq-len", type=int, default=8192)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["fsdp"])
    args = parser.parse_args(arguments)
    say(f"Llama of width 128 and 4 layers, fp32, one sequence of {args.seq_len:,} tokens a step")
    results = {}
    with workspace() as scratch:
        for engine in ("single", *args.engines):
            ranks = 1 if engine == "single" else RANKS
            settings = {
                "model": LLAMA | {"max_position_embeddings": args.seq_len},
                "data": {"path": str(scratch / "data"), "seq_len": args.seq_len},
                "training": {"global_batch_size": 1, "max_steps": 100, "precision": "fp32"},
                "training.sequence_parallel_size": ranks,
                "training.engine": "auto" if engine == "z2" else engine,
                "training.output_dir": str(scratch / engine),
            }
            with Contestant(second_step, settings, engine, ranks=ranks) as contestant:
                results[engine] = max(contestant.take_turn().result)

    alone, _, loss_alone = results["single"]
    rows = []
    for engine, (taken, planned, loss) in results.items():
        name = "one process" if engine == "single" else f"{engine} x {RANKS}"
        figures = [f"{taken / 1e6:,.0f}", f"{taken / alone:.2f}", f"{planned / 1e6:,.0f}"]
        rows.append([name, *figures, f"{abs(loss - loss_alone):.0e}"])
    show_table(("engine", "activations, MB a rank", "of one process", "planned MB", "loss differs by"), rows)


def second_step(clock: Clock, settings: dict[str, Any], engine: str) -> None:
    """Report how far the second step raises this rank's memory, what the plan expects, and the step's loss.

    The first step loads the libraries' code and touches the optimizer's state, which are no activations.
    """
    run, train_step, planned = Loop.run, Engine.train_step, []

    def note_and_run(loop: Loop) -> Any:
        planned.append(loop.plan.workload.activation_bytes(loop.plan.layout, loop.plan.batch))
        return run(loop)

    def measured_step(trainer: Engine, step: int, *arguments: Any) -> Any:
        hardware.keep_freed_memory(False)  # or this step would fit in what the last one freed
        before = psutil.Process().memory_info().rss
        result = train_step(trainer, step, *arguments)
        if step == 2:
            clock.end_turn((hardware.peak_memory_bytes(DEVICE) - before, planned[0], result.reading.loss))
        return result

    with mock.patch.object(Loop, "run", note_and_run), mock.patch.object(Engine, "train_step", measured_step):
        tinyds.train(settings, ds_config=engine if engine == "z2" else None)
