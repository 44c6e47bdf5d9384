"""Encodes conversations as `apply_chat_template` does, and finds the tokens that the assistant wrote.

An answer is found by rendering the conversation again with a stand-in for it: whatever differs is the answer, as the
template wrote it. That needs no {% generation %} markers, and gives the same result for a template that has them.
"""

import bisect
import math
import random
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

from tinyds.core.errors import UserError, first_line
from tinyds.core.options import option
from tinyds.tokenization.chat import marks
from tinyds.tokenization.chat.conversation import BrokenConversation, Conversation, Message, calls_a_tool, is_answer
from tinyds.tokenization.vocabulary import keep_special_text_ordinary

MAX_TURNS = 1000  # finding the answers costs the square of the turns
MAX_ENCODED_CHARACTERS = 1_000_000  # `tokenizers` needs a few hundred bytes for each
_FEW_TURNS = 50
_RARE_CHARACTERS = range(0x20000, 0x2A6D0)  # ideographs, which no filter of a template escapes, trims or recases


def _unguessable(length: int) -> str:
    """Draw a text that no message can be written to hold. It never reaches the ids, which are the same each time."""
    return "".join(map(chr, random.SystemRandom().choices(_RARE_CHARACTERS, k=length)))


_STAND_IN = _unguessable(4)


class Rendered(NamedTuple):
    text: str
    has_aliases: bool  # whether a message spells a special token, so that the template's own go by their aliases
    answers: Sequence[tuple[int, int]] = ()  # where each starts and ends in `text`
    is_too_long: bool = False  # and so has not been searched for its answers


class ChatEncoder:
    """`tokenizer` is a `transformers` tokenizer with a chat template, which that library renders in its sandbox."""

    def __init__(self, tokenizer: Any, parse_special_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._pipeline = _bare_copy(tokenizer.backend_tokenizer)
        self._added = self._pipeline.get_added_tokens_decoder()
        special = [] if parse_special_tokens else [token for token in self._added.values() if token.special]
        # An alias is as long as its token's name, so that swapping the two moves nothing in the text.
        self._aliases = {token.content: _unguessable(len(token.content)) for token in special}
        self._swaps = self._aliases | {alias: name for name, alias in self._aliases.items()}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._any_name = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """The ids after which the assistant's next answer starts."""
        hidden = self._swapped(messages)
        text = self._text(Conversation(hidden), add_generation_prompt=True)
        rendered = Rendered(self._swapped(text), True) if hidden != messages else Rendered(text, False)
        return self._encoded([rendered])[0][0].tolist()

    def render(
        self, conversation: Conversation, max_characters: float = math.inf, max_tokens: float = math.inf
    ) -> Rendered:
        """Apply the template. The answers are not looked for in a text that proves too long to be used."""
        hidden = Conversation(self._swapped(conversation.messages), self._swapped(conversation.tools))
        text = self._text(hidden)
        rendered = Rendered(text, False) if hidden == conversation else Rendered(self._swapped(text), True)
        if len(text) > max_characters:
            return rendered._replace(is_too_long=True)
        n_turns = len(conversation.messages)
        if n_turns > _FEW_TURNS or len(text) > MAX_ENCODED_CHARACTERS:
            ((ids, _),) = self._encoded([rendered._replace(text=rendered.text[:MAX_ENCODED_CHARACTERS])])
            if len(ids) > max_tokens:
                return rendered._replace(is_too_long=True)
        if len(text) > MAX_ENCODED_CHARACTERS:
            raise BrokenConversation(f"it has {len(text):,} characters, and the limit is {MAX_ENCODED_CHARACTERS:,}")
        if n_turns > MAX_TURNS:
            raise BrokenConversation(f"it has {n_turns:,} turns, and the limit is {MAX_TURNS:,}")
        return rendered._replace(answers=self._answers(hidden, text))

    def tokens(self, batch: Sequence[Rendered]) -> list[np.ndarray]:
        """Each conversation's ids, with only its answers and the tokens that end them left to be scored."""
        results = []
        for rendered, (ids, encoding) in zip(batch, self._encoded(batch), strict=True):
            is_scored = np.zeros(len(ids), bool)
            for answer in self._answer_tokens(rendered, ids, encoding):
                is_scored[answer] = True
            results.append(marked(ids, is_scored))
        return results

    def end_of_turn_ids(self) -> list[int]:
        """Try the template, and return the added tokens that it ends answers with. Empty if it ends one without."""
        messages = [{"role": role, "content": "Hello."} for role in ("user", "assistant") * 2]
        try:
            rendered = self.render(Conversation(messages))
        except BrokenConversation as problem:
            raise UserError(
                f"even on the simplest conversation, {problem}. Give another {option('chat_template')}."
            ) from None
        if not rendered.answers:
            raise UserError(
                f"the chat template does not write the assistant's answers. Give another {option('chat_template')}."
            )
        ((ids, encoding),) = self._encoded([rendered])
        last_ids = [int(ids[answer][-1]) for answer in self._answer_tokens(rendered, ids, encoding)]
        return sorted(self._added.keys() & last_ids) if last_ids[-1] in self._added else []

    def leaves_out(self, part: str, conversation: Conversation) -> bool:
        """Whether the template ignores a conversation's tools, or its messages of a role. `part` says which."""
        if part == "tools":
            return self._text(conversation) == self._text(conversation._replace(tools=None))
        messages = [each | {"content": _STAND_IN} if each["role"] == part else each for each in conversation.messages]
        return _STAND_IN not in self._text(conversation._replace(messages=messages))

    def _text(self, conversation: Conversation, **options: Any) -> str:
        messages, tools = conversation
        try:
            return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        except Exception as error:  # a template may raise anything, on purpose or not
            raise BrokenConversation(f"the chat template fails: {first_line(error)}") from error

    def _answers(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        def text_with_answer(index: int, content: str) -> str:
            messages = list(conversation.messages)
            messages[index] = {"role": "assistant", "content": content}
            return self._text(conversation._replace(messages=messages))

        answers = []
        for index, message in enumerate(conversation.messages):
            if not is_answer(message):
                continue
            content = message["content"]
            if calls_a_tool(message) and text == text_with_answer(index, content):
                raise BrokenConversation("the chat template would leave out its call of a tool")
            before, found, after = text_with_answer(index, _STAND_IN).partition(_STAND_IN)
            if found:
                start = _shared_length(before, text)
                end = len(text) - _shared_length(after[::-1], text[start:][::-1])
                # An answer may itself begin with what a template would add before the stand-in, such as <think>.
                if end - start < len(content) and text.endswith(content, 0, end):
                    start = end - len(content)
                answers.append((start, end))
        return answers

    def _answer_tokens(self, rendered: Rendered, ids: np.ndarray, encoding: Encoding) -> list[slice]:
        """For each answer, the tokens that hold any of it, and the one that ends the turn."""
        starts = [start for start, _ in encoding.offsets]
        ends = [end for _, end in encoding.offsets]

        def is_added(index: int) -> bool:
            return index < len(ids) and ids[index] in self._added

        def ending_from(index: int) -> int:
            """The token that ends a turn. Some templates put a space before it."""
            for later in range(index, len(ids)):
                if is_added(later):
                    return later
                if not rendered.text[starts[later] : ends[later]].isspace():
                    break
            return index

        answers = []
        for start, end in rendered.answers:
            first = bisect.bisect_right(ends, start)
            if is_added(first) and starts[first] < start:  # the template's own token has taken in a leading space
                first += 1
            reaching_past = max(first, bisect.bisect_right(ends, end))
            following = max(first, bisect.bisect_left(starts, end))
            last = reaching_past if is_added(reaching_past) else ending_from(following)
            answers.append(slice(first, last + 1))
        return answers

    def _encoded(self, batch: Sequence[Rendered]) -> list[tuple[np.ndarray, Encoding]]:
        ordinary = iter(self._pipeline.encode_batch([each.text for each in batch if not each.has_aliases]))
        results = []
        for rendered in batch:
            if rendered.has_aliases:
                pipeline, own_ids = self._with_aliases
                encoding = pipeline.encode(rendered.text)
                ids = [own_ids.get(token_id, token_id) for token_id in encoding.ids]
            else:
                encoding = next(ordinary)
                ids = encoding.ids
            results.append((np.array(ids, np.uint32), encoding))
        return results

    @cached_property
    def _with_aliases(self) -> tuple[Tokenizer, dict[int, int]]:
        """A pipeline that finds special tokens only under their aliases, and the true id of each alias."""
        pipeline = _bare_copy(self._pipeline)
        keep_special_text_ordinary(pipeline)
        own_ids = {}
        for token_id, token in self._added.items():
            if alias := self._aliases.get(token.content):
                pipeline.add_tokens([AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)])
                own_ids[pipeline.encode(alias).ids[0]] = token_id
        return pipeline, own_ids

    def _swapped(self, value: Any) -> Any:
        """Swap the special tokens' names and their aliases, in a text or in all the texts of some messages."""
        if isinstance(value, str):
            return self._any_name.sub(lambda name: self._swaps[name[0]], value)
        if isinstance(value, dict):
            return {self._swapped(key): self._swapped(item) for key, item in value.items()}
        return [self._swapped(item) for item in value] if isinstance(value, list) else value


def marked(ids: np.ndarray, is_scored: np.ndarray) -> np.ndarray:
    """A conversation as it is stored. Nothing comes before its first token, so that is never scored."""
    tokens = ids.astype(np.uint32)
    tokens[~is_scored] |= marks.UNSCORED
    tokens[:1] |= marks.START | marks.UNSCORED
    return tokens


def _shared_length(first: str, second: str) -> int:
    """How many characters two texts begin with in common."""
    if second.startswith(first):
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), len(second))


def _bare_copy(pipeline: Tokenizer) -> Tokenizer:
    """A copy that adds nothing to a text and cuts nothing, and whose offsets cover the spaces too."""
    copy = Tokenizer.from_str(pipeline.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.post_processor = None
    return copy
