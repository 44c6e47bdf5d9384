"""Text as NumPy arrays, in which any stretch can be hashed at once. Letter case and spacing make no difference."""

import functools
import re
import unicodedata
from abc import ABC, abstractmethod

import numpy as np

WINDOW_CHARACTERS = 1 << 16  # so many are handled at a time, which keeps the arrays in the processor's cache
_OVERLAP_CHARACTERS = 2000  # between the windows of a long document, so that each phrase is whole in one of them
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash. It is odd, and so has an inverse modulo 2^64

# The kinds of character, in the order in which they are compared below.
_UNKNOWN, _SPACE, _SYMBOL, _MARK, _LETTER, _WORD = range(6)
# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces between words, so each character counts as one.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_kinds = np.zeros(0x110000, np.uint8)  # by code point. Each is looked up when it is first met


class Letters:
    """Some texts, end to end and with no spaces. Every position below is an index into those characters."""

    def __init__(self, texts: list[str], keeps_symbols: bool) -> None:
        """A word starts where a run of letters or digits does. Any symbols that are kept join the word before them."""
        folded = [unicodedata.normalize("NFKD", text).casefold() for text in texts]
        codes = _code_points(" ".join(["", *folded]))
        kinds = _kinds_of(codes)
        kept = np.flatnonzero(kinds >= (_SYMBOL if keeps_symbols else _MARK))
        self.length = len(kept)
        self.text_bounds = np.searchsorted(kept, np.cumsum([0, *(len(text) + 1 for text in folded)]))

        is_in_a_word = (kinds == _LETTER) | (kinds == _MARK)
        starts_a_word = kinds == _WORD
        starts_a_word[1:] |= (kinds[1:] == _LETTER) & ~is_in_a_word[:-1]
        is_bound = np.append(starts_a_word.take(kept), True)
        is_bound[self.text_bounds] = True
        self.word_bounds = np.flatnonzero(is_bound)  # where each word starts, and then where the last one ends
        self.first_words = np.searchsorted(self.word_bounds, self.text_bounds)  # likewise, of each text

        powers, self._inverse_powers = _powers(self.length.bit_length())
        self._sums = np.zeros(self.length + 1, np.uint64)
        np.multiply(codes.take(kept), powers[: self.length], out=self._sums[1:])
        np.cumsum(self._sums, out=self._sums)

    def text_of_each_word(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.first_words) - 1), np.diff(self.first_words))

    def hashes(self, starts: np.ndarray | slice, ends: np.ndarray | slice) -> np.ndarray:
        """Hash the characters from each start to its end, to 64 bits. Equal stretches agree, wherever they lie."""
        hashes = (self._sums[ends] - self._sums[starts]) * self._inverse_powers[starts]
        hashes ^= hashes >> np.uint64(32)  # a polynomial's low bits are poorly mixed
        hashes *= np.uint64(_BASE)
        hashes ^= hashes >> np.uint64(29)
        return hashes


class TextWindows(ABC):
    """Gathers short texts and cuts long ones, so that `_process` gets about WINDOW_CHARACTERS at a time."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._texts: list[str] = []
        self._length = 0
        self._previous = (-1, "")

    @abstractmethod
    def _process(self, rows: np.ndarray, texts: list[str]) -> None:
        """`rows` has the number of the document that each of the texts is from."""

    def add(self, row: int, text: str) -> None:
        """Add the text of document `row`, or more of it."""
        previous_row, previous_text = self._previous
        if row == previous_row:
            text = previous_text[-_OVERLAP_CHARACTERS:] + text
        self._previous = (row, text)
        for start in range(0, max(1, len(text) - _OVERLAP_CHARACTERS), WINDOW_CHARACTERS):
            window = text[start : start + WINDOW_CHARACTERS + _OVERLAP_CHARACTERS]
            self._rows.append(row)
            self._texts.append(window)
            self._length += len(window) + 1
            if self._length >= WINDOW_CHARACTERS:
                self._flush()

    def _flush(self) -> None:
        if self._texts:
            self._process(np.array(self._rows), self._texts)
        self._rows = []
        self._texts = []
        self._length = 0


def _code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _kinds_of(codes: np.ndarray) -> np.ndarray:
    kinds = _kinds.take(codes)
    if kinds.min() == _UNKNOWN:
        for code in np.unique(codes[kinds == _UNKNOWN]).tolist():
            _kinds[code] = _kind_of(chr(code))
        kinds = _kinds.take(codes)
    return kinds


def _kind_of(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or category in ("Cc", "Cf"):  # such as a zero-width space or a soft hyphen
        return _SPACE
    if category.startswith("M"):
        return _MARK
    if not character.isalnum():
        return _SYMBOL
    return _WORD if _UNSPACED.match(character) else _LETTER


@functools.cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The first 2^bits powers of the base, and of its inverse."""
    bases = np.array([[_BASE], [pow(_BASE, -1, 1 << 64)]], np.uint64)
    factors = np.repeat(bases, 1 << bits, axis=1)
    factors[:, 0] = 1
    powers, inverse_powers = np.cumprod(factors, axis=1)
    return powers, inverse_powers
