"""The main pass over chat data: conversations are batched, rendered, encoded, packed into blocks and written."""

import itertools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Final

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.data.manifest import ChatSplit
from tinyds.preprocess.chat.blocks import in_blocks
from tinyds.preprocess.checks.result import is_much
from tinyds.preprocess.documents import Chat, DocumentPart, ReadContext
from tinyds.preprocess.folder import OutputFolder, StagingState
from tinyds.preprocess.shards import ShardWriter
from tinyds.tokenization.chat import marks
from tinyds.tokenization.chat.conversation import BrokenConversation, Conversation, LabelledIds, has_answer
from tinyds.tokenization.chat.encoding import ChatEncoder, Rendered, marked
from tinyds.tokenization.chat.template import ChatTemplate, with_template
from tinyds.tokenization.tokenizer import open_tokenizer
from tinyds.tokenization.vocabulary import Vocabulary

DTYPE: Final = "uint32"
TOO_LONG = "overlong conversation"
NO_ANSWER = "unanswered conversation"
BATCH_CHARACTERS = 1 << 20
BATCH_CONVERSATIONS = 1 << 12
_MAX_SKIPPED_SHARE = 0.1


class ChatWriter:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate | None, context: ReadContext) -> None:
        self._given = vocabulary
        self._template = template
        self._context = context
        self._block_size = context.settings.block_size
        self._needs_template = bool(template or vocabulary.chat_template)
        # No text that is longer than this can fit in a block, so such a one need not be encoded.
        self._max_characters = self._block_size * max(map(len, vocabulary.tokenizer.get_vocab()))

    @property
    def vocabulary(self) -> Vocabulary:
        """The tokenizer to save, once all is written. Rows of ids alone are no reason to give it a template."""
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

    def end_of_turn_ids(self) -> list[int]:
        return self._encoder.end_of_turn_ids() if self._needs_template else []

    def write(self, parts: Iterable[tuple[str, DocumentPart]], folder: OutputFolder, state: StagingState) -> None:
        """Write the input from where `state` has got to, and save `state` after each finished shard."""
        splits = {name: ChatSplit(**dict(split)) for name, split in state.splits.items()}
        state.splits = dict(splits)
        self._context.skipped = Counter(state.skipped)
        writers = {name: ShardWriter(folder.staging, name, splits[name], DTYPE, self._block_size) for name in splits}
        for batch in itertools.islice(self._batches(parts), state.batches, None):
            finished_a_shard = False
            for name, chats in batch.items():
                if conversations := self._usable(chats, splits[name]):
                    blocks = in_blocks(conversations, self._block_size, splits[name].tokens, self._given.eos_id)
                    tokens = np.concatenate(list(blocks))
                    splits[name].padding += int(np.count_nonzero(marks.has(marks.PADDING, tokens)))
                    finished_a_shard |= writers[name].write(tokens)
            state.batches += 1
            state.skipped = dict(self._context.skipped)
            if finished_a_shard:
                folder.save_state(state, writers.values())
        for writer in writers.values():
            writer.finish_shard()
        self._report(splits)

    def _batches(self, parts: Iterable[tuple[str, DocumentPart]]) -> Iterator[dict[str, list[Chat]]]:
        """Yield a bounded number of conversations at a time, by split."""
        batch: dict[str, list[Chat]] = defaultdict(list)
        length = count = 0
        for split, part in parts:
            assert part.chat
            self._needs_template |= not isinstance(part.chat.conversation, LabelledIds)
            batch[split].append(part.chat)
            length += len(part.content)
            count += 1
            if length >= BATCH_CHARACTERS or count == BATCH_CONVERSATIONS:
                yield batch
                batch = defaultdict(list)
                length = count = 0
        yield batch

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

    def _refuse_what_is_left_out(self, place: str, conversation: Conversation) -> None:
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
        if not self._context.skipped[kind]:
            self._context.observer.note(f"skipping {kind}s. The first, at {chat.place}, {reason}.")
        self._context.skipped[kind] += 1

    def _report(self, splits: dict[str, ChatSplit]) -> None:
        """Refuse if much of the input was left out, or if no training data is left."""
        skipped = self._context.skipped
        total = skipped.total() + sum(split.documents for split in splits.values())
        reasons = {
            TOO_LONG: (
                f"are longer than a block of {self._block_size:,} tokens",
                f"Raise {option('block_size')}, up to the model's context",
            ),
            NO_ANSWER: ("have no answer to train on", "Check the roles, or the column of the answers"),
            "bad record": ("cannot be rendered", f"Run without {option('skip_bad_records')} to see why"),
        }
        if not is_much(skipped["bad record"], skipped["bad record"] / total):
            del reasons["bad record"]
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
