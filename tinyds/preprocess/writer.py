"""Batches what an encoder is given, and writes its tokens as each split's .npy shards."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tinyds.core.files import flush_to_disk, sha256_of
from tinyds.data.manifest import Shard, Split
from tinyds.preprocess.documents import Cursor, Documents, ReadContext
from tinyds.preprocess.encoders.base import Encoder, Item
from tinyds.preprocess.folder import HEADER_BYTES, OutputFolder, StagingState, shard_name, unfinished_tokens

SHARD_TOKENS = 1 << 24


def write_shards(
    documents: Documents, encoder: Encoder[Item], folder: OutputFolder, state: StagingState, context: ReadContext
) -> None:
    """Encode and write the documents from where `state` has got to, and save `state` after each finished shard."""
    state.splits = {name: encoder.split_class(**dict(split)) for name, split in state.splits.items()}
    writers = {
        name: ShardWriter(folder.staging, name, split, encoder.dtype, state.block_size)
        for name, split in state.splits.items()
    }
    items = _counted(encoder.items(documents), context.cursor)
    for batch in encoder.encode(_unwritten_batches(items, encoder, state), state):
        finished_a_shard = False
        for name, tokens in batch.tokens.items():
            finished_a_shard |= writers[name].write(tokens)
        state.batches += 1
        state.items += batch.n_items
        state.cursor = context.saved_cursors.last_within(state.items)
        if finished_a_shard:
            for writer in writers.values():
                writer.flush()
            folder.save_state(state)
    for writer in writers.values():
        writer.finish_shard()


def _counted(items: Iterable[Item], cursor: Cursor) -> Iterator[Item]:
    for item in items:
        cursor.items += 1
        yield item


def _unwritten_batches(items: Iterable[Item], encoder: Encoder[Item], state: StagingState) -> Iterator[list[Item]]:
    """Pass over what is written already. Batches depend on the input alone, so the later ones come out the same."""
    if state.cursor:  # the pass began there, and not at the first item
        return batches_of(itertools.islice(items, state.items - state.cursor.items, None), encoder)
    batches = batches_of(items, encoder)
    state.items = sum(map(len, itertools.islice(batches, state.batches)))
    return batches


def batches_of(items: Iterable[Item], encoder: Encoder[Item]) -> Iterator[list[Item]]:
    batch = []
    length = 0
    for item in items:
        batch.append(item)
        length += len(item.content)
        if length >= encoder.batch_characters or len(batch) == encoder.batch_items:
            yield batch
            batch = []
            length = 0
    if batch:
        yield batch


def shard_capacity(number: int, block_size: int) -> int:
    """How many tokens a split's shard of this number takes, in whole blocks.

    Early shards are small, so that an interruption loses little. Later ones grow, so that they stay few.
    """
    tokens = SHARD_TOKENS * 2 ** min(number // 8, 4)
    return max(1, tokens // block_size) * block_size


def shard_header(dtype: str, tokens: int) -> bytes:
    header = io.BytesIO()
    layout = {"descr": np.dtype(dtype).newbyteorder("<").str, "fortran_order": False, "shape": (tokens,)}
    np.lib.format.write_array_header_1_0(header, layout)
    assert header.tell() == HEADER_BYTES
    return header.getvalue()


class ShardWriter:
    """Appends to the split that `state` describes, and keeps `state` up to date. Ids go straight to disk."""

    def __init__(self, folder: Path, name: str, state: Split, dtype: str, block_size: int) -> None:
        self.state = state
        self._folder = folder
        self._name = name
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._block_size = block_size
        self._filled = unfinished_tokens(state)  # in the shard being written
        if self._filled:  # an interrupted job may have written past the state that it last saved
            os.truncate(self._path, HEADER_BYTES + self._filled * self._dtype.itemsize)

    @property
    def _path(self) -> Path:
        return self._folder / shard_name(self._name, len(self.state.shards))

    @property
    def _capacity(self) -> int:
        return shard_capacity(len(self.state.shards), self._block_size)

    def write(self, ids: np.ndarray) -> bool:
        """Append `ids`, and say whether that finished a shard."""
        shards_before = len(self.state.shards)
        while len(ids):
            part, ids = np.split(ids, [self._capacity - self._filled])
            with self._path.open("ab" if self._filled else "wb") as file:
                if not self._filled:
                    file.write(bytes(HEADER_BYTES))  # room for the header, which needs the final length
                file.write(part.astype(self._dtype).data)
            self._filled += len(part)
            self.state.tokens += len(part)
            if self._filled == self._capacity:
                self.finish_shard()
        return len(self.state.shards) > shards_before

    def flush(self) -> None:
        if self._filled:
            flush_to_disk(self._path)

    def finish_shard(self) -> None:
        """Give the current shard its header, and list it in `state`."""
        if not self._filled:
            return
        with self._path.open("r+b") as file:
            file.write(shard_header(self._dtype.name, self._filled))
        self.flush()
        self.state.shards.append(Shard(file=self._path.name, tokens=self._filled, sha256=sha256_of(self._path)))
        self._filled = 0
