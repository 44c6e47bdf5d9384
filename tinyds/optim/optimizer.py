"""The optimizer over this rank's pieces. Its state is kept by parameter name, the same way on every engine.

Each algorithm is a file in this package, named as `training.optim` names it, that defines ALGORITHM. To add one, write
that file. In `OptimizerSettings` (config/schema.py), add its name to the choices of `optim`, and any settings.
"""

import importlib
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import ClassVar, NamedTuple

import torch

from tinyds.config.schema import ResolvedTraining
from tinyds.core.errors import UserError
from tinyds.runtime.sharding import Sharding

Tensors = Mapping[str, torch.Tensor]


class Algorithm(ABC):
    """One rule for updating weights, such as AdamW."""

    moments: ClassVar[tuple[str, ...]]  # the names of its state. Each starts as zeros, in the shape of a weight's piece
    needs_whole_matrices: ClassVar[bool] = False  # it then trains only the blocks' matrices, and AdamW the rest

    def __init__(self, sharding: Sharding, settings: ResolvedTraining) -> None:
        self.sharding = sharding
        self.settings = settings

    @abstractmethod
    def update(
        self,
        gradients: Tensors,
        moments: Mapping[str, Tensors],
        n_updates: int,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        """Update the pieces that `gradients` names, and their moments. `n_updates` counts those before this one."""


def algorithm_of(role: str, optim: str) -> type[Algorithm]:
    """The algorithm that trains parameters of a role, under `training.optim`."""
    algorithm: type[Algorithm] = importlib.import_module(f"tinyds.optim.{optim}").ALGORITHM
    if algorithm.needs_whole_matrices and role != "matrix":
        return algorithm_of(role, "adamw")
    return algorithm


class Rates(NamedTuple):
    lr_multiplier: float
    weight_decay: float


class _Group(NamedTuple):
    algorithm: type[Algorithm]
    lr_multiplier: float
    weight_decay: float


def rates_of(name: str, role: str, settings: ResolvedTraining) -> Rates:
    """A role is a block's matrix, an embedding, a vector, or other (the head)."""
    decay = settings.weight_decay
    embedding_decay = settings.embedding_weight_decay
    if embedding_decay is None:
        embedding_decay = decay
    rates_by_role = {
        "matrix": (settings.matrix_lr_multiplier, decay),
        "embedding": (settings.embedding_lr_multiplier, embedding_decay),
        "vector": (1.0, 0.0),
        "other": (1.0, embedding_decay),
    }
    multiplier, decay = rates_by_role[role]
    multiplier *= math.prod(factor for pattern, factor in settings.lr_multipliers.items() if fnmatchcase(name, pattern))
    return Rates(multiplier, decay)


class Optimizer:
    def __init__(self, sharding: Sharding, roles: Mapping[str, str], settings: ResolvedTraining) -> None:
        """`roles` has the parameters that are trained. The others get no state."""
        self._groups = {
            name: _Group(algorithm_of(role, settings.optim), *rates_of(name, role, settings))
            for name, role in roles.items()
        }
        self._pieces = sharding.pieces
        kinds = {group.algorithm for group in self._groups.values()}
        self._algorithms = {kind: kind(sharding, settings) for kind in kinds}
        self.updates = 0  # steps that were not skipped, which is what AdamW's bias correction counts
        self.moments = {
            name: {moment: torch.zeros_like(sharding.pieces[name].weight) for moment in group.algorithm.moments}
            for name, group in self._groups.items()
        }

    @torch.no_grad()
    def update(self, gradients: Tensors, learning_rate: float) -> None:
        """Apply unscaled, clipped gradients. An engine may pass one step's parameters in several calls."""
        by_group: dict[_Group, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, gradient in gradients.items():
            by_group[self._groups[name]][name] = gradient
        for group, members in by_group.items():
            algorithm = self._algorithms[group.algorithm]
            algorithm.update(
                members, self.moments, self.updates, learning_rate * group.lr_multiplier, group.weight_decay
            )

    def whole_state(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """This rank's share of any state that is not in `moments`: a parameter's name, a key, and a copy."""
        return iter(())

    def restore(self, name: str, key: str, whole: torch.Tensor) -> None:
        """Load one tensor of a parameter's state. Every rank is given it whole."""
        if key not in self.moments[name]:
            raise UserError(
                f"{name} is trained by another optimizer than in the checkpoint, because the model's blocks have "
                "changed. Put the model and model.blocks_module back, or choose another training.output_dir."
            )
        self.moments[name][key].copy_(self._pieces[name].of(whole))
