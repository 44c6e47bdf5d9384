"""Turns records into conversations or pairs, and refuses those that hold more than can be honoured."""

import json
from collections.abc import Iterable, Iterator, Sequence

from tinyds.preprocess.documents import EMPTY, UNWANTED, Document, Documents, Place, ReadContext
from tinyds.preprocess.readers.columns import (
    METADATA_COLUMN,
    TOO_DEEP,
    Fields,
    Record,
    column_by_name,
    is_too_deep,
    listed,
    nested_keys,
    plain_name,
)
from tinyds.preprocess.readers.ids import checked_ids, vocabulary_for
from tinyds.tokenization.chat.cells import BrokenConversation, without_blanks
from tinyds.tokenization.chat.conversation import (
    COLUMNS,
    SHARED_COLUMNS,
    TURN_COLUMNS,
    Conversation,
    conversation_in,
    without_a_class_label,
)
from tinyds.tokenization.chat.labelled import has_labelled_ids, labelled_ids_in
from tinyds.tokenization.chat.pairs import PAIR_COLUMNS, pair_in
from tinyds.tokenization.chat.turns import is_flagged_out
from tinyds.tokenization.chat.unused import is_like_a_flag, unclear_flag, unused_column

_USUAL_NAMES = {plain_name(column): column for column in (*COLUMNS, *PAIR_COLUMNS)}


def read_chats(records: Iterator[Record], context: ReadContext) -> Documents:
    for place, fields in records:
        record = without_a_class_label(_under_usual_names(fields, context))
        if is_flagged_out(record):
            context.observer.note(
                f"skipping the records whose flag says not to train on them, as at {place}.", UNWANTED
            )
            context.cursor.skipped[UNWANTED] += 1
            continue
        try:
            yield from _documents_in(place, fields, record, context)
        except BrokenConversation as problem:
            context.bad_record(place, f"{problem} (found: {listed(fields)})")
        except RecursionError:  # inside a cell of JSON text, say
            context.bad_record(place, TOO_DEEP)


def _documents_in(place: Place, fields: Fields, record: Fields, context: ReadContext) -> Documents:
    if context.settings.preferences:
        pair = pair_in(record)
        context.cursor.seen.add(f"pair of {pair.layout}")
        if content := _content_if_usable(place, fields, record, [pair.chosen, pair.rejected], context):
            yield Document(content, place, fields, conversation=pair)
        return

    filled = without_blanks(record)
    if has_labelled_ids(filled) and filled.keys().isdisjoint(TURN_COLUMNS):
        _refuse_unclear_flags(place, record, [], context)
        for row in labelled_ids_in(filled):
            if len(row.ids):
                ids = checked_ids(row.ids, vocabulary_for(place.name, context).size, str(place))
                yield Document(ids, place, fields, conversation=row)
            else:
                context.cursor.skipped[EMPTY] += 1
        return

    conversation = conversation_in(record)
    if content := _content_if_usable(place, fields, record, [conversation], context):
        yield Document(content, place, fields, conversation=conversation)


def _content_if_usable(
    place: Place, fields: Fields, record: Fields, conversations: Sequence[Conversation], context: ReadContext
) -> str | None:
    """The messages' text, which decides a record's split and trains any tokenizer. None for a bad record."""
    if any(is_too_deep(list(each)) for each in conversations):
        context.bad_record(place, TOO_DEEP)
        return None
    if not context.is_usable(json.dumps(conversations, ensure_ascii=False, default=str), place):
        return None
    _refuse_unclear_flags(place, record, conversations, context)
    _refuse_unused_columns(place, fields, conversations, context)
    return "".join(f"{message['content']}\n" for each in conversations for message in each.messages) or "\n"


def _refuse_unclear_flags(
    place: Place, record: Fields, conversations: Sequence[Conversation], context: ReadContext
) -> None:
    for messages in [each.messages for each in conversations] or [[]]:
        if flag := unclear_flag(record, messages):
            context.refuse(
                "unclear-flag",
                f"{place}: {flag}, which cannot be honoured",
                "An answer is trained on whole or not at all, and no other turn is. Write true or false, or remove it",
            )


def _refuse_unused_columns(
    place: Place, fields: Fields, conversations: Sequence[Conversation], context: ReadContext
) -> None:
    searched = {column: value for column, value in fields.items() if not METADATA_COLUMN.fullmatch(column)}
    column = unused_column(searched, conversations)
    if column is None:
        return
    problem = f'{place}: "{column[:60]}" holds something that is not part of its conversation'
    if not context.settings.text_column:
        context.refuse("unused-column", problem, "If it is text that the model should see, move it into a turn")
    else:
        context.observer.note(f"{problem}.", "unused prose")


def chat_columns(columns: Iterable[str], context: ReadContext) -> dict[str, str]:
    """The columns that a conversation is read from, with the usual name of each. --text-column names the turns."""
    columns = list(columns)
    usual = {column: _USUAL_NAMES[name] for column in columns if (name := plain_name(column)) in _USUAL_NAMES}
    flags = {column: column for column in columns if is_like_a_flag(column) and column not in usual}
    if not context.settings.text_column:
        return usual | flags
    turns = column_by_name(columns, context)
    if turns is None:
        return {}
    beside = {column: name for column, name in usual.items() if name in (*SHARED_COLUMNS, *PAIR_COLUMNS)}
    return beside | flags | {turns: _named_column(context)}


def _named_column(context: ReadContext) -> str:
    """What --text-column stands for. A pair's prompt may be turns or text."""
    return "prompt" if context.settings.preferences else "messages"


def _under_usual_names(fields: Fields, context: ReadContext) -> Fields:
    record = {}
    for column, usual in chat_columns(fields, context).items():
        value = fields[column]
        if usual == _named_column(context):
            for key in nested_keys(column, context):
                value = value.get(key) if isinstance(value, dict) else None
        record[usual] = value
    return record
