"""The head and the cross-entropy as one operation, which never holds all the logits.

With a large vocabulary and a narrow model, the logits are most of a step's memory and time. Each chunk of rows gives
its loss and its gradients at once, in the forward pass, and is then overwritten by the next.

Shapes: N tokens, C tokens in a chunk, D hidden width, V vocabulary.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from tinyds.data.loader import IGNORED
from tinyds.model.cpu_loss import tiled_loss

_ALIGNMENT = 64  # tensor cores slow down several times on a width such as 50,257


def chunk_rows(vocabulary: int, on_gpu: bool) -> int:
    return max(512, (1 << 28 if on_gpu else 1 << 22) // vocabulary // 512 * 512)


def fused_loss(
    hidden_ND: torch.Tensor,
    weight_VD: torch.Tensor,
    targets_N: torch.Tensor,
    soft_cap: float | None = None,
    compiled: bool = False,
) -> torch.Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, in fp32."""
    device = hidden_ND.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight_VD.dtype
    with torch.autocast(device, enabled=False):
        return _FusedLoss.apply(hidden_ND, weight_VD, targets_N, soft_cap, dtype, compiled, torch.is_grad_enabled())


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_ND: torch.Tensor,
        weight_VD: torch.Tensor,
        targets_N: torch.Tensor,
        soft_cap: float | None,
        dtype: torch.dtype,
        compiled: bool,
        training: bool,
    ) -> torch.Tensor:
        scored_N = targets_N != IGNORED
        rows = min(len(hidden_ND), chunk_rows(len(weight_VD), hidden_ND.is_cuda))
        arguments = hidden_ND.to(dtype), weight_VD.to(dtype), targets_N.clamp(min=0), scored_N, soft_cap, training, rows
        tiled = tiled_loss(*arguments) if hidden_ND.is_cpu and dtype == torch.float32 else None
        losses_N, *ctx.gradients = tiled or _chunked_loss(*arguments, compiled)
        return (losses_N * scored_N).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Scaled in fp32, before autograd casts them: fp16's loss scale arrives only now.
        gradients, ctx.gradients = ctx.gradients, None
        return *(gradient.mul_(grad_loss) for gradient in gradients), None, None, None, None, None


def _chunked_loss(
    hidden_ND: torch.Tensor,
    weight_VD: torch.Tensor,
    targets_N: torch.Tensor,
    scored_N: torch.Tensor,
    soft_cap: float | None,
    training: bool,
    rows: int,
    compiled: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's loss and, in training, the gradients in fp32."""
    vocabulary = len(weight_VD)
    if padding := -vocabulary % _ALIGNMENT:
        weight_VD = F.pad(weight_VD, (0, 0, 0, padding))
    losses_N = torch.empty_like(targets_N, dtype=torch.float32)
    grad_hidden_ND = torch.empty_like(hidden_ND, dtype=torch.float32)
    grad_weight_VD = weight_VD.new_zeros(weight_VD.shape if training else 0, dtype=torch.float32)
    buffer_CV, score = weight_VD.new_empty(rows, len(weight_VD)), _compiled_score() if compiled else _score
    for start in range(0, len(hidden_ND), rows):
        chunk = slice(start, start + rows)
        hidden_CD, scored_C1 = hidden_ND[chunk], scored_N[chunk, None]
        logits_CV = torch.mm(hidden_CD, weight_VD.T, out=buffer_CV[: len(hidden_CD)])
        losses_N[chunk], grad_logits_CV = score(logits_CV, targets_N[chunk], vocabulary, soft_cap)
        if training:
            grad_hidden_ND[chunk] = (grad_logits_CV @ weight_VD) * scored_C1
            grad_weight_VD += grad_logits_CV.T @ (hidden_CD * scored_C1)
    return losses_N, grad_hidden_ND, grad_weight_VD[:vocabulary]


def _score(
    logits_CV: torch.Tensor, targets_C: torch.Tensor, vocabulary: int, soft_cap: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's loss, and its gradient with respect to the logits, which may be overwritten."""
    z_CV, targets_C1 = logits_CV.float(), targets_C[:, None]
    slope_CV = None
    if soft_cap:
        slope_CV = 1 - z_CV.div_(soft_cap).tanh_().square()
        z_CV.mul_(soft_cap)
    z_CV[:, vocabulary:] = -torch.inf
    z_CV = z_CV.log_softmax(1)
    log_target_C1 = z_CV.gather(1, targets_C1)
    grad_CV, grad_target_C1 = z_CV.exp_(), log_target_C1.expm1()
    if slope_CV is not None:
        grad_CV, grad_target_C1 = grad_CV.mul_(slope_CV), grad_target_C1 * slope_CV.gather(1, targets_C1)
    return -log_target_C1[:, 0], grad_CV.to(logits_CV.dtype).scatter_(1, targets_C1, grad_target_C1.to(logits_CV.dtype))


@functools.cache
def _compiled_score() -> Any:
    return torch.compile(_score, dynamic=False)
