"""The loss of next-token prediction."""

from tinyds.losses.base import Summed
from tinyds.models.language_model import Batch, LanguageModel


def cross_entropy(model: LanguageModel, batch: Batch) -> Summed:
    return Summed(model(batch).cross_entropy())
