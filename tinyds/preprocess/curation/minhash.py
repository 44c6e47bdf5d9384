"""MinHash signatures of 5-grams of words. Two agree in about the share of places that is their Jaccard similarity."""

import numpy as np
import xxhash

from tinyds.preprocess.curation.letters import Letters, TextWindows

HASHES = 128
_SHINGLE_WORDS = 5
_MULTIPLIERS = np.array([xxhash.xxh32_intdigest(b"", seed) | 1 for seed in range(HASHES)], np.uint32)
_NO_SHINGLE = np.iinfo(np.uint32).max


class MinHasher(TextWindows):
    """Takes the texts of documents 0, 1, 2 and so on, and gives each a signature of one byte for each hash."""

    def __init__(self) -> None:
        super().__init__()
        self._done: list[np.ndarray] = []
        # The newest document may have more text to come, so its minima are kept whole.
        self._open_row = -1
        self._open_minima = np.empty((0, HASHES), np.uint32)

    def signatures(self) -> np.ndarray:
        self._flush()
        return np.concatenate([*self._done, _one_byte_each(self._open_minima)])

    def _process(self, rows: np.ndarray, texts: list[str]) -> None:
        minima = np.concatenate([self._open_minima, _minima(texts)])
        if len(self._open_minima):
            rows = np.append(self._open_row, rows)
        is_first_window = np.diff(rows, prepend=-1) > 0
        by_document = minima[is_first_window]
        np.minimum.at(by_document, rows[~is_first_window] - rows[0], minima[~is_first_window])
        self._done.append(_one_byte_each(by_document[:-1]))
        self._open_row = int(rows[-1])
        self._open_minima = by_document[-1:]


def _minima(texts: list[str]) -> np.ndarray:
    """For each text, the least value that each hash function gives to any of its shingles."""
    shingles, counts = _shingles(Letters(texts, keeps_symbols=True))
    starts = (np.cumsum(counts) - counts)[counts > 0]
    # 32-bit products are several times as quick. The halves take turns, so that a collision in one decides nothing.
    halves = (shingles.astype(np.uint32), (shingles >> np.uint64(32)).astype(np.uint32))
    products = np.empty(len(shingles), np.uint32)
    least = np.empty((HASHES, len(starts)), np.uint32)
    for number, multiplier in enumerate(_MULTIPLIERS):
        np.multiply(halves[number % 2], multiplier, out=products)
        np.minimum.reduceat(products, starts, out=least[number])
    minima = np.full((len(texts), HASHES), _NO_SHINGLE, np.uint32)
    minima[counts > 0] = least.T
    return minima


def _shingles(letters: Letters) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of all the texts' shingles, and how many each has. A text of under five words is one shingle."""
    words = np.diff(letters.first_words)
    counts = np.where(words >= _SHINGLE_WORDS, words - _SHINGLE_WORDS + 1, words > 0)
    unused_words_before = letters.first_words[:-1] - (np.cumsum(counts) - counts)
    first = np.arange(counts.sum()) + np.repeat(unused_words_before, counts)
    after_last = first + np.repeat(np.minimum(words, _SHINGLE_WORDS), counts)
    return letters.hashes(letters.word_bounds[first], letters.word_bounds[after_last]), counts


def _one_byte_each(minima: np.ndarray) -> np.ndarray:
    """Hash each value to a byte. Unequal ones then agree once in 256 times, which barely moves an estimate."""
    return (minima * np.uint32(0x9E3779B1) >> np.uint32(24)).astype(np.uint8)
