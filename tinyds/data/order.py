"""The order of the samples: a pure function of the seed, the sample's number and where the run started.

No index is held in memory.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from pydantic import BaseModel

_ROUNDS = 6

Mixture = Sequence[tuple[str, float]]  # each source's fingerprint and weight


def keyed_number(*parts: object) -> int:
    """Hash `parts` to 63 bits, which are the same on any machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def permuted(position: int, size: int, key: int) -> int:
    """Where `position` goes under the permutation of range(size) that `key` picks.

    A Feistel network permutes the enclosing power of four; it is applied again until the result is in range.
    """
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (keyed_number(key, round_number, right) & mask)
        position = (left << half_bits) | right
        if position < size:
            return position


def unpermuted(value: int, size: int, key: int) -> int:
    """The position that `permuted` takes to `value`."""
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = value >> half_bits, value & mask
        for round_number in reversed(range(_ROUNDS)):
            left, right = right ^ (keyed_number(key, round_number, left) & mask), left
        value = (left << half_bits) | right
        if value < size:
            return value


class SourceStart(NamedTuple):
    """Where a source stands when a mixture begins."""

    shuffle: int  # picks its orders, with the seed
    seq_len: int
    taken: int  # the samples of that length that it has given so far


class SampleOrder:
    """Interleaves the sources in proportion to their weights. Each is shuffled afresh for each of its epochs."""

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], seed: int, starts: Sequence[SourceStart] = ()
    ) -> None:
        self._sizes = sizes
        self._weights = weights
        self._seed = seed
        self._starts = starts or [SourceStart(source, 0, 0) for source in range(len(sizes))]
        self._shares_of_the_rest = _shares_of_the_rest(weights)

    def __getitem__(self, number: int) -> tuple[int, int]:
        """The source of the mixture's sample `number`, and its window in that source."""
        source, taken = self._source_of(number)
        start, size = self._starts[source], self._sizes[source]
        epoch, position = divmod(start.taken + taken, size)
        return source, permuted(position, size, keyed_number(self._seed, start.shuffle, epoch))

    def numbers_of(self, source: int, window: int, among: range) -> Iterator[int]:
        """Yield those of the mixture's samples `among` that are this window of this source: one for each epoch."""
        start, size = self._starts[source], self._sizes[source]
        first, end = (start.taken + self.counts(self._weights, bound)[source] for bound in (among.start, among.stop))
        for epoch in range(first // size, -(-end // size)):
            taken = epoch * size + unpermuted(window, size, keyed_number(self._seed, start.shuffle, epoch))
            if first <= taken < end:
                yield self._number_of(source, taken - start.taken)

    def _number_of(self, source: int, taken: int) -> int:
        """The inverse of `_source_of`."""
        number = math.ceil((taken + 1) / self._shares_of_the_rest[source]) - 1  # among what the earlier ones leave
        for share in reversed(self._shares_of_the_rest[:source]):
            number = math.floor(number / (1 - share))
        return number

    @staticmethod
    def counts(weights: Sequence[float], samples: int) -> list[int]:
        """How many of a mixture's first `samples` each source gives."""
        counts: list[int] = []
        for share in _shares_of_the_rest(weights):
            counts.append(int((samples - sum(counts)) * share))
        return counts

    def _source_of(self, number: int) -> tuple[int, int]:
        """The source of sample `number`, and how many samples that source has given before it.

        Each source in turn takes its share of the samples that the earlier ones left, evenly spaced.
        """
        for source, share in enumerate(self._shares_of_the_rest[:-1]):
            taken = int(number * share)
            if int((number + 1) * share) > taken:
                return source, taken
            number -= taken
        return len(self._sizes) - 1, number


def _shares_of_the_rest(weights: Sequence[float]) -> list[Fraction]:
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact[source:]) for source, weight in enumerate(exact)]


class DataPosition(BaseModel, frozen=True):
    """All zero for a new run. A branch starts where its parent had got to."""

    step: int = 0
    tokens: int = 0  # trained on up to that step
    sample: int = 0  # the number, in the present mixture, of the next step's first sample
    sources: dict[str, SourceStart] = {}  # by fingerprint, with those that the present mixture has dropped

    def first_sample_of(self, step: int, batch_size: int) -> int:
        return self.sample + (step - 1 - self.step) * batch_size

    def starts(self, mixture: Mixture, seq_len: int) -> dict[str, SourceStart]:
        """Where each source of the mixture stood at its sample 0. One that is new gets a shuffle of its own."""
        unused_shuffle = 1 + max((source.shuffle for source in self.sources.values()), default=-1)
        starts = {}
        for key in _keys(mixture):
            if key in self.sources and self.sources[key].seq_len == seq_len:
                starts[key] = self.sources[key]
            else:  # sequences of another length are cut at other places, so nothing of the old order applies
                starts[key] = SourceStart(unused_shuffle, seq_len, taken=0)
                unused_shuffle += 1
        return starts

    def at(self, step: int, batch_size: int, seq_len: int) -> "DataPosition":
        """The position after `step`, for going on with the same mixture and length."""
        tokens = self.tokens + (step - self.step) * batch_size * seq_len
        sample = self.first_sample_of(step + 1, batch_size)
        return DataPosition(step=step, tokens=tokens, sample=sample, sources=self.sources)

    def leaving(self, mixture: Mixture, seq_len: int) -> "DataPosition":
        """The same position, for going on with another mixture or length than these."""
        counts = SampleOrder.counts([weight for _, weight in mixture], self.sample)
        reached = {
            key: start._replace(taken=start.taken + count)
            for (key, start), count in zip(self.starts(mixture, seq_len).items(), counts, strict=True)
        }
        return DataPosition(step=self.step, tokens=self.tokens, sample=0, sources=self.sources | reached)


def _keys(mixture: Mixture) -> list[str]:
    """The fingerprints, numbered so that two copies of one source stay apart."""
    seen: Counter[str] = Counter()
    keys = []
    for fingerprint, _ in mixture:
        seen[fingerprint] += 1
        keys.append(f"{fingerprint}-{seen[fingerprint]}")
    return keys
