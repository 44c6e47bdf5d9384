"""Parses JSON of any size, a value at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from tinyds.core.errors import UserError, first_line
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE
from tinyds.preprocess.readers.streams import CHUNK_BYTES, TextFile

MAX_DEPTH = 100
TOO_DEEP = f"JSON nested over {MAX_DEPTH} levels deep"
DECODER = json.JSONDecoder(strict=False)  # a raw tab or control character in a string has only one meaning
NOT_BLANK = re.compile(r"[^ \t\n\r\ufeff]")

NumberedValue = tuple[int, Any]  # the line on which a value starts, and the value


class JsonScanner:
    """Feeds a stream to the `json` module one value at a time, holding little more than that value's text.

    ijson does not serve: it silently turns half of a surrogate pair into "?", refuses the NaN that Python writes,
    gives no line for an error, and takes quadratic time over a long string.
    """

    def __init__(self, file: TextFile) -> None:
        self.path = file.path
        self.line = 1
        self.characters_read = 0
        self._chunks = file.chunks()
        self._buffer = ""
        self._position = 0  # in the buffer

    def values(self) -> Iterator[NumberedValue]:
        """Yield each top-level value that is left. A top-level array gives its items."""
        while character := self.peek():
            if character == "[":
                yield from self.items()
            else:
                yield self.value()

    def items(self) -> Iterator[NumberedValue]:
        """Yield the items of the array that comes next."""
        self._take("[")
        while self.peek() != "]":
            yield self.value()
            if self.peek() != "]":
                self._take(",", "a comma or the closing bracket")
        self._take("]")

    def keys(self) -> Iterator[str]:
        """Yield the keys of the object that comes next. After each, the caller must read its value."""
        self._take("{")
        while self.peek() != "}":
            if self.peek() != '"':
                self.refuse("broken JSON (expecting a name in double quotes)")
            _, key = self.value()
            self._take(":", "a colon")
            yield key
            if self.peek() != "}":
                self._take(",", "a comma or the closing brace")
        self._take("}")

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it. At the end of the file, return nothing."""
        while not (found := NOT_BLANK.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def value(self) -> NumberedValue:
        """Read the value that comes next, whole."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or self._is_near_the_end(error.pos)
                if cut_short and len(self._buffer) - self._position > MAX_RECORD_CHARACTERS:
                    self.refuse(TOO_LARGE)
                if not (cut_short and self._read_more()):
                    self._move_to(error.pos)
                    self.refuse(describe_error(error))
            except (ValueError, RecursionError) as error:
                self.refuse(describe_error(error))
            else:
                if isinstance(value, int | float) and self._is_near_the_end(end) and self._read_more():
                    continue  # the start of a number is a number too
                line = self.line
                self._move_to(end)
                return line, value

    def refuse(self, problem: str) -> NoReturn:
        raise UserError(
            f"{self.path}, line {self.line:,}: {problem}. Fix or download the file again; "
            "only JSON lines (.jsonl) can be read past a broken record."
        )

    def _take(self, character: str, name: str = "") -> None:
        if self.peek() != character:
            self.refuse(f"broken JSON (expecting {name or character})")
        self._move_to(self._position + 1)

    def _is_near_the_end(self, position: int) -> bool:
        """Whether what is at `position` may go on in the next chunk."""
        return position > len(self._buffer) - 16

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self.characters_read += position - self._position
        self._position = position

    def _read_more(self) -> bool:
        """Grow the unread text by about half, so that a long value is parsed only a few times."""
        unread = self._buffer[self._position :]
        more = list(itertools.islice(self._chunks, 1 + len(unread) // (2 * CHUNK_BYTES)))
        if not more:
            return False
        self._buffer = "".join([unread, *more])
        self._position = 0
        return True


def describe_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"broken JSON ({error.msg.removesuffix(' at')} at column {error.colno:,})"
    return TOO_DEEP if isinstance(error, RecursionError) else f"broken JSON ({first_line(error)})"


def is_too_deep(record: dict[str, Any] | list[Any]) -> bool:
    if isinstance(record, dict) and {dict, list}.isdisjoint(map(type, record.values())):  # as most are, and quickly
        return False
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        children = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for child in itertools.chain.from_iterable(children) if isinstance(child, dict | list)]
        if not level:
            return False
    return True
