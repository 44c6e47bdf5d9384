"""Turns records with named columns, from any format, into documents: text, rows of ids, or conversations."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tinyds.core.options import option
from tinyds.preprocess.documents import EMPTY, MAX_RECORD_CHARACTERS, TOO_LARGE, Document, Documents, ReadContext
from tinyds.preprocess.readers.columns import (
    ID_COLUMN,
    SAMPLED_RECORDS,
    Fields,
    Record,
    choose_column,
    column_by_name,
    listed,
    nested_keys,
    plain_name,
    strings_at,
    way_in,
)
from tinyds.preprocess.readers.ids import LABELS_COLUMN, MASK_COLUMN, checked_ids, read_id_rows, vocabulary_for
from tinyds.tokenization.chat.conversation import (
    COLUMNS,
    SHARED_COLUMNS,
    BrokenConversation,
    LabelledIds,
    conversation_in,
)

MAX_DEPTH = 100
TOO_DEEP = f"JSON nested over {MAX_DEPTH} levels deep"
_CHAT_COLUMNS = {plain_name(column): column for column in COLUMNS}


def columns_needed(column: str, columns: Iterable[str], context: ReadContext) -> list[str]:
    """The columns of a table that must be converted, if `column` has its documents."""
    if context.needs_all_fields:
        return list(columns)
    if context.settings.chat:
        return list(_chat_columns(columns, context))
    wanted = (column, MASK_COLUMN, LABELS_COLUMN) if column == ID_COLUMN else (column, MASK_COLUMN)
    return [name for name in columns if name in wanted]


def read_records(source: str, records: Iterator[Record], context: ReadContext, column: str | None = None) -> Documents:
    """Yield a document for each record of one input. With no `column`, it is chosen from the first records."""
    head = list(first_records(records))
    if not head:
        return
    if column is None:
        holds_strings: dict[str, bool] = {}
        for _, fields in head:
            for key, value in fields.items():
                holds_strings[key] = holds_strings.get(key, False) or isinstance(value, str)
        first_place, _ = head[0]
        column = choose_column(first_place.name, holds_strings, [fields for _, fields in head], context)
    records = itertools.chain(head, records)
    if context.settings.chat:
        yield from _read_chats(records, context)
    elif _holds_ids(column, head):
        yield from read_id_rows(source, records, column, context)
    else:
        yield from _read_texts(records, column, context)


def _read_texts(records: Iterator[Record], column: str, context: ReadContext) -> Documents:
    asked = context.settings.text_column
    keys = nested_keys(column, context)
    for place, fields in records:
        key = column
        if key not in fields:  # records of one file may spell the name differently
            key = next((other for other in fields if plain_name(other) == plain_name(column)), column)
        if key not in fields:
            problem = f'no "{column}" field (found: {listed(fields)})'
            context.bad_record(place, problem, f"Add it, name another with {option('text_column')}")
            continue
        text = fields[key]
        if asked and (keys or isinstance(text, list)):
            try:
                text = "\n".join(strings_at(text, keys))
            except LookupError:
                context.bad_record(place, f'no text at "{asked}"', way_in([fields]))
                continue
        if not isinstance(text, str | None):
            context.bad_record(place, f'"{key}" holds {type(text).__name__}, not text', way_in([fields]))
        elif text and len(text) > MAX_RECORD_CHARACTERS:
            context.bad_record(place, TOO_LARGE, "Split it", len(text))
        elif context.is_usable(text, place):
            yield Document(text or "", place, fields)


def _read_chats(records: Iterator[Record], context: ReadContext) -> Documents:
    """A conversation's content is its messages' text, which decides its split and trains any tokenizer."""
    for place, fields in records:
        try:
            conversation = conversation_in(_under_usual_names(fields, context))
        except BrokenConversation as problem:
            context.bad_record(place, f"{problem} (found: {listed(fields)})")
            continue
        if isinstance(conversation, LabelledIds):
            if len(conversation.ids):
                ids = checked_ids(conversation.ids, vocabulary_for(place.name, context).size, str(place))
                yield Document(ids, place, fields, conversation=conversation)
            else:
                context.cursor.skipped[EMPTY] += 1
        elif is_too_deep([conversation.messages, conversation.tools]):  # inside a cell of JSON text, say
            context.bad_record(place, TOO_DEEP)
        elif context.is_usable(json.dumps(conversation, ensure_ascii=False, default=str), place):
            text = "".join(f"{message['content']}\n" for message in conversation.messages) or "\n"
            yield Document(text, place, fields, conversation=conversation)


def _chat_columns(columns: Iterable[str], context: ReadContext) -> dict[str, str]:
    """The columns that a conversation is read from, with the usual name of each. --text-column names the turns."""
    columns = list(columns)
    usual = {column: _CHAT_COLUMNS[name] for column in columns if (name := plain_name(column)) in _CHAT_COLUMNS}
    if not context.settings.text_column:
        return usual
    turns = column_by_name(columns, context)
    beside = {column: name for column, name in usual.items() if name in SHARED_COLUMNS}
    return beside | {turns: "messages"} if turns else {}


def _under_usual_names(fields: Fields, context: ReadContext) -> Fields:
    record = {}
    for column, usual in _chat_columns(fields, context).items():
        value = fields[column]
        if usual == "messages":
            for key in nested_keys(column, context):
                value = value.get(key) if isinstance(value, dict) else None
        record[usual] = value
    return record


def first_records(records: Iterator[Record]) -> Iterator[Record]:
    """Take a few records: enough to see past a null or a stray one, but not so many that they fill memory."""
    length = 0
    for place, fields in itertools.islice(records, SAMPLED_RECORDS):
        yield place, fields
        length += sum(len(value) for value in fields.values() if isinstance(value, str | list))
        if length > 1_000_000:
            return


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


def _holds_ids(column: str, head: list[Record]) -> bool:
    value = next((fields[column] for _, fields in head if fields.get(column) is not None), None)
    is_id_list = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return column == ID_COLUMN or is_id_list or isinstance(value, np.ndarray)
