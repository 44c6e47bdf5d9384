"""Encodes conversations, and packs them whole into blocks, with as little padding as it can."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.data.manifest import ChatManifest, ChatSplit, Manifest
from tinyds.preprocess.documents import BAD_RECORD, Documents, Place, ReadContext
from tinyds.preprocess.encoders.base import EncodedBatch, Encoder
from tinyds.preprocess.folder import StagingState
from tinyds.preprocess.stages.check_losses import is_much
from tinyds.tokenization.chat import marks
from tinyds.tokenization.chat.cells import BrokenConversation
from tinyds.tokenization.chat.conversation import Conversation, has_answer
from tinyds.tokenization.chat.encoding import ChatEncoder, TooLong, marked
from tinyds.tokenization.chat.labelled import LabelledIds
from tinyds.tokenization.chat.pairs import Pair
from tinyds.tokenization.chat.rendering import Transcript
from tinyds.tokenization.chat.template import ChatTemplate, with_template
from tinyds.tokenization.tokenizer import open_tokenizer
from tinyds.tokenization.vocabulary import Vocabulary

_MAX_SKIPPED_SHARE = 0.1
_CANDIDATES = 512  # how many conversations are considered for the rest of a block


class Chat(NamedTuple):
    split: str
    content: str | np.ndarray
    place: Place
    conversation: Conversation | LabelledIds | Pair


class BlockTooSmall(Exception):
    """The packing must start again, with blocks of this size."""

    def __init__(self, block_size: int, place: Place) -> None:
        self.block_size = block_size
        self.place = place


class Encoded(NamedTuple):
    chat: Chat
    sequences: list[np.ndarray]  # none sees another
    n_bytes: int  # of its answers
    is_rendered: bool = False  # by the template. Of a batch, those come after the others


class _HasSplit(Protocol):
    @property
    def split(self) -> str: ...


InSplit = TypeVar("InSplit", bound=_HasSplit)
Run = TypeVar("Run", bound=Sized)


class ConversationEncoder(Encoder[Chat]):
    dtype = "uint32"
    split_class = ChatSplit
    batch_characters = 1 << 20
    batch_items = 1 << 12
    unit = "conversation"
    _state: StagingState  # of the pass that is under way

    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate | None, context: ReadContext, largest_block: int
    ) -> None:
        """`context` is its own, and counts the conversations that are passed over only once they are encoded."""
        self.given_vocabulary = vocabulary
        self._template = template
        self._context = context
        self._largest_block = largest_block
        self._too_long = f"overlong {self.unit}"
        self._unanswered = f"unanswered {self.unit}"
        self.needs_template = bool(template or vocabulary.chat_template)
        # No text that is longer than this can fit in a block, so such a one need not be encoded.
        self._max_characters = largest_block * max(map(len, vocabulary.tokenizer.get_vocab()))

    @property
    def vocabulary(self) -> Vocabulary:
        """Rows of ids alone are no reason to give it a template."""
        return self._with_template if self.needs_template else self.given_vocabulary

    def report_to(self, observer: Observer | None) -> None:
        self._context = ReadContext(self._context.settings, cast(Observer, observer))

    def for_a_worker(self) -> Self:
        """The template is put on here, since that may need the tokenizer's own folder."""
        detached = super().for_a_worker()
        detached.__dict__.pop("_encoder", None)
        detached._with_template = with_template(self.given_vocabulary, self._template, lambda note: None)
        return detached

    @cached_property
    def _with_template(self) -> Vocabulary:
        return with_template(self.given_vocabulary, self._template, self._context.observer.note)

    @cached_property
    def _encoder(self) -> ChatEncoder:
        """It opens the tokenizer as it will be saved, so the ids are those that its users will get."""
        with tempfile.TemporaryDirectory(prefix="tinyds-") as folder:
            self._with_template.save(Path(folder))
            encoder = ChatEncoder(open_tokenizer(folder), self._context.settings.parse_special_tokens)
        if encoder.stop_id is None:
            self._refuse_as_endless("does not end an answer with one of the tokenizer's special tokens")
        return encoder

    def _refuse_as_endless(self, fault: str) -> None:
        self._context.refuse(
            "no-stop-token",
            f"the chat template {fault}, so the model will not learn to stop",
            f"Put {{{{ eos_token }}}} after each answer, or pass {option('chat_template')} chatml in its place",
        )

    def items(self, documents: Documents) -> Iterator[Chat]:
        for document in documents:
            assert document.conversation is not None
            self.needs_template |= self._takes_a_template(document.conversation)
            yield Chat(document.split, document.content, document.place, document.conversation)

    def _takes_a_template(self, record: Any) -> bool:
        return not isinstance(record, LabelledIds)

    def begin(self, state: StagingState) -> None:
        """Count in `state` from now on."""
        self._state = state
        self._context.cursor.skipped = state.skipped

    def settle(self, batches: Iterable[list[Chat]], seen: set[str]) -> None:
        """Make now any choice that `encode` would make by its first batches. `seen` is the cursor's at the end."""

    def encode(self, batches: Iterable[list[Chat]], state: StagingState) -> Iterator[EncodedBatch]:
        self.begin(state)
        splits = cast(dict[str, ChatSplit], state.splits)
        pad = padding_token(self.given_vocabulary.eos_id)
        for batch in batches:
            tokens = {}
            for name, chats in by_split(batch).items():
                usable = self.usable(chats, name)
                if not usable:
                    continue
                longest = max(usable, key=_longest_run)
                if _longest_run(longest) > state.block_size:
                    raise BlockTooSmall(self.block_size_for(_longest_run(longest)), longest.chat.place)
                runs = [run for each in usable for run in each.sequences]
                blocks = in_blocks(runs, state.block_size, splits[name].tokens, lambda n: np.full(n, pad, np.uint32))
                tokens[name] = np.concatenate(list(blocks))
                splits[name].padding += int(np.count_nonzero(marks.has(marks.PADDING, tokens[name])))
            yield EncodedBatch(len(batch), tokens)
        self.report(state)

    def block_size_for(self, longest: int) -> int:
        if longest <= self._state.block_size:
            return self._state.block_size
        return min(self._largest_block, 1 << (longest - 1).bit_length())

    def manifest(self, **fields: Any) -> Manifest:
        return ChatManifest(end_of_turn_ids=self._stop_ids(), **fields)

    def _stop_ids(self) -> list[int]:
        """The added tokens that end an answer: a plain one, or any in the data, such as a call of a tool."""
        if not self.needs_template or self._encoder.stop_id is None:
            return []
        stop_ids = {self._encoder.stop_id, *self._state.ids_ending_answers}
        inside = self._state.ids_inside_answers & {*stop_ids, self.given_vocabulary.eos_id}
        if inside and not self._context.settings.parse_special_tokens:  # with which the answers may spell them
            name = self.vocabulary.tokenizer.id_to_token(min(inside))
            self._refuse_as_endless(f"writes {name} inside answers, and that token also ends one")
            stop_ids -= inside
        return sorted(stop_ids)

    def usable(self, chats: list[Chat], split: str) -> list[Encoded]:
        """Encode what is to be packed whole, leave out what cannot be, and count the rest."""
        totals = cast(ChatSplit, self._state.splits[split])
        usable = []
        for encoded in self._encoded(chats):
            documents = self._documents_of(encoded)
            length = max(map(len, documents), default=0)
            if length > self._largest_block:
                self._skip(self._too_long, encoded.chat, f"has {length:,} tokens")
            elif documents:
                usable.append(encoded._replace(sequences=documents))
                totals.documents += len(documents)
                totals.scored_tokens += sum(map(marks.count_scored, documents))
                totals.bytes += encoded.n_bytes
        return usable

    def _documents_of(self, encoded: Encoded) -> list[np.ndarray]:
        """The runs of tokens that must each lie within one block."""
        documents = [tokens for tokens in encoded.sequences if marks.count_scored(tokens)]
        if not documents:
            self._skip(self._unanswered, encoded.chat, "has nothing to train on")
        return documents

    def _encoded(self, chats: list[Chat]) -> Iterator[Encoded]:
        """The texts are tokenized together, which uses every core."""
        rendered: list[tuple[Chat, list[Transcript]]] = []
        for chat in chats:
            try:
                if ready := self._without_a_template(chat):
                    yield ready
                elif transcripts := self._transcripts(chat):
                    rendered.append((chat, transcripts))
            except TooLong as size:
                self._skip(self._too_long, chat, str(size))
            except BrokenConversation as problem:
                self._context.bad_record(chat.place, str(problem))
        if not rendered:
            return

        sequences = self._encoder.tokens([each for _, transcripts in rendered for each in transcripts])
        last_ids, earlier_ids = marks.ids_in_answers(np.concatenate(sequences))
        self._state.ids_ending_answers |= last_ids & self._encoder.added_ids
        self._state.ids_inside_answers |= earlier_ids & self._encoder.added_ids
        in_order = iter(sequences)
        for chat, transcripts in rendered:
            n_bytes = sum(map(self._encoder.size_of_answers, transcripts))
            yield Encoded(chat, list(itertools.islice(in_order, len(transcripts))), n_bytes, is_rendered=True)

    def _without_a_template(self, chat: Chat) -> Encoded | None:
        if not isinstance(chat.conversation, LabelledIds):
            return None
        ids, is_scored = chat.conversation
        return Encoded(chat, [marked(ids, is_scored)], int(self.given_vocabulary.token_bytes[ids[is_scored]].sum()))

    def _transcripts(self, chat: Chat) -> list[Transcript]:
        assert isinstance(chat.conversation, Conversation)
        if not has_answer(chat.conversation.messages):
            self._skip(self._unanswered, chat, "has no text from the assistant")
            return []
        transcripts = self._rendered(chat.conversation, chat.place)
        if len(transcripts) > 1:
            self._context.observer.note(
                "the chat template writes an answer otherwise once another follows it, so such an answer is packed "
                f"as a conversation of its own, as at {chat.place}.",
                "several transcripts",
            )
        return transcripts

    def _rendered(self, conversation: Conversation, place: Place) -> list[Transcript]:
        """Apply the template, and refuse if that leaves out any of the conversation."""
        if len(conversation.messages) > self._largest_block:
            raise TooLong(f"has {len(conversation.messages):,} turns")
        rendering = self._encoder.render(conversation, self._max_characters, self._largest_block)
        for what in rendering.left_out:
            way_out = f"Give a {option('chat_template')} that writes that, or move it into a message's text"
            self._context.refuse("template-drops", f"the chat template leaves out {what}, as at {place}", way_out)
        if rendering.unmatched:
            self._context.observer.note(
                f"the template's generation prompt ends with {rendering.unmatched!r}, which it does not write "
                f"before some answers, as at {place}. They are scored from where the two part.",
                "unmatched prompt",
            )
        return rendering.transcripts

    def _skip(self, kind: str, chat: Chat, reason: str) -> None:
        self._context.observer.note(f"skipping {kind}s. The first, at {chat.place}, {reason}.", kind)
        self._context.cursor.skipped[kind] += 1

    def report(self, state: StagingState) -> None:
        """Refuse if much of the input was left out, or if no training data is left."""
        skipped, splits = state.skipped, state.splits
        total = skipped.total() + sum(split.documents for split in splits.values())
        problems = [
            (f"{skipped[kind]:,} of {total:,} {self.unit}s {reason}", way_out)
            for kind, (reason, way_out) in self._reasons_to_skip().items()
            if self._is_too_many(kind, total)
        ]
        if not splits["train"].tokens:
            sentences = [f"{problem}. {way_out}." for problem, way_out in problems]
            raise UserError(" ".join([f"no {self.unit} is left to train on:", *sentences]))
        for problem, way_out in problems:
            self._context.refuse("much-skipped", problem, way_out)

    def _reasons_to_skip(self) -> dict[str, tuple[str, str]]:
        """Each in words, with its remedy."""
        too_long = f"are longer than a block of {self._largest_block:,} tokens"
        return {
            self._too_long: (too_long, f"Raise {option('block_size')}, up to the model's context"),
            self._unanswered: ("have no answer to train on", "Check the roles, or the column of the answers"),
            BAD_RECORD: ("cannot be rendered", f"Run without {option('skip_bad_records')} to see why"),
        }

    def _is_too_many(self, kind: str, total: int) -> bool:
        skipped = self._context.cursor.skipped[kind]
        return is_much(skipped, skipped / total) if kind == BAD_RECORD else skipped > _MAX_SKIPPED_SHARE * total


def by_split(batch: list[InSplit]) -> dict[str, list[InSplit]]:
    groups = defaultdict(list)
    for each in batch:
        groups[each.split].append(each)
    return groups


def _longest_run(encoded: Encoded) -> int:
    return max(map(len, encoded.sequences))


def padding_token(eos_id: int) -> int:
    return eos_id | marks.PADDING | marks.UNSCORED


def in_blocks(conversations: list[Run], block_size: int, written: int, padding: Callable[[int], Run]) -> Iterator[Run]:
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
            yield padding(room)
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
