"""What the writer needs of an encoder."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from tinyds.core.observer import Observer
from tinyds.data.manifest import Manifest, Split
from tinyds.preprocess.documents import Documents
from tinyds.preprocess.folder import StagingState
from tinyds.tokenization.vocabulary import Vocabulary


class HasContent(Protocol):
    @property
    def content(self) -> str | np.ndarray: ...


Item = TypeVar("Item", bound=HasContent)


class EncodedBatch(NamedTuple):
    n_items: int
    tokens: dict[str, np.ndarray]  # to append to each split


class Encoder(ABC, Generic[Item]):
    dtype: str
    given_vocabulary: Vocabulary
    split_class: type[Split] = Split
    # A batch ends at either of these. They must never change, because an interrupted prep counts in batches.
    batch_characters: int
    batch_items: int

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """The tokenizer to save, once all is written."""

    @abstractmethod
    def items(self, documents: Documents) -> Iterator[Item]:
        """Turn documents into what is batched. This must be cheap: a resumed prep does it again for what it skips."""

    @abstractmethod
    def encode(self, batches: Iterable[list[Item]], state: StagingState) -> Iterator[EncodedBatch]:
        """Yield each batch's tokens, having added all else that it counts to `state`. They are written at once."""

    @abstractmethod
    def manifest(self, **fields: Any) -> Manifest:
        """Make the manifest, from the fields that every format has."""

    @abstractmethod
    def report_to(self, observer: Observer | None) -> None:
        """Send any messages there from now on."""

    def for_a_worker(self) -> Self:
        """A copy that can be pickled. The worker must call its `report_to`."""
        detached = copy.copy(self)
        detached.report_to(None)
        return detached
