"""Peak memory of whole runs, with their saves, resumes and final writes, beside what `tinyds plan` estimates."""

import argparse
import shutil
from collections.abc import Sequence
from typing import Any
from unittest import mock

import tinyds
from benchmarks.contest import DEVICE, Clock, Contestant, workspace
from tinyds.core.console import say, show_table
from tinyds.runtime.hardware import peak_memory_bytes
from tinyds.trainer.loop import Loop

MODELS = {
    "300m": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 23, "num_attention_heads": 16},
    "30m": {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "num_attention_heads": 8},
}
# For each model: the sequence length, and runs as their legs. A second leg resumes the first.
RUNS = {
    "300m": (32, [[("ddp", 1)], [("z3", 4), ("fsdp", 4)], [("fsdp", 4), ("z3", 4)]]),
    "30m": (512, [[("ddp", 1)], [("z1", 2), ("z2", 2)], [("z3", 2), ("fsdp", 2)]]),
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks memory", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    for name in parser.parse_args(arguments).models:
        seq_len, runs = RUNS[name]
        rows, alone = [], 0
        with workspace(validation=0) as scratch:
            for legs in runs:
                for leg, (engine, ranks) in enumerate(legs, 1):
                    training = {"max_steps": 2 * len(legs), "stop_at_step": 2 * leg, "global_batch_size": 4}
                    training |= {"sample_prompts": [], "save_total_limit": 1, "output_dir": str(scratch / "run")}
                    if engine == "fsdp":
                        training |= {"engine": "fsdp", "fsdp_reshard_after_forward": True}
                    data = {"path": str(scratch / "data"), "seq_len": seq_len}
                    settings = {"model": MODELS[name], "data": data, "training": training}
                    with Contestant(whole_run, settings, engine, ranks=ranks) as contestant:
                        turn = contestant.take_turn()
                    before_saving, estimate, parameters = max(turn.result)
                    alone = alone or turn.peak_bytes
                    stages = "start, save, final" if len(legs) == 1 else ("start, save", "resume, save, final")[leg - 1]
                    megabytes = [f"{size / 1e6:,.0f}" for size in (before_saving, turn.peak_bytes, estimate)]
                    shares = [f"{estimate / turn.peak_bytes - 1:+.0%}", f"{turn.peak_bytes / alone:.2f}"]
                    rows.append([f"{engine if ranks > 1 else 'one process'} x {ranks}", stages, *megabytes, *shares])
                shutil.rmtree(scratch / "run")
        say(f"Llama, {parameters:,} parameters, 4 sequences of {seq_len} tokens")
        show_table(("engine", "stages", "MB before saving", "peak MB", "planned MB", "error", "of one process"), rows)


def whole_run(clock: Clock, settings: dict[str, Any], engine: str) -> None:
    save, seen = Loop.save, []

    def note_and_save(loop: Loop, *args: Any, **kwargs: Any) -> None:
        size = loop.plan.model.size.parameters
        estimate = loop.plan.workload.memory_bytes(loop.plan.layout, loop.plan.batch)
        seen.append((peak_memory_bytes(DEVICE), estimate, size))
        save(loop, *args, **kwargs)

    with mock.patch.object(Loop, "save", note_and_save):
        tinyds.train(settings, ds_config=engine if engine.startswith("z") else None)
    clock.end_turn(seen[0])
