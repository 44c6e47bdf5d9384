"""What a user's model needs in order to run on engines that were made for regular ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def anchor(parameters: Iterable[Tensor]) -> Tensor:
    """A zero whose backward pass gives each parameter a gradient of zero.

    Ranks exchange gradients as they appear, so all must get the same ones in the same order, even if the data leaves a
    parameter unused on one of them. Autograd runs the oldest node last. So an anchor that is made as a block starts
    holds back that block's gradients, and releases them together.
    """
    return _Anchor.apply(*parameters)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.layouts = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.layouts)


def cast_inputs_of_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Give each layer inputs of its weights' precision, where autocast would not, as for a norm on a CPU.

    A buffer or a constant in fp32 makes the activations fp32, though a sharded engine has the weights in 16 bits.
    """

    def cast(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs)

    for module in model.modules():
        is_layer = not list(module.children()) and any(parameter.ndim for parameter in module.parameters())
        if is_layer:
            module.register_forward_pre_hook(cast)
