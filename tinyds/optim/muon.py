"""Muon (Jordan et al., 2024) on sharded matrices: momentum, with each matrix's update made nearly orthogonal.

Momentum is elementwise, so it stays with each piece. Orthogonalizing needs the whole matrix, so neighbouring
ranks deal the matrices out among themselves, and send the results back. The arithmetic is that of `torch.optim.Muon`
with `adjust_lr_fn="match_rms_adamw"`, which cannot run on ZeRO's flat partitions.

Shapes: N matrices of R rows and C columns.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from tinyds.optim.optimizer import Algorithm, Tensors
from tinyds.runtime.sharding import Collected

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ROUND_ELEMENTS = 1 << 25  # bounds the whole matrices that a rank holds at once


class Muon(Algorithm):
    moments = ("momentum",)
    needs_whole_matrices = True

    def update(
        self,
        gradients: Tensors,
        moments: Mapping[str, Tensors],
        n_updates: int,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        momentum = self.settings.muon_momentum
        for shape, owners in self._rounds(gradients):
            # Each of these is one launch for all the matrices of the round.
            round_gradients = [gradients[name] for name in owners]
            round_momenta = [moments[name]["momentum"] for name in owners]
            weights = [self.sharding.pieces[name].weight for name in owners]
            torch._foreach_lerp_(round_momenta, round_gradients, 1 - momentum)
            directions = torch._foreach_lerp(round_gradients, round_momenta, momentum)  # Nesterov's look-ahead
            self._orthogonalize(dict(zip(owners, directions, strict=True)), owners)
            if weight_decay:
                torch._foreach_mul_(weights, 1 - learning_rate * weight_decay)
            # This factor gives the update AdamW's usual size, so that learning rates carry over.
            size_of_adamw = 0.2 * max(shape[-2:]) ** 0.5
            torch._foreach_add_(weights, directions, alpha=-learning_rate * size_of_adamw)

    def _orthogonalize(self, pieces: Mapping[str, torch.Tensor], owners: Mapping[str, int]) -> None:
        """Replace this rank's pieces of some matrices with the same pieces of their orthogonalized versions."""
        world = self.sharding.world
        matrices = self.sharding.collect([Collected(name, pieces[name], owner) for name, owner in owners.items()])
        if matrices:
            stacked = torch.stack(matrices).to(world.device)  # a layer's experts are a stack of matrices already
            dtype = torch.bfloat16 if self.settings.precision == "bf16" else torch.float32
            matrices = list(_newton_schulz(stacked.flatten(0, -3), dtype).view(stacked.shape))
        owned = [name for name, owner in owners.items() if owner == world.rank]
        self.sharding.distribute(dict(zip(owned, matrices, strict=True)), owners, pieces)

    def _rounds(self, names: Iterable[str]) -> Iterator[tuple[torch.Size, dict[str, int]]]:
        """Batches of matrices of one shape, each matrix with the rank that orthogonalizes it."""
        by_shape = defaultdict(list)
        for name in names:
            by_shape[self.sharding.pieces[name].shape].append(name)
        ranks = self.sharding.neighbours
        for shape, alike in by_shape.items():
            per_round = len(ranks) * max(1, _ROUND_ELEMENTS // shape.numel())
            for first in range(0, len(alike), per_round):
                yield shape, dict(zip(alike[first : first + per_round], itertools.cycle(ranks)))


def _newton_schulz(matrices_NRC: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Push each matrix's singular values towards 1."""
    is_tall = matrices_NRC.size(1) > matrices_NRC.size(2)
    x = matrices_NRC.mT if is_tall else matrices_NRC
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return (x.mT if is_tall else x).float().contiguous()


ALGORITHM = Muon
