"""The documents that readers yield, and the state that readers share during one pass over the input."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.formatting import is_unicode
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.preprocess.cursor import Cursors, ReadersMemory
from tinyds.preprocess.settings import PrepSettings
from tinyds.tokenization.chat.conversation import Conversation, LabelledIds

PART_LENGTH = 1 << 20  # in characters or ids
MAX_RECORD_CHARACTERS = 32_000_000
TOO_LARGE = f"a record of over {MAX_RECORD_CHARACTERS:,} characters (only text files hold documents of any size)"


class Chat(NamedTuple):
    place: str  # its file and line, for messages
    conversation: Conversation | LabelledIds


class DocumentPart(NamedTuple):
    """A document, or part of one too long to hold. Every part but the last is at least PART_LENGTH long."""

    content: str | np.ndarray
    last: bool = True  # the document ends here
    packed: bool = False  # ids that carry their own separators, and get no EOS
    chat: Chat | None = None  # with --chat, what is packed in place of `content`


@dataclass
class ReadContext:
    """What every reader needs during one pass, and the count of what was skipped in it."""

    settings: PrepSettings
    observer: Observer
    vocab_size: int | None  # None unless the user named an existing tokenizer, without which ids mean nothing
    eos_id: int | None = None  # of that tokenizer
    skipped: Counter[str] = field(default_factory=Counter)
    rows_are_documents: dict[str, bool] = field(default_factory=dict)  # by source of ids; see readers.ids
    skipped_characters: int = 0  # of the bad records whose length is known
    used_settings: set[str] = field(default_factory=set)  # those that have had an effect on some input
    has_text_files: bool = False
    cursors: Cursors = field(default_factory=Cursors)
    _said: set[str] = field(default_factory=set)

    def save_cursor(self) -> None:
        memory = ReadersMemory(
            dict(self.skipped), self.skipped_characters, self.rows_are_documents, sorted(self.used_settings)
        )
        self.cursors.save(memory)

    def go_on_from(self, cursors: Cursors) -> None:
        self.cursors = cursors
        if memory := cursors.here.remembered_by_readers:
            self.skipped.update(memory.skipped)
            self.skipped_characters = memory.skipped_characters
            self.rows_are_documents.update(memory.rows_are_documents)
            self.used_settings.update(memory.used_settings)

    def first_time(self, topic: str) -> bool:
        """Whether `topic` is new in this pass. It keeps a thousand files from each giving the same message."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def refuse(self, name: str, problem: str, way_out: str) -> None:
        """Refuse, unless the user has allowed `name`. Then only its first case in this pass gets a warning."""
        if self.first_time(f"refusal {name}"):
            self.observer.guard.refuse(name, problem, way_out)

    def bad_record(self, place: str, problem: str, remedy: str = "Fix it", length: int = 0) -> None:
        """Refuse a record, or count it if the user chose to skip such records."""
        if not self.settings.skip_bad_records:
            raise UserError(
                f"{place}: {problem}. {remedy}, or pass {option('skip_bad_records')} to skip and count such records."
            )
        if not self.skipped["bad record"]:
            self.observer.note(f"skipping bad records. The first is {place}: {problem}.")
        self.skipped["bad record"] += 1
        self.skipped_characters += length

    def keeps(self, text: str | None, file: str, unit: str, number: int) -> bool:
        """Whether to keep `text` as a document. An empty one is counted, and an undecodable one is a bad record."""
        if not text or text.isspace():
            self.skipped["empty document"] += 1
            return False
        if not is_unicode(text):
            problem = "undecodable bytes or half of a surrogate pair"
            self.bad_record(f"{file}, {unit} {number:,}", problem, length=len(text))
            return False
        return True


class Input(NamedTuple):
    """One file, or one split of a Hub dataset. It can be read any number of times."""

    name: str
    read: Callable[[ReadContext], Iterator[DocumentPart]]
    size: int | None = None  # of the file, in bytes; None for a Hub dataset
    version: str = ""  # a Hub dataset's revision
