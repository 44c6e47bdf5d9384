"""One way to run any model and to find its parts, whether its code is transformers' or the user's.

Shapes: B sequences, T tokens in each.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from tinyds.models.calling import Calling, ForwardResult, run_module
from tinyds.models.config import ModelConfig

Model = Any  # a transformers.PreTrainedModel, or any module of the user's


_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Structure(NamedTuple):
    """Where a model's parts are, by their paths, and how it is called."""

    blocks: tuple[str, ...]
    head: str | None  # the module that makes the logits
    constants: tuple[str, ...] = ()  # frozen parameters that are no weights, and so are kept as buffers
    read_outside: tuple[str, ...] = ()  # parameters of a block that are also used while it is not running
    calling: Calling = Calling()


@dataclass(frozen=True)
class ModelAdapter:
    """A model, with what tinyds knows of it."""

    module: Model
    config: ModelConfig  # a plain module is given one, with its sizes
    structure: Structure
    # transformers' own code uses every parameter in every pass, takes weights of any precision, and keeps a cache.
    is_stock: bool

    @property
    def name(self) -> str:
        return f"this {self.config.model_type} model" if self.is_stock else type(self.module).__name__

    @property
    def blocks(self) -> list[nn.Module]:
        return [self.module.get_submodule(path) for path in self.structure.blocks]

    @property
    def head(self) -> Any:
        return self.module.get_submodule(self.structure.head) if self.structure.head else None

    def modules_outside_blocks(self) -> list[nn.Module]:
        in_blocks = {module for block in self.blocks for module in block.modules()}
        return [module for module in self.module.modules() if module not in in_blocks]

    def outside_blocks(self) -> list[nn.Parameter]:
        """The parameters that are held or used outside the blocks, even if a block has them too."""
        held = [parameter for module in self.modules_outside_blocks() for parameter in module.parameters(recurse=False)]
        return list(dict.fromkeys([*held, *map(self.module.get_parameter, self.structure.read_outside)]))

    def run(
        self, inputs_BT: Tensor, positions_BT: Tensor | None = None, targets_BT: Tensor | None = None
    ) -> ForwardResult:
        return run_module(self.module, self.structure.calling, inputs_BT, positions_BT, targets_BT)

    def run_to_the_head(self, inputs_BT: Tensor, positions_BT: Tensor | None = None) -> tuple[Tensor, ForwardResult]:
        """What the output head would have been given, and the model's result with logits that score no ids."""
        calling = self.structure.calling
        with contextlib.ExitStack() as stack:
            if calling.needs_targets:  # it would go on to take the loss of those logits
                stack.enter_context(mock.patch.object(self.module, "forward", _ending_early(self.module.forward)))
            inputs = stack.enter_context(self.head_replaced(_end_here if calling.needs_targets else no_logits))
            result = run_module(self.module, calling, inputs_BT, positions_BT)
        is_padded = inputs_BT.size(1) < calling.shortest
        return inputs[0][:, : inputs_BT.size(1)] if is_padded else inputs[0], result

    def move_attributes(self, device: torch.device) -> None:
        """Move what `Module.to` leaves behind in a user's model: tensors that are plain attributes, and a `device`."""
        for module in [] if self.is_stock else self.module.modules():
            for name, value in vars(module).items():
                is_a_tree = name not in _OF_ANY_MODULE and any(type(leaf) is Tensor for leaf in tree_leaves(value))
                if is_a_tree:
                    vars(module)[name] = tree_map(lambda leaf: leaf.to(device) if type(leaf) is Tensor else leaf, value)
                elif isinstance(value, torch.device) or (name == "device" and isinstance(value, str)):
                    vars(module)[name] = type(value)(device)

    @contextlib.contextmanager
    def head_replaced(self, answer: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        """Put the function `answer` in place of the output head. Yields a list of the inputs that it gets."""
        head = self.head
        stand_in = _HeadStandIn(head, answer)
        self.module.set_submodule(self.structure.head, stand_in)
        try:
            yield stand_in.inputs
        finally:
            self.module.set_submodule(self.structure.head, head)


def no_logits(hidden: Tensor) -> Tensor:
    """A stand-in for the output head that scores no ids, and so costs nothing."""
    return hidden[..., :0]


class _ReachedTheHead(Exception):
    """Carries the logits of no ids out of a forward pass."""


def _end_here(hidden: Tensor) -> Tensor:
    raise _ReachedTheHead(no_logits(hidden))


def _ending_early(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The exception is caught inside the module's call, so that an engine's hooks around that still run."""

    @functools.wraps(forward)
    def ending_early(*args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except _ReachedTheHead as reached:
            return reached.args[0]

    return ending_early


class _HeadStandIn(nn.Module):
    def __init__(self, head: nn.Module, answer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._answer = answer
        self._head = [head]  # in a list, so that it does not become a submodule
        self.inputs: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        """A model may read its head's weight or size."""
        return getattr(self._head[0], name)

    def forward(self, hidden: Tensor) -> Tensor:
        self.inputs.append(hidden)
        return self._answer(hidden)
