"""PyTorch's own engines: one plain process, DDP and FSDP2."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.pytorch_utils import Conv1D

from tinyds.data.loader import StepBatch
from tinyds.engines.base import Engine, Reading, Readout, StepRules
from tinyds.engines.runner import Runner
from tinyds.models.adapter import ModelAdapter
from tinyds.models.language_model import LanguageModel
from tinyds.models.lora import LowRankAdapted
from tinyds.models.parameters import replace_storage, trained_parameters
from tinyds.runtime.distributed import World
from tinyds.runtime.hardware import DTYPES
from tinyds.runtime.sharding import Piece

_GROUP_PARAMETERS = 25e6  # each FSDP group costs the host time in every micro-batch, and a small message is a slow one

_FIRST_IN_LINE = 2**63


class _NativeEngine(Engine):
    """The step of all three. PyTorch leaves accumulation, loss scaling and clipping to the caller."""

    def _reducing(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """The context of one micro-batch, which decides whether its backward pass exchanges gradients."""
        return contextlib.nullcontext()

    def _local(self, tensor: Any) -> torch.Tensor:
        """This rank's piece of a parameter or a gradient."""
        return tensor.detach().view(-1)

    def _working_weights(self) -> contextlib.AbstractContextManager[Any]:
        """The context of a step's forward and backward passes, in which any 16-bit copy of the weights is made."""
        return contextlib.nullcontext()

    def _step(self, batch: StepBatch, learning_rate: float, loss_scale: float, readout: Readout) -> Reading:
        model, losses = self._runner.language_model, []
        with model.one_step(batch.shares), self._working_weights():
            for number, micro_batch in enumerate(batch.micro_batches, 1):
                with self._reducing(is_last=number == len(batch.micro_batches)):
                    loss = self.module(self.rules.loss.total, *micro_batch) / self._count_per_rank(batch)
                    (loss * loss_scale).backward()
                losses.append(loss.detach())

        gradients = self._take_gradients()
        if readout.statistics:
            readout.statistics.observe(gradients, loss_scale)
        # This is the step's one wait for the device: the host must know whether to skip the update.
        squared_norm = self._squared_norm(gradients) / loss_scale**2
        reading = readout.read(torch.stack(losses).sum(), squared_norm, model.metrics, self.world)
        if reading.grad_norm is not None:
            factor = self._clip_factor(reading.grad_norm) / loss_scale
            if factor != 1:
                torch._foreach_mul_(list(gradients.values()), factor)
            self.optimizer.update(gradients, learning_rate)
        return reading

    def _clip_factor(self, norm: float) -> float:
        max_norm = self.rules.settings.max_grad_norm
        return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0

    def _take_gradients(self) -> dict[str, torch.Tensor]:
        """Take this rank's piece of each gradient off its parameter."""
        gradients = {}
        for name, parameter in trained_parameters(self._runner.model).items():
            gradients[name] = self._local(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
        return gradients

    def _squared_norm(self, gradients: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """This rank's part of the gradient's squared norm."""
        counted = [gradient for name, gradient in gradients.items() if name in self.sharding.counted]
        if self.world.device.type == "cuda" and counted:
            return torch.nn.utils.get_total_norm(counted).double().square()
        # On a CPU, dot is quicker than norm, and loses fewer digits on an embedding.
        zero = torch.zeros((), dtype=torch.float64, device=self.world.device)
        return sum((gradient.dot(gradient) for gradient in counted), zero)


class ReplicatedEngine(_NativeEngine):
    """Whole fp32 weights on every rank, under autocast: one plain process, or DDP."""

    def __init__(self, model: LanguageModel, rules: StepRules, world: World, ddp: bool) -> None:
        runner = Runner(
            model, DTYPES[rules.settings.precision], exchanges_gradients=ddp, has_own_loss=rules.loss.is_own
        )
        dtypes = dict.fromkeys(_kept_in_16_bits(model, rules), DTYPES[rules.settings.precision])
        storage = {
            each: torch.empty(each.shape, dtype=dtypes.get(each), device=world.device) for each in runner.parameters()
        }
        replace_storage(runner.parameters(), storage.pop)
        module: torch.nn.Module = runner.to(world.device)
        self._settings_to_undo = contextlib.ExitStack()
        if ddp:
            # Every rank has the same weights and buffers, so none need be broadcast.
            module = DistributedDataParallel(
                runner, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True
            )
            # Gradients are exchanged between the blocks anyway, so cutting each block's graph at buckets gains nothing.
            self._settings_to_undo.enter_context(torch._dynamo.config.patch(optimize_ddp=False))
        super().__init__(runner, module, rules, world)

    def _pieces(self) -> dict[str, Piece]:
        parameters = self._saved_parameters().items()
        return {name: Piece(parameter.shape, 0, self._local(parameter)) for name, parameter in parameters}

    def _fill(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        parameter.copy_(whole)

    def _reducing(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self.module, DistributedDataParallel) and not is_last:
            return self.module.no_sync()
        return contextlib.nullcontext()

    def _working_weights(self) -> contextlib.AbstractContextManager[Any]:
        model = self._runner.language_model
        dtype = DTYPES[self.rules.settings.precision]
        if dtype == torch.float32 or not model.adapter.is_stock:  # the user's code may use a layer in fp32
            return contextlib.nullcontext()
        fused_head = model.adapter.head if model.head else None  # the loss casts that one
        modules = [module for module in self._runner.model.modules() if module is not fused_head]
        if self.rules.loss.has_reference and model.teacher and model.teacher.adapter.is_stock:
            modules += [module for module in model.teacher.adapter.module.modules() if isinstance(module, nn.Embedding)]
        # Embeddings in bf16 put the whole residual stream in it, as on the sharded engines. fp16's range is too narrow
        # for that, and a CPU would add their gradients up in 16 bits.
        return weights_cast(
            modules, dtype, with_embeddings=dtype == torch.bfloat16 and self.world.device.type == "cuda"
        )

    def close(self) -> None:
        self._settings_to_undo.close()


class FsdpEngine(_NativeEngine):
    """Each parameter's rows are sharded over `shard_size` ranks, and replicated across such groups of ranks."""

    def __init__(
        self, model: LanguageModel, rules: StepRules, world: World, shard_size: int, reshard_after_forward: bool
    ) -> None:
        dtype = DTYPES[rules.settings.precision]
        runner = Runner(model, dtype, weights_dtype=dtype, exchanges_gradients=True)
        self._reshard_after_forward = reshard_after_forward
        replicas = world.size // shard_size
        mesh = init_device_mesh(world.device.type, (replicas, shard_size), mesh_dim_names=("replica", "shard"))
        self._shard_mesh = mesh["shard"]
        # FSDP2 cannot shard a scalar, so every rank keeps those whole.
        scalars = [parameter for parameter in runner.parameters() if parameter.ndim == 0]
        self._scalars = [scalar for scalar in scalars if scalar.requires_grad]
        options: dict[str, Any] = {
            "ignored_params": set(scalars),
            "mesh": mesh if replicas > 1 else self._shard_mesh,
            "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        }
        # Memory that is never written takes no room, and FSDP keeps only this rank's rows of it, a block at a time.
        replace_storage(runner.parameters(), lambda parameter: torch.empty(parameter.shape))
        replace_storage(scalars, lambda scalar: torch.empty((), device=world.device))
        # Resharding is for saving memory, so there each block is gathered alone.
        for adapter in model.adapters:
            for group in _groups_of_blocks(adapter, 0 if reshard_after_forward else _GROUP_PARAMETERS):
                fully_shard(group, reshard_after_forward=reshard_after_forward, **options)
        fully_shard(runner, reshard_after_forward=False, **options)
        super().__init__(runner, runner, rules, world)

    def _pieces(self) -> dict[str, Piece]:
        return {name: self._piece_of(parameter) for name, parameter in self._saved_parameters().items()}

    def _piece_of(self, parameter: torch.Tensor) -> Piece:
        if parameter.ndim == 0:
            return Piece(parameter.shape, 0, self._local(parameter))
        rows_per_rank = math.ceil(len(parameter) / self._shard_mesh.size())
        first_row = min(len(parameter), self._shard_mesh.get_local_rank() * rows_per_rank)
        return Piece(parameter.shape, first_row * parameter.shape[1:].numel(), self._local(parameter))

    def _fill(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        piece = self._piece_of(parameter)
        piece.weight.copy_(piece.of(whole))

    def _local(self, tensor: Any) -> torch.Tensor:
        return (tensor.detach().to_local() if tensor.ndim else tensor.detach()).view(-1)

    def _take_gradients(self) -> dict[str, torch.Tensor]:
        if self._scalars:
            local = [torch.zeros_like(scalar) if scalar.grad is None else scalar.grad for scalar in self._scalars]
            means = self.world.sum(torch.stack(local)) / self.world.size
            for scalar, mean in zip(self._scalars, means, strict=True):
                scalar.grad = mean
        return super()._take_gradients()

    @contextlib.contextmanager
    def _reducing(self, is_last: bool) -> Iterator[None]:
        module: Any = self.module
        if self._reshard_after_forward:
            module.set_requires_all_reduce(is_last)  # between replicas; the shards still reduce on every micro-batch
        else:
            module.set_requires_gradient_sync(is_last)
            module.set_reshard_after_backward(is_last)
        yield


def _groups_of_blocks(model: ModelAdapter, parameters_per_group: float) -> Iterator[list[torch.nn.Module]]:
    """Runs of blocks that FSDP gathers and reduces together. The root's group takes all that are left."""
    blocks = model.blocks
    uses = Counter(parameter for block in blocks for parameter in block.parameters())
    uses.update(model.outside_blocks())
    group: list[torch.nn.Module] = []
    for block in blocks:
        if any(uses[parameter] > 1 for parameter in block.parameters()):  # tied blocks must share a group
            continue
        group.append(block)
        if sum(parameter.numel() for member in group for parameter in member.parameters()) >= parameters_per_group:
            yield group
            group = []


def _is_multiplied_by(module: nn.Module, name: str) -> bool:
    """Whether this parameter of a stock model's module is used only in products, which autocast runs in 16 bits."""
    is_linear = type(module) in (nn.Linear, Conv1D) or isinstance(module, LowRankAdapted)
    return (is_linear and name != "bias") or type(module).__name__.endswith("Experts")


def _kept_in_16_bits(model: LanguageModel, rules: StepRules) -> set[torch.Tensor]:
    """The weights of a stock base or teacher that need no fp32 copy, since they are neither trained nor saved.

    In bf16 those include the embeddings and the norms, which puts the residual stream in it, as on the sharded engines.
    A reference has its stream in the precision of the model's, so that the two round alike and rewards start at 0.
    """

    def unsaved_in(adapter: ModelAdapter) -> set[torch.Tensor]:
        named = adapter.module.named_parameters()
        return {parameter for name, parameter in named if adapter is not model.adapter or name in rules.in_base}

    def embeddings_of(adapter: ModelAdapter) -> set[torch.Tensor]:
        return {module.weight for module in adapter.module.modules() if isinstance(module, nn.Embedding)}

    chosen: set[torch.Tensor] = set()
    for adapter in filter(lambda adapter: adapter.is_stock, model.adapters):
        unsaved, embeddings, modules = unsaved_in(adapter), embeddings_of(adapter), adapter.module.modules()
        leading = model.adapter if rules.loss.has_reference else adapter
        has_bf16_stream = rules.settings.precision == "bf16" and embeddings_of(leading) <= unsaved_in(leading)
        for module in modules:
            parameters = dict(module.named_parameters(recurse=False))
            is_in_the_stream = isinstance(module, nn.Embedding) or type(module).__name__.endswith("Norm")
            if has_bf16_stream and is_in_the_stream and unsaved.issuperset(parameters.values()):
                chosen.update(parameters.values())
            matrices = {parameter for name, parameter in parameters.items() if _is_multiplied_by(module, name)}
            chosen |= (matrices - embeddings) & unsaved
    return chosen


@contextlib.contextmanager
def weights_cast(modules: Iterable[nn.Module], dtype: torch.dtype, with_embeddings: bool) -> Iterator[None]:
    """Put a cast copy in place of the weight of each linear layer, expert and perhaps embedding among `modules`.

    That casts them once a step, where autocast would do it in every forward pass. Each copy stays joined to its
    parameter in the graph, so gradients still add up there, in fp32.
    """
    originals: dict[tuple[nn.Module, str], Any] = {
        (module, name): parameter
        for module in modules
        for name, parameter in module.named_parameters(recurse=False)
        if _is_multiplied_by(module, name) or (with_embeddings and isinstance(module, nn.Embedding))
    }
    copies = {weight: weight.to(dtype) for weight in dict.fromkeys(originals.values())}
    for copy in copies.values():
        # Autograd runs its oldest nodes last. Left so, every gradient would wait in memory until the end of the
        # backward pass, and DDP could overlap no exchange with it.
        if copy.grad_fn:
            copy.grad_fn._set_sequence_nr(_FIRST_IN_LINE)
    try:
        for (module, name), weight in originals.items():
            module._parameters[name] = copies[weight]
        yield
    finally:
        for (module, name), weight in originals.items():
            module._parameters[name] = weight
