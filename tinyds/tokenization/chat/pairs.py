"""Finds the preference pair in a record: a prompt, with the answer that was chosen and the one that was rejected."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from tinyds.tokenization.chat.cells import BrokenConversation, first_of, is_missing, without_blanks
from tinyds.tokenization.chat.conversation import (
    QUESTION_COLUMNS,
    TURN_COLUMNS,
    Conversation,
    answer_in,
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
    present = {name: value for name, value in record.items() if not is_missing(value)}  # an answer may be empty
    columns = [first_of(names, present) for names in (_CHOSEN_COLUMNS, _REJECTED_COLUMNS)]
    if None in columns:
        raise BrokenConversation(f"no pair in it. It needs {PAIR_LAYOUTS}")
    answers = {str(column): present[str(column)] for column in columns}
    for column, value in answers.items():
        if isinstance(value, list) and not value:
            raise BrokenConversation(f'"{column}" is empty')
    filled = without_blanks(record)
    has_prompt = first_of((*TURN_COLUMNS, *QUESTION_COLUMNS), filled) is not None
    are_turns = all(map(holds_turns, answers.values()))
    chosen, rejected = (answer_in(column, value, are_turns) for column, value in answers.items())

    layout = PairLayout.TURNS
    is_text = not are_turns and all(isinstance(value, str | int | float) for value in answers.values())
    if is_text and not has_prompt:
        layout = PairLayout.WHOLE_TEXTS
        prompt, chosen, rejected = _without_their_common_text(chosen[0]["content"], rejected[0]["content"])
    elif chosen[0]["role"] != "assistant" and rejected[0]["role"] != "assistant" and _opens_a_chat(chosen):
        given = prompt_in(filled) if holds_turns(filled.get("prompt")) else []
        prompt, chosen, rejected = _without_their_common_turns(chosen, rejected)
        if not any(message["content"] == each["content"] for message in given for each in prompt):
            prompt = given + prompt
    else:
        prompt = prompt_in(filled)
        if is_text and "prompt" in filled and prompt == [{"role": "user", "content": filled["prompt"]}]:
            layout = PairLayout.TEXT

    if not all(any(map(is_answer, side)) for side in (chosen, rejected)):
        raise BrokenConversation("each of its sides must have an answer from the assistant")
    first, second = (with_shared_columns(unscored(prompt) + side, filled) for side in (chosen, rejected))
    if len(first.messages) != 2 or first.tools or first.options:
        layout = PairLayout.TURNS
    return Pair(first, second, layout)


def _opens_a_chat(messages: list[Message]) -> bool:
    return messages[0]["role"] in ("system", "developer", "user")


def _without_their_common_turns(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], ...]:
    """The prompt that two whole conversations imply, and the rest of each. Equal ones keep their last turn."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    if not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        raise BrokenConversation(f"its two conversations must first differ in an answer, and not in turn {shared + 1}")
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _without_their_common_text(chosen: str, rejected: str) -> tuple[list[Message], ...]:
    prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")  # a space belongs to the word after it
    answers = ([{"role": "assistant", "content": text[len(prompt) :]}] for text in (chosen, rejected))
    return [{"role": "user", "content": prompt}], *answers
