"""The interface of every engine, and all that they share. The unit of work is a whole optimizer step."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tinyds.config.schema import TrainingSettings
from tinyds.data.loader import MicroBatch
from tinyds.data.order import keyed_number
from tinyds.distributed import World
from tinyds.hardware import seed_generators
from tinyds.optim.groups import Group
from tinyds.optim.optimizer import Optimizer
from tinyds.optim.scaler import LossScale
from tinyds.optim.statistics import GradientStatistics
from tinyds.sharding import Piece, Sharding


@dataclass(frozen=True)
class StepStats:
    loss: torch.Tensor  # this rank's mean, left on the device until a logging step needs it
    learning_rate: float
    grad_norm: float | None  # before clipping; None when it was not finite, and so the step was skipped
    hopeless: bool  # skipped, and not because of a loss scale that can still fall
    gradients: GradientStatistics | None


class Engine(ABC):
    """A subclass shards the model, says which pieces this rank holds, and computes gradients."""

    def __init__(
        self,
        module: torch.nn.Module,
        pieces: Mapping[str, Piece],
        groups: Mapping[str, Group],
        training: TrainingSettings,
        world: World,
    ) -> None:
        self.module, self.training, self.world = module, training, world
        self.sharding = Sharding(pieces, world)
        self.optimizer = Optimizer(self.sharding, groups, training)
        self.loss_scale = LossScale(value=training.loss_scale) if training.precision == "fp16" else None
        self._learning_rate = 0.0
        self._statistics: GradientStatistics | None = None

    @abstractmethod
    def _step(self, micro_batches: Sequence[MicroBatch], scale: float) -> tuple[torch.Tensor, float | None]:
        """Accumulate, reduce, unscale and clip; call `_update` if all is finite. Returns the loss and the norm."""

    def _publish_weights(self) -> None:  # noqa: B027 (most engines compute from the master weights themselves)
        """Bring any working copy of the weights up to date with the pieces."""

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def close(self) -> None:  # noqa: B027
        """Undo whatever would outlive the run."""

    def train_step(
        self, step: int, micro_batches: Sequence[MicroBatch], learning_rate: float, measure: bool = False
    ) -> StepStats:
        # Seeding each step afresh leaves no generator state for a checkpoint to carry.
        seed_generators(self.world.device, keyed_number(self.training.seed, "dropout", step, self.world.rank))
        self._learning_rate = learning_rate
        self._statistics = GradientStatistics(self.sharding, self.training.log_layer_norms) if measure else None
        loss, norm = self._step(micro_batches, self.loss_scale.value if self.loss_scale else 1.0)
        skipped = norm is None
        hopeless = skipped and not (self.loss_scale and self.loss_scale.can_fall(self.training))
        self.optimizer.updates += not skipped
        if self.loss_scale:
            self.loss_scale.update(skipped, self.training)
        return StepStats(loss, learning_rate, norm, hopeless, None if skipped else self._statistics)

    def _clip_factor(self, norm: float) -> float:
        return min(1.0, self.training.max_grad_norm / (norm + 1e-6)) if self.training.max_grad_norm else 1.0

    def _update(self, gradients: Mapping[str, torch.Tensor], norm: float) -> None:
        if self._statistics:
            self._statistics.observe(gradients, self._clip_factor(norm))
        self.optimizer.update(gradients, self._learning_rate)

    def evaluate(self, batch: MicroBatch) -> torch.Tensor:
        """The summed loss of this rank's batch."""
        with self._inference():
            return self.module(*batch)

    def generate(self, prompt: list[int], **generation: Any) -> list[int]:
        """Every rank must ask for the same number of tokens, since each forward pass may be a collective."""
        with self._inference():
            return self.module(torch.tensor([prompt], device=self.world.device), generation=generation)[0].tolist()

    @contextlib.contextmanager
    def _inference(self) -> Iterator[None]:
        # Compiling for another mode and more shapes would cost more than these few passes do.
        eager = torch.compiler.set_stance("force_eager") if self.training.torch_compile else contextlib.nullcontext()
        self.module.eval()
        try:
            with torch.no_grad(), eager, self._precision():
                yield
        finally:
            self.module.train()

    def state(self) -> Iterator[tuple[str, str | None, torch.Tensor]]:
        """This rank's share of the state, as copies of whole tensors: (parameter, moment or None, tensor)."""
        for name, owner in self.sharding.balanced_owners().items():
            for moment, piece in self._state_of(name).items():
                for whole in self.sharding.collect({name: piece}, {name: owner}).values():
                    yield name, moment, whole.cpu()

    @torch.no_grad()
    def restore(self, state: Iterable[tuple[str, str | None, torch.Tensor]]) -> None:
        """Every rank is shown every tensor, one at a time, and keeps its piece."""
        for name, moment, whole in state:
            self._state_of(name)[moment].copy_(self.sharding.pieces[name].of(whole))
        self._publish_weights()

    def _state_of(self, name: str) -> dict[str | None, torch.Tensor]:
        return {None: self.sharding.pieces[name].weight, **self.optimizer.moments[name]}  # type: ignore[dict-item]
