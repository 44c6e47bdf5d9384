"""The end of a run, once its last checkpoint is on disk: the full evaluation, the final model and the results."""

from typing import Any

from tinyds.core.files import to_json, write_json
from tinyds.evaluation.loss import batch_loss
from tinyds.runs.checkpoint import DIVERGENCE
from tinyds.runs.metrics import last_metrics
from tinyds.runs.retention import Retention
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.run_storage import RunStorage
from tinyds.runtime.distributed import World
from tinyds.trainer.loop import Loop


def finish(loop: Loop, folder: RunFolder, storage: RunStorage, world: World) -> None:
    plan, progress = loop.plan, loop.meter.progress
    validation = loop.evaluator.final_validation()
    samples = loop.evaluator.samples()
    scalars = loop.evaluator.scalars(validation)
    logged = world.on_leader(lambda: last_metrics(folder.metrics, progress.step))
    is_logged = scalars and scalars.keys() <= logged.keys()
    if not is_logged:  # by an earlier command, which was killed after this point
        loop.report.evaluation(progress.step, scalars, samples)
        loop.report.step_done(progress.step)
        loop.report.flush()
    progress.add_validation(progress.step, validation.get("capped", validation))
    progress.loss_watch.conclude(progress.step, lambda step: batch_loss(loop.engine.inference, loop.loader.batch(step)))
    results = {
        "eval": validation,
        "test": loop.evaluator.final_results("test"),
        "train": _training_results(loop),  # last, because it marks the run as finished
    }

    def write() -> None:
        retention = Retention(progress, plan.training.save_total_limit, finished=True)
        folder.checkpoints.prune(retention)
        metadata = dict(loop.checkpoints.metadata_files)
        if progress.loss_watch.has_diverged:
            metadata[DIVERGENCE] = to_json(results["train"]["divergence"]).encode()
        folder.replace_final(progress.step, metadata)
        storage.keep(folder.final, retention)
        for kind, values in results.items():
            if values:
                write_json(folder.results_file(kind), values)

    world.on_leader(write)


def _training_results(loop: Loop) -> dict[str, Any]:
    plan, progress = loop.plan, loop.meter.progress
    tokens = plan.tokens
    divergence = progress.loss_watch.divergence
    return {
        "step": progress.step,
        "loss": progress.loss,
        "tokens": tokens,
        "flops": plan.flops,
        "epochs": plan.epochs,
        "parameters": plan.model.size.parameters,
        "skipped_steps": progress.skipped_steps,
        "divergence": divergence.model_dump() if divergence else None,
        "lineage": [ancestor.model_dump() for ancestor in plan.start.lineage],
        "train_seconds": progress.train_seconds,
        "tokens_per_second": tokens / progress.train_seconds,
    }
