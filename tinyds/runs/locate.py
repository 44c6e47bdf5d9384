"""Finds the model or the checkpoint that an argument or a setting names."""

from pathlib import Path
from typing import Any

from tinyds import migrations
from tinyds.config.bare_weights import is_weights_file
from tinyds.core import console
from tinyds.core.errors import TinydsError, UserError
from tinyds.core.formatting import counted
from tinyds.core.options import option
from tinyds.runs.checkpoint import CHECKSUMS, DIVERGENCE, STATE, Checkpoint, FinalModel
from tinyds.runs.directory import ranked_by_validation
from tinyds.runs.divergence import Divergence
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.state import Base, TrainerState
from tinyds.runs.stored import fetch_saved, fetch_states
from tinyds.storage.urls import storage_url


def locate_model(model: str | Path, best: bool = False) -> str:
    """Turn a run folder, a checkpoint, a `transformers` folder or a Hub name into something `transformers` opens.

    A run stands for its final model, or else for its newest intact checkpoint. With `best`, it stands for the
    checkpoint with the lowest validation loss. Whatever tinyds wrote is verified first.
    """
    located = _locate(model, best)
    if divergence := divergence_behind(located):
        console.warn(f"{located} is from after its run diverged, at step {divergence.step:,}.")
    return located


def locate_weights(pretrained: str) -> str:
    """As `locate_model`, but this also takes bare weights: a file, or a folder with only a model.safetensors."""
    path = Path(pretrained).expanduser()
    if is_weights_file(path) and not storage_url(pretrained):
        if not path.is_file():
            raise UserError(f"{pretrained} does not exist. Check the path.")
        return str(path)
    is_ours = (path / CHECKSUMS).exists()
    return (
        str(path)
        if (path / "model.safetensors").is_file() and not is_ours and not run_of(str(path))
        else locate_model(pretrained)
    )


def last_checkpoints(model: str | Path, count: int) -> list[str]:
    """A run's newest `count` checkpoints, verified, with the oldest first."""
    run = RunFolder(_local(model, "a run folder"))
    if not run.is_run:
        raise UserError(f"{option('average')} takes the mean of a run's checkpoints, and {model} is not a run folder.")
    steps = run.checkpoints.steps()
    if len(steps) < count:
        raise UserError(
            f"{model} has {counted(len(steps), 'checkpoint')}, too few for {option('average')} {count}. A run keeps "
            "more with training.save_total_limit, and saves more often with training.save_steps."
        )
    return [locate_model(run.checkpoints.at(step).path) for step in steps[-count:]]


def base_of(located: str) -> Base | None:
    """The record of its base, if this is a checkpoint that holds only what trains."""
    path = Path(located)
    return Checkpoint(path).state().base if (path / STATE).is_file() and (path / CHECKSUMS).is_file() else None


def may_be_pruned(located: str) -> bool:
    """Whether this is a checkpoint that its run is not bound to keep."""
    run = run_of(located)
    if not (run and (Path(located) / STATE).is_file()):
        return False
    progress = run.progress()
    step = Checkpoint(Path(located)).state().progress.step
    return step not in (run.finished_at(), *progress.finished_steps, *progress.kept_steps)


def places_of_base(checkpoint: str) -> list[str]:
    """Where a checkpoint's base may be: where its run last had it, and where that checkpoint did."""
    run = run_of(checkpoint)
    states = (run.checkpoints.newest_state() if run else None, Checkpoint(Path(checkpoint)).state())
    return [
        place
        for state in states
        if state and state.base
        for place in (state.base.source, state.settings["model.pretrained"])
    ]


def earlier_finals(place: str) -> list[str]:
    """The models that were at this place, if it is a run's final one, before the run was extended."""
    path = Path(place).expanduser()
    return sorted(map(str, path.parent.glob("final-step-*/"))) if path.name == "final" else []


def _locate(model: str | Path, best: bool) -> str:
    path = _local(model, "a run folder, a checkpoint or a transformers folder")
    run = RunFolder(path)
    if best and not run.is_run:
        raise UserError(f"{option('best')} chooses among a run's checkpoints, and {model} is not a run folder.")
    if not path.exists():
        looks_local = path.is_absolute() or str(model).startswith(".") or len(path.parts) > 2
        if looks_local or (len(path.parts) == 2 and path.parent.is_dir()):
            raise UserError(f"{model} does not exist. Give a run folder, a transformers folder or a Hub name.")
        return str(model)
    if (path / STATE).exists() and (path / CHECKSUMS).exists():
        if problems := Checkpoint(path).damage():
            raise TinydsError(f"{problems[0]}. Use another checkpoint; `tinyds inspect RUN` shows the intact ones.")
        return str(path)
    if run.is_run:
        return str(_best_of(run) if best else _latest_of(run))
    if problem := _damage_to_final(final_model_at(path)):
        raise TinydsError(f"{problem}. Use the run's last checkpoint, or have its training command write this again.")
    if not (path / "config.json").is_file():
        raise UserError(f"{model} holds no model. Give a run folder, a transformers folder or a Hub name.")
    return str(path)


def _local(name: str | Path, expected: str) -> Path:
    url = storage_url(name)
    return fetch_saved(url, expected) if url else Path(name).expanduser()


def final_model_at(path: Path) -> FinalModel:
    run = run_of(str(path)) if path.name == "final" else None
    return run.final_model() if run else FinalModel(path)


def _damage_to_final(final: FinalModel) -> str | None:
    damage, edits = final.verify()
    for edit in edits:
        console.warn(f"{edit}.")
    return damage[0] if damage else None


def _latest_of(run: RunFolder) -> Path:
    steps = run.checkpoints.steps()
    finished_at = run.finished_at()
    if finished_at and finished_at >= max(steps, default=0):
        problem = _damage_to_final(run.final_model())
        if not problem:
            return run.final
        if finished_at not in steps:
            raise TinydsError(f"{problem}, and the checkpoint that it is a copy of is gone. Restore it from a backup.")
        console.warn(f"{problem}, so the run's last checkpoint is used.")
    return _first_intact(run, steps[::-1])


def _best_of(run: RunFolder) -> Path:
    groups = ranked_by_validation(run.checkpoints.steps(), run.progress())
    if not groups:
        raise UserError(
            f"no checkpoint of {run.path} has a validation loss, so none is the best. Leave out {option('best')}."
        )
    return _first_intact(run, groups[0])


def _first_intact(run: RunFolder, steps: list[int]) -> Path:
    for checkpoint in map(run.checkpoints.at, steps):
        if not (problems := checkpoint.damage()):
            return checkpoint.path
        console.warn(f"{problems[0]}, so another checkpoint is used.")
    raise UserError(f"{run.path} has no usable checkpoint yet. Train it first.")


def run_of(located: str) -> RunFolder | None:
    """The run that a final model or a checkpoint lies in."""
    path = Path(located)
    run = RunFolder(path.parent if path.name == "final" else path.parent.parent)
    return run if path.is_dir() and run.is_run else None


def divergence_behind(located: str) -> Divergence | None:
    """The divergence that a final model or a checkpoint is from after, unless its run had recovered by then."""
    path, run = Path(located), run_of(located)
    if (path / DIVERGENCE).is_file():
        return Divergence.model_validate_json((path / DIVERGENCE).read_bytes())
    if (path / STATE).is_file() and (path / CHECKSUMS).is_file():
        progress = Checkpoint(path).state().progress
        step, own = progress.step, progress.loss_watch.divergence
    elif run and path.name == "final":
        step, own = run.finished_at() or 0, run.final_divergence()
    else:
        return None
    latest = run.progress().loss_watch.divergence if run else None  # which may have shown only after that was saved
    return next((each for each in (own, latest) if each and not each.recovered and each.step <= step), None)


def lineage_behind(located: str) -> list[dict[str, Any]]:
    """The checkpoints that a final model's or a checkpoint's run was branched from, oldest first."""
    if (Path(located) / STATE).is_file():
        state = Checkpoint(Path(located)).state()
        return migrations.upgrade_lineage([ancestor.model_dump() for ancestor in state.lineage], state.settings)
    run = run_of(located)
    return migrations.upgrade_lineage(run.results("train").get("lineage", []), run.settings()) if run else []


def branch_point(name: str) -> Checkpoint:
    """The checkpoint that `training.resume_from_checkpoint` names."""
    path = _local(name, "a checkpoint, such as RUN/checkpoints/step-00000100")
    if not (path / STATE).is_file():
        raise UserError(f"{name} is not a checkpoint. Give a folder such as RUN/checkpoints/step-00000100.")
    return Checkpoint(path)


def state_so_far(output_dir: str, branch_from: str | None) -> TrainerState | None:
    """The trainer state that a run would go on from. Its checkpoint's tensors are not verified."""
    url = storage_url(output_dir)
    state = RunFolder(fetch_states(url) if url else output_dir).checkpoints.newest_state()
    if state is None and branch_from:
        return branch_point(branch_from).state()
    return state
