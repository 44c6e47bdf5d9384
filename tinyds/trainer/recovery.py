"""What a run says when its loss spikes or diverges, with the commands that show the cause and go back to before it."""

import contextlib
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
from tinyds.runs.spikes import Spike, SpikeWatch
from tinyds.storage.urls import location_of

_LEARNING_RATE = "training.learning_rate"
_SUSPECTS = ("training.precision", *LOSS_KEYS, *training_keys(OptimizerSettings))
_SLOWDOWN = 3


def describe_spike(plan: Plan, spike: Spike, watch: SpikeWatch) -> str:
    first = spike.steps[0]
    checkpoint = _last_good_checkpoint(plan, RunFolder(plan.training.output_dir), first)
    start = 0
    with contextlib.suppress(Damaged):
        start = checkpoint.state().progress.step if checkpoint else 0
    while_kept = " this while that is kept" if checkpoint else ""
    steps = sorted({step for each in (*watch.spikes, spike) for step in each.steps if step > start})
    return (
        f"the loss spiked at step {first:,}, to {spike.loss:.2f} from about {spike.loss_before:.2f}. "
        f"{_way_to_look(plan, first, checkpoint)}\n"
        f"{_going_back_to(checkpoint)} without {_named(steps)}, run{while_kept}:\n"
        f"  {_retry_command(plan, checkpoint, _leaving_out(plan, steps), f'without-{first}')}"
    )


def describe_divergence(plan: Plan, divergence: Divergence) -> str:
    before = f", from a loss of about {divergence.loss_before:.2f}" if divergence.last_good_step else ""
    advice = way_back(plan, divergence.last_good_step, divergence.step)
    return f"the run diverged at step {divergence.step:,}{before}. {advice}"


def way_back(plan: Plan, last_good_step: int, first_bad_step: int) -> str:
    """The cause may be the settings, the first bad step's samples, or the update before it."""
    checkpoint = _last_good_checkpoint(plan, RunFolder(plan.training.output_dir), last_good_step)
    gentler = _gentler_settings(plan, checkpoint)
    earlier = [step for step in range(max(1, last_good_step), first_bad_step) if not plan.leaves_out(step)]
    suspects = [*earlier[-1:], first_bad_step]
    return (
        f"{_way_to_look(plan, first_bad_step, checkpoint)}\n"
        f"{_going_back_to(checkpoint)}, run:\n  {_retry_command(plan, checkpoint, gentler)}\n"
        f"To leave out {_named(suspects)} as well, run this instead:\n"
        f"  {_retry_command(plan, checkpoint, gentler | _leaving_out(plan, suspects), f'without-{first_bad_step}')}"
    )


def _way_to_look(plan: Plan, step: int, checkpoint: Checkpoint | None) -> str:
    words = [location_of(RunFolder(plan.training.output_dir).path), "--step", str(step)]
    if checkpoint:
        words += ["--rank", *_trust(plan)]
    return f"To see that step's samples, run:\n  tinyds inspect {shlex.join(words)}"


def _going_back_to(checkpoint: Checkpoint | None) -> str:
    if checkpoint:
        return f"To go back to {checkpoint.path.name} and try again"
    return "It has no checkpoint from before that. To start again"


def _named(steps: list[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {', '.join(map(str, steps[:-1]))} and {steps[-1]}"


def _leaving_out(plan: Plan, steps: list[int]) -> dict[str, Any]:
    return {"training.skip_steps": sorted({*plan.training.skip_steps, *steps})}


def _retry_command(plan: Plan, checkpoint: Checkpoint | None, changes: dict[str, Any], name: str = "retry") -> str:
    """It trains in a new folder, so that nothing is overwritten. Each command that a run prints has its own `name`."""
    run = RunFolder(plan.training.output_dir)
    settings = {"training.output_dir": location_of(unused_path(f"{run.path.absolute()}-{name}"))} | changes
    if checkpoint:
        settings["training.resume_from_checkpoint"] = location_of(checkpoint.path)
    words = ["--config", location_of(run.config), *(f"{key}={shown(value)}" for key, value in settings.items())]
    return f"{_launcher(plan)} train {shlex.join([*words, *_trust(plan)])}"


def _trust(plan: Plan) -> list[str]:
    needs_it = not plan.model.is_stock or plan.code or plan.model.settings.trust_remote_code
    return ["--trust-remote-code"] if needs_it else []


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
