"""A user's own `torch.optim.Optimizer`, run unchanged on any engine.

Each parameter has one owner among the ranks, which holds it whole and has an instance of the optimizer for it alone. In
a step the gradient's pieces go to the owner, and the new weights come back. So the optimizer never sees a shard, and
its state may have any shape.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tinyds.config.schema import ResolvedTraining
from tinyds.core.user_code import Factory
from tinyds.data.order import keyed_number
from tinyds.optim import own_state
from tinyds.optim.optimizer import Optimizer, Tensors, rates_of
from tinyds.runtime.hardware import seed_generators
from tinyds.runtime.sharding import Collected, Sharding

_ROUND_ELEMENTS = 1 << 25  # for each rank. It bounds the whole gradients that a rank holds at once


@dataclass(frozen=True)
class OwnOptimizer:
    """What a plan knows of the optimizer."""

    factory: Factory
    arguments: Mapping[str, Any]
    takes_weight_decay: bool  # whether training.weight_decay is to be passed, by each parameter's role
    state_bytes: int = 0  # for the whole model, as far as a trial shows

    def build(self, parameters: list[nn.Parameter], learning_rate: float, weight_decay: float) -> Any:
        decay = {"weight_decay": weight_decay} if self.takes_weight_decay else {}
        return self.factory(parameters, lr=learning_rate, **decay, **copy.deepcopy(dict(self.arguments)))


class OneParameter:
    """A whole parameter, with its instance of the optimizer."""

    def __init__(self, optimizer: OwnOptimizer, weight: Tensor, learning_rate: float, weight_decay: float) -> None:
        self.parameter = nn.Parameter(weight)
        self._optimizer = optimizer.build([self.parameter], learning_rate, weight_decay)
        self._peak = learning_rate
        self._has_stepped = False
        self._initial_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._as_built = own_state.fields_of(self._optimizer)

    def step(self, gradient: Tensor, learning_rate: float, seed: int) -> None:
        """Any noise that the optimizer draws follows from `seed`, whichever rank is the owner."""
        for group, initial in zip(self._optimizer.param_groups, self._initial_rates, strict=True):
            is_as_given = initial == self._peak or not self._peak  # a function may have scaled it for this parameter
            group["lr"] = learning_rate if is_as_given else learning_rate * initial / self._peak
        self.parameter.grad = gradient
        seed_generators(self.parameter.device, seed)
        self._optimizer.step()
        self.parameter.grad = None
        if not self._has_stepped:  # start-up saw only small tensors, and the first save may be hours away
            own_state.check_storable(self._optimizer, self.parameter)
            self._has_stepped = True

    def state(self) -> dict[str, Tensor]:
        return own_state.saved(self._optimizer, self.parameter, self._as_built)

    def restore(self, tensors: Tensors) -> None:
        own_state.restore(self._optimizer, self.parameter, tensors)


class OwnedParameters(Optimizer):
    """Takes the place of the built-in optimizers. It has no moments in pieces."""

    def __init__(
        self, optimizer: OwnOptimizer, sharding: Sharding, roles: Mapping[str, str], settings: ResolvedTraining
    ) -> None:
        super().__init__(sharding, {}, settings)
        self._optimizer = optimizer
        self._sharding = sharding
        self._settings = settings
        self._rates = {name: rates_of(name, role, settings) for name, role in roles.items()}
        self._owners = sharding.balanced_owners(roles, sharding.neighbours)
        self._owned: dict[str, OneParameter] = {}
        self._has_weights: set[str] = set()  # the parameters whose owners, on any rank, have collected them
        self._restored: dict[str, dict[str, Tensor]] = defaultdict(dict)  # kept until the first update

    @torch.no_grad()
    def update(self, gradients: Tensors, learning_rate: float) -> None:
        for owners in self._rounds(gradients):
            if not self._has_weights.issuperset(owners):
                self._build(owners)
            pieces = {name: self._sharding.pieces[name].weight for name in owners}
            wholes = self._collect(gradients, owners)
            for name, gradient in wholes.items():
                seed = keyed_number(self._settings.seed, "optimizer", self.updates, name)
                self._owned[name].step(gradient, learning_rate * self._rates[name].lr_multiplier, seed)
            self._sharding.distribute({name: self._owned[name].parameter for name in wholes}, owners, pieces)

    def _build(self, owners: Mapping[str, int]) -> None:
        """Build the instances only now, since an optimizer may keep a copy of the weights that it is built with."""
        pieces = {name: self._sharding.pieces[name].weight for name in owners}
        for name, weight in self._collect(pieces, owners).items():
            if pieces[name].numel() == weight.numel():  # this rank has it whole, and needs no second copy
                weight = pieces[name].view(weight.shape)
            multiplier, decay = self._rates[name]
            self._owned[name] = OneParameter(self._optimizer, weight, self._settings.learning_rate * multiplier, decay)
            if name in self._restored:
                self._owned[name].restore(self._restored.pop(name))
        self._has_weights.update(owners)

    def _collect(self, pieces: Tensors, owners: Mapping[str, int]) -> dict[str, Tensor]:
        wholes = self._sharding.collect([Collected(name, pieces[name], owner) for name, owner in owners.items()])
        mine = [name for name, owner in owners.items() if owner == self._sharding.world.rank]
        return dict(zip(mine, wholes, strict=True))

    def _rounds(self, names: Iterable[str]) -> list[dict[str, int]]:
        """Batches of parameters, each with its owner."""
        rounds: dict[int, dict[str, int]] = defaultdict(dict)
        loads: dict[int, int] = defaultdict(int)
        for name in names:
            owner = self._owners[name]
            rounds[loads[owner] // _ROUND_ELEMENTS][name] = owner
            loads[owner] += self._sharding.pieces[name].shape.numel()
        return [rounds[number] for number in sorted(rounds)]

    def whole_state(self) -> Iterator[tuple[str, str, Tensor]]:
        if 0 not in self._sharding.neighbours:  # the first ranks have the same
            return
        built = ((name, owned.state()) for name, owned in self._owned.items())
        for name, tensors in itertools.chain(built, self._restored.items()):
            yield from ((name, key, tensor) for key, tensor in tensors.items())

    def restore(self, name: str, key: str, whole: Tensor) -> None:
        if self._owners[name] == self._sharding.world.rank:
            self._restored[name][key] = whole.clone()
