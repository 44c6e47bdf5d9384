"""Calls any model on a batch of ids, and reads what it returns."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from tinyds.core.errors import UserError
from tinyds.models.skeleton import Model


class Outputs(NamedTuple):
    logits: torch.Tensor
    auxiliary_loss: torch.Tensor | None  # a mean over the sequences


def run(model: Model, inputs_BT: torch.Tensor, positions_BT: torch.Tensor | None = None) -> Outputs:
    """Run a forward pass over whole sequences. `positions_BT` is given if they restart at each document."""
    arguments: dict[str, Any] = {} if positions_BT is None else {"position_ids": positions_BT}
    if isinstance(model, PreTrainedModel):
        parameters = inspect.signature(model.forward).parameters
        if "use_cache" in parameters or any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            arguments["use_cache"] = False
        if "input_ids" in parameters:
            return _read(model, model(input_ids=inputs_BT, **arguments))
    return _read(model, model(inputs_BT, **arguments))


def _read(model: Model, output: Any) -> Outputs:
    """The logits come alone, first in a tuple or as `logits`, and an auxiliary loss second or as `aux_loss`."""
    if isinstance(output, Mapping):
        logits, second = output.get("logits"), output.get("aux_loss")
    elif hasattr(output, "logits"):
        logits, second = output.logits, getattr(output, "aux_loss", None)
    elif isinstance(output, tuple | list):
        logits, second, *_ = [*list(output), None, None]
    else:
        logits, second = output, None
    if not isinstance(logits, torch.Tensor):
        raise UserError(
            f"{type(model).__name__} returned a {type(output).__name__} with no logits. Return them alone, first in a "
            "tuple, or as .logits."
        )
    if isinstance(second, torch.Tensor) and second.numel() == 1 and second.is_floating_point():
        return Outputs(logits, second.reshape(()))
    return Outputs(logits, None)
