"""Reads token ids that are already encoded: rows of a table, NumPy arrays, and .bin files."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tinyds.core.errors import UserError, first_line
from tinyds.core.options import option
from tinyds.preprocess.documents import PART_LENGTH, DocumentPart, ReadContext
from tinyds.preprocess.readers.megatron import index_beside, with_eos
from tinyds.preprocess.readers.streams import uncompressed

MASK_COLUMN = "attention_mask"
LABELS_COLUMN = "labels"
_IGNORED_LABEL = -100
_ROWS_INSPECTED = 1000
# llm.c and modded-nanogpt put a header before the ids: a magic number, a version and the count of ids.
_BIN_HEADER_BYTES = 1024
_DTYPE_BY_MAGIC = {20240520: "<u2", 20240801: "<u4"}


def read_id_rows(
    name: str, source: str, unit: str, records: Iterator[tuple[int, dict[str, Any]]], column: str, context: ReadContext
) -> Iterator[DocumentPart]:
    """Read a column of ids. Unpadded rows of one length are blocks of a packed stream; any others are documents."""
    rows = _unpadded_rows(name, unit, records, column, context)
    head = list(itertools.islice(rows, _ROWS_INSPECTED))
    if not head:
        return
    lengths = [len(ids) for ids, _ in head]
    # The last block of a packed stream may be short.
    uneven = any(length != lengths[0] for length in lengths[:-1]) or lengths[-1] > lengths[0]
    any_padded = any(padded for _, padded in head)
    # A source's first file decides for the others, since a small split may happen to have no short row.
    documents = context.rows_are_documents.setdefault(source, uneven or any_padded)
    kind = "documents, and each ends with one EOS" if documents else "already packed, and get no EOS"
    context.observer.note(f"the rows of {source} are {kind}.")
    for ids, padded in itertools.chain(head, rows):
        yield DocumentPart(ids, packed=not (documents or padded))


def _unpadded_rows(
    name: str, unit: str, records: Iterator[tuple[int, dict[str, Any]]], column: str, context: ReadContext
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each row's ids without padding, and whether it had padding."""
    vocab_size = vocab_size_for(name, context)
    for number, fields in records:
        place = f"{name}, {unit} {number:,}"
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
            context.skipped["empty document"] += 1
        else:
            _refuse_masked_labels(place, fields, context)
            yield checked_ids(ids, vocab_size, place, 0), len(ids) < len(row)


def _refuse_masked_labels(place: str, fields: dict[str, Any], context: ReadContext) -> None:
    """Refuse a row whose labels keep ids out of the loss, other than its padding and the two at its ends."""
    labels = fields.get(LABELS_COLUMN)
    if not isinstance(labels, list | np.ndarray) or _IGNORED_LABEL not in labels:
        return
    mask = fields.get(MASK_COLUMN)
    is_ignored = np.asarray(labels) == _IGNORED_LABEL
    if mask is not None and len(mask) == len(labels):
        is_ignored = is_ignored[np.asarray(mask, bool)]
    if is_ignored[1:-1].any():
        context.refuse(
            "masked-labels",
            f"{place}: the {LABELS_COLUMN} column keeps some ids out of the loss, but plain text trains on every id",
            f"Pass {option('chat')} to keep the labels. If those ids are padding, mark them with an {MASK_COLUMN} "
            "column",
        )


def read_id_file(path: Path, context: ReadContext) -> Iterator[DocumentPart]:
    """Read a .npy or .bin file as one stream. It is not mapped, because mapped pages count as resident memory."""
    vocab_size = vocab_size_for(str(path), context)
    with uncompressed(path) as plain:
        with plain.open("rb") as file:  # by content, because Dolma and OLMo name their bare ids .npy
            is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        index = None if is_npy else index_beside(path, plain.stat().st_size)
        if index:
            dtype, offset, count = index.dtype, 0, plain.stat().st_size // index.dtype.itemsize
            context.cursors.here.is_mended = True
        elif is_npy:
            dtype, offset, count = _npy_layout(path, plain)
        else:
            dtype, offset, count = _bin_layout(path, plain, vocab_size)
        for start in range(0, count, PART_LENGTH):
            ids = np.fromfile(plain, dtype, min(PART_LENGTH, count - start), offset=offset + start * dtype.itemsize)
            context.observer.advance(path.stat().st_size * len(ids) // count)
            ids = checked_ids(ids, vocab_size, str(path), start)
            last = start + len(ids) == count
            if index:
                assert context.eos_id is not None
                n_read = len(ids)
                ids = with_eos(ids, start, index, context.eos_id)
                if len(ids) > n_read and context.first_time("Megatron's EOS"):
                    context.observer.note(f"the documents of {path} get an EOS, where its .idx ends them.")
            yield DocumentPart(ids, last=last, packed=True)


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


def vocab_size_for(name: str, context: ReadContext) -> int:
    if context.vocab_size is None:
        raise UserError(f"{name} holds token ids. Name the tokenizer that made them, as in {option('tokenizer')} gpt2.")
    return context.vocab_size


def checked_ids(ids: np.ndarray, vocab_size: int, place: str, start: int) -> np.ndarray:
    if ids.min() < 0 or ids.max() >= vocab_size:
        index = int(np.argmax((ids < 0) | (ids >= vocab_size)))
        raise UserError(
            f"{place}: id {ids[index]} at position {start + index:,} is outside the vocabulary of {vocab_size:,}. "
            f"Pass the {option('tokenizer')} that made these ids."
        )
    return ids.astype(np.uint32)
