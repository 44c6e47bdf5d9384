"""Decodes the start of the packed data, so that the user can see what a model will be trained on."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tinyds.core.files import inside
from tinyds.data.manifest import TOKENIZER, ChatManifest, Manifest
from tinyds.tokenization.chat.marks import decoded_conversations, with_scored_text_marked

EXCERPT_CHARACTERS = 300


def excerpt(folder: Path, manifest: Manifest) -> str:
    """Read the first ids of the training split back from `folder`, and decode them with its own tokenizer."""
    shard = manifest.splits["train"].shards[0]
    ids = np.load(inside(folder, shard.file), mmap_mode="r")[: 4 * EXCERPT_CHARACTERS]
    tokenizer = Tokenizer.from_str((folder / TOKENIZER / "tokenizer.json").read_text(encoding="utf-8"))
    if isinstance(manifest, ChatManifest):  # the first is the longest, so the shortest near it shows more
        ids = np.load(inside(folder, shard.file), mmap_mode="r")[: 4 * manifest.block_size]
        text = min(map(with_scored_text_marked, decoded_conversations(ids, tokenizer)), key=len)
        return text if len(text) <= EXCERPT_CHARACTERS else f"...{text[-EXCERPT_CHARACTERS:]}"
    text = tokenizer.decode(ids.tolist(), skip_special_tokens=False)
    return text if len(text) <= EXCERPT_CHARACTERS else f"{text[:EXCERPT_CHARACTERS]}..."
