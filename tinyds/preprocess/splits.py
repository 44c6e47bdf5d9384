"""Holds documents out of the training text. A document's text alone decides, so duplicates stay together.

The first documents are surveyed and shared out exactly, which is what gives a small corpus its splits. Each later
one goes where its hash falls.
"""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from tinyds.core.observer import Observer
from tinyds.preprocess.cursor import Cursor
from tinyds.preprocess.documents import PART_LENGTH, DocumentPart

DEFAULT_FRACTION = 0.03
# Lengths are in characters, or in ids.
THINNING_LENGTH = 32_000_000  # past this much of a corpus, the default split takes an ever smaller share
CAP_LENGTH = 16_000_000
CAP_DOCUMENTS = 100_000
SURVEYED_DOCUMENTS = 1000
_OUTSIZED = 50  # times the median length


class Destination(NamedTuple):
    """The split that a document belongs to, from an offset in it onwards."""

    start: int
    split: str


Route = tuple[Destination, ...]  # only a document that is cut between splits has more than one
_ALL_TRAIN: Route = (Destination(0, "train"),)


@dataclass(frozen=True)
class HeldOutShare:
    """A fraction of the training text that is to become another split."""

    split: str
    fraction: float
    capped: bool = False  # the default validation split, which stops growing with the corpus


class Holdout:
    """Decides each document's split. Creating it surveys the first of `parts`.

    With `may_cut`, a corpus that has no document to spare gives the end of one.
    """

    def __init__(
        self, shares: list[HeldOutShare], parts: Iterable[DocumentPart], observer: Observer, may_cut: bool = True
    ) -> None:
        self._may_cut = may_cut
        self._shares = shares
        self.is_mended = False  # whether outsized documents were left out of a share
        lengths = _survey(parts) if shares else {}
        self._surveyed = dict.fromkeys(lengths, _ALL_TRAIN)  # by the document's hash
        for share in shares:
            self._allot(share, lengths, observer)

    def _allot(self, share: HeldOutShare, lengths: dict[int, int], observer: Observer) -> None:
        """Give a split whole documents, up to about its share. Failing that, give it the end of the longest."""
        in_training = [key for key in sorted(lengths) if self._surveyed[key][0].split == "train"]
        if not in_training:
            return
        longest = max(in_training, key=lambda key: lengths[key])
        spare = [key for key in in_training if key != longest]
        if share.capped:
            spare = [key for key in spare if lengths[key] <= CAP_LENGTH]
        if not spare:
            wanted = max(2, round(_target(share, lengths)))
            self._cut_from_end(longest, lengths[longest], share.split, wanted, observer)
            return

        chosen = _choose(spare, lengths, _target(share, lengths))
        # A share of a few huge documents, which stay in training, would be paid for with most of the others.
        longest_usual = _OUTSIZED * statistics.median(lengths.values())
        usual = {key: length for key, length in lengths.items() if length <= longest_usual}
        slack = 10 if self._may_cut else 0  # a few notes beside a novel make a better split than one does
        takes_too_many = len(chosen) > 2 * share.fraction * len(lengths) + slack
        if takes_too_many and 2 * sum(usual.values()) < sum(lengths.values()):
            chosen = _choose(spare, lengths, _target(share, usual))
            self.is_mended = True
        for key in chosen:
            self._surveyed[key] = (Destination(0, share.split),)

    def _cut_from_end(self, key: int, length: int, split: str, wanted: int, observer: Observer) -> None:
        """Give `split` the last `wanted` characters or ids that a document still has in training."""
        earlier_cuts = self._surveyed[key][1:]
        end = earlier_cuts[0].start if earlier_cuts else length
        if self._may_cut and end > wanted:
            self._surveyed[key] = (*_ALL_TRAIN, Destination(end - wanted, split), *earlier_cuts)
            observer.note(f"no whole document can be spared, so the {split} split is cut from the end of one.")
        else:
            observer.note(f"the corpus is too short to have a {split} split.")

    def route(self, parts: Iterable[DocumentPart], here: Cursor) -> Iterator[tuple[str, DocumentPart]]:
        """Yield each part with the name of its split. What later documents depend on is kept in `here`."""
        if not self._shares:
            yield from (("train", part) for part in parts)
            return
        capped_splits = {share.split for share in self._shares if share.capped}
        remembered = {key: (Destination(0, split),) for key, split in here.capped_documents.items()} | self._surveyed
        route = _ALL_TRAIN
        offset = 0  # of the part in its document
        for part in parts:
            if offset == 0:
                key = _hash_of(part)
                seen, held = here.training_length, here.capped_length
                route = remembered.get(key) or self._draw(key, len(part.content), seen, held, len(remembered))
                if route[0].split in capped_splits:
                    remembered[key] = route  # the odds fall as the corpus goes on, and a duplicate must still follow
                    here.capped_documents[key] = route[0].split
                    here.capped_length += len(part.content)
            here.training_length += len(part.content)
            while len(route) > 1 and route[1].start < offset + len(part.content):  # the split changes in this part
                cut = _break_before(part.content, route[1].start - offset)
                yield route[0].split, part._replace(content=part.content[:cut], last=True)
                part = part._replace(content=part.content[cut:])
                offset += cut
                route = route[1:]
            yield route[0].split, part
            offset = 0 if part.last else offset + len(part.content)

    def _draw(self, key: int, length: int, seen: int, held: int, n_remembered: int) -> Route:
        """Route a document that was not surveyed. Its hash is a point in [0, 1), where each share has a stretch."""
        position = key / 2**64
        for share in self._shares:
            if 0 <= position < share.fraction:
                has_room = held + length <= CAP_LENGTH and n_remembered < CAP_DOCUMENTS and length < PART_LENGTH
                survives_thinning = position * seen < share.fraction * THINNING_LENGTH
                if not share.capped or (has_room and survives_thinning):
                    return (Destination(0, share.split),)
            position -= share.fraction
        return _ALL_TRAIN


def _target(share: HeldOutShare, lengths: dict[int, int]) -> float:
    total = sum(lengths.values())
    return share.fraction * (min(total, THINNING_LENGTH) if share.capped else total)


def _choose(keys: list[int], lengths: dict[int, int], target: float) -> list[int]:
    """Choose documents whose lengths add up to about `target`, or else the shortest."""
    chosen = []
    held = 0
    for key in keys:
        comes_closer = held + lengths[key] / 2 <= target
        if comes_closer and held + lengths[key] <= 1.25 * target:
            chosen.append(key)
            held += lengths[key]
    return chosen or [min(keys, key=lambda key: lengths[key])]


def _survey(parts: Iterable[DocumentPart]) -> dict[int, int]:
    """Measure the first distinct documents. Returns the length of each, by its hash."""
    lengths: dict[int, int] = {}
    key = 0
    length = 0
    for part in parts:
        if length == 0:
            key = _hash_of(part)
        length += len(part.content)
        if part.last:
            lengths.setdefault(key, length)
            length = 0
            if len(lengths) == SURVEYED_DOCUMENTS:
                break
    return lengths


def _hash_of(first_part: DocumentPart) -> int:
    """Hash a document, by as much of it as its first part is sure to hold."""
    start = first_part.content[:PART_LENGTH]
    return xxhash.xxh3_64_intdigest(start.encode() if isinstance(start, str) else start.tobytes())


def _break_before(content: str | np.ndarray, offset: int) -> int:
    """Find the start of a line or a word shortly before `offset`. If there is none, return `offset`."""
    if isinstance(content, str):
        for mark in "\n ":
            found = content.rfind(mark, offset - min(offset // 20, 1000), offset)
            if found > 0:
                return found + 1
    return offset
