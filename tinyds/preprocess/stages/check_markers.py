"""Finds markers such as <|endoftext|> that are being packed as ordinary text."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from tinyds.core.options import option
from tinyds.preprocess.documents import Document, Documents, ReadContext
from tinyds.preprocess.pipeline import Check
from tinyds.tokenization.vocabulary import END_OF_TEXT, Vocabulary

_SEARCHED_IN_EACH_INPUT = 2_000_000  # characters
_SEARCHED_IN_ALL = 8_000_000
_MAX_CHARACTERS_BETWEEN = 1_000_000  # a marker that is rarer than this is only being mentioned
_CANDIDATE = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_/]{3,20}\]|[\0\x1e]")
_USUAL_MARKER = re.compile(r"<[|｜]\w+[|｜]>|</s>|<eos>|<(start|end)_of_turn>", re.IGNORECASE)
_ENDS_A_SENTENCE = re.compile(r"""[.!?。]["'”」]?\s?\Z""")
_SEPARATOR_CODES = {"\0": r"\0", "\x1e": r"\x1e"}  # as --separator takes them


class MarkerCheck(Check):
    def __init__(self, context: ReadContext, vocabulary: Vocabulary) -> None:
        super().__init__(context, vocabulary)
        self._special = set(vocabulary.special_tokens.values())
        self._document_ends = {*_SEPARATOR_CODES, END_OF_TEXT, vocabulary.eos_token, "<|end_of_text|>", "</s>", "<eos>"}
        self._counts: Counter[str] = Counter()
        self._between_documents: Counter[str] = Counter()  # of the markers that end a line or a sentence
        self._first_seen_in: dict[str, str] = {}
        self._searched = 0
        self._searched_in_input = 0

    def see(self, document: Document) -> None:
        text = document.content
        if not isinstance(text, str) or self._has_searched_enough:
            return
        self._searched += len(text)
        self._searched_in_input += len(text)
        for match in _CANDIDATE.finditer(text):
            found, start = match[0], match.start()
            if found in self._special or found in _SEPARATOR_CODES or _USUAL_MARKER.fullmatch(found):
                self._counts[found] += 1
                self._first_seen_in.setdefault(found, document.place.name)
                if text.startswith("\n", match.end()) or _ENDS_A_SENTENCE.search(text, max(0, start - 3), start):
                    self._between_documents[found] += 1

    def see_listed(self, name: str, parts: np.ndarray, read: Callable[[], Documents]) -> None:
        if parts["is_text"].any() and not self._has_searched_enough:
            for document in itertools.islice(read(), len(parts)):
                self.see(document)
                if self._has_searched_enough:
                    return

    @property
    def _has_searched_enough(self) -> bool:
        return self._searched > _SEARCHED_IN_ALL or self._searched_in_input > _SEARCHED_IN_EACH_INPUT

    def finish_input(self) -> None:
        self._searched_in_input = 0

    def finish(self) -> None:
        for note in self._notes():
            self.context.observer.note(note)

    def _notes(self) -> Iterator[str]:
        """Describe the markers. Refuse one that is nearly always placed as the end of a document would be."""
        markers = [name for name, n in self._counts.most_common() if n * _MAX_CHARACTERS_BETWEEN >= self._searched]
        if self.context.settings.parse_special_tokens:
            markers = [marker for marker in markers if marker not in self._special]

        ends = [marker for marker in markers if marker in self._document_ends]
        if ends and "text file" in self.context.cursor.seen:
            typed = _SEPARATOR_CODES.get(ends[0], ends[0])
            problem = f"{self._first_seen_in[ends[0]]} holds {typed} inside its documents, where it is packed as text"
            way_out = f"If it stands between documents, pass {option('separator')} '{typed}' to split them there"
            if self._between_documents[ends[0]] >= max(3, 0.8 * self._counts[ends[0]]):
                self.context.refuse("unsplit-documents", problem, way_out)
            else:
                yield f"{problem}. {way_out}."
        known = [marker for marker in markers if marker in self._special]
        if known:
            yield (
                f"{self._first_seen_in[known[0]]} holds the text of special tokens ({', '.join(known[:4])}), which is "
                f"packed as ordinary text. To pack their ids instead, pass {option('parse_special_tokens')}."
            )
        unknown = [marker for marker in markers if marker not in self._special and marker not in _SEPARATOR_CODES]
        if (
            unknown and not self.context.settings.packs_conversations
        ):  # whose template may yet add them to the tokenizer
            yield (
                f"{self._first_seen_in[unknown[0]]} holds markers ({', '.join(unknown[:4])}) that are not special "
                "tokens of this tokenizer, so they are packed as text. To give each one id, pass a "
                f"{option('tokenizer')} that has them, with {option('parse_special_tokens')}."
            )
