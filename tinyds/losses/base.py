"""A loss is a function of the model and a micro-batch. It knows nothing of engines, ranks or precision.

To add one, write a file in this package with a function of the file's name. In `LossSettings` (config/schema.py), add
that name to the choices of `type`, and a field for each further argument. The function returns a loss for each token,
alone or with named terms of the same shape:

    def focal(model, batch, focal_gamma):
        logprobs_BT = model(batch).logprobs()
        return -((1 - logprobs_BT.exp()) ** focal_gamma) * logprobs_BT, {"cross_entropy": -logprobs_BT}

The unscored tokens are masked here, and the engine divides the sum by the step's scored tokens on all ranks. Each term
is logged as its mean over the same tokens, under train/NAME. Every rank must return the same names.

Each call of the model with gradients on also trains on any auxiliary loss of its own, such as the experts' balance.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from tinyds.config.schema import LossSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.models.language_model import Batch, LanguageModel


class Summed(NamedTuple):
    """What a loss returns if it has added up the scored tokens itself."""

    total: Tensor


LossResult = Summed | Tensor | tuple[Tensor, Mapping[str, Tensor]]
Loss = Callable[[LanguageModel, Batch], LossResult]


def build_loss(settings: LossSettings, guard: Guard) -> Loss:
    """The function that `loss.type` names, with the settings that it takes."""
    function = pkgutil.resolve_name(f"tinyds.losses.{settings.type}:{settings.type}")
    _model, _batch, *taken = inspect.signature(function).parameters
    for name in settings.model_dump(exclude={"type", *taken}, exclude_defaults=True):
        guard.refuse("ignored-setting", f"loss.{name} has no effect on the loss {settings.type}", "Remove it")
    return functools.partial(function, **{name: getattr(settings, name) for name in taken})


def total_loss(loss: Loss, model: LanguageModel, whole: MicroBatch) -> Tensor:
    """The sum of a loss over the scored tokens that this rank has. Its named terms go to the step's metrics."""
    batch = model.own_part(whole)
    result = loss(model, batch)
    if isinstance(result, Summed):
        return result.total
    losses_BT, terms = result if isinstance(result, tuple) else (result, {})
    scored_BT = batch.targets_BT != IGNORED
    for name, values_BT in terms.items():
        total = _sum_of_scored(values_BT, scored_BT, f"the loss's term {name}")
        model.metrics.add_mean(f"train/{name}", total, scored_BT.sum())
    return _sum_of_scored(losses_BT, scored_BT, "the loss")


def _sum_of_scored(values_BT: Tensor, scored_BT: Tensor, name: str) -> Tensor:
    """A mean would depend on how the batch is split, so only a value for each token will do."""
    if values_BT.shape != scored_BT.shape:
        raise UserError(
            f"{name} has the shape {list(values_BT.shape)}. Return a value for each token, in the targets' shape, "
            f"{list(scored_BT.shape)}."
        )
    return values_BT.float().where(scored_BT, 0).sum()
