"""What a run takes over from the checkpoint that it branches from, and what it may change."""

import math
from typing import Any

from tinyds.config.resolve import Config
from tinyds.config.schema import TrainingSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.user_code import names_code
from tinyds.data.order import DataPosition
from tinyds.models.config import CONTEXT_FIELDS, ROPE
from tinyds.models.spec import ModelSpec
from tinyds.optim.schedule import Schedule
from tinyds.planning.plan import DataPlan, Start
from tinyds.runs.state import Ancestor, TrainerState

_JUMP = 1.25  # a learning rate that changes by more than this factor at a resume gets a warning


def start_of(saved: TrainerState | None, branch_from: str | None, data: DataPlan) -> Start:
    """Where the run starts. `branch_from` is given if `saved` is the parent's state, and not the run's own."""
    if saved is None:
        return Start(DataPosition(), lineage=(), is_new_branch=False)
    if branch_from is None:
        return Start(saved.position, tuple(saved.lineage), is_new_branch=False)
    step, settings = saved.progress.step, saved.settings
    seq_len, batch_size = settings["data.seq_len"], settings["training.global_batch_size"]
    position = saved.position.at(step, batch_size, seq_len)
    if saved.data != data.corpus.identity() or seq_len != data.seq_len:
        position = position.leaving(_mixture_of(saved), seq_len)
    parent = Ancestor(
        checkpoint=branch_from,
        step=step,
        tokens=position.tokens,
        data=settings["data.path"],
        seq_len=seq_len,
        global_batch_size=batch_size,
        learning_rate=schedule_of(saved).learning_rate_at(step),
    )
    return Start(position, (*saved.lineage, parent), is_new_branch=True)


def _mixture_of(saved: TrainerState) -> list[tuple[str, float]]:
    """The sources with their weights as they were stated. The rounded shares would interleave a little otherwise."""
    path = saved.settings["data.path"]
    weights = list(path.values()) if isinstance(path, dict) else [1.0]
    return [(fingerprint, weight) for (fingerprint, _), weight in zip(saved.data, weights, strict=True)]


def schedule_of(saved: TrainerState) -> Schedule:
    """A checkpoint's word runs no code, so a schedule of the user's own is known only by the rate that it had."""
    if names_code(saved.settings["training.lr_scheduler_type"]):
        flat = {"training.lr_scheduler_type": "constant", "training.learning_rate": saved.learning_rate}
        return Schedule.of(saved.settings | flat, prefix="training.")
    return Schedule.of(saved.settings, prefix="training.")


def model_changes(saved: TrainerState, model: ModelSpec, start: Start) -> list[str]:
    """How the model differs from the saved one. A new branch may change its context. Learnt positions can only grow."""
    identity = model.identity()
    # A user's class may have other tables. If one of them follows the context, its changed shape is refused.
    has_learnt_positions = model.is_stock and list(model.roles.values()).count("embedding") > 1
    if start.is_new_branch and has_learnt_positions and not saved.base:  # whose table may be frozen
        name = model.config.attribute_map.get(CONTEXT_FIELDS[0], CONTEXT_FIELDS[0])
        if identity.get(name, 0) > saved.model.get(name, math.inf):
            del identity[name]
    if start.is_new_branch and not has_learnt_positions:
        identity = {name: value for name, value in identity.items() if name not in (*CONTEXT_FIELDS, ROPE)}
    return saved.model_changes(identity)


def cooldown(steps: int, start: Start) -> dict[str, Any]:
    """The settings of a schedule that falls in a straight line from the parent's learning rate, over `steps`."""
    if not start.lineage:
        raise UserError(
            "training.cooldown_steps is for a branch. Give training.resume_from_checkpoint=CHECKPOINT, and a new "
            "training.output_dir."
        )
    parent = start.lineage[-1]
    if not parent.learning_rate:
        raise UserError(
            f"the learning rate at {parent.checkpoint} is already 0, so there is nothing to cool down from. Branch "
            "from an earlier checkpoint; training.keep_steps keeps them."
        )
    return {
        "max_steps": parent.step + steps,
        "learning_rate": parent.learning_rate,
        "lr_scheduler_type": "warmup_stable_decay",
        "warmup_steps": 0,
        "decay_steps": steps,
    }


def check_repository(training: TrainingSettings, parent: TrainerState, guard: Guard) -> None:
    """Refuse to push a branch over its parent's model, as a copy of the parent's settings would."""
    theirs = parent.settings.get("training.hub_model_id") if parent.settings.get("training.push_to_hub") else None
    if training.push_to_hub and theirs and training.hub_model_id == theirs:
        problem = f"this branch would replace its parent's model in {theirs}"
        guard.refuse("replace-parent", problem, "Give it another training.hub_model_id")


def check_learning_rate(config: Config, schedule: Schedule, saved: TrainerState, guard: Guard) -> None:
    """Refuse a learning rate that a cooldown would ignore, and warn if the rate jumps where the run goes on."""
    key, settings = "training.learning_rate", config.settings
    step, before = saved.progress.step, schedule_of(saved)
    if step >= schedule.max_steps:
        return
    if settings.training.cooldown_steps:
        is_changed = config.stated(key) and settings.training.learning_rate != saved.settings[key]
        is_first = step == schedule.max_steps - schedule.decay_steps
        if is_changed and is_first and not config.sources[key].is_record:
            problem = f"{key} has no effect: a cooldown starts from the checkpoint's own"
            guard.refuse("ignored-setting", problem, "Remove it")
        return
    last, following = before.learning_rate_at(step), schedule.learning_rate_at(step + 1)
    expected = [last, before.learning_rate_at(min(step + 1, before.max_steps))]
    if schedule.own_curve and schedule.learning_rate_at(step) == last:  # any jump is that curve's own
        return
    if min(expected) / _JUMP <= following <= max(expected) * _JUMP:
        return
    guard.warn(
        f"the learning rate jumps from {last:.3g} at step {step:,} to {following:.3g} at the next. To decay from where "
        "a checkpoint is, branch from it with training.cooldown_steps."
    )
