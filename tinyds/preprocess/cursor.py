"""Lets an interrupted prep go on from the file of a Hub dataset that it had reached, and download no earlier one."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass
class ReadersMemory:
    """The fields of a ReadContext that outlast a file."""

    skipped: dict[str, int]
    skipped_characters: int
    rows_are_documents: dict[str, bool]
    used_settings: list[str]


@dataclass
class Cursor:
    """A place in a pass over the input, with all that the pass remembers by then."""

    split: str = "train"
    input: int = 0  # among that split's
    file: int = 0  # among that dataset's
    row: int = 0  # counted through the whole dataset
    column: str | None = None
    segments: int = 0
    towards_limit: int = 0  # documents of the training text
    # For holding documents out. Lengths are in characters, or in ids.
    training_length: int = 0
    capped_length: int = 0
    capped_documents: dict[int, str] = field(default_factory=dict)  # each one's split, by its hash
    removed: dict[str, int] = field(default_factory=dict)  # as in the manifest
    is_mended: bool = False  # whether the pass has yielded anything otherwise than the first rules did
    # For the checks on the result.
    documents: int = 0
    length: int = 0
    remembered_by_readers: ReadersMemory | None = None

    def count_removed(self, reason: str, n_documents: int) -> None:
        if n_documents:
            self.removed[reason] = self.removed.get(reason, 0) + n_documents
            self.is_mended = True

    def begin_input(self, split: str, number: int) -> None:
        self.split = split
        self.input = number
        self.file = 0
        self.row = 0
        self.column = None


class Cursors:
    """The cursor of one pass, and its saved copies. Reading runs ahead of writing, so the newest may be too new."""

    def __init__(self, start: Cursor | None = None) -> None:
        self.start = start
        self.here = copy.deepcopy(start) or Cursor()  # which the pass keeps up to date
        self._behind_the_writer = start
        self._ahead: deque[Cursor] = deque()
        self._is_saving = True

    def save(self, memory: ReadersMemory) -> None:
        """Save a copy of the cursor. Every document before it must have been passed on, and none after it read."""
        if self._is_saving:
            self._ahead.append(copy.deepcopy(dataclasses.replace(self.here, remembered_by_readers=memory)))

    def stop_saving(self) -> None:
        self._is_saving = False

    def counting(self, segments: Iterable[T]) -> Iterator[T]:
        for segment in segments:
            self.here.segments += 1
            yield segment

    def last_within(self, segments_written: int) -> Cursor | None:
        while self._ahead and self._ahead[0].segments <= segments_written:
            self._behind_the_writer = self._ahead.popleft()
        return self._behind_the_writer
