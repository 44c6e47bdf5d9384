"""Changes to how a model computes, which leave its results and its parameters' names as they are.

Each replaces a module's `forward`, and not the module. That also keeps the engines' hooks out of a compiled graph.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation

from tinyds.kernels.attention import Attention
from tinyds.models.adapter import ModelAdapter

Forward = Callable[..., Any]

_TANH_GELU = functools.partial(F.gelu, approximate="tanh")  # one for all the blocks, so that they share a graph


def fuse_gelu(model: ModelAdapter) -> None:
    """Compute GPT-2's activation in one kernel, where transformers makes eight passes over memory."""
    for module in model.module.modules():
        if type(module) is NewGELUActivation:
            module.forward = _TANH_GELU


def compile_blocks(model: ModelAdapter) -> None:
    """Compile each block, and the norms around them, which would otherwise make several passes over memory each."""
    wrap_blocks_in_training(model, _compiled)
    for norm in norms_around_blocks(model):
        compiled = torch.compile(functools.partial(_in_its_inputs_type, norm.forward), dynamic=False)
        _wrap_in_training(norm, compiled)


def norms_around_blocks(model: ModelAdapter) -> list[torch.nn.Module]:
    """Those of a stock class. In a user's own, a module of such a name might do anything."""
    modules = model.modules_outside_blocks() if model.is_stock else []
    return [module for module in modules if type(module).__name__.endswith("Norm")]


def _compiled(block: torch.nn.Module, forward: Forward) -> Forward:
    compiled = torch.compile(forward, dynamic=False)
    home = type(block).__module__
    code = sys.modules[home] if home.startswith("transformers.") else None  # a user's function might do anything
    rotate_half = _rotation_by_flipping(getattr(code, "rotate_half", None))
    if rotate_half is None:
        return compiled
    return mock.patch.object(code, "rotate_half", rotate_half)(compiled)


@functools.cache  # so that all the blocks get one function, and share one graph
def _rotation_by_flipping(rotate_half: Forward | None) -> Forward | None:
    """An equal of a model's `rotate_half` that the compiler fuses with its neighbours. None if it does something else.

    RoPE swaps the halves of each head, by slicing and joining them. Inductor gives those and their gradients kernels
    of their own, which cost 6% of a step. A flip only changes where each value is read from.
    """
    for sign in (1, -1):  # some architectures turn the other way
        candidate = functools.partial(_flip_halves, sign)
        example = torch.arange(1.0, 25).view(1, 1, 2, 12)
        with contextlib.suppress(TypeError):  # there is none, or it takes more arguments
            if torch.equal(rotate_half(example), candidate(example)):  # type: ignore[misc]
                return candidate
    return None


def _flip_halves(sign: int, heads: torch.Tensor) -> torch.Tensor:
    width = heads.size(-1)
    signs = torch.where(torch.arange(width, device=heads.device) < width // 2, -sign, sign)
    return heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * signs.to(heads.dtype)


def _in_its_inputs_type(norm: Forward, hidden: torch.Tensor) -> torch.Tensor:
    """Autocast would leave a norm's result in fp32."""
    return norm(hidden).to(hidden.dtype)


def recompute_blocks(model: ModelAdapter, attention: Attention) -> None:
    """Keep only each block's input for the backward pass, which runs the block again."""

    def contexts() -> Any:
        return contextlib.nullcontext(), attention.kernels()  # by the second run, the first's kernels have been undone

    def recomputing(block: torch.nn.Module, forward: Forward) -> Forward:
        return functools.partial(checkpoint, forward, use_reentrant=False, context_fn=contexts)

    wrap_blocks_in_training(model, recomputing)


def wrap_blocks_in_training(model: ModelAdapter, wrap: Callable[[torch.nn.Module, Forward], Forward]) -> None:
    """Wrap each block's `forward`. Evaluation has nothing to recompute, and is too short to repay compiling."""
    for block in dict.fromkeys(model.blocks):
        _wrap_in_training(block, wrap(block, block.forward))


def _wrap_in_training(module: torch.nn.Module, in_training: Forward) -> None:
    module.forward = functools.partial(_choose, in_training, module.forward)


def _choose(in_training: Forward, plain: Forward, /, *args: Any, **kwargs: Any) -> Any:
    forward = in_training if torch.is_grad_enabled() else plain
    return forward(*args, **kwargs)


def compile_failure(device: torch.device) -> Exception | None:
    """The error that torch.compile gives here, as when there is no C++ compiler or Triton does not know the GPU."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each backend fails in its own way
        return error
    return None
