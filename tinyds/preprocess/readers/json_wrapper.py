"""Finds the records in a file that is all one object, such as {"data": [...]}, without holding them all."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from tinyds.core.errors import UserError
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE, ReadContext
from tinyds.preprocess.readers.columns import Fields, column_by_name, way_in
from tinyds.preprocess.readers.json_scanner import JsonScanner, NumberedValue

LONG_LIST_CHARACTERS = 1_000_000  # a list that passes this is judged without seeing the rest of the file


def unwrapped_values(scanner: JsonScanner, context: ReadContext) -> Iterator[NumberedValue]:
    """Yield the file's top-level values, or the records inside it if it is one wrapper."""
    if scanner.peek() == "{":
        yield from _FirstObject(scanner, context).records()
    yield from scanner.values()


class _FirstObject:
    """The object that a file begins with. It is either a record or a wrapper, and is read a member at a time."""

    def __init__(self, scanner: JsonScanner, context: ReadContext) -> None:
        self._scanner = scanner
        self._context = context
        self._fields: Fields = {}
        self._lists: dict[str, list[NumberedValue]] = {}  # the members that could be the list of records
        self._sizes: dict[str, int] = {}  # of each member, in characters

    def records(self) -> Iterator[NumberedValue]:
        line = self._scanner.line
        keys = self._scanner.keys()
        for key in keys:
            start = self._scanner.characters_read
            if self._scanner.peek() != "[":
                _, self._fields[key] = self._scanner.value()
            else:
                items = self._scanner.items()
                head = self._take(items, LONG_LIST_CHARACTERS)
                self._keep_list(key, head, start)
                if self._sizes[key] > LONG_LIST_CHARACTERS and self._is_the_long_list_of_records(key):
                    yield from self._as_records(key, itertools.chain(head, items))
                    self._pass_over_the_rest(keys, key, self._scanner.characters_read - start)
                    return
                self._keep_list(key, head + self._rest_of_list(key, items), start)
            self._sizes[key] = self._scanner.characters_read - start

        is_whole_file = not self._scanner.peek()
        chosen = self._list_of_records() if is_whole_file else None
        if chosen is None:
            yield line, self._fields
        else:
            yield from self._as_records(chosen, self._lists[chosen])

    def _take(self, items: Iterator[NumberedValue], n_characters: int) -> list[NumberedValue]:
        """Take items until they pass `n_characters`."""
        end = self._scanner.characters_read + n_characters
        taken = []
        for item in items:
            taken.append(item)
            if self._scanner.characters_read > end:
                break
        return taken

    def _keep_list(self, key: str, items: list[NumberedValue], start: int) -> None:
        self._fields[key] = [value for _, value in items]
        self._sizes[key] = self._scanner.characters_read - start
        first = next((value for _, value in items if value is not None), None)
        if isinstance(first, dict | str) and not self._cannot_hold_what_was_asked(key):
            self._lists[key] = items

    def _rest_of_list(self, key: str, items: Iterator[NumberedValue]) -> list[NumberedValue]:
        """Read the rest of a list that does not hold the records, keeping it only if it may be needed."""
        if self._cannot_hold_what_was_asked(key):
            deque(items, maxlen=0)
            return []
        rest = self._take(items, MAX_RECORD_CHARACTERS)
        if next(items, None):
            self._scanner.refuse(TOO_LARGE)
        return rest

    def _is_the_long_list_of_records(self, key: str) -> bool:
        """Decide from the members so far, the last of which is `key`."""
        return self._list_of_records() == key

    def _cannot_hold_what_was_asked(self, key: str) -> bool:
        """Whether --text-column names neither this list nor a field of its items."""
        if not self._context.settings.text_column or self._is_asked_for(key):
            return False
        return not any(map(self._has_text_column, self._fields[key]))

    def _list_of_records(self) -> str | None:
        """Choose the list that holds the documents. There is none if the object is itself a record."""
        named = column_by_name(self._fields, self._context)
        if named is not None:
            is_list = named in self._lists
            holds_turns = is_list and self._context.settings.chat and not self._has_text_column(self._fields[named][0])
            return named if is_list and not holds_turns else None
        with_text = [key for key in self._lists if self._has_text_column(self._fields[key][0])]
        if with_text:
            return with_text[0] if len(with_text) == 1 else None
        largest = max(self._sizes, key=lambda key: self._sizes[key], default=None)
        if largest not in self._lists:
            return None
        rivals = [key for key in self._lists if key != largest and 2 * self._sizes[key] > self._sizes[largest]]
        return None if rivals else largest

    def _has_text_column(self, item: Any) -> bool:
        return isinstance(item, dict) and column_by_name(item, self._context) is not None

    def _as_records(self, key: str, items: Iterable[NumberedValue]) -> Iterator[NumberedValue]:
        if self._is_asked_for(key):
            return ((line, {key: value}) for line, value in items)
        others = [other for other in self._lists if other != key]
        if others:
            self._note_unread(key, others[0])
        return iter(items)

    def _is_asked_for(self, key: str) -> bool:
        return bool(self._context.settings.text_column) and column_by_name([key], self._context) is not None

    def _pass_over_the_rest(self, keys: Iterator[str], chosen: str, chosen_size: int) -> None:
        """Read what follows a long list of records, and refuse the file if that could be the text too."""
        for key in keys:
            start = self._scanner.characters_read
            if self._scanner.peek() == "[":
                items = self._scanner.items()
                _, first = next(items, (0, None))
                deque(items, maxlen=0)
                is_large = 2 * (self._scanner.characters_read - start) > chosen_size
                is_rival = self._has_text_column(first) or (is_large and isinstance(first, dict | str))
                if isinstance(first, dict | str) and not is_rival:
                    self._note_unread(chosen, key)
            else:
                self._scanner.value()
                is_rival = False
            if (is_rival or column_by_name([key], self._context)) and not self._is_asked_for(chosen):
                self._refuse(f'has text in "{key}" as well as in "{chosen}". {way_in([self._fields])} alone')
        if self._scanner.peek():
            self._refuse(f'goes on after the object that holds "{chosen}". Give each such object a file of its own')

    def _note_unread(self, chosen: str, other: str) -> None:
        self._context.observer.note(f'reading the list "{chosen[:60]}", and not "{other[:60]}".')

    def _refuse(self, problem: str) -> NoReturn:
        raise UserError(f"{self._scanner.path} {problem}, or write the documents as JSON lines.")
