"""One invocation of training, from a plan to a pause, or to the last evaluation and the final model."""

import contextlib
import functools
import shlex
from collections.abc import Sequence
from typing import Any

from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import TinydsError, UserError
from tinyds.core.files import to_json, write_json, write_text
from tinyds.core.heartbeat import heartbeat
from tinyds.evaluation.loss import batch_loss
from tinyds.planning.checks import too_little_data
from tinyds.planning.plan import Plan
from tinyds.runs.checkpoint import DIVERGENCE, Checkpoint
from tinyds.runs.directory import Retention, best_step
from tinyds.runs.divergence import Diverged
from tinyds.runs.metrics import last_metrics
from tinyds.runs.run_folder import RESULT_KINDS, RunFolder
from tinyds.runs.run_storage import RunStorage
from tinyds.runs.state import Progress
from tinyds.runtime import hardware
from tinyds.runtime.distributed import World
from tinyds.storage.urls import location_of
from tinyds.tracking.callbacks import Callback, Callbacks
from tinyds.trainer import dry_run, recovery, resume, setup, summary
from tinyds.trainer.loop import Loop
from tinyds.trainer.result import TrainResult
from tinyds.trainer.setup import catch_up_trackers
from tinyds.trainer.stopping import Interruptions, StopReason
from tinyds.trainer.whole_weights import final_weights


def run_session(
    plan: Plan, world: World, storage: RunStorage, interruptions: Interruptions, callbacks: Sequence[Callback] = ()
) -> TrainResult:
    folder, hooks = RunFolder(plan.training.output_dir), Callbacks(callbacks)
    setup.require_precision(plan, world)
    if shortage := too_little_data(plan):
        raise UserError(shortage)
    with storage.claimed(folder, world), contextlib.ExitStack() as cleanup:
        checkpoint = resume.starting_checkpoint(folder, storage, plan.training.resume_from_checkpoint, world)
        state = checkpoint.state() if checkpoint else None
        if state and (refusal := resume.refusal(plan, state)):
            raise UserError(refusal)
        if state:
            resume.check_steps_to_leave_out(plan, state)
        finished_at = world.on_leader(lambda: _intact_final_step(folder))
        step = state.progress.step if state else finished_at or 0
        reason = _nothing_to_do(plan, folder, checkpoint, step, finished_at)
        guard = Guard(plan.training.allow, console.warn)
        if (reason or step >= plan.steps) and not plan.start.is_new_branch:
            world.on_leader(lambda: resume.refuse_unapplied_changes(plan, state, folder, guard))
        if reason:
            console.say(reason)
            if state and (changes := resume.accepted_changes(plan, state)):
                console.warn(f"nothing was trained, so these changes had no effect: {'; '.join(changes)}.")
            world.on_leader(lambda: catch_up_trackers(plan, folder, step))
            progress = world.on_leader(folder.progress)
            _warn_if_diverged(plan, progress)
            return world.on_leader(lambda: _result(folder, step, step >= plan.steps, progress, steps_trained=0))

        world.on_leader(lambda: _refuse_to_start_again(folder, storage, guard))
        world.on_each(lambda: _fetch_data(plan))
        if world.device.type == "cpu":  # start-up frees large tensors that would otherwise stay in this rank's memory
            cleanup.callback(hardware.restore_malloc)
            hardware.keep_freed_memory(False)
        plan = setup.disable_compile_if_unsupported(plan, world)
        plan = dry_run.find_micro_batch_size(plan, world)
        summary.show_start(plan, world, checkpoint, resume.accepted_changes(plan, state) if state else [])
        try:
            loop = setup.build_loop(plan, folder, storage, world, checkpoint, interruptions, hooks, cleanup)
            first_step = loop.meter.step
            stop = _train(loop, folder, storage, world)
        except (MemoryError, RuntimeError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise TinydsError(summary.out_of_memory(plan, world)) from error
    storage.wait(world)
    progress = loop.meter.progress
    step = progress.step
    result = world.on_leader(lambda: _result(folder, step, step >= plan.steps, progress, step - first_step))
    summary.show_end(plan, result, str(stop), best_step(folder.checkpoints.steps(), progress))
    _warn_if_diverged(plan, progress)
    hooks.raise_any_error()
    return result


def _refuse_to_start_again(folder: RunFolder, storage: RunStorage, guard: Guard) -> None:
    if not folder.checkpoints.steps() and storage.has_saved(folder):
        guard.refuse(
            "lost-checkpoints",
            f"{folder.path} has saved checkpoints, and {folder.checkpoints.path} has none now, so the run would start "
            "again and cut its logs",
            "Mount their disk or put them back, or choose another training.output_dir",
        )
        storage.forget_saves(folder)


def _fetch_data(plan: Plan) -> None:
    """Fetch the shards that are in object storage now, so that no step ever waits for the store."""
    for folder in plan.data.corpus.folders:
        folder.fetch(*folder.shards)
    for stream in plan.data.held_out.values():
        stream.folder.fetch(stream.split)


def _train(loop: Loop, folder: RunFolder, storage: RunStorage, world: World) -> StopReason:
    """Run the loop, and finish the run if it gets to its last step."""
    plan, progress = loop.plan, loop.meter.progress
    _warn_if_diverged(plan, progress)
    try:
        stop = loop.run()
    except Diverged as error:
        with contextlib.suppress(TinydsError):
            loop.checkpoints.wait()
        with contextlib.suppress(TinydsError):  # the advice names a checkpoint, which must be uploaded by then
            storage.wait(world)
        watch = progress.loss_watch
        first_bad_step = watch.divergence.step if watch.divergence and watch.has_diverged else watch.last_good_step + 1
        advice = world.on_leader(lambda: recovery.way_back(plan, watch.last_good_step, first_bad_step))
        raise Diverged(f"the run diverged: {error} {advice}") from error
    finally:
        heartbeat.wind_down()
    finished = progress.step >= plan.steps
    if finished:
        finish(loop, folder, storage, world)
    if not world.on_leader(folder.config.exists):  # the folder was deleted, and a save has made it again
        world.on_leader(lambda: setup.record_settings(plan, folder))
    world.on_leader(lambda: write_text(folder.ending, "finished" if finished else stop.name.lower()))
    return stop


def _warn_if_diverged(plan: Plan, progress: Progress) -> None:
    watch = progress.loss_watch
    if watch.divergence and watch.has_diverged:
        console.warn(recovery.describe_divergence(plan, watch.divergence))


def _intact_final_step(folder: RunFolder) -> int | None:
    """The step of the final model. A damaged one does not count, so that it is written again from its checkpoint."""
    step = folder.finished_at()
    if step is None or step < max(folder.checkpoints.steps(), default=0):
        return step
    damage, edits = folder.final_model().verify()
    for edit in edits:
        console.warn(f"{edit}. Delete {folder.final} to have it written again.")
    if not damage:
        return step
    if step not in folder.checkpoints.steps():
        raise TinydsError(f"{damage[0]}, and the checkpoint that it is a copy of is gone. Restore it from a backup.")
    console.warn(f"{damage[0]}. The final model will be written again.")
    return None


def _nothing_to_do(
    plan: Plan, folder: RunFolder, checkpoint: Checkpoint | None, step: int, finished_at: int | None
) -> str | None:
    """Why there is no step to take, if the run is finished or stays paused. Raises if it cannot go on as asked."""
    if step >= plan.steps and finished_at == step:
        return (
            f"{folder.path} is already finished, at step {step:,}; its model is in {folder.final}.\n"
            "To start another run, add training.output_dir=runs/NAME. To extend this one, raise training.max_steps."
        )
    if step and checkpoint is None:
        raise UserError(
            f"{folder.path} finished at step {step:,}, and has no checkpoint to go on from. Start from its weights in "
            f"another training.output_dir, with model.pretrained={shlex.quote(location_of(folder.final))}."
        )
    # A run's own checkpoint of its last step still has the final model to write.
    is_own = checkpoint and checkpoint.path.parent == folder.checkpoints.path
    if step > plan.steps or (step == plan.steps and not is_own):
        raise UserError(f"the run is already at step {step:,}, but is set to {plan.steps:,}. Raise training.max_steps.")
    if plan.training.stop_at_step and plan.training.stop_at_step <= step < plan.steps:
        return f"{folder.path} is paused at step {step:,}. To go on, remove or raise training.stop_at_step."
    return None


def _result(folder: RunFolder, step: int, finished: bool, progress: Progress, steps_trained: int) -> TrainResult:
    model = folder.final if finished else folder.checkpoints.at(step).path
    results = {kind: values for kind in RESULT_KINDS if finished and (values := folder.results(kind))}
    return TrainResult(folder.path, model, step, finished, results, progress.loss_watch.has_diverged, steps_trained)


def finish(loop: Loop, folder: RunFolder, storage: RunStorage, world: World) -> None:
    plan, progress = loop.plan, loop.meter.progress
    validation = loop.evaluator.final_validation()
    samples = loop.evaluator.samples()
    scalars = loop.evaluator.scalars(validation)
    logged = world.on_leader(lambda: last_metrics(folder.metrics, progress.step))
    is_logged = scalars and scalars.keys() <= logged.keys()
    if not is_logged:  # by an earlier command, which was killed after this point
        loop.report_evaluation(progress.step, scalars, samples)
        loop.report.step_done(progress.step)
        loop.report.flush()
    progress.add_validation(progress.step, validation.get("capped", validation))
    loss_of = functools.partial(batch_loss, loop.engine.inference, plan.loss.total)
    progress.loss_watch.conclude(progress.step, lambda step: loss_of(loop.engine.counted(loop.loader.batch(step))))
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
        folder.replace_final(
            progress.step, final_weights(plan, folder.checkpoints.at(progress.step), loop.base), metadata
        )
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
