"""What curation compares of a document. For a conversation, that includes its reasoning, calls and tools."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from tinyds.preprocess.documents import Document
from tinyds.preprocess.settings import PrepSettings
from tinyds.tokenization.chat.conversation import Conversation
from tinyds.tokenization.chat.labelled import LabelledIds
from tinyds.tokenization.chat.pairs import Pair
from tinyds.tokenization.chat.turns import Message, is_answer
from tinyds.tokenization.vocabulary import Vocabulary

_INSTRUCTING_ROLES = ("system", "developer")
_NOT_TEXT = ("role", "id", "tool_call_id", "type")


def identity_of(document: Document) -> bytes:
    """Bytes that two documents share only if they are exact copies."""
    content, record = document.content, document.conversation
    if record is None:
        return content.encode() if isinstance(content, str) else content.astype("<u4").tobytes()
    if isinstance(record, LabelledIds):
        return record.ids.astype("<u4").tobytes() + record.is_scored.tobytes()
    return json.dumps(record, sort_keys=True, default=str).encode()


def text_of(document: Document, vocabulary: Vocabulary | None) -> str:
    record = document.conversation
    if isinstance(record, Conversation | Pair):
        return "\n".join(_strings_in([_messages_of(record), [side.tools for side in _sides_of(record)[:1]]]))
    if isinstance(document.content, str):
        return document.content
    assert vocabulary  # without which no ids are read
    return vocabulary.decode(document.content)


def count_facets(settings: PrepSettings) -> int:
    if settings.preferences:
        return 4
    return 3 if settings.chat else 1


def facets_of(document: Document, text: str, vocabulary: Vocabulary | None) -> list[str]:
    """The texts in each of which a near copy must be like its original.

    A long system message that conversations share, or a long prompt with other answers, must not make copies of them.
    So besides the whole `text`, they are compared by their turns, and by their answers alone.
    """
    record = document.conversation
    if record is None:
        return [text]
    if isinstance(record, LabelledIds):
        assert vocabulary
        return [text, text, vocabulary.decode(record.ids[record.is_scored])]
    turns = [message for message in _messages_of(record) if message["role"] not in _INSTRUCTING_ROLES]
    answers = [list(filter(is_answer, side.messages)) for side in _sides_of(record)]
    return ["\n".join(_strings_in(messages)) for messages in (turns, *answers)] + [text]


def _sides_of(record: Conversation | Pair) -> list[Conversation]:
    return [record.chosen, record.rejected] if isinstance(record, Pair) else [record]


def _messages_of(record: Conversation | Pair) -> list[Message]:
    """A pair's prompt is given once."""
    first, *others = (side.messages for side in _sides_of(record))
    return first + [message for side in others for message in side if message not in first]


def _strings_in(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, dict):
            yield from _strings_in(value[key] for key in sorted(value, key=str) if key not in _NOT_TEXT)
        elif isinstance(value, list | tuple):
            yield from _strings_in(value)
        elif value is not None and not isinstance(value, bool):
            yield str(value)
