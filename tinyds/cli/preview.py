"""What `tinyds plan` shows: the run that `tinyds train` would start, and what it would need."""

import dataclasses
from typing import Any

import torch

from tinyds.config.schema import TrainingSettings
from tinyds.core import console, formatting
from tinyds.core.formatting import shown
from tinyds.engines.layouts import Layout, layouts_of
from tinyds.planning.checks import checkpoint_bytes, data_cache_bytes, disk_bytes, too_little_data, warnings_about
from tinyds.planning.plan import Plan
from tinyds.planning.workload import fit
from tinyds.runs.locate import state_so_far
from tinyds.runtime.hardware import Machine
from tinyds.trainer import resume, summary

_ENGINES = ("ddp", "z1", "z2", "z3", "z2_offload", "z3_offload", "fsdp")
_RANKS_PER_NODE = 8
_GPU_BYTES = 80 * 10**9


def machine_to_plan_for(ranks: int, gpu: bool, gpu_gigabytes: float | None) -> Machine:
    """Nodes like this machine, or nodes of current GPUs if they are asked for and it has none."""
    ranks_per_node = _RANKS_PER_NODE if ranks % _RANKS_PER_NODE == 0 else ranks
    has_gpu = torch.cuda.is_available()
    machine = Machine.of(torch.device("cuda" if has_gpu else "cpu"), ranks, ranks_per_node)
    if (gpu or gpu_gigabytes) and not has_gpu:
        machine = dataclasses.replace(machine, on_gpu=True, native_precision="bf16", memory_bytes=_GPU_BYTES)
    if gpu_gigabytes:
        machine = dataclasses.replace(machine, memory_bytes=int(gpu_gigabytes * 1e9))
    return machine


def _layouts(plan: Plan, training: TrainingSettings) -> dict[str, Layout]:
    """The layout that each engine would choose for the plan's micro-batch."""
    layouts = {}
    for engine in _ENGINES:
        allowed = layouts_of(engine, training, plan.machine)
        layouts[engine], _ = fit(plan.workload, allowed, [plan.batch])
    return layouts


def figures_of(plan: Plan, training: TrainingSettings) -> dict[str, Any]:
    """The plan as plain data, which is what --json prints. `training` is as it was given, with its `auto` values."""
    workload, batch, layouts = plan.workload, plan.batch, _layouts(plan, training)
    size = plan.model.size
    tokens = plan.tokens
    landmarks = {"start": 1, "peak": min(plan.steps, max(1, plan.schedule.warmup_steps)), "end": plan.steps}
    saved = state_so_far(plan.training.output_dir, plan.training.resume_from_checkpoint)
    refusal = resume.refusal(plan, saved) if saved else None
    obstacles = [f"`tinyds train` would stop: {obstacle}" for obstacle in (too_little_data(plan), refusal) if obstacle]
    return {
        "parameters": size.parameters,
        "trained_parameters": size.trained_parameters,
        "active_parameters": size.active_parameters,
        "non_embedding_parameters": size.non_embedding_parameters,
        "teacher_parameters": plan.teacher.size.parameters if plan.teacher else 0,
        "world_size": plan.batch.ranks,
        "global_batch_size": plan.batch.size,
        "per_device_train_batch_size": plan.batch.micro,
        "gradient_accumulation_steps": plan.batch.accumulation,
        "sequence_parallel_size": plan.batch.sequence_parallel_size,
        "seq_len": plan.data.seq_len,
        "steps": plan.steps,
        "steps_done": saved.progress.step if saved and not refusal else 0,
        "tokens": tokens,
        "flops": plan.flops,
        "epochs": plan.epochs,
        "tokens_per_parameter": tokens / size.trained_parameters,
        "learning_rate": {name: plan.schedule.learning_rate_at(step) for name, step in landmarks.items()},
        "checkpoint_bytes": checkpoint_bytes(plan),
        "disk_bytes": disk_bytes(plan),
        "data_cache_bytes": data_cache_bytes(plan),
        "memory_bytes_per_rank": {name: workload.memory_bytes(layout, batch) for name, layout in layouts.items()},
        "bytes_exchanged_per_step": {name: workload.exchanged_bytes(layout, batch) for name, layout in layouts.items()},
        "settings": {key: {"value": value, "from": plan.origins[key]} for key, value in plan.as_settings().items()},
        "warnings": [*plan.warnings, *warnings_about(plan), *obstacles],
    }


def show(plan: Plan, figures: dict[str, Any], more_facts: list[tuple[str, str]]) -> None:
    settings = [
        (key, shown(setting["value"]), setting["from"])
        for key, setting in figures["settings"].items()
        if setting["value"] not in (None, {}) and (plan.lora.rank or not key.startswith("lora."))
    ]
    console.show_table(("setting", "value", "from"), settings)
    console.say()

    device = "GPU" if plan.machine.on_gpu else "CPU"
    facts = summary.facts(plan, device)
    if figures["steps_done"]:
        facts.append(("resuming", f"after step {figures['steps_done']:,}"))
    learning_rates = [f"{value:.3g} at the {landmark}" for landmark, value in figures["learning_rate"].items()]
    disk, checkpoint = formatting.size(figures["disk_bytes"]), formatting.size(figures["checkpoint_bytes"])
    facts += [
        ("learning rate", ", ".join(learning_rates)),
        ("tokens", f"{figures['tokens_per_parameter']:.3g} per parameter"),
        ("compute", f"{figures['flops']:.3g} FLOPs"),
        ("disk", f"{disk}, at {checkpoint} a checkpoint"),
        *more_facts,
    ]
    console.show_facts(facts)
    console.say()

    rows = [
        (f"{device} memory per rank", *map(formatting.size, figures["memory_bytes_per_rank"].values())),
        ("sent per rank in a step", *map(formatting.size, figures["bytes_exchanged_per_step"].values())),
    ]
    console.show_table(("engine", *_ENGINES), rows)
