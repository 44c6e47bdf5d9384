"""Chooses the layout and the micro-batch that talk least and compute most, of those that fit in memory."""

from tinyds.config.batch import MICRO_BATCH_TOKENS, Batch
from tinyds.config.schema import TrainingSettings
from tinyds.planning.layout import Layout, Workload
from tinyds.runtime.hardware import Machine

_GPU_MICRO_BATCH_TOKENS = 65_536  # a larger micro-batch takes more memory and is no faster
_FEWEST_EFFICIENT_TOKENS = 2048  # a layout that leaves room for less than this is not worth its saving in traffic
# The rest is for the estimate's error and for fragmentation, and on a CPU for other programs too.
_USABLE_GPU_MEMORY = 0.85
_USABLE_HOST_MEMORY = 0.5


def usable_bytes(machine: Machine) -> float:
    return machine.memory_bytes * (_USABLE_GPU_MEMORY if machine.on_gpu else _USABLE_HOST_MEMORY)


def layouts_of(engine: str, training: TrainingSettings, machine: Machine) -> list[Layout]:
    """The layouts of an engine that the settings allow, from the least traffic to the least memory."""
    if engine == "ddp":
        return [Layout(engine, 1, once_per_step=True)]
    if engine.startswith("z3"):
        return [Layout(engine, machine.ranks, once_per_step=False)]
    if engine == "fsdp":
        every_micro_batch, shard_sizes = training.fsdp_reshard_after_forward, _shard_sizes(training, machine)
    else:
        every_micro_batch, shard_sizes = training.zero_reduce_every_micro_batch, [machine.ranks]
    choices = [True, False] if every_micro_batch == "auto" else [not every_micro_batch]
    return [Layout(engine, shard_size, once_per_step) for once_per_step in choices for shard_size in shard_sizes]


def _shard_sizes(training: TrainingSettings, machine: Machine) -> list[int]:
    if training.fsdp_shard_size is None:  # within a node if possible, since the network between nodes is slower
        return sorted({machine.ranks_per_node, machine.ranks})
    return [machine.ranks_per_node if training.fsdp_shard_size == "node" else training.fsdp_shard_size]


def candidate_batches(batch: Batch, seq_len: int, training: TrainingSettings, machine: Machine) -> list[Batch]:
    """The ways to split the global batch that the settings allow, with the largest micro-batch first."""
    if training.per_device_train_batch_size or training.gradient_accumulation_steps:
        return [batch]
    tokens = _GPU_MICRO_BATCH_TOKENS if machine.on_gpu else MICRO_BATCH_TOKENS
    return batch.splits(largest_micro=max(1, tokens * batch.sequence_parallel_size // seq_len))


def fit(workload: Workload, layouts: list[Layout], batches: list[Batch], machine: Machine) -> tuple[Layout, Batch]:
    """The first layout that has room for an efficient micro-batch, with the largest that it has room for.

    Failing that, it is the last layout, with whatever fits or else the smallest micro-batch.
    """
    efficient = [batch for batch in batches if batch.tokens_on_a_rank(workload.seq_len) >= _FEWEST_EFFICIENT_TOKENS]
    choices = [(layout, batch) for layout in layouts for batch in efficient or batches[:1]]
    choices += [(layouts[-1], batch) for batch in batches]
    for layout, batch in choices:
        if workload.memory_bytes(layout, batch) <= usable_bytes(machine):
            return layout, batch
    return choices[-1]
