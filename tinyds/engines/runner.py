"""The module that every engine wraps. It runs a function of the model and a batch, inside one forward pass.

Training, validation, tasks and generation are four such functions. They go through `forward`, because ZeRO-3 and FSDP2
gather the weights only there.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tinyds.core.heartbeat import heartbeat
from tinyds.data.loader import MicroBatch
from tinyds.models.language_model import LanguageModel
from tinyds.models.transforms import Forward, wrap_blocks_in_training
from tinyds.runtime.distributed import World

ModelFunction = Callable[[LanguageModel, MicroBatch], Tensor]


class Runner(nn.Module):
    def __init__(
        self,
        model: LanguageModel,
        working_dtype: torch.dtype = torch.float32,
        weights_dtype: torch.dtype = torch.float32,
        exchanges_gradients: bool = False,
        gathers_by_module: bool = False,
        has_own_loss: bool = False,
    ) -> None:
        """The arguments after the model describe the engine.

        `weights_dtype` is that of the weights that it gives the model. If it `exchanges_gradients`, it waits for every
        parameter's. If it `gathers_by_module`, a parameter is whole only while its module runs, as under ZeRO-3.
        DDP says if the run `has_own_loss`, which may leave even a stock model's parameter without a gradient.
        """
        super().__init__()
        self.model = model.adapter.module
        self.teacher = model.teacher.adapter.module if model.teacher else None
        self.language_model = model
        own_code = [adapter for adapter in model.adapters if not adapter.is_stock]
        self._working_dtype = working_dtype
        self._has_fp32_weights = weights_dtype == torch.float32
        # A stock model computes in the precision of its weights. The user's own may mix in fp32 buffers or constants.
        self._autocasts = working_dtype != torch.float32 and (self._has_fp32_weights or bool(own_code))
        for adapter in [] if self._has_fp32_weights else own_code:
            _cast_inputs_of_layers(adapter.module, weights_dtype)

        may_skip_gradients = exchanges_gradients and (has_own_loss or not model.adapter.is_stock)
        self._anchors_outside_blocks = may_skip_gradients and not gathers_by_module
        if may_skip_gradients:
            wrap_blocks_in_training(model.adapter, self._anchoring)

    def train(self, mode: bool = True) -> "Runner":
        self.training = mode
        self.language_model.set_training(mode)
        return self

    def forward(self, function: ModelFunction, *batch_fields: Any) -> Tensor:
        """The function's result. In training that is a loss, whose gradient then includes any auxiliary loss's.

        The batch comes as its fields, because DeepSpeed's fp16.auto_cast cannot rebuild a named tuple.
        """
        batch = MicroBatch(*batch_fields)
        heartbeat.beat()  # a step of many micro-batches may be long, but is no stall
        model = self.language_model
        with model.attention.kernels(), self._autocast(batch.inputs_BT.device):
            if not torch.is_grad_enabled():
                return function(model, batch)
            if self._anchors_outside_blocks:
                self._anchor(model.adapter.outside_blocks())
            loss = function(model, batch)
        return loss + sum(model.take_gradient_terms())

    def _autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        if not self._autocasts:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self._working_dtype, cache_enabled=self._has_fp32_weights)

    def _anchoring(self, block: nn.Module, forward: Forward) -> Forward:
        def anchored(*args: Any, **kwargs: Any) -> Any:
            self._anchor(block.parameters())
            return forward(*args, **kwargs)

        return anchored

    def _anchor(self, parameters: Iterable[Tensor]) -> None:
        if trained := [parameter for parameter in parameters if parameter.requires_grad]:
            self.language_model.add_gradient_term(_Anchor.apply(*trained))


class _Anchor(torch.autograd.Function):
    """A zero that depends on some parameters, so that each gets a gradient and no rank waits for one.

    Ranks exchange gradients as they appear, so all must get the same ones in the same order, even if the data leaves a
    parameter unused on one of them. Autograd runs the oldest node last. So an anchor that is made as a block starts
    holds back that block's gradients, and releases them together.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.layouts = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.layouts)


def _cast_inputs_of_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Give each layer inputs of its weights' precision, where autocast would not, as for a norm on a CPU."""

    def cast(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs)

    for module in model.modules():
        is_layer = not list(module.children()) and any(parameter.ndim for parameter in module.parameters())
        if is_layer:
            module.register_forward_pre_hook(cast)


class Inference:
    """Runs a model without training it. Every engine has one, and so does `tinyds eval`."""

    def __init__(self, module: nn.Module, world: World) -> None:
        """`module` is a Runner, or an engine's wrapper around one."""
        self._module = module
        self.world = world

    @torch.no_grad()
    def run(self, function: ModelFunction, batch: MicroBatch) -> Tensor:
        """Every rank must make the same calls, because a sharded model's forward pass is a collective."""
        self._module.eval()
        try:
            return self._module(function, *batch)
        finally:
            self._module.train()
