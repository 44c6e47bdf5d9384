"""--decontaminate: finds the documents that share a long phrase with an item of a task.

A phrase is 13 words of an item, or all of a question or an item that has 8 to 12. Documents are searched by letters and
digits alone, so their case, spacing and punctuation hide nothing.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from tinyds.data.manifest import digest
from tinyds.data.tasks import Task, TaskItem
from tinyds.preprocess.curation.duplicates import distinct_pairs
from tinyds.preprocess.curation.letters import Letters, TextWindows

PHRASE_WORDS = 13
FEWEST_WORDS = 8
COMMON_DOCUMENTS = 10  # a phrase that is in more, not counting exact copies, is no sign of an item
_TELLING_PHRASES = 20  # so many of one item's, or all of them, are a sign of it however common they are
_FEWEST_LETTERS = 24  # of any phrase. It is looked up by these
_TEMPLATE_ITEMS = 10  # a phrase in more items than this, and in a fifth of its task, is part of the task's template
_LABELS = re.compile(r"^\s*(Question|Q):|\b(Answer|A):\s*$")
_FLAG_BITS = 24

_PHRASE = np.dtype([("start", "<u8"), ("whole", "<u8"), ("length", "<i4"), ("passage", "<i4")])  # two are hashes
HIT = np.dtype([("row", "<i4"), ("phrase", "<i4")])


class ItemText(NamedTuple):
    """A passage that stands for an item, or for part of one."""

    text: str
    item: int  # counted through all the tasks
    is_whole: bool = False  # it has all of the question
    may_be_short: bool = True
    has_a_choice: bool = False  # after the question, which sets even a short passage apart from a common phrase


class PhraseIndex:
    def __init__(self, tasks: Sequence[Task]) -> None:
        items = [item for task in tasks for item in task.items]
        passages = [passage for number, item in enumerate(items) for passage in _passages_of(item, number)]
        self.version = digest(passages)
        self._places = [item.place for item in items]
        self._item_of_passage = np.array([passage.item for passage in passages])

        phrases, is_short = _PhraseList(passages).distinct()
        phrases = self._without_templates(phrases, [len(task.items) for task in tasks])
        self.phrases = phrases[np.argsort(phrases["start"], kind="stable")]
        self._starts = self.phrases["start"].copy()
        self._may_start = np.zeros(1 << _FLAG_BITS, bool)  # a quick test, which most positions in a document fail
        self._may_start[_flag_of(self._starts)] = True

        counts = np.bincount(self.phrases["passage"], minlength=len(passages))
        is_telling_whole = [
            passage.is_whole and (passage.has_a_choice or not short)
            for passage, short in zip(passages, is_short, strict=True)
        ]
        self._telling_counts = np.where(is_telling_whole, np.minimum(counts, _TELLING_PHRASES), _TELLING_PHRASES)
        self.items = len(items)
        self.findable_items = len(np.unique(self._item_of_passage[counts > 0]))

    def _without_templates(self, phrases: np.ndarray, task_sizes: list[int]) -> np.ndarray:
        items = self._item_of_passage[phrases["passage"]]
        _, kinds = np.unique(phrases["whole"], return_inverse=True)
        distinct_kinds, _ = distinct_pairs(kinds, items)
        in_items = np.bincount(distinct_kinds)[kinds]
        task_size = np.repeat(task_sizes, task_sizes)[items]
        return phrases[(in_items <= _TEMPLATE_ITEMS) | (5 * in_items < task_size)]

    def place_of(self, phrase: int) -> str:
        return self._places[self._item_of_passage[self.phrases["passage"][phrase]]]

    def search(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of the text and that of the phrase, for each time that one holds the other."""
        letters = Letters(texts, keeps_symbols=False)
        n_positions = max(0, letters.length - _FEWEST_LETTERS + 1)
        keys = letters.hashes(slice(n_positions), slice(_FEWEST_LETTERS, _FEWEST_LETTERS + n_positions))
        positions = np.flatnonzero(self._may_start.take(_flag_of(keys)))

        # Several phrases may start alike, and each of them is tried.
        first = np.searchsorted(self._starts, keys[positions])
        counts = np.searchsorted(self._starts, keys[positions], side="right") - first
        positions = np.repeat(positions, counts)
        phrases = np.arange(len(positions)) + np.repeat(first - (np.cumsum(counts) - counts), counts)

        in_text = np.searchsorted(letters.text_bounds, positions, side="right") - 1
        ends = np.minimum(positions + self.phrases["length"][phrases], letters.text_bounds[in_text + 1])
        is_there = letters.hashes(positions, ends) == self.phrases["whole"][phrases]
        return in_text[is_there], phrases[is_there]

    def common_phrases(self, sightings: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Which phrases are common. `sightings` are arrays of phrases, and of the hashes of documents with them."""
        phrases, documents = np.empty(0, np.int32), np.empty(0, np.uint64)
        for more_phrases, more_documents in sightings:
            phrases, documents = distinct_pairs(np.append(phrases, more_phrases), np.append(documents, more_documents))
            is_needed = np.arange(len(phrases)) - np.searchsorted(phrases, phrases) <= COMMON_DOCUMENTS
            phrases, documents = phrases[is_needed], documents[is_needed]
        return np.bincount(phrases, minlength=len(self.phrases)) > COMMON_DOCUMENTS

    def convicting(self, hits: np.ndarray, is_common: np.ndarray) -> np.ndarray:
        """Those of the hits for which their document is removed."""
        passages = self.phrases["passage"][hits["phrase"]]
        pairs = hits["row"].astype(np.int64) << 32 | passages
        _, pair_of_hit, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        is_telling = counts[pair_of_hit] >= self._telling_counts[passages]
        return hits[is_telling | ~is_common[hits["phrase"]]]


class PhraseSearch(TextWindows):
    """Takes the texts of documents, and gives each distinct phrase that each of them holds."""

    def __init__(self, index: PhraseIndex) -> None:
        super().__init__()
        self._index = index
        self._found = [(np.empty(0, int), np.empty(0, int))]

    def hits(self) -> np.ndarray:
        self._flush()
        rows, phrases = distinct_pairs(*map(np.concatenate, zip(*self._found, strict=True)))
        return np.rec.fromarrays([rows, phrases], HIT)

    def _process(self, rows: np.ndarray, texts: list[str]) -> None:
        in_text, phrases = self._index.search(texts)
        self._found.append(distinct_pairs(rows[in_text], phrases))


def _passages_of(item: TaskItem, number: int) -> Iterator[ItemText]:
    context, answer = item.contexts[item.gold], item.answers[item.gold]
    question = _LABELS.sub("", context)  # which a prompt has, and the item's source may not
    has_choices = bool(question.strip()) and len(set(item.answers)) > 1
    for each in dict.fromkeys([question, context]):
        text = f"{each} {answer}"
        yield ItemText(text, number, is_whole=True, may_be_short=each == question, has_a_choice=has_choices)
    words = len(question.split())
    if words < PHRASE_WORDS + _TELLING_PHRASES:  # a longer one has enough phrases among those above
        yield ItemText(question, number, is_whole=True)
    if has_choices and FEWEST_WORDS <= words < PHRASE_WORDS:  # as a page of quizzes would go on
        lettered = " ".join(f"{letter} {choice}" for letter, choice in zip(ascii_uppercase, item.answers, strict=False))
        for ending in (f"Answer: {answer}", lettered, " ".join(item.answers)):
            yield ItemText(f"{question} {ending}", number, is_whole=True, has_a_choice=True)
    for other in sorted({*item.contexts, *item.answers} - {context, answer}):
        yield ItemText(other, number, may_be_short=False)


class _PhraseList(TextWindows):
    def __init__(self, passages: list[ItemText]) -> None:
        super().__init__()
        self._found: list[np.ndarray] = []
        self._is_short = np.ones(len(passages), bool)
        self._may_be_short = np.array([passage.may_be_short for passage in passages])
        for number, passage in enumerate(passages):
            self.add(number, passage.text)

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Each passage's distinct phrases, and whether it is too short for any of the full length."""
        self._flush()
        phrases = np.concatenate(self._found)
        _, firsts = np.unique(phrases["whole"] + phrases["passage"].astype(np.uint64), return_index=True)
        return phrases[np.sort(firsts)], self._is_short

    def _process(self, rows: np.ndarray, texts: list[str]) -> None:
        letters = Letters(texts, keeps_symbols=False)
        in_text, bounds = letters.text_of_each_word(), letters.text_bounds
        words = np.flatnonzero(np.arange(len(in_text)) + PHRASE_WORDS <= letters.first_words[in_text + 1])
        starts = letters.word_bounds[words]
        ends = np.maximum(letters.word_bounds[words + PHRASE_WORDS], starts + _FEWEST_LETTERS)
        fits = ends <= bounds[in_text[words] + 1]
        passages = rows[in_text[words[fits]]]
        self._keep(passages, starts[fits], ends[fits], letters)
        self._is_short[passages] = False

        is_enough = (np.diff(letters.first_words) >= FEWEST_WORDS) & (np.diff(bounds) >= _FEWEST_LETTERS)
        whole = np.flatnonzero(is_enough & self._is_short[rows] & self._may_be_short[rows])
        self._keep(rows[whole], bounds[whole], bounds[whole + 1], letters)

    def _keep(self, passages: np.ndarray, starts: np.ndarray, ends: np.ndarray, letters: Letters) -> None:
        start_hashes = letters.hashes(starts, starts + _FEWEST_LETTERS)
        fields = [start_hashes, letters.hashes(starts, ends), ends - starts, passages]
        self._found.append(np.rec.fromarrays(fields, _PHRASE))


def _flag_of(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FLAG_BITS)).view(np.int64)
