"""Runs a model without training it. Every engine is one of these, and so is the model that `tinyds eval` opens."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tinyds.data.loader import MicroBatch
from tinyds.runtime.distributed import World


class Inference:
    """Every rank must make the same calls, because a sharded model's forward pass is a collective."""

    def __init__(self, module: torch.nn.Module, world: World) -> None:
        """`module` is an Objective, or an engine's wrapper around one."""
        self.module = module
        self.world = world

    def token_losses(self, batch: MicroBatch, with_rivals: bool = False) -> torch.Tensor:
        """The cross-entropy of each target, in the targets' shape. It is 0 where a target is not scored.

        If ranks share each sequence, it is also 0 in the other ranks' parts.

        `with_rivals` is for tasks. It adds a last axis, which holds the target's loss and that of the likeliest other
        token. Any positions in the batch may then describe trees (kernels/tree.py).
        """
        with self._evaluating():
            return self.module(*batch, per_token=True, with_rivals=with_rivals)

    def generate(self, prompt: list[int], **generation: Any) -> list[int]:
        """The prompt and its continuation. `generation` holds arguments of transformers' `generate`."""
        prompt_BT = torch.tensor([prompt], device=self.world.device)
        with self._evaluating():
            return self.module(prompt_BT, generation=generation)[0].tolist()

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The context of a forward pass. An engine that keeps its own 16-bit weights needs none."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.module.eval()
        try:
            with torch.no_grad(), self._autocast():
                yield
        finally:
            self.module.train()
