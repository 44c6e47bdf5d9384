"""Tries a derived micro-batch before training starts, and lowers it on all ranks if any runs out of memory.

The dry run cannot be a real step. A rank that ran out of memory there would leave the others waiting inside a
collective, from which NCCL has no way back. So each rank runs one forward and backward pass alone, on a stand-in for
the model, while a block of memory takes the place of the engine's weights, gradients and optimizer state.
"""

import dataclasses
import gc

import torch

from tinyds.data.loader import Batcher
from tinyds.engines.runner import Runner
from tinyds.kernels.sequence_parallel import SequenceGroup
from tinyds.models.parameters import replace_storage
from tinyds.planning.plan import DERIVED, Plan
from tinyds.runtime import hardware
from tinyds.runtime.distributed import World
from tinyds.trainer.setup import build_model

_DERIVED_FROM_MEMORY = ("training.per_device_train_batch_size", "training.gradient_accumulation_steps")


class _AbsentGroup(SequenceGroup):
    """Stands in for the ranks that share a sequence. Its answers have the right size, and nothing is sent."""

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        return rows.new_zeros(sum(received), *rows.shape[1:])

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def find_micro_batch_size(plan: Plan, world: World) -> Plan:
    """The plan, or one like it with a smaller micro-batch and the same global batch."""
    if any(plan.origins[key] != DERIVED for key in _DERIVED_FROM_MEMORY):
        return plan
    fitted = plan
    while (smaller := fitted.batch.halved()) and not all(world.gather(_fits(fitted, world))):
        fitted = fitted.with_training(**smaller.as_settings())
    if fitted is plan:
        return plan
    warning = (
        f"a micro-batch of {plan.batch.micro} ran out of memory, so it is lowered to {fitted.batch.micro}. The global "
        f"batch stays {plan.batch.size}."
    )
    return fitted.with_training(warning)


def _fits(plan: Plan, world: World) -> bool:
    try:
        _dry_run(plan, world.device)
        fits = True
    except (MemoryError, RuntimeError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        fits = False
    gc.collect()  # the model's hooks and wrappers make cycles, which hold its memory
    if world.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(world.device)
    return fits


def stand_in_for(plan: Plan) -> tuple[int, float]:
    """How many sequences to run, and the bytes to hold meanwhile.

    Compiling would take too long, and without it a sequence takes more memory. So for a compiled run there are fewer
    sequences, and the block of memory makes up the difference.
    """
    real, layout = plan.workload, plan.layout
    uncompiled = dataclasses.replace(real, compiled=False)
    real_bytes = real.activation_bytes(layout, plan.batch)
    for sequences in range(plan.batch.micro, 0, -1):
        dry_run_bytes = uncompiled.activation_bytes(layout, dataclasses.replace(plan.batch, micro=sequences))
        if dry_run_bytes <= real_bytes:
            break
    return sequences, max(0, layout.state_bytes(real.state, plan.batch) + real_bytes - dry_run_bytes)


def _dry_run(plan: Plan, device: torch.device) -> None:
    sequences, held_bytes = stand_in_for(plan)
    engine_state = torch.empty(int(held_bytes), dtype=torch.uint8, device=device)

    sharing = plan.batch.sequence_parallel_size
    group = _AbsentGroup(rank=0, size=sharing) if sharing > 1 else None  # the first rank has the longest part
    uncompiled = plan.with_training(torch_compile=False)
    # A replicated model has fp32 weights under autocast, and a sharded one has weights in the working precision.
    working_dtype = hardware.DTYPES[plan.training.precision]
    weights_dtype = torch.float32 if plan.layout.has_fp32_weights else working_dtype
    runner = Runner(build_model(uncompiled, device, group), working_dtype, weights_dtype)

    largest = max(parameter.numel() for parameter in runner.parameters())
    zeros = torch.zeros(largest, dtype=weights_dtype, device=device)
    replace_storage(runner.parameters(), lambda parameter: zeros[: parameter.numel()].view(parameter.shape))
    for parameter in runner.parameters():
        if parameter.requires_grad:  # `engine_state` already stands for the gradients, so each is dropped at once
            parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))

    stream, seq_len = plan.data.corpus.train[0], plan.data.seq_len
    batcher = Batcher(sequences, seq_len, plan.data.mask_after, device)
    micro_batch = batcher.collate([stream.window(0, seq_len)] * sequences).to(device)
    runner.to(device)(plan.loss.total, *micro_batch).backward()
    del engine_state
