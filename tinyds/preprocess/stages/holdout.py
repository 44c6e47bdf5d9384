"""Holds documents out of the training text. A document's text alone decides, so duplicates stay together.

The first documents are surveyed and shared out exactly, which is what gives a small corpus its splits. Each later
one goes where its hash falls.
"""

import dataclasses
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tinyds.preprocess.documents import PART_LENGTH, Document, Documents
from tinyds.preprocess.pipeline import Pipeline, Stage
from tinyds.preprocess.settings import HELD_OUT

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
_ALL_VALIDATION: Route = (Destination(0, "validation"),)


@dataclass(frozen=True)
class HeldOutShare:
    """A fraction of the training text that is to become another split."""

    split: str
    fraction: float
    capped: bool = False  # the default validation split, which stops growing with the corpus


class Allotment:
    """The splits of the first documents, which are shared out exactly."""

    def __init__(self, upstream: Pipeline) -> None:
        self.notes: list[str] = []
        self._may_cut = (
            not upstream.settings.packs_conversations
        )  # a corpus that has no document to spare gives the end of one
        self.shares = _shares_asked_for(upstream)
        self.spares_outsized = False  # whether some documents were too long to count towards a share
        lengths = _survey(upstream.training_documents(upstream.begin_pass("Surveying"))) if self.shares else {}
        self.routes = dict.fromkeys(lengths, _ALL_TRAIN)  # by the document's hash
        for share in self.shares:
            self._allot(share, lengths)

    def _allot(self, share: HeldOutShare, lengths: dict[int, int]) -> None:
        """Give a split whole documents, up to about its share. Failing that, give it the end of the longest."""
        in_training = [key for key in sorted(lengths) if self.routes[key][0].split == "train"]
        if not in_training:
            return
        longest = max(in_training, key=lambda key: lengths[key])
        spare = [key for key in in_training if key != longest]
        if share.capped:
            spare = [key for key in spare if lengths[key] <= CAP_LENGTH]
        if not spare:
            wanted = max(2, round(_target(share, lengths)))
            self._cut_from_end(longest, lengths[longest], share.split, wanted)
            return

        chosen = _choose(spare, lengths, _target(share, lengths))
        # A share of a few huge documents, which stay in training, would be paid for with most of the others.
        longest_usual = _OUTSIZED * statistics.median(lengths.values())
        usual = {key: length for key, length in lengths.items() if length <= longest_usual}
        slack = 10 if self._may_cut else 0  # a few notes beside a novel make a better split than one does
        takes_too_many = len(chosen) > 2 * share.fraction * len(lengths) + slack
        if takes_too_many and 2 * sum(usual.values()) < sum(lengths.values()):
            chosen = _choose(spare, lengths, _target(share, usual))
            self.spares_outsized = True
        for key in chosen:
            self.routes[key] = (Destination(0, share.split),)

    def _cut_from_end(self, key: int, length: int, split: str, wanted: int) -> None:
        """Give `split` the last `wanted` characters or ids that a document still has in training."""
        earlier_cuts = self.routes[key][1:]
        end = earlier_cuts[0].start if earlier_cuts else length
        if self._may_cut and end > wanted:
            self.routes[key] = (*_ALL_TRAIN, Destination(end - wanted, split), *earlier_cuts)
            self.notes.append(f"no whole document can be spared, so the {split} split is cut from the end of one.")
        else:
            self.notes.append(f"the corpus is too short to have a {split} split.")


class Holdout(Stage):
    """Moves documents from the training split to those that were asked for as fractions."""

    prepared: Allotment

    @classmethod
    def prepare(cls, upstream: Pipeline) -> Allotment:
        allotment = Allotment(upstream)
        for note in allotment.notes:
            upstream.observer.note(note)
        return allotment

    def apply(self, documents: Documents, split: str) -> Documents:
        return self._routed(documents) if split == "train" and self.prepared.shares else documents

    def _routed(self, documents: Documents) -> Documents:
        memory = self.memory
        router = Router(self.prepared, memory)
        route = _ALL_TRAIN
        offset = 0  # of the part in its document
        for part in documents:
            length = len(part.content)
            if part.first:
                route = router.route(routing_key(part), length)
                offset = 0
            memory["seen_length"] += length
            while len(route) > 1 and route[1].start < offset + len(part.content):  # the split changes in this part
                cut = _break_before(part.content, route[1].start - offset)
                yield dataclasses.replace(part, content=part.content[:cut], last=True, split=route[0].split)
                part.content = part.content[cut:]
                part.first = True
                offset += cut
                route = route[1:]
            part.split = route[0].split
            offset += len(part.content)
            yield part


class Router:
    """Gives each document its splits in turn. The default validation split depends on all the documents before."""

    def __init__(self, allotment: Allotment, memory: dict[str, Any]) -> None:
        """The caller adds each document's length to `memory["seen_length"]`."""
        self._allotment = allotment
        self._memory = memory
        memory.setdefault("seen_length", 0)
        memory.setdefault("capped_length", 0)
        memory.setdefault("capped_keys", [])  # the hashes of the default validation split's documents
        self._is_capped = any(share.capped for share in allotment.shares)
        self._remembered = dict.fromkeys(memory["capped_keys"], _ALL_VALIDATION) | allotment.routes

    def route(self, key: int, length: int) -> Route:
        """`length` is that of the document's first part."""
        memory, remembered = self._memory, self._remembered
        seen, held = memory["seen_length"], memory["capped_length"]
        route = remembered.get(key) or self._draw(key, length, seen, held, len(remembered))
        if self._is_capped and route[0].split == "validation":
            memory["capped_length"] += length
            if key not in remembered:  # the odds fall as the corpus goes on, and a duplicate must still follow
                remembered[key] = route
                memory["capped_keys"].append(key)
        return route

    def capped_keys_among(self, keys: np.ndarray, first_lengths: np.ndarray, lengths: np.ndarray) -> list[int]:
        """Route many documents, and return the keys of those that the default validation split takes."""
        if not self._is_capped:
            return []
        memory = self._memory
        seen = memory["seen_length"] + np.append(0, np.cumsum(lengths))
        in_a_share = keys / 2**64 < 1.001 * sum(share.fraction for share in self._allotment.shares)  # for rounding
        candidates = np.flatnonzero(in_a_share | np.isin(keys, np.fromiter(self._allotment.routes, np.uint64)))
        taken = set()
        for number in candidates.tolist():
            memory["seen_length"] = int(seen[number])
            if self.route(int(keys[number]), int(first_lengths[number])) == _ALL_VALIDATION:
                taken.add(int(keys[number]))
        memory["seen_length"] = int(seen[-1])
        return sorted(taken)

    def _draw(self, key: int, length: int, seen: int, held: int, n_remembered: int) -> Route:
        """Route a document that was not surveyed. Its hash is a point in [0, 1), where each share has a stretch."""
        position = key / 2**64
        for share in self._allotment.shares:
            if 0 <= position < share.fraction:
                has_room = held + length <= CAP_LENGTH and n_remembered < CAP_DOCUMENTS and length < PART_LENGTH
                survives_thinning = position * seen < share.fraction * THINNING_LENGTH
                if not share.capped or (has_room and survives_thinning):
                    return (Destination(0, share.split),)
            position -= share.fraction
        return _ALL_TRAIN


def memory_that_holds_out(capped_keys: list[int]) -> dict[str, Any]:
    """A memory with which the default validation split takes these documents, and has no room for any other."""
    return {"capped_keys": capped_keys, "capped_length": CAP_LENGTH}


def _shares_asked_for(pipeline: Pipeline) -> list[HeldOutShare]:
    shares = []
    for split in HELD_OUT:
        asked = getattr(pipeline.settings, split)
        if isinstance(asked, float) and asked > 0:
            shares.append(HeldOutShare(split, asked))
    if pipeline.settings.validation is None and "validation" not in pipeline.inputs:
        shares.append(HeldOutShare("validation", DEFAULT_FRACTION, capped=True))
    return shares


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


def _survey(parts: Documents) -> dict[int, int]:
    """Measure the first distinct documents. Returns the length of each, by its hash."""
    lengths: dict[int, int] = {}
    key = 0
    length = 0
    for part in parts:
        if length == 0:
            key = routing_key(part)
        length += len(part.content)
        if part.last:
            lengths.setdefault(key, length)
            length = 0
            if len(lengths) == SURVEYED_DOCUMENTS:
                break
    return lengths


def routing_key(first_part: Document) -> int:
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
