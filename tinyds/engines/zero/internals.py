"""Every private attribute of DeepSpeed that tinyds touches. Check this file against each new release of DeepSpeed.

ZeRO keeps two copies of the weights. The model computes with a working copy, in the run's precision. The fp32 master
copy is flattened into partitions, and each rank holds only its own. A step makes this round trip:

1. tinyds sets the loss scale (`set_loss_scale`), which DeepSpeed believes to be static.
2. DeepSpeed runs the forward and backward passes on the working copy, and reduces the gradients so that each rank is
   left with those of its own partitions. Where memory allows it sees only the last micro-batch, to whose gradients
   `engine.py` adds those of the others.
3. DeepSpeed's `step` checks for overflow, takes the norm, unscales and clips. If anything is not finite, it stops
   there, and `gradient_norm` is infinite.
4. Otherwise it calls `step` on the optimizer that it was given, once for each partition. That is our
   `OptimizerAdapter`, which passes the partition to tinyds's optimizer. `locate` says where each parameter lies in it.
5. tinyds updates the master weights in place, through views that it made at start-up.
6. DeepSpeed copies the master partitions into the working copy. Stages 1 and 2 all-gather that at once, and stage 3
   gathers each block when it is next used.

Loading a checkpoint writes to the master weights outside a step, so `refresh_working_weights` then does part 6.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import torch

# Only the CPU's shared-memory op consults this table. It takes over a minute to compile, needs a compiler, and leaks
# files in /dev/shm, where gloo does the same job. Setting the table also spares DeepSpeed probing for every other op.
deepspeed.ops.__compatible_ops__ = {}


class OptimizerAdapter(torch.optim.Optimizer):
    """The optimizer that DeepSpeed is given. DeepSpeed swaps its partitions into the groups, and calls `step`."""

    def __init__(self, parameters: Iterable[torch.Tensor], update: Callable[[torch.Tensor], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._update = update

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for partition in group["params"]:
                self._update(partition)


class Location(NamedTuple):
    """Where this rank's piece of a parameter lies."""

    partition: torch.Tensor
    in_partition: slice
    start_in_parameter: int


class ZeroInternals:
    def __init__(self, zero_optimizer: Any, stage: int, rank: int) -> None:
        self._zero = zero_optimizer
        self._stage = stage
        self._rank = rank

    def locate(self, parameter: torch.Tensor, size: int) -> Location | None:
        """Find this rank's piece of a parameter of `size` elements. None if ZeRO no longer manages the parameter."""
        if self._stage == 3:  # every parameter is padded, and split evenly among the ranks
            index, offset, per_rank = self._zero.grad_position[self._zero.get_param_id(parameter)]
            start = min(size, self._rank * per_rank)
            length = min(size - start, per_rank)
            return Location(self._zero.fp32_partitioned_groups_flat[index], slice(offset, offset + length), start)

        # Stages 1 and 2 make all parameters views of one flat buffer, and split that evenly. DeepSpeed's own map of
        # the buffer, which its safe_* functions use, is wrong with round_robin_gradients.
        (flat,) = self._zero.bit16_groups_flat
        (partition,) = self._zero.single_partition_of_fp32_groups
        if parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
            return None
        offset = parameter.storage_offset() - flat.storage_offset() - self._rank * len(partition)
        first, last = max(0, offset), min(len(partition), offset + size)
        if first >= last:
            return Location(partition, slice(0, 0), 0)
        return Location(partition, slice(first, last), first - offset)

    def set_loss_scale(self, scale: float) -> None:
        self._zero.loss_scaler.cur_scale = scale

    def gradient_norm(self, device: torch.device) -> torch.Tensor:
        """The norm of the latest step, unscaled and before clipping. It is infinite if the step was skipped."""
        if self._zero.overflow:
            return torch.full((), torch.inf, device=device)
        return self._zero._global_grad_norm.to(device).view(())

    def refresh_working_weights(self) -> None:
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()
        for index in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)


def gradients_reduced_as_they_appear() -> contextlib.AbstractContextManager[Any]:
    """The context in which to set ZeRO-3 up, so that it gathers a block at once but watches each gradient.

    Otherwise it takes a block's gradients when the backward pass reaches the block's positional inputs. That is too
    early if the block runs twice, shares a weight, or has no such input with a gradient, as after a frozen embedding.
    """
    return mock.patch("deepspeed.runtime.zero.stage3.z3_leaf_parameter", return_value=False)


def forget_process_group() -> None:
    """Clear the globals in which DeepSpeed keeps the process group. A later run in this process has another."""
    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = None
