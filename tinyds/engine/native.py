"""PyTorch's own engines: one plain process, DDP and FSDP2."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tinyds.config.schema import TrainingSettings
from tinyds.data.loader import MicroBatch
from tinyds.distributed import World
from tinyds.engine.base import Engine
from tinyds.hardware import DTYPES
from tinyds.model.objective import Objective
from tinyds.model.skeleton import blocks_of, replace_storage
from tinyds.optim.groups import Group
from tinyds.sharding import Piece


class _NativeEngine(Engine):
    """PyTorch leaves accumulation, scaling and clipping to the caller."""

    _parameters: dict[str, Any]

    def _reducing(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _local(self, tensor: Any) -> torch.Tensor:
        return tensor.detach().view(-1)

    def _step(self, micro_batches: Sequence[MicroBatch], scale: float) -> tuple[torch.Tensor, float | None]:
        losses = []
        for number, batch in enumerate(micro_batches, 1):
            with self._reducing(last=number == len(micro_batches)):
                with self._precision():
                    loss = self.module(*batch) / (batch.targets_BT.numel() * len(micro_batches))
                (loss * scale).backward()
            losses.append(loss.detach())

        gradients = {
            name: self._local(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            for name, parameter in self._parameters.items()
        }
        norm = self._norm(gradients) / scale
        if finite := math.isfinite(norm):
            if (factor := self._clip_factor(norm) / scale) != 1:
                torch._foreach_mul_(list(gradients.values()), factor)
            self._update(gradients, norm)
        for parameter in self._parameters.values():
            parameter.grad = None
        return torch.stack(losses).sum(), norm if finite else None

    def _norm(self, gradients: Mapping[str, torch.Tensor]) -> float:
        """The step's one read from the device: the host must know whether to skip it."""
        counted = [gradient for name, gradient in gradients.items() if name in self.sharding.counted]
        if self.world.device.type == "cpu":  # where dot is quicker than norm, and loses fewer digits on a large table
            square = sum((gradient.dot(gradient) for gradient in counted), torch.zeros(()))
        else:
            square = torch.nn.utils.get_total_norm(counted).square()
        return math.sqrt(self.world.sum(square).item())


class ReplicatedEngine(_NativeEngine):
    """Whole fp32 weights on every rank, under autocast: one plain process, or DDP."""

    def __init__(
        self, objective: Objective, groups: Mapping[str, Group], training: TrainingSettings, world: World
    ) -> None:
        replace_storage(objective.parameters(), lambda parameter: torch.empty(parameter.shape, device=world.device))
        module: torch.nn.Module = objective.to(world.device)
        if training.engine == "ddp":  # every rank loads the same weights, so none need be broadcast
            module = DistributedDataParallel(module, init_sync=False, gradient_as_bucket_view=True)
        self._parameters = dict(objective.model.named_parameters())
        pieces = {name: Piece(whole.shape, 0, self._local(whole)) for name, whole in self._parameters.items()}
        super().__init__(module, pieces, groups, training, world)

    def _reducing(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self.module, DistributedDataParallel) and not last:
            return self.module.no_sync()
        return contextlib.nullcontext()

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.training.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.world.device.type, DTYPES[self.training.precision])


class FsdpEngine(_NativeEngine):
    def __init__(
        self, objective: Objective, groups: Mapping[str, Group], training: TrainingSettings, world: World
    ) -> None:
        shards = int(training.fsdp_shard_size or world.size)
        mesh = init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("copy", "shard"))
        options: dict[str, Any] = {
            "mesh": mesh if shards < world.size else mesh["shard"],
            "mp_policy": MixedPrecisionPolicy(DTYPES[training.precision], torch.float32, cast_forward_inputs=False),
        }
        # Memory that is never written takes no room, and FSDP keeps only this rank's rows of it, a block at a time.
        replace_storage(objective.parameters(), lambda parameter: torch.empty(parameter.shape))
        blocks = blocks_of(objective.model)
        uses = Counter(parameter for block in blocks for parameter in block.parameters())
        for block in blocks:
            if all(uses[parameter] <= 1 for parameter in block.parameters()):  # tied blocks must share a group
                fully_shard(block, reshard_after_forward=training.fsdp_reshard_after_forward, **options)
        fully_shard(objective, reshard_after_forward=False, **options)

        self._parameters = dict(objective.model.named_parameters())
        pieces = {}
        for name, parameter in self._parameters.items():
            first_row = min(len(parameter), mesh.get_local_rank("shard") * math.ceil(len(parameter) / shards))
            pieces[name] = Piece(parameter.shape, first_row * parameter.shape[1:].numel(), self._local(parameter))
        super().__init__(objective, pieces, groups, training, world)

    def _local(self, tensor: Any) -> torch.Tensor:
        return tensor.detach().to_local().view(-1)

    @contextlib.contextmanager
    def _reducing(self, last: bool) -> Iterator[None]:
        module: Any = self.module
        if self.training.fsdp_reshard_after_forward:
            module.set_requires_all_reduce(last)  # between replicas; the shards still reduce on every micro-batch
        else:
            module.set_requires_gradient_sync(last)
            module.set_reshard_after_backward(last)
        yield
