"""Finds what a record holds that would bear on training, and that its conversations leave out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinyds.tokenization.chat.cells import is_blank, parsed, truth_of
from tinyds.tokenization.chat.conversation import MEDIA_COLUMNS, Conversation
from tinyds.tokenization.chat.labelled import TOKEN_COLUMNS
from tinyds.tokenization.chat.turns import TRAINING_FLAGS, Message, is_flagged_out

_FEWEST_WORDS = 8  # fewer make a title, a category or a licence
_FEWEST_UNSPACED_LETTERS = 24  # the same, in a script that has no spaces
_LARGEST_UNUSED_SHARE = 0.25
# These are a part of the conversation however short they are.
_ALWAYS_BEARING = ("system", "system_prompt", "instruction", "context", "history", "choices", "options")
_UNCLEAR_LABELS = ("0", "0.0", "-1", "-1.0", "bad", "rejected", "undesirable")
# The words in the name of a flag, each with the value that leaves training as it is. Either may hide tokens in a mask.
_FLAG_WORDS = {"loss": True, "train": True, "learn": True, "weight": True, "ignore": False, "skip": False, "mask": None}
_LIKE_A_FLAG = re.compile(rf"(?:^|_)({'|'.join(_FLAG_WORDS)})(?:s|e?d|ing|able)?(?:_|$)")


def is_prose(text: str) -> bool:
    if len(text.split(maxsplit=_FEWEST_WORDS)) >= _FEWEST_WORDS:
        return True
    return not text.isascii() and sum(not letter.isascii() for letter in text) >= _FEWEST_UNSPACED_LETTERS


def unused_column(fields: Mapping[str, Any], conversations: Sequence[Conversation]) -> str | None:
    """A column whose text the conversations lack, if that is much of the record's or its name says that it matters."""
    said = "\n".join(dict.fromkeys(_strings_in(list(conversations))))
    contents = [message["content"] for message in conversations[0].messages if message["role"] != "system"]
    lengths = {}
    for column, value in fields.items():
        if column.lower() in MEDIA_COLUMNS and not is_blank(value) and str(value) not in ("[]", "{}"):
            return column
        texts = [text for text in _strings_in(value) if text.strip() not in said]
        texts = [text for cell in texts for text in _strings_in(parsed(cell)) if text.strip() not in said]  # as in CSV
        texts = [text for text in texts if not _is_formatted_copy(text, contents)]
        if texts and column.lower() in _ALWAYS_BEARING:
            return column
        lengths[column] = sum(len(text) for text in texts if is_prose(text))
    unused = sum(lengths.values())
    if unused > _LARGEST_UNUSED_SHARE * (unused + len(said)):
        return max(lengths, key=lengths.__getitem__)
    return None


def _is_formatted_copy(text: str, contents: Sequence[str]) -> bool:
    """Whether a text is the question or the whole conversation again, laid out for some model.

    Reasoning may quote the whole question too, but it then ends with a sentence of its own.
    """
    paragraphs = [paragraph.strip() for content in contents[:-1] for paragraph in content.split("\n\n")]
    if not any(paragraphs) or not all(paragraph in text for paragraph in paragraphs):
        return False
    ends_a_sentence = text.rstrip().endswith(tuple(".!?。"))
    return not ends_a_sentence or text.rstrip().endswith(contents[-1].strip())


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
            name = "channel" if message.get("channel", "final") != "final" else _unclear_among(message)
        if name:
            return f'"{name}" is {_shown(message[name])} on turn {number}, from the {message["role"]}'
    return None


def is_like_a_flag(name: str) -> bool:
    return _LIKE_A_FLAG.search(name.lower()) is not None


def _unclear_among(fields: Mapping[str, Any]) -> str | None:
    for name, value in fields.items():
        if is_blank(value) or (name in TOKEN_COLUMNS and "input_ids" in fields):
            continue
        if name == "label":
            is_unclear = str(value).strip().lower() in _UNCLEAR_LABELS
        elif name in TRAINING_FLAGS:
            is_unclear = truth_of(value) is None
        elif word := _LIKE_A_FLAG.search(str(name).lower()):
            is_a_list = isinstance(value, list | np.ndarray) and len(value) > 0
            is_unclear = is_a_list or truth_of(value) not in (None, _FLAG_WORDS[word[1]])
        else:
            continue
        if is_unclear:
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
