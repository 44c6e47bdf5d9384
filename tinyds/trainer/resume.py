"""Where a run goes on from, and whether it is still the same run."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tinyds.config.schema import LEARNING_KEYS, TUNING_KEYS
from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import TinydsError, UserError
from tinyds.core.formatting import shown
from tinyds.engines.base import Engine
from tinyds.models.spec import ModelSpec
from tinyds.optim.scaler import LossScale
from tinyds.planning import branch
from tinyds.planning.code import changed_code, code_named_in
from tinyds.planning.frozen import open_planned_base
from tinyds.planning.model import changed_source_files
from tinyds.planning.plan import DERIVED, Plan
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.directory import first_damage
from tinyds.runs.divergence import LossWatch
from tinyds.runs.locate import branch_point
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.run_storage import RunStorage
from tinyds.runs.state import Base, Progress, TrainerState, changes
from tinyds.runtime.distributed import World
from tinyds.storage.urls import location_of

# These decide which samples a step gets, or what the optimizer's state means, so a resume may not change them.
_FIXED_BUT_FOR_A_BRANCH = ("data.seq_len", "training.global_batch_size")
_FIXED = ("training.seed", "training.optim", *TUNING_KEYS)
# These belong to one command and not to the run, so a change to them is not worth a mention.
_PER_COMMAND = (
    "training.stop_at_step",
    "training.max_minutes",
    "training.output_dir",
    "training.verbose",
    "training.allow",
)
_LAYOUT = ("training.fsdp_shard_size", "training.fsdp_reshard_after_forward", "training.zero_reduce_every_micro_batch")
_DIFFERENCES_SHOWN = 6

Tensors = Iterable[tuple[str, str | None, torch.Tensor]]


def starting_checkpoint(
    folder: RunFolder, storage: RunStorage, branch_from: str | None, world: World
) -> Checkpoint | None:
    """The run's own newest intact checkpoint, or else the one that it branches from."""
    own = folder.checkpoints.newest_intact(world, storage.set_aside, console.warn)
    if not branch_from:
        return own
    if own:
        already_branched = own.state().settings.get("training.resume_from_checkpoint") == branch_from
        if already_branched or _place_of(branch_point(branch_from)) == _place_of(own):
            return own
        raise UserError(
            f"{folder.path} already holds a run at step {own.state().progress.step}. To branch from {branch_from}, "
            "choose a new training.output_dir."
        )
    if problem := first_damage(branch_point(branch_from), world):
        raise TinydsError(f"{problem}. Branch from another checkpoint.")
    return branch_point(branch_from)


def _place_of(checkpoint: Checkpoint) -> str:
    return location_of(checkpoint.path.resolve())


def refusal(plan: Plan, state: TrainerState) -> str | None:
    """Why the plan cannot go on from this state, if it describes another run."""
    now = plan.as_settings()
    differences = []
    data = plan.data.corpus.identity()
    is_new_branch = plan.start.is_new_branch
    if state.data != data and not is_new_branch:
        same_content = [fingerprint for fingerprint, _ in state.data] == [fingerprint for fingerprint, _ in data]
        differences.append(
            f"the data has other {'weights' if same_content else 'content'}: data.path was "
            f"{shown(state.settings['data.path'])}, and is now {shown(now['data.path'])}"
        )
    differences += [f"model.{change}" for change in branch.model_changes(state, plan.model, plan.start)]
    differences += _parameter_changes(state.shapes, _own_shapes(plan))
    fixed = _FIXED if is_new_branch else (*_FIXED_BUT_FOR_A_BRANCH, *_FIXED)
    if _name_of(state.settings["training.optim"]) == _name_of(plan.training.optim):
        now["training.optim"] = state.settings["training.optim"]  # its file may have moved
    differences += changes({key: state.settings[key] for key in fixed}, now)
    if not differences:
        return None
    run = RunFolder(plan.training.output_dir)
    trust = " --trust-remote-code" if state.model.get("module") or code_named_in(state.settings) else ""
    its_settings = f" (--config {shlex.quote(location_of(run.config))}{trust} does)" if run.config.exists() else ""
    return (
        f"cannot resume {plan.training.resume_from_checkpoint or run.path} at step {state.progress.step:,}: "
        f"{'; '.join(differences[:_DIFFERENCES_SHOWN])}. Put that back{its_settings}, or choose another "
        "training.output_dir. There, training.resume_from_checkpoint=CHECKPOINT goes on with other data, another "
        "length or another batch, and model.pretrained=CHECKPOINT starts a new run from these weights."
    )


def check_steps_to_leave_out(plan: Plan, state: TrainerState) -> None:
    """Refuse to leave out a step whose update is in the checkpoint already."""
    progress = state.progress
    for step in plan.training.skip_steps:
        if step <= progress.step and step not in progress.left_out_steps:
            raise UserError(
                f"training.skip_steps has {step:,}, and training goes on from step {progress.step:,}, which has "
                "learnt from it. Give training.resume_from_checkpoint a checkpoint from before that step, and choose "
                "a new training.output_dir."
            )


def _name_of(optimizer: str) -> str:
    """The last part of FILE.py:NAME, with its colon, which tells it from a built-in one."""
    return "".join(optimizer.rpartition(":")[1:])


def _own_shapes(plan: Plan) -> dict[str, list[int]]:
    """A stock model's shapes follow from its config, so only those of the user's own are recorded."""
    model = plan.model
    return {} if model.is_stock else {name: list(model.shapes[name]) for name in model.trained_roles}


def _parameter_changes(before: dict[str, list[int]], now: dict[str, list[int]]) -> list[str]:
    if not before or not now:
        return []
    differences = [f"the parameter {change}" for change in changes(before, now)]
    differences += [f"the parameter {name} is new" for name in now if name not in before]
    return differences + [f"the parameter {name} is gone, or frozen" for name in before if name not in now]


def accepted_changes(plan: Plan, state: TrainerState) -> list[str]:
    """The settings that differ from the checkpoint's, and take effect from here on."""
    # Start-up has its own line for a layout that was chosen to fit the memory.
    unremarkable = [*_PER_COMMAND, *(key for key in _LAYOUT if plan.origins[key] == DERIVED)]
    before = {key: value for key, value in state.settings.items() if key not in unremarkable}
    return changes(before, plan.as_settings())


def refuse_unapplied_changes(plan: Plan, state: TrainerState | None, folder: RunFolder, guard: Guard) -> None:
    """With no step left to take, refuse changes under which the run would have had other results."""
    before, now = dict(state.settings if state else folder.settings()), plan.as_settings()
    if before:  # an argument of the loss may be stated on one side only
        before, now = dict.fromkeys(_loss_of(now)) | before, dict.fromkeys(_loss_of(before)) | now
    keys = {
        *LEARNING_KEYS,
        "data.mask_documents",
        "data.eval_path",
        "training.eval_tasks",
        "model.init_overrides",
        *_FIXED,
        *_FIXED_BUT_FOR_A_BRANCH,
        *_loss_of(now),
    }
    if plan.origins["training.precision"] != DERIVED:
        keys.add("training.precision")
    if state is None:  # so `refusal` has not compared the model, and no default was kept as it began
        keys |= {key for key in now if key.startswith("model.")} | {"data.path"}
        keys = {key for key in keys if key in plan.stated}
    differences = changes({key: value for key, value in before.items() if key in keys}, now)
    if computes_something_else(plan.model, state) if state else _source_differs(plan.model, folder.final):
        differences.append(f"the code of {plan.model.name} has changed")
    differences += changed_code(plan.code, state) if state else []
    if differences:
        guard.refuse(
            "unapplied-changes",
            f"{folder.path} has no step left to take, so these changes would have no effect: {'; '.join(differences)}",
            "Put them back, or choose another training.output_dir",
        )


def _loss_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.startswith("loss.") and value is not None}


def _source_differs(model: ModelSpec, final: Path) -> bool:
    files = model.source_files
    return any(
        not (final / name).is_file() or (final / name).read_bytes() != content for name, content in files.items()
    )


def computes_something_else(model: ModelSpec, state: TrainerState) -> bool:
    """By the outputs, since a notebook's class has no file, and a script's file changes for many other reasons."""
    if not state.behaviour:
        return bool(changed_source_files(model, state))
    return not np.allclose(model.traits.behaviour, state.behaviour, rtol=1e-3, atol=1e-5)


def trainer_state(plan: Plan, engine: Engine, progress: Progress, base: Base | None) -> TrainerState:
    return TrainerState(
        progress=progress,
        optimizer_updates=engine.optimizer.updates,
        loss_scale=engine.loss_scale.model_dump() if engine.loss_scale else None,
        settings=plan.as_settings(),
        model=plan.model.identity(),
        data=plan.data.corpus.identity(),
        defaults=plan.defaults,
        position=plan.start.position,
        lineage=list(plan.start.lineage),
        source=plan.model.source_digests(),
        behaviour=list(plan.model.traits.behaviour),
        shapes=_own_shapes(plan),
        base=base,
        teacher_sha256=plan.teacher.sha256 if plan.teacher else None,
        code={key: code.digest() for key, code in plan.code.items()},
        learning_rate=plan.schedule.learning_rate_at(progress.step),
    )


def carried_on(progress: Progress, plan: Plan, folder: RunFolder, checkpoint: Checkpoint | None) -> Progress:
    """Fit a checkpoint's progress to the run folder that training goes on in."""
    progress = folder.with_results(progress)
    finished_at = folder.finished_at()
    if finished_at and finished_at < plan.steps and finished_at not in progress.finished_steps:
        progress.finished_steps.append(finished_at)
    if plan.start.is_new_branch:  # which has none of its parent's checkpoints
        for record in (progress.eval_losses, progress.eval_tokens, progress.finished_steps, progress.kept_steps):
            record.clear()
        progress.saved_for_best.clear()
        progress.spike_watch.spikes.clear()
    now = plan.as_settings()
    has_other_data = plan.start.is_new_branch and plan.start.position.sample == 0
    state = checkpoint.state() if checkpoint else None
    has_another_loss = state and (_loss_of(now) != _loss_of(state.settings) or changed_code(plan.code, state))
    if has_other_data or (has_another_loss and not progress.loss_watch.has_diverged):  # so the losses are not alike
        progress.loss_watch = LossWatch(last_good_step=progress.step + 1)
        progress.spike_watch.start_again()
        progress.unlogged_losses.clear()
    progress.kept_steps = sorted({*progress.kept_steps, *filter(plan.keeps, folder.checkpoints.steps())})
    return progress


def restore(plan: Plan, engine: Engine, checkpoint: Checkpoint | None) -> Progress:
    """Fill the engine from a checkpoint, or with the initial weights if there is none."""
    if plan.teacher:
        engine.load_teacher(plan.teacher.weights())
    if checkpoint is None:
        engine.restore((name, None, tensor) for name, tensor in plan.model.initial_weights(plan.training.seed))
        return Progress()
    state = checkpoint.state()
    in_base = plan.model.tuning.in_base
    if in_base:
        frozen = open_planned_base(plan.model)
        engine.restore((name, None, frozen.tensor(stored_name)) for name, stored_name in in_base.items())
    saved = checkpoint.tensors(plan.model.shapes.keys() - in_base.keys(), plan.model.buffers)
    engine.restore(_with_rows_for_new_positions(saved, plan))
    engine.optimizer.updates = state.optimizer_updates
    is_dynamic = plan.training.loss_scale_window > 0
    if engine.loss_scale and state.loss_scale and is_dynamic:
        engine.loss_scale = LossScale.model_validate(state.loss_scale)
    return state.progress


def _with_rows_for_new_positions(tensors: Tensors, plan: Plan) -> Iterator[tuple[str, str | None, torch.Tensor]]:
    """Lengthen a table of learnt positions to a branch's context. New rows repeat the old, and have no moments yet."""
    shorter: dict[str, torch.Size] = {}  # the tables that grow, with their saved shapes. Weights come before moments
    for name, moment, tensor in tensors:
        rows = plan.model.shapes[name][0] if plan.model.roles.get(name) == "embedding" else 0
        if plan.start.is_new_branch and not moment and rows and len(tensor) < rows:
            shorter[name] = tensor.shape
        if name in shorter and tensor.is_floating_point() and tensor.shape[:1] == shorter[name][:1]:
            new_rows = tensor[torch.arange(len(tensor), rows) % len(tensor)]
            tensor = torch.cat([tensor, torch.zeros_like(new_rows) if moment else new_rows])
        yield name, moment, tensor
