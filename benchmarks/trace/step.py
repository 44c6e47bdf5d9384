"""Runs tinyds's own engine on the dry GPU, as rank 0 of a job. Only what needs values or other ranks is replaced."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.trace import dry_gpu
from benchmarks.trace.cards import RANKS_PER_NODE, Card
from benchmarks.trace.recorder import Collective, Kernel, Recorder
from tinyds.config.resolve import Config
from tinyds.core.errors import UserError
from tinyds.data.loader import Batcher, MicroBatch, StepBatch
from tinyds.engines import native
from tinyds.engines.base import Engine, Reading, Readout
from tinyds.engines.runner import Runner
from tinyds.kernels import attention_cuda
from tinyds.kernels.visibility import Visibility
from tinyds.models import language_model, transforms
from tinyds.models.adapter import ModelAdapter
from tinyds.models.spec import ModelSpec
from tinyds.optim.optimizer import Optimizer
from tinyds.planning.make import make_plan
from tinyds.planning.plan import Plan
from tinyds.runtime.distributed import World
from tinyds.runtime.hardware import Machine, native_precision, require_precision
from tinyds.trainer import setup, summary


class Trace(NamedTuple):
    plan: Plan
    attention: str
    launches: list[tuple[Kernel | Collective, int]]  # each with the number of times that it counts, which may be < 0
    peak_bytes: int
    graphs: int
    breaks: list[str]


def plan_for(config: Config, card: Card, ranks: int) -> Plan:
    machine = Machine(True, native_precision(dry_gpu.DEVICE), card.memory_bytes, ranks, min(ranks, RANKS_PER_NODE))
    plan = make_plan(config, machine)
    require_precision(plan.training.precision, dry_gpu.DEVICE)
    if plan.training.engine not in ("single", "fsdp"):
        raise UserError(
            "ZeRO and DDP work on the gradients' real memory, which a dry GPU does not have. Trace one process or "
            "FSDP2: leave out the ds_config and training.engine."
        )
    return plan


def trace(plan: Plan) -> Trace:
    """Count a step. All its micro-batches after the first are alike, so it is enough to run two."""
    recorder = Recorder()
    models = {id(plan.model): plan.model.build()}
    if plan.teacher:
        models[id(plan.teacher.spec)] = plan.teacher.build()
    _replace_what_needs_values(recorder, models)
    world = _join_absent_ranks(plan)
    with recorder:
        for model in models.values():
            _move_to_the_card(model.module)
        engine = setup.build_engine(plan, world)
        micro_batch = _first_micro_batch(plan)

        def launches_with(micro_batches: int) -> list[Kernel | Collective]:
            recorder.start_afresh()
            batch = StepBatch([micro_batch] * micro_batches, plan.tokens_per_step)
            engine.train_step(1, batch, plan.schedule.learning_rate, _DryReadout())
            return recorder.launches

        launches_with(1)  # which compiles
        further = plan.batch.accumulation - 1
        launches = [(launch, 1 - further) for launch in launches_with(1)]
        if further:
            launches += [(launch, further) for launch in launches_with(2)]
        peak_bytes = recorder.peak_bytes
        attention = summary.attention_kernel(plan, dry_gpu.DEVICE)
    breaks = [reason.splitlines()[0] for reason in counters["graph_break"]]
    return Trace(plan, attention, launches, peak_bytes, counters["stats"]["unique_graphs"], breaks)


class _DryReadout(Readout):
    """Says that the gradient is finite and must be clipped, which is the longest way through a step."""

    def read(self, loss: Tensor, squared_norm: Tensor, metrics: Any, world: World) -> Reading:
        world.sum(torch.stack([loss.double(), squared_norm.double()]))
        return Reading(loss=1.0, grad_norm=1e6, metrics={}, stop_flag=0)


def _replace_what_needs_values(recorder: Recorder, models: Mapping[int, ModelAdapter]) -> None:
    """`models` are by the id of their spec."""
    stock_block_mask_of = attention_cuda.block_mask_of

    def block_mask_of(visibility: Visibility) -> Any:
        first_key_BT = visibility.first_key_BT
        recorder.keys_per_query = float(np.mean(np.arange(first_key_BT.shape[1]) + 1 - first_key_BT))
        return stock_block_mask_of(visibility)

    replacements = [
        (language_model, "summed_loss", recorder.as_part("loss", language_model.summed_loss)),
        (Optimizer, "update", recorder.as_part("optimizer", Optimizer.update)),
        (attention_cuda, "block_mask_of", block_mask_of),
        (attention_cuda, "flex_failure", lambda *_: None),
        (Engine, "_check_pieces_are_live", lambda _: None),  # which compares addresses
        # A real tensor cannot become a fake one in place, so the engine is given a model that is on the card already.
        (ModelSpec, "build", lambda spec: models[id(spec)]),
        (native, "replace_storage", lambda *_: None),
        (Runner, "to", lambda module, *_: module),
        (transforms, "_rotation_by_flipping", _with_real_tensors(transforms._rotation_by_flipping)),
        # A mesh keeps its ranks in a tensor.
        (native, "init_device_mesh", _with_real_tensors(native.init_device_mesh)),
        (DeviceMesh, "__getitem__", _with_real_tensors(DeviceMesh.__getitem__)),
    ]
    for owner, name, replacement in replacements:
        mock.patch.object(owner, name, replacement).start()  # which fails if there is no such name any more


def _with_real_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with unset_fake_temporarily():
            return function(*args, **kwargs)

    return wrapper


def _move_to_the_card(model: nn.Module) -> None:
    def on_the_card(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=dry_gpu.DEVICE)

    parameters = {each: nn.Parameter(on_the_card(each), each.requires_grad) for each in model.parameters()}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            module._parameters[name] = parameters[parameter]
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = on_the_card(buffer)


def _first_micro_batch(plan: Plan) -> MicroBatch:
    """The start of the data, whose documents shape any mask."""
    data, stream = plan.data, plan.data.corpus.primary.stream("train")
    batcher = Batcher(plan.batch.micro, data.seq_len, data.mask_after, dry_gpu.DEVICE, mask_before=data.mask_before)
    samples = stream.samples(data.seq_len)
    windows = [stream.window(row % samples, data.seq_len) for row in range(plan.batch.micro)]
    return batcher.collate(windows).to(dry_gpu.DEVICE)


@dataclasses.dataclass(frozen=True)
class _DryWorld(World):
    """Rank 0 of a job whose other ranks do not exist. It works out what they would say."""

    shapes: Mapping[str, torch.Size] = dataclasses.field(default_factory=dict)
    shard_size: int = 1

    def gather(self, value: Any) -> list[Any]:
        is_the_spans = isinstance(value, dict) and value.keys() == self.shapes.keys()
        if not is_the_spans:
            return [value] * self.size
        return [{name: self._span(shape, rank) for name, shape in self.shapes.items()} for rank in range(self.size)]

    def _span(self, shape: torch.Size, rank: int) -> range:
        """The rows that FSDP2 gives a rank, as a span of the flattened parameter."""
        per_rank = math.ceil(shape[0] / self.shard_size) * shape[1:].numel() if shape else 1
        start = rank % self.shard_size * per_rank if shape else 0
        return range(shape.numel())[start : start + per_rank]


def _join_absent_ranks(plan: Plan) -> World:
    machine = plan.machine
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=machine.ranks)
    dry_gpu.install_streams()
    torch.autograd.set_multithreading_enabled(False)  # or the backward pass would run outside the recorder
    shapes, shard_size = plan.model.shapes, plan.layout.shard_size
    return _DryWorld(0, machine.ranks, machine.ranks_per_node, dry_gpu.DEVICE, shapes=shapes, shard_size=shard_size)
