"""The output head: whether the fused loss can take its place, and how it does."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tinyds.models.skeleton import Model, head_of

_ALIGNMENT = 8  # matrix products are fastest at widths that are multiples of this


@dataclass(frozen=True)
class Head:
    """An output head that the fused loss can replace: one linear layer, and then perhaps a soft cap."""

    soft_cap: float | None


def is_one_product(head: Any) -> bool:
    """Whether a head is a linear layer and no more. A hook or a replaced `forward` could do anything."""
    return type(head) is nn.Linear and not (head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head))


def soft_cap_between(model: Model, planted: Tensor, logits: Tensor) -> float | None:
    """The config's soft cap, if that is what turned the head's output into the logits."""
    cap = getattr(getattr(model, "config", None), "final_logit_softcapping", None)
    is_capped = (
        cap and logits.shape == planted.shape and torch.allclose(logits, cap * torch.tanh(planted / cap), atol=1e-5)
    )
    return cap if is_capped else None


def without_bias(hidden_ND: Tensor, head: Any) -> tuple[Tensor, Tensor]:
    """Hidden states and a weight whose product is the head's output. Any bias becomes a column of the weight."""
    if head.bias is None:
        return hidden_ND, head.weight
    columns = _ALIGNMENT - hidden_ND.size(1) % _ALIGNMENT
    bias_columns = F.pad(head.bias[:, None], (0, columns - 1))
    return F.pad(hidden_ND, (0, columns), value=1), torch.cat([head.weight, bias_columns], dim=1)


def no_logits(hidden: Tensor) -> Tensor:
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


@contextlib.contextmanager
def head_replaced(model: Model, answer: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """Put the function `answer` in place of the model's output head. Yields a list of the inputs that it gets."""
    head = head_of(model)
    path = next(name for name, module in model.named_modules() if module is head)
    stand_in = _HeadStandIn(head, answer)
    model.set_submodule(path, stand_in)
    try:
        yield stand_in.inputs
    finally:
        model.set_submodule(path, head)
