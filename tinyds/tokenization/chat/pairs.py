"""Finds the preference pair in a record: a prompt, with the answer that was chosen and the one that was rejected."""

import enum
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tinyds.tokenization.chat.cells import BrokenConversation, first_of, is_missing, without_blanks
from tinyds.tokenization.chat.conversation import (
    CHAT_ONLY_COLUMNS,
    QUESTION_COLUMNS,
    TURN_COLUMNS,
    Conversation,
    answer_in,
    conversation_in,
    prompt_in,
    with_shared_columns,
)
from tinyds.tokenization.chat.habits import shared_length
from tinyds.tokenization.chat.turns import Message, holds_turns, is_answer, unscored

_CHOSEN_COLUMNS = ("chosen", "chosen_response")
_REJECTED_COLUMNS = ("rejected", "rejected_response")
PAIR_COLUMNS = (*_CHOSEN_COLUMNS, *_REJECTED_COLUMNS)
PAIR_LAYOUTS = "chosen and rejected, as text or as turns, with any prompt or conversations before them"


class PairLayout(enum.StrEnum):
    TURNS = enum.auto()  # or anything else that only a chat template can write
    TEXT = enum.auto()  # a prompt and two answers, which may be an exchange or plain text
    WHOLE_TEXTS = enum.auto()  # two plain texts, whose prompt is what they begin with in common


class Pair(NamedTuple):
    """In a pair of texts, each side is the prompt as a user's message, and its answer."""

    chosen: Conversation
    rejected: Conversation
    layout: PairLayout

    def texts(self) -> tuple[str, str, str]:
        """The prompt and the two answers, if the layout is not of turns."""
        (prompt, chosen), (_, rejected) = self.chosen.messages, self.rejected.messages
        return prompt["content"], chosen["content"], rejected["content"]


def pair_in(record: Mapping[str, Any]) -> Pair:
    filled = without_blanks(record)
    answers = _answers_in(record)
    are_turns = all(map(holds_turns, answers.values()))
    is_text = not are_turns and all(isinstance(value, str | int | float) for value in answers.values())
    chosen, rejected = (answer_in(column, value, are_turns) for column, value in answers.items())

    if is_text and not first_of((*TURN_COLUMNS, *QUESTION_COLUMNS), filled):
        return _whole_texts(chosen[0]["content"], rejected[0]["content"], filled)
    if all(side[0]["role"] in ("system", "developer", "user") for side in (chosen, rejected)):
        shared, chosen, rejected = _without_their_common_turns(chosen, rejected)
        prompt = _turns_before(shared[0], filled) + shared
    else:
        prompt = _without_an_answer(prompt_in(filled), chosen)

    if not all(any(map(is_answer, side)) for side in (chosen, rejected)):
        raise BrokenConversation("each of its sides must have an answer from the assistant")
    first, second = (with_shared_columns(unscored(prompt) + side, filled) for side in (chosen, rejected))
    # A column that is blank in this record counts too, so that all of a table's rows are packed alike.
    is_bare = record.keys().isdisjoint(CHAT_ONLY_COLUMNS) and prompt == [
        {"role": "user", "content": filled.get("prompt")}
    ]
    return Pair(first, second, PairLayout.TEXT if is_text and is_bare else PairLayout.TURNS)


def _answers_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """The chosen and the rejected value, by their columns. A text may be empty."""
    present = {name: value for name, value in record.items() if not is_missing(value)}
    chosen, rejected = first_of(_CHOSEN_COLUMNS, present), first_of(_REJECTED_COLUMNS, present)
    if chosen is None and rejected == "rejected_response":  # the record is a conversation, whose answer is the chosen
        chosen = "its last turn"
        present[chosen] = conversation_in(record).messages[-1:]
    if chosen is None or rejected is None:
        raise BrokenConversation(f"no pair in it. It needs {PAIR_LAYOUTS}")
    for column in (chosen, rejected):
        if isinstance(present[column], list) and not present[column]:
            raise BrokenConversation(f'"{column}" is empty')
    return {chosen: present[chosen], rejected: present[rejected]}


def _whole_texts(chosen: str, rejected: str, filled: Mapping[str, Any]) -> Pair:
    common = chosen[: shared_length(chosen, rejected)]
    if not re.search(r"\w\W", common) and chosen != rejected:
        raise BrokenConversation('it has no "prompt", and its two texts do not begin with the same word')
    if column := first_of(CHAT_ONLY_COLUMNS, filled):
        raise BrokenConversation(f'it has "{column}", which two plain texts have no place for')
    prompt = {"role": "user", "content": common.removesuffix(" ")}  # a space belongs to the word after it
    first, second = (
        Conversation([prompt, {"role": "assistant", "content": text.removeprefix(prompt["content"])}])
        for text in (chosen, rejected)
    )
    return Pair(first, second, PairLayout.WHOLE_TEXTS)


def _turns_before(first: Message, filled: Mapping[str, Any]) -> list[Message]:
    """What a column of turns has before the first message of the two sides, which may repeat the rest of it."""
    if not any(holds_turns(filled.get(column)) for column in ("prompt", *TURN_COLUMNS)):
        return []
    return list(itertools.takewhile(lambda message: message["content"] != first["content"], prompt_in(filled)))


def _without_an_answer(prompt: list[Message], chosen: list[Message]) -> list[Message]:
    """A column of turns may end with the chosen answer."""
    if not prompt or not prompt[-1]["role"] == chosen[0]["role"] == "assistant":
        return prompt
    if prompt[-1]["content"] != chosen[-1]["content"]:
        raise BrokenConversation("its prompt ends with an answer, which is not the chosen one")
    return prompt[:-1]


def _without_their_common_turns(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], ...]:
    """The prompt that two whole conversations imply, and the rest of each. Equal ones keep their last turn."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    if not shared or not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        raise BrokenConversation(f"its two conversations must first differ in an answer, and not in turn {shared + 1}")
    return chosen[:shared], chosen[shared:], rejected[shared:]
