"""Direct preference optimization (Rafailov et al., 2023), with its sigmoid loss.

An answer's reward is beta times its log-probability under the model, less that under the reference. The loss is that of
a logistic classifier, which is to give the chosen answer of each pair the higher reward.

Shapes: B sequences, T tokens in each, D documents in a micro-batch, P pairs.
"""

from collections.abc import Callable

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tinyds.losses.base import LossResult
from tinyds.models.language_model import Batch, LanguageModel, Output
from tinyds.runtime.hardware import to_device


class DirectPreference:
    takes_pairs = True

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = beta

    def count(self, batch: Batch) -> int:
        return len(_chosen_documents(batch))

    def __call__(self, model: LanguageModel, batch: Batch, reference: Callable[[Batch], Output]) -> LossResult:
        references_BT = reference(batch).logprobs()  # first, so that its activations are gone before any are kept
        output = model(batch)
        rewards_D = self.beta * output.sum_by_document(output.logprobs() - references_BT)
        chosen_P, rejected_P = sides_of(batch, rewards_D)
        margins_P = chosen_P - rejected_P
        terms = {"chosen": chosen_P, "rejected": rejected_P, "margin": margins_P, "accuracy": margins_P > 0}
        return -F.logsigmoid(margins_P).sum(), {f"rewards/{name}": term.sum() for name, term in terms.items()}


dpo = DirectPreference  # which is what loss.type calls it


def sides_of(batch: Batch, values_D: Tensor) -> tuple[Tensor, Tensor]:
    """From a value for each document, those of each pair's chosen side and those of its rejected side."""
    chosen_P = to_device(_chosen_documents(batch), values_D.device)
    return values_D[chosen_P], values_D[chosen_P + 1]


def _chosen_documents(batch: Batch) -> np.ndarray:
    """A row holds whole pairs, the chosen side first. One that only fills a batch is a single document."""
    if batch.positions_BT is None:
        return np.zeros(0, np.int64)
    documents_B = np.count_nonzero(batch.positions_BT == 0, axis=1)
    ends_B = np.cumsum(documents_B)
    return np.concatenate([np.arange(end - count, end - 1, 2) for end, count in zip(ends_B, documents_B, strict=True)])
