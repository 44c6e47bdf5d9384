"""Reads token ids that are already encoded: rows of a table, NumPy arrays, and .bin files."""

import itertools
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tinyds.core.errors import UserError, first_line
from tinyds.core.options import option
from tinyds.preprocess.documents import EMPTY, PART_LENGTH, Document, Documents, Place, ReadContext
from tinyds.preprocess.readers.columns import Fields, Record
from tinyds.preprocess.readers.streams import refuse_other_than_data, uncompressed
from tinyds.tokenization.chat.labelled import IGNORED_LABEL, MASK_COLUMNS
from tinyds.tokenization.vocabulary import Vocabulary

MASK_COLUMN = "attention_mask"
LABELS_COLUMN = "labels"
_ROWS_INSPECTED = 1000
# llm.c and modded-nanogpt put a header before the ids: a magic number, a version and the count of ids.
_BIN_HEADER_BYTES = 1024
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}
# Megatron's .idx gives the type of the ids, and where each document ends.
_IDX_MAGIC = b"MMIDIDX\0\0"
_IDX_HEADER = struct.Struct("<9sQBQQ")  # the magic, a version, the type's code, and the counts of sequences and edges
_IDX_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def read_id_rows(source: str, records: Iterator[Record], column: str, context: ReadContext) -> Documents:
    """Read a column of ids. Unpadded rows of one length are blocks of a packed stream; any others are documents."""
    rows = _unpadded_rows(records, column, context)
    head = list(itertools.islice(rows, _ROWS_INSPECTED))
    if not head:
        return
    lengths = [len(row.content) for row, _ in head]
    # The last block of a packed stream may be short.
    uneven = any(length != lengths[0] for length in lengths[:-1]) or lengths[-1] > lengths[0]
    any_padded = any(padded for _, padded in head)
    # A source's first file decides for the others, since a small split may happen to have no short row.
    documents = context.cursor.rows_are_documents.setdefault(source, uneven or any_padded)
    if documents:
        context.observer.note(f"the rows of {source} are documents, and each ends with one EOS.")
    elif context.reads_a_group:  # which may lack that file. If that is packed too, the scan refuses the source
        documents = True
    else:
        context.observer.note(f"the rows of {source} are already packed, and get no EOS.")
    for row, padded in itertools.chain(head, rows):
        row.packed = not (documents or padded)
        yield row


def _unpadded_rows(records: Iterator[Record], column: str, context: ReadContext) -> Iterator[tuple[Document, bool]]:
    """Yield each row without its padding, and whether it had any."""
    for place, fields in records:
        vocab_size = vocabulary_for(place.name, context).size
        mask = fields.get(MASK_COLUMN)
        try:
            row = np.asarray([] if fields[column] is None else fields[column])
            ids = row if mask is None else row[np.asarray(mask, bool)]
            well_formed = row.ndim == 1 and (row.dtype.kind in "iu" or not row.size)
        except (KeyError, ValueError, IndexError):
            well_formed = False
        if not well_formed:
            context.bad_record(place, f'"{column}" is not a list of integers as long as its {MASK_COLUMN}')
        elif not ids.size:
            context.cursor.skipped[EMPTY] += 1
        else:
            _refuse_masked_labels(place, fields, context)
            others = {name: value for name, value in fields.items() if name not in (column, MASK_COLUMN, LABELS_COLUMN)}
            yield Document(checked_ids(ids, vocab_size, str(place)), place, others), len(ids) < len(row)


def _refuse_masked_labels(place: Place, fields: Fields, context: ReadContext) -> None:
    """Refuse a row whose labels or masks keep ids out of the loss, other than its padding and the two at its ends."""
    for column, unscored in {LABELS_COLUMN: IGNORED_LABEL, **dict.fromkeys(MASK_COLUMNS, 0)}.items():
        values = fields.get(column)
        if not isinstance(values, list | np.ndarray) or unscored not in values:
            continue
        mask = fields.get(MASK_COLUMN)
        is_ignored = np.asarray(values) == unscored
        if mask is not None and len(mask) == len(values):
            is_ignored = is_ignored[np.asarray(mask, bool)]
        if is_ignored[1:-1].any():
            context.refuse(
                "masked-labels",
                f"{place}: the {column} column keeps some ids out of the loss, but plain text trains on every id",
                f"Pass {option('chat')} to keep them out. If those ids are padding, mark them with an {MASK_COLUMN} "
                "column",
            )


def read_id_file(path: Path, context: ReadContext) -> Documents:
    """Read a .npy or .bin file as one stream. It is not mapped, because mapped pages count as resident memory."""
    vocabulary = vocabulary_for(str(path), context)
    with uncompressed(path) as plain:
        with plain.open("rb") as file:  # by content, because Dolma and OLMo name their bare ids .npy
            head = file.read(512)
        refuse_other_than_data(path, head, "Save the ids with numpy.save, and not with torch.save or numpy.savez")
        is_npy = head.startswith(np.lib.format.MAGIC_PREFIX)
        index = None if is_npy else _megatron_index(path, plain.stat().st_size)
        if index:
            dtype, offset, count = index.dtype, 0, plain.stat().st_size // index.dtype.itemsize
        elif is_npy:
            dtype, offset, count = _npy_layout(path, plain)
        else:
            dtype, offset, count = _bin_layout(path, plain, vocabulary.size)
        for start in range(0, count, PART_LENGTH):
            ids = np.fromfile(plain, dtype, min(PART_LENGTH, count - start), offset=offset + start * dtype.itemsize)
            context.observer.advance(path.stat().st_size * len(ids) // count)
            ids = checked_ids(ids, vocabulary.size, str(path), start)
            last = start + len(ids) == count
            if index:
                n_read = len(ids)
                ids = _with_eos(ids, start, index, vocabulary.eos_id)
                if len(ids) > n_read:
                    context.observer.note(f"the documents of {path} get an EOS, where its .idx ends them.", "idx")
            yield Document(ids, Place(str(path), "id", start), fields={}, first=start == 0, last=last, packed=True)


def _npy_layout(path: Path, plain: Path) -> tuple[np.dtype, int, int]:
    """Return the type of a .npy file's ids, the byte at which they start, and their count."""
    try:
        array = np.lib.format.open_memmap(plain, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not a whole array of ids ({first_line(error)}). Write it again.") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UserError(f"{path} holds {array.dtype}, or is in column order. Save the ids as integers in row order.")
    return array.dtype, array.offset, math.prod(array.shape)


def _bin_layout(path: Path, plain: Path, vocab_size: int) -> tuple[np.dtype, int, int]:
    """Return the type of a .bin file's ids, the byte at which they start, and their count."""
    words = np.fromfile(plain, "<u4", 4096)
    has_header = words.size > 0 and int(words[0]) in _DTYPE_BY_MAGIC
    if has_header:
        dtype = np.dtype(_DTYPE_BY_MAGIC[int(words[0])])
        offset = _BIN_HEADER_BYTES
    else:
        dtype = _bare_dtype(words, vocab_size)
        offset = 0
    count, extra = divmod(plain.stat().st_size - offset, dtype.itemsize)
    if extra or count < 0 or (has_header and count != words[2]):
        raise UserError(f"{path} is truncated, or does not hold {dtype.name} ids. Write it again.")
    return dtype, offset, count


def _bare_dtype(words: np.ndarray, vocab_size: int) -> np.dtype:
    """Tell how wide bare ids are from their first 32-bit words. Ids leave the upper half of a wider type zero."""
    if words.size >= 4 and words.any():
        if not words[1::2].any():
            return np.dtype("<i8")
        if words.max() < 1 << 16:
            return np.dtype("<u4")
    return np.dtype("<u4" if vocab_size > 1 << 16 else "<u2")


def vocabulary_for(name: str, context: ReadContext) -> Vocabulary:
    """The tokenizer of an input that holds ids."""
    if context.vocabulary is None:
        raise UserError(f"{name} holds token ids. Name the tokenizer that made them, as in {option('tokenizer')} gpt2.")
    context.cursor.seen.add("ids")
    return context.vocabulary


def checked_ids(ids: np.ndarray, vocab_size: int, place: str, start: int = 0) -> np.ndarray:
    if ids.min() < 0 or ids.max() >= vocab_size:
        index = int(np.argmax((ids < 0) | (ids >= vocab_size)))
        raise UserError(
            f"{place}: id {ids[index]} at position {start + index:,} is outside the vocabulary of {vocab_size:,}. "
            f"Pass the {option('tokenizer')} that made these ids."
        )
    return ids.astype(np.uint32)


class _MegatronIndex(NamedTuple):
    dtype: np.dtype
    ends: np.ndarray  # of the documents, counted in ids and in order


def _megatron_index(path: Path, n_bytes: int) -> _MegatronIndex | None:
    """Read the .idx beside the .bin at `path`, which holds `n_bytes`. Returns None if it has none."""
    index = path.with_name(f"{path.name.rpartition('.bin')[0]}.idx")
    if not index.is_file():
        return None
    with index.open("rb") as file:
        header = file.read(_IDX_HEADER.size)
    if not header.startswith(_IDX_MAGIC):
        return None
    try:
        _, _, code, n_sequences, n_edges = _IDX_HEADER.unpack(header)
        dtype = np.dtype(_IDX_DTYPES[code])
        lengths = np.memmap(index, "<i4", "r", _IDX_HEADER.size, n_sequences)
        # Each sequence's offset comes between the two. A document is one sequence, or several sentences.
        edges = np.memmap(index, "<i8", "r", _IDX_HEADER.size + 12 * n_sequences, n_edges)
        sequence_ends = np.cumsum(lengths, dtype=np.int64)
        ends = sequence_ends[edges[edges > 0] - 1]
        is_whole = sequence_ends[-1] * dtype.itemsize == n_bytes
    except (struct.error, LookupError, ValueError, OverflowError):
        is_whole = False
    if not is_whole:
        raise UserError(
            f"{index} does not describe {path.name}: one of them is truncated or damaged. Write them again."
        )
    return _MegatronIndex(dtype, ends)


def _with_eos(ids: np.ndarray, start: int, index: _MegatronIndex, eos_id: int) -> np.ndarray:
    """Add an EOS to each document that ends in `ids` without one. They begin at `start` in the file."""
    first, last = np.searchsorted(index.ends, [start, start + len(ids)], side="right")
    ends = np.unique(index.ends[first:last]) - start
    return np.insert(ids, ends[ids[ends - 1] != eos_id], eos_id)
