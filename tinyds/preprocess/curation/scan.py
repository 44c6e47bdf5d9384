"""Reads each document once, applies the filters, and spills to disk all else that a verdict will need."""

import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash
from pydantic import BaseModel

from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.preprocess.curation.contamination import PhraseSearch
from tinyds.preprocess.curation.duplicates import EXACT, NEAR, Spill, save_sketches
from tinyds.preprocess.curation.filters import Filtering
from tinyds.preprocess.curation.minhash import MinHasher
from tinyds.preprocess.curation.texts import count_facets, facets_of, identity_of, text_of
from tinyds.preprocess.documents import Document, InputGroup
from tinyds.preprocess.stages.holdout import routing_key
from tinyds.preprocess.workers import Workers, Worksite

SPILL_DOCUMENTS = 1 << 18
ROW = np.dtype(
    [
        ("input", "<i8"),  # among its split's
        ("number", "<i8"),  # of its place
        ("routing_key", "<u8"),
        ("first_length", "<i8"),  # of its first part
        ("length", "<i8"),
        ("filter", "<i8"),  # the first that removed it, counted from 1, or else 0
    ]
)


class GroupScan(BaseModel):
    spills: dict[str, int] = {}  # how many documents each has
    units: dict[int, str] = {}  # by input: what its places are counted in, such as lines
    seen: set[str] = set()  # as in the cursor
    rows_are_documents: dict[str, bool] = {}  # likewise
    limit_left: int | None = None


class ScannedGroup(NamedTuple):
    group: InputGroup
    first: int  # the number of its first document
    spills: list[Spill]
    found: GroupScan

    @property
    def end(self) -> int:
        return self.first + sum(spill.documents for spill in self.spills)


def scan(workers: Workers, groups: list[InputGroup]) -> list[ScannedGroup]:
    """Scan the groups, and number their documents. Held-out ones come first, so that they are never the copies."""
    held_out = [group for group in groups if group.split != "train"]
    training = [group for group in groups if group.split == "train"]
    scanned = []
    documents = 0
    rows_are_documents: dict[str, bool] = {}
    for group, found in _scans(workers, held_out, training):
        if group.split == "train":
            _check_rows_of_ids(found, rows_are_documents)
        first = documents
        spills = []
        for name, count in found.spills.items():
            spills.append(Spill(name, documents, count))
            documents += count
        scanned.append(ScannedGroup(group, first, spills, found))
    for each in scanned[: len(held_out)]:  # last, as in one pass
        _check_rows_of_ids(each.found, rows_are_documents)
    return scanned


def _check_rows_of_ids(found: GroupScan, so_far: dict[str, bool]) -> None:
    """The first group that has rows of a source decides for the others."""
    for source, are_documents in found.rows_are_documents.items():
        if not so_far.setdefault(source, are_documents):
            raise _packed_already(source)


def _packed_already(name: str) -> UserError:
    return UserError(
        f"{name} holds ids that are packed already, whose documents cannot be curated or shared among workers. Give "
        f"its text, or leave out {option('dedup')}, {option('filter')}, {option('decontaminate')} and "
        f"{option('scheduler')}."
    )


def _scans(
    workers: Workers, held_out: list[InputGroup], training: list[InputGroup]
) -> Iterator[tuple[InputGroup, GroupScan]]:
    limit = workers.site.settings.limit
    together = held_out if limit else held_out + training
    yield from zip(together, workers.each_group(scan_group, together, GroupScan), strict=True)
    for group in training:
        if not limit or limit < 0:
            return
        group = group._replace(limit=limit)  # where it falls is known only once the earlier groups are read
        (found,) = workers.each_group(scan_group, [group], GroupScan)
        yield group, found
        limit = limit if found.limit_left is None else found.limit_left


def scan_group(site: Worksite, group: InputGroup) -> GroupScan:
    context = site.pipeline.new_context()
    found = GroupScan()
    scanner = _Scanner(site, group.split)

    def spill() -> None:
        name = f"scan-{group.name}-{len(found.spills)}"
        found.spills[name] = scanner.save(name)

    for part in site.pipeline.documents_of(group, context):
        if part.packed:
            raise _packed_already(part.place.name)
        scanner.add(part, context.cursor.input)
        found.units[context.cursor.input] = part.place.unit
        if part.last and scanner.documents == SPILL_DOCUMENTS:
            spill()
            scanner = _Scanner(site, group.split)
    if scanner.documents:
        spill()
    found.seen = context.cursor.seen
    found.rows_are_documents = context.cursor.rows_are_documents
    found.limit_left = context.cursor.stages.get("Limit", {}).get("remaining")
    return found


class _Scanner:
    """Gathers the numbers of one spill's documents."""

    def __init__(self, site: Worksite, split: str) -> None:
        settings, criteria = site.settings, site.criteria
        self._workspace = site.workspace
        self._vocabulary = site.pipeline.vocabulary
        self._filtering = Filtering(criteria.filters) if criteria.filters and split == "train" else None
        self._search = PhraseSearch(criteria.phrases) if criteria.phrases and split == "train" else None
        self._hashers = [MinHasher() for _ in range(count_facets(settings))] if settings.dedup == "near" else []
        self._needs_hashes = bool(settings.dedup or criteria.phrases)
        self._rows = array.array("Q")  # the fields of ROW, one document after another
        self._hashes = bytearray()
        self._hash = xxhash.xxh3_128()
        self.documents = 0

    def add(self, part: Document, input_number: int) -> None:
        rows = self._rows
        if part.first:
            self.documents += 1
            rows.extend((input_number, part.place.number, routing_key(part), len(part.content), 0, 0))
        rows[-2] += len(part.content)
        if self._needs_hashes:
            self._hash.update(identity_of(part))
            if part.last:
                self._hashes += self._hash.digest()
                self._hash.reset()
        if self._filtering or self._search or self._hashers:
            self._add_text(part, text_of(part, self._vocabulary))

    def _add_text(self, part: Document, text: str) -> None:
        rows, row = self._rows, self.documents - 1
        if self._filtering and not rows[-1]:
            number = self._filtering.first_to_object(part, text)
            rows[-1] = 0 if number is None else number + 1
        if self._search and not rows[-1]:
            self._search.add(row, text)
        if self._hashers:
            for hasher, facet in zip(self._hashers, facets_of(part, text, self._vocabulary), strict=True):
                hasher.add(row, "" if rows[-1] else facet)

    def save(self, name: str) -> int:
        """Write the spill's files, and return how many documents it has."""
        workspace = self._workspace
        workspace.save(f"{name}.rows", np.frombuffer(self._rows, ROW))
        if self._needs_hashes:
            save_sketches(workspace, name, EXACT, np.frombuffer(self._hashes, np.uint8).reshape(self.documents, 1, -1))
        if self._hashers:
            save_sketches(workspace, name, NEAR, np.stack([hasher.signatures() for hasher in self._hashers], axis=1))
        if self._search:
            workspace.save(f"{name}.hits", self._search.hits())
        return self.documents
