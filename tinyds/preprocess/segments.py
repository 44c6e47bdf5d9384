"""Cuts long documents into segments that encode to the same ids as the whole.

Nothing is assumed about the tokenizer. A cut is accepted only if the text after it leaves the ids of the text just
before it unchanged. The next segment then repeats that text and drops its ids, so that whatever a tokenizer does at
the start of its input, such as adding a space, happens to the part that is dropped.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tinyds.core.observer import Observer
from tinyds.preprocess.documents import DocumentPart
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
    packed: bool = False  # as in DocumentPart
    overlap: Overlap = Overlap()  # at the start of `content`


def cut_into_segments(
    parts: Iterable[tuple[str, DocumentPart]], vocabulary: Vocabulary, observer: Observer
) -> Iterator[Segment]:
    length = SENTENCEPIECE_CHARACTERS if vocabulary.sentencepiece else SEGMENT_CHARACTERS
    no_overlap = Overlap()
    text = ""  # what is left of the current document
    first = True
    overlap = no_overlap
    for split, part in parts:
        if not isinstance(part.content, str):
            yield Segment(split, part.content, first, part.last, part.packed)
            continue
        text += part.content
        start = 0
        while len(text) - start > length + _OVERLAP_CHARACTERS:
            cut, next_overlap = _find_cut(text, start + length, vocabulary, observer)
            yield Segment(split, text[start:cut], first, last=False, overlap=overlap)
            first = False
            overlap = next_overlap
            start = cut - len(overlap.text)
        text = text[start:]
        if part.last:
            yield Segment(split, text, first, last=True, overlap=overlap)
            text = ""
            first = True
            overlap = no_overlap


def _find_cut(text: str, limit: int, vocabulary: Vocabulary, observer: Observer) -> tuple[int, Overlap]:
    """Find a cut shortly before `limit` that leaves the ids unchanged, and the text to repeat after it."""
    for cut in _candidate_cuts(text, limit, observer):
        before = text[cut - _OVERLAP_CHARACTERS : cut]
        after = text[cut : cut + _OVERLAP_CHARACTERS]
        alone, continued = vocabulary.encode([before, before + after])
        if np.array_equal(alone, continued[: len(alone)]):
            return cut, Overlap(before, len(alone))
    return limit, Overlap()


def _candidate_cuts(text: str, limit: int, observer: Observer) -> Iterator[int]:
    """Yield word ends near `limit`, then word ends further back, and as a last resort places inside a word."""
    for reach in (SEGMENT_CHARACTERS // 64, SEGMENT_CHARACTERS // 2):
        for pattern in _WORD_ENDS:
            for match in itertools.islice(pattern.finditer(text, limit - reach, limit), _TRIES):
                yield match.start()
    observer.note(
        f"a document runs for {SEGMENT_CHARACTERS // 2:,} characters with no word break, so it is cut inside a "
        "word to be encoded. No text is lost, but the tokens at such a cut may differ from those of the whole."
    )
    yield from range(limit, limit - _OVERLAP_CHARACTERS, -1)
