"""Refuses an input whose documents were all read before in its split, such as a file beside its own archive."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash

from tinyds.preprocess.documents import Document, Documents, ReadContext
from tinyds.preprocess.pipeline import Check
from tinyds.preprocess.settings import PrepSettings
from tinyds.tokenization.vocabulary import Vocabulary

REMEMBERED_DOCUMENTS = 100_000
_SEEDS = {"train": 2, "validation": 3, "test": 4}  # what two splits share is removed, and is no repeat


@dataclass
class _Repeats:
    """How much of one input's sampled text an earlier input also has."""

    name: str
    documents: int = 0
    length: int = 0
    repeated_length: int = 0
    original: str = ""


class RepeatCheck(Check):
    """Samples documents by their hash, so that a copy is sampled if its original is, and memory stays flat."""

    def __init__(self, context: ReadContext, vocabulary: Vocabulary) -> None:
        super().__init__(context, vocabulary)
        self._first_seen_in: dict[int, str] = {}  # by hash
        self._hash_limit = 2**64
        self._length = 0
        self._current = _Repeats("")
        self._copies: list[_Repeats] = []

    @classmethod
    def is_wanted(cls, settings: PrepSettings) -> bool:
        return settings.dedup is None

    def see(self, document: Document) -> None:
        self._add(document.place.name, repeat_key(document), len(document.content))

    def see_listed(self, name: str, parts: np.ndarray, read: Callable[[], Documents]) -> None:
        sampled = parts[parts["repeat_key"] <= np.uint64(self._hash_limit - 1)]
        for key, length in zip(sampled["repeat_key"].tolist(), sampled["length"].tolist(), strict=True):
            self._add(name, key, length)

    def _add(self, name: str, key: int, length: int) -> None:
        if key >= self._hash_limit:
            return
        self._current.name = name
        self._length += length
        self._current.documents += 1
        self._current.length += length
        original = self._first_seen_in.setdefault(key, name)
        if original != name:
            self._current.repeated_length += length
            self._current.original = original
        if len(self._first_seen_in) > REMEMBERED_DOCUMENTS:
            self._hash_limit //= 2
            self._first_seen_in = {key: seen for key, seen in self._first_seen_in.items() if key < self._hash_limit}

    def finish_input(self) -> None:
        finished, self._current = self._current, _Repeats("")
        if finished.repeated_length > 0.9 * finished.length:
            self._copies.append(finished)
            if finished.documents >= 5 or finished.name.startswith(finished.original):
                self._refuse(finished)

    def finish(self) -> None:
        """A few identical one-document files are ordinary, as in a folder of source code. Many are not."""
        if self._copies and sum(copy.length for copy in self._copies) >= self._length / 10:
            self._refuse(self._copies[0])

    def _refuse(self, copy: _Repeats) -> None:
        self.context.refuse(
            "repeated-input",
            f"{copy.name} repeats the documents of {copy.original}",
            "Remove the duplicate, or name the files that you want with a glob",
        )


def repeat_key(document: Document) -> int:
    content = document.content
    data = content.encode() if isinstance(content, str) else content.tobytes()
    return xxhash.xxh3_64_intdigest(data, seed=_SEEDS[document.split])
