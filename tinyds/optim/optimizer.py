"""AdamW and Muon over this rank's pieces, with their state kept by parameter name on every engine."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.optim.adamw import adamw

from tinyds.config.schema import TrainingSettings
from tinyds.optim.groups import Group
from tinyds.optim.muon import muon_update
from tinyds.sharding import Sharding

_MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum",)}


class Optimizer:
    def __init__(self, sharding: Sharding, groups: Mapping[str, Group], training: TrainingSettings) -> None:
        self._sharding, self._groups, self._training = sharding, groups, training
        self.updates = 0  # steps that were not skipped; AdamW's bias correction counts these
        self.moments = {
            name: {moment: torch.zeros_like(piece.weight) for moment in _MOMENTS[groups[name].rule]}
            for name, piece in sharding.pieces.items()
        }

    @torch.no_grad()
    def update(self, gradients: Mapping[str, torch.Tensor], learning_rate: float) -> None:
        """Apply unscaled, clipped gradients. An engine may hand a step's parameters over in several calls."""
        by_group: dict[Group, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, gradient in gradients.items():
            by_group[self._groups[name]][name] = gradient
        for group, members in by_group.items():
            rate = learning_rate * group.lr_multiplier
            if group.rule == "muon":
                momenta = {name: self.moments[name]["momentum"] for name in members}
                muon_update(self._sharding, members, momenta, rate, group.weight_decay, self._training)
            elif held := {name: gradient for name, gradient in members.items() if gradient.numel()}:
                self._adamw(held, rate, group.weight_decay)

    def _adamw(self, gradients: Mapping[str, torch.Tensor], rate: float, weight_decay: float) -> None:
        weights = [self._sharding.pieces[name].weight for name in gradients]
        adamw(
            weights,
            list(gradients.values()),
            exp_avgs=[self.moments[name]["exp_avg"] for name in gradients],
            exp_avg_sqs=[self.moments[name]["exp_avg_sq"] for name in gradients],
            max_exp_avg_sqs=[],
            state_steps=list(weights[0].new_full((len(weights),), self.updates)),
            fused=True,
            amsgrad=False,
            beta1=self._training.adam_beta1,
            beta2=self._training.adam_beta2,
            lr=rate,
            weight_decay=weight_decay,
            eps=self._training.adam_epsilon,
            maximize=False,
        )
