"""How each engine lays a model's state out over the ranks, and what that costs in memory and in traffic.

The figures are calculated from sizes. Nothing is allocated, and no engine's library is imported.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tinyds.config.batch import Batch
from tinyds.config.schema import TrainingSettings
from tinyds.runtime.hardware import Machine

_BUCKET_ELEMENTS = 25e6  # as in the bundled ds_configs, and in a group of FSDP's


@dataclass(frozen=True)
class StateBytes:
    """The sizes of a whole model's state."""

    per_value: int  # in the working precision
    weights: int  # the fp32 master weights
    unsaved: int  # the frozen weights of a base and a teacher, which have no masters, if they are held in fp32
    unsaved_of_own_code: int  # those of them that a user's class may need in fp32
    gradient: int  # in fp32. Frozen parameters have none
    moments: int
    working_weights: int
    working_gradient: int
    outside_blocks: int  # of the working weights
    largest_block: int  # likewise
    on_gpu: bool

    @property
    def for_optimizer(self) -> int:
        return self.weights + self.gradient + self.moments

    @property
    def gathered(self) -> int:
        """The weights outside the blocks, and two blocks: the one that runs, and the one that is fetched."""
        return self.outside_blocks + 2 * self.largest_block

    @property
    def bucket(self) -> float:
        return min(self.per_value * _BUCKET_ELEMENTS, self.working_gradient)


@dataclass(frozen=True)
class Layout(ABC):
    shard_size: int  # the ranks that share one copy of the state
    once_per_step: bool  # whether whole weights and gradients are kept through a step, and exchanged only once
    offloads: bool = False  # the optimizer, to the host's memory

    has_fp32_weights: ClassVar[bool] = False  # under autocast. Otherwise the weights are in the working precision
    shards_weights: ClassVar[bool] = False
    # If the engine gives a choice of `once_per_step`: the setting that turns it off, and the words for each side.
    memory_switch: ClassVar[str | None] = None
    kept_whole: ClassVar[str] = ""
    in_every_micro_batch: ClassVar[str] = ""

    @classmethod
    def allowed(cls, training: TrainingSettings, machine: Machine, offloads: bool) -> list[Self]:
        """The layouts that the settings allow, from the least traffic to the least memory."""
        saves_memory = getattr(training, cls.memory_switch) if cls.memory_switch else cls.shards_weights
        choices = [True, False] if saves_memory == "auto" else [not saves_memory]
        shard_sizes = cls.shard_sizes(training, machine)
        return [cls(shard_size, once, offloads) for once in choices for shard_size in shard_sizes]

    @classmethod
    def shard_sizes(cls, training: TrainingSettings, machine: Machine) -> list[int]:
        return [machine.ranks]

    def as_settings(self) -> dict[str, Any]:
        """The training settings that give this layout."""
        return {self.memory_switch: not self.once_per_step} if self.memory_switch else {}

    @abstractmethod
    def state_bytes(self, state: StateBytes, batch: Batch) -> float:
        """A rank's weights, gradients and optimizer state, with the exchanges' buffers that last through the passes."""

    def last_exchange_bytes(self, state: StateBytes) -> float:
        """What is taken only as a step's last activations go."""
        return 0

    @abstractmethod
    def exchanged_bytes(self, state: StateBytes, batch: Batch) -> float:
        """The weights and gradients that each rank sends in a step, with ring collectives. It receives as much."""

    def _accumulated_bytes(self, state: StateBytes, batch: Batch) -> int:
        """The whole fp32 gradient, if micro-batches are added up before they are exchanged."""
        return state.gradient if self.once_per_step and batch.accumulation > 1 else 0

    def _exchanges(self, batch: Batch) -> int:
        return 1 if self.once_per_step else batch.accumulation

    def _reduce_scatter_share(self, state: StateBytes) -> float:
        """gloo, which CPUs use, does a reduce-scatter as a whole all-reduce."""
        return others_share(self.shard_size) * (1 if state.on_gpu else 2)


class Replicated(Layout):
    """One process, or DDP."""

    has_fp32_weights = True

    @classmethod
    def shard_sizes(cls, training: TrainingSettings, machine: Machine) -> list[int]:
        return [1]

    def state_bytes(self, state: StateBytes, batch: Batch) -> float:
        if state.per_value == 4:
            return state.for_optimizer + state.unsaved
        return state.for_optimizer + state.working_weights + state.unsaved_of_own_code

    def exchanged_bytes(self, state: StateBytes, batch: Batch) -> float:
        return 2 * others_share(batch.ranks) * state.gradient


class Fsdp(Layout):
    shards_weights = True
    memory_switch = "fsdp_reshard_after_forward"
    kept_whole = "whole weights and gradients"
    in_every_micro_batch = "reshards after each forward pass"

    @classmethod
    def shard_sizes(cls, training: TrainingSettings, machine: Machine) -> list[int]:
        if training.fsdp_shard_size is None:  # within a node if possible, since the network between nodes is slower
            return sorted({machine.ranks_per_node, machine.ranks})
        return [machine.ranks_per_node if training.fsdp_shard_size == "node" else training.fsdp_shard_size]

    def as_settings(self) -> dict[str, Any]:
        return super().as_settings() | {"fsdp_shard_size": self.shard_size}

    def state_bytes(self, state: StateBytes, batch: Batch) -> float:
        if not self.once_per_step:
            return (state.for_optimizer + state.unsaved) / self.shard_size + 3 * state.gathered
        shards = (state.weights + state.unsaved + state.moments) / self.shard_size
        return shards + state.working_weights + self._accumulated_bytes(state, batch)

    def last_exchange_bytes(self, state: StateBytes) -> float:
        """The gradient's shard, and buffers to reduce it in."""
        return state.gradient / self.shard_size + 3 * state.gathered if self.once_per_step else 0

    def exchanged_bytes(self, state: StateBytes, batch: Batch) -> float:
        gathered = state.working_weights
        if not self.once_per_step:  # each block is gathered again for the backward pass
            gathered += state.working_weights - state.outside_blocks
        in_one = others_share(self.shard_size) * gathered + self._reduce_scatter_share(state) * state.gradient
        between_replicas = 2 * others_share(batch.ranks // self.shard_size) * state.gradient / self.shard_size
        return self._exchanges(batch) * in_one + between_replicas


class _Zero(Layout):
    def _common_bytes(self, state: StateBytes, batch: Batch) -> float:
        optimizer = 0 if state.on_gpu and self.offloads else state.for_optimizer / batch.ranks
        return state.bucket + self._accumulated_bytes(state, batch) + optimizer


class Zero1(_Zero):
    memory_switch = "zero_reduce_every_micro_batch"
    kept_whole = "whole fp32 gradients"
    in_every_micro_batch = "adds micro-batches up in the working precision"

    def state_bytes(self, state: StateBytes, batch: Batch) -> float:
        return self._common_bytes(state, batch) + state.working_weights + state.working_gradient

    def exchanged_bytes(self, state: StateBytes, batch: Batch) -> float:
        """An all-reduce of the gradients, and an all-gather of the weights."""
        return 3 * others_share(self.shard_size) * state.working_gradient


class Zero2(_Zero):
    memory_switch = "zero_reduce_every_micro_batch"
    kept_whole = "whole fp32 gradients"
    in_every_micro_batch = "reduces in every micro-batch"

    def state_bytes(self, state: StateBytes, batch: Batch) -> float:
        whole_gradient = state.working_gradient if self._accumulated_bytes(state, batch) else 0
        return self._common_bytes(state, batch) + state.working_weights + whole_gradient + state.gradient / batch.ranks

    def exchanged_bytes(self, state: StateBytes, batch: Batch) -> float:
        return (2 * self._exchanges(batch) + 1) * others_share(self.shard_size) * state.working_gradient


class Zero3(_Zero):
    shards_weights = True

    def state_bytes(self, state: StateBytes, batch: Batch) -> float:
        shards = (state.working_weights + state.working_gradient) / batch.ranks
        return self._common_bytes(state, batch) + shards + 2 * state.gathered

    def exchanged_bytes(self, state: StateBytes, batch: Batch) -> float:
        # It keeps the last blocks for the backward pass, as far as its prefetching reaches.
        gathered_twice = max(0, state.working_weights - state.outside_blocks - state.per_value * _BUCKET_ELEMENTS)
        gathers = others_share(self.shard_size) * (state.working_weights + gathered_twice)
        return self._exchanges(batch) * (gathers + self._reduce_scatter_share(state) * state.working_gradient)


_LAYOUTS: dict[str, type[Layout]] = {
    "single": Replicated,
    "ddp": Replicated,
    "fsdp": Fsdp,
    "z1": Zero1,
    "z2": Zero2,
    "z3": Zero3,
}


def layouts_of(engine: str, training: TrainingSettings, machine: Machine) -> list[Layout]:
    """The layouts that the settings allow an engine such as fsdp, z2 or z2_offload."""
    name, offload, _ = engine.partition("_offload")
    return _LAYOUTS[name].allowed(training, machine, offloads=bool(offload))


def others_share(ranks: int) -> float:
    """The part of a tensor that a rank sends in an all-gather or a reduce-scatter. An all-reduce is both."""
    return (ranks - 1) / ranks
