"""DeepSpeed ZeRO. It shards, accumulates, reduces, unscales and clips; the update itself is ours."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tinyds.config.schema import TrainingSettings
from tinyds.data.loader import MicroBatch
from tinyds.distributed import World
from tinyds.engine.base import Engine
from tinyds.engine.zero_config import deepspeed, for_deepspeed
from tinyds.hardware import DTYPES
from tinyds.model.objective import Objective
from tinyds.model.skeleton import blocks_of, replace_storage
from tinyds.optim.groups import Group
from tinyds.sharding import Piece


class _Handover(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. It puts its flat fp32 partitions in the groups, and calls `step`."""

    receiver: Callable[[torch.Tensor], None]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for partition in group["params"]:
                self.receiver(partition)


class ZeroEngine(Engine):
    def __init__(
        self,
        objective: Objective,
        groups: Mapping[str, Group],
        training: TrainingSettings,
        world: World,
        ds_config: dict[str, Any],
    ) -> None:
        config = for_deepspeed(ds_config)
        self._stage = config["zero_optimization"]["stage"]
        self._set_local_rank = "LOCAL_RANK" not in os.environ
        self._linear = torch.nn.functional.linear  # ZeRO-3 replaces it for the whole process
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed insists on it, even with no launcher
        deepspeed.init_distributed("nccl" if world.device.type == "cuda" else "gloo", auto_mpi_discovery=False)

        shapes = {name: parameter.shape for name, parameter in objective.model.named_parameters()}
        dtype = DTYPES[training.precision]
        # Memory that is never written takes no room, and ZeRO-3 partitions it one parameter at a time.
        replace_storage(objective.parameters(), lambda parameter: torch.empty(parameter.shape, dtype=dtype))
        if self._stage == 3:
            for block in blocks_of(objective.model):  # one gather a block, and no hooks inside a compiled one
                deepspeed.utils.set_z3_leaf_module(block, True)
            deepspeed.zero.Init(module=objective, config_dict_or_path=config, dtype=dtype)
            objective.to(world.device)  # the buffers
        handover = _Handover(objective.parameters(), {"lr": 0.0})
        handover.receiver = self._update_partition
        self._engine, self._zero, *_ = deepspeed.initialize(model=objective, optimizer=handover, config=config)

        # For each flat partition, where each parameter's piece lies in it.
        self._layout: dict[torch.Tensor, dict[str, slice]] = {}
        pieces = {}
        for name, parameter in objective.model.named_parameters():
            partition, offset, span = self._locate(parameter, shapes[name].numel(), world.rank)
            place = self._layout.setdefault(partition, {})[name] = slice(offset, offset + len(span))
            pieces[name] = Piece(shapes[name], span.start, partition.detach()[place])
        for partition in self._layout:
            partition.detach().zero_()  # the padding between the pieces
        super().__init__(self._engine, pieces, groups, training, world)

    def _locate(self, parameter: Any, size: int, rank: int) -> tuple[torch.Tensor, int, range]:
        """The partition that holds this rank's piece, the piece's offset there, and its span in the parameter."""
        if self._stage == 3:
            index, offset, padded = self._zero.grad_position[self._zero.get_param_id(parameter)]
            span = range(min(size, rank * padded), min(size, (rank + 1) * padded))
            return self._zero.fp32_partitioned_groups_flat[index], offset, span
        # Each parameter is a view of one flat buffer. DeepSpeed's own map of it, which its safe_* functions use, is
        # wrong with round_robin_gradients.
        (flat,), (partition,) = self._zero.bit16_groups_flat, self._zero.single_partition_of_fp32_groups
        assert parameter.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr()
        begins = parameter.storage_offset() - flat.storage_offset() - rank * len(partition)
        span = range(max(0, -begins), min(size, len(partition) - begins))
        return (partition, begins + span.start, span) if span else (partition, 0, range(0))

    def _step(self, micro_batches: Sequence[MicroBatch], scale: float) -> tuple[torch.Tensor, float | None]:
        self._zero.loss_scaler.cur_scale = scale
        losses = []
        for batch in micro_batches:
            loss = self._engine(*batch) / batch.targets_BT.numel()
            self._engine.backward(loss)  # divides by the number of micro-batches
            self._engine.step()  # updates after the last
            losses.append(loss.detach())
        return torch.stack(losses).mean(), None if self._zero.overflow else self._norm

    def _update_partition(self, partition: torch.Tensor) -> None:
        assert partition.grad is not None
        self._norm = float(self._zero._global_grad_norm)
        self._update({name: partition.grad[place] for name, place in self._layout[partition].items()}, self._norm)

    def _publish_weights(self) -> None:
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()
        for index in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)

    def close(self) -> None:
        self._engine.destroy()
        torch.nn.functional.linear = self._linear
        # DeepSpeed keeps the process group in globals, and a later run in this process has another.
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
        if self._set_local_rank:
            del os.environ["LOCAL_RANK"]
