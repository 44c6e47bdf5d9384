"""Runs a chat template, and finds out its habits by trying it on small conversations."""

import contextlib
import inspect
import json
import random
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tinyds.core.errors import first_line
from tinyds.tokenization.chat.cells import BrokenConversation
from tinyds.tokenization.chat.conversation import Conversation
from tinyds.tokenization.chat.turns import REASONING_KEYS, JsonText, Message, function_of, reasoning_key_of

_RARE_CHARACTERS = range(0x20000, 0x2A6D0)  # ideographs, which no filter of a template escapes, trims or recases
_CALL_ID = "123456789"  # some templates insist on nine characters
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def unguessable(length: int) -> str:
    """Draw a text that no message can be written to hold. It never reaches the ids, which are the same each time."""
    return "".join(map(chr, random.SystemRandom().choices(_RARE_CHARACTERS, k=length)))


STAND_IN = unguessable(4)
_QUESTION = {"role": "user", "content": "Hello."}
_ANSWER = {"role": "assistant", "content": STAND_IN}


class Turn(NamedTuple):
    context: str  # what the model is given
    written: str  # what follows that
    unmatched: str = ""  # the end of the generation prompt, if the template does not write it before this answer


class TriedTemplate:
    """`tokenizer` is a `transformers` tokenizer with a chat template, which that library renders in its sandbox."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}

    def text(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        messages, tools, options = conversation
        if reserved := options.keys() & self._reserved:
            raise BrokenConversation(f'its option "{min(reserved)}" is not one of the template\'s')
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except Exception as error:  # a template may raise anything, on purpose or not
            raise BrokenConversation(f"the chat template fails: {first_line(error)}") from error

    def last_turn(self, conversation: Conversation) -> Turn:
        """Divide a conversation that ends with an answer where the generation prompt ends."""

        def text_of(*messages: Message, prompting: bool = False) -> str:
            return self.text(conversation._replace(messages=list(messages)), prompting)

        *earlier, answer = conversation.messages
        answered = text_of(*earlier, answer)
        if not earlier:  # no template gives a prompt for an empty conversation
            start = shared_length(answered, text_of(_ANSWER))
            return Turn(answered[:start], answered[start:])
        prompt = text_of(*earlier, prompting=True)
        if answered.startswith(prompt):
            return Turn(prompt, answered[len(prompt) :])

        # The earlier messages may be written otherwise once an answer follows, so only what follows them is compared.
        earlier[-1] = with_stand_in(earlier[-1])
        prompts_end = text_of(*earlier, prompting=True).rpartition(STAND_IN)[2]
        answers_end = text_of(*earlier, answer).split(STAND_IN, 1)[-1]
        shared = shared_length(prompts_end, answers_end)
        if half_a_tag := re.search(r"<[^<>\s]*\Z", prompts_end[:shared]):  # <think> and </think> begin alike
            shared = half_a_tag.start()
        unmatched = prompts_end[shared:]
        return Turn(prompt.removesuffix(unmatched), answers_end[shared:], unmatched)

    def names_option(self, name: str, tools: list[Any] | None) -> bool:
        return name in re.findall(r"\w+", self._tokenizer.get_chat_template(tools=tools))

    def adapted(self, message: Message) -> Message:
        """A message with its reasoning, its calls or its result in the form that the template takes."""
        if isinstance(message["content"], JsonText) and self._takes_results_as_objects:
            return message | {"content": json.loads(message["content"])}
        if message["role"] != "assistant":
            return message
        message = self._with_reasoning_in_place(message)
        return _with_arguments(message, self._takes_arguments_as_text) if "tool_calls" in message else message

    def _with_reasoning_in_place(self, answer: Message) -> Message:
        key, content = reasoning_key_of(answer), answer["content"]
        if self._reasoning_keys:
            if key and key not in self._reasoning_keys:
                return without(key, answer) | {self._reasoning_keys[0]: answer[key]}
            inline = _INLINE_REASONING.match(content)
            if inline and not key and "</think>" in self.header:  # or it might follow the template's empty block
                return answer | {self._reasoning_keys[0]: inline[1].strip("\n"), "content": content[inline.end() :]}
        elif self._plain_turn.unmatched.strip() == "<think>":  # the model is prompted to reason in its text
            if key and "</think>" not in content:
                return without(key, answer) | {"content": f"<think>\n{str(answer[key]).strip()}\n</think>\n\n{content}"}
            if "</think>" in content and "<think>" not in content:
                return answer | {"content": f"<think>\n{content}"}
        return answer

    def writes_answers(self) -> bool:
        return STAND_IN in self.text(Conversation([_QUESTION, _ANSWER]))

    @cached_property
    def _plain_turn(self) -> Turn:
        return self.last_turn(Conversation([_QUESTION, _ANSWER]))

    @property
    def header(self) -> str:
        """What the model must write before the text of an answer that has no reasoning."""
        return self._plain_turn.written.rpartition(STAND_IN)[0]

    @property
    def _closing(self) -> str:
        """What the template writes after the text of the last answer."""
        return self._plain_turn.written.rpartition(STAND_IN)[2]

    @cached_property
    def stop_token(self) -> str | None:
        """The added token that ends a plain answer, of those that the template writes after one."""
        reasoned = _ANSWER | dict.fromkeys(self._reasoning_keys[:1], "Hello.")
        before_the_text = self.last_turn(Conversation([_QUESTION, reasoned])).written.rpartition(STAND_IN)[0]
        before_a_question = self.text(Conversation([_QUESTION, _ANSWER, _QUESTION])).rpartition(STAND_IN)[2]
        after_every_answer = self._closing[: shared_length(self._closing, before_a_question)]

        def merits(token: Any) -> tuple[int, ...]:
            """The weightiest first."""
            name = token.content
            return (
                name not in before_the_text,  # where it would close the reasoning
                token.special,
                name in after_every_answer,  # and not only at the end of the whole text
                name in after_every_answer and name == self._tokenizer.eos_token,
                -self._closing.index(name),  # a later one may open the next turn
            )

        added = self._tokenizer.added_tokens_decoder.values()
        found = [token for token in added if token.content.strip() and token.content in self._closing]
        return max(found, key=merits).content if found else None

    @cached_property
    def trailer(self) -> str:
        """What follows the stop token, and so is never the model's to write."""
        return self._closing.partition(self.stop_token)[2] if self.stop_token else ""

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        """The keys under which the template finds an answer's reasoning."""
        answer = {"role": "assistant", "content": "Hello."}
        return [key for key in REASONING_KEYS if self._writes_well(answer | {key: STAND_IN})]

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return not self._writes_well(_calling({"key": STAND_IN})) and self._writes_well(
            _calling(f'{{"key": "{STAND_IN}"}}')
        )

    @cached_property
    def _takes_results_as_objects(self) -> bool:
        call = _with_arguments(_calling({}), self._takes_arguments_as_text)
        as_object = {"role": "tool", "tool_call_id": _CALL_ID, "content": {"key": STAND_IN}}
        as_text = as_object | {"content": f'{{"key": "{STAND_IN}"}}'}
        return not self._writes_well(call, as_text) and self._writes_well(call, as_object)

    def _writes_well(self, *messages: Message) -> bool:
        """Whether the stand-in is written, with any object around it neither encoded twice nor in Python's notation."""
        with contextlib.suppress(BrokenConversation):
            text = self.text(Conversation([_QUESTION, *messages]))
            return STAND_IN in text and "{'key'" not in text and '\\"key' not in text
        return False


def _calling(arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_arguments(message: Message, as_text: bool) -> Message:
    calls = []
    for call in message["tool_calls"]:
        if "arguments" in (function := function_of(call)):
            call = call | {"function": function | {"arguments": _converted(function["arguments"], as_text)}}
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


def with_stand_in(message: Message, label: str = "") -> Message:
    return message | {"content": f"{message['content']}{label}{STAND_IN}"}


def without(key: str, message: Message) -> Message:
    return {name: value for name, value in message.items() if name != key}


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two texts or lists begin with in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
