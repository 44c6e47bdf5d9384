"""Batches of tensors, for training and for evaluation.

Shapes: B sequences in a micro-batch, T tokens in a sequence.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tinyds.data.in_use import marked_in_use
from tinyds.data.order import DataPosition, SampleOrder
from tinyds.data.packed import Corpus, TokenStream
from tinyds.data.shard_file import FileStamp
from tinyds.runtime.distributed import World, use_device
from tinyds.tokenization.chat import marks

IGNORED = -100  # a target that is not scored


class MicroBatch(NamedTuple):
    """What one rank runs in one forward pass."""

    inputs_BT: torch.Tensor
    targets_BT: torch.Tensor
    # Counted from each conversation's or masked document's start. They stay on the host, which plans the attention.
    positions_BT: np.ndarray | None

    def to(self, device: torch.device) -> "MicroBatch":
        inputs_BT = self.inputs_BT.to(device, non_blocking=True)
        targets_BT = self.targets_BT.to(device, non_blocking=True)
        return MicroBatch(inputs_BT, targets_BT, self.positions_BT)


class Shares(NamedTuple):
    """A step's divisor, over the tokens that an auxiliary loss is summed over. That turns the sum into a mean."""

    of_all_tokens: float = 1.0
    of_scored_tokens: float = 1.0


class StepBatch(NamedTuple):
    """This rank's part of one optimizer step."""

    micro_batches: list[MicroBatch]
    divisor: float  # of the step's summed loss: its scored tokens on all ranks, unless the loss counts something else
    shares: Shares = Shares()

    def divided_by(self, count: float) -> "StepBatch":
        shares = Shares(*(share * count / self.divisor for share in self.shares))
        return StepBatch(self.micro_batches, count, shares)


@dataclass(frozen=True)
class Batcher:
    """Makes micro-batches of one shape, padded where the windows of tokens fall short."""

    rows: int
    seq_len: int
    mask_after: int | None  # the EOS id, when documents are masked
    device: torch.device
    data_rank: int = 0  # this rank's place among the data-parallel ranks, which each get different sequences
    data_ranks: int = 1
    mask_before: int | None = None  # the BOS id, if that too marks where a document starts
    always_has_positions: bool = False  # for a model that takes more passes over such a batch, in which all ranks join

    def collate(self, windows: Sequence[np.ndarray]) -> MicroBatch:
        inputs_BT = np.zeros((self.rows, self.seq_len), np.int64)
        targets_BT = np.full_like(inputs_BT, IGNORED)
        for row, window in enumerate(windows):
            inputs_BT[row, : len(window) - 1] = window[:-1]
            targets_BT[row, : len(window) - 1] = np.where(marks.has(marks.UNSCORED, window[1:]), IGNORED, window[1:])
        positions_BT = self._positions(inputs_BT)
        return MicroBatch(self._tensor(marks.ids_of(inputs_BT)), self._tensor(targets_BT), positions_BT)

    def covering(self, stream: TokenStream, max_tokens: int | None = None) -> Iterator[MicroBatch]:
        """This rank's part of all the windows of a split, or of an even spread of `max_tokens` of them.

        All ranks get the same number of batches, because a forward pass may be a collective.
        """
        available = math.ceil((len(stream) - 1) / self.seq_len)
        wanted = min(available, max(1, max_tokens // self.seq_len)) if max_tokens else available
        for first in range(0, wanted, self.rows * self.data_ranks):
            mine = range(first + self.data_rank, wanted, self.data_ranks)[: self.rows]
            windows = [stream.window(number * available // wanted, self.seq_len) for number in mine]
            yield self.collate(windows).to(self.device)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def _positions(self, inputs_BT: np.ndarray) -> np.ndarray | None:
        """Count from the start of each conversation, and of each masked document. None if there are neither."""
        is_start_BT = marks.has(marks.START, inputs_BT)
        if self.mask_after is not None:
            is_text_B1 = ~is_start_BT[:, :1]  # within a conversation, an EOS ends only a turn
            is_start_BT[:, 1:] |= is_text_B1 & (inputs_BT[:, :-1] == self.mask_after)
            if self.mask_before is not None:
                is_start_BT |= is_text_B1 & (inputs_BT == self.mask_before)
        elif not (is_start_BT.any() or self.always_has_positions):
            return None
        columns_T = np.arange(inputs_BT.shape[1])
        return columns_T - np.maximum.accumulate(np.where(is_start_BT, columns_T, 0), axis=1)


class Loader:
    """Reads each step's batch for this rank, one step ahead. Given where the run started, the step is its whole state.

    Every rank of `world` must ask for the same steps.
    """

    def __init__(
        self,
        corpus: Corpus,
        batcher: Batcher,
        global_batch_size: int,
        seed: int,
        world: World | None = None,
        position: DataPosition | None = None,
    ) -> None:
        self._streams = corpus.train
        self._batcher = batcher
        self._global_batch_size = global_batch_size
        self._world = world or World()
        self._position = position or DataPosition()
        sizes = [stream.samples(batcher.seq_len) for stream in corpus.train]
        starts = self._position.starts(corpus.identity(), batcher.seq_len)
        self._order = SampleOrder(sizes, corpus.weights, seed, list(starts.values()))
        self._thread = ThreadPoolExecutor(1, "tinyds-loader", initializer=use_device, initargs=(batcher.device,))
        self._ahead: dict[int, Future[StepBatch]] = {}
        self._locks = contextlib.ExitStack()
        for folder in corpus.folders:
            self._locks.enter_context(marked_in_use(folder.path))
        # The shards still to be hashed whole, each as its source and its number there. All ranks have the same set.
        self._unhashed = {
            (source, number)
            for source, stream in enumerate(self._streams)
            for number, shard in enumerate(stream.shards)
            if not (shard.verified or shard.has_page_checksums)
        }
        self._unhashed = set().union(*self._world.gather(self._unhashed))

    def batch(self, step: int) -> StepBatch:
        if step in self._ahead:
            on_host = self._ahead[step].result()
        else:
            self._hash_new_shards(step)
            on_host = self._read(step)
        self._hash_new_shards(step + 1)
        self._ahead = {step + 1: self._thread.submit(self._read, step + 1)}
        return on_host._replace(micro_batches=[each.to(self._batcher.device) for each in on_host.micro_batches])

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._locks.close()

    def _hash_new_shards(self, step: int) -> None:
        """Share among the ranks the hashing of the shards that `step` is the first to read, so each is hashed once.

        A rank that has its own copy of a shard finds another stamp on it, and so still hashes it before reading it.
        """
        if not self._unhashed or self._world.size == 1:
            return
        first = self._position.first_sample_of(step, self._global_batch_size)
        numbers = range(first, first + self._global_batch_size)
        needed = {
            (source, number)
            for source, index in map(self._order.__getitem__, numbers)
            for number in self._streams[source].shards_under(index, self._batcher.seq_len)
        }
        shards = [self._streams[source].shards[number] for source, number in sorted(needed & self._unhashed)]
        self._unhashed -= needed
        if not shards:
            return

        def hash_own_share() -> list[FileStamp | None]:
            share = shards[self._world.rank :: self._world.size]
            for shard in share:
                shard.verify()
            return [shard.verified for shard in share]

        for rank, stamps in enumerate(self._world.on_each(hash_own_share)):
            for shard, stamp in zip(shards[rank :: self._world.size], stamps, strict=True):
                shard.verified = stamp

    def _read(self, step: int) -> StepBatch:
        batcher = self._batcher
        per_rank = self._global_batch_size // batcher.data_ranks
        first = self._position.first_sample_of(step, self._global_batch_size) + batcher.data_rank * per_rank
        samples = (self._order[number] for number in range(first, first + per_rank))
        windows = [self._streams[source].window(index, batcher.seq_len) for source, index in samples]
        starts = range(0, per_rank, batcher.rows)
        micro_batches = [batcher.collate(windows[start : start + batcher.rows]) for start in starts]
        scored = self._scored_tokens(step)
        return StepBatch(micro_batches, scored, Shares(scored / (self._global_batch_size * batcher.seq_len)))

    def _scored_tokens(self, step: int) -> int:
        """Count a step's targets on all ranks. Each rank reads the others' conversations, so none waits for another."""
        seq_len = self._batcher.seq_len
        if not any(stream.folder.is_chat for stream in self._streams):
            return self._global_batch_size * seq_len
        first = self._position.first_sample_of(step, self._global_batch_size)
        scored = 0
        for number in range(first, first + self._global_batch_size):
            source, index = self._order[number]
            stream = self._streams[source]
            scored += marks.count_scored(stream.window(index, seq_len)[1:]) if stream.folder.is_chat else seq_len
        return scored
