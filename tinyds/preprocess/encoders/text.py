"""Encodes plain text as one stream of tokens, with any BOS before each document and an EOS after it.

A long document is cut into segments that encode to the same ids as the whole. Nothing is assumed about the tokenizer.
A cut is accepted only if the text after it leaves the ids of the text just before it unchanged. The next segment then
repeats that text and drops its ids, so that whatever a tokenizer does at the start of its input, such as adding a
space, happens to the part that is dropped.
"""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinyds.core.observer import Observer
from tinyds.data.manifest import Manifest
from tinyds.preprocess.documents import Documents
from tinyds.preprocess.encoders.base import EncodedBatch, Encoder
from tinyds.preprocess.encoders.fast import BatchTokenizer
from tinyds.preprocess.folder import StagingState
from tinyds.tokenization.vocabulary import Vocabulary

SEGMENT_CHARACTERS = 1 << 17  # `tokenizers` needs a few hundred bytes for each character in flight
# Unigram models break ties between equal scores by rounding, which depends on all the text before. So where
# sentencepiece encodes, and needs less memory, even a novel is left whole.
SENTENCEPIECE_CHARACTERS = 1 << 21
_OVERLAP_CHARACTERS = 200
_TRIES = 32
_WORD_ENDS = (re.compile(r"(?<=\S)\s"), re.compile(r"(?<=[^\W\d_])\W"))


class Overlap(NamedTuple):
    """The text that a segment repeats from the one before, and how many ids it makes, which are to be dropped."""

    text: str = ""
    n_ids: int = 0


class Segment(NamedTuple):
    """A document, or a stretch of one, that is short enough to encode in one call."""

    split: str
    content: str | np.ndarray
    first: bool  # the document begins here
    last: bool  # the document ends here
    packed: bool = False  # as in Document
    overlap: Overlap = Overlap()  # at the start of `content`


@dataclass(slots=True)
class _Totals:
    """One batch's share of a split's counts, which are slow to change for every document."""

    documents: int = 0
    bytes: int = 0


class TextEncoder(Encoder[Segment]):
    batch_characters = 1 << 21
    batch_items = 1 << 14

    def __init__(self, vocabulary: Vocabulary, observer: Observer) -> None:
        self.dtype = vocabulary.dtype
        self.given_vocabulary = vocabulary
        self._observer: Observer | None = observer
        self._tokenizers: dict[bool, BatchTokenizer] = {}  # by whether they try the fast encoder, which is slow to load

    def report_to(self, observer: Observer | None) -> None:
        if observer is not self._observer:
            self._tokenizers = {}
        self._observer = observer

    def _note(self, text: str) -> None:
        assert self._observer
        self._observer.note(text)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.given_vocabulary

    def items(self, documents: Documents) -> Iterator[Segment]:
        length = SENTENCEPIECE_CHARACTERS if self.given_vocabulary.sentencepiece else SEGMENT_CHARACTERS
        no_overlap = Overlap()
        text = ""  # what is left of the current document
        first = True
        overlap = no_overlap
        for part in documents:
            if not isinstance(part.content, str):
                yield Segment(part.split, part.content, part.first, part.last, part.packed)
                continue
            text += part.content
            start = 0
            while len(text) - start > length + _OVERLAP_CHARACTERS:
                cut, next_overlap = _find_cut(text, start + length, self.given_vocabulary, self._note)
                yield Segment(part.split, text[start:cut], first, last=False, overlap=overlap)
                first = False
                overlap = next_overlap
                start = cut - len(overlap.text)
            text = text[start:]
            if part.last:
                yield Segment(part.split, text, first, last=True, overlap=overlap)
                text = ""
                first = True
                overlap = no_overlap

    def encode(self, batches: Iterable[list[Segment]], state: StagingState) -> Iterator[EncodedBatch]:
        if state.try_fast not in self._tokenizers:
            self._tokenizers[state.try_fast] = BatchTokenizer(self.given_vocabulary, self._note, state.try_fast)
        for batch, encoded in _tokenized(batches, self._tokenizers[state.try_fast]):
            arrays: dict[str, list[np.ndarray]] = defaultdict(list)
            totals: dict[str, _Totals] = defaultdict(_Totals)
            for segment in batch:
                arrays[segment.split] += _ids_of(segment, encoded, self.given_vocabulary, totals[segment.split])
            for split, added in totals.items():
                state.splits[split].documents += added.documents
                state.splits[split].bytes += added.bytes
            yield EncodedBatch(len(batch), {split: np.concatenate(ids) for split, ids in arrays.items()})

    def manifest(self, **fields: Any) -> Manifest:
        return Manifest(**fields)


def _tokenized(
    batches: Iterable[list[Segment]], tokenizer: BatchTokenizer
) -> Iterator[tuple[list[Segment], Iterator[np.ndarray]]]:
    """Yield each batch with the ids of its texts. One batch is encoded while this thread reads the next."""
    pending: deque[tuple[list[Segment], Future[list[np.ndarray]]]] = deque()
    with ThreadPoolExecutor(1) as background:
        for batch in itertools.chain(batches, [[]]):  # the empty batch pushes the last real one out
            texts = [segment.content for segment in batch if isinstance(segment.content, str)]
            pending.append((batch, background.submit(tokenizer.encode, texts)))
            if len(pending) == 2:
                ready, ids = pending.popleft()
                yield ready, iter(ids.result())


def _ids_of(
    segment: Segment, encoded: Iterator[np.ndarray], vocabulary: Vocabulary, totals: _Totals
) -> list[np.ndarray]:
    """Return a segment's ids with any BOS and EOS, and add its documents and bytes to `totals`.

    A segment of text takes its ids from `encoded`. One that is token ids already has its own.
    """
    content = segment.content
    if isinstance(content, str):
        ids = next(encoded)[segment.overlap.n_ids :]
        arrays = [ids]
        totals.bytes += _utf8_length(content) - _utf8_length(segment.overlap.text)
        needs_bos = segment.first
        needs_eos = segment.last
        if vocabulary.parses_special_tokens and len(ids):  # the text may bring its own BOS and EOS
            totals.bytes -= _special_token_bytes(content[len(segment.overlap.text) :], ids, vocabulary)
            totals.documents += int(np.count_nonzero(ids == vocabulary.eos_id))
            needs_bos = needs_bos and ids[0] != vocabulary.bos_id
            needs_eos = needs_eos and ids[-1] != vocabulary.eos_id
        if needs_bos:
            arrays.insert(0, vocabulary.bos_ids)
    else:
        arrays = [content]
        totals.bytes += int(vocabulary.token_bytes[content].sum())
        totals.documents += int(np.count_nonzero(content == vocabulary.eos_id))
        needs_eos = segment.last and not segment.packed and content[-1] != vocabulary.eos_id
    if needs_eos:
        arrays.append(vocabulary.eos_ids)
        totals.documents += 1
    return arrays


def _special_token_bytes(text: str, ids: np.ndarray, vocabulary: Vocabulary) -> int:
    """The bytes of `text` that spell special tokens, and so are not counted as text."""
    without_bytes = set(ids[vocabulary.token_bytes[ids] == 0].tolist())
    names = [vocabulary.special_tokens[index] for index in without_bytes if index in vocabulary.special_tokens]
    return sum(text.count(name) * _utf8_length(name) for name in names)


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _find_cut(text: str, limit: int, vocabulary: Vocabulary, note: Callable[[str], None]) -> tuple[int, Overlap]:
    """Find a cut shortly before `limit` that leaves the ids unchanged, and the text to repeat after it."""
    for cut in _candidate_cuts(text, limit, note):
        before = text[cut - _OVERLAP_CHARACTERS : cut]
        after = text[cut : cut + _OVERLAP_CHARACTERS]
        alone, continued = vocabulary.encode([before, before + after])
        if np.array_equal(alone, continued[: len(alone)]):
            return cut, Overlap(before, len(alone))
    return limit, Overlap()


def _candidate_cuts(text: str, limit: int, note: Callable[[str], None]) -> Iterator[int]:
    """Yield word ends near `limit`, then word ends further back, and as a last resort places inside a word."""
    for reach in (SEGMENT_CHARACTERS // 64, SEGMENT_CHARACTERS // 2):
        for pattern in _WORD_ENDS:
            for match in itertools.islice(pattern.finditer(text, limit - reach, limit), _TRIES):
                yield match.start()
    note(
        f"a document runs for {SEGMENT_CHARACTERS // 2:,} characters with no word break, so it is cut inside a "
        "word to be encoded. No text is lost, but the tokens at such a cut may differ from those of the whole."
    )
    yield from range(limit, limit - _OVERLAP_CHARACTERS, -1)
