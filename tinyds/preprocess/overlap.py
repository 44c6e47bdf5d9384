"""Keeps the documents of a held-out source out of the other splits.

Only a hash of each held-out document is kept, so memory does not grow with the training text.
"""

import array
import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import xxhash

from tinyds.preprocess.cursor import Cursors
from tinyds.preprocess.documents import PART_LENGTH, DocumentPart
from tinyds.tokenization.vocabulary import Vocabulary

Content = str | np.ndarray
RoutedPart = tuple[str, DocumentPart]  # with the name of its split
_EMPTY = xxhash.xxh3_64_intdigest(b"")
_TELLING_IDS = 128  # a shorter block of a stream may lie in two different documents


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
    """The documents that `read` yields. Removing them from a stream counts them in `removed`, under `reason`."""

    def __init__(self, read: Callable[[], Iterable[DocumentPart]], vocabulary: Vocabulary | None, reason: str) -> None:
        self._read = read
        self._vocabulary = vocabulary
        self._reason = reason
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
        return all(map(self._holds, other._documents()))

    def removed_from(self, parts: Iterable[DocumentPart], cursors: Cursors) -> Iterator[DocumentPart]:
        """Yield the parts of each document, row or file of ids that is not held out as a whole."""
        starts_document = True
        is_held_out = False
        for part in parts:
            if starts_document:
                n_documents = int(np.count_nonzero(part.content == self._eos_id)) if part.packed else 1
                is_long_stream = part.packed and n_documents > 0 and not part.last  # of which only some may be
                is_short_block = part.packed and self._has_stream and len(part.content) < _TELLING_IDS
                is_held_out = not (is_long_stream or is_short_block) and self._holds(part.content)
                if is_held_out:
                    cursors.here.count_removed(self._reason, max(1, n_documents))
            if not is_held_out:
                yield part
            starts_document = part.last

    def removed_from_streams(self, routed: Iterable[RoutedPart], cursors: Cursors) -> Iterator[RoutedPart]:
        """Yield the parts, without the held-out documents that lie inside packed ids."""
        for (split, packed), group in itertools.groupby(routed, lambda each: (each[0], each[1].packed)):
            if not packed:
                yield from group
                continue
            cursors.stop_saving()  # ids are held back here until their document ends
            cursors.here.is_mended = True  # the parts end elsewhere, even if nothing is removed
            for documents in self._documents_in(part.content for _, part in group):
                kept = [document for document in documents if not self._holds(document)]
                cursors.here.count_removed(self._reason, len(documents) - len(kept))
                if kept:
                    yield split, DocumentPart(np.concatenate(kept), packed=True)

    def _documents(self) -> Iterator[Content]:
        """Yield the start of each document, row or file, and also each document inside packed ids."""
        for packed, group in itertools.groupby(self._read(), lambda part: part.packed):
            starts_document = True
            cutter = _StreamCutter(self._eos_id, self._bos_id)
            for part in group:
                if starts_document:
                    yield part.content
                starts_document = part.last
                if packed:
                    self._has_stream = self._has_stream or self._eos_id in np.asarray(part.content)
                    yield from cutter.add(np.asarray(part.content))
            yield from cutter.finish()

    def _documents_in(self, stream: Iterable[Content]) -> Iterator[list[np.ndarray]]:
        cutter = _StreamCutter(self._eos_id, self._bos_id)
        for ids in stream:
            yield cutter.add(np.asarray(ids))
        yield cutter.finish()

    def _holds(self, content: Content) -> bool:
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
