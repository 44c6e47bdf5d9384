"""Both models' heads and the distillation loss as one operation, which never holds all the logits.

As in the fused cross-entropy, a chunk of logits gives its loss and its gradients at once. So there are four products in
all, where `map_logits` would take six.

Shapes: N tokens, C tokens in a chunk, D the student's width, E the teacher's, V vocabulary.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tinyds.kernels import loss_cuda
from tinyds.kernels.loss import FusedHead, KnownGradients, can_leave_out_unscored
from tinyds.kernels.loss_cuda import HEADROOM, add_product, compiled_once

_CPU_CHUNK_LOGITS = 1 << 22


class DistillWeights(NamedTuple):
    """The loss is alpha x temperature^2 x KL(teacher, student) + (1 - alpha) x cross-entropy."""

    temperature: float
    alpha: float

    def of(self, divergence: Tensor, cross_entropy: Tensor) -> Tensor:
        return self.alpha * self.temperature**2 * divergence + (1 - self.alpha) * cross_entropy


class _Logits(NamedTuple):
    """What turns a head's product into logits."""

    vocabulary: int  # further columns are padding
    soft_cap: float | None


def chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    return (
        loss_cuda.chunk_tokens(2 * vocabulary, on_gpu)
        if on_gpu
        else max(64, _CPU_CHUNK_LOGITS // vocabulary // 64 * 64)
    )


def summed_distillation(
    hidden_ND: Tensor,
    head: FusedHead,
    teachers_NE: Tensor,
    teachers_head: FusedHead,
    targets_N: Tensor,
    weights: DistillWeights,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sums over the scored tokens of the loss, the divergence and, unless alpha is 1, the cross-entropy.

    Only the first has a gradient.
    """
    scored_N = targets_N >= 0
    if can_leave_out_unscored(scored_N):
        hidden_ND, teachers_NE, targets_N = hidden_ND[scored_N], teachers_NE[scored_N], targets_N[scored_N]
    with_gradients = torch.is_grad_enabled()
    with torch.no_grad(), torch.autocast(hidden_ND.device.type, enabled=False):
        sums, gradients = _run(hidden_ND, head, teachers_NE, teachers_head, targets_N, weights, with_gradients)
    return KnownGradients.apply(hidden_ND, head.weight_VD, weights.of(*sums), gradients), sums[0], sums[1]


def _run(
    hidden_ND: Tensor,
    head: FusedHead,
    teachers_NE: Tensor,
    teachers_head: FusedHead,
    targets_N: Tensor,
    weights: DistillWeights,
    with_gradients: bool,
) -> tuple[Tensor, loss_cuda.Gradients]:
    weight_VD, teachers_VE = head.prepared_VD, teachers_head.prepared_VD
    hidden_ND, teachers_NE = hidden_ND.to(weight_VD.dtype), teachers_NE.to(teachers_VE.dtype)
    students, teachers = (_Logits(len(each.weight_VD), each.soft_cap) for each in (head, teachers_head))
    score = compiled_once(_score) if head.compiled else _score
    trains_head = with_gradients and not head.is_frozen

    sums = torch.zeros(2, device=hidden_ND.device)
    grad_hidden_ND = torch.empty_like(hidden_ND, dtype=torch.float32)
    grad_weight_VD = weight_VD.new_empty(weight_VD.shape if trains_head else 0, dtype=torch.float32)
    rows = chunk_tokens(students.vocabulary, hidden_ND.is_cuda)
    for start in range(0, len(hidden_ND), rows):
        chunk = slice(start, start + rows)
        hidden_CD, scored_C1 = hidden_ND[chunk], targets_N[chunk, None] >= 0
        products = hidden_CD @ weight_VD.T, teachers_NE[chunk] @ teachers_VE.T
        losses_C2, grad_logits_CV = score(*products, targets_N[chunk].clamp(min=0), students, teachers, weights)
        sums += losses_C2.where(scored_C1, 0).sum(0)
        if with_gradients:
            torch.mul(grad_logits_CV @ weight_VD, scored_C1, out=grad_hidden_ND[chunk])
        if trains_head:
            weighted_CD = hidden_CD * scored_C1 / HEADROOM
            add_product(grad_weight_VD, grad_logits_CV.T, weighted_CD, overwrite=start == 0, factor=HEADROOM)
        del products, grad_logits_CV  # before the next chunk's are made
    return sums, (grad_hidden_ND, grad_weight_VD[: students.vocabulary] if trains_head else None)


def _score(
    product_CV: Tensor,
    teachers_CV: Tensor,
    targets_C: Tensor,
    students: _Logits,
    teachers: _Logits,
    weights: DistillWeights,
) -> tuple[Tensor, Tensor]:
    """Each row's divergence and cross-entropy, and the loss's gradient with respect to the student's product."""
    temperature, alpha = weights
    logits_CV = _capped(product_CV[:, : students.vocabulary].float(), students.soft_cap)
    shared = min(students.vocabulary, teachers.vocabulary)  # either may have spare ids, which no text has
    teachers_CV = _capped(teachers_CV[:, :shared].float(), teachers.soft_cap)

    log_students_CV = (logits_CV / temperature if temperature != 1 else logits_CV).log_softmax(1)
    log_teachers_CV = (teachers_CV.div_(temperature) if temperature != 1 else teachers_CV).log_softmax(1)
    wanted_CV = torch.exp(log_teachers_CV, out=teachers_CV)
    divergence_C = log_teachers_CV.sub_(log_students_CV[:, :shared]).mul_(wanted_CV).sum(1)

    cross_entropy_C = torch.zeros_like(divergence_C)
    if alpha < 1:
        log_plain_CV = logits_CV.log_softmax(1)
        cross_entropy_C = -log_plain_CV.gather(1, targets_C[:, None])[:, 0]
    grad_CV = log_students_CV.exp_()
    grad_CV[:, :shared].sub_(wanted_CV)
    if alpha * temperature != 1:
        grad_CV.mul_(alpha * temperature)
    if alpha < 1:
        grad_CV.add_(log_plain_CV.exp_(), alpha=1 - alpha)
        grad_CV.scatter_add_(1, targets_C[:, None], torch.full_like(cross_entropy_C[:, None], alpha - 1))
    if students.soft_cap:
        grad_CV.mul_(1 - (logits_CV / students.soft_cap).square())

    grad_CV = grad_CV.to(product_CV.dtype)
    if padding := product_CV.size(1) - students.vocabulary:
        grad_CV = F.pad(grad_CV, (0, padding))
    return torch.stack([divergence_C, cross_entropy_C], dim=1), grad_CV


def _capped(logits_CV: Tensor, soft_cap: float | None) -> Tensor:
    return logits_CV.div_(soft_cap).tanh_().mul_(soft_cap) if soft_cap else logits_CV
