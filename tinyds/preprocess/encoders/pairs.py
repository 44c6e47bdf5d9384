"""Encodes preference pairs. Each is packed whole: the chosen conversation, and directly after it the rejected one."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tinyds.core.options import option
from tinyds.data.manifest import Manifest, PairManifest
from tinyds.preprocess.encoders.chat import Chat, ConversationEncoder, Encoded, by_split
from tinyds.preprocess.stages.check_losses import is_much
from tinyds.tokenization.chat import marks
from tinyds.tokenization.chat.cells import BrokenConversation
from tinyds.tokenization.chat.encoding import TooLong, marked
from tinyds.tokenization.chat.habits import shared_length
from tinyds.tokenization.chat.pairs import Pair, PairLayout
from tinyds.tokenization.chat.rendering import Transcript

TIED = "tied pair"


class PairEncoder(ConversationEncoder):
    unit = "pair"

    def manifest(self, **fields: Any) -> Manifest:
        return PairManifest(end_of_turn_ids=self._stop_ids(), **fields)

    def _takes_a_template(self, record: Any) -> bool:
        return record.layout is PairLayout.TURNS or (record.layout is PairLayout.TEXT and self._context.settings.chat)

    def settle(self, batches: Iterable[list[Chat]], seen: set[str]) -> None:
        for batch in batches if f"pair of {PairLayout.TEXT}" in seen else ():
            for chats in by_split(batch).values():
                self._decide_by(chats)
            if self._state.text_pairs_are_plain is not None:
                return

    def _decide_by(self, chats: list[Chat]) -> None:
        if self._state.text_pairs_are_plain is None:
            texts = [pair.texts() for pair in map(_pair_of, chats) if pair.layout is PairLayout.TEXT]
            self._state.text_pairs_are_plain = self._are_plain(texts) if texts else None

    def _encoded(self, chats: list[Chat]) -> Iterator[Encoded]:
        self._decide_by(chats)
        if any(pair.layout is PairLayout.WHOLE_TEXTS for pair in map(_pair_of, chats)):
            self._context.observer.note("a pair of texts with no prompt is packed as plain text, in no chat template.")
        return super()._encoded(chats)

    def _are_plain(self, texts: list[tuple[str, str, str]]) -> bool:
        """Whether answers that are given as text continue their prompts, or reply to them. The first pairs decide."""
        if self._context.settings.chat or self._template:
            return False
        made_to_join = sum(prompt[-1:].isspace() or chosen[:1].isspace() for prompt, chosen, _ in texts)
        if self.given_vocabulary.chat_template and 2 * made_to_join <= len(texts):
            self._context.observer.note("each prompt is packed as a user's message, in the tokenizer's chat template.")
            return False
        self._context.observer.note(
            f"each answer is packed as plain text, directly after its prompt. To make the two a chat, "
            f"add {option('chat')}."
        )
        return True

    def _without_a_template(self, chat: Chat) -> Encoded | None:
        pair = _pair_of(chat)
        if pair.layout is PairLayout.TURNS or (pair.layout is PairLayout.TEXT and not self._state.text_pairs_are_plain):
            return None
        vocabulary = self.given_vocabulary
        prompt, *answers = pair.texts()
        answers = [answer.removesuffix(vocabulary.eos_token) for answer in answers]
        if len(prompt) + max(map(len, answers)) > self._max_characters:
            raise TooLong(f"has {len(chat.content):,} characters")

        prompt_ids, *sides = vocabulary.encode([prompt, *(prompt + answer for answer in answers)])
        # A token may span the prompt's end, and is then the answer's.
        given = min(shared_length(prompt_ids.tolist(), ids.tolist()) for ids in sides)
        opening = vocabulary.bos_ids if given or len(vocabulary.bos_ids) else vocabulary.eos_ids
        wholes = [np.concatenate([opening, ids, vocabulary.eos_ids]) for ids in sides]
        sequences = [marked(ids, np.arange(len(ids)) >= len(opening) + given) for ids in wholes]
        return Encoded(chat, sequences, len("".join(answers).encode()))

    def _transcripts(self, chat: Chat) -> list[Transcript]:
        pair = _pair_of(chat)
        transcripts = [each for side in (pair.chosen, pair.rejected) for each in self._rendered(side, chat.place)]
        if len(transcripts) != 2:
            raise BrokenConversation("the chat template cannot write all the answers of one of its sides in one text")
        return transcripts

    def _documents_of(self, encoded: Encoded) -> list[np.ndarray]:
        chosen, rejected = encoded.sequences
        if np.array_equal(chosen, rejected):
            self._skip(TIED, encoded.chat, "has equal answers")
        elif not (marks.count_scored(chosen) and marks.count_scored(rejected)):
            self._skip(self._unanswered, encoded.chat, "has nothing to train on")
        else:
            return [np.concatenate([chosen, rejected])]
        return []

    def _reasons_to_skip(self) -> dict[str, tuple[str, str]]:
        return super()._reasons_to_skip() | {TIED: ("have equal answers", "Check the columns chosen and rejected")}

    def _is_too_many(self, kind: str, total: int) -> bool:
        skipped = self._context.cursor.skipped[kind]
        return is_much(skipped, skipped / total)


def _pair_of(chat: Chat) -> Pair:
    assert isinstance(chat.conversation, Pair)
    return chat.conversation
