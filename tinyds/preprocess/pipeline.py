"""Reads all the inputs, through the stages, as one repeatable stream of documents.

Prep makes several passes: stages may look at the first documents, a new tokenizer learns from the training text, and
then everything is packed.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.preprocess.documents import Cursor, Document, Documents, Input, InputGroup, ReadContext
from tinyds.preprocess.settings import HELD_OUT, PrepSettings
from tinyds.tokenization.vocabulary import Vocabulary

SPLITS = ("train", *HELD_OUT)  # in the order in which they are read
# What a worker lists of each document that it reads, or of each part of a long one.
PART = np.dtype([("input", "<i8"), ("repeat_key", "<u8"), ("length", "<i8"), ("last", "<i8"), ("is_text", "<i8")])


class Stage(ABC):
    """Maps documents to documents. Each pass makes a new one, which keeps all that it remembers in `memory`."""

    def __init__(self, context: ReadContext, prepared: Any) -> None:
        self.context = context
        self.prepared = prepared

    @classmethod
    def is_wanted(cls, settings: PrepSettings) -> bool:
        return True

    @classmethod
    def prepare(cls, upstream: "Pipeline") -> Any:
        """Work out, once for a job, what every pass is given as `prepared`. `upstream` has the earlier stages."""
        return None

    @abstractmethod
    def apply(self, documents: Documents, split: str) -> Documents:
        """Yield what is left of the documents of one split's inputs. A pass calls this for each split in turn."""

    def finish(self) -> None:  # noqa: B027 (most have nothing to add)
        """Judge the whole corpus, at the end of the pass that packs it."""

    @property
    def memory(self) -> dict[str, Any]:
        """A place for JSON values that are saved with the pass's cursor."""
        return self.context.cursor.stages.setdefault(type(self).__name__, {})


class Check(Stage):
    """A stage that changes nothing. It sees the documents only as they are read for packing, and may refuse them."""

    def __init__(self, context: ReadContext, vocabulary: Vocabulary) -> None:
        """`vocabulary` is the one that will encode the documents, whether it was named or trained."""
        super().__init__(context, vocabulary)
        self.vocabulary = vocabulary

    @abstractmethod
    def see(self, document: Document) -> None: ...

    def see_listed(self, name: str, parts: np.ndarray, read: Callable[[], Documents]) -> None:
        """As `see`, for a whole input that a worker has read and listed. `read` reads it here, which is slow.

        A check that judges each input by itself runs on the worker instead.
        """

    def finish_input(self) -> None:
        """Judge the input that has just ended. This may be called again before there is another."""

    def apply(self, documents: Documents, split: str) -> Documents:
        name = None
        for document in documents:
            if document.place.name != name:
                name = document.place.name
                self.finish_input()
            self.see(document)
            yield document
        self.finish_input()


class Pipeline:
    def __init__(
        self,
        inputs: dict[str, list[Input]],
        settings: PrepSettings,
        observer: Observer,
        vocabulary: Vocabulary | None,
    ) -> None:
        """`vocabulary` is the existing tokenizer that the user named, if any: token ids can be read only with one."""
        self.inputs = inputs
        self.settings = settings
        self.observer = observer
        self.vocabulary = vocabulary
        self._outlines: dict[Path, Any] = {}
        self.prepared: dict[type[Stage], Any] = {}  # in the stages' order

    def followed_by(self, stages: Iterable[type[Stage]], prepared: Mapping[type[Stage], Any] = {}) -> "Pipeline":
        """A copy with those of these stages that are wanted. Each prepares itself, unless `prepared` has that."""
        longer = copy.copy(self)
        longer.prepared = dict(self.prepared)
        for stage in stages:
            if stage.is_wanted(self.settings):
                longer.prepared[stage] = prepared[stage] if stage in prepared else stage.prepare(longer)
        return longer

    def begin_pass(self, label: str, splits: Iterable[str] = (), start: Cursor | None = None) -> ReadContext:
        """Start a pass with a progress bar. It will read the whole of `splits`."""
        sizes = [item.size for split in splits for item in self.inputs[split]]
        total_bytes = None
        if sizes and None not in sizes and not self.settings.limit:
            total_bytes = sum(size or 0 for size in sizes)
        self.observer.stage(label, total_bytes)
        return self.new_context(start)

    def new_context(self, start: Cursor | None = None) -> ReadContext:
        context = ReadContext(self.settings, self.observer, self.vocabulary, start)
        context.outlines = self._outlines
        return context

    def training_documents(self, context: ReadContext) -> Documents:
        """Return the documents of the training inputs. A stage may have moved some of them to another split."""
        return self._through(self._new_stages(context), "train", context)

    def training_text(self) -> Iterable[str]:
        """Yield the text of the training split alone, for training a tokenizer."""
        for document in self.training_documents(self.begin_pass("Sampling", ["train"])):
            if document.split == "train" and isinstance(document.content, str):
                yield document.content

    def documents(self, context: ReadContext, checks: Sequence[Check]) -> Documents:
        """Yield every split's documents, from where `context` starts. Then the stages judge what was read."""
        stages = [*checks, *self._new_stages(context)]
        for split in self.inputs:
            yield from self._through(stages, split, context)
        for check in checks:
            check.finish_input()  # --limit may have ended the last one early
        for stage in stages:
            stage.finish()

    def documents_of(self, group: InputGroup, context: ReadContext, checks: Sequence[Check] = ()) -> Documents:
        """Yield what the stages leave of some inputs, for a task that reads no others."""
        context.reads_a_group = True
        if group.limit:
            context.cursor.stages["Limit"] = {"remaining": group.limit}
        documents = self._read_inputs(group.split, group.numbers, context)
        for stage in [*checks, *self._new_stages(context)]:
            documents = stage.apply(documents, group.split)
        yield from documents
        for check in checks:
            check.finish_input()

    def _new_stages(self, context: ReadContext) -> list[Stage]:
        return [stage(context, prepared) for stage, prepared in self.prepared.items()]

    def _through(self, stages: Sequence[Stage], split: str, context: ReadContext) -> Documents:
        documents = self.read(split, context)
        for stage in stages:
            documents = stage.apply(documents, split)
        if split == "train" and context.saved_cursors.start is None:
            return _requiring_training_text(documents)
        return documents

    def read(self, split: str, context: ReadContext) -> Documents:
        """Yield the documents of one split's inputs as the readers give them, from where the pass has got to."""
        start = context.saved_cursors.start
        has_documents = start is not None and SPLITS.index(split) <= SPLITS.index(start.split)
        for document in self._read_inputs(split, range(len(self.inputs[split])), context):
            has_documents = True
            yield document
        if not has_documents:
            raise self.no_documents(split, context.cursor)

    def _read_inputs(self, split: str, numbers: range, context: ReadContext) -> Documents:
        cursor = context.cursor
        for number in numbers:
            position, reached = (SPLITS.index(split), number), (SPLITS.index(cursor.split), cursor.input)
            if position < reached:
                continue
            if position > reached:
                cursor.begin_input(split, number)
            for document in self.inputs[split][number].read(context):
                document.split = split
                yield document

    def no_documents(self, split: str, cursor: Cursor) -> UserError:
        names = ", ".join(item.name for item in self.inputs[split][:3]) or f"--{split}"
        skipped = "".join(f"; {kind}s skipped: {n:,}" for kind, n in cursor.skipped.items())
        return UserError(
            f"no documents in {names} for the {split} split{skipped}. Check the source, and "
            f"{option('text_column')} or {option('encoding')}."
        )


def _requiring_training_text(documents: Documents) -> Documents:
    for document in documents:
        yield document
        if document.split == "train":
            yield from documents
            return
    raise all_held_out()


def all_held_out() -> UserError:
    return UserError(
        "nothing is left to train on: the documents of the training sources are all held out too. Give "
        f"{option('validation')} and {option('test')} other documents, or a fraction such as 0.05."
    )
