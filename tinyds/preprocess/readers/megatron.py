"""Reads the .idx beside a Megatron .bin, which gives the type of the ids and where each document ends."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tinyds.core.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, a version, the type's code, and the counts of sequences and of edges
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class MegatronIndex(NamedTuple):
    dtype: np.dtype
    ends: np.ndarray  # of the documents, counted in ids and in order


def index_beside(path: Path, n_bytes: int) -> MegatronIndex | None:
    """Read the index of the .bin at `path`, which holds `n_bytes`. Returns None if it has none."""
    index = path.with_name(f"{path.name.rpartition('.bin')[0]}.idx")
    if not index.is_file():
        return None
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if not header.startswith(_MAGIC):
        return None
    try:
        _, _, code, n_sequences, n_edges = _HEADER.unpack(header)
        dtype = np.dtype(_DTYPES[code])
        lengths = np.memmap(index, "<i4", "r", _HEADER.size, n_sequences)
        # Each sequence's offset comes between the two. A document is one sequence, or several sentences.
        edges = np.memmap(index, "<i8", "r", _HEADER.size + 12 * n_sequences, n_edges)
        sequence_ends = np.cumsum(lengths, dtype=np.int64)
        ends = sequence_ends[edges[edges > 0] - 1]
        is_whole = sequence_ends[-1] * dtype.itemsize == n_bytes
    except (struct.error, LookupError, ValueError, OverflowError):
        is_whole = False
    if not is_whole:
        raise UserError(
            f"{index} does not describe {path.name}: one of them is truncated or damaged. Write them again."
        )
    return MegatronIndex(dtype, ends)


def with_eos(ids: np.ndarray, start: int, index: MegatronIndex, eos_id: int) -> np.ndarray:
    """Add an EOS to each document that ends in `ids` without one. They begin at `start` in the file."""
    first, last = np.searchsorted(index.ends, [start, start + len(ids)], side="right")
    ends = np.unique(index.ends[first:last]) - start
    return np.insert(ids, ends[ids[ends - 1] != eos_id], eos_id)
