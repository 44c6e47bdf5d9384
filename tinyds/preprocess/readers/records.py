"""Turns records with named columns, from any format, into documents: text, rows of ids, or conversations."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from tinyds.core.options import option
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE, Document, Documents, ReadContext
from tinyds.preprocess.readers.chats import chat_columns, read_chats
from tinyds.preprocess.readers.columns import (
    ID_COLUMN,
    SAMPLED_RECORDS,
    Record,
    choose_column,
    listed,
    nested_keys,
    plain_name,
    strings_at,
    way_in,
)
from tinyds.preprocess.readers.ids import LABELS_COLUMN, MASK_COLUMN, read_id_rows
from tinyds.tokenization.chat.labelled import MASK_COLUMNS


def columns_needed(column: str, columns: Iterable[str], with_text: Iterable[str], context: ReadContext) -> list[str]:
    """The columns of a table that must be converted, if `column` has its documents. `with_text` hold strings."""
    columns = list(columns)
    if context.settings.filter:  # which may look at any of them
        return columns
    if context.settings.packs_conversations:  # whose other columns are searched for prose that would be lost
        wanted = {*chat_columns(columns, context), *with_text}
    elif column == ID_COLUMN:
        wanted = {column, MASK_COLUMN, LABELS_COLUMN, *MASK_COLUMNS}
    else:
        wanted = {column, MASK_COLUMN}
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
    if context.settings.packs_conversations:
        yield from read_chats(records, context)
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


def first_records(records: Iterator[Record]) -> Iterator[Record]:
    """Take a few records: enough to see past a null or a stray one, but not so many that they fill memory."""
    length = 0
    for place, fields in itertools.islice(records, SAMPLED_RECORDS):
        yield place, fields
        length += sum(len(value) for value in fields.values() if isinstance(value, str | list))
        if length > 1_000_000:
            return


def _holds_ids(column: str, head: list[Record]) -> bool:
    value = next((fields[column] for _, fields in head if fields.get(column) is not None), None)
    is_id_list = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return column == ID_COLUMN or is_id_list or isinstance(value, np.ndarray)
