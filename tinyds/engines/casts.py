"""Casts a replicated model's matrices to 16 bits once a step, where autocast would do it in every forward pass."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

_FIRST_IN_LINE = 2**63


@contextlib.contextmanager
def weights_cast(modules: Iterable[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """Put a cast copy in place of the weight of each linear layer, and of the experts, among `modules`.

    Each copy stays joined to its parameter in the graph, so gradients still add up there, in fp32.
    """
    originals: dict[tuple[nn.Module, str], Any] = {
        (module, name): parameter
        for module in modules
        for name, parameter in module.named_parameters(recurse=False)
        if (type(module) in (nn.Linear, Conv1D) and name == "weight") or type(module).__name__.endswith("Experts")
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
