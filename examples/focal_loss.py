"""A loss of your own: the focal loss (Lin et al., 2017), which gives the easy tokens less weight.

tinyds train loss.type=examples/focal_loss.py:focal loss.gamma=1
"""

from typing import Any

from torch import Tensor


def focal(model: Any, batch: Any, gamma: float = 2.0) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a loss for each token, and any terms to log. tinyds masks the unscored tokens, and takes the mean."""
    logprobs = model(batch).logprobs()  # of the targets, with the shape [sequences, tokens]
    doubt = (1 - logprobs.exp()).clamp(min=1e-6)  # at 0, a gamma below 1 would have no gradient
    return -(doubt**gamma) * logprobs, {"cross_entropy": -logprobs}
