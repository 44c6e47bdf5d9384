"""Turns records, from any format, into conversations."""

import json
import re
from collections.abc import Iterable, Iterator

from tinyds.preprocess.documents import Chat, DocumentPart, ReadContext
from tinyds.preprocess.readers.columns import Fields, column_by_name, listed, nested_keys, plain_name
from tinyds.preprocess.readers.ids import checked_ids, vocab_size_for
from tinyds.preprocess.readers.json_scanner import TOO_DEEP, is_too_deep
from tinyds.tokenization.chat.conversation import (
    COLUMNS,
    SHARED_COLUMNS,
    BrokenConversation,
    LabelledIds,
    conversation_in,
)

_BY_PLAIN_NAME = {plain_name(column): column for column in COLUMNS}
_PRIVATE_USE = re.compile("[\U000fffed\U00100000-\U0010ffff]")  # which the first rules could take for their own marks


def chat_columns(columns: Iterable[str], context: ReadContext) -> dict[str, str]:
    """The columns that a conversation is read from, with the usual name of each. --text-column names the turns."""
    columns = list(columns)
    usual = {column: _BY_PLAIN_NAME[name] for column in columns if (name := plain_name(column)) in _BY_PLAIN_NAME}
    if not context.settings.text_column:
        return usual
    turns = column_by_name(columns, context)
    beside = {column: name for column, name in usual.items() if name in SHARED_COLUMNS}
    return beside | {turns: "messages"} if turns else {}


def read_chats(
    name: str, unit: str, records: Iterator[tuple[int, Fields]], context: ReadContext
) -> Iterator[DocumentPart]:
    """Yield a part for each record. Its content, the messages' text, decides its split and trains any tokenizer."""
    for number, fields in records:
        place = f"{name}, {unit} {number:,}"
        try:
            conversation = conversation_in(_under_usual_names(fields, context))
        except BrokenConversation as problem:
            context.bad_record(place, f"{problem} (found: {listed(fields)})")
            continue
        if isinstance(conversation, LabelledIds):
            if not len(conversation.ids):
                context.skipped["empty document"] += 1
                continue
            ids = checked_ids(conversation.ids, vocab_size_for(name, context), place, 0)
            yield DocumentPart(ids, chat=Chat(place, conversation))
            continue
        if is_too_deep([conversation.messages, conversation.tools]):  # inside a cell of JSON text, say
            context.bad_record(place, TOO_DEEP)
            continue
        whole = json.dumps(conversation, ensure_ascii=False, default=str)
        if not whole.isascii() and _PRIVATE_USE.search(whole):
            context.cursors.here.is_mended = True
        if context.keeps(whole, name, unit, number):
            text = "".join(f"{message['content']}\n" for message in conversation.messages) or "\n"
            yield DocumentPart(text, chat=Chat(place, conversation))


def _under_usual_names(fields: Fields, context: ReadContext) -> Fields:
    record = {}
    for column, usual in chat_columns(fields, context).items():
        value = fields[column]
        if usual == "messages":
            for key in nested_keys(column, context):
                value = value.get(key) if isinstance(value, dict) else None
        record[usual] = value
    return record
