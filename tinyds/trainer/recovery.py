"""What a run says when it diverges, with the command that goes back to before that."""

import shlex
from typing import Any

from tinyds.config.schema import LOSS_KEYS, OptimizerSettings, training_keys
from tinyds.core.errors import TinydsError
from tinyds.core.files import unused_path
from tinyds.core.formatting import shown
from tinyds.planning.plan import Plan
from tinyds.runs.checkpoint import Checkpoint, Damaged
from tinyds.runs.directory import CheckpointDirectory, newest_before
from tinyds.runs.divergence import Divergence
from tinyds.runs.locate import branch_point
from tinyds.runs.run_folder import RunFolder
from tinyds.storage.urls import location_of

_LEARNING_RATE = "training.learning_rate"
_SUSPECTS = ("training.precision", *LOSS_KEYS, *training_keys(OptimizerSettings))
_SLOWDOWN = 3


def describe_divergence(plan: Plan, divergence: Divergence) -> str:
    before = f", from a loss of about {divergence.loss_before:.2f}" if divergence.last_good_step else ""
    return f"the run diverged at step {divergence.step:,}{before}. {way_back(plan, divergence.last_good_step)}"


def way_back(plan: Plan, last_good_step: int) -> str:
    """Say how to go on from the last good checkpoint, in a new folder, so that nothing is overwritten."""
    run = RunFolder(plan.training.output_dir)
    checkpoint = _last_good_checkpoint(plan, run, last_good_step)
    settings = {"training.output_dir": location_of(unused_path(f"{run.path.absolute()}-retry"))}
    settings |= _gentler_settings(plan, checkpoint)
    if checkpoint:
        settings["training.resume_from_checkpoint"] = location_of(checkpoint.path)
        advice = f"To go back to {checkpoint.path.name} and try again"
    else:
        advice = "It has no checkpoint from before that. To start again"
    words = ["--config", location_of(run.config), *(f"{key}={shown(value)}" for key, value in settings.items())]
    if not plan.model.is_stock or plan.code or plan.model.settings.trust_remote_code:
        words.append("--trust-remote-code")
    return f"{advice}, run:\n  {_launcher(plan)} train {shlex.join(words)}"


def _last_good_checkpoint(plan: Plan, run: RunFolder, last_good_step: int) -> Checkpoint | None:
    """The run's own or else, for a branch, the one that it started from or an earlier one beside that."""
    if step := newest_before(run.checkpoints.steps(), last_good_step):
        return run.checkpoints.at(step)
    if not plan.training.resume_from_checkpoint:
        return None
    try:
        start = branch_point(plan.training.resume_from_checkpoint)
        if start.state().progress.step < last_good_step:
            return start
    except TinydsError:  # it is gone
        return None
    parents = CheckpointDirectory(start.path.parent)
    step = newest_before(parents.steps(), last_good_step)
    return parents.at(step) if step else None


def _gentler_settings(plan: Plan, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Undo the changes to the loss and the optimizer since the checkpoint. Unless one raised the rate, lower that."""
    now = plan.as_settings()
    try:
        then = checkpoint.state().settings if checkpoint else now
    except Damaged:
        then = now
    settings = {key: then[key] for key in _SUSPECTS if then.get(key, now[key]) != now[key]}
    lower = float(f"{now[_LEARNING_RATE] / _SLOWDOWN:.2g}")
    return settings | {_LEARNING_RATE: min(then[_LEARNING_RATE], lower)}


def _launcher(plan: Plan) -> str:
    ranks, per_node = plan.machine.ranks, plan.machine.ranks_per_node
    if ranks == 1:
        return "tinyds"
    nodes = "" if ranks == per_node else f" --nnodes {ranks // per_node} --rdzv-backend c10d --rdzv-endpoint HOST"
    return f"torchrun{nodes} --nproc-per-node {per_node} -m tinyds"
