"""Adds up a step's micro-batches on this rank, so that ZeRO has only one gradient to exchange."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class LocalGradients:
    """DeepSpeed's own way to do this adds in the working precision, which rounds late additions away."""

    def __init__(self, parameters: Iterable[Tensor], dtype: torch.dtype) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._dtype = dtype
        self._totals: dict[Tensor, Tensor] = {}

    def add(self, loss: Tensor) -> None:
        """Add a loss's gradients to the totals. Unlike `backward`, `autograd.grad` fires none of DeepSpeed's hooks."""
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is None:
                continue
            if parameter in self._totals:
                self._totals[parameter] += gradient
            else:  # a copy, since autograd may hand out a view, or one tensor for two parameters
                self._totals[parameter] = gradient.to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    @contextlib.contextmanager
    def joined_to(self, last_loss: Tensor) -> Iterator[Tensor]:
        """Yield a loss whose backward pass gives each parameter its total, with the last micro-batch's gradient added.

        DeepSpeed can then exchange each gradient as it appears, while the rest of that pass runs.
        """
        if not self._totals:
            yield last_loss
            return
        # This gives a gradient of zero to a parameter that the last micro-batch did not use, and so fires its hook.
        anchor = 0 * torch.stack([parameter.sum() for parameter in self._totals]).sum()
        with contextlib.ExitStack() as hooks:
            for parameter in self._totals:
                hooks.enter_context(parameter.register_hook(functools.partial(self._with_total, parameter)))
            yield last_loss + anchor

    def _with_total(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return self._totals.pop(parameter).add_(gradient).to(gradient.dtype)
