"""The module that engines wrap: a model, and the loss on top of it.

Shapes: B sequences, T tokens in each, N = B x T, D hidden width, V vocabulary.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from tinyds.core.heartbeat import heartbeat
from tinyds.data.loader import IGNORED
from tinyds.kernels.attention import Attention
from tinyds.kernels.loss import fused_loss, prepare_weight, without_bias
from tinyds.kernels.sequence_parallel import SequenceGroup, SequencePart
from tinyds.models.adapter import Model, ModelAdapter, no_logits
from tinyds.models.answers import losses_with_rivals
from tinyds.models.experts import AuxiliaryTally, Routing, routers_of
from tinyds.models.own import adapters
from tinyds.models.probe import Head
from tinyds.models.sampling import generate
from tinyds.runtime.hardware import to_device


class Objective(nn.Module):
    """Everything goes through `forward`, because ZeRO-3 and FSDP2 gather the weights only there."""

    def __init__(
        self,
        adapter: ModelAdapter,
        head: Head | None,
        attention: Attention,
        checkpointing: bool = False,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.adapter = adapter
        self.model = model = adapter.module
        self.head = head
        self.is_own = not adapter.is_stock
        self.tally = AuxiliaryTally()
        self._attention = attention
        self._compiled = compiled
        self._routing = Routing(routers) if (routers := routers_of(model)) else None
        is_transformers_model = isinstance(model, PreTrainedModel)  # whose auxiliary loss comes unweighted
        self._auxiliary_weight = getattr(model.config, "router_aux_loss_coef", 1.0) if is_transformers_model else 1.0
        self._scored_share = 1.0
        self._step_cache: dict[str, Tensor] | None = None
        self._autocast_to: torch.dtype | None = None
        self._anchors: list[Tensor] | None = None
        self._sequence_group: SequenceGroup | None = None
        use_fused_gelu(model)
        # Replacing `forward`, not the block, keeps parameter names as they are and engines' hooks out of the graph.
        for block in dict.fromkeys(adapter.blocks):
            in_training = torch.compile(block.forward, dynamic=False) if compiled else block.forward
            if checkpointing:  # a block is recomputed after `forward` has returned, so it is given the kernels again
                in_training = functools.partial(
                    checkpoint,
                    in_training,
                    use_reentrant=False,
                    context_fn=lambda: (contextlib.nullcontext(), attention.kernels()),
                )
            if compiled or checkpointing or self.is_own:
                block.forward = functools.partial(self._block_forward, block, in_training, block.forward)

    def expect_weights_in(self, dtype: torch.dtype) -> None:
        """Prepare for an engine that keeps the weights in `dtype`, and has no autocast. Stock models need nothing."""
        if self.is_own and dtype != torch.float32:
            self._autocast_to = dtype
            adapters.cast_inputs_of_layers(self.model, dtype)

    def expect_gradients_to_be_exchanged(self) -> None:
        """Prepare for an engine that waits for every parameter's gradient. A stock model gives them all anyway."""
        if self.is_own:
            self._anchors = []

    def split_sequences_over(self, group: SequenceGroup) -> None:
        """Run only this rank's part of each sequence, and give the loss of that part. Tasks and samples stay whole.

        All ranks of the group must be given the same micro-batches.
        """
        self._sequence_group = group

    @contextlib.contextmanager
    def one_step(self, scored_share: float = 1.0) -> Iterator[None]:
        """Promise that the weights stay the same, so that the output head is cast and padded only once.

        The engine divides by the step's scored tokens, which are `scored_share` of those that an auxiliary loss covers.
        """
        self._scored_share = scored_share
        self._step_cache = {}
        try:
            yield
        finally:
            self._step_cache = None

    def forward(
        self,
        inputs_BT: Tensor,
        targets_BT: Tensor | None = None,
        positions_BT: np.ndarray | None = None,
        per_token: bool = False,
        generation: dict[str, Any] | None = None,
        with_rivals: bool = False,
    ) -> Tensor:
        """The targets' summed cross-entropy, or with `per_token` each target's.

        The gradient of the sum includes that of any auxiliary loss, though its value does not.
        With no targets, it continues the inputs as `generation` asks, and returns the tokens.
        """
        heartbeat.beat()  # a step of many micro-batches may be long, but is no stall
        with self._attention.kernels(), self._autocast(inputs_BT.device):
            if targets_BT is None:
                return generate(self.adapter, inputs_BT, **generation or {})
            if self._anchors is not None and torch.is_grad_enabled():
                # ZeRO-3 gathers these only as their modules run, and needs no gradient for the others.
                self._drop_anchor(each for each in self.adapter.outside_blocks() if not hasattr(each, "ds_id"))
            group = None if with_rivals else self._sequence_group
            part = SequencePart(group, inputs_BT.size(1)) if group else None
            with self._attention.masks(positions_BT, as_trees=with_rivals, part=part):
                if part:
                    inputs_BT, targets_BT, positions_BT = part.cut(inputs_BT, targets_BT, positions_BT)
                on_device_BT = None if positions_BT is None else to_device(positions_BT, inputs_BT.device)
                if with_rivals:  # for tasks: see Inference.token_losses
                    return losses_with_rivals(self.adapter, self.head, inputs_BT, on_device_BT, targets_BT)
                loss, auxiliary_loss = self._losses(inputs_BT, on_device_BT, targets_BT.flatten(), per_token)
        if per_token:
            losses_BT = loss.view(targets_BT.shape)
            return part.among_zeros(losses_BT) if part else losses_BT
        return loss + self._for_the_gradient_alone(auxiliary_loss, inputs_BT, part)

    def _losses(
        self, inputs_BT: Tensor, positions_BT: Tensor | None, targets_N: Tensor, per_token: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The cross-entropy, and any auxiliary loss that the model returns."""
        if self.head is None:
            logits_BTV, auxiliary_loss = self.adapter.run(inputs_BT, positions_BT)
            logits_NV = logits_BTV.flatten(0, 1).float()
            reduction = "none" if per_token else "sum"
            return F.cross_entropy(logits_NV, targets_N, ignore_index=IGNORED, reduction=reduction), auxiliary_loss
        with self.adapter.head_replaced(no_logits) as head_inputs:
            empty_logits, auxiliary_loss = self.adapter.run(inputs_BT, positions_BT)
        if self._anchors is not None and torch.is_grad_enabled():
            # ZeRO-3 gathers a module's own parameters for the backward pass when that reaches the module's output.
            self._anchors.append(empty_logits.sum())
        hidden_ND, weight_VD = without_bias(head_inputs[0].flatten(0, 1), self.adapter.head)
        prepared_VD = self._prepared(weight_VD)
        loss = fused_loss(hidden_ND, weight_VD, targets_N, self.head.soft_cap, self._compiled, per_token, prepared_VD)
        return loss, auxiliary_loss

    def _for_the_gradient_alone(
        self, auxiliary_loss: Tensor | None, inputs_BT: Tensor, part: SequencePart | None
    ) -> Tensor | int:
        """A zero that carries the gradients of the anchors and of the auxiliary loss."""
        zeros = list(self._anchors or [])
        if self._anchors:
            self._anchors.clear()
        loads_LE = None
        if self._routing:
            auxiliary_loss, loads_LE = self._routing.balance(len(inputs_BT), part)
        if auxiliary_loss is not None:
            self.tally.add(auxiliary_loss.float(), inputs_BT.numel(), loads_LE)
            tokens = inputs_BT.numel() * self._scored_share
            summed = self._auxiliary_weight * tokens * auxiliary_loss.float()  # as the cross-entropy is
            zeros.append(summed - summed.detach())
        return sum(zeros)

    def _prepared(self, weight_VD: Tensor) -> Tensor:
        if self._step_cache:
            return self._step_cache["head"]
        prepared_VD = prepare_weight(weight_VD)
        if self._step_cache is not None and prepared_VD is not weight_VD:  # an engine may free the weight itself
            self._step_cache["head"] = prepared_VD
        return prepared_VD

    def _autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        if self._autocast_to is None:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self._autocast_to, cache_enabled=False)

    def _drop_anchor(self, parameters: Iterable[Tensor]) -> None:
        if self._anchors is not None and (anchored := list(parameters)):
            self._anchors.append(adapters.anchor(anchored))

    def _block_forward(
        self, block: nn.Module, in_training: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a block. Evaluation has nothing to recompute, and is too short to repay compiling for its shapes."""
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        self._drop_anchor(block.parameters())
        return in_training(*args, **kwargs)


def use_fused_gelu(model: Model) -> None:
    """Compute GPT-2's activation in one kernel, where transformers makes eight passes over memory."""
    for module in model.modules():
        if type(module) is NewGELUActivation:
            module.forward = functools.partial(F.gelu, approximate="tanh")


def compile_failure(device: torch.device) -> Exception | None:
    """The error that torch.compile gives here, as when there is no C++ compiler or Triton does not know the GPU."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each backend fails in its own way
        return error
    return None
