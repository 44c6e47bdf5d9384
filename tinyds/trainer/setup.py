"""Builds the engine, the trackers and the other parts of the loop from a plan."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import torch

from tinyds.core.errors import UserError, first_line
from tinyds.core.files import to_json, write_json
from tinyds.data.loader import Batcher, Loader
from tinyds.engines.base import Engine
from tinyds.kernels.sequence_parallel import SequenceGroup
from tinyds.migrations import LATER_SETTINGS
from tinyds.models import transforms
from tinyds.models.folder import metadata_files
from tinyds.models.language_model import LanguageModel
from tinyds.planning.frozen import base_record
from tinyds.planning.plan import Plan
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.data_record import DataRecord
from tinyds.runs.model_tokenizer import files_for_run
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.run_storage import RunStorage
from tinyds.runs.state import Progress
from tinyds.runs.writer import CheckpointWriter
from tinyds.runtime import hardware
from tinyds.runtime.distributed import World
from tinyds.tracking.callbacks import Callbacks
from tinyds.tracking.report import LeaderReport, Report
from tinyds.tracking.trackers.base import Ending, RunDescription, has_whole_log
from tinyds.tracking.trackers.process import Trackers
from tinyds.trainer import resume, summary
from tinyds.trainer.evaluator import Evaluator
from tinyds.trainer.loop import Loop
from tinyds.trainer.meter import Meter, WaitSampler
from tinyds.trainer.profiling import Profiler
from tinyds.trainer.stopping import Interruptions, StopFlags
from tinyds.trainer.summary import hyperparameters

_SHARDED_FOR_MEMORY = 100e6  # parameters. Whoever shards more than this needs the memory more than the speed
_DIGESTED_SCHEDULE = (
    *("learning_rate", "lr_scheduler_type", "max_steps", "warmup_steps", "warmup_type", "warmup_min_ratio"),
    *("decay_steps", "min_lr_ratio"),
)
_DIGESTED_OPTIMIZER = (
    *("optim", "weight_decay", "embedding_weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "muon_momentum"),
    *("matrix_lr_multiplier", "embedding_lr_multiplier", "max_grad_norm"),
)


def require_precision(plan: Plan, world: World) -> None:
    """Refuse a precision that this machine cannot run. The plan does not, as it may be made for another machine."""
    hardware.require_precision(plan.training.precision, world.device)
    if plan.zero and plan.training.precision == "fp16":
        from tinyds.engines.zero.engine import deepspeed_runs_fp16

        if not deepspeed_runs_fp16():
            raise UserError(
                f"DeepSpeed cannot run fp16 on this {hardware.device_name(world.device)}. Add training.precision=auto "
                "to the command."
            )


def disable_compile_if_unsupported(plan: Plan, world: World) -> Plan:
    """The plan, or one like it that does not compile, if torch.compile does not work on this machine."""
    error = transforms.compile_failure(world.device) if plan.training.torch_compile else None
    if error is None:
        return plan
    warning = f"torch.compile does not work here ({first_line(error)}), so the model runs uncompiled."
    return plan.with_training(warning, torch_compile=False)


def build_model(plan: Plan, device: torch.device, sequence_group: SequenceGroup | None) -> LanguageModel:
    """Build the model for training. A stock one has no weights yet."""
    training, attention = plan.training, plan.attention_on(device)
    adapter = plan.model.build()
    transforms.fuse_gelu(adapter)
    if training.torch_compile:
        transforms.compile_blocks(adapter)
    if training.gradient_checkpointing:
        transforms.recompute_blocks(adapter, attention)
    teacher = None
    if plan.teacher:
        spec = plan.teacher.spec
        teacher = LanguageModel(
            plan.teacher.build(), spec.traits, plan.attention_on(device, spec), training.torch_compile
        )
        transforms.fuse_gelu(teacher.adapter)
    model = LanguageModel(adapter, plan.model.traits, attention, training.torch_compile, sequence_group, teacher)
    model.trains_with_noise = not plan.loss.has_reference  # noise would pass for a difference from the reference
    model.set_training(True)
    for each in model.adapters:
        each.move_attributes(device)
    return model


def build_engine(plan: Plan, world: World) -> Engine:
    """Build the engine. Its weights are allocated but not initialized."""
    training, layout = plan.training, plan.layout
    sharing = plan.batch.sequence_parallel_size
    group = SequenceGroup(world.rank % sharing, sharing, world.subgroup(sharing)) if sharing > 1 else None
    model = build_model(plan, world.device, group)
    # Each library takes seconds to import, so only the one that is used is imported.
    if plan.zero:
        from tinyds.engines.zero.engine import ZeroEngine

        return ZeroEngine(
            model, plan.step_rules, world, plan.zero, plan.batch, layout.once_per_step, plan.training.verbose
        )
    from tinyds.engines.native import FsdpEngine, ReplicatedEngine

    if training.engine == "fsdp":
        return FsdpEngine(model, plan.step_rules, world, layout.shard_size, training.fsdp_reshard_after_forward)
    return ReplicatedEngine(model, plan.step_rules, world, ddp=training.engine == "ddp")


def record_settings(plan: Plan, folder: RunFolder) -> str:
    settings = plan.as_settings()
    for name, value in (plan.model.settings.model_extra or {}).items():  # YAML, unlike JSON, keeps numbers as keys
        settings[f"model.{name}"] = _with_keys_of(value, settings[f"model.{name}"])
    return folder.record_settings(settings, plan.zero.content(plan.batch) if plan.zero else None)


def record_data_order(plan: Plan, folder: RunFolder, progress: Progress) -> None:
    corpus = plan.data.corpus
    to_come = [step for step in plan.training.skip_steps if step > progress.step]
    record = DataRecord(
        path=corpus.path,
        working_directory=str(Path.cwd()),
        fingerprints=[each.manifest.fingerprint for each in corpus.folders],
        removed=[each.manifest.removed for each in corpus.folders],
        seed=plan.training.seed,
        seq_len=plan.data.seq_len,
        global_batch_size=plan.batch.size,
        mask_documents=plan.data.mask_documents,
        max_steps=plan.steps,
        left_out_steps=progress.left_out_steps + to_come,
        position=plan.start.position,
        lineage=list(plan.start.lineage),
    )
    write_json(folder.data_order, record.model_dump())


def _with_keys_of(given: Any, as_json: Any) -> Any:
    if isinstance(given, dict):
        return {key: _with_keys_of(given[key], each) for key, each in zip(given, as_json.values(), strict=True)}
    if isinstance(given, list | tuple):
        return list(map(_with_keys_of, given, as_json))
    return as_json


def build_loop(
    plan: Plan,
    folder: RunFolder,
    storage: RunStorage,
    world: World,
    checkpoint: Checkpoint | None,
    interruptions: Interruptions,
    callbacks: Callbacks,
    cleanup: contextlib.ExitStack,
) -> Loop:
    """Build the loop, ready for its first step. `cleanup` closes its parts."""

    def closed_at_the_end(part: Any) -> Any:
        return cleanup.enter_context(contextlib.closing(part))

    engine = closed_at_the_end(build_engine(plan, world))
    base = world.on_leader(lambda: base_record(plan.model, checkpoint.state().base if checkpoint else None))
    restored = resume.restore(plan, engine, checkpoint)
    progress = world.on_leader(lambda: resume.carried_on(restored, plan, folder, checkpoint))
    if world.device.type == "cpu":
        reshards = world.size > 1 and plan.layout.shards_weights and not plan.layout.once_per_step
        needs_memory = reshards and plan.model.size.parameters > _SHARDED_FOR_MEMORY
        hardware.keep_freed_memory(not needs_memory)
    cleanup.enter_context(hardware.fast_matrix_products(world.device, plan.training.tf32))

    report = Report()
    if world.leads:
        config_text = record_settings(plan, folder)
        record_data_order(plan, folder, progress)
        trackers = cleanup.enter_context(start_trackers(plan, folder, progress.step, config_text))
        report = closed_at_the_end(
            LeaderReport(folder.metrics, folder.tensorboard, progress.step, plan.steps, trackers)
        )
        report.describe(config_text, summary.hyperparameters(plan))

    data = plan.data
    data_rank, data_ranks = world.rank // plan.batch.sequence_parallel_size, plan.batch.data_ranks
    batcher = Batcher(
        plan.batch.micro,
        data.seq_len,
        data.mask_after,
        world.device,
        data_rank,
        data_ranks,
        data.mask_before,
        plan.runs_row_by_row,
    )
    has_cache = plan.model.is_stock or getattr(plan.model.config, "use_cache", True)
    tokenizer_files = world.on_leader(
        lambda: files_for_run(data.corpus.primary, plan.model.settings.pretrained, checkpoint, has_cache)
    )
    files = metadata_files(plan.model, data.seq_len, tokenizer_files)
    untrained = {*plan.model.buffers, *plan.model.frozen}
    writer = CheckpointWriter(
        folder.checkpoints, world, files, plan.model.copies, untrained, plan.training.save_total_limit, storage
    )
    return Loop(
        plan=plan,
        engine=engine,
        base=base,
        callbacks=callbacks,
        loader=closed_at_the_end(
            Loader(plan.data.corpus, batcher, plan.batch.size, plan.training.seed, world, plan.start.position)
        ),
        meter=Meter(plan, engine, progress, closed_at_the_end(WaitSampler(world.size))),
        evaluator=closed_at_the_end(Evaluator(plan, engine.inference, batcher)),
        checkpoints=closed_at_the_end(writer),
        report=report,
        profiler=closed_at_the_end(Profiler(plan.training.profile_steps, folder.profile, world.rank)),
        stop_flags=closed_at_the_end(StopFlags(plan.training, interruptions, folder, writer, callbacks, world)),
    )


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
    """A digest of what decides the loss at each step. The engine and the ranks do not.

    Run folders store it, so a later setting counts only where it has another value than earlier runs had.
    """
    settings = plan.as_settings()
    recipe = [
        plan.model.identity(),
        settings["model.pretrained"],
        plan.training.resume_from_checkpoint,
        plan.data.corpus.identity(),
        plan.data.seq_len,
        plan.data.mask_documents,
        plan.batch.size,
        plan.training.seed,
        {name: settings[f"training.{name}"] for name in _DIGESTED_SCHEDULE},
        {name: settings[f"training.{name}"] for name in _DIGESTED_OPTIMIZER},
        *({key: settings[key]} for key, earlier in LATER_SETTINGS.items() if settings[key] != earlier),
        *(plan.loss_settings.model_extra or {}).items(),
    ]
    return hashlib.sha256(to_json(recipe).encode()).hexdigest()
