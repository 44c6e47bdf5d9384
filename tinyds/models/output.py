"""What a model makes of a batch. Losses and evaluations are written in terms of this.

Shapes: B sequences, T tokens in each, N tokens, C tokens in a chunk, D hidden width, V vocabulary, S ids in a tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tinyds.data.loader import IGNORED
from tinyds.kernels.loss import FusedHead, summed_loss, token_losses
from tinyds.kernels.loss_cuda import chunk_tokens


@dataclass(frozen=True)
class Output(ABC):
    """Results are in fp32 and have gradients. Those for each token have the targets' shape."""

    targets_BT: Tensor

    @property
    def scored_BT(self) -> Tensor:
        return self.targets_BT != IGNORED

    @abstractmethod
    def cross_entropy(self) -> Tensor:
        """The sum over the scored tokens. That is quicker to train on than the sum of `logprobs`."""

    @abstractmethod
    def logprobs(self) -> Tensor:
        """The log-probability of each target, and 0 where a target is not scored."""

    def map_logits(self, function: Callable[..., Tensor], *others: "Output") -> Tensor:
        """Apply a function of logits (C, V) that gives a value for each of the C tokens, a chunk of tokens at a time.

        It also gets the logits that each of `others` has for the same tokens. A chunk's logits are not kept, but
        computed again in the backward pass.
        """
        outputs = (self, *others)

        def on_chunk(*rows: Tensor) -> Tensor:
            return function(*(output._logits_of(each) for output, each in zip(outputs, rows, strict=True)))

        tokens = chunk_tokens(self._vocabulary, self.targets_BT.is_cuda)
        chunks = zip(*(output._rows.split(tokens) for output in outputs), strict=True)
        values = [checkpoint(on_chunk, *rows, use_reentrant=False) for rows in chunks]
        return torch.cat(values).unflatten(0, self.targets_BT.shape)

    @abstractmethod
    def scored_logits(self, tile_ids: int) -> Iterator[Tensor]:
        """The logits (N, S) of the scored tokens alone, for one tile of the vocabulary after another."""

    @property
    @abstractmethod
    def _vocabulary(self) -> int: ...

    @property
    @abstractmethod
    def _rows(self) -> Tensor:
        """What is held for each token, from which `_logits_of` makes its logits."""

    @abstractmethod
    def _logits_of(self, rows: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class HiddenOutput(Output):
    """Holds the hidden states that the head would have been given, and never all the logits."""

    hidden: Tensor  # (B, T, D)
    head: FusedHead

    def cross_entropy(self) -> Tensor:
        return summed_loss(self._rows, self.head, self.targets_BT.flatten())

    def logprobs(self) -> Tensor:
        return -token_losses(self._rows, self.head, self.targets_BT.flatten()).view(self.targets_BT.shape)

    def scored_logits(self, tile_ids: int) -> Iterator[Tensor]:
        hidden_ND = self._rows[self.scored_BT.flatten()].float()  # 16 bits would often round the two largest to a tie
        for weight_SD in self.head.weight_VD.split(tile_ids):
            yield self.head.capped(hidden_ND @ weight_SD.float().T)

    @property
    def _vocabulary(self) -> int:
        return len(self.head.weight_VD)

    @property
    def _rows(self) -> Tensor:
        return self.head.with_bias_inputs(self.hidden.flatten(0, 1))

    def _logits_of(self, rows: Tensor) -> Tensor:
        return self.head.capped((rows @ self.head.weight_VD.T).float())


@dataclass(frozen=True)
class LogitsOutput(Output):
    """Holds the logits of a model that does more with its head's output than the fused loss can."""

    logits_BTV: Tensor

    def cross_entropy(self) -> Tensor:
        return F.cross_entropy(self._rows.float(), self.targets_BT.flatten(), ignore_index=IGNORED, reduction="sum")

    def logprobs(self) -> Tensor:
        losses_N = F.cross_entropy(
            self._rows.float(), self.targets_BT.flatten(), ignore_index=IGNORED, reduction="none"
        )
        return -losses_N.view(self.targets_BT.shape)

    def scored_logits(self, tile_ids: int) -> Iterator[Tensor]:
        yield from self.logits_BTV[self.scored_BT].float().split(tile_ids, dim=1)

    @property
    def _vocabulary(self) -> int:
        return self.logits_BTV.size(2)

    @property
    def _rows(self) -> Tensor:
        return self.logits_BTV.flatten(0, 1)

    def _logits_of(self, rows: Tensor) -> Tensor:
        return rows.float()
