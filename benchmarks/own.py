"""The example nn.TransformerEncoder model under tinyds, beside the same model in a plain loop."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.contest import DEVICE, Clock, Contestant, median_seconds, say_speed_up, take_turns, workspace
from benchmarks.trainers import LEARNING_RATE, PRECISION, SEED, SEQ_LEN, STEPS_PER_TURN, batches, settings, with_tinyds
from examples.encoder_lm import EncoderLM
from tinyds.core.console import show_table
from tinyds.runtime.hardware import DTYPES

VOCABULARY, BATCH = 50_257, 2


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks own", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(arguments)
    with workspace() as scratch:
        model = {"model.pretrained": None, "model.module": "examples.encoder_lm:EncoderLM"}
        chosen = settings(scratch, BATCH) | model | {"model.vocab_size": VOCABULARY}
        ours, plain = take_turns([Contestant(with_tinyds, chosen), Contestant(in_a_loop, scratch)], 2, args.rounds)
    tokens = STEPS_PER_TURN * BATCH * SEQ_LEN
    rows = [
        (name, f"{tokens / median_seconds(turns):,.0f}", f"{turns[-1].peak_bytes / 1e6:,.0f}")
        for name, turns in (("plain loop", plain), ("tinyds", ours))
    ]
    show_table((PRECISION, "tokens/s", "peak MB"), rows)
    say_speed_up(ours, plain)


def in_a_loop(clock: Clock, scratch: Path) -> None:
    torch.manual_seed(SEED)
    model = EncoderLM(VOCABULARY).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)
    for step, on_host in enumerate(batches(scratch, BATCH), 1):
        windows = on_host.to(DEVICE)
        with torch.autocast(DEVICE.type, DTYPES[PRECISION]) if PRECISION != "fp32" else torch.enable_grad():
            loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_PER_TURN == 0:
            clock.end_turn(loss.item())
