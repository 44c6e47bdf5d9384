"""The mean of the weights of a run's last checkpoints."""

import functools

import torch
from torch import Tensor

from tinyds.core.errors import UserError
from tinyds.models.pretrained import open_weights
from tinyds.models.weights import StoredWeights


def mean_of(checkpoints: list[str]) -> StoredWeights:
    """The mean of each tensor. One of whole numbers, such as a counter, is that of the last checkpoint."""
    members = [open_weights(checkpoint) for checkpoint in checkpoints]

    def mean(name: str) -> Tensor:
        last = members[-1].tensor(name)
        if not last.is_floating_point():
            return last
        total = last.to(torch.float64, copy=True)
        for member in members[:-1]:
            if name not in member.names or (tensor := member.tensor(name)).shape != last.shape:
                raise UserError(f"{name} differs in shape between {member.source} and {checkpoints[-1]}.")
            total += tensor
        return (total / len(members)).to(last.dtype)

    return StoredWeights(checkpoints[-1], {name: functools.partial(mean, name) for name in members[-1].names})
