"""The output head and the cross-entropy as one operation, which never holds all the logits.

With a large vocabulary and a narrow model, the logits are most of a step's memory and time. So each part of them gives
its loss and its gradients at once, in the forward pass, and is then overwritten by the next part.

Shapes: N tokens, D hidden width, V vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tinyds.kernels import loss_cpu, loss_cuda

_ALIGNMENT = 8  # matrix products are fastest at widths that are multiples of this


def fused_loss(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    targets_N: Tensor,
    soft_cap: float | None = None,
    compiled: bool = False,
    per_token: bool = False,
    prepared_VD: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of the logits `hidden @ weight.T`, in fp32. Negative targets add nothing.

    It is summed over the tokens, or with `per_token` it is each token's, and then has no gradient. `prepared_VD` is the
    result of `prepare_weight`, for a caller that keeps it.
    """
    if prepared_VD is None:
        prepared_VD = prepare_weight(weight_VD)
    scored_N = targets_N >= 0
    if hidden_ND.is_cpu and scored_N.any() and not scored_N.all():  # a GPU would be waited for, and compile again
        # Most of a conversation is not scored, and need not go through the head.
        loss = fused_loss(
            hidden_ND[scored_N], weight_VD, targets_N[scored_N], soft_cap, compiled, per_token, prepared_VD
        )
        return loss.new_zeros(len(targets_N)).masked_scatter(scored_N, loss) if per_token else loss
    with_gradients = torch.is_grad_enabled() and not per_token
    with torch.no_grad(), torch.autocast(hidden_ND.device.type, enabled=False):
        inputs = (
            hidden_ND.to(prepared_VD.dtype),
            prepared_VD,
            targets_N.clamp(min=0),
            scored_N,
            soft_cap,
            with_gradients,
        )
        result = None
        if hidden_ND.is_cpu and prepared_VD.dtype != torch.float16:  # whose range is too narrow for that kernel
            result = loss_cpu.losses_and_gradients(*inputs)
        losses_N, gradients = result or loss_cuda.losses_and_gradients(*inputs, len(weight_VD), compiled)
        losses_N = losses_N * scored_N
    if per_token:
        return losses_N
    return _KnownGradients.apply(hidden_ND, weight_VD, losses_N.sum(), gradients)


def without_bias(hidden_ND: Tensor, head: Any) -> tuple[Tensor, Tensor]:
    """Hidden states and a weight whose product is the head's output. Any bias becomes a column of the weight."""
    if head.bias is None:
        return hidden_ND, head.weight
    columns = _ALIGNMENT - hidden_ND.size(1) % _ALIGNMENT
    bias_columns = F.pad(head.bias[:, None], (0, columns - 1))
    return F.pad(hidden_ND, (0, columns), value=1), torch.cat([head.weight, bias_columns], dim=1)


@torch.no_grad()
def prepare_weight(weight_VD: Tensor) -> Tensor:
    """Cast the head's weight to the working precision, and on a GPU pad it. If neither is needed, it is returned."""
    device = weight_VD.device.type
    if torch.is_autocast_enabled(device):
        weight_VD = weight_VD.to(torch.get_autocast_dtype(device))
    return loss_cuda.padded(weight_VD) if weight_VD.is_cuda else weight_VD


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the graph, given its gradients with respect to the hidden states and the weight."""

    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, loss: Tensor, gradients: Any) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_hidden_ND, grad_weight_VD = ctx.gradients
        ctx.gradients = None
        # fp16's loss scale arrives only now, so the gradients were kept in fp32. Autograd casts them afterwards.
        return grad_hidden_ND.mul_(grad_loss), grad_weight_VD.mul_(grad_loss), None, None
