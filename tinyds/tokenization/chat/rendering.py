"""Applies a chat template, and finds what the model must write in the result.

That is all that follows the template's generation prompt, through the token that ends the turn. So each answer is
rendered twice: the messages before it with that prompt, and then with the answer as the last message. This needs no
{% generation %} markers, and no knowledge of any model.

Many templates write an answer otherwise once it is history: without its reasoning, say, or with another last token. The
whole conversation then lacks what the model must write, and that answer gets a transcript of its own.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tinyds.tokenization.chat.cells import BrokenConversation, is_blank
from tinyds.tokenization.chat.conversation import Conversation
from tinyds.tokenization.chat.habits import STAND_IN, TriedTemplate, Turn, with_stand_in, without
from tinyds.tokenization.chat.turns import REASONING_KEYS, Message, is_answer
from tinyds.tokenization.chat.unused import is_prose

_MOST_SHAPES_KEPT = 10_000
# A turn's keys that matter however short their values are. Any other matters if it holds prose.
_BEARING_KEYS = ("tools", "functions", "function_calls", "refusal", "context", "think", "reasoning_details")


class Transcript(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where each starts and ends in `text`


class Rendering(NamedTuple):
    transcripts: list[Transcript]
    left_out: list[str]  # what the record has and the template does not write, in words
    unmatched: str  # as in a Turn, if any answer has that


class Renderer:
    def __init__(self, template: TriedTemplate) -> None:
        self._template = template
        self._left_out_by_shape: dict[tuple[Any, ...], list[str]] = {}

    def render(self, conversation: Conversation, whole: str) -> Rendering:
        """Lay out an adapted conversation, whose text is `whole`, in as few transcripts as hold all its answers."""
        transcripts = [Transcript(whole, [])]
        left_out: list[str] = []
        unmatched = ""
        for number, (answered, turn) in enumerate(self._turns_from_the_last(conversation)):
            if number == 0:
                prompt = answered._replace(messages=answered.messages[:-1])
                left_out += [*self._roles_left_out(prompt), *self._keys_left_out(prompt)]
            left_out += self._left_out_of_an_answer(answered, turn)
            unmatched = unmatched or turn.unmatched
            self._place(turn, transcripts)
        in_order = [Transcript(text, answers[::-1]) for text, answers in reversed(transcripts) if answers]
        return Rendering(in_order, left_out, unmatched)

    def _turns_from_the_last(self, conversation: Conversation) -> Iterator[tuple[Conversation, Turn]]:
        """Each answer's turn, with the conversation as far as that answer."""
        for index, message in reversed(list(enumerate(conversation.messages))):
            if not is_answer(message):
                continue
            answered = conversation._replace(messages=conversation.messages[: index + 1])
            try:
                yield answered, self._turn(answered)
            except BrokenConversation:
                # Some templates give no prompt until a user has spoken, so the model never has to write a greeting.
                if any(each["role"] == "user" for each in answered.messages):
                    raise

    def _turn(self, answered: Conversation) -> Turn:
        """The last turn, up to its stop token."""
        *earlier, answer = answered.messages
        turn = self._template.last_turn(answered)
        tag, content = turn.unmatched.strip(), answer["content"].lstrip()
        if tag and content.startswith(tag):
            # The prompt opens the reasoning, and the template cuts that out of every answer, as DeepSeek's does.
            around = self._turn(answered._replace(messages=[*earlier, answer | {"content": STAND_IN}])).written
            return Turn(turn.context + turn.unmatched, around.replace(STAND_IN, content.removeprefix(tag).lstrip("\n")))
        written = turn.written.removesuffix(self._template.trailer)
        return turn._replace(written=written.rstrip() if self._template.stop_token else written)

    def _place(self, turn: Turn, transcripts: list[Transcript]) -> None:
        """Mark a turn in a transcript that begins with it, or else add one.

        The header, such as an empty block of reasoning, holds nothing of the record, so an answer may do without that.
        """
        start = len(turn.context)
        for written in (turn.written, turn.written.removeprefix(self._template.header)):
            for transcript in transcripts:
                if transcript.text.startswith(turn.context + written):
                    transcript.answers.append((start, start + len(written)))
                    return
        text = turn.context + turn.written
        transcripts.append(Transcript(text + self._template.trailer, [(start, len(text))]))

    def _left_out_of_an_answer(self, answered: Conversation, turn: Turn) -> Iterator[str]:
        *earlier, answer = answered.messages

        def is_same_as(other: Message) -> bool:
            with contextlib.suppress(BrokenConversation):
                return self._turn(answered._replace(messages=[*earlier, other])) == turn
            return False

        calls = answer.get("tool_calls", [])
        for number in range(len(calls)):
            others = calls[:number] + calls[number + 1 :]
            if is_same_as(answer | {"tool_calls": others} if others else without("tool_calls", answer)):
                raise BrokenConversation("the chat template would leave out its call of a tool")
        if not _has_words_of(answer["content"], turn.written):
            yield "some of an answer's text"
        for key in _bearing_keys(answer, REASONING_KEYS):
            value = answer[key]
            may_be_a_copy = isinstance(value, str) and (is_prose(value) or list(answer.values()).count(value) > 1)
            if may_be_a_copy and _has_words_of(value, turn.written):  # it may be in the text too, or under two keys
                continue
            if is_same_as(without(key, answer)):
                yield f'an answer\'s "{key}"'

    def _keys_left_out(self, prompt: Conversation) -> Iterator[str]:
        """Of the turns that are only read. A template is meant to drop their reasoning."""
        for index, message in enumerate(prompt.messages):
            for key in [] if is_answer(message) else _bearing_keys(message, ("tool_calls",)):
                if key in REASONING_KEYS or (key in ("tools", "functions") and prompt.tools):
                    continue
                others = [*prompt.messages[:index], without(key, message), *prompt.messages[index + 1 :]]
                if self._is_same_prompt(prompt, prompt._replace(messages=others)):
                    yield f'the "{key}" of a turn from the {message["role"]}'

    def _roles_left_out(self, prompt: Conversation) -> list[str]:
        """The kinds of message, the tools and the options that are lost. This is tried once for each order of roles."""
        messages, tools, options = prompt
        shape = (*((each["role"], bool(each["content"])) for each in messages), bool(tools), *options)
        if shape in self._left_out_by_shape or not messages:
            return self._left_out_by_shape.get(shape, [])

        given = [number for number, each in enumerate(messages) if each["role"] != "assistant" and each["content"]]
        numbered = list(messages)
        for number in given:
            numbered[number] = with_stand_in(messages[number], f" {number}.")
        text = self._template.text(prompt._replace(messages=numbered), add_generation_prompt=True)
        left_out = [f"{messages[number]['role']} messages" for number in given if f" {number}.{STAND_IN}" not in text]
        if tools and self._is_same_prompt(prompt, prompt._replace(tools=None)):
            left_out.append("the tools")
        # An option may matter only to some conversations, so it is enough that the template names it.
        left_out += [f'the option "{name}"' for name in options if not self._template.names_option(name, tools)]
        if len(self._left_out_by_shape) < _MOST_SHAPES_KEPT:
            self._left_out_by_shape[shape] = left_out
        return left_out

    def _is_same_prompt(self, first: Conversation, second: Conversation) -> bool:
        with contextlib.suppress(BrokenConversation):
            return self._template.text(first, True) == self._template.text(second, True)
        return False


def _bearing_keys(message: Message, also: tuple[str, ...]) -> list[str]:
    """A message's keys, but for its content, that must make a difference to what the template writes."""
    return [
        key
        for key, value in message.items()
        if key != "content"
        and not is_blank(value)
        and (key in (*_BEARING_KEYS, *also) or (isinstance(value, str) and is_prose(value)))
    ]


def _has_words_of(part: str, text: str) -> bool:
    """Whether a text holds all the words of another, in order. A template may trim and escape what is between them."""
    if part.strip() in text:
        return True
    position = 0
    for word in re.findall(r"\w+", re.sub(r"</?\w+>", " ", part)):  # and may write tags such as <think> its own way
        position = text.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return True
