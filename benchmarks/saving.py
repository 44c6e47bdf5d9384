"""How long training waits for a checkpoint, beside DeepSpeed's own save: GPT-2 124M under ZeRO-2 on two ranks."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import tinyds
from benchmarks.contest import Clock, Contestant, spread, take_turns, workspace
from benchmarks.step import SHAPES
from benchmarks.trainers import settings
from tinyds.core.console import show_facts
from tinyds.trainer.loop import Loop


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks saving", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args(arguments).rounds
    with workspace() as scratch:
        SHAPES[2].save_model(scratch)
        ours, theirs = take_turns(
            [Contestant(work, scratch, ranks=2) for work in (tinyds_saves, deepspeed_saves)], 1, rounds
        )
    show_facts(
        [
            ("tinyds, the pause", f"{spread([max(turn.result) for turn in ours])} s"),
            ("tinyds, until checksummed and on disk", f"{spread([turn.seconds for turn in ours])} s"),
            ("DeepSpeed's save_checkpoint", f"{spread([turn.seconds for turn in theirs])} s"),
        ]
    )


def tinyds_saves(clock: Clock, scratch: Path) -> None:
    save = Loop.save

    def timed_save(loop: Loop, *args: Any, **kwargs: Any) -> None:
        clock.restart()
        waited = loop.meter.progress.save_wait_seconds
        save(loop, *args, **kwargs)
        pause = loop.meter.progress.save_wait_seconds - waited
        loop.checkpoints.wait()
        clock.end_turn(pause)

    with mock.patch.object(Loop, "save", timed_save), mock.patch("tinyds.core.console.warn"):
        tinyds.train(
            settings(scratch, 2, ranks=2, save_steps=1, save_total_limit=1) | {"data.seq_len": 8}, ds_config="z2"
        )


def deepspeed_saves(clock: Clock, scratch: Path) -> None:
    from tinyds.engines.zero.internals import deepspeed

    model = transformers.GPT2LMHeadModel.from_pretrained(scratch / "model").train()
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 2, "reduce_bucket_size": 25_000_000}}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), fused=True), config=config
    )
    tokens = torch.arange(8, device=engine.device)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    while True:
        shutil.rmtree(scratch / "native", ignore_errors=True)
        torch.distributed.barrier()
        clock.restart()
        engine.save_checkpoint(scratch / "native")
        clock.end_turn()
