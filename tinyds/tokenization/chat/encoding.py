"""Encodes conversations as `apply_chat_template` does, and marks the tokens that the model must write."""

import bisect
import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.tokenization.chat import marks
from tinyds.tokenization.chat.cells import BrokenConversation
from tinyds.tokenization.chat.conversation import Conversation
from tinyds.tokenization.chat.habits import TriedTemplate, unguessable
from tinyds.tokenization.chat.rendering import Renderer, Rendering, Transcript
from tinyds.tokenization.chat.turns import Message
from tinyds.tokenization.vocabulary import keep_special_text_ordinary

MAX_TURNS = 1000  # finding the answers costs the square of the turns
MAX_ENCODED_CHARACTERS = 1_000_000  # `tokenizers` needs a few hundred bytes for each
_FEW_TURNS = 50


class TooLong(Exception):
    """A conversation that cannot fit, and so has not been searched for its answers. The message gives its size."""


class ChatEncoder:
    """`tokenizer` is a `transformers` tokenizer with a chat template, which that library renders in its sandbox."""

    def __init__(self, tokenizer: Any, parse_special_tokens: bool = False) -> None:
        self._template = TriedTemplate(tokenizer)
        self._renderer = Renderer(self._template)
        self._pipeline = _bare_copy(tokenizer.backend_tokenizer)
        self._added = self._pipeline.get_added_tokens_decoder()
        special = [token.content for token in self._added.values() if token.special]
        # An alias is as long as its token's name, so that swapping the two moves nothing in the text.
        self._aliases = {} if parse_special_tokens else {name: unguessable(len(name)) for name in special}
        self._swaps = self._aliases | {alias: name for name, alias in self._aliases.items()}
        self._any_special = _any_of(special)
        self._any_alias = _any_of(self._aliases.values())
        self._any_name = _any_of(self._swaps)

    @property
    def added_ids(self) -> set[int]:
        return set(self._added)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """The ids after which the assistant's next answer starts."""
        text = self._template.text(self._prepared(Conversation(messages)), add_generation_prompt=True)
        return self._encoded([text])[0][0].tolist()

    def render(
        self, conversation: Conversation, max_characters: float = math.inf, max_tokens: float = math.inf
    ) -> Rendering:
        """Apply the template. In the result, the special tokens that a message spells go by their aliases."""
        conversation = self._prepared(conversation)
        text = self._template.text(conversation)
        n_turns = len(conversation.messages)
        is_too_long = len(text) > max_characters
        if not is_too_long and (n_turns > _FEW_TURNS or len(text) > MAX_ENCODED_CHARACTERS):
            ((ids, _),) = self._encoded([text[:MAX_ENCODED_CHARACTERS]])
            is_too_long = len(ids) > max_tokens
        if is_too_long:
            raise TooLong(f"has {len(text):,} characters")
        if len(text) > MAX_ENCODED_CHARACTERS:
            raise BrokenConversation(f"it has {len(text):,} characters, and the limit is {MAX_ENCODED_CHARACTERS:,}")
        if n_turns > MAX_TURNS:
            raise BrokenConversation(f"it has {n_turns:,} turns, and the limit is {MAX_TURNS:,}")
        return self._renderer.render(conversation, text)

    def tokens(self, transcripts: Sequence[Transcript]) -> list[np.ndarray]:
        """Each transcript's ids, with only its answers left to be scored."""
        results = []
        encoded = self._encoded([transcript.text for transcript in transcripts])
        for transcript, (ids, encoding) in zip(transcripts, encoded, strict=True):
            offsets = encoding.offsets
            ends = [end for _, end in offsets]
            is_scored = np.zeros(len(ids), bool)
            for start, end in transcript.answers:
                first = bisect.bisect_right(ends, start)
                if first < len(ids) and ids[first] in self._added and transcript.text[start : ends[first]].isspace():
                    first += offsets[first][0] < start  # the prompt's last token has taken in a leading space
                last = bisect.bisect_left(ends, end)
                while last + 1 < len(ids) and offsets[last + 1][0] < end:  # a character may take several tokens
                    last += 1
                is_scored[first : last + 1] = True
            results.append(marked(ids, is_scored))
        return results

    def size_of_answers(self, transcript: Transcript) -> int:
        """In bytes, without the special tokens, as for plain text."""
        answers = (transcript.text[start:end] for start, end in transcript.answers)
        return sum(len(self._swapped(self._any_special.sub("", answer)).encode()) for answer in answers)

    @cached_property
    def stop_id(self) -> int | None:
        """Try the template, and return the added token that ends a plain answer, if one does."""
        messages = [{"role": role, "content": "Hello."} for role in ("user", "assistant")]
        try:
            if not self._template.writes_answers():
                raise UserError(
                    f"the chat template does not write the assistant's answers. Give another {option('chat_template')}."
                )
            (tokens,) = self.tokens(self.render(Conversation(messages)).transcripts)
        except BrokenConversation as problem:
            raise UserError(
                f"even on the simplest conversation, {problem}. Give another {option('chat_template')}."
            ) from None
        last_ids, _ = marks.ids_in_answers(tokens)
        return next(iter(last_ids & self._added.keys()), None)

    def _prepared(self, conversation: Conversation) -> Conversation:
        adapted = conversation._replace(messages=list(map(self._template.adapted, conversation.messages)))
        return Conversation(*map(self._swapped, adapted))

    def _encoded(self, texts: Sequence[str]) -> list[tuple[np.ndarray, Encoding]]:
        have_aliases = [not text.isascii() and self._any_alias.search(text) for text in texts]
        plain = [text for text, has_aliases in zip(texts, have_aliases, strict=True) if not has_aliases]
        ordinary = iter(self._pipeline.encode_batch(plain))
        results = []
        for text, has_aliases in zip(texts, have_aliases, strict=True):
            if has_aliases:
                pipeline, own_ids = self._with_aliases
                encoding = pipeline.encode(self._swapped(text))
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


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _bare_copy(pipeline: Tokenizer) -> Tokenizer:
    """A copy that adds nothing to a text and cuts nothing, and whose offsets cover the spaces too."""
    copy = Tokenizer.from_str(pipeline.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.post_processor = None
    return copy
