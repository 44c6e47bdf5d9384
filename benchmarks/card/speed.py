"""A model's speed, memory and costliest kernels under `tinyds train`, and a compiled plain loop's speed."""

import contextlib
import copy
import gc
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from transformers import AutoModelForCausalLM

import tinyds
from benchmarks.card.stage import Context, Figures, require, require_compiled_on_a_gpu
from benchmarks.plain_loop import COMPILED_IN_PARTS, EAGER, PlainLoop, batches
from tinyds.config.resolve import load_config
from tinyds.core.formatting import size
from tinyds.planning.make import make_plan
from tinyds.planning.plan import Plan
from tinyds.runtime.device import choose_device
from tinyds.runtime.hardware import Machine, device_name, fast_matrix_products, peak_flops, peak_memory_bytes
from tinyds.trainer import summary

_ACCUMULATION = 8  # as gpt2-124m has on one H100
_TIMED_STEPS = 3  # after one that compiles
_KERNELS_KEPT = 20
_ON_A_CPU = {
    "gpt2-124m": {"model.n_embd": 64, "model.n_head": 1, "model.n_layer": 2},
    "fast": {"model.hidden_size": 64, "model.num_attention_heads": 1, "model.intermediate_size": 128},
}


def beside_a_plain_loop(context: Context, preset: str, depth: int | None) -> Iterator[Figures]:
    device = choose_device()
    machine = Machine.of(device, ranks=1, ranks_per_node=1)
    settings = _settings(context, machine, preset, depth)
    observer = _Observer()
    with contextlib.suppress(_SeenEnough):
        tinyds.train(settings, config=preset, callbacks=[observer])
    # The run's own record has the micro-batch that it really took, and whether it could compile.
    plan = make_plan(load_config([Path(settings["training.output_dir"], "config.yaml")]), machine)
    speed, planned_bytes = statistics.median(observer.speeds), plan.workload.memory_bytes(plan.layout, plan.batch)
    ours = _figures(plan, device, speed, observer.peak_bytes)
    utilization = f", MFU {ours['mfu']:.1%}" if ours["mfu"] else ""
    line = f"{speed:,.0f} tokens/s{utilization}, {size(observer.peak_bytes)} where plan says {size(planned_bytes)}"
    yield ours | {
        "parameters": plan.model.size.parameters,
        "seq_len": plan.data.seq_len,
        "per_device_train_batch_size": plan.batch.micro,
        "gradient_accumulation_steps": plan.batch.accumulation,
        "precision": plan.training.precision,
        "compiled": plan.training.torch_compile,
        "attention": summary.attention_kernel(plan, device),
        "reserved_bytes": observer.reserved_bytes,
        "planned_bytes": planned_bytes,
        "kernels": _costliest_kernels(observer.profile, device),
        "summary": line,
    }
    require(observer.skipped_steps == 0, "a step's gradient was not finite")
    require_compiled_on_a_gpu(context, machine.on_gpu, plan.training.torch_compile)

    baseline = _plain_loop_that_fits(plan, device, context.data)
    speed_up = speed / baseline["tokens_per_second"]
    yield {"baseline": baseline, "speed_up": speed_up, "summary": f"{line}; {speed_up:.2f} times the plain loop"}
    if machine.on_gpu:  # a CPU's peak is that of the whole process
        require(observer.peak_bytes <= planned_bytes, "the step took more memory than plan says")


def _settings(context: Context, machine: Machine, preset: str, depth: int | None) -> dict[str, Any]:
    """The preset, with a batch of a few of the micro-batches that tinyds chooses for this device."""
    chosen = {"training.max_steps": 1000} | ({"model.depth": depth} if depth else {})
    run = f"{preset}-{depth}"
    if not machine.on_gpu:
        batch = {"training.global_batch_size": 4, "training.per_device_train_batch_size": 2, "data.seq_len": 64}
        return context.settings(run, chosen | _ON_A_CPU[preset] | batch)
    settings = context.settings(run, chosen | {"model.vocab_size": 50_257})
    plan = make_plan(load_config([preset], None, settings | {"training.global_batch_size": 512}), machine)
    return settings | {"training.global_batch_size": _ACCUMULATION * plan.batch.micro}


class _SeenEnough(BaseException):
    """Ends a run at once. After an ordinary exception in a callback, it would first be saved."""


class _Observer(tinyds.Callback):
    """Lets a step compile, takes the run's own figures for the next few, and profiles one more."""

    def __init__(self) -> None:
        self.speeds: list[float] = []
        self.peak_bytes = 0
        self.reserved_bytes = 0  # by CUDA's allocator, with what fragmentation wastes
        self.skipped_steps = 0
        self.profile = torch.profiler.profile()

    def on_step(self, event: tinyds.Event) -> None:
        self.skipped_steps = int(event.metrics["train/skipped_steps"])
        if len(self.speeds) == _TIMED_STEPS:
            self.profile.stop()
            raise _SeenEnough
        if event.step == 1:  # the compiler has been timing kernels, in memory of its own
            _forget_the_peak()
            return
        self.speeds.append(event.metrics["perf/tokens_per_second"])
        self.peak_bytes = round(1e6 * event.metrics["perf/peak_memory_mb"])
        self.reserved_bytes = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
        if len(self.speeds) == _TIMED_STEPS:
            self.profile.start()


def _forget_the_peak() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def _figures(plan: Plan, device: torch.device, tokens_per_second: float, peak_bytes: int) -> Figures:
    peak = peak_flops(device_name(device), plan.training.precision)
    flops_per_second = tokens_per_second * plan.model.size.flops_per_token(plan.data.seq_len)
    return {
        "tokens_per_second": tokens_per_second,
        "mfu": flops_per_second / peak if peak else None,
        "peak_bytes": peak_bytes,
    }


def _costliest_kernels(profile: torch.profiler.profile, device: torch.device) -> list[Figures]:
    """One step's kernels on a GPU, or its operators on a CPU, each with its own time."""
    events = [event for event in profile.key_averages() if not event.is_user_annotation]
    if device.type == "cuda":
        costs = [(event.self_device_time_total, event) for event in events if event.device_type == DeviceType.CUDA]
    else:
        costs = [(event.self_cpu_time_total, event) for event in events]
    total = sum(microseconds for microseconds, _ in costs) or math.nan
    return [
        {"name": event.key, "launches": event.count, "ms": microseconds / 1000, "share": microseconds / total}
        for microseconds, event in sorted(costs, key=lambda cost: -cost[0])[:_KERNELS_KEPT]
    ]


def _plain_loop_that_fits(plan: Plan, device: torch.device, data: Path) -> Figures:
    """The plain loop holds all the logits, so it may need a smaller micro-batch for the same step."""
    micro = plan.batch.micro
    while True:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        try:
            with fast_matrix_products(device, plan.training.tf32):
                return _time_a_plain_loop(plan, device, data, micro)
        except torch.OutOfMemoryError:
            if micro == 1:
                raise
            micro //= 2


def _time_a_plain_loop(plan: Plan, device: torch.device, data: Path, micro: int) -> Figures:
    with device:  # drawing half a billion weights on the host would take longer than the steps
        model = AutoModelForCausalLM.from_config(copy.deepcopy(plan.model.config))
    mode = COMPILED_IN_PARTS if plan.training.torch_compile else EAGER
    loop = PlainLoop(model, device, plan.training.precision, mode, learning_rate=1e-4, padded=True)
    windows = batches(data, plan.batch.size, plan.data.seq_len, plan.training.seed)
    loop.step(next(windows).split(micro)).item()
    _forget_the_peak()

    seconds = []
    for _ in range(_TIMED_STEPS):
        micro_batches = next(windows).split(micro)
        started = time.perf_counter()
        loss = loop.step(micro_batches).item()  # which waits for the device
        seconds.append(time.perf_counter() - started)
    require(math.isfinite(loss), "the plain loop's loss is not finite")
    figures = _figures(plan, device, plan.tokens_per_step / statistics.median(seconds), peak_memory_bytes(device))
    return figures | {"mode": mode, "per_device_train_batch_size": micro}
