"""One way to run any model and to find its parts, whether its code is transformers' or the user's.

Shapes: B sequences, T tokens in each.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from tinyds.core.errors import UserError
from tinyds.models.config import ModelConfig

Model = Any  # a transformers.PreTrainedModel, or any module of the user's


class Structure(NamedTuple):
    """Where a model's parts are, by their paths."""

    blocks: tuple[str, ...]
    head: str | None  # the module that makes the logits
    constants: tuple[str, ...] = ()  # frozen parameters that are no weights, and so are kept as buffers
    read_outside: tuple[str, ...] = ()  # parameters of a block that are also used while it is not running


class ForwardResult(NamedTuple):
    logits: Tensor
    auxiliary_loss: Tensor | None  # a mean over the sequences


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

    def run(self, inputs_BT: Tensor, positions_BT: Tensor | None = None) -> ForwardResult:
        return run_module(self.module, inputs_BT, positions_BT)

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


def run_module(module: Model, inputs_BT: Tensor, positions_BT: Tensor | None = None) -> ForwardResult:
    """Run a forward pass over whole sequences. `positions_BT` is given if they restart at each document."""
    arguments: dict[str, Any] = {} if positions_BT is None else {"position_ids": positions_BT}
    if isinstance(module, PreTrainedModel):
        parameters = inspect.signature(module.forward).parameters
        if "use_cache" in parameters or any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            arguments["use_cache"] = False
        if "input_ids" in parameters:
            return _read(module, module(input_ids=inputs_BT, **arguments))
    return _read(module, module(inputs_BT, **arguments))


def _read(module: Model, output: Any) -> ForwardResult:
    """The logits come alone, first in a tuple or as `logits`, and an auxiliary loss second or as `aux_loss`."""
    if isinstance(output, Mapping):
        logits, second = output.get("logits"), output.get("aux_loss")
    elif hasattr(output, "logits"):
        logits, second = output.logits, getattr(output, "aux_loss", None)
    elif isinstance(output, tuple | list):
        logits, second, *_ = [*list(output), None, None]
    else:
        logits, second = output, None
    if not isinstance(logits, Tensor):
        raise UserError(
            f"{type(module).__name__} returned a {type(output).__name__} with no logits. Return them alone, first in a "
            "tuple, or as .logits."
        )
    if isinstance(second, Tensor) and second.numel() == 1 and second.is_floating_point():
        return ForwardResult(logits, second.reshape(()))
    return ForwardResult(logits, None)
