"""Judges the scanned documents: first by the filters, then for contamination, then as exact and near copies."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.formatting import counted
from tinyds.data.manifest import CONTAMINATED, EXAMPLES_KEPT, digest
from tinyds.preprocess.curation.contamination import COMMON_DOCUMENTS, PhraseIndex
from tinyds.preprocess.curation.duplicates import EXACT, NEAR, KeyRange, Likeness, find_copies, hashes_in, key_ranges
from tinyds.preprocess.curation.scan import ScannedGroup
from tinyds.preprocess.documents import Place
from tinyds.preprocess.stages.curate import VERDICTS, Verdicts
from tinyds.preprocess.workers import Workers, Worksite
from tinyds.storage.urls import location_of

_COUNTED_AT_ONCE = 1 << 22


class Judgement(NamedTuple):
    verdicts: Verdicts
    version: str  # a digest of them


def judge(workers: Workers, scanned: list[ScannedGroup]) -> Judgement:
    """Raises if no training document is left."""
    site = workers.site
    judging = _Judging(workers, scanned)
    judging.apply_filters()
    if site.criteria.phrases:
        judging.remove_contaminated(site.criteria.phrases)
    if site.settings.dedup:
        site.pipeline.observer.stage("Finding copies")
        judging.remove_copies(EXACT)
    if site.settings.dedup == "near":
        judging.remove_copies(NEAR)
    judging.check_what_is_left()
    if held_out := [split for split in site.pipeline.inputs if split != "train"]:
        site.pipeline.observer.note(f"only training documents are curated, not the source of {' or '.join(held_out)}.")
    site.workspace.save(VERDICTS, judging.codes)
    verdicts = Verdicts(site.workspace, judging.reasons, judging.details, judging.first, len(judging.codes))
    return Judgement(verdicts, digest([judging.reasons, hashlib.sha256(judging.codes.data).hexdigest()]))


def _find_copies(site: Worksite, task: KeyRange) -> tuple[np.ndarray, np.ndarray]:
    return find_copies(site.workspace, task)


class _Judging:
    def __init__(self, workers: Workers, scanned: list[ScannedGroup]) -> None:
        self._workers = workers
        self._workspace = workers.site.workspace
        self._observer = workers.site.pipeline.observer
        self._scanned = scanned
        training = [each for each in scanned if each.group.split == "train"]
        self._training_spills = [spill for each in training for spill in each.spills]
        self.first = training[0].first  # the documents before it are held out, and stay
        filters = [each.reason for each in workers.site.criteria.filters]
        self.reasons = ["", *filters, CONTAMINATED, EXACT.reason, NEAR.reason]
        self.codes = np.zeros(scanned[-1].end, np.uint8)  # for each document, an index into the reasons
        self.details: dict[int, str] = {}  # of the first documents that were removed for each reason

    def apply_filters(self) -> None:
        for spill in self._training_spills if self._workers.site.criteria.filters else ():
            filters = self._workspace.load(f"{spill.name}.rows")["filter"]
            self.codes[spill.first : spill.first + spill.documents] = filters

    def remove_contaminated(self, index: PhraseIndex) -> None:
        def hits_by_spill() -> Iterator[np.ndarray]:
            for spill in self._training_spills:
                hits = self._workspace.load(f"{spill.name}.hits")
                yield hits[self.codes[spill.first + hits["row"].astype(np.int64)] == 0]

        is_common = index.common_phrases(
            (hits["phrase"], hashes_in(self._workspace, spill)[hits["row"]])
            for spill, hits in zip(self._training_spills, hits_by_spill(), strict=True)
        )
        spared = 0
        examples: dict[int, str] = {}
        for spill, hits in zip(self._training_spills, hits_by_spill(), strict=True):
            convicting = index.convicting(hits, is_common)
            rows, firsts = np.unique(convicting["row"], return_index=True)
            documents = spill.first + rows.astype(np.int64)
            self.codes[documents] = self.reasons.index(CONTAMINATED)
            spared += len(np.unique(hits["row"])) - len(rows)
            wanted = EXAMPLES_KEPT - len(examples)
            for document, phrase in zip(documents[:wanted].tolist(), convicting["phrase"][firsts], strict=False):
                examples[document] = f"shares a phrase with {index.place_of(phrase)}"
        self.details |= examples
        if spared:
            self._observer.note(
                f"kept {counted(spared, 'document')} whose only likeness to a task's item is a common phrase, which "
                f"over {COMMON_DOCUMENTS} documents have."
            )

    def remove_copies(self, likeness: Likeness) -> None:
        so_far = f"verdicts-before-{likeness.reason}"
        self._workspace.save(so_far, self.codes)
        spills = [spill for each in self._scanned for spill in each.spills]
        examples: dict[int, int] = {}
        for copies, originals in self._workers.map(_find_copies, key_ranges(likeness, spills, so_far)):
            in_training = copies >= self.first
            copies, originals = copies[in_training], originals[in_training]
            self.codes[copies] = self.reasons.index(likeness.reason)
            for copy, original in zip(copies[:EXAMPLES_KEPT].tolist(), originals.tolist()[:EXAMPLES_KEPT], strict=True):
                examples[copy] = min(original, examples.get(copy, original))
        for copy in sorted(examples)[:EXAMPLES_KEPT]:
            self.details[copy] = f"is a copy of {self._place_of(examples[copy])}"

    def _place_of(self, document: int) -> Place:
        scanned = next(each for each in self._scanned if document < each.end)
        spill = next(spill for spill in scanned.spills if document < spill.first + spill.documents)
        row = self._workspace.load(f"{spill.name}.rows")[document - spill.first]
        name = self._workers.site.pipeline.inputs[scanned.group.split][row["input"]].name
        return Place(location_of(name), scanned.found.units[int(row["input"])], int(row["number"]))

    def check_what_is_left(self) -> None:
        counts = np.zeros(len(self.reasons), np.int64)
        for start in range(self.first, len(self.codes), _COUNTED_AT_ONCE):
            counts += np.bincount(self.codes[start : start + _COUNTED_AT_ONCE], minlength=len(counts))
        kept, *removed = counts.tolist()
        listed = ", ".join(f"{n:,} as {reason}" for reason, n in zip(self.reasons[1:], removed, strict=True) if n)
        if sum(removed) and not kept:
            self._workspace.delete()  # the remedy may be in a file that a filter reads, which makes no new job
            raise UserError(f"nothing is left to train on: every document was removed ({listed}).")
        if sum(removed) > kept:
            total = kept + sum(removed)
            self._observer.warn(
                f"most of the input is removed: {sum(removed):,} of {total:,} documents ({listed}). "
                "`tinyds inspect` on the packed folder shows examples."
            )
