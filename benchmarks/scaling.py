"""What each engine's exchanges cost on two ranks of one core: their bytes, and the speed that is left."""

import argparse
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.contest import Clock, Contestant, Turn, median_seconds, speed_ups, spread, take_turns, workspace
from benchmarks.trainers import PRECISION, STEPS_PER_TURN, with_tinyds
from tinyds.config.resolve import load_config
from tinyds.core.console import say, show_table
from tinyds.core.libraries import quiet_libraries
from tinyds.planning.make import make_plan
from tinyds.runtime.hardware import Machine

RANKS, SEQ_LEN, MICRO_BATCHES = 2, 256, 8
LLAMA = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 8192}  # 7.4M parameters
ENGINES = {
    "ddp": (None, {"engine": "ddp"}),
    "fsdp": (None, {}),
    "z1": ("z1", {}),
    "z2": ("z2", {}),
    "fsdp-resharding": (None, {"fsdp_reshard_after_forward": True}),
    "z3": ("z3", {}),
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks scaling", description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES)[1:], default=list(ENGINES)[1:], help="beside ddp")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(arguments)
    names = ["ddp", *args.engines]
    say(f"Llama of 7.4M parameters, {PRECISION}, {MICRO_BATCHES} micro-batches of {SEQ_LEN} tokens on each rank")
    with workspace() as scratch:
        contestants = [Contestant(alone, settings(scratch, MICRO_BATCHES), ranks=RANKS)]
        contestants += [contestant(scratch, name, MICRO_BATCHES) for name in names]
        independent, *engines = take_turns(contestants, 2, args.rounds)
        with_one = take_turns([contestant(scratch, name, 1) for name in names], 2, 3)
        planned = [planned_bytes(scratch, name) for name in names]

    rows = [["independent processes", tokens_per_second(independent), *[""] * 5]]
    for name, turns, one, plan in zip(names, engines, with_one, planned, strict=True):
        speeds = [spread(speed_ups(turns, other)) for other in (engines[0], independent)]
        traffic = [f"{sent_bytes(turns) / 1e6:.0f}", f"{plan / 1e6:.0f}", f"{sent_bytes(turns) / sent_bytes(one):.2f}"]
        rows.append([name, tokens_per_second(turns), *speeds, *traffic])
    header = ("", "tokens/s", "against DDP", "against independent", "MB a step", "planned", "against 1 micro-batch")
    show_table(header, rows)


def settings(scratch: Path, micro_batches: int, **training: Any) -> dict[str, Any]:
    training |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": micro_batches, "max_steps": 1000}
    training |= {"precision": PRECISION, "eval_steps": 0, "save_steps": 0}
    return {"model": LLAMA, "data.path": str(scratch / "data"), "data.seq_len": SEQ_LEN, "training": training}


def contestant(scratch: Path, engine: str, micro_batches: int) -> Contestant:
    ds_config, training = ENGINES[engine]
    return Contestant(on_one_core, settings(scratch, micro_batches, **training), ds_config, ranks=RANKS)


def on_one_core(clock: Clock, chosen: dict[str, Any], ds_config: str | None = None) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    with_tinyds(clock, chosen, ds_config)


def alone(clock: Clock, chosen: dict[str, Any]) -> None:
    """Train a model of this process's own, while the other process does the same."""
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "MASTER_PORT"):
        del os.environ[name]
    on_one_core(clock, chosen)


def planned_bytes(scratch: Path, engine: str) -> int:
    """What `tinyds plan` says that all ranks send in a step."""
    ds_config, training = ENGINES[engine]
    config = load_config([], ds_config, settings(scratch, MICRO_BATCHES, output_dir=str(scratch / "none"), **training))
    with quiet_libraries():
        plan = make_plan(config, Machine.of(torch.device("cpu"), RANKS, RANKS))
    return RANKS * plan.workload.exchanged_bytes(plan.layout, plan.batch)


def tokens_per_second(turns: list[Turn]) -> str:
    return f"{STEPS_PER_TURN * RANKS * MICRO_BATCHES * SEQ_LEN / median_seconds(turns):,.0f}"


def sent_bytes(turns: list[Turn]) -> float:
    return statistics.median(turn.loopback_bytes for turn in turns) / STEPS_PER_TURN
