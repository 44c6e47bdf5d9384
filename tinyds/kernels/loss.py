"""The output head and the cross-entropy as one operation, which never holds all the logits.

With a large vocabulary and a narrow model, the logits are most of a step's memory and time. So each part of them gives
its loss and its gradients at once, and is then overwritten by the next part.

Shapes: N tokens, D hidden width, V vocabulary.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tinyds.kernels import loss_cpu, loss_cuda
from tinyds.kernels.loss_cuda import Gradients

_ALIGNMENT = 8  # matrix products are fastest at widths that are multiples of this


class FusedHead(NamedTuple):
    """A linear output head, in the form that the kernels take."""

    weight_VD: Tensor  # with any bias as a further column
    prepared_VD: Tensor  # the same in the working precision, and on a GPU padded. It has no gradient
    soft_cap: float | None
    compiled: bool
    is_frozen: bool

    @classmethod
    def of(
        cls,
        weight_VD: Tensor,
        bias_V: Tensor | None = None,
        soft_cap: float | None = None,
        compiled: bool = False,
        prepared_VD: Tensor | None = None,
    ) -> "FusedHead":
        """`prepared_VD` is that of an earlier head with the same weights, for a caller that keeps it."""
        if bias_V is not None:
            columns = _ALIGNMENT - weight_VD.size(1) % _ALIGNMENT
            weight_VD = torch.cat([weight_VD, F.pad(bias_V[:, None], (0, columns - 1))], dim=1)
        if prepared_VD is None:
            prepared_VD = _prepared(weight_VD)
        return cls(weight_VD, prepared_VD, soft_cap, compiled, is_frozen=not weight_VD.requires_grad)

    def with_bias_inputs(self, hidden_ND: Tensor) -> Tensor:
        """Hidden states whose product with `weight_VD` is the head's output."""
        columns = self.weight_VD.size(1) - hidden_ND.size(1)
        return F.pad(hidden_ND, (0, columns), value=1) if columns else hidden_ND

    def capped(self, logits: Tensor) -> Tensor:
        return self.soft_cap * torch.tanh(logits / self.soft_cap) if self.soft_cap else logits


@torch.no_grad()
def _prepared(weight_VD: Tensor) -> Tensor:
    """Cast the weight to the working precision, and on a GPU pad it. If neither is needed, it is returned."""
    device = weight_VD.device.type
    if torch.is_autocast_enabled(device):
        weight_VD = weight_VD.to(torch.get_autocast_dtype(device))
    return loss_cuda.padded(weight_VD) if weight_VD.is_cuda else weight_VD


def summed_loss(hidden_ND: Tensor, head: FusedHead, targets_N: Tensor) -> Tensor:
    """The sum of the targets' cross-entropies, in fp32. Negative targets add nothing.

    Its gradients are found in the forward pass, so the logits are computed once: three products in all.
    """
    scored_N = targets_N >= 0
    if can_leave_out_unscored(scored_N):
        return summed_loss(hidden_ND[scored_N], head, targets_N[scored_N])
    losses_N, gradients = _run_kernel(hidden_ND, head, targets_N, scored_N, torch.is_grad_enabled())
    return KnownGradients.apply(hidden_ND, head.weight_VD, losses_N.sum(), gradients)


def token_losses(hidden_ND: Tensor, head: FusedHead, targets_N: Tensor) -> Tensor:
    """Each target's cross-entropy, in fp32, and 0 for a negative target.

    Each token's weight is known only in the backward pass, so that computes the logits again: four products in all.
    """
    scored_N = targets_N >= 0
    if can_leave_out_unscored(scored_N):
        losses = token_losses(hidden_ND[scored_N], head, targets_N[scored_N])
        return losses.new_zeros(len(targets_N)).masked_scatter(scored_N, losses)
    return _TokenLosses.apply(hidden_ND, head.weight_VD, head, targets_N)


def can_leave_out_unscored(scored_N: Tensor) -> bool:
    """Most of a conversation is not scored. A GPU would be waited for to find which part, and would compile again."""
    return scored_N.is_cpu and bool(scored_N.any()) and not scored_N.all()


@torch.no_grad()
def _run_kernel(
    hidden_ND: Tensor, head: FusedHead, targets_N: Tensor, weights_N: Tensor, with_gradients: bool
) -> tuple[Tensor, Gradients]:
    """Each token's loss times its weight, which is at most 1 in size, and the gradients of their sum."""
    prepared_VD = head.prepared_VD
    with torch.autocast(hidden_ND.device.type, enabled=False):
        hidden_ND = hidden_ND.to(prepared_VD.dtype)
        inputs = (
            hidden_ND,
            prepared_VD,
            targets_N.clamp(min=0),
            weights_N,
            head.soft_cap,
            with_gradients,
            head.is_frozen,
        )
        result = None
        if hidden_ND.is_cpu and prepared_VD.dtype != torch.float16:  # whose range is too narrow for that kernel
            result = loss_cpu.losses_and_gradients(*inputs)
        losses_N, gradients = result or loss_cuda.losses_and_gradients(*inputs, len(head.weight_VD), head.compiled)
    return losses_N * weights_N, gradients


class KnownGradients(torch.autograd.Function):
    """Joins a loss to the graph, given its gradients with respect to the hidden states and the weight."""

    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, loss: Tensor, gradients: Any) -> Tensor:
        ctx.gradients = gradients
        ctx.hidden_dtype = hidden_ND.dtype
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        grad_hidden_ND, grad_weight_VD = ctx.gradients
        ctx.gradients = None
        # fp16's loss scale arrives only now, so the gradients were kept in fp32.
        scaled_ND = torch.mul(grad_hidden_ND, grad_loss, out=torch.empty_like(grad_hidden_ND, dtype=ctx.hidden_dtype))
        return scaled_ND, None if grad_weight_VD is None else grad_weight_VD.mul_(grad_loss), None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, head: FusedHead, targets_N: Tensor) -> Tensor:
        ctx.save_for_backward(hidden_ND, targets_N)
        ctx.head = head  # a sharded engine gathers its weight again for the backward pass, into the same tensor
        losses_N, _ = _run_kernel(hidden_ND, head, targets_N, targets_N >= 0, with_gradients=False)
        return losses_N

    @staticmethod
    def backward(ctx: Any, grad_losses_N: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden_ND, targets_N = ctx.saved_tensors
        weights_N = grad_losses_N.where(targets_N >= 0, 0)
        # The weights hold fp16's loss scale, and the count of tokens. Either could take a product out of fp16's range.
        largest = weights_N.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
        _, gradients = _run_kernel(hidden_ND, ctx.head, targets_N, weights_N / largest, with_gradients=True)
        assert gradients
        grad_hidden_ND, grad_weight_VD = gradients
        return (
            grad_hidden_ND.mul_(largest),
            None if grad_weight_VD is None else grad_weight_VD.mul_(largest),
            None,
            None,
        )
