"""A model as losses and evaluations see it: `model(batch)` gives an Output.

Shapes: B sequences, T tokens in each, P tokens in this rank's part of one, N tokens, C tokens in a chunk,
D hidden width, V vocabulary, S ids in a tile.
"""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tinyds.core.errors import UserError
from tinyds.data.loader import IGNORED, MicroBatch, Shares
from tinyds.data.rows import BatchRow
from tinyds.kernels.attention import Attention
from tinyds.kernels.loss import FusedHead, summed_loss, token_losses
from tinyds.kernels.loss_cuda import chunk_tokens
from tinyds.kernels.sequence_parallel import SequenceGroup, SequencePart
from tinyds.models import lora
from tinyds.models.adapter import ModelAdapter
from tinyds.models.calling import ForwardResult
from tinyds.models.experts import Routing, balancing_weights, load_scalars, routers_of
from tinyds.models.probe import Head, Traits
from tinyds.runtime.hardware import to_device
from tinyds.runtime.step_metrics import StepMetrics


@dataclass(frozen=True)
class Output(ABC):
    """Results are in fp32 and have gradients. Those for each token have the targets' shape."""

    targets_BT: Tensor
    positions_BT: np.ndarray | None = dataclasses.field(default=None, kw_only=True)  # the batch's

    @property
    def scored_BT(self) -> Tensor:
        return self.targets_BT != IGNORED

    @abstractmethod
    def cross_entropy(self) -> Tensor:
        """The sum over the scored tokens. That is quicker to train on than the sum of `logprobs`."""

    @abstractmethod
    def logprobs(self) -> Tensor:
        """The log-probability of each target, and 0 where a target is not scored."""

    @abstractmethod
    def target_logits(self) -> Tensor:
        """The logit of each target. Where a target is not scored, it is that of id 0."""

    def sum_by_document(self, values_BT: Tensor | None = None) -> Tensor:
        """Add up the scored tokens' values, by default their `logprobs`, for each document, row after row."""
        values_BT = self.logprobs() if values_BT is None else values_BT.where(self.scored_BT, 0)
        if self.positions_BT is None:
            return values_BT.sum(1)
        is_start_BT = self.positions_BT == 0
        is_start_BT[:, 0] = True  # with sequence parallelism, a rank's part may begin inside a document
        documents_N = np.cumsum(is_start_BT) - 1
        sums = values_BT.new_zeros(int(documents_N[-1]) + 1)
        return sums.index_add(0, to_device(documents_N, values_BT.device), values_BT.flatten())

    def map_logits(self, function: Callable[..., Tensor], *others: "Output") -> Tensor:
        """Apply a function of logits (C, V) that gives a value for each of the C tokens, a chunk of tokens at a time.

        It also gets the logits that each of `others` has for the same tokens. A chunk's logits are not kept, but
        computed again in the backward pass.
        """
        outputs = (self, *others)

        def on_chunk(*rows: Tensor) -> Tensor:
            values_C = function(*(output._logits_of(each) for output, each in zip(outputs, rows, strict=True)))
            if not isinstance(values_C, Tensor) or values_C.shape[:1] != rows[0].shape[:1]:
                raise UserError(
                    "the function in map_logits must return a value for each token, and not a sum or a mean."
                )
            return values_C

        tokens = chunk_tokens(self._vocabulary, self.targets_BT.is_cuda)
        chunks = zip(*(output.rows.split(tokens) for output in outputs), strict=True)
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
    def rows(self) -> Tensor:
        """What is held for each token, from which `_logits_of` makes its logits."""

    @abstractmethod
    def _logits_of(self, rows: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class HiddenOutput(Output):
    """Holds the hidden states that the head would have been given, and never all the logits."""

    hidden: Tensor  # (B, T, D)
    head: FusedHead

    def cross_entropy(self) -> Tensor:
        return summed_loss(self.rows, self.head, self.targets_BT.flatten())

    def logprobs(self) -> Tensor:
        return -token_losses(self.rows, self.head, self.targets_BT.flatten()).view(self.targets_BT.shape)

    def target_logits(self) -> Tensor:
        weights_ND = F.embedding(self.targets_BT.flatten().clamp(min=0), self.head.weight_VD)
        return self.head.capped((self.rows.float() * weights_ND).sum(1)).view(self.targets_BT.shape)

    def scored_logits(self, tile_ids: int) -> Iterator[Tensor]:
        hidden_ND = self.rows[self.scored_BT.flatten()].float()  # 16 bits would often round the two largest to a tie
        for weight_SD in self.head.weight_VD.split(tile_ids):
            yield self.head.capped(hidden_ND @ weight_SD.float().T)

    @property
    def _vocabulary(self) -> int:
        return len(self.head.weight_VD)

    @property
    def rows(self) -> Tensor:
        return self.head.with_bias_inputs(self.hidden.flatten(0, 1))

    def _logits_of(self, rows: Tensor) -> Tensor:
        return self.head.capped((rows.to(self.head.weight_VD.dtype) @ self.head.weight_VD.T).float())


@dataclass(frozen=True)
class LogitsOutput(Output):
    """Holds the logits of a model that does more with its head's output than the fused loss can."""

    logits_BTV: Tensor

    def cross_entropy(self) -> Tensor:
        return F.cross_entropy(self.rows.float(), self.targets_BT.flatten(), ignore_index=IGNORED, reduction="sum")

    def logprobs(self) -> Tensor:
        losses_N = F.cross_entropy(self.rows.float(), self.targets_BT.flatten(), ignore_index=IGNORED, reduction="none")
        return -losses_N.view(self.targets_BT.shape)

    def target_logits(self) -> Tensor:
        return self.logits_BTV.gather(2, self.targets_BT.clamp(min=0)[..., None]).squeeze(2).float()

    def scored_logits(self, tile_ids: int) -> Iterator[Tensor]:
        yield from self.logits_BTV[self.scored_BT].float().split(tile_ids, dim=1)

    @property
    def _vocabulary(self) -> int:
        return self.logits_BTV.size(2)

    @property
    def rows(self) -> Tensor:
        return self.logits_BTV.flatten(0, 1)

    def _logits_of(self, rows: Tensor) -> Tensor:
        return rows.float()


class BatchPart(NamedTuple):
    """This rank's columns of a micro-batch, with sequence parallelism. It begins with a MicroBatch's fields."""

    inputs_BT: Tensor
    targets_BT: Tensor
    positions_BT: np.ndarray
    whole: MicroBatch
    part: SequencePart


Batch = MicroBatch | BatchPart


class LanguageModel:
    """It may be called only inside an engine's `run`, because ZeRO-3 and FSDP2 gather the weights only there."""

    def __init__(
        self,
        adapter: ModelAdapter,
        traits: Traits,
        attention: Attention,
        compiled: bool = False,
        sequence_group: SequenceGroup | None = None,
        teacher: "LanguageModel | None" = None,
    ) -> None:
        """The ranks of a `sequence_group` share each sequence, and must be given the same micro-batches."""
        self.adapter = adapter
        self.traits = traits
        self.head = traits.head
        self.attention = attention
        self.teacher = teacher
        self.step = 1  # that is being taken, for a loss that follows a schedule
        self.is_frozen = False
        self.trains_with_noise = True  # such as dropout
        if teacher:
            teacher.is_frozen = True
        self.metrics = StepMetrics()
        self._gradient_terms: list[Tensor] = []
        self._own_terms: list[Tensor] | None = None  # None while they are not wanted
        self._compiled = compiled
        self._sequence_group = sequence_group
        routers = routers_of(adapter.module)
        self._routing = Routing(routers) if routers else None
        self._shares = Shares()
        self._step_cache: dict[str, Tensor] | None = None

    @contextlib.contextmanager
    def one_step(self, shares: Shares) -> Iterator[None]:
        """Start new metrics, and promise that the weights stay the same, so that the head is cast only once."""
        self.metrics = StepMetrics()
        self._shares = shares
        self._step_cache = {}
        try:
            with self.teacher.one_step(shares) if self.teacher else contextlib.nullcontext():
                yield
        finally:
            self._step_cache = None

    @property
    def adapters(self) -> list[ModelAdapter]:
        """All that an engine must hold: any teacher, and the model."""
        return [*([self.teacher.adapter] if self.teacher else []), self.adapter]

    def set_training(self, mode: bool) -> None:
        """A teacher always runs as in evaluation. So does a model that trains without noise, but for its adapters."""
        self.adapter.module.train(mode and self.trains_with_noise)
        if self.teacher:
            self.teacher.adapter.module.eval()
        if not self.trains_with_noise:
            for layer in lora.layers_of(self.adapter.module):
                layer.training = mode

    def add_gradient_term(self, zero: Tensor) -> None:
        """Have a zero added to this micro-batch's training loss, for the sake of its gradient."""
        self._gradient_terms.append(zero)

    def take_gradient_terms(self) -> list[Tensor]:
        terms, self._gradient_terms = self._gradient_terms, []
        return terms

    def own_part(self, batch: MicroBatch) -> Batch:
        """This rank's slice of every sequence. That is the whole batch, unless ranks share their sequences."""
        if self._sequence_group is None:
            return batch
        part = SequencePart(self._sequence_group, batch.inputs_BT.size(1))
        return BatchPart(*part.cut(*batch), batch, part)

    def __call__(self, batch: Batch, as_trees: bool = False) -> Output:
        """Run the model. With `as_trees`, the batch's positions may describe trees, as in kernels/tree.py."""
        if self.is_frozen and torch.is_grad_enabled():
            with torch.no_grad():
                return self(batch, as_trees)
        if isinstance(batch, MicroBatch) and batch.positions_BT is not None and self._runs_row_by_row:
            rows = [BatchRow(batch, number, self.traits.separates_documents) for number in range(len(batch.inputs_BT))]
            outputs = [self._run(row.batch, False, tokens=batch.inputs_BT.size(1)) for row in rows]
            output = _joined(rows, outputs)
        else:
            output = self._run(batch, as_trees, tokens=batch.inputs_BT.numel())
        return dataclasses.replace(output, positions_BT=batch.positions_BT)

    def without_adapters(self, batch: Batch) -> Output:
        """Run the base of a model that LoRA is tuning, with no gradient. It needs no weights of its own."""
        with torch.no_grad(), lora.switched_off(self.adapter.module):
            return self(batch)

    @property
    def _runs_row_by_row(self) -> bool:
        """A model's own loss is a mean, and how it weighs rows with unlike numbers of targets is not known."""
        has_own_term = self._own_terms is not None and self.adapter.structure.calling.own_loss is not None
        return has_own_term or not self.traits.separates_documents

    @contextlib.contextmanager
    def collecting_own_terms(self) -> Iterator[list[Tensor]]:
        """Yield a list that gets, for each call, what the model's own loss adds, summed over the scored tokens."""
        self._own_terms = []
        try:
            yield self._own_terms
        finally:
            self._own_terms = None

    def _run(self, batch: Batch, as_trees: bool, tokens: int) -> Output:
        """`tokens` are those that the batch stands for, without any padding."""
        whole, part = (batch.whole, batch.part) if isinstance(batch, BatchPart) else (batch, None)
        with self.attention.masks(whole.positions_BT, as_trees=as_trees, part=part):
            output, result = self._forward(batch)
        if result.own_term is not None and self._own_terms is not None:
            self._own_terms.append(result.own_term * output.scored_BT.sum())
        if torch.is_grad_enabled() and self._routing:
            self._balance_experts(self._routing, whole, part)
        elif torch.is_grad_enabled() and result.auxiliary_loss is not None:
            self._add_auxiliary_loss(tokens * result.auxiliary_loss.float(), tokens, self._shares.of_all_tokens)
        return output

    def _forward(self, batch: Batch) -> tuple[Output, ForwardResult]:
        inputs_BT = batch.inputs_BT
        positions_BT = None if batch.positions_BT is None else to_device(batch.positions_BT, inputs_BT.device)
        if self.head is None:
            result = self.adapter.run(inputs_BT, positions_BT, None if self._own_terms is None else batch.targets_BT)
            return LogitsOutput(batch.targets_BT, result.logits), result

        hidden, result = self.adapter.run_to_the_head(inputs_BT, positions_BT)
        if torch.is_grad_enabled() and not self.adapter.is_stock:
            # ZeRO-3 gathers a module's own parameters for the backward pass when that reaches the module's output.
            self.add_gradient_term(result.logits.sum())
        return HiddenOutput(batch.targets_BT, hidden, self._fused_head(self.head)), result

    def _fused_head(self, head: Head) -> FusedHead:
        layer = self.adapter.head
        cache = {} if self._step_cache is None else self._step_cache
        weight_VD, bias_V = layer.weight, layer.bias
        if head.ids:
            weight_VD, bias_V = weight_VD[: head.ids], None if bias_V is None else bias_V[: head.ids]
        if not torch.is_grad_enabled():  # `map_logits` may use this output later, with gradients on
            weight_VD = weight_VD.detach()
        fused = FusedHead.of(weight_VD, bias_V, head.soft_cap, self._compiled, cache.get("head"))
        if fused.prepared_VD is not fused.weight_VD:  # an engine may free the weight itself
            cache["head"] = fused.prepared_VD
        return fused

    def _balance_experts(self, routing: Routing, whole: MicroBatch, part: SequencePart | None) -> None:
        device = whole.targets_BT.device
        positions_BT = None if whole.positions_BT is None else to_device(whole.positions_BT, device)
        weights_BT = balancing_weights(whole.targets_BT != IGNORED, positions_BT)
        if part:
            weights_BT = weights_BT[:, part.columns]
        summed, loads_LE = routing.balance(weights_BT, part)
        self.metrics.add("experts", loads_LE, load_scalars)
        self._add_auxiliary_loss(summed, weights_BT.sum(), self._shares.of_scored_tokens)

    def _add_auxiliary_loss(self, summed: Tensor, tokens: Tensor | int, share: float) -> None:
        """Have the training loss carry the gradient of an auxiliary loss, which is summed over `tokens`."""
        self.metrics.add_mean("train/balance_loss", summed, tokens)
        weight = 1.0
        if (
            isinstance(self.adapter.module, PreTrainedModel)
            and not self.adapter.structure.calling.weights_its_auxiliary_loss
        ):
            weight = getattr(self.adapter.module.config, "router_aux_loss_coef", 1.0)
        self.add_gradient_term(weight * share * (summed - summed.detach()))


def _joined(rows: list[BatchRow], outputs: list[Output]) -> Output:
    """One output, in the shape of the batch that the rows are from."""
    names = [name for name, value in vars(outputs[0]).items() if isinstance(value, Tensor)]
    tensors: dict[str, Any] = {
        name: torch.stack([row.in_place(getattr(output, name)) for row, output in zip(rows, outputs, strict=True)])
        for name in names
    }
    return dataclasses.replace(outputs[0], **tensors)
