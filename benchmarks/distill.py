"""Distillation over GPT-2's 50,257 ids, beside a plain loop that holds both models' logits."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from benchmarks.contest import DEVICE, ON_GPU, Clock, Contestant, median_seconds, say_speed_up, take_turns, workspace
from benchmarks.trainers import LEARNING_RATE, PRECISION, SEQ_LEN, STEPS_PER_TURN, Shape, batches, settings, with_tinyds
from tinyds.core.console import say, show_table
from tinyds.runtime.hardware import DTYPES

VOCABULARY, TEMPERATURE, WARMUP = 50_257, 2.0, 2
STUDENT = Shape(768, 6, 12, VOCABULARY, 8) if ON_GPU else Shape(128, 4, 4, VOCABULARY, 2)
TEACHER = Shape(768, 12, 12, VOCABULARY, 8) if ON_GPU else Shape(256, 4, 4, VOCABULARY, 2)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks distill", description=__doc__)
    parser.add_argument("--alpha", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(arguments)

    with workspace() as scratch:
        STUDENT.save_model(scratch)
        TEACHER.save_model(scratch / "teacher")
        loss = {
            "type": "distill",
            "teacher": str(scratch / "teacher/model"),
            "temperature": TEMPERATURE,
            "alpha": args.alpha,
        }
        contestants = [
            Contestant(with_tinyds, settings(scratch, STUDENT.batch) | {"loss": loss}),
            Contestant(in_a_loop, scratch, args.alpha),
        ]
        ours, plain = take_turns(contestants, WARMUP, args.rounds)

    say(f"a student of {STUDENT}, and a teacher of {TEACHER.width} x {TEACHER.layers}")
    tokens = STUDENT.batch * SEQ_LEN * STEPS_PER_TURN
    rows = [
        (name, f"{tokens / median_seconds(turns):,.0f}", f"{turns[-1].peak_bytes / 1e6:,.0f}")
        for name, turns in (("plain loop", plain), ("tinyds", ours))
    ]
    show_table((PRECISION, "tokens/s", "peak MB"), rows)
    say_speed_up(ours, plain)


def in_a_loop(clock: Clock, scratch: Path, alpha: float) -> None:
    student = transformers.GPT2LMHeadModel.from_pretrained(scratch / "model").to(DEVICE).train()
    teacher = transformers.GPT2LMHeadModel.from_pretrained(scratch / "teacher/model", dtype=DTYPES[PRECISION]).to(
        DEVICE
    )
    optimizer = torch.optim.AdamW(student.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, DTYPES[PRECISION]) if PRECISION != "fp32" else torch.enable_grad():
            with torch.no_grad():
                wanted_NV = (
                    teacher(windows[:, :-1], use_cache=False).logits.flatten(0, 1).float() / TEMPERATURE
                ).log_softmax(1)
            logits_NV = student(windows[:, :-1], use_cache=False).logits.flatten(0, 1).float()
        divergence = F.kl_div(
            (logits_NV / TEMPERATURE).log_softmax(1), wanted_NV, reduction="batchmean", log_target=True
        )
        loss = alpha * TEMPERATURE**2 * divergence
        return loss + (1 - alpha) * F.cross_entropy(logits_NV, windows[:, 1:].flatten()) if alpha < 1 else loss

    for step, windows in enumerate(batches(scratch, STUDENT.batch), 1):
        loss = loss_of(windows.to(DEVICE))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_PER_TURN == 0:
            clock.end_turn(loss.item())
