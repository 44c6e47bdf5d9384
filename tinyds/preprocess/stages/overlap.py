"""Keeps the documents of a held-out source out of the other splits.

Only a hash of each held-out document is kept, so memory does not grow with the training text.
"""

import array
import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import xxhash

from tinyds.core.options import option
from tinyds.preprocess.documents import PART_LENGTH, Document, Documents, Place
from tinyds.preprocess.pipeline import Pipeline, Stage
from tinyds.preprocess.settings import HELD_OUT
from tinyds.tokenization.vocabulary import Vocabulary

Content = str | np.ndarray
_EMPTY = xxhash.xxh3_64_intdigest(b"")
_REASONS = {"train": "held_out", "validation": "in_test"}  # as in the manifest
_TELLING_IDS = 128  # a shorter block of a stream may lie in two different documents


class OverlapRemoval(Stage):
    """Removes each document, row or file of ids that is held out as a whole. The test split loses nothing."""

    prepared: "dict[str, HeldOutDocuments]"  # by the split that they are removed from

    @classmethod
    def prepare(cls, upstream: Pipeline) -> "dict[str, HeldOutDocuments]":
        if upstream.inputs.keys().isdisjoint(HELD_OUT):
            return {}
        context = upstream.begin_pass("Reading the held-out sources")
        first = next(upstream.read("train", context))

        def read(splits: list[str]) -> Documents:
            own_context = upstream.new_context()
            own_context.cursor.rows_are_documents.update(context.cursor.rows_are_documents)  # as training decides it
            for split in splits:
                yield from upstream.read(split, own_context)

        def documents_of(*splits: str) -> HeldOutDocuments:
            given = [split for split in splits if split in upstream.inputs]
            return HeldOutDocuments(partial(read, given), upstream.vocabulary)

        held_out = {"train": documents_of(*HELD_OUT)}
        held_out["train"].hashes(of_text=isinstance(first.content, str))  # now, under this pass's progress bar
        if all(split in upstream.inputs for split in HELD_OUT):
            test = documents_of("test")
            if test.holds_all(documents_of("validation")):
                way_out = f"Give each its own source, or pass {option('test')} 0 for none"
                context.refuse("same-held-out", "every validation document is in the test split too", way_out)
            else:
                held_out["validation"] = test
        return held_out

    def apply(self, documents: Documents, split: str) -> Documents:
        return self._without(self.prepared[split], documents, _REASONS[split]) if split in self.prepared else documents

    def _without(self, held_out: "HeldOutDocuments", documents: Documents, reason: str) -> Documents:
        n_removed = 0
        for document in documents:
            if document.first:
                n_removed = held_out.count_if_held_whole(document)
                if n_removed:
                    self.context.remove(document, reason, count=n_removed)
            if not n_removed:
                yield document


class PackedOverlapRemoval(OverlapRemoval):
    """Removes the held-out documents that lie inside packed ids. It cuts the ids anew, so it comes after Holdout."""

    @classmethod
    def prepare(cls, upstream: Pipeline) -> "dict[str, HeldOutDocuments]":
        return upstream.prepared[OverlapRemoval]

    def _without(self, held_out: "HeldOutDocuments", documents: Documents, reason: str) -> Documents:
        for (split, packed), group in itertools.groupby(documents, lambda each: (each.split, each.packed)):
            if not packed:
                yield from group
                continue
            self.context.saved_cursors.stop_saving()  # ids are held back here until their document ends
            for place, inside in held_out.documents_inside(group):
                kept = [ids for ids in inside if not held_out.holds(ids)]
                if len(kept) < len(inside):
                    self.context.cursor.removed[reason] += len(inside) - len(kept)
                if kept:
                    yield Document(np.concatenate(kept), place, fields={}, packed=True, split=split)


class _StreamCutter:
    """Cuts packed ids into documents, after each EOS and before each BOS. One of over PART_LENGTH comes in pieces."""

    def __init__(self, eos_id: int, bos_id: int | None) -> None:
        self._eos_id = eos_id
        self._bos_id = None if bos_id == eos_id else bos_id
        self._waiting: list[np.ndarray] = []
        self._n_waiting = 0

    def add(self, ids: np.ndarray) -> list[np.ndarray]:
        """Return documents that have ended. They are cut many at a time, which is quicker."""
        self._waiting.append(ids)
        self._n_waiting += len(ids)
        if self._n_waiting < PART_LENGTH:
            return []
        documents = self.finish()
        if len(documents[-1]) < PART_LENGTH:  # it may go on in the next ids
            self._waiting = [documents.pop()]
            self._n_waiting = len(self._waiting[0])
        return documents

    def finish(self) -> list[np.ndarray]:
        if not self._waiting:
            return []
        ids = np.concatenate(self._waiting)
        self._waiting = []
        self._n_waiting = 0
        is_last = ids[:-1] == self._eos_id
        if self._bos_id is not None:
            is_last |= ids[1:] == self._bos_id
        edges = [0, *(np.flatnonzero(is_last) + 1).tolist(), len(ids)]
        return [ids[start:end] for start, end in itertools.pairwise(edges)]


class HeldOutDocuments:
    """The hashes of the documents that `read` yields."""

    def __init__(self, read: Callable[[], Documents], vocabulary: Vocabulary | None) -> None:
        self._read = read
        self._vocabulary = vocabulary
        self._eos_id = vocabulary.eos_id if vocabulary else -1
        self._bos_id = vocabulary.named_bos_id if vocabulary else None
        self._hashes: dict[bool, memoryview] = {}  # sorted, by whether they are of text
        self._has_stream = False  # whether any of the documents lie inside packed ids

    def hashes(self, of_text: bool) -> memoryview:
        """Return the sorted hashes of the documents as text, or as ids. The first call for each reads them."""
        if of_text not in self._hashes:
            hashes = array.array("Q", (self._hash(self._converted(each, of_text)) for each in self._documents()))
            np.frombuffer(hashes, np.uint64).sort()
            self._hashes[of_text] = memoryview(hashes)
        return self._hashes[of_text]

    def holds_all(self, other: "HeldOutDocuments") -> bool:
        return all(map(self.holds, other._documents()))

    def count_if_held_whole(self, first_part: Document) -> int:
        """How many documents there are in a document, row or file of ids that is held out. 0 if it is not."""
        content = first_part.content
        if not first_part.packed:
            return int(self.holds(content))
        n_documents = int(np.count_nonzero(content == self._eos_id))
        is_long_stream = n_documents > 0 and not first_part.last  # of which only some may be held out
        is_short_block = self._has_stream and len(content) < _TELLING_IDS
        if is_long_stream or is_short_block or not self.holds(content):
            return 0
        return max(1, n_documents)

    def _documents(self) -> Iterator[Content]:
        """Yield the start of each document, row or file, and also each document inside packed ids."""
        for packed, group in itertools.groupby(self._read(), lambda part: part.packed):
            cutter = _StreamCutter(self._eos_id, self._bos_id)
            for part in group:
                if part.first:
                    yield part.content
                if packed:
                    self._has_stream = self._has_stream or self._eos_id in np.asarray(part.content)
                    yield from cutter.add(np.asarray(part.content))
            yield from cutter.finish()

    def documents_inside(self, stream: Iterable[Document]) -> Iterator[tuple[Place, list[np.ndarray]]]:
        """Cut packed ids into documents, many at a time. Each lot comes with the place that the stream has reached."""
        cutter = _StreamCutter(self._eos_id, self._bos_id)
        for part in stream:
            yield part.place, cutter.add(np.asarray(part.content))
        yield part.place, cutter.finish()

    def holds(self, content: Content) -> bool:
        key = self._hash(content)
        hashes = self.hashes(isinstance(content, str))
        index = bisect.bisect_left(hashes, key)
        return key != _EMPTY and index < len(hashes) and hashes[index] == key

    def _hash(self, content: Content) -> int:
        """Hash as much as a first part is sure to hold, less what formats differ in: outer blanks, BOS and EOS."""
        if isinstance(content, str):
            return xxhash.xxh3_64_intdigest(content[:PART_LENGTH].strip().encode())
        return xxhash.xxh3_64_intdigest(self._without_ends(content[:PART_LENGTH]).tobytes())

    def _without_ends(self, ids: np.ndarray) -> np.ndarray:
        view = ids.data  # which is quicker to index
        start = int(len(view) > 0 and view[0] in (self._bos_id, self._eos_id))
        end = len(view) - int(len(view) > 0 and view[-1] == self._eos_id)
        return ids[start:end]

    def _converted(self, content: Content, to_text: bool) -> Content:
        if isinstance(content, str) == to_text:
            return content
        assert self._vocabulary  # without which no ids are read
        if isinstance(content, str):
            return self._vocabulary.encode([content[:PART_LENGTH]])[0]
        return self._vocabulary.decode(self._without_ends(content).tolist())
