"""The interface of every engine, and all that they share. The unit of work is a whole optimizer step.

All that the host must learn about a step is fetched with one all-reduce, and one wait for the device.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tinyds.config.schema import ResolvedTraining
from tinyds.core.errors import TinydsError, UserError
from tinyds.core.heartbeat import heartbeat
from tinyds.data.loader import StepBatch
from tinyds.data.order import keyed_number
from tinyds.engines.runner import Inference, Runner
from tinyds.losses.base import Loss
from tinyds.optim.optimizer import Optimizer
from tinyds.optim.own import OwnedParameters, OwnOptimizer
from tinyds.optim.scaler import LossScale
from tinyds.optim.statistics import GradientStatistics
from tinyds.runtime.distributed import World
from tinyds.runtime.hardware import seed_generators
from tinyds.runtime.sharding import Collected, Piece, Sharding
from tinyds.runtime.step_metrics import StepMetrics, sum_over_ranks

_STOP_FLAGS = 8  # a stop flag is a whole number below this

_SAVE_ROUND_ELEMENTS = 1 << 24  # for each rank. It bounds the device memory that a save takes

StateTensor = tuple[str, str | None, torch.Tensor]  # a parameter's name, its moment's name or None, and the tensor


class Reading(NamedTuple):
    """The same on all ranks."""

    loss: float
    grad_norm: float | None  # before clipping; None when it was not finite, and so the step is skipped
    metrics: dict[str, float]  # by tag, if the step is logged
    stop_flag: int  # the highest that any rank raised


class Readout(NamedTuple):
    """What the caller wants to learn along with a step's loss and norm. It costs no further message or wait."""

    statistics: GradientStatistics | None = None  # given for a step that is logged
    stop_flag: Callable[[], int] = lambda: 0  # asked once, as late in the step as possible

    def read(self, loss: torch.Tensor, squared_norm: torch.Tensor, metrics: StepMetrics, world: World) -> Reading:
        """Average `loss` over the ranks, and add up their parts of `squared_norm` and of `metrics`."""
        flags = torch.zeros(_STOP_FLAGS, dtype=torch.float64, device=world.device)
        flags[self.stop_flag()].fill_(1)
        sums = {"loss": loss, "squared_norm": squared_norm, "stop_flags": flags}
        if self.statistics:
            metrics.add("gradient", self.statistics.sums, self.statistics.scalars)
            sums |= metrics.sums
        totals = sum_over_ranks(sums, world)

        grad_norm = math.sqrt(totals["squared_norm"])
        is_finite = math.isfinite(grad_norm)
        return Reading(
            loss=float(totals["loss"]) / world.size,
            grad_norm=grad_norm if is_finite else None,
            metrics=metrics.scalars(totals) if self.statistics and is_finite else {},
            stop_flag=int(totals["stop_flags"].nonzero().max()),
        )


@dataclass(frozen=True)
class StepRules:
    """What every engine needs in order to turn a batch into an update."""

    loss: Loss
    own_optimizer: OwnOptimizer | None
    roles: Mapping[str, str]  # each trained parameter's, which decides its group in the optimizer
    in_base: frozenset[str]  # the frozen parameters that are never saved, and so need no piece in fp32
    buffers: tuple[str, ...]  # those that are saved
    settings: ResolvedTraining


@dataclass(frozen=True)
class StepResult:
    reading: Reading
    learning_rate: float
    loss_scale_can_fall: bool  # if so, a skipped step is fp16's ordinary search for a scale, and not a divergence


class Engine(ABC):
    """A subclass shards the model, says which pieces this rank holds, and computes gradients."""

    def __init__(self, runner: Runner, module: torch.nn.Module, rules: StepRules, world: World) -> None:
        """`module` is the runner, or the library's wrapper around it."""
        self._runner = runner
        self.module = module
        self.world = world
        self.inference = Inference(module, world)
        self.rules = rules
        self.sharding = Sharding(self._pieces(), world)
        self.optimizer: Optimizer
        if rules.own_optimizer:
            self.optimizer = OwnedParameters(rules.own_optimizer, self.sharding, rules.roles, rules.settings)
        else:
            self.optimizer = Optimizer(self.sharding, rules.roles, rules.settings)
        self.loss_scale = LossScale(value=rules.settings.loss_scale) if rules.settings.precision == "fp16" else None
        self._has_stepped = False

    @abstractmethod
    def _pieces(self) -> dict[str, Piece]:
        """This rank's piece of each saved parameter, as a view of the storage that the library uses now."""

    @abstractmethod
    def _step(self, batch: StepBatch, learning_rate: float, loss_scale: float, readout: Readout) -> Reading:
        """Accumulate, reduce, unscale and clip the gradients, and update the weights if they are finite."""

    @abstractmethod
    def _fill(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        """Give a frozen parameter its value, in whatever form the library holds it."""

    def _publish_weights(self) -> None:  # noqa: B027 (only ZeRO has one)
        """Bring any working copy of the weights up to date, after the pieces were written to."""

    def close(self) -> None:  # noqa: B027 (most have nothing to undo)
        """Undo whatever would outlive the run."""

    def train_step(self, step: int, batch: StepBatch, learning_rate: float, readout: Readout) -> StepResult:
        """Take one optimizer step, or skip it if its gradient is not finite."""
        # Seeding each step afresh leaves no generator state for a checkpoint to carry.
        seed_generators(self.world.device, keyed_number(self.rules.settings.seed, "dropout", step, self.world.rank))
        self._runner.language_model.step = step
        reading = self._step(
            self.counted(batch), learning_rate, self.loss_scale.value if self.loss_scale else 1.0, readout
        )
        skipped = reading.grad_norm is None
        if not skipped:
            self.optimizer.updates += 1
        if not self._has_stepped:
            self._check_pieces_are_live()
            self._has_stepped = True

        loss_scale_can_fall = False
        if self.loss_scale:
            loss_scale_can_fall = self.loss_scale.can_fall(self.rules.settings)
            self.loss_scale.update(skipped, self.rules.settings)
        return StepResult(reading, learning_rate, loss_scale_can_fall)

    def counted(self, batch: StepBatch) -> StepBatch:
        """The batch, with any count of the loss's own as its divisor. That costs a step one more wait."""
        if self.rules.loss.own_count is None:
            return batch
        parts = map(self._runner.language_model.own_part, batch.micro_batches)
        (counts,) = self.world.gather_numbers(float(sum(map(self.rules.loss.count, parts))))
        return batch.divided_by(sum(counts) or 1.0)  # with nothing to count, the sums are 0

    def _count_per_rank(self, batch: StepBatch) -> float:
        """What a summed loss is divided by. The libraries then average over the ranks, which gives the global mean."""
        return batch.divisor / self.world.size

    def _check_pieces_are_live(self) -> None:
        """Stop if the library has moved the weights, as it might while it sets itself up during the first step.

        The optimizer would then update, and checkpoints would save, memory that the model no longer reads.
        """
        for name, live in self._pieces().items():
            ours = self.sharding.pieces[name]
            if live.span != ours.span or (live.span and live.weight.data_ptr() != ours.weight.data_ptr()):
                raise weights_moved(name)

    def state(self) -> Iterator[StateTensor]:
        """This rank's share of the weights and optimizer state, as copies of whole tensors on the host.

        It is assembled in rounds. In each, all ranks get about as much, and copy it to their hosts at the same time.
        """
        for tensors in self._rounds_of_state():
            wholes = self.sharding.collect(list(tensors.values()))
            owned = [key for key, tensor in tensors.items() if tensor.owner == self.world.rank]
            for (name, moment), whole in zip(owned, wholes, strict=True):
                yield name, moment, whole.cpu()
        yield from self.optimizer.whole_state()
        yield from self._buffers()

    def _rounds_of_state(self) -> list[dict[tuple[str, str | None], Collected]]:
        rounds: defaultdict[int, dict[tuple[str, str | None], Collected]] = defaultdict(dict)
        loads = [0] * self.world.size
        for name, first_owner in self.sharding.balanced_owners(self.sharding.pieces, range(self.world.size)).items():
            for turn, (moment, local) in enumerate(self._state_of(name).items()):
                owner = (first_owner + turn) % self.world.size  # spreads a large embedding's three tensors
                rounds[loads[owner] // _SAVE_ROUND_ELEMENTS][name, moment] = Collected(name, local, owner)
                loads[owner] += self.sharding.pieces[name].shape.numel()
        return [rounds[number] for number in sorted(rounds)]

    @torch.no_grad()
    def restore(self, state: Iterable[StateTensor]) -> None:
        """Load weights and optimizer state. Every rank is given every whole tensor in turn, and keeps its piece."""
        for name, moment, whole in state:
            heartbeat.beat()  # drawing a large model's first weights takes minutes
            if moment:
                if name in self.rules.roles:  # a parameter that is frozen now has no use for its moments
                    self.optimizer.restore(name, moment, whole)
            elif name in self.sharding.pieces:
                self._restore_parameter(name, whole)
            else:
                self._restore_whole(self._runner.model, name, whole)
        self._publish_weights()

    @torch.no_grad()
    def load_teacher(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, whole in tensors:
            heartbeat.beat()
            self._restore_whole(self._runner.teacher, name, whole)

    def _restore_whole(self, model: Any, name: str, whole: torch.Tensor) -> None:
        """Load a tensor that has no piece: a buffer, whose size may have changed in training, or an unsaved weight."""
        path, _, attribute = name.rpartition(".")
        tensor = getattr(model.get_submodule(path), attribute)
        if isinstance(tensor, torch.nn.Parameter):
            self._fill(tensor, whole)
        else:
            tensor.data = whole.to(tensor, copy=True)

    def _saved_parameters(self) -> dict[str, torch.nn.Parameter]:
        parameters = self._runner.model.named_parameters()
        return {name: parameter for name, parameter in parameters if name not in self.rules.in_base}

    def weights(self) -> dict[str, torch.Tensor]:
        """Whole copies of the weights and buffers that are saved, on the first rank's host. The others get none."""
        tensors = {}
        for name, piece in self.sharding.pieces.items():
            heartbeat.beat()
            for whole in self.sharding.collect([Collected(name, piece.weight, owner=0)]):
                tensors[name] = whole.cpu()
        return tensors | {name: buffer for name, _, buffer in self._buffers()}

    def _buffers(self) -> Iterator[StateTensor]:
        for name in self.rules.buffers if self.world.leads else ():  # every rank has them whole
            buffer = self._runner.model.get_buffer(name)
            yield name, None, buffer.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

    def _restore_parameter(self, name: str, whole: torch.Tensor) -> None:
        piece = self.sharding.pieces[name]
        if whole.shape != piece.shape:
            raise UserError(
                f"{name} has the shape {list(piece.shape)}, but {list(whole.shape)} in the checkpoint. Put the model "
                "back as it was, or choose another training.output_dir."
            )
        piece.weight.copy_(piece.of(whole))

    def _state_of(self, name: str) -> dict[str | None, torch.Tensor]:
        """This rank's piece of a parameter, under None, and of each of its moments."""
        state: dict[str | None, torch.Tensor] = {None: self.sharding.pieces[name].weight}
        state.update(self.optimizer.moments.get(name, {}).items())
        return state


def weights_moved(name: str) -> TinydsError:
    return TinydsError(
        f"the engine's library moved the storage of {name}, so updates would not reach the model. Install the "
        "releases of torch and deepspeed in constraints.txt, or choose another training.engine."
    )
