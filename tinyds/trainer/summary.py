"""What a run says as it starts and as it ends."""

import dataclasses
import shlex
from typing import Any

import torch

from tinyds.config.resolve import DEFAULT, preset_names
from tinyds.core import console, formatting
from tinyds.core.formatting import abbreviated, counted
from tinyds.data.packed import TokenStream
from tinyds.engines.layouts import Fsdp, Layout
from tinyds.models.own.build import OwnBuilder
from tinyds.models.spec import ModelSpec
from tinyds.planning.checks import data_cache_bytes, disk_bytes, warnings_about
from tinyds.planning.plan import DERIVED, Plan
from tinyds.planning.workload import usable_bytes
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runtime.distributed import World
from tinyds.runtime.hardware import device_name
from tinyds.storage.urls import cache_folder, is_storage_url, location_of, outputs_folder, url_of
from tinyds.tracking.evaluation import task_size
from tinyds.trainer.result import TrainResult

_COMPARED_SETTINGS = (
    "optim",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "max_grad_norm",
    "lr_scheduler_type",
    "warmup_steps",
    "global_batch_size",
    "max_steps",
    "precision",
    "seed",
)


def facts(plan: Plan, device: str, attention: str | None = None) -> list[tuple[str, str]]:
    """The labelled lines that describe a plan. `attention` is known only on the device itself."""
    model, batch, schedule, corpus = plan.model, plan.batch, plan.schedule, plan.data.corpus
    size = f"{model.size.parameters:,} parameters ({abbreviated(model.size.non_embedding_parameters)} non-embedding)"
    if model.size.active_parameters < model.size.parameters:
        size += f", {abbreviated(model.size.active_parameters)} active for each token"
    if model.size.trained_parameters < model.size.parameters:
        size += f", {abbreviated(model.size.trained_parameters)} trained"
    sources = ", ".join(str(folder.path) for folder in corpus.folders)
    data_tokens = sum(len(stream) for stream in corpus.train)
    data_ranks = counted(batch.data_ranks, "rank")
    if batch.sequence_parallel_size > 1:
        data_ranks = f"{counted(batch.data_ranks, 'group')} of {batch.sequence_parallel_size} ranks"
    split = f"{batch.micro} per device x {batch.accumulation} accumulation x {data_ranks}"
    run_tokens = abbreviated(plan.tokens)
    optimizer = f"{plan.training.optim}, learning rate {schedule.learning_rate:g}, {schedule.lr_scheduler_type}"
    if schedule.lr_scheduler_type != "constant":
        optimizer += f", {counted(schedule.warmup_steps, 'warmup step')}"
    return [
        ("model", f"{model.name}, {size}"),
        ("", ", ".join(_model_features(plan))),
        *_frozen_model_lines(plan),
        ("data", f"{sources}: {abbreviated(data_tokens)} tokens, vocabulary {model.config.vocab_size:,}"),
        *(("", _chat_line(stream)) for stream in corpus.train if stream.folder.is_chat),
        *(("task", f"{each.task.name}: {task_size(len(each.task.items), each.cut_items)}") for each in plan.tasks),
        ("engine", _engine_line(plan, device)),
        *(("", line) for line in (*_layout_lines(plan), *_split_lines(plan))),
        *([("attention", attention)] if attention else []),
        ("batch", f"{counted(batch.size, 'sequence')} of {plan.data.seq_len:,} tokens = {split}"),
        ("length", f"{counted(plan.steps, 'step')}, {run_tokens} tokens, {plan.epochs:,.2f} epochs"),
        ("optimizer", optimizer),
        *([("loss", plan.loss_settings.type)] if plan.loss_settings.type != "cross_entropy" else []),
        ("output", plan.training.output_dir),
        *_cache_lines(plan),
    ]


def attention_kernel(plan: Plan, device: torch.device) -> str:
    if plan.model.attention == "eager":
        return "the model's eager code, which keeps every score"
    return plan.attention_on(device).describe(plan.model.config, plan.data.seq_len, plan.data.has_documents_apart)


def _frozen_model_lines(plan: Plan) -> list[tuple[str, str]]:
    if plan.teacher is None:
        return [("reference", "the model itself, without its adapters")] if plan.loss.has_reference else []
    spec, role = plan.teacher.spec, "reference" if plan.loss.has_reference else "teacher"
    return [(role, f"{spec.name}, {spec.size.parameters:,} parameters, from {spec.settings.pretrained}")]


def _chat_line(stream: TokenStream) -> str:
    documents = counted(stream.documents, "pair" if stream.folder.has_pairs else "conversation")
    return f"{stream.folder.path} has {documents}, and {stream.scored_tokens / len(stream):.0%} of it is scored"


def _cache_lines(plan: Plan) -> list[tuple[str, str]]:
    """The local disk that object storage takes."""
    uses = []
    if data_bytes := data_cache_bytes(plan):
        uses.append(f"{formatting.size(data_bytes)} on each node for the data")
    if is_storage_url(plan.training.output_dir):
        uses.append(f"up to {formatting.size(disk_bytes(plan))} on the first node for the run")
    return [("cache", f"{cache_folder()}: {', and '.join(uses)}")] if uses else []


def _model_features(plan: Plan) -> list[str]:
    model = plan.model
    unfused = "stock loss" if model.is_stock else "plain loss"
    further_loss = "the loss that it returns" if model.structure.calling.own_loss else "auxiliary loss"
    features = [
        f"{model.mlp_type} MLP" if model.mlp_type else None,
        model.activation,
        f"{model.attention} attention" if model.attention else None,
        *_structure_features(model),
        "fused loss" if model.traits.head else unfused,
        f"LoRA of rank {lora.rank} on {counted(len(lora.layers), 'layer')}" if (lora := model.tuning.lora) else None,
        f"z-loss {plan.loss_settings.z_loss:g}" if plan.loss_settings.z_loss else None,
        further_loss if model.traits.has_auxiliary_loss else None,
        f"from {model.settings.pretrained}" if model.settings.pretrained else None,
    ]
    return [feature for feature in features if feature]


def _structure_features(model: ModelSpec) -> list[str]:
    if model.is_stock:
        return []
    blocks, head = model.structure.blocks, model.structure.head
    method = model.builder.init_method if isinstance(model.builder, OwnBuilder) else None
    initialized = [f"initialized by `{method}`"] if method else []
    span = f" ({' to '.join(dict.fromkeys([blocks[0], blocks[-1]]))})" if blocks else ""
    return [
        f"{counted(len(blocks), 'block')}{span}",
        f"output head `{head}`" if head else "no head found",
        *initialized,
    ]


def _engine_line(plan: Plan, device: str) -> str:
    line = f"{_engine_name(plan)} on {plan.batch.ranks} x {device}, {plan.training.precision}"
    if plan.origins["training.precision"] == DERIVED:
        line += " (auto)"
    if plan.training.torch_compile:
        line += ", compiled"
    return line


def _layout_lines(plan: Plan) -> list[str]:
    """How often the ranks exchange what they hold, and why."""
    layout, ranks = plan.layout, plan.batch.ranks
    if ranks == 1 or not layout.memory_switch:
        return []
    how = "exchanges once a step" if layout.once_per_step else layout.in_every_micro_batch
    once = dataclasses.replace(layout, once_per_step=True)
    lines = [f"{how}, {_reason(plan, f'training.{layout.memory_switch}', layout.kept_whole, once)}"]
    if isinstance(layout, Fsdp) and (layout.shard_size < ranks or plan.machine.ranks_per_node < ranks):
        in_a_node = dataclasses.replace(layout, shard_size=plan.machine.ranks_per_node)
        reason = _reason(plan, "training.fsdp_shard_size", "shards within a node", in_a_node)
        lines.append(f"shards over {counted(layout.shard_size, 'rank')}, {reason}")
    return lines


def _split_lines(plan: Plan) -> list[str]:
    """How each sequence is split over ranks, and what that costs."""
    batch = plan.batch
    sharing = batch.sequence_parallel_size
    if sharing == 1:
        return []
    tokens = batch.tokens_on_a_rank(plan.data.seq_len) // batch.micro
    sent = formatting.size(plan.workload.attention_exchanged_bytes(batch))
    lines = [f"splits each sequence over {sharing} ranks, which each take {tokens:,} tokens and send {sent} a step"]
    heads = getattr(plan.model.config, "num_attention_heads", sharing)
    if heads % sharing:
        lines.append(f"{sharing} ranks do not divide {counted(heads, 'head')}, so idle heads make up the number")
    return lines


def _reason(plan: Plan, key: str, preference: str, preferred: Layout) -> str:
    """Why the `preferred` layout, which has the `preference`, was chosen or not."""
    if plan.origins[key] != DERIVED:
        return f"as {key} says"
    needed = formatting.size(plan.workload.memory_bytes(preferred, plan.batch))
    verdict = "fit" if preferred == plan.layout else "do not fit"
    return f"as {preference} {verdict} (about {needed} a rank, of {formatting.size(usable_bytes(plan.machine))} usable)"


def _engine_name(plan: Plan) -> str:
    if plan.zero is None:
        return {"single": "one process", "ddp": "DDP", "fsdp": "FSDP2"}[plan.training.engine]
    return f"ZeRO-{plan.zero.stage}{' with CPU offload' if plan.zero.offloads_optimizer else ''}"


def show_start(plan: Plan, world: World, checkpoint: Checkpoint | None, changes: list[str]) -> None:
    for warning in (*plan.warnings, *warnings_about(plan)):
        console.warn(warning)
    lines = facts(plan, device_name(world.device), attention_kernel(plan, world.device))
    is_default_model = all(origin == DEFAULT for key, origin in plan.origins.items() if key.startswith("model."))
    if checkpoint:
        lines.append(("resuming", f"from {checkpoint.path}"))
        lines += [("", change) for change in changes]
    elif is_default_model:
        lines.append(("presets", f"--config {' | '.join(preset_names())}"))
    console.show_facts(lines)
    console.say()


def show_end(plan: Plan, result: TrainResult, reason_to_pause: str, best_step: int | None) -> None:
    if not result.finished:
        unless = "without stop_at_step " if result.step == plan.training.stop_at_step else ""
        console.say(f"\nPaused at step {result.step:,} of {plan.steps:,} ({reason_to_pause}), saved in {result.model}.")
        console.say(f"The same command {unless}resumes.")
        return
    time = formatting.duration(result.results["train"]["train_seconds"])
    steps = f"{counted(result.step, 'step')} in {time} of training"
    console.say(f"\nEnded after {steps}, with a diverged model." if result.diverged else f"\nFinished {steps}.")
    run = shlex.quote(location_of(result.run))
    lines = []
    if test_loss := result.results.get("test", {}).get("loss"):
        lines.append(("test loss", f"{test_loss:.4f}"))
    lines.append(("model", str(result.model)))
    if best_step not in (None, result.step):
        lines.append(
            ("best", f"step {best_step:,} had a lower validation loss; add --best to eval, generate or export")
        )
    trust = "" if plan.model.is_stock else " --trust-remote-code"
    chats = plan.data.corpus.primary.is_chat and plan.data.tokenizer.chat_template
    lines.append(("try it", f"tinyds generate {run}{trust} {'--chat' if chats else '--prompt TEXT'}"))
    logs = shlex.quote(str(outputs_folder())) if url_of(result.run) else run
    lines.append(("review", f"tensorboard --logdir {logs}"))
    console.show_facts(lines)


def out_of_memory(plan: Plan, world: World) -> str:
    """The message for running out of memory, with the remedies that are left."""
    remedies = []
    if smaller := plan.batch.halved():
        remedies.append(
            f"add training.per_device_train_batch_size={smaller.micro} "
            f"training.gradient_accumulation_steps={smaller.accumulation} (the run stays the same)"
        )
    if plan.layout.once_per_step and plan.layout.memory_switch:
        remedies.append(f"set training.{plan.layout.memory_switch}=true")
    if not plan.training.gradient_checkpointing:
        remedies.append("set training.gradient_checkpointing=true")
    if not smaller:
        remedies.append("split each sequence over more ranks with training.sequence_parallel_size")
    remedies.append("use more ranks with --ds_config z3 or z3_offload")
    return (
        f"rank {world.rank} ran out of memory on the {device_name(world.device)}. You can {', '.join(remedies)}, "
        "or shorten data.seq_len. `tinyds plan` estimates the memory for each engine."
    )


def hyperparameters(plan: Plan) -> dict[str, Any]:
    """The columns of TensorBoard's HParams table and of the trackers': those of every run, and all that was set."""
    settings, config = plan.as_settings(), plan.model.config
    columns = {}
    for key, given in plan.given.items():
        resolved = settings.get(key)  # a length in tokens or epochs has become max_steps
        if (value := given if resolved is None else resolved) is not None:
            columns[key.removeprefix("training.")] = value
    columns |= {name: settings[f"training.{name}"] for name in _COMPARED_SETTINGS}
    return columns | {
        "data.path": settings["data.path"],
        "data_tokens": sum(len(stream) for stream in plan.data.corpus.train),
        "vocab_size": config.vocab_size,
        "tokens": plan.steps * plan.tokens_per_step,
        "model_type": plan.model.name,
        "parameters": plan.model.size.parameters,
        "layers": getattr(config, "num_hidden_layers", 0),
        "width": config.hidden_size,
        "mlp_type": plan.model.mlp_type,
        "activation": plan.model.activation,
        "seq_len": plan.data.seq_len,
        "engine": _engine_name(plan),
        "ranks": plan.batch.ranks,
    }
