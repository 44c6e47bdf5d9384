"""AdamW and Muon over this rank's pieces. Their state is kept by parameter name, the same way on every engine."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.optim.adamw import adamw

from tinyds.optim.groups import Hyperparameters, ParameterGroup, assign_groups
from tinyds.optim.muon import Muon
from tinyds.runtime.sharding import Sharding

_MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum",)}


class Optimizer:
    def __init__(
        self, sharding: Sharding, roles: Mapping[str, str], hyperparameters: Hyperparameters, precision: str
    ) -> None:
        """`roles` has the parameters that are trained. The others get no state."""
        self._sharding = sharding
        self._hyperparameters = hyperparameters
        self._groups = assign_groups(roles, hyperparameters)
        self._muon = Muon(sharding, hyperparameters.muon_momentum, precision)
        self.updates = 0  # steps that were not skipped, which is what AdamW's bias correction counts
        self.moments = {
            name: {moment: torch.zeros_like(sharding.pieces[name].weight) for moment in _MOMENTS[group.algorithm]}
            for name, group in self._groups.items()
        }

    @torch.no_grad()
    def update(self, gradients: Mapping[str, torch.Tensor], learning_rate: float) -> None:
        """Apply unscaled, clipped gradients. An engine may pass one step's parameters in several calls."""
        by_group: dict[ParameterGroup, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, gradient in gradients.items():
            by_group[self._groups[name]][name] = gradient
        for group, members in by_group.items():
            group_learning_rate = learning_rate * group.lr_multiplier
            if group.algorithm == "muon":
                momenta = {name: self.moments[name]["momentum"] for name in members}
                self._muon.update(members, momenta, group_learning_rate, group.weight_decay)
            else:
                self._adamw(members, group_learning_rate, group.weight_decay)

    def _adamw(self, gradients: Mapping[str, torch.Tensor], learning_rate: float, weight_decay: float) -> None:
        names = [name for name, gradient in gradients.items() if gradient.numel()]  # a rank's piece may be empty
        if not names:
            return
        weights = [self._sharding.pieces[name].weight for name in names]
        adamw(
            weights,
            [gradients[name] for name in names],
            exp_avgs=[self.moments[name]["exp_avg"] for name in names],
            exp_avg_sqs=[self.moments[name]["exp_avg_sq"] for name in names],
            max_exp_avg_sqs=[],
            state_steps=list(weights[0].new_full((len(weights),), self.updates)),
            fused=True,
            amsgrad=False,
            beta1=self._hyperparameters.adam_beta1,
            beta2=self._hyperparameters.adam_beta2,
            lr=learning_rate,
            weight_decay=weight_decay,
            eps=self._hyperparameters.adam_epsilon,
            maximize=False,
        )
