"""Reads all the inputs as one repeatable stream of documents, each with its split."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.preprocess.checks.result import ResultCheck
from tinyds.preprocess.cursor import Cursor, Cursors
from tinyds.preprocess.documents import DocumentPart, Input, ReadContext
from tinyds.preprocess.overlap import HeldOutDocuments, RoutedPart
from tinyds.preprocess.settings import HELD_OUT, PrepSettings
from tinyds.preprocess.splits import DEFAULT_FRACTION, HeldOutShare, Holdout
from tinyds.tokenization.vocabulary import Vocabulary

Reader = Callable[[Input], Iterator[DocumentPart]]
_ORDER = ("train", *HELD_OUT)  # in which the splits are read


class DocumentStream:
    """The documents of every input. Creating it reads the first of them, to plan the held-out splits.

    `vocabulary` is the existing tokenizer that the user named, if any: token ids can be read only with one.
    """

    def __init__(
        self, inputs: dict[str, list[Input]], settings: PrepSettings, observer: Observer, vocabulary: Vocabulary | None
    ) -> None:
        self._inputs = inputs
        self._settings = settings
        self._observer = observer
        self._vocabulary = vocabulary
        self.skipped: dict[str, int] = {}
        self.removed: dict[str, int] = {}
        self._rows_are_documents: dict[str, bool] = {}  # as the training sources decide it
        self._removed_from = self._held_out_documents()
        shares = self._held_out_shares()
        carved_out = {share.split for share in shares}
        self.split_names = [split for split in ("train", *HELD_OUT) if split in inputs or split in carved_out]
        context = self._begin_pass("Surveying", [])
        surveyed = self._read_without_held_out("train", context)
        self._holdout = Holdout(shares, surveyed, observer, may_cut=not settings.chat)
        self.is_mended = self._holdout.is_mended  # as in Cursor, as far as is known yet

    def training_text(self) -> Iterator[str]:
        """Yield the text of the training split alone, for training a tokenizer."""
        context = self._begin_pass("Sampling", ["train"])
        for split, part in self._routed("train", context):
            if split == "train" and isinstance(part.content, str):
                yield part.content

    def parts(self, vocabulary: Vocabulary, cursors: Cursors) -> Iterator[RoutedPart]:
        """Yield every document, or part of a long one, with the name of its split. Then report on what was read.

        `vocabulary` is the one that will encode them, whether it was named or trained. The pass begins where
        `cursors` start, and leaves new ones there.
        """
        context = self._begin_pass("Packing", list(self._inputs))
        context.go_on_from(cursors)
        check = ResultCheck(vocabulary, context)
        for split in self._inputs:
            yield from self._routed(split, context, check.watch)
        self.skipped = dict(context.skipped)
        self.removed = cursors.here.removed
        self.is_mended |= cursors.here.is_mended
        check.report()

    def _routed(self, split: str, context: ReadContext, reader: Reader | None = None) -> Iterator[RoutedPart]:
        """Return what is kept of one split's inputs. Each part comes with the split that it ends up in."""
        parts = self._read_without_held_out(split, context, reader)
        routed: Iterator[RoutedPart] = ((split, part) for part in parts)
        if split == "train":
            routed = self._holdout.route(parts, context.cursors.here)
        if split in self._removed_from:
            routed = self._removed_from[split].removed_from_streams(routed, context.cursors)
        if split == "train" and split in self._removed_from and context.cursors.start is None:
            routed = _requiring_training_text(routed)
        return routed

    def _read_without_held_out(
        self, split: str, context: ReadContext, reader: Reader | None = None
    ) -> Iterator[DocumentPart]:
        parts = self._read(split, context, reader)
        if split in self._removed_from:
            return self._removed_from[split].removed_from(parts, context.cursors)
        return parts

    def _held_out_documents(self) -> dict[str, HeldOutDocuments]:
        """Read the held-out sources, and return what must be removed from each split. Test loses nothing."""
        given = [split for split in HELD_OUT if split in self._inputs]
        if not given:
            return {}

        def documents_of(splits: list[str], reason: str) -> HeldOutDocuments:
            return HeldOutDocuments(partial(self._read_held_out, splits), self._vocabulary, reason)

        context = self._begin_pass("Reading the held-out sources", [])
        first = next(self._read("train", context))
        self._rows_are_documents = context.rows_are_documents
        removed_from = {"train": documents_of(given, "held_out")}
        removed_from["train"].hashes(of_text=isinstance(first.content, str))
        if len(given) == 2:
            test = documents_of(["test"], "in_test")
            if test.holds_all(documents_of(["validation"], "")):
                problem = "every validation document is in the test split too"
                context.refuse(
                    "same-held-out", problem, f"Give each its own source, or pass {option('test')} 0 for none"
                )
            else:
                removed_from["validation"] = test
        return removed_from

    def _read_held_out(self, splits: list[str]) -> Iterator[DocumentPart]:
        context = self._context()
        context.rows_are_documents.update(self._rows_are_documents)
        for split in splits:
            yield from self._read(split, context)

    def _held_out_shares(self) -> list[HeldOutShare]:
        """The splits that are to be taken out of the training text."""
        shares = []
        for split in HELD_OUT:
            asked = getattr(self._settings, split)
            if isinstance(asked, float) and asked > 0:
                shares.append(HeldOutShare(split, asked))
        if self._settings.validation is None and "validation" not in self._inputs:
            shares.append(HeldOutShare("validation", DEFAULT_FRACTION, capped=True))
        return shares

    def _begin_pass(self, label: str, splits: list[str]) -> ReadContext:
        """Start a pass that will read the whole of `splits`."""
        sizes = [item.size for split in splits for item in self._inputs[split]]
        total_bytes = None
        if sizes and None not in sizes and not self._settings.limit:
            total_bytes = sum(size or 0 for size in sizes)
        self._observer.stage(label, total_bytes)
        return self._context()

    def _context(self) -> ReadContext:
        if self._vocabulary is None:
            return ReadContext(self._settings, self._observer, None)
        return ReadContext(self._settings, self._observer, self._vocabulary.size, self._vocabulary.eos_id)

    def _read(self, split: str, context: ReadContext, reader: Reader | None = None) -> Iterator[DocumentPart]:
        """Yield the documents of one split's inputs. `reader` stands in for each input's own `read`."""
        read = reader or (lambda item: item.read(context))
        inputs = self._unread_inputs(split, context.cursors.here)
        parts: Iterator[DocumentPart] = (part for item in inputs for part in read(item))
        if split == "train" and self._settings.limit:
            parts = self._first_documents(self._settings.limit, parts, context.cursors.here)
        start = context.cursors.start
        empty = start is None or _ORDER.index(split) > _ORDER.index(start.split)
        for part in parts:
            empty = False
            yield part
        if empty:
            names = ", ".join(item.name for item in self._inputs[split][:3]) or f"--{split}"
            skipped = "".join(f"; {kind}s skipped: {n:,}" for kind, n in context.skipped.items())
            raise UserError(
                f"no documents in {names} for the {split} split{skipped}. Check the source, and "
                f"{option('text_column')} or {option('encoding')}."
            )

    def _unread_inputs(self, split: str, here: Cursor) -> Iterator[Input]:
        """Yield a split's inputs from the one that the pass has reached, and keep its place up to date."""
        for number, item in enumerate(self._inputs[split]):
            ahead, reached = (_ORDER.index(split), number), (_ORDER.index(here.split), here.input)
            if ahead > reached:
                here.begin_input(split, number)
            if ahead >= reached:
                yield item

    def _first_documents(self, limit: int, parts: Iterator[DocumentPart], here: Cursor) -> Iterator[DocumentPart]:
        """Stop after `limit` documents. In packed ids, each EOS ends one."""
        remaining = limit - here.towards_limit
        for part in parts:
            if part.packed and self._vocabulary:
                ends = np.flatnonzero(part.content == self._vocabulary.eos_id)
                if len(ends) >= remaining:
                    part = DocumentPart(part.content[: ends[remaining - 1] + 1], packed=True)
                remaining -= len(ends)
            elif part.last:
                remaining -= 1
            here.towards_limit = limit - remaining
            yield part
            if remaining <= 0:
                return


def _requiring_training_text(routed: Iterator[RoutedPart]) -> Iterator[RoutedPart]:
    for split, part in routed:
        yield split, part
        if split == "train":
            yield from routed
            return
    raise UserError(
        "nothing is left to train on: the documents of the training sources are all held out too. Give "
        f"{option('validation')} and {option('test')} other documents, or a fraction such as 0.05."
    )
