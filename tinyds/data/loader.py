"""Batches of tensors, for training and for evaluation."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tinyds.config.batch import Batch
from tinyds.data.order import SampleOrder
from tinyds.data.packed import Corpus, TokenStream
from tinyds.distributed import World

IGNORED = -100  # a target that is not scored


class MicroBatch(NamedTuple):
    inputs_BT: torch.Tensor
    targets_BT: torch.Tensor
    positions_BT: torch.Tensor | None  # counted from each document's start, when documents are masked

    def to(self, device: torch.device) -> "MicroBatch":
        return MicroBatch._make(None if part is None else part.to(device, non_blocking=True) for part in self)


@dataclass(frozen=True)
class Batcher:
    """Makes micro-batches of one shape, padding them where the windows fall short."""

    rows: int
    seq_len: int
    mask_after: int | None  # the EOS id, when documents are masked
    world: World

    def collate(self, windows: Sequence[np.ndarray]) -> MicroBatch:
        inputs = np.zeros((self.rows, self.seq_len), np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, window in enumerate(windows):
            inputs[row, : len(window) - 1], targets[row, : len(window) - 1] = window[:-1], window[1:]
        positions = None if self.mask_after is None else self._tensor(_positions(inputs, self.mask_after))
        return MicroBatch(self._tensor(inputs), self._tensor(targets), positions)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.world.device.type == "cuda" else tensor

    def covering(self, stream: TokenStream, max_tokens: int | None = None) -> Iterator[MicroBatch]:
        """This rank's part of a split's windows, or of an even spread of them. All ranks get as many batches."""
        available = math.ceil((len(stream) - 1) / self.seq_len)
        wanted = min(available, max(1, max_tokens // self.seq_len)) if max_tokens else available
        for first in range(0, wanted, self.rows * self.world.size):
            mine = range(first + self.world.rank, wanted, self.world.size)[: self.rows]
            windows = [stream.window(number * available // wanted, self.seq_len) for number in mine]
            yield self.collate(windows).to(self.world.device)


def _positions(inputs_BT: np.ndarray, eos_id: int) -> np.ndarray:
    columns = np.arange(inputs_BT.shape[1])
    starts = np.zeros_like(inputs_BT)
    starts[:, 1:] = np.where(inputs_BT[:, :-1] == eos_id, columns[1:], 0)
    return columns - np.maximum.accumulate(starts, axis=1)


class Loader:
    """Each step's micro-batches for this rank, read one step ahead. The step number is its whole state."""

    def __init__(self, corpus: Corpus, batch: Batch, batcher: Batcher, seed: int) -> None:
        self._streams, self._batch, self._batcher = corpus.train, batch, batcher
        self._order = SampleOrder([stream.samples(batcher.seq_len) for stream in corpus.train], corpus.weights, seed)
        self._thread = ThreadPoolExecutor(1, "tinyds-loader", initializer=batcher.world.use_device)
        self._ahead: dict[int, Future[list[MicroBatch]]] = {}

    def micro_batches(self, step: int) -> list[MicroBatch]:
        ready = self._ahead[step].result() if step in self._ahead else self._read(step)
        self._ahead = {step + 1: self._thread.submit(self._read, step + 1)}
        return [micro_batch.to(self._batcher.world.device) for micro_batch in ready]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read(self, step: int) -> list[MicroBatch]:
        micro, share = self._batch.micro, self._batch.size // self._batch.ranks
        first = (step - 1) * self._batch.size + self._batcher.world.rank * share
        samples = (self._order[number] for number in range(first, first + share))
        windows = [self._streams[source].window(index, self._batcher.seq_len) for source, index in samples]
        return [self._batcher.collate(windows[start : start + micro]) for start in range(0, share, micro)]
