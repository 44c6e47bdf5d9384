"""Calls a model's `forward`, and reads what it returns. own/habits.py finds out how, for a user's class.

Shapes: B sequences, T tokens in each, V vocabulary.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinyds.core.errors import UserError
from tinyds.data.loader import IGNORED
from tinyds.models.experts import routers_of

AUXILIARY_KEYS = ("output[1]", "aux_loss")


class OwnLoss(NamedTuple):
    """A loss that a model returns, and that is something other than the plain cross-entropy."""

    key: str  # among the scalars that it returns
    has_cross_entropy: bool  # if so, only the rest of it is added to the run's loss
    shifts: bool  # whether it takes the ids as its labels, and moves them along itself, as transformers does
    ignored: int | None  # the target that it does not score, if it has one
    has_class_weights: bool  # with which its mean depends on how the batch is split


class Calling(NamedTuple):
    """The defaults are those of a stock model."""

    shortest: int = 1  # sequence that it takes
    targets_argument: str | None = None
    needs_targets: bool = False  # in order to give every position's logits
    keeps_its_logits: bool = False  # so that they are seen only as it passes them to F.cross_entropy
    own_loss: OwnLoss | None = None
    auxiliary_keys: tuple[str, ...] = AUXILIARY_KEYS
    weights_its_auxiliary_loss: bool = False  # a PreTrainedModel's is otherwise taken to come unweighted
    unexplained: tuple[str, ...] = ()  # other values that have a gradient, and may be losses


class ForwardResult(NamedTuple):
    logits: Tensor
    auxiliary_loss: Tensor | None  # a mean over the sequences
    own_term: Tensor | None = None  # what the model's own loss adds to the cross-entropy, as a mean over the targets


class Returned(NamedTuple):
    logits: Tensor | None
    others: dict[str, Tensor]  # by where they are, such as output[1], loss or self.last_loss
    kind: str  # the name of the output's class

    @property
    def scalars(self) -> dict[str, Tensor]:
        return {key: each.reshape(()) if each.ndim else each for key, each in self.others.items() if _is_scalar(each)}


def run_module(
    module: nn.Module,
    calling: Calling,
    inputs_BT: Tensor,
    positions_BT: Tensor | None = None,
    targets_BT: Tensor | None = None,
) -> ForwardResult:
    """Run a forward pass over whole sequences.

    `positions_BT` is given if they restart at each document, and `targets_BT` if the model's own term is wanted.
    """
    length = inputs_BT.size(1)
    if length < calling.shortest:  # no token sees those after it
        padding = (0, calling.shortest - length)
        positions_BT = None if positions_BT is None else F.pad(positions_BT, padding)
        targets_BT = None if targets_BT is None else F.pad(targets_BT, padding, value=IGNORED)
        result = run_module(module, calling, F.pad(inputs_BT, padding), positions_BT, targets_BT)
        return result._replace(logits=result.logits[:, :length])
    if targets_BT is not None and calling.own_loss:
        return _run_with_own_loss(module, calling, calling.own_loss, inputs_BT, positions_BT, targets_BT)

    stand_in_BT = inputs_BT.contiguous() if calling.needs_targets else None
    returned = call(module, calling, inputs_BT, positions_BT, stand_in_BT)
    if returned.logits is None:
        raise UserError(
            f"{type(module).__name__} returned a {returned.kind} with no logits. Return them alone, first in a tuple, "
            "or as .logits."
        )
    return ForwardResult(returned.logits, _auxiliary_loss(calling, returned.scalars))


def _run_with_own_loss(
    module: nn.Module,
    calling: Calling,
    own: OwnLoss,
    inputs_BT: Tensor,
    positions_BT: Tensor | None,
    targets_BT: Tensor,
) -> ForwardResult:
    """The cross-entropy is taken out of the model's loss, since the run's loss has it, or something in its place."""
    # A mean over no targets is not a number, even when it is multiplied by zero, so those get stand-ins.
    seen = slice(-1) if own.shifts else slice(None)
    has_targets = (targets_BT[:, seen] != IGNORED).any()
    targets_BT = targets_BT.where(has_targets, 0)
    labels_BT = torch.cat([inputs_BT[:, :1], targets_BT[:, seen]], dim=1) if own.shifts else targets_BT
    labels_BT = labels_BT.where(labels_BT != IGNORED, own.ignored or 0).contiguous()

    returned = call(module, calling, inputs_BT, positions_BT, labels_BT)
    logits_BTV, scalars = returned.logits, returned.scalars
    if logits_BTV is None:  # given targets, it returns only its loss
        logits_BTV = run_module(module, calling, inputs_BT, positions_BT).logits
    term = scalars.get(own.key)
    if term is not None and own.has_cross_entropy:
        term = term.float() - F.cross_entropy(logits_BTV[:, seen].flatten(0, 1).float(), targets_BT[:, seen].flatten())
    return ForwardResult(logits_BTV, _auxiliary_loss(calling, scalars), None if term is None else term * has_targets)


def _auxiliary_loss(calling: Calling, scalars: Mapping[str, Tensor]) -> Tensor | None:
    return next((scalars[key] for key in calling.auxiliary_keys if key in scalars), None)


def call(
    module: Any, calling: Calling, inputs_BT: Tensor, positions_BT: Tensor | None, labels_BT: Tensor | None
) -> Returned:
    """Call the model once, with labels in the form that it takes."""
    positional, arguments = [inputs_BT], dict[str, Any]()
    if positions_BT is not None:
        arguments["position_ids"] = positions_BT
    if labels_BT is not None and calling.targets_argument:
        arguments[calling.targets_argument] = labels_BT
    if isinstance(module, PreTrainedModel):
        parameters = inspect.signature(module.forward).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        if "use_cache" in parameters or takes_any:
            arguments["use_cache"] = False
        if "input_ids" in parameters:
            arguments["input_ids"] = positional.pop()
        if "labels" in arguments and takes_any and routers_of(module):  # tinyds balances the experts itself
            arguments["output_router_logits"] = False

    before = losses_kept_by(module)
    with contextlib.ExitStack() as stack:
        scored = stack.enter_context(_scored_logits()) if calling.keeps_its_logits else []
        output = module(*positional, **arguments)
    values = _tensors_in(output, "")
    values |= {key: value for key, value in losses_kept_by(module).items() if value is not before.get(key)}
    logits = scored[0] if scored else _logits_among(values)
    others = {key: value for key, value in values.items() if value is not logits}
    if logits is not None and labels_BT is not None and logits.shape[:-1] == (inputs_BT.numel(),):
        logits = logits.unflatten(0, inputs_BT.shape)  # which it had flattened for its loss
    return Returned(logits, others, type(output).__name__)


@contextlib.contextmanager
def _scored_logits() -> Iterator[list[Tensor]]:
    """Yield a list that collects the logits of each call of F.cross_entropy, with the ids last."""
    scored, original = [], F.cross_entropy

    def noting(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scored.append(input.movedim(1, -1) if input.ndim > 2 else input)
        return original(input, *args, **kwargs)

    with mock.patch.object(F, "cross_entropy", noting):
        yield scored


def losses_kept_by(module: nn.Module, path: str = "self") -> dict[str, Tensor]:
    attributes = vars(module).items()
    return {f"{path}.{name}": value for name, value in attributes if "loss" in name and isinstance(value, Tensor)}


def _tensors_in(output: Any, key: str) -> dict[str, Tensor]:
    """The tensors in an output, at any depth, by where they are."""
    if isinstance(output, Tensor):
        return {key or "output": output}
    fields: Mapping[Any, Any] = {}
    if isinstance(output, Mapping):
        fields = output
    elif hasattr(output, "logits") or dataclasses.is_dataclass(output):
        names = [*getattr(output, "_fields", ()), *getattr(output, "__dict__", ()), "logits", "aux_loss"]
        fields = {name: getattr(output, name, None) for name in names}
    parts = {f"{key}.{name}" if key else str(name): value for name, value in fields.items()}
    if isinstance(output, tuple | list) and not fields:
        parts = {f"{key or 'output'}[{index}]": value for index, value in enumerate(output)}
    return {inner: tensor for place, value in parts.items() for inner, tensor in _tensors_in(value, place).items()}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim <= 1 and value.numel() == 1 and value.is_floating_point()


def _logits_among(values: Mapping[str, Any]) -> Tensor | None:
    """They come alone, as `logits`, or first in a tuple, where only a loss may be before them."""
    for key in ("logits", "output", "output[0]", "output[1]"):
        if isinstance(values.get(key), Tensor) and not _is_scalar(values[key]):
            return values[key]
    return None
