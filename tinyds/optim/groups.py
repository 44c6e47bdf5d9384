"""Which rule, rate and decay each parameter gets."""

from collections.abc import Mapping
from typing import NamedTuple

from tinyds.config.schema import TrainingSettings


class Group(NamedTuple):
    rule: str  # adamw or muon
    lr_multiplier: float
    weight_decay: float


def assign_groups(roles: Mapping[str, str], training: TrainingSettings) -> dict[str, Group]:
    """`roles` says what each parameter is: a block's matrix, an embedding table, a vector, or other, as the head is."""
    groups = {
        "matrix": Group(training.optim, training.matrix_lr_multiplier, training.weight_decay),
        "table": Group("adamw", training.embedding_lr_multiplier, training.weight_decay),
        "vector": Group("adamw", 1.0, 0.0),
        "other": Group("adamw", 1.0, training.weight_decay),
    }
    return {name: groups[role] for name, role in roles.items()}
