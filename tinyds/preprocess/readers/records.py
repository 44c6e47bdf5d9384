"""Turns records with named columns, from any format, into documents."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from tinyds.core.options import option
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE, DocumentPart, ReadContext
from tinyds.preprocess.readers.chats import chat_columns, read_chats
from tinyds.preprocess.readers.columns import (
    ID_COLUMN,
    SAMPLED_RECORDS,
    Fields,
    choose_column,
    listed,
    nested_keys,
    plain_name,
    strings_at,
    way_in,
)
from tinyds.preprocess.readers.ids import LABELS_COLUMN, MASK_COLUMN, read_id_rows

NumberedRecord = tuple[int, Fields]  # the line or row number, and the fields


def columns_needed(column: str, columns: Iterable[str], context: ReadContext) -> list[str]:
    if context.settings.chat:
        return list(chat_columns(columns, context))
    wanted = (column, MASK_COLUMN, LABELS_COLUMN) if column == ID_COLUMN else (column, MASK_COLUMN)
    return [name for name in columns if name in wanted]


def read_records(
    name: str,
    source: str,
    unit: str,
    records: Iterator[NumberedRecord],
    context: ReadContext,
    column: str | None = None,
) -> Iterator[DocumentPart]:
    """Yield a document for each record. With no `column`, it is chosen from the first records.

    Messages cite the file's `name` and the record's number, whose `unit` is "line" or "row".
    """
    head = list(first_records(records))
    if not head:
        return
    if column is None:
        holds_strings: dict[str, bool] = {}
        for _, fields in head:
            for key, value in fields.items():
                holds_strings[key] = holds_strings.get(key, False) or isinstance(value, str)
        column = choose_column(name, holds_strings, [fields for _, fields in head], context)
    records = itertools.chain(head, records)
    if context.settings.chat:
        yield from read_chats(name, unit, records, context)
        return
    if _holds_ids(column, head):
        yield from read_id_rows(name, source, unit, records, column, context)
        return
    asked = context.settings.text_column
    keys = nested_keys(column, context)
    for number, fields in records:
        key = column
        if key not in fields:  # records of one file may spell the name differently
            key = next((other for other in fields if plain_name(other) == plain_name(column)), column)
        if key not in fields:
            problem = f'no "{column}" field (found: {listed(fields)})'
            context.bad_record(
                f"{name}, {unit} {number:,}", problem, f"Add it, name another with {option('text_column')}"
            )
            continue
        text = fields[key]
        if asked and (keys or isinstance(text, list)):
            try:
                text = "\n".join(strings_at(text, keys))
            except LookupError:
                context.bad_record(f"{name}, {unit} {number:,}", f'no text at "{asked}"', way_in([fields]))
                continue
        if not isinstance(text, str | None):
            problem = f'"{key}" holds {type(text).__name__}, not text'
            context.bad_record(f"{name}, {unit} {number:,}", problem, way_in([fields]))
        elif text and len(text) > MAX_RECORD_CHARACTERS:
            context.bad_record(f"{name}, {unit} {number:,}", TOO_LARGE, "Split it", len(text))
        elif context.keeps(text, name, unit, number):
            yield DocumentPart(text or "")


def first_records(records: Iterator[NumberedRecord]) -> Iterator[NumberedRecord]:
    """Take a few records: enough to see past a null or a stray one, but not so many that they fill memory."""
    length = 0
    for number, fields in itertools.islice(records, SAMPLED_RECORDS):
        yield number, fields
        length += sum(len(value) for value in fields.values() if isinstance(value, str | list))
        if length > 1_000_000:
            return


def _holds_ids(column: str, head: list[NumberedRecord]) -> bool:
    value = next((fields[column] for _, fields in head if fields.get(column) is not None), None)
    is_id_list = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return column == ID_COLUMN or is_id_list or isinstance(value, np.ndarray)
