"""DeepSpeed ZeRO, through its public interface. It shards, reduces, unscales and clips; the update itself is ours.

If there is room, a step's micro-batches are added up on each rank, so that ZeRO has only one gradient to exchange.
"""

import contextlib
import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

import deepspeed
import torch
from torch import Tensor

from tinyds.config.batch import Batch
from tinyds.config.ds_config.resolve import ZeroConfig
from tinyds.data.loader import StepBatch
from tinyds.engines.base import Engine, Reading, Readout, StepRules, weights_moved
from tinyds.engines.runner import Runner
from tinyds.engines.zero.internals import (
    Location,
    OptimizerAdapter,
    ZeroInternals,
    forget_process_group,
    gradients_reduced_as_they_appear,
)
from tinyds.models.language_model import LanguageModel
from tinyds.models.parameters import replace_storage, trained_parameters
from tinyds.optim.statistics import GradientStatistics
from tinyds.runtime.distributed import World
from tinyds.runtime.hardware import DTYPES
from tinyds.runtime.sharding import Piece


class LocalGradients:
    """DeepSpeed's own way to do this adds in the working precision, which rounds late additions away."""

    def __init__(self, parameters: Iterable[Tensor], dtype: torch.dtype) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._dtype = dtype
        self._totals: dict[Tensor, Tensor] = {}

    def add(self, loss: Tensor) -> None:
        """Add a loss's gradients to the totals. Unlike `backward`, `autograd.grad` fires none of DeepSpeed's hooks."""
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is None:
                continue
            if parameter in self._totals:
                self._totals[parameter] += gradient
            else:  # a copy, since autograd may hand out a view, or one tensor for two parameters
                self._totals[parameter] = gradient.to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    @contextlib.contextmanager
    def joined_to(self, last_loss: Tensor) -> Iterator[Tensor]:
        """Yield a loss whose backward pass gives each parameter its total, with the last micro-batch's gradient added.

        DeepSpeed can then exchange each gradient as it appears, while the rest of that pass runs.
        """
        if not self._totals:
            yield last_loss
            return
        # This gives a gradient of zero to a parameter that the last micro-batch did not use, and so fires its hook.
        anchor = 0 * torch.stack([parameter.sum() for parameter in self._totals]).sum()
        with contextlib.ExitStack() as hooks:
            for parameter in self._totals:
                hooks.enter_context(parameter.register_hook(functools.partial(self._with_total, parameter)))
            yield last_loss + anchor

    def _with_total(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return self._totals.pop(parameter).add_(gradient).to(gradient.dtype)


def deepspeed_runs_fp16() -> bool:
    return bool(deepspeed.get_accelerator().is_fp16_supported())


class ZeroEngine(Engine):
    """With `once_per_step`, micro-batches add up on each rank, and DeepSpeed is shown a step as a single one."""

    def __init__(
        self,
        model: LanguageModel,
        rules: StepRules,
        world: World,
        zero: ZeroConfig,
        batch: Batch,
        once_per_step: bool,
        verbose: bool,
    ) -> None:
        deepspeed.utils.logging.set_log_level_from_string("info" if verbose else "error")
        dtype = DTYPES[rules.settings.precision]
        runner = Runner(model, dtype, weights_dtype=dtype, exchanges_gradients=True, gathers_by_module=zero.stage == 3)
        self._runner = runner
        self.rules = rules
        self._shapes = {name: parameter.shape for name, parameter in self._saved_parameters().items()}
        self._stock_linear = torch.nn.functional.linear  # ZeRO-3 replaces it for the whole process
        self._local_rank = os.environ.get("LOCAL_RANK")
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed insists on it, even with no launcher
        if world.device.type == "cuda":  # it takes that for the GPU's number, which is 0 where a rank sees only its own
            os.environ["LOCAL_RANK"] = str(world.device.index)
        deepspeed.init_distributed("nccl" if world.device.type == "cuda" else "gloo", auto_mpi_discovery=False)

        config = zero.for_deepspeed(Batch(batch.micro, 1, batch.ranks) if once_per_step else batch)
        # Memory that is never written takes no room, and ZeRO-3 partitions it one parameter at a time.
        replace_storage(runner.parameters(), lambda parameter: torch.empty(parameter.shape, dtype=dtype))
        if zero.stage == 3:
            # One gather for each block, and no hooks inside a compiled one.
            for block in (block for adapter in model.adapters for block in adapter.blocks):
                deepspeed.utils.set_z3_leaf_module(block, True)
            deepspeed.zero.Init(module=runner, config_dict_or_path=config, dtype=dtype)
            runner.to(world.device)  # moves the buffers
        adapter = OptimizerAdapter(trained_parameters(runner).values(), self._update_partition)
        with gradients_reduced_as_they_appear():
            self._deepspeed, zero_optimizer, *_ = deepspeed.initialize(model=runner, optimizer=adapter, config=config)
        self._internals = ZeroInternals(zero_optimizer, zero.stage, world.rank)

        self._layout: dict[torch.Tensor, dict[str, slice]] = defaultdict(dict)  # each partition's pieces, by name
        for name, location in self._locations().items():
            self._layout[location.partition][name] = location.in_partition
        for partition in self._layout:
            partition.detach().zero_()  # for the padding between the pieces, which nothing else writes
        masters_device = next(iter(self._layout)).device
        # DeepSpeed has a frozen parameter only in the working precision. Checkpoints take its exact value from here.
        self._frozen = {
            name: _even_piece(shape, masters_device, world)
            for name, shape in self._shapes.items()
            if name not in rules.roles
        }
        self._once_per_step = once_per_step
        self._accumulation_dtype = DTYPES[zero.accumulation_precision]
        # These belong to the step in progress. DeepSpeed calls back for the update, so they cannot be arguments.
        self._learning_rate = 0.0
        self._statistics: GradientStatistics | None = None
        super().__init__(runner, self._deepspeed, rules, world)

    def _locations(self) -> dict[str, Location]:
        locations = {}
        for name, parameter in trained_parameters(self._runner.model).items():
            location = self._internals.locate(parameter, self._shapes[name].numel())
            if location is None:
                raise weights_moved(name)
            locations[name] = location
        return locations

    def _pieces(self) -> dict[str, Piece]:
        pieces = dict(self._frozen)
        for name, (partition, in_partition, start) in self._locations().items():
            pieces[name] = Piece(self._shapes[name], start, partition.detach()[in_partition])
        return {name: pieces[name] for name in self._shapes}

    def _restore_parameter(self, name: str, whole: torch.Tensor) -> None:
        super()._restore_parameter(name, whole)
        if name in self._frozen:  # which `_publish_weights` does not reach
            self._fill(self._runner.model.get_parameter(name), whole)

    def _fill(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):  # it does nothing below stage 3
            parameter.copy_(whole)

    def _step(self, batch: StepBatch, learning_rate: float, loss_scale: float, readout: Readout) -> Reading:
        self._learning_rate = learning_rate
        self._statistics = readout.statistics
        self._internals.set_loss_scale(loss_scale)
        local = LocalGradients(self._runner.parameters(), self._accumulation_dtype)
        model, losses = self._runner.language_model, []
        with model.one_step(batch.shares):
            for number, micro_batch in enumerate(batch.micro_batches, 1):
                if self._once_per_step and number < len(batch.micro_batches):
                    loss = self._runner(self.rules.loss.total, *micro_batch) / self._count_per_rank(batch)
                    local.add(loss * loss_scale)
                else:
                    loss = self._deepspeed(self.rules.loss.total, *micro_batch) / self._count_per_rank(batch)
                    with local.joined_to(loss) as joined:
                        self._deepspeed.backward(joined, scale_wrt_gas=False)
                    self._deepspeed.step()  # does nothing until the last micro-batch
                losses.append(loss.detach())
        # Every rank has the whole norm, so each contributes an equal part of its square.
        squared_norm = self._internals.gradient_norm(self.world.device).double().square() / self.world.size
        return readout.read(torch.stack(losses).sum(), squared_norm, model.metrics, self.world)

    def _update_partition(self, partition: torch.Tensor) -> None:
        """Update the pieces in one partition. DeepSpeed calls this, once the gradients are unscaled and clipped."""
        if partition not in self._layout:
            raise weights_moved("a ZeRO partition")
        assert partition.grad is not None
        gradients = {name: partition.grad[place] for name, place in self._layout[partition].items()}
        if self._statistics:
            self._statistics.observe(gradients, self._clipped_by(partition.device))
        self.optimizer.update(gradients, self._learning_rate)

    def _clipped_by(self, device: torch.device) -> torch.Tensor | float:
        max_norm = self.rules.settings.max_grad_norm
        return (max_norm / (self._internals.gradient_norm(device) + 1e-6)).clamp(max=1) if max_norm else 1.0

    def _publish_weights(self) -> None:
        self._internals.refresh_working_weights()

    def close(self) -> None:
        self._deepspeed.destroy()
        torch.nn.functional.linear = self._stock_linear
        forget_process_group()
        if self._local_rank is None:
            del os.environ["LOCAL_RANK"]
        else:
            os.environ["LOCAL_RANK"] = self._local_rank


def _even_piece(shape: torch.Size, device: torch.device, world: World) -> Piece:
    """New storage for this rank's equal share of a parameter."""
    per_rank = math.ceil(shape.numel() / world.size)
    start = min(shape.numel(), world.rank * per_rank)
    return Piece(shape, start, torch.zeros(min(per_rank, shape.numel() - start), device=device))
