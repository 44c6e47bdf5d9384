"""Distillation (Hinton et al., 2015): the student learns the teacher's probabilities for every next token."""

import functools

import torch
from torch import Tensor

from tinyds.kernels.distill import DistillWeights, summed_distillation
from tinyds.losses.base import LossResult, Summed
from tinyds.models.language_model import Batch, HiddenOutput, LanguageModel


def distill(
    model: LanguageModel, batch: Batch, teacher: LanguageModel, temperature: float = 1.0, alpha: float = 1.0
) -> LossResult:
    weights = DistillWeights(temperature, alpha)
    teachers = teacher(batch)  # first, so that its activations are gone before the student's are kept
    output = model(batch)
    if isinstance(output, HiddenOutput) and isinstance(teachers, HiddenOutput):
        targets_N = batch.targets_BT.flatten()
        total, divergence, cross_entropy = summed_distillation(
            output.rows, output.head, teachers.rows, teachers.head, targets_N, weights
        )
        return Summed(total, _terms(divergence, cross_entropy, alpha))

    divergence_BT = output.map_logits(functools.partial(_divergence, temperature), teachers)
    cross_entropy_BT = -output.logprobs() if alpha < 1 else torch.zeros_like(divergence_BT)
    return weights.of(divergence_BT, cross_entropy_BT), _terms(divergence_BT, cross_entropy_BT, alpha)


def _terms(divergence: Tensor, cross_entropy: Tensor, alpha: float) -> dict[str, Tensor]:
    return {"kl": divergence, "cross_entropy": cross_entropy} if alpha < 1 else {"kl": divergence}


def _divergence(temperature: float, logits_CV: Tensor, teachers_CV: Tensor) -> Tensor:
    """KL(teacher, student) for each token. Either may have spare ids, which no text has."""
    shared = min(logits_CV.size(1), teachers_CV.size(1))
    wanted_CV = (teachers_CV[:, :shared] / temperature).softmax(1)
    log_students_CV = (logits_CV / temperature).log_softmax(1)[:, :shared]
    return (torch.xlogy(wanted_CV, wanted_CV) - wanted_CV * log_students_CV.where(wanted_CV > 0, 0)).sum(1)
