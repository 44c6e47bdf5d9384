"""Reads conversations that were tokenized elsewhere: rows of ids, with labels or masks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tinyds.tokenization.chat.cells import BrokenConversation, list_in

MASK_COLUMNS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")  # 1 for each token that is scored
_FOR_EACH_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", *MASK_COLUMNS)
TOKEN_COLUMNS = (*_FOR_EACH_TOKEN, "seq_lengths")
IGNORED_LABEL = -100


class LabelledIds(NamedTuple):
    ids: np.ndarray
    is_scored: np.ndarray


def has_labelled_ids(filled: Mapping[str, Any]) -> bool:
    return "input_ids" in filled and any(name in filled for name in ("labels", *MASK_COLUMNS))


def labelled_ids_in(filled: Mapping[str, Any]) -> list[LabelledIds]:
    """The conversations of a row, without its padding. A token is scored if the labels and every mask say so."""
    rows = {name: _integers(name, filled[name]) for name in _FOR_EACH_TOKEN if name in filled}
    if len({len(row) for row in rows.values()}) > 1:
        raise BrokenConversation(f"its {' and '.join(rows)} differ in length")
    if "attention_mask" in rows:
        is_kept = rows["attention_mask"] != 0
        rows = {name: row[is_kept] for name, row in rows.items()}

    ids = rows["input_ids"]
    labels = rows.get("labels", ids)
    is_scored = labels != IGNORED_LABEL
    if np.any(labels[is_scored] != ids[is_scored]):
        raise BrokenConversation(f"each label must be the id at its own place, not shifted, or {IGNORED_LABEL}")
    for name in filter(rows.__contains__, MASK_COLUMNS):
        if not np.isin(rows[name], (0, 1)).all():
            raise BrokenConversation(f'"{name}" must hold only 0 and 1')
        is_scored &= rows[name] == 1

    starts = _later_starts(rows, filled)
    return list(map(LabelledIds, np.split(ids, starts), np.split(is_scored, starts)))


def _later_starts(rows: Mapping[str, np.ndarray], filled: Mapping[str, Any]) -> list[int]:
    """Where each conversation but the first starts, in a row that another tool has packed with several."""
    length = len(rows["input_ids"])
    starts: set[int] = set()
    if "position_ids" in rows:
        starts.update(np.flatnonzero(rows["position_ids"] == 0).tolist())
    if "attention_mask" in rows:  # which may number the conversations: 1, 1, 2, 2, 2
        starts.update((np.flatnonzero(np.diff(rows["attention_mask"])) + 1).tolist())
    if "seq_lengths" in filled:
        lengths = _integers("seq_lengths", filled["seq_lengths"])
        if lengths.sum() != length or np.any(lengths < 0):
            raise BrokenConversation(f'its "seq_lengths" do not add up to its {length:,} ids')
        starts.update(np.cumsum(lengths).tolist())
    return sorted(starts - {0, length})


def _integers(column: str, value: Any) -> np.ndarray:
    items = list_in(column, value)
    if not all(isinstance(item, int | float) and abs(item) < 2**53 and item == int(item) for item in items):
        raise BrokenConversation(f'"{column}" is not a list of integers')
    return np.array(items, np.int64)
