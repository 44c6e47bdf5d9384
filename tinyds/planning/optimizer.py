"""The settings and the trials of a user's own optimizer and schedule."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tinyds.config.resolve import Config, with_values
from tinyds.config.schema import TrainingSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.user_code import UserCode, by_keyword, is_instance, parameters_of, users_traceback
from tinyds.models.spec import ModelSpec
from tinyds.optim.own import OneParameter, OwnOptimizer

_ORIGIN = "your own code"
_DECAYS = ("weight_decay", "embedding_weight_decay")
_WITHOUT_A_RECIPE: dict[str, Any] = {
    "training.weight_decay": 0.0,
    "training.embedding_weight_decay": None,
    "training.matrix_lr_multiplier": 1.0,
    "training.embedding_lr_multiplier": 1.0,
    "training.lr_multipliers": {},
}
_TRIAL_SIZE = 64  # of a tensor, in each dimension
_TRIAL_RATE = 0.1
_TRIAL_STEPS = 8
_MOST_STEPS_TRIED = 10_000


def _is_written(config: Config, key: str) -> bool:
    """Whether the user stated a setting, other than through a run's record, which lists them all."""
    return config.stated(key) and not config.sources[key].is_record


def _is_changed(config: Config, name: str) -> bool:
    is_default = getattr(config.settings.training, name) == TrainingSettings.model_fields[name].default
    return _is_written(config, f"training.{name}") and not is_default


def plan_optimizer(
    config: Config, code: UserCode | None, model: ModelSpec, guard: Guard
) -> tuple[OwnOptimizer | None, Config]:
    """The user's optimizer, if there is one, and the settings with its weight decay."""
    training = config.settings.training
    if code is None:
        if training.optim_args:
            problem = f"training.optim_args has no effect on the built-in {training.optim}"
            guard.refuse(
                "ignored-setting", problem, "Set the adam_ settings, or name a class such as torch.optim:AdamW"
            )
        return None, config

    name, arguments = training.optim, dict(training.optim_args)
    for unused in ("adam_beta1", "adam_beta2", "adam_epsilon", "muon_momentum"):
        if _is_changed(config, unused):
            problem = f"training.{unused} has no effect on {name}"
            guard.refuse("ignored-setting", problem, "Give its own arguments in training.optim_args")
    named = _checked_parameters(code, arguments)

    # Defaults and presets are for the built-in ones. As SGD's L2 penalty, their decay would be far too strong.
    ruled = {key: value for key, value in _WITHOUT_A_RECIPE.items() if not config.stated(key)}
    config = with_values(config, ruled, _ORIGIN)
    has_decay = any(getattr(config.settings.training, each) for each in _DECAYS)
    if has_decay and "weight_decay" in arguments:
        guard.refuse(
            "ignored-setting", "training.optim_args has a weight_decay too", "Keep that or training.weight_decay"
        )
    elif has_decay and named is not None and "weight_decay" not in named:
        guard.refuse("ignored-setting", f"{name} takes no weight_decay", "Remove training.weight_decay")
        has_decay = False
    elif not has_decay and "weight_decay" in (named or ()) and _is_written(config, "training.weight_decay"):
        arguments.setdefault("weight_decay", 0)  # a run's record has a 0 even where the optimizer kept its own default
        config = with_values(config, {"training.optim_args.weight_decay": arguments["weight_decay"]}, _ORIGIN)

    optimizer = OwnOptimizer(code.factory, arguments, takes_weight_decay=has_decay and "weight_decay" not in arguments)
    with torch.random.fork_rng(devices=[]), users_traceback(f"the optimizer {name}"):
        state_bytes = _try_on_each_shape(optimizer, name, model)
    return dataclasses.replace(optimizer, state_bytes=state_bytes), config


def _checked_parameters(code: UserCode, arguments: Mapping[str, Any]) -> dict[str, inspect.Parameter] | None:
    """Check the arguments' names. Returns the optimizer's parameters, or None if it does not say what it takes."""
    is_other_class = inspect.isclass(code.factory) and not issubclass(code.factory, torch.optim.Optimizer)
    if is_instance(code.factory) or is_other_class:
        raise UserError(f"{code.reference} must be a subclass of torch.optim.Optimizer, or a function that builds one.")
    if "lr" in arguments:
        raise UserError("training.optim_args cannot have lr, which follows the schedule. Set training.learning_rate.")
    named, takes_any = by_keyword(list(parameters_of(code.factory).values())[1:])
    if takes_any:
        return named if "weight_decay" in named else None
    if "lr" not in named:
        raise UserError(f"{code.reference} must take the parameters, and then its learning rate as `lr`.")
    for name in arguments.keys() - named.keys():
        hint = did_you_mean(name, named) or f" It takes {', '.join(named)}."
        raise UserError(f"{name}, in training.optim_args, is not an argument of {code.reference}.{hint}")
    return named


def _try_on_each_shape(optimizer: OwnOptimizer, name: str, model: ModelSpec) -> int:
    """Try the optimizer on a small likeness of each parameter. Returns the bytes of its state for the whole model."""
    bytes_per_weight: dict[torch.Size, float] = {}
    total = 0.0
    for shape in map(model.shapes.__getitem__, model.trained_roles):
        small = torch.Size(min(size, _TRIAL_SIZE // max(1, len(shape) - 1)) for size in shape)
        if small not in bytes_per_weight and small.numel():
            bytes_per_weight[small] = _try(optimizer, name, small) / small.numel()
        total += bytes_per_weight.get(small, 0) * shape.numel()
    return round(total)


def _try(optimizer: OwnOptimizer, name: str, shape: torch.Size) -> int:
    """Refuse an optimizer that would not give a plain loop's results. Returns the bytes of its state."""
    generator = torch.Generator().manual_seed(0)
    start, other, *noise = torch.randn(2 + _TRIAL_STEPS, *shape, generator=generator)
    gradients = [start + each for each in noise]  # with a steady part, to which some optimizers adapt

    together = [nn.Parameter(start.clone()), nn.Parameter(other)]
    plain = optimizer.build(together, _TRIAL_RATE, 0.0)
    _check_interface(plain, name)
    alone = OneParameter(optimizer, start.clone(), _TRIAL_RATE, 0.0)
    resumed = OneParameter(optimizer, start.clone(), _TRIAL_RATE, 0.0)
    for step, gradient in enumerate(gradients):
        together[0].grad, together[1].grad = gradient.clone(), 100 * other.detach()
        torch.default_generator.manual_seed(step)
        with torch.no_grad():
            _step_without_a_closure(plain, name)
            alone.step(gradient.clone(), _TRIAL_RATE, seed=step)
            resumed.step(gradient.clone(), _TRIAL_RATE, seed=step)
        state = resumed.state()
        resumed = OneParameter(optimizer, resumed.parameter.detach(), _TRIAL_RATE, 0.0)
        resumed.restore(state)

    if not _moved_alike(alone.parameter - start, together[0] - start):
        raise UserError(
            f"{name} updates a parameter differently when it has others too, as with a norm over all of them. tinyds "
            "shares the parameters out among the ranks, so an optimizer must treat each alone."
        )
    if not _moved_alike(alone.parameter - start, resumed.parameter - start):
        raise UserError(
            f"{name} has state that a checkpoint would not hold, so a resume would change the run. Keep all of it in "
            "self.state[parameter], as tensors and numbers."
        )
    return sum(tensor.nbytes for tensor in state.values() if tensor.is_floating_point() and tensor.ndim)


def _check_interface(built: Any, name: str) -> None:
    if not isinstance(built, torch.optim.Optimizer):
        raise UserError(f"{name} gave a {type(built).__name__}. It must give a torch.optim.Optimizer.")
    if callable(getattr(built, "eval", None)):
        raise UserError(
            f"{name} has other weights for evaluation than for training, which tinyds would not swap in. Choose an "
            "optimizer with no `eval` method."
        )


def _step_without_a_closure(built: torch.optim.Optimizer, name: str) -> None:
    try:
        built.step()
    except Exception as error:  # it may assert, raise, lack an argument or call None
        if "closure" in str(error).lower() or _steps_with_a_closure(built):
            raise UserError(
                f"{name} needs a closure, to compute the loss again inside its step. tinyds computes one gradient for "
                "each step, so choose an optimizer that needs only that."
            ) from error
        raise


def _steps_with_a_closure(built: torch.optim.Optimizer) -> bool:
    try:
        built.step(lambda: torch.ones(()))  # type: ignore[arg-type, return-value]
    except Exception:  # so its trouble is another
        return False
    return True


def _moved_alike(change: Tensor, other: Tensor) -> bool:
    return bool(
        torch.allclose(change, other, rtol=0, atol=1e-4 * change.abs().max().nan_to_num().item(), equal_nan=True)
    )


def with_own_schedule(config: Config, code: UserCode | None, guard: Guard) -> Config:
    """A user's schedule is the whole curve. Only a warm-up that the user states comes on top."""
    if code is None:
        return config
    for unused in ("decay_steps", "min_lr_ratio"):
        if _is_changed(config, unused):
            problem = f"training.{unused} has no effect on {code.reference}"
            guard.refuse("ignored-setting", problem, "Remove it, and have that function decay the rate")
    return (
        config if config.stated("training.warmup_steps") else with_values(config, {"training.warmup_steps": 0}, _ORIGIN)
    )


def try_own_schedule(code: UserCode, steps: int) -> None:
    """Refuse a function that does not give each step a multiplier, or whose answers depend on its earlier calls."""
    tried = sorted({*range(1, steps + 1, math.ceil(steps / _MOST_STEPS_TRIED)), steps})
    with users_traceback(
        f"the schedule {code.reference}", " It is called as (step, steps), with steps counted from 1."
    ):
        forwards = [code.factory(step, steps) for step in tried]
        backwards = [code.factory(step, steps) for step in reversed(tried)]
    for step, first, again in zip(tried, forwards, reversed(backwards), strict=True):
        is_number = isinstance(first, numbers.Real) or (isinstance(first, Tensor) and not first.ndim)
        if not (is_number and 0 <= float(first) < math.inf):
            raise UserError(
                f"the schedule {code.reference} gave {first!r} for step {step:,} of {steps:,}. It must return a "
                "multiplier of the learning rate, of 0 or more."
            )
        if first != again:
            raise UserError(
                f"the schedule {code.reference} gave two multipliers for step {step:,}, so a resume would change the "
                "run. Compute it from the step and the steps alone."
            )
