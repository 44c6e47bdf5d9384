"""--dedup: finds copies by sorting the documents' sketches, a part at a time, so that memory stays flat.

An exact sketch is a 128-bit hash, and a near one is a MinHash signature for each facet. Eight bytes of it make a key.
Documents that share any key are candidates, and the later one is a copy if enough of their sketches agree.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tinyds.preprocess.curation.minhash import HASHES
from tinyds.preprocess.workspace import Workspace

KEYS_AT_ONCE = 1 << 22
_PAIRS_AT_ONCE = 1 << 16


class Likeness(NamedTuple):
    reason: str  # as in the manifest
    keys: int  # for each document
    agreement: float  # the least share of equal bytes, in each facet


EXACT = Likeness("duplicate", keys=1, agreement=1.0)
# At a Jaccard similarity of 0.9, one of 16 keys is shared 99.99% of the time. At 0.5, one is 6% of the time, so the
# signatures are compared too, and under one pair in ten million passes.
NEAR = Likeness("near_duplicate", keys=HASHES // 8, agreement=0.75)


class Spill(NamedTuple):
    """Consecutive documents, whose numbers lie in the files of this name."""

    name: str
    first: int  # the number of its first document, in the whole scan
    documents: int


class KeyRange(NamedTuple):
    """One task's share of the keys."""

    likeness: Likeness
    spills: Sequence[Spill]
    verdicts: str  # the file of the verdicts so far. A document that is removed already is no one's original
    lowest: int
    highest: int


def save_sketches(workspace: Workspace, name: str, likeness: Likeness, sketches: np.ndarray) -> None:
    """Save sketches of the shape (documents, facets, bytes), and their keys in order."""
    # The facets take turns in a key, or all the answers to one long prompt would have the same keys.
    places = np.arange(8 * likeness.keys)
    by_facet = places % sketches.shape[1] * sketches.shape[2] + places
    keys = sketches.reshape(len(sketches), -1).take(by_facet, axis=1).view("<u8").ravel()
    order = np.argsort(keys)
    workspace.save(f"{name}.{likeness.reason}.sketches", sketches)
    workspace.save(f"{name}.{likeness.reason}.keys", keys[order])
    workspace.save(f"{name}.{likeness.reason}.rows", (order // likeness.keys).astype("<u4"))


def hashes_in(workspace: Workspace, spill: Spill) -> np.ndarray:
    """64 bits of each document's exact sketch."""
    return workspace.load(f"{spill.name}.{EXACT.reason}.sketches").view("<u8")[:, 0, 0]


def key_ranges(likeness: Likeness, spills: Sequence[Spill], verdicts: str) -> Iterator[KeyRange]:
    count = math.ceil(sum(spill.documents for spill in spills) * likeness.keys / KEYS_AT_ONCE)
    for number in range(count):
        yield KeyRange(likeness, spills, verdicts, 2**64 * number // count, 2**64 * (number + 1) // count - 1)


def find_copies(workspace: Workspace, task: KeyRange) -> tuple[np.ndarray, np.ndarray]:
    """Return the documents that are copies, in order, and an earlier one that each is a copy of."""
    copies, originals = _candidates(workspace, task)
    is_alike = np.zeros(len(copies), bool)
    for start in range(0, len(copies), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        is_equal = _sketches(workspace, task, copies[some]) == _sketches(workspace, task, originals[some])
        is_alike[some] = is_equal.mean(axis=2).min(axis=1) >= task.likeness.agreement
    copies, firsts = np.unique(copies[is_alike], return_index=True)
    return copies, originals[is_alike][firsts]


def _candidates(workspace: Workspace, task: KeyRange) -> tuple[np.ndarray, np.ndarray]:
    """Pair each document with the first that has the same key. The pairs are distinct, and in order."""
    keys, documents = _keys_in(workspace, task)
    order = np.argsort(keys)
    keys, documents = keys[order], documents[order]
    is_new_key = np.ones(len(keys), bool)
    is_new_key[1:] = keys[1:] != keys[:-1]
    starts = np.flatnonzero(is_new_key)
    firsts = np.repeat(np.minimum.reduceat(documents, starts), np.diff(starts, append=len(keys)))
    is_later = documents != firsts
    return distinct_pairs(documents[is_later], firsts[is_later])


def _keys_in(workspace: Workspace, task: KeyRange) -> tuple[np.ndarray, np.ndarray]:
    verdicts = workspace.load(task.verdicts)
    all_keys, all_documents = [], []
    for spill in task.spills:
        name = f"{spill.name}.{task.likeness.reason}"
        keys = workspace.load(f"{name}.keys")
        start = np.searchsorted(keys, np.uint64(task.lowest))
        stop = np.searchsorted(keys, np.uint64(task.highest), side="right")
        documents = workspace.load(f"{name}.rows")[start:stop].astype(np.int64) + spill.first
        is_kept = verdicts[documents] == 0
        all_keys.append(keys[start:stop][is_kept])
        all_documents.append(documents[is_kept])
    return np.concatenate(all_keys), np.concatenate(all_documents)


def _sketches(workspace: Workspace, task: KeyRange, documents: np.ndarray) -> np.ndarray:
    wanted, places = np.unique(documents, return_inverse=True)
    by_spill = np.split(wanted, np.searchsorted(wanted, [spill.first for spill in task.spills[1:]]))
    found = [
        workspace.load(f"{spill.name}.{task.likeness.reason}.sketches")[numbers - spill.first]
        for spill, numbers in zip(task.spills, by_spill, strict=True)
        if len(numbers)
    ]
    return np.concatenate(found)[places]


def distinct_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct pairs of `first[i]` and `second[i]`, in order."""
    order = np.lexsort((second, first))
    first, second = first[order], second[order]
    is_new = np.ones(len(first), bool)
    is_new[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return first[is_new], second[is_new]
