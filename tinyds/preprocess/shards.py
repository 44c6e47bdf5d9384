"""Writes one split's stream of ids as .npy shards."""

import io
import os
from pathlib import Path

import numpy as np

from tinyds.core.files import flush_to_disk, sha256_of
from tinyds.data.manifest import Shard, Split

SHARD_TOKENS = 1 << 24
_HEADER_BYTES = 128  # NumPy pads a flat array's header to this, whatever its length


class ShardWriter:
    """Appends to the split that `state` describes, and keeps `state` up to date. Ids go straight to disk."""

    def __init__(self, folder: Path, name: str, state: Split, dtype: str, block_size: int) -> None:
        self.state = state
        self._folder = folder
        self._name = name
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._block_size = block_size
        self._filled = _unfinished_tokens(state)  # in the shard being written
        if self._filled:  # an interrupted job may have written past the state that it last saved
            os.truncate(self._path, _HEADER_BYTES + self._filled * self._dtype.itemsize)

    @property
    def _path(self) -> Path:
        return self._folder / _next_shard_name(self._name, self.state)

    @property
    def _capacity(self) -> int:
        """How many tokens the current shard takes, in whole blocks.

        Early shards are small, so that an interruption loses little. Later ones grow, so that they stay few.
        """
        doublings = min(len(self.state.shards) // 8, 4)
        tokens = SHARD_TOKENS * 2**doublings
        return max(1, tokens // self._block_size) * self._block_size

    def write(self, ids: np.ndarray) -> bool:
        """Append `ids`, and say whether that finished a shard."""
        shards_before = len(self.state.shards)
        while len(ids):
            part, ids = np.split(ids, [self._capacity - self._filled])
            with self._path.open("ab" if self._filled else "wb") as file:
                if not self._filled:
                    file.write(bytes(_HEADER_BYTES))  # room for the header, which needs the final length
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
        header = io.BytesIO()
        layout = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._filled,)}
        np.lib.format.write_array_header_1_0(header, layout)
        assert header.tell() == _HEADER_BYTES
        with self._path.open("r+b") as file:
            file.write(header.getvalue())
        self.flush()
        self.state.shards.append(Shard(file=self._path.name, tokens=self._filled, sha256=sha256_of(self._path)))
        self._filled = 0


def are_on_disk(folder: Path, splits: dict[str, Split], dtype: str, check_hashes: bool) -> bool:
    """Whether `folder` holds every id that `splits` count, those of an unfinished shard included."""

    def holds(file: str, tokens: int) -> bool:
        path = folder / file
        return path.is_file() and path.stat().st_size >= _HEADER_BYTES + tokens * np.dtype(dtype).itemsize

    for name, split in splits.items():
        unfinished = _unfinished_tokens(split)
        if unfinished and not holds(_next_shard_name(name, split), unfinished):
            return False
        for shard in split.shards:
            if not holds(shard.file, shard.tokens):
                return False
            if check_hashes and sha256_of(folder / shard.file) != shard.sha256:
                return False
    return True


def _next_shard_name(name: str, split: Split) -> str:
    return f"{name}-{len(split.shards):05}.npy"


def _unfinished_tokens(split: Split) -> int:
    return split.tokens - sum(shard.tokens for shard in split.shards)
