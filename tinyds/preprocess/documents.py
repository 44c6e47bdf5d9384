"""The documents that go from readers through stages to an encoder, and the state of one pass over them."""

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.formatting import is_unicode
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.data.manifest import EXAMPLES_KEPT, RemovedDocument
from tinyds.preprocess.curation.copy_counter import CopyCounter
from tinyds.preprocess.settings import PrepSettings
from tinyds.storage.urls import with_urls
from tinyds.tokenization.chat.conversation import Conversation
from tinyds.tokenization.chat.labelled import LabelledIds
from tinyds.tokenization.chat.pairs import Pair
from tinyds.tokenization.vocabulary import Vocabulary

PART_LENGTH = 1 << 20  # in characters or ids
MAX_RECORD_CHARACTERS = 32_000_000
TOO_LARGE = f"a record of over {MAX_RECORD_CHARACTERS:,} characters (only text files hold documents of any size)"
NOT_UNICODE = "undecodable bytes or half of a surrogate pair"
BAD_RECORD = "bad record"
EMPTY = "empty document"
UNWANTED = "flagged record"
_EXCERPT_LENGTH = 200
_GROUPS = 64  # that a corpus is cut into, unless they would then be larger than this:
_GROUP_BYTES = 128_000_000


class Place(NamedTuple):
    """Where a document is from, such as line 12 of stories.jsonl."""

    name: str  # of the input
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.name}, {self.unit} {self.number:,}"


@dataclass(slots=True)
class Document:
    """A document, or a part of one that is too long to hold. Every part but the last is at least PART_LENGTH long."""

    content: str | np.ndarray  # text, or token ids
    place: Place
    fields: Mapping[str, Any]  # of its record. A text file has none
    first: bool = True  # the document begins here
    last: bool = True  # the document ends here
    packed: bool = False  # ids that carry their own separators, and get no EOS
    conversation: Conversation | LabelledIds | Pair | None = None  # which is then packed in place of `content`
    split: str = "train"


Documents = Iterator[Document]


class Input(NamedTuple):
    """One file, or one split of a dataset. It can be read any number of times."""

    name: str
    read: Callable[["ReadContext"], Documents]
    size: int | None = None  # of the file, in bytes; None for a dataset
    version: str = ""  # a dataset's revision
    source: str = ""  # what the user typed to name a file, such as its folder


class InputGroup(NamedTuple):
    """Consecutive inputs of one split, which one task reads."""

    split: str
    numbers: range
    size: int  # in bytes
    limit: int | None = None  # what is left of --limit where the group starts

    @property
    def name(self) -> str:
        return f"{self.split}-{self.numbers.start}"


def groups_of(inputs: Mapping[str, list[Input]]) -> list[InputGroup]:
    """Group small files. That depends on the input alone, so a job can resume with any number of workers."""
    enough = min(_GROUP_BYTES, sum(item.size or 0 for items in inputs.values() for item in items) // _GROUPS)
    groups = []
    for split, items in inputs.items():
        start = size = 0
        for end, item in enumerate(items, 1):
            size += item.size or 0
            if size >= enough or end == len(items):
                groups.append(InputGroup(split, range(start, end), size))
                start, size = end, 0
    return groups


@dataclass
class Cursor:
    """A place in a pass over the input, with all that the pass remembers by then."""

    split: str = "train"
    input: int = 0  # among that split's
    file: int = 0  # among that dataset's
    row: int = 0  # counted through the whole dataset
    column: str | None = None
    items: int = 0  # that the encoder has made of the documents so far
    skipped: Counter[str] = field(default_factory=Counter)  # by readers, by the reason
    skipped_characters: int = 0  # of the bad records whose length is known
    removed: Counter[str] = field(default_factory=Counter)  # by stages, as in the manifest
    examples: dict[str, list[RemovedDocument]] = field(default_factory=dict)  # the first of those
    seen: set[str] = field(default_factory=set)  # the kinds of input, and the settings that have had an effect
    rows_are_documents: dict[str, bool] = field(default_factory=dict)  # by source of ids; see readers.ids
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's memory

    def begin_input(self, split: str, number: int) -> None:
        self.split = split
        self.input = number
        self.file = 0
        self.row = 0
        self.column = None


class SavedCursors:
    """Copies of a pass's cursor, so that an interrupted prep of a Hub dataset downloads no finished file again.

    Reading runs ahead of writing, so the newest copy may be too new to resume from.
    """

    def __init__(self, start: Cursor | None) -> None:
        self.start = start
        self._behind_the_writer = start
        self._ahead: deque[Cursor] = deque()
        self._is_saving = True

    def save(self, cursor: Cursor) -> None:
        """Every document before the cursor must have been passed on, and none after it read."""
        if self._is_saving:
            self._ahead.append(copy.deepcopy(cursor))

    def stop_saving(self) -> None:
        self._is_saving = False

    def last_within(self, items_written: int) -> Cursor | None:
        while self._ahead and self._ahead[0].items <= items_written:
            self._behind_the_writer = self._ahead.popleft()
        return self._behind_the_writer


class ReadContext:
    """What readers and stages share during one pass over the input."""

    def __init__(
        self,
        settings: PrepSettings,
        observer: Observer,
        vocabulary: Vocabulary | None = None,
        start: Cursor | None = None,
    ) -> None:
        self.settings = settings
        self.observer = observer
        self.vocabulary = vocabulary  # None unless the user named an existing tokenizer, without which ids mean nothing
        self.cursor = copy.deepcopy(start) or Cursor()
        self.saved_cursors = SavedCursors(start)
        self.copies = CopyCounter()
        self.reads_a_group = False  # and so knows nothing of the inputs before those
        self.outlines: dict[Path, Any] = {}  # what a reader has learnt by going through a file. Passes may share it

    def refuse(self, name: str, problem: str, way_out: str) -> None:
        """Refuse, unless the user has allowed `name`. Then only its first case gets a warning."""
        if name not in self.observer.guard.lifted:
            self.observer.guard.refuse(name, problem, way_out)

    def remove(self, document: Document, reason: str, detail: str = "", count: int = 1) -> None:
        """Count a document that a stage leaves out, or the `count` documents inside some packed ids."""
        self.cursor.removed[reason] += count
        examples = self.cursor.examples.setdefault(reason, [])
        if len(examples) < EXAMPLES_KEPT:
            text = document.content[:_EXCERPT_LENGTH]
            if not isinstance(text, str):
                assert self.vocabulary  # without which no ids are read
                text = self.vocabulary.decode(text)
            examples.append(RemovedDocument(place=_recordable(document.place), detail=_recordable(detail), text=text))

    def bad_record(self, place: Place, problem: str, remedy: str = "Fix it", length: int = 0) -> None:
        """Refuse a record, or count it if the user chose to skip such records."""
        if not self.settings.skip_bad_records:
            raise UserError(
                f"{place}: {problem}. {remedy}, or pass {option('skip_bad_records')} to skip and count such records."
            )
        self.observer.note(f"skipping bad records. The first is {place}: {problem}.", BAD_RECORD)
        self.cursor.skipped[BAD_RECORD] += 1
        self.cursor.skipped_characters += length

    def is_usable(self, text: str | None, place: Place) -> bool:
        """Whether `text` will do as a document. An empty one is counted, and an undecodable one is a bad record."""
        if not text or text.isspace():
            self.cursor.skipped[EMPTY] += 1
            return False
        if not is_unicode(text):
            self.bad_record(place, NOT_UNICODE, length=len(text))
            return False
        return True


def _recordable(place: object) -> str:
    """A file's name may hold bytes that are not text, and one in the cache stands for its URL."""
    return with_urls(str(place)).encode(errors="backslashreplace").decode()
