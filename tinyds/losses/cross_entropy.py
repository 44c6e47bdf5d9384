"""The loss of next-token prediction."""

from tinyds.losses.base import LossResult, Summed
from tinyds.models.language_model import Batch, LanguageModel


def cross_entropy(model: LanguageModel, batch: Batch, z_loss: float = 0.0) -> LossResult:
    output = model(batch)
    if not z_loss:
        return Summed(output.cross_entropy())
    cross_entropy_BT = -output.logprobs()
    z_BT = (output.target_logits() + cross_entropy_BT).square()  # the log-partition, with no further pass over the head
    return cross_entropy_BT + z_loss * z_BT, {"cross_entropy": cross_entropy_BT, "z": z_BT}
