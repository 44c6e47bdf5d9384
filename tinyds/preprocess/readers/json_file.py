"""Reads JSON a record at a time: lines, an array, objects one after another, or a list inside one object."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson

from tinyds.core.errors import UserError, first_line
from tinyds.core.formatting import is_unicode
from tinyds.core.options import option
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, NOT_UNICODE, TOO_LARGE, Place, ReadContext
from tinyds.preprocess.readers.columns import MAX_DEPTH, TOO_DEEP, Record, column_by_name, is_too_deep
from tinyds.preprocess.readers.streams import CHUNK_BYTES, TextFile, open_bytes, open_text

_DECODER = json.JSONDecoder(strict=False)  # a raw tab or control character in a string has only one meaning
_MAX_MEMBERS = 1000  # an object with more is no wrapper around a list
# ijson refuses the NaN that Python writes for a missing cell. The quotation mark must end a key, and not open a value.
_PYTHONS_NAN = re.compile(r'"(?<!\\")(?<!":")(?<!": ")(?<!\[")\s*:\s*(NaN|-?Infinity)(?=\s*[,}])')
# It turns the first half of a surrogate pair, if that is alone, into a question mark, and fails on the second.
_HALF_A_PAIR = re.compile(r"\\ud([89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab].....)[c-f])", re.IGNORECASE)
_SURROGATE = re.compile(r"\\u[dD]")

JsonEvent = tuple[str, Any]
_START_OF_ARRAY: JsonEvent = ("start_array", None)
_END_OF_ARRAY: JsonEvent = ("end_array", None)
_END_OF_OBJECT: JsonEvent = ("end_map", None)
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def json_records(file: TextFile, kind: str, context: ReadContext) -> Iterator[Record]:
    """Yield each record with its place. A bare string becomes a record with only a text field."""
    values = _line_values(file, context) if _has_one_value_a_line(file.head, kind) else _item_values(file, context)
    for place, value in values:
        if isinstance(value, str | None):
            yield place, {context.settings.text_column or "text": value}
        elif not isinstance(value, dict):
            context.bad_record(place, f"a {type(value).__name__} in place of an object or a string")
        elif is_too_deep(value):
            context.bad_record(place, TOO_DEEP)
        else:
            yield place, value


def _has_one_value_a_line(head: str, kind: str) -> bool:
    """Tell JSON lines by their content, since C4 and others name them `.json`."""
    first, *rest = head.strip().replace("\r", "\n").split("\n", 1)
    first = first.rstrip()
    if first.startswith("["):
        return False
    if kind == "jsonl":
        return first != "{"
    return first.endswith("}") and bool(rest)


def _line_values(file: TextFile, context: ReadContext) -> Iterator[tuple[Place, Any]]:
    name = str(file.path)
    for number, line in enumerate(file.lines(context), 1):
        line = line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not line or line.isspace():
            continue
        place = Place(name, "line", number)
        try:
            value = _DECODER.decode(line.removesuffix("\n"))
        except json.JSONDecodeError as error:
            problem = f"broken JSON ({error.msg.removesuffix(' at')} at column {error.colno:,})"
            context.bad_record(place, problem, length=len(line))
        except RecursionError:
            context.bad_record(place, TOO_DEEP, length=len(line))
        except ValueError as error:  # such as an integer of thousands of digits
            context.bad_record(place, f"broken JSON ({first_line(error)})", length=len(line))
        else:
            yield place, value


class _Feed:
    """Gives ijson a file's text, as the bytes that it reads rightly."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._unread = ""
        self.room = MAX_RECORD_CHARACTERS  # the characters that may still be read before a record must end

    def read(self, size: int) -> bytes:
        text = self._read_through_a_comma(size)
        has_half_a_pair = _SURROGATE.search(text) and _HALF_A_PAIR.search(text.replace("\\\\", "  "))
        if has_half_a_pair or not is_unicode(text):
            raise ijson.JSONError(NOT_UNICODE)
        if "NaN" in text or "Infinity" in text:
            text = _PYTHONS_NAN.sub('": null', text)
        return text.encode()

    def _read_through_a_comma(self, size: int) -> str:
        """Read up to a place that neither of the patterns can lie across."""
        text, self._unread = self._unread, ""
        while more := self._file.stream.read(size):
            self.room -= len(more)
            if self.room < 0:
                raise ijson.JSONError(TOO_LARGE)
            if "," in more:
                before, comma, self._unread = more.rpartition(",")
                return text + before + comma
            text += more
        return text


class _ValueBuilder:
    """Builds values from ijson's events. Its own `items` has no limits, and its memory grows as the depth squared."""

    def __init__(self, file: TextFile) -> None:
        self._feed = _Feed(file)
        self.events = ijson.basic_parse(self._feed, multiple_values=True, buf_size=CHUNK_BYTES // 4)

    def _record(self, first: JsonEvent) -> Any:
        self._feed.room = MAX_RECORD_CHARACTERS
        return self._value(first, MAX_DEPTH)

    def records(self, first: JsonEvent) -> Iterable[Any]:
        """The items of the array that `first` begins, or else the one value that it does."""
        if first == _START_OF_ARRAY:
            return map(self._record, iter(self.events.__next__, _END_OF_ARRAY))
        return [self._record(first)]

    def members(self) -> Iterator[tuple[str, JsonEvent]]:
        """Yield each key of the object that has just begun, and its value's first event. The caller reads the rest."""
        for _, key in iter(self.events.__next__, _END_OF_OBJECT):
            yield key, next(self.events)

    def skip_rest_of_array(self) -> None:
        """This is several times as quick as building its items."""
        depth = 1
        for kind, _ in self.events:
            if kind in _DEPTH_CHANGES:
                depth += _DEPTH_CHANGES[kind]
                if depth > MAX_DEPTH + 1:
                    raise ijson.JSONError(TOO_DEEP)
            if depth == 1:
                self._feed.room = MAX_RECORD_CHARACTERS
            elif depth == 0:
                return

    def _value(self, first: JsonEvent, levels_left: int) -> Any:
        kind, value = first
        if kind == "string":
            return value
        if kind not in ("start_map", "start_array"):
            return float(value) if type(value) is Decimal else value  # `use_float` would refuse a 64-bit hash
        if not levels_left:
            raise ijson.JSONError(TOO_DEEP)
        if kind == "start_map":
            return {key: self._value(event, levels_left - 1) for key, event in self.members()}
        return [self._value(event, levels_left - 1) for event in iter(self.events.__next__, _END_OF_ARRAY)]


def _items(file: TextFile, context: ReadContext) -> Iterator[Any]:
    """Yield each top-level value, the items of each such array, or the items of the one object's list of records."""
    start = file.head.lstrip()[:1]
    chosen = _list_of_records(file.path, context) if start == "{" else None
    builder = _ValueBuilder(file)
    for first in builder.events if start else ():
        if chosen is None:
            yield from builder.records(first)
        else:
            yield from _items_of_member(chosen, builder, context)


def _items_of_member(chosen: str, builder: _ValueBuilder, context: ReadContext) -> Iterator[Any]:
    is_named = context.settings.text_column and column_by_name([chosen], context)  # as in --text-column train.text
    for key, first in builder.members():
        for item in builder.records(first):
            if key == chosen:
                yield {key: item} if is_named else item


def _item_values(file: TextFile, context: ReadContext) -> Iterator[tuple[Place, Any]]:
    name, number = str(file.path), 0
    try:
        for number, value in enumerate(_items(file, context), 1):
            yield Place(name, "item", number), value
    except ijson.JSONError as error:
        problem = " ".join(str(error).partition("(right here)")[0].split())  # with the text around the fault
        raise UserError(
            f"{name}, after {number:,} items: {problem}. Fix or download the file again. Only JSON lines (.jsonl) "
            "can be read past a broken record."
        ) from None


@dataclass
class _Member:
    """What one member of a file's outer object holds."""

    is_list: bool
    has_records: bool = False  # strings or objects
    characters: int = 0  # roughly
    keys: list[str] = field(default_factory=list)  # of its first object

    def add(self, item: Any) -> None:
        self.has_records |= isinstance(item, str | dict)
        if isinstance(item, dict):
            self.keys = self.keys or list(item)
        for value in item.values() if isinstance(item, dict) else [item]:
            self.characters += len(str(value))


def _list_of_records(path: Path, context: ReadContext) -> str | None:
    """Choose the list that holds the documents, in a file such as {"data": [...]}. None if its objects are records."""
    if path not in context.outlines:
        context.outlines[path] = _members_of(path, context)
    members: dict[str, _Member] = context.outlines[path]
    lists = [key for key, member in members.items() if member.is_list and member.has_records]
    with_text = [key for key in lists if column_by_name(members[key].keys, context) is not None]
    named = column_by_name(members, context)
    if named is not None:
        holds_turns = context.settings.packs_conversations and named not in with_text
        return named if named in lists and not holds_turns else None
    if len(with_text) > 1:
        first, second = with_text[:2]
        raise UserError(
            f'{path} has documents in "{second[:60]}" as well as in "{first[:60]}". Choose one, as in '
            f"{option('text_column')} {shlex.quote(f'{first[:60]}.{column_by_name(members[first].keys, context)}')}."
        )
    if with_text:
        (chosen,) = with_text
    else:
        chosen = max(members, key=lambda key: members[key].characters, default="")
        large = [key for key in lists if 2 * members[key].characters > members[chosen].characters]
        if large != [chosen] or context.settings.text_column:
            return None
    if others := [key for key in lists if key != chosen]:
        context.observer.note(f'reading the list "{chosen[:60]}", and not "{others[0][:60]}".')
    return chosen


def _members_of(path: Path, context: ReadContext) -> dict[str, _Member]:
    """Go through a file that begins with an object. If it is not that one object alone, it has no members."""
    members: dict[str, _Member] = {}
    with open_bytes(path) as content, open_text(path, content, context) as file:
        builder = _ValueBuilder(file)
        next(builder.events)
        for key, first in builder.members():
            member = members[key] = _Member(is_list=first == _START_OF_ARRAY)
            for item in builder.records(first):
                had_keys = bool(member.keys)
                member.add(item)
                if member.is_list and not had_keys and column_by_name(member.keys, context) is not None:
                    builder.skip_rest_of_array()  # a list with a text column is chosen by that, whatever its size
                    break
            if len(members) > _MAX_MEMBERS:
                return {}
        return {} if next(builder.events, None) else members
