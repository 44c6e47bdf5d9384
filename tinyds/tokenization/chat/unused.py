"""Finds what a record holds that would bear on training, and that its conversations leave out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tinyds.tokenization.chat.cells import is_blank, parsed, truth_of
from tinyds.tokenization.chat.conversation import Conversation
from tinyds.tokenization.chat.turns import TRAINING_FLAGS, Message, is_flagged_out

_FEWEST_WORDS = 8  # fewer make a title, a category or a licence
_FEWEST_UNSPACED_LETTERS = 24  # the same, in a script that has no spaces
_LARGEST_UNUSED_SHARE = 0.25
_LIKE_A_FLAG = re.compile(
    r"(^|_)(loss|train|mask|weight|ignore|skip|learn|supervise)(s|e?d|ing|able)?(_|$)", re.IGNORECASE
)
_UNCLEAR_LABELS = ("0", "0.0", "-1", "-1.0", "bad", "rejected", "undesirable")


def is_prose(text: str) -> bool:
    if len(text.split(maxsplit=_FEWEST_WORDS)) >= _FEWEST_WORDS:
        return True
    return not text.isascii() and sum(not letter.isascii() for letter in text) >= _FEWEST_UNSPACED_LETTERS


def unused_prose(fields: Mapping[str, Any], conversations: Sequence[Conversation]) -> str | None:
    """The column that holds much prose which the conversations do not, if there is one."""
    used = list(dict.fromkeys(_strings_in(list(conversations))))
    said = "\n".join(used)
    contents = [message["content"] for message in conversations[0].messages if message["role"] != "system"]
    lengths = {}
    for column, value in fields.items():
        texts = [text for text in _strings_in(value) if is_prose(text) and text.strip() not in said]
        texts = [text for each in texts for text in _strings_in(parsed(each))]  # as in a CSV file's cell
        texts = [text for text in texts if is_prose(text) and text.strip() not in said]
        lengths[column] = sum(len(text) for text in texts if not _is_formatted_copy(text, contents))
    unused = sum(lengths.values())
    if unused > _LARGEST_UNUSED_SHARE * (unused + len(said)):
        return max(lengths, key=lengths.__getitem__)
    return None


def _is_formatted_copy(text: str, contents: Sequence[str]) -> bool:
    """Whether a text is the question or the whole conversation again, laid out for some model."""
    paragraphs = [paragraph.strip() for content in contents[:-1] for paragraph in content.split("\n\n")]
    if not any(paragraphs) or not all(paragraph in text for paragraph in paragraphs):
        return False
    goes_on_in_prose = text.rstrip().endswith(tuple(".!?。")) and not text.rstrip().endswith(contents[-1].strip())
    return not goes_on_in_prose


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _strings_in(item)
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from _strings_in(item)


def unclear_flag(record: Mapping[str, Any], messages: Sequence[Message]) -> str | None:
    """Describe a flag that cannot be honoured, such as a weight of 0.5, if the record or one of its turns has one."""
    if name := _unclear_among(record):
        return f'"{name}" is {_shown(record[name])}'
    for number, message in enumerate(messages, 1):
        if message["role"] != "assistant":
            name = _asking_to_be_scored(message)
        elif is_flagged_out(message):
            continue
        else:
            unknown = (key for key in message if key not in TRAINING_FLAGS and _LIKE_A_FLAG.search(str(key)))
            name = _unclear_among(message) or next(unknown, None)
        if name:
            return f'"{name}" is {_shown(message[name])} on turn {number}, from the {message["role"]}'
    return None


def _unclear_among(fields: Mapping[str, Any]) -> str | None:
    for name in TRAINING_FLAGS:
        value = fields.get(name)
        if name == "label":
            if str(value).strip().lower() in _UNCLEAR_LABELS:
                return name
        elif not is_blank(value) and truth_of(value) is None:
            return name
    return None


def _asking_to_be_scored(message: Message) -> str | None:
    """Only the assistant's turns are ever scored. A weight of 1 is many a tool's default for every turn."""
    for name, meaning_yes in TRAINING_FLAGS.items():
        if name not in ("weight", "label") and truth_of(message.get(name)) is meaning_yes:
            return name
    return None


def _shown(value: Any) -> str:
    return repr(value)[:40]
