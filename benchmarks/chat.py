"""Chat tuning on packed conversations, beside a plain loop over padded batches of the same conversations."""

import argparse
import itertools
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.contest import DEVICE, Clock, Contestant, say_speed_up, take_turns, workspace
from benchmarks.trainers import LEARNING_RATE, PRECISION, SEED, STEPS_PER_TURN, settings, with_tinyds
from tinyds.core.console import say, show_table
from tinyds.data.order import SampleOrder
from tinyds.data.packed import PackedFolder
from tinyds.runtime.hardware import DTYPES
from tinyds.tokenization.chat import marks

BLOCK_SIZE, BATCH, WARMUP = 1024, 2, 2
LLAMA = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks chat", description=__doc__)
    parser.add_argument("sources", nargs="*", help="conversations (default: Python's docstrings, as answers)")
    parser.add_argument("--vocabulary", type=int, default=49_152)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(arguments)
    with workspace(*args.sources or [docstring_conversations()], chat=True) as scratch:
        torch.manual_seed(SEED)
        config = transformers.LlamaConfig(vocab_size=args.vocabulary, tie_word_embeddings=True, **LLAMA)
        transformers.LlamaForCausalLM(config).save_pretrained(scratch / "model")
        chosen = settings(scratch, BATCH)
        ours, plain = take_turns([Contestant(with_tinyds, chosen), Contestant(in_a_loop, scratch)], WARMUP, args.rounds)
        steps = list(
            itertools.islice(_steps(scratch), WARMUP * STEPS_PER_TURN, (WARMUP + args.rounds) * STEPS_PER_TURN)
        )
    scored = sum(marks.count_scored(conversation) for step in steps for conversation in step)
    lengths = [[len(conversation) for conversation in step] for step in steps]
    padding = 1 - sum(map(sum, lengths)) / sum(len(step) * max(step) for step in lengths)
    say(f"{statistics.mean(map(len, steps)):.0f} conversations a step; {padding:.0%} of the plain loop's is padding")
    rows = [
        (name, f"{scored / sum(turn.seconds for turn in turns):,.0f}", f"{turns[-1].peak_bytes / 1e6:,.0f}")
        for name, turns in (("plain loop", plain), ("tinyds", ours))
    ]
    show_table((PRECISION, "assistant tokens/s", "peak MB"), rows)
    say_speed_up(ours, plain)


def docstring_conversations() -> list[dict[str, str]]:
    """Questions about the standard library's functions, of lengths that vary as real ones do."""
    modules = [module for name, module in sorted(sys.modules.items()) if name in sys.stdlib_module_names]
    functions = {
        f"{module.__name__}.{name}": value.__doc__
        for module in modules
        for name, value in vars(module).items()
        if callable(value) and isinstance(value.__doc__, str) and len(value.__doc__) < 600
    }
    rows = [{"prompt": f"What does {name} do?", "completion": text} for name, text in functions.items() if text]
    random.Random(SEED).shuffle(rows)
    return rows


def _steps(scratch: Path) -> Iterator[list[np.ndarray]]:
    """The conversations of each of tinyds's steps."""
    stream = PackedFolder(scratch / "data").stream("train")
    order = SampleOrder([stream.samples(BLOCK_SIZE)], [1], SEED)
    for first in itertools.count(0, BATCH):
        starts = (order[first + row][1] * BLOCK_SIZE for row in range(BATCH))
        yield [each for start in starts for each in marks.conversations_in(stream.read(start, start + BLOCK_SIZE))]


def _labels(conversation: np.ndarray) -> np.ndarray:
    return np.where(marks.has(marks.UNSCORED, conversation), -100, marks.ids_of(conversation))


def in_a_loop(clock: Clock, scratch: Path) -> None:
    model = transformers.LlamaForCausalLM.from_pretrained(scratch / "model").to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=0, fused=True)
    for step, conversations in enumerate(_steps(scratch), 1):
        ids = [torch.from_numpy(marks.ids_of(each)) for each in conversations]
        labels = [torch.from_numpy(_labels(each)) for each in conversations]
        inputs_BT = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True).to(DEVICE)
        labels_BT = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100).to(DEVICE)
        # Padding on the right needs no attention mask, and leaving it out keeps the fastest kernel.
        with torch.autocast(DEVICE.type, DTYPES[PRECISION]) if PRECISION != "fp32" else torch.enable_grad():
            loss = model(inputs_BT, labels=labels_BT, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_PER_TURN == 0:
            clock.end_turn(loss.item())
