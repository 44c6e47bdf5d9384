"""Applies a chat template, and finds what the model must write in the result.

That is all that follows the template's generation prompt, through the token that ends the turn. So each answer is
rendered twice: the messages before it with that prompt, and then with the answer as the last message. This needs no
{% generation %} markers, and no knowledge of any model.

Many templates write an answer otherwise once it is history: without its reasoning, say, or with another last token. The
whole conversation then lacks what the model must write, and that answer gets a transcript of its own.
"""

import contextlib
import inspect
import json
import random
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tinyds.core.errors import first_line
from tinyds.tokenization.chat.cells import BrokenConversation, first_of
from tinyds.tokenization.chat.conversation import Conversation
from tinyds.tokenization.chat.turns import REASONING_KEYS, Message, function_of, is_answer
from tinyds.tokenization.chat.unused import is_prose

_RARE_CHARACTERS = range(0x20000, 0x2A6D0)  # ideographs, which no filter of a template escapes, trims or recases
_MOST_SHAPES_KEPT = 10_000
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def unguessable(length: int) -> str:
    """Draw a text that no message can be written to hold. It never reaches the ids, which are the same each time."""
    return "".join(map(chr, random.SystemRandom().choices(_RARE_CHARACTERS, k=length)))


_STAND_IN = unguessable(4)
_QUESTION = {"role": "user", "content": "Hello."}
_ANSWER = {"role": "assistant", "content": _STAND_IN}


class Transcript(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where each starts and ends in `text`


class Rendering(NamedTuple):
    transcripts: list[Transcript]
    left_out: list[str]  # what the record has and the template does not write, in words
    unused_opening: str  # the end of the generation prompt, if the template does not begin an answer with it


class _Turn(NamedTuple):
    context: str  # what the model is given
    written: str  # what it must write
    unused_opening: str = ""


class Renderer:
    """`tokenizer` is a `transformers` tokenizer with a chat template, which that library renders in its sandbox."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}
        self._left_out_by_shape: dict[tuple[Any, ...], list[str]] = {}

    def text(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        messages, tools, options = conversation
        for name in options.keys() & self._reserved:
            raise BrokenConversation(
                f'its option "{name}" is not one of the template\'s, and cannot be set in a record'
            )
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except Exception as error:  # a template may raise anything, on purpose or not
            raise BrokenConversation(f"the chat template fails: {first_line(error)}") from error

    def adapted(self, conversation: Conversation) -> Conversation:
        """The conversation with its reasoning and its calls in the form that the template takes."""
        return conversation._replace(messages=[self._adapted(message) for message in conversation.messages])

    def _adapted(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        key = first_of(REASONING_KEYS, message)
        inline = _INLINE_REASONING.match(message["content"])
        if key and self._reasoning_keys and message.keys().isdisjoint(self._reasoning_keys):
            message = _without(key, message) | {self._reasoning_keys[0]: message[key]}
        elif inline and not key and self._reasoning_keys and "</think>" in self._plain_opening:
            # The template writes such a block itself, and might put the answer's own after an empty one.
            message = message | {
                self._reasoning_keys[0]: inline[1].strip("\n"),
                "content": inline.string[inline.end() :],
            }
        return _with_arguments(message, self._takes_arguments_as_text) if "tool_calls" in message else message

    def render(self, conversation: Conversation, whole: str) -> Rendering:
        """Lay out an adapted conversation, whose text is `whole`, in as few transcripts as hold all its answers."""
        transcripts = [Transcript(whole, [])]
        indexes = [index for index, message in enumerate(conversation.messages) if is_answer(message)]
        left_out = self._left_out_of_the_prompt(conversation, indexes[-1]) if indexes else []
        unused_opening = ""
        for index in reversed(indexes):
            turn = self._turn(conversation, index)
            left_out = left_out + list(self._left_out_of_an_answer(conversation, index, turn))
            unused_opening = unused_opening or turn.unused_opening
            self._place(turn, transcripts)
        in_order = [Transcript(text, answers[::-1]) for text, answers in reversed(transcripts) if answers]
        return Rendering(in_order, left_out, unused_opening)

    def _place(self, turn: _Turn, transcripts: list[Transcript]) -> None:
        """Mark a turn in a transcript that begins with it, or else add one.

        An empty block of reasoning holds nothing of the record, so an answer may do without that.
        """
        start = len(turn.context)
        for written in (turn.written, turn.written.removeprefix(self._plain_opening)):
            for transcript in transcripts:
                if transcript.text.startswith(turn.context + written):
                    transcript.answers.append((start, start + len(written)))
                    return
        text = turn.context + turn.written
        transcripts.append(Transcript(text + self._trailer, [(start, len(text))]))

    def _turn(self, conversation: Conversation, index: int) -> _Turn:
        turn = self._untrimmed_turn(conversation, index)
        written = turn.written.removesuffix(self._trailer)
        content, opening = conversation.messages[index]["content"], turn.unused_opening.strip()
        if opening and content.lstrip().startswith(opening):
            # The prompt opens the reasoning, and the template cuts that out of every answer, as DeepSeek's does.
            messages = [*conversation.messages[:index], conversation.messages[index] | _ANSWER]
            around = self._turn(conversation._replace(messages=messages), index).written
            rest = content.lstrip().removeprefix(opening).lstrip("\n")
            return _Turn(turn.context + turn.unused_opening, around.replace(_STAND_IN, rest))
        return turn._replace(written=written.rstrip() if self._stop_token else written)

    def _untrimmed_turn(self, conversation: Conversation, index: int) -> _Turn:
        """A turn with all that the template writes after it."""

        def text_of(*messages: Message, prompting: bool = False) -> str:
            return self.text(conversation._replace(messages=list(messages)), prompting)

        *earlier, answer = conversation.messages[: index + 1]
        answered = text_of(*earlier, answer)
        if not earlier:  # no template gives a prompt for an empty conversation
            start = shared_length(answered, text_of(_ANSWER))
            return _Turn(answered[:start], answered[start:])
        prompt = text_of(*earlier, prompting=True)
        if answered.startswith(prompt):
            return _Turn(prompt, answered[len(prompt) :])

        # The earlier messages may be written otherwise once an answer follows, so only what follows them is compared.
        earlier[-1] = _with_stand_in(earlier[-1])
        prompts_end = text_of(*earlier, prompting=True).rpartition(_STAND_IN)[2]
        answers_end = text_of(*earlier, answer).split(_STAND_IN, 1)[-1]
        shared = shared_length(prompts_end, answers_end)
        if half_a_tag := re.search(r"<[^<>\s]*\Z", prompts_end[:shared]):  # <think> and </think> begin alike
            shared = half_a_tag.start()
        unused_opening = prompts_end[shared:]
        return _Turn(prompt.removesuffix(unused_opening), answers_end[shared:], unused_opening)

    def _left_out_of_an_answer(self, conversation: Conversation, index: int, turn: _Turn) -> Iterator[str]:
        *earlier, answer = conversation.messages[: index + 1]

        def is_same_as(other: Message) -> bool:
            with contextlib.suppress(BrokenConversation):
                return self._turn(conversation._replace(messages=[*earlier, other]), index) == turn
            return False

        calls = answer.get("tool_calls", [])
        for number in range(len(calls)):
            others = calls[:number] + calls[number + 1 :]
            if is_same_as(answer | {"tool_calls": others} if others else _without("tool_calls", answer)):
                raise BrokenConversation("the chat template would leave out its call of a tool")
        if not _has_words_of(answer["content"], turn.context[-100:] + turn.written):
            yield "some of an answer's text"
        for key, value in answer.items():
            is_reasoning = key in REASONING_KEYS and str(value).strip()
            is_other_prose = key != "content" and isinstance(value, str) and is_prose(value)
            if not (is_reasoning or is_other_prose) or _has_words_of(str(value), answer["content"]):
                continue
            if is_same_as(answer | {key: _STAND_IN}) and not _has_words_of(str(value), turn.written):
                yield f'an answer\'s "{key}"'

    def _left_out_of_the_prompt(self, conversation: Conversation, index: int) -> list[str]:
        """Try the template on the messages before an answer, once for each order of roles."""
        messages, tools, options = prompt = conversation._replace(messages=conversation.messages[:index])
        shape = (*((each["role"], bool(each["content"])) for each in messages), bool(tools), *options)
        if shape in self._left_out_by_shape or not messages:
            return self._left_out_by_shape.get(shape, [])

        given = [number for number, each in enumerate(messages) if each["role"] != "assistant" and each["content"]]
        numbered = list(messages)
        for number in given:
            numbered[number] = _with_stand_in(messages[number], f" {number}.")
        text = self.text(prompt._replace(messages=numbered), add_generation_prompt=True)
        left_out = [f"{messages[number]['role']} messages" for number in given if f" {number}.{_STAND_IN}" not in text]
        if tools and self.text(prompt, True) == self.text(prompt._replace(tools=None), True):
            left_out.append("the tools")
        # An option may matter only to some conversations, so it is enough that the template names it.
        names = re.findall(r"\w+", self._tokenizer.get_chat_template(tools=tools))
        left_out += [f'the option "{name}"' for name in options if name not in names]
        if len(self._left_out_by_shape) < _MOST_SHAPES_KEPT:
            self._left_out_by_shape[shape] = left_out
        return left_out

    def writes_answers(self) -> bool:
        return _STAND_IN in self.text(Conversation([_QUESTION, _ANSWER]))

    @cached_property
    def _plain_opening(self) -> str:
        """What the model must write before the text of an answer that has no reasoning."""
        turn = self._untrimmed_turn(Conversation([_QUESTION, _ANSWER]), 1)
        return turn.written.rpartition(_STAND_IN)[0]

    @cached_property
    def _closing(self) -> str:
        """What the template writes after the text of the last answer."""
        return self.text(Conversation([_QUESTION, _ANSWER])).rpartition(_STAND_IN)[2]

    @cached_property
    def _stop_token(self) -> str | None:
        """The added token that ends an answer. Others may close its reasoning, end the text or open the next turn."""
        reasoned = _ANSWER | dict.fromkeys(self._reasoning_keys[:1], "Hello.")
        opening = self._untrimmed_turn(Conversation([_QUESTION, reasoned]), 1).written.rpartition(_STAND_IN)[0]
        before_a_question = self.text(Conversation([_QUESTION, _ANSWER, _QUESTION])).rpartition(_STAND_IN)[2]
        after_every_answer = self._closing[: shared_length(self._closing, before_a_question)]

        def rank(token: Any) -> tuple[Any, ...]:
            name = token.content
            is_always_there = name in after_every_answer
            is_the_eos = is_always_there and name == self._tokenizer.eos_token
            return name in opening, not token.special, not is_always_there, not is_the_eos, self._closing.index(name)

        added = self._tokenizer.added_tokens_decoder.values()
        found = [token for token in added if token.content.strip() and token.content in self._closing]
        return min(found, key=rank).content if found else None

    @cached_property
    def _trailer(self) -> str:
        """What follows that token, and so is never the model's to write."""
        return self._closing.partition(self._stop_token)[2] if self._stop_token else ""

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        """The keys under which the template finds an answer's reasoning."""
        keys = []
        for key in REASONING_KEYS:
            answer = {"role": "assistant", "content": "Hello.", key: _STAND_IN}
            with contextlib.suppress(BrokenConversation):
                if _STAND_IN in self.text(Conversation([_QUESTION, answer])):
                    keys.append(key)
        return keys

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template fails on a call's arguments as an object, or writes that as Python and not JSON."""
        call = {"id": "123456789", "type": "function", "function": {"name": "find", "arguments": {"key": _STAND_IN}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}

        def is_written_well(as_text: bool) -> bool:
            with contextlib.suppress(BrokenConversation):
                text = self.text(Conversation([_QUESTION, _with_arguments(answer, as_text)]))
                return _STAND_IN in text and "{'key'" not in text and '\\"key' not in text
            return False

        return not is_written_well(as_text=False) and is_written_well(as_text=True)


def _with_arguments(message: Message, as_text: bool) -> Message:
    calls = []
    for call in message["tool_calls"]:
        if function := function_of(call):
            arguments = _converted(function.get("arguments") or {}, as_text)
            call = call | {"function": function | {"arguments": arguments}}
        calls.append(call)
    return message | {"tool_calls": calls}


def _converted(arguments: Any, as_text: bool) -> Any:
    if as_text:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    while isinstance(arguments, str):  # OpenAI's format has them as JSON text, and some files encode that again
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise BrokenConversation("the arguments of its call of a tool are not valid JSON") from None
    return arguments


def _with_stand_in(message: Message, label: str = "") -> Message:
    return message | {"content": f"{message['content']}{label}{_STAND_IN}"}


def _without(key: str, message: Message) -> Message:
    return {name: value for name, value in message.items() if name != key}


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


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two texts or lists begin with in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
