"""Encodes conversations, and packs them whole into blocks, with as little padding as it can."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.data.manifest import ChatManifest, ChatSplit, Manifest
from tinyds.preprocess.documents import BAD_RECORD, Documents, Place, ReadContext
from tinyds.preprocess.encoders.base import EncodedBatch, Encoder
from tinyds.preprocess.folder import StagingState
from tinyds.preprocess.stages.check_losses import is_much
from tinyds.tokenization.chat import marks
from tinyds.tokenization.chat.conversation import BrokenConversation, Conversation, LabelledIds, has_answer
from tinyds.tokenization.chat.encoding import ChatEncoder, Rendered, marked
from tinyds.tokenization.chat.template import ChatTemplate, with_template
from tinyds.tokenization.tokenizer import open_tokenizer
from tinyds.tokenization.vocabulary import Vocabulary

TOO_LONG = "overlong conversation"
NO_ANSWER = "unanswered conversation"
_MAX_SKIPPED_SHARE = 0.1
_CANDIDATES = 512  # how many conversations are considered for the rest of a block


class Chat(NamedTuple):
    split: str
    content: str | np.ndarray
    place: Place
    conversation: Conversation | LabelledIds


class ConversationEncoder(Encoder[Chat]):
    dtype = "uint32"
    split_class = ChatSplit
    batch_characters = 1 << 20
    batch_items = 1 << 12

    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate | None, context: ReadContext) -> None:
        """`context` is its own, and counts the conversations that are passed over only once they are encoded."""
        self._given = vocabulary
        self._template = template
        self._context = context
        self._block_size = context.settings.block_size
        self._needs_template = bool(template or vocabulary.chat_template)
        # No text that is longer than this can fit in a block, so such a one need not be encoded.
        self._max_characters = self._block_size * max(map(len, vocabulary.tokenizer.get_vocab()))

    @property
    def vocabulary(self) -> Vocabulary:
        """Rows of ids alone are no reason to give it a template."""
        return self._with_template if self._needs_template else self._given

    @cached_property
    def _with_template(self) -> Vocabulary:
        return with_template(self._given, self._template, self._context.observer.note)

    @cached_property
    def _encoder(self) -> ChatEncoder:
        """It opens the tokenizer as it will be saved, so the ids are those that its users will get."""
        with tempfile.TemporaryDirectory(prefix="tinyds-") as folder:
            self._with_template.save(Path(folder))
            encoder = ChatEncoder(open_tokenizer(folder), self._context.settings.parse_special_tokens)
        if not encoder.end_of_turn_ids():
            self._context.refuse(
                "no-stop-token",
                "the chat template does not end an answer with one of the tokenizer's special tokens, so the model "
                "will not learn to stop",
                f"Put {{{{ eos_token }}}} after each answer, or pass {option('chat_template')} chatml in its place",
            )
        return encoder

    def items(self, documents: Documents) -> Iterator[Chat]:
        for document in documents:
            assert document.conversation is not None
            self._needs_template |= not isinstance(document.conversation, LabelledIds)
            yield Chat(document.split, document.content, document.place, document.conversation)

    def encode(self, batches: Iterable[list[Chat]], state: StagingState) -> Iterator[EncodedBatch]:
        splits = cast(dict[str, ChatSplit], state.splits)
        self._context.cursor.skipped = state.skipped
        for batch in batches:
            by_split = defaultdict(list)
            for chat in batch:
                by_split[chat.split].append(chat)
            tokens = {}
            for name, chats in by_split.items():
                if conversations := self._usable(chats, splits[name]):
                    blocks = in_blocks(conversations, self._block_size, splits[name].tokens, self._given.eos_id)
                    tokens[name] = np.concatenate(list(blocks))
                    splits[name].padding += int(np.count_nonzero(marks.has(marks.PADDING, tokens[name])))
            yield EncodedBatch(len(batch), tokens)
        self._report(splits)

    def manifest(self, **fields: Any) -> Manifest:
        end_of_turn_ids = self._encoder.end_of_turn_ids() if self._needs_template else []
        return ChatManifest(end_of_turn_ids=end_of_turn_ids, **fields)

    def _usable(self, chats: list[Chat], totals: ChatSplit) -> list[np.ndarray]:
        """Encode the conversations that have an answer and fit in a block, and add them to `totals`."""
        usable = []
        for chat, tokens, n_bytes in self._encoded(chats):
            if len(tokens) > self._block_size:
                self._skip(TOO_LONG, chat, f"has {len(tokens):,} tokens")
            elif not marks.count_scored(tokens):
                self._skip(NO_ANSWER, chat, "has nothing to train on")
            else:
                usable.append(tokens)
                totals.documents += 1
                totals.scored_tokens += marks.count_scored(tokens)
                totals.bytes += n_bytes
        return usable

    def _encoded(self, chats: list[Chat]) -> Iterator[tuple[Chat, np.ndarray, int]]:
        """Yield each conversation with its tokens, and the bytes of its answers."""
        texts: list[tuple[Chat, Rendered]] = []
        for chat in chats:
            if isinstance(chat.conversation, LabelledIds):
                ids, is_scored = chat.conversation
                yield chat, marked(ids, is_scored), int(self._given.token_bytes[ids[is_scored]].sum())
            elif not has_answer(chat.conversation.messages):
                self._skip(NO_ANSWER, chat, "has no text from the assistant")
            elif len(chat.conversation.messages) > self._block_size:
                self._skip(TOO_LONG, chat, f"has {len(chat.conversation.messages):,} turns")
            else:
                try:
                    rendered = self._encoder.render(chat.conversation, self._max_characters, self._block_size)
                    self._refuse_what_is_left_out(chat.place, chat.conversation)
                except BrokenConversation as problem:
                    self._context.bad_record(chat.place, str(problem))
                    continue
                if rendered.is_too_long:
                    self._skip(TOO_LONG, chat, f"has {len(rendered.text):,} characters")
                else:
                    texts.append((chat, rendered))
        encoded = self._encoder.tokens([rendered for _, rendered in texts]) if texts else []
        for (chat, rendered), tokens in zip(texts, encoded, strict=True):
            yield chat, tokens, sum(len(rendered.text[start:end].encode()) for start, end in rendered.answers)

    def _refuse_what_is_left_out(self, place: Place, conversation: Conversation) -> None:
        """Try the template on the first message of each role but the assistant's, and on the first tools."""
        parts = [message["role"] for message in conversation.messages if message["role"] != "assistant"]
        if conversation.tools:
            parts.append("tools")
        for part in parts:
            if self._context.first_time(part) and self._encoder.leaves_out(part, conversation):
                what = "the tools" if part == "tools" else f"{part} messages"
                problem = f"the chat template leaves out {what}, as at {place}"
                self._context.refuse("template-drops", problem, f"Give a {option('chat_template')} that writes them")

    def _skip(self, kind: str, chat: Chat, reason: str) -> None:
        if not self._context.cursor.skipped[kind]:
            self._context.observer.note(f"skipping {kind}s. The first, at {chat.place}, {reason}.")
        self._context.cursor.skipped[kind] += 1

    def _report(self, splits: dict[str, ChatSplit]) -> None:
        """Refuse if much of the input was left out, or if no training data is left."""
        skipped = self._context.cursor.skipped
        total = skipped.total() + sum(split.documents for split in splits.values())
        reasons = {
            TOO_LONG: (
                f"are longer than a block of {self._block_size:,} tokens",
                f"Raise {option('block_size')}, up to the model's context",
            ),
            NO_ANSWER: ("have no answer to train on", "Check the roles, or the column of the answers"),
            BAD_RECORD: ("cannot be rendered", f"Run without {option('skip_bad_records')} to see why"),
        }
        if not is_much(skipped[BAD_RECORD], skipped[BAD_RECORD] / total):
            del reasons[BAD_RECORD]
        problems = [
            (f"{skipped[kind]:,} of {total:,} conversations {reason}", way_out)
            for kind, (reason, way_out) in reasons.items()
            if skipped[kind] > _MAX_SKIPPED_SHARE * total
        ]
        if not splits["train"].tokens:
            sentences = [f"{problem}. {way_out}." for problem, way_out in problems]
            raise UserError(" ".join(["no conversation is left to train on:", *sentences]))
        for problem, way_out in problems:
            self._context.refuse("much-skipped", problem, way_out)


def in_blocks(conversations: list[np.ndarray], block_size: int, written: int, pad_id: int) -> Iterator[np.ndarray]:
    """Yield conversations and padding, to follow `written` tokens. The last block is left open for more.

    Each block starts with the longest conversation left, since those are the hardest to place.
    """
    waiting = list(conversations)
    room = -written % block_size
    while waiting:
        if not room:
            longest = waiting.pop(max(range(len(waiting)), key=lambda index: len(waiting[index])))
            room = block_size - len(longest)
            yield longest
        fitting = ((index, len(each)) for index, each in enumerate(waiting) if len(each) <= room)
        for index in _fullest_choice(itertools.islice(fitting, _CANDIDATES if room else 0), room):
            room -= len(waiting[index])
            yield waiting.pop(index)
        if waiting:
            yield np.full(room, pad_id | marks.PADDING | marks.UNSCORED, np.uint32)
            room = 0


def _fullest_choice(candidates: Iterable[tuple[int, int]], room: int) -> list[int]:
    """Of some (index, length) pairs, the indexes whose lengths come nearest to filling `room`, the last first.

    This is the subset-sum problem. Bit n of `totals` says that some of the candidates so far add up to n.
    """
    totals = 1
    steps = []
    for index, length in candidates:
        steps.append((index, length, totals))
        totals = (totals | totals << length) & ((2 << room) - 1)
        if totals >> room:
            break
    total = totals.bit_length() - 1
    chosen = []
    for index, length, totals_without_it in reversed(steps):
        if not totals_without_it >> total & 1:
            chosen.append(index)
            total -= length
    return chosen
