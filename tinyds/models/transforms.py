"""Changes to how a model computes, which leave its results and its parameters' names as they are.

Each replaces a module's `forward`, and not the module. That also keeps the engines' hooks out of a compiled graph.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation

from tinyds.kernels.attention import Attention
from tinyds.models.adapter import ModelAdapter

Forward = Callable[..., Any]


def fuse_gelu(model: ModelAdapter) -> None:
    """Compute GPT-2's activation in one kernel, where transformers makes eight passes over memory."""
    for module in model.module.modules():
        if type(module) is NewGELUActivation:
            module.forward = functools.partial(F.gelu, approximate="tanh")


def compile_blocks(model: ModelAdapter) -> None:
    wrap_blocks_in_training(model, lambda block, forward: torch.compile(forward, dynamic=False))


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
        block.forward = functools.partial(_choose, wrap(block, block.forward), block.forward)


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
