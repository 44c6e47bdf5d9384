"""From the loss settings to the loss of a plan, and the trial that a user's own loss must pass."""

import contextlib
import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tinyds.config.layer import suggestion
from tinyds.config.resolve import Config
from tinyds.config.schema import LossSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.user_code import Factory, UserCode, by_keyword, parameters_of, users_traceback
from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.kernels.attention import Attention
from tinyds.losses.base import Loss
from tinyds.models.config import converted
from tinyds.models.language_model import Batch, LanguageModel, Output
from tinyds.models.probe import TOKENS
from tinyds.models.spec import ModelSpec
from tinyds.models.teacher import Teacher
from tinyds.models.tracing import random_tokens
from tinyds.planning.plan import DataPlan

_TRIAL_ROWS = 4
_TERM = "the term "
_FROZEN_MODELS = ("teacher", "reference")  # the arguments that are given as models


def plan_loss(config: Config, code: UserCode | None, guard: Guard) -> tuple[Loss, LossSettings]:
    """The loss that `loss.type` names, and its settings with the function's own defaults filled in."""
    settings = config.settings.loss
    function = code.factory if code else pkgutil.resolve_name(f"tinyds.losses.{settings.type}:{settings.type}")
    is_class = inspect.isclass(function)
    parameters = list(parameters_of(function.forward if isinstance(function, nn.Module) else function).values())
    if not is_class and len(parameters) < 2:
        raise UserError(f"the loss {settings.type} must take the model and a batch, as in `def loss(model, batch)`.")
    if is_class and function.__init__ is nn.Module.__init__:  # whose signature takes anything, and whose code nothing
        parameters = []
    named, takes_any = by_keyword(parameters if is_class else parameters[2:])

    if is_class:
        called_with = parameters_of(getattr(function, "forward" if hasattr(function, "forward") else "__call__"))
        named |= {name: each for name, each in called_with.items() if name in _FROZEN_MODELS}

    arguments = _stated_arguments(config, named, takes_any, guard)
    defaults = {name: each.default for name, each in named.items() if name not in (*arguments, "reference")}
    for name, default in defaults.items():
        if default is inspect.Parameter.empty:
            raise UserError(f"the loss {settings.type} needs the argument {name}. Add loss.{name}=VALUE.")
    recorded = {name: value for name, value in defaults.items() if type(value) in (bool, int, float, str)}
    resolved = settings.model_copy(update=recorded | arguments)
    has_teacher = arguments.pop("teacher", None) is not None
    has_reference = arguments.pop("reference", None) is not None or "reference" in named
    if has_teacher and has_reference:
        raise UserError(f"the loss {settings.type} may take a teacher or a reference, but not both.")
    if settings.type == "distill" and (settings.alpha or 0) > 1:
        raise UserError(f"loss.alpha is the teacher's share of the loss, so it cannot be {settings.alpha:g}.")
    for each in parameters if is_class else ():
        if each.name in _FROZEN_MODELS:
            raise UserError(
                f"the loss {settings.type} must take its {each.name} in __call__, and not in its constructor."
            )
    if is_class:
        with users_traceback(f"building the loss {settings.type}"):
            function, arguments = function(**arguments), {}
    _refuse_parameters(function, settings.type)
    count, takes_pairs = getattr(function, "count", None), getattr(function, "takes_pairs", False)
    if takes_pairs and count is None:
        raise UserError(f"the loss {settings.type} takes pairs, so it needs a method count(batch) that counts them.")
    return Loss(functools.partial(function, **arguments), count, has_teacher, has_reference, takes_pairs), resolved


def _stated_arguments(
    config: Config, named: Mapping[str, inspect.Parameter], takes_any: bool, guard: Guard
) -> dict[str, Any]:
    settings, arguments = config.settings.loss, {}
    for name, value in settings:
        field = LossSettings.model_fields.get(name)
        is_default = field is not None and value == field.default
        if name == "type" or (is_default and (value is None or name not in named or not config.stated(f"loss.{name}"))):
            continue
        if name in named:
            arguments[name] = converted(value, named[name].annotation)
        elif takes_any:
            arguments[name] = value
        elif field:
            guard.refuse("ignored-setting", f"loss.{name} has no effect on the loss {settings.type}", "Remove it")
        else:
            hint = did_you_mean(name, named) or suggestion(name)
            raise UserError(f"loss.{name} is not an argument of the loss {settings.type}.{hint}")
    return arguments


def _refuse_parameters(function: Factory, name: str) -> None:
    held = [function, *getattr(function, "__dict__", {}).values()]
    parameters = [each for each in held if isinstance(each, nn.Parameter)]
    parameters += [parameter for each in held if isinstance(each, nn.Module) for parameter in each.parameters()]
    if any(parameter.requires_grad for parameter in parameters):
        raise UserError(f"the loss {name} has parameters, which would not be trained. Put them in your model.")


def try_own_loss(
    loss: Loss,
    name: str,
    spec: ModelSpec,
    teacher: Teacher | None,
    data: DataPlan,
    splits_sequences: bool,
    guard: Guard,
) -> Loss:
    """Run a loss on a few tokens, whole and in parts. Refuse it if the parts do not add up to the whole."""
    vocabulary = data.corpus.primary.manifest.vocab_size
    batch = _trial_batch(vocabulary, min(TOKENS, data.seq_len), data)
    with contextlib.ExitStack() as stack:

        def stand_in_for(spec: ModelSpec, teacher: LanguageModel | None) -> LanguageModel:
            adapter = stack.enter_context(spec.probing(vocabulary, data.seq_len))
            adapter.module.eval()
            attention = Attention(torch.device("cpu"), "fp32", compiled=False, sparse=spec.traits.sparse_attention)
            return LanguageModel(adapter, spec.traits, attention, teacher=teacher)

        model = stand_in_for(spec, stand_in_for(teacher.spec, None) if teacher else None)
        with model.attention.kernels(), users_traceback(f"the loss {name}"):
            whole, numbers = _results(loss, model, batch), _numbers_kept_by(loss)
            rows = [_results(loss, model, _cut(batch, slice(row, row + 1), slice(None))) for row in range(_TRIAL_ROWS)]
            halves = [_results(loss, *each) for each in _halves(model, batch)] if splits_sequences else []
            again = _results(loss, model, batch)

    if not whole["the loss"].requires_grad:
        raise UserError(f"the loss {name} has no gradient. Look for a detach or a no_grad.")
    if not whole["the loss"].isfinite().all():
        raise UserError(f"the loss {name} is not finite on a trial batch of random tokens.")
    if numbers != _numbers_kept_by(loss) or not torch.equal(whole["the loss"], again["the loss"]):
        guard.refuse(
            "rank-dependent",
            f"the loss {name} changes from call to call, so the run would depend on the micro-batch, the number of "
            "ranks and any resume",
            "Keep no count and draw no random numbers. To anneal a weight, read model.step",
        )
    elif different := _first_difference(whole, rows, dimension=0):
        guard.refuse(
            "rank-dependent",
            f"in {name}, {different} depends on how the batch is split, so the run would depend on the micro-batch and "
            "the number of ranks",
            "Compute each sequence's values from that sequence alone, with no mean or count over the batch",
        )
    if halves and (different := _first_difference(whole, halves, dimension=1)):
        raise UserError(
            f"in {name}, {different} depends on the rest of each sequence, which training.sequence_parallel_size "
            "gives to other ranks. Set that to 1."
        )
    return dataclasses.replace(
        loss, term_names=frozenset(key.removeprefix(_TERM) for key in whole if key.startswith(_TERM))
    )


def _numbers_kept_by(loss: Loss) -> dict[str, Any]:
    attributes = getattr(getattr(loss.function, "func", loss.function), "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, int | float)}


def _trial_batch(vocabulary: int, length: int, data: DataPlan) -> MicroBatch:
    """Random tokens. As in the data, each row may have two documents, and its own number of unscored tokens."""
    windows_BT = random_tokens(vocabulary, length + 1, _TRIAL_ROWS)
    targets_BT = windows_BT[:, 1:].clone()
    if any(folder.is_chat for folder in data.corpus.folders):
        for row in range(_TRIAL_ROWS):
            targets_BT[row, : min(row + 1, length - 1)] = IGNORED
    positions_BT = np.tile(np.arange(length) % (length // 2 + 1), (_TRIAL_ROWS, 1))
    return MicroBatch(windows_BT[:, :-1].clone(), targets_BT, positions_BT if data.has_documents_apart else None)


def _cut(batch: MicroBatch, rows: slice, columns: slice) -> MicroBatch:
    positions_BT = None if batch.positions_BT is None else batch.positions_BT[rows, columns]
    return MicroBatch(batch.inputs_BT[rows, columns], batch.targets_BT[rows, columns], positions_BT)


class _SomeColumns:
    """Stands in for a model on a rank that has only some columns of a batch. It runs the whole, and cuts the output."""

    def __init__(self, model: LanguageModel, whole: MicroBatch, columns: slice) -> None:
        self._model = model
        self._whole = whole
        self._columns = columns
        self.teacher = _SomeColumns(model.teacher, whole, columns) if model.teacher else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, batch: Batch) -> Output:
        return self._cut(self._model(self._whole))

    def without_adapters(self, batch: Batch) -> Output:
        return self._cut(self._model.without_adapters(self._whole))

    def _cut(self, output: Output) -> Output:
        arrays = {name: value for name, value in vars(output).items() if isinstance(value, Tensor | np.ndarray)}
        columns: dict[str, Any] = {name: value[:, self._columns] for name, value in arrays.items()}
        return dataclasses.replace(output, **columns)


def _halves(model: LanguageModel, batch: MicroBatch) -> list[tuple[Any, MicroBatch]]:
    middle = batch.inputs_BT.size(1) // 2
    halves = (slice(middle), slice(middle, None))
    return [(_SomeColumns(model, batch, columns), _cut(batch, slice(None), columns)) for columns in halves]


def _results(loss: Loss, model: LanguageModel, batch: MicroBatch) -> dict[str, Tensor]:
    values, terms = loss.values(model, batch)
    named = {f"{_TERM}{name}": term for name, term in terms.items()}
    return {"the loss": values, "the count": torch.as_tensor(loss.count(batch)).float()} | named


def _first_difference(whole: Mapping[str, Tensor], parts: list[dict[str, Tensor]], dimension: int) -> str | None:
    """The first result that the parts do not add up to. Values for each token are joined along `dimension`."""
    if any(part.keys() != whole.keys() for part in parts):
        return "the set of named terms"
    for name, expected in whole.items():
        pieces = [part[name].detach() for part in parts]
        actual = torch.cat(pieces, dimension) if expected.ndim else torch.stack(pieces).sum()
        tolerance = 1e-4 * expected.detach().abs().max().nan_to_num().item() + 1e-6
        if not torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
            return name
    return None
