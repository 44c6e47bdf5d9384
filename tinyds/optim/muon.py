"""Muon (Jordan et al., 2024) on sharded matrices.

Momentum is elementwise, so it stays with each piece. Orthogonalizing needs the whole matrix, so the ranks deal the
matrices out among themselves, and send the results back. The arithmetic is that of `torch.optim.Muon` with
`adjust_lr_fn="match_rms_adamw"`, which cannot run on ZeRO's flat partitions.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from tinyds.config.schema import TrainingSettings
from tinyds.sharding import Sharding

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ROUND_ELEMENTS = 1 << 25  # bounds the whole matrices that a rank holds at once


def orthogonalized(matrices_NRC: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each matrix with its singular values pushed towards 1, by Newton-Schulz iteration."""
    tall = matrices_NRC.size(1) > matrices_NRC.size(2)
    x = matrices_NRC.mT if tall else matrices_NRC
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float()


def muon_update(
    sharding: Sharding,
    gradients: Mapping[str, torch.Tensor],
    momenta: Mapping[str, torch.Tensor],
    rate: float,
    weight_decay: float,
    training: TrainingSettings,
) -> None:
    beta, dtype = training.muon_momentum, torch.bfloat16 if training.precision == "bf16" else torch.float32
    for owners in _rounds(sharding, list(gradients)):
        directions = {
            name: gradients[name].lerp(momenta[name].lerp_(gradients[name], 1 - beta), beta) for name in owners
        }
        if wholes := sharding.collect(directions, owners):
            stacked = torch.stack(list(wholes.values())).to(sharding.world.device)
            wholes = dict(zip(wholes, orthogonalized(stacked, dtype), strict=True))
        sharding.distribute(wholes, owners, directions)
        for name, direction in directions.items():
            piece = sharding.pieces[name]
            like_adamw = 0.2 * max(piece.shape) ** 0.5  # gives the update AdamW's usual size, so that rates carry over
            piece.weight.mul_(1 - rate * weight_decay).add_(direction, alpha=-rate * like_adamw)


def _rounds(sharding: Sharding, names: list[str]) -> Iterator[dict[str, int]]:
    """Matrices of one shape at a time, each with the rank that orthogonalizes it."""
    by_shape = defaultdict(list)
    for name in names:
        by_shape[sharding.pieces[name].shape].append(name)
    ranks = sharding.world.size
    for shape, alike in by_shape.items():
        per_round = ranks * max(1, _ROUND_ELEMENTS // shape.numel())
        for first in range(0, len(alike), per_round):
            yield {name: turn % ranks for turn, name in enumerate(alike[first : first + per_round])}
