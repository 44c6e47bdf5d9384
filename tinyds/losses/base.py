"""A loss is a function of the model and a micro-batch. It knows nothing of engines, ranks or precision.

It returns a loss for each token, alone or with named terms of the same shape:

    def focal(model, batch, gamma=2.0):
        logprobs_BT = model(batch).logprobs()
        return -((1 - logprobs_BT.exp()) ** gamma) * logprobs_BT, {"cross_entropy": -logprobs_BT}

The unscored tokens are masked here, and the engine divides the sum by the step's scored tokens on all ranks. Each term
is logged as its mean over the same tokens, under train/NAME. Every rank must return the same names. A loss that is a
mean over something else is a class with `count(batch)`. It returns sums, which are divided by the step's count.

Each call of the model also trains on any loss of its own, such as the experts' balance.

To build one in, write a file in this package with a function of the file's name. In `LossSettings` (config/schema.py),
add that name to the choices of `type`, and a field for each further argument.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinyds.core.errors import UserError
from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.models.language_model import Batch, LanguageModel

# What tinyds itself logs under train/.
_TAKEN_NAMES = (
    *("loss", "learning_rate", "grad_norm", "skipped_steps", "loss_scale", "tokens_seen", "zero_grad_fraction"),
    *("balance_loss", "model_term"),
)


class Summed(NamedTuple):
    """What a loss returns if it has added up the scored tokens itself."""

    total: Tensor
    terms: Mapping[str, Tensor] = {}


LossResult = Summed | Tensor | tuple[Tensor, Mapping[str, Tensor]]


@dataclass(frozen=True)
class Loss:
    function: Callable[..., LossResult]
    own_count: Callable[[Batch], Any] | None = None  # of whatever the loss is a mean over, if that is not tokens
    has_teacher: bool = False  # whether the function takes one, which it calls as it does the model
    has_reference: bool = False  # likewise. That is the model as it began, unless loss.reference names another
    takes_pairs: bool = False  # and no other data. It is then the validation loss too
    term_names: frozenset[str] | None = None  # for a user's loss: the names of the terms that it gave at start-up

    @property
    def is_own(self) -> bool:
        return self.term_names is not None

    def total(self, model: LanguageModel, whole: MicroBatch) -> Tensor:
        """The sum of the loss over this rank's part of a micro-batch. Its named terms go to the step's metrics."""
        batch = model.own_part(whole)
        with model.collecting_own_terms() as own_terms:
            values, terms = self.values(model, batch)
        if self.term_names is not None and terms.keys() != self.term_names:
            raise UserError(
                f"the loss returned the terms {sorted(terms)}, and at start-up {sorted(self.term_names)}. Return the "
                "same ones for every batch, since the ranks add them up together."
            )
        total = values.sum()
        if own_terms:
            terms["model_term"] = torch.stack(own_terms).sum()
            total = total + terms["model_term"]
        if terms:
            count = self.count(batch)
            for name, term in terms.items():
                model.metrics.add_mean(f"train/{name}", term.sum(), count)
        return total

    def count(self, batch: Batch) -> Tensor | float:
        if self.own_count is None:
            return (batch.targets_BT != IGNORED).sum()
        count = self.own_count(batch)
        if not isinstance(count, int | float | Tensor) or torch.as_tensor(count).ndim:
            raise UserError(f"the loss's count returned {_described(count)}. Return one number.")
        return count  # a number stays on the host, so that the step need not wait for the device to read it

    def values(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and its named terms. Each is a sum, or a value for each token with 0 for the unscored ones."""
        frozen: dict[str, Any] = {}
        if self.has_teacher:
            frozen["teacher"] = model.teacher
        if self.has_reference:
            frozen["reference"] = model.teacher or model.without_adapters
        result = self.function(model, batch, **frozen)
        if isinstance(result, Summed):
            return result.total, dict(result.terms)
        has_terms = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        loss, terms = result if has_terms else (result, {})
        for name in terms:
            if name in _TAKEN_NAMES or not re.fullmatch(r"\w[\w ./-]*", str(name)):
                raise UserError(f"the loss has a term named {name!r}, which cannot be logged. Choose another name.")
        checked_terms = {name: self._checked(term, batch, f"the loss's term {name}") for name, term in terms.items()}
        return self._checked(loss, batch, "the loss"), checked_terms

    def _checked(self, values: Any, batch: Batch, name: str) -> Tensor:
        """A mean would depend on how the batch is split, so only a value for each token will do, or a counted sum."""
        if self.own_count:
            if not isinstance(values, Tensor) or values.ndim:
                raise UserError(f"{name} is {_described(values)}. A loss that has `count` returns sums, of shape [].")
            return values.float()
        if not isinstance(values, Tensor) or values.shape != batch.targets_BT.shape:
            raise UserError(
                f"{name} is {_described(values)}. Return a value for each token, in the targets' shape, "
                f"{list(batch.targets_BT.shape)}, alone or with a dict of named terms. tinyds takes the mean."
            )
        return values.float().where(batch.targets_BT != IGNORED, 0)


def _described(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
