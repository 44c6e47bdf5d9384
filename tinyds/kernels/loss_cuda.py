"""The fused loss on a GPU: a chunk of rows at a time, with everything between the products in one compiled kernel.

It holds for any logits and runs on any device, so the CPU's version also falls back on it.

Shapes: N tokens, C tokens in a chunk, D hidden width, V vocabulary.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 64  # tensor cores slow down several times on a width such as 50,257
HEADROOM = 64  # a chunk's gradient is a sum over its rows, which could pass fp16's range whatever the loss scale

Gradients = tuple[Tensor, Tensor | None] | None  # in fp32: of the hidden states, and of the weight unless it is frozen


def chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    """How many tokens' logits exist at once."""
    logits = 1 << 28 if on_gpu else 1 << 21
    return max(512, logits // vocabulary // 512 * 512)


def padded(weight_VD: Tensor) -> Tensor:
    padding = -len(weight_VD) % _ALIGNMENT
    return F.pad(weight_VD, (0, 0, 0, padding)) if padding else weight_VD


def losses_and_gradients(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    targets_N: Tensor,
    weights_N: Tensor,
    soft_cap: float | None,
    with_gradients: bool,
    is_frozen: bool,
    vocabulary: int,
    compiled: bool,
) -> tuple[Tensor, Gradients]:
    """Each token's loss, and the gradients of their sum by `weights_N`. Rows past `vocabulary` are padding."""
    losses_N = torch.empty_like(targets_N, dtype=torch.float32)
    rows = chunk_tokens(vocabulary, hidden_ND.is_cuda)
    chunks = [slice(start, start + rows) for start in range(0, len(hidden_ND), rows)]
    if not with_gradients:
        loss_only = compiled_once(_loss_only) if compiled else _loss_only
        for chunk in chunks:
            losses_N[chunk] = loss_only(hidden_ND[chunk] @ weight_VD.T, targets_N[chunk], vocabulary, soft_cap)
        return losses_N, None

    score = compiled_once(_score) if compiled else _score
    grad_hidden_ND = torch.empty_like(hidden_ND, dtype=torch.float32)
    grad_weight_VD = weight_VD.new_empty(0 if is_frozen else weight_VD.shape, dtype=torch.float32)
    weights_N1 = weights_N[:, None].float()
    weighted_ND = torch.mul(hidden_ND, weights_N1 / HEADROOM, out=torch.empty_like(hidden_ND))
    for number, chunk in enumerate(chunks):
        losses_N[chunk], grad_logits_CV = score(hidden_ND[chunk] @ weight_VD.T, targets_N[chunk], vocabulary, soft_cap)
        torch.mul(grad_logits_CV @ weight_VD, weights_N1[chunk], out=grad_hidden_ND[chunk])
        if not is_frozen:
            add_product(grad_weight_VD, grad_logits_CV.T, weighted_ND[chunk], overwrite=number == 0, factor=HEADROOM)
        del grad_logits_CV  # before the next chunk's logits are made
    return losses_N, (grad_hidden_ND, None if is_frozen else grad_weight_VD[:vocabulary])


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False, factor: float = 1) -> None:
    """Add a multiple of a matrix product to an fp32 total, or with `overwrite` replace it."""
    if left.dtype == torch.float32:
        total.addmm_(left, right, beta=0 if overwrite else 1, alpha=factor)
    elif left.is_cuda and left.dtype == torch.bfloat16:  # cuBLAS adds in place, which saves three passes over the total
        torch.addmm(total, left, right, torch.float32, beta=0 if overwrite else 1, alpha=factor, out=total)
    else:
        if overwrite:
            total.zero_()
        total.add_(left @ right, alpha=factor)


def _loss_only(logits_CV: Tensor, targets_C: Tensor, vocabulary: int, soft_cap: float | None) -> Tensor:
    logits_CV = logits_CV[:, :vocabulary].float()
    if soft_cap:
        logits_CV = soft_cap * torch.tanh(logits_CV / soft_cap)
    return F.cross_entropy(logits_CV, targets_C, reduction="none")


def _score(logits_CV: Tensor, targets_C: Tensor, vocabulary: int, soft_cap: float | None) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient with respect to the logits. The work is in fp32, and in logarithms."""
    dtype, targets_C1 = logits_CV.dtype, targets_C[:, None]
    logits_CV = logits_CV.float()
    slope_CV = None
    if soft_cap:
        slope_CV = 1 - logits_CV.div_(soft_cap).tanh_().square()
        logits_CV.mul_(soft_cap)
    logits_CV[:, vocabulary:].fill_(-torch.inf)  # the padding
    log_probabilities_CV = logits_CV.log_softmax(1)
    log_target_C1 = log_probabilities_CV.gather(1, targets_C1)
    grad_CV = log_probabilities_CV.exp_()
    grad_target_C1 = log_target_C1.expm1()
    if slope_CV is not None:
        grad_CV.mul_(slope_CV)
        grad_target_C1 = grad_target_C1 * slope_CV.gather(1, targets_C1)
    return -log_target_C1[:, 0], grad_CV.to(dtype).scatter_(1, targets_C1, grad_target_C1.to(dtype))


@functools.cache
def compiled_once(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
