"""Conversations, and packed chat data read with nothing but NumPy and json, as the manual describes it."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F

from support.reference import tokens_of
from support.runs import stories


def conversations(count, seed):
    draw = random.Random(seed)
    sentences = iter(story.partition(". ")[0] for story in stories(5 * count, seed))
    made = []
    for _ in range(count):
        roles = ["system"] * (draw.random() < 0.2) + ["user", "assistant"] * draw.choice([1, 1, 1, 2])
        made.append([{"role": role, "content": next(sentences)} for role in roles])
    return made


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(path, chats):
    return write_rows(path, [{"messages": messages} for messages in chats])


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def blocks_of(folder, split="train"):
    """Each block's conversations, as (ids, whether each is scored)."""
    tokens, size = tokens_of(folder, split).numpy(), manifest_of(folder)["block_size"]
    blocks = []
    for start in range(0, len(tokens), size):
        block = tokens[start : start + size]
        block = block[block >> 29 & 1 == 0]
        starts = np.flatnonzero(block >> 30 & 1)
        assert starts[0] == 0, "a block starts with a conversation"
        parts = np.split(block, starts[1:])
        blocks.append([((part % 2**29).tolist(), (part >> 31 == 0).tolist()) for part in parts])
    return blocks


def packed(folder, split="train"):
    return sorted(conversation for block in blocks_of(folder, split) for conversation in block)


def pairs_of(folder, split="train"):
    return [pair for block in blocks_of(folder, split) for pair in zip(block[::2], block[1::2], strict=True)]


def summed_loss(model, ids, is_scored):
    """Of one conversation, which is run alone."""
    ids, is_scored = torch.tensor(ids), torch.tensor(is_scored[1:])
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return F.cross_entropy(logits[is_scored], ids[1:][is_scored], reduction="sum")


def mean_loss(model, chats):
    return sum(summed_loss(model, *chat) for chat in chats) / sum(sum(is_scored[1:]) for _, is_scored in chats)
