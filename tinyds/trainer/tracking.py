"""Describes a run to its trackers."""

import dataclasses
import hashlib

from tinyds.core.files import to_json
from tinyds.planning.plan import Plan
from tinyds.runs.run_folder import RunFolder
from tinyds.tracking.trackers.base import Ending, RunDescription, has_whole_log
from tinyds.tracking.trackers.process import Trackers
from tinyds.trainer.summary import hyperparameters


def catch_up_trackers(plan: Plan, folder: RunFolder, step: int) -> None:
    """For a run with no step to take, send whatever its trackers missed when it ended."""
    ending: Ending = "finished" if step >= plan.steps else "paused"
    behind = tuple(name for name in plan.training.report_to if not has_whole_log(folder.trackers, name, ending))
    if behind:
        plan = plan.with_training(report_to=behind)
        with start_trackers(plan, folder, step, folder.config.read_text("utf-8") if folder.config.exists() else ""):
            pass


def start_trackers(plan: Plan, folder: RunFolder, resumed_at: int, config_text: str) -> Trackers:
    run = RunDescription(
        name=folder.path.resolve().name,
        given_name=plan.training.run_name,
        folder=folder.trackers.absolute(),
        metrics=folder.metrics.absolute(),
        resumed_at=resumed_at,
        has_checkpoint=bool(folder.checkpoints.steps()),
        steps=plan.steps,
        recipe=_recipe_digest(plan),
        hyperparameters=hyperparameters(plan),
        config_text=config_text,
    )
    return Trackers(plan.training.report_to, run, plan.training.verbose)


def _recipe_digest(plan: Plan) -> str:
    """A digest of what decides the loss at each step. The engine and the ranks do not."""
    recipe = [
        plan.model.identity(),
        plan.as_settings()["model.pretrained"],
        plan.training.resume_from_checkpoint,
        plan.data.corpus.identity(),
        plan.data.seq_len,
        plan.data.mask_documents,
        plan.batch.size,
        plan.training.seed,
        dataclasses.asdict(plan.schedule),
        dataclasses.asdict(plan.optimizer),
    ]
    return hashlib.sha256(to_json(recipe).encode()).hexdigest()
