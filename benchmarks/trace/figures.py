"""Adds up a trace's launches, models their time, and shows the result."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from benchmarks.trace.cards import LAUNCH_SECONDS, Card
from benchmarks.trace.recorder import Collective, Kernel
from benchmarks.trace.step import Trace
from tinyds.core.console import say, show_facts, show_table
from tinyds.core.formatting import size
from tinyds.runtime.hardware import peak_flops
from tinyds.trainer import summary

_KERNELS_SHOWN = 20
_NAME_WIDTH = 64


def modelled_seconds(kernel: Kernel, card: Card) -> float:
    """A kernel takes as long as its arithmetic or its memory traffic, whichever is slower."""
    flops_per_second = card.attention_flops if kernel.kind == "attention" else card.product_flops
    return max(kernel.flops / flops_per_second, kernel.moved_bytes / card.bytes_per_second) + LAUNCH_SECONDS


def figures_of(trace: Trace, card: Card) -> dict[str, Any]:
    """One rank's whole step, as --json prints it. Collectives are taken to overlap with kernels, and add no time."""
    plan = trace.plan
    parts = _kernel_totals(trace, card, by=("part", "kind"))
    collectives = _collective_totals(trace)
    seconds = sum(row["modelled_ms"] for row in parts) / 1000
    tokens_per_second = plan.tokens_per_step / plan.batch.ranks / seconds
    flops_per_second = plan.workload.flops_per_token * tokens_per_second
    peak = peak_flops(card.name, plan.training.precision)
    return {
        "device": card.name,
        "world_size": plan.batch.ranks,
        "per_device_train_batch_size": plan.batch.micro,
        "gradient_accumulation_steps": plan.batch.accumulation,
        "seq_len": plan.data.seq_len,
        "attention": trace.attention,
        "graphs": trace.graphs,
        "breaks": len(trace.breaks),
        "break_reasons": trace.breaks,
        "launches": sum(row["launches"] for row in parts),
        "bytes": sum(row["bytes"] for row in parts),
        "peak_bytes": trace.peak_bytes,
        "planned_bytes": plan.workload.memory_bytes(plan.layout, plan.batch),
        "modelled_ms": 1000 * seconds,
        "modelled_tokens_per_second": tokens_per_second,
        "modelled_mfu": flops_per_second / peak if peak else None,
        "parts": parts,
        "kernels": _kernel_totals(trace, card, by=("part", "kind", "name")),
        "collectives": collectives,
    }


def _kernel_totals(trace: Trace, card: Card, by: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each group of kernels, with the costliest first."""
    totals: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for kernel, times in trace.launches:
        if isinstance(kernel, Kernel):
            totals[tuple(getattr(kernel, field) for field in by)].update(
                launches=times,
                flops=times * kernel.flops,
                bytes=times * kernel.moved_bytes,
                modelled_ms=times * 1000 * modelled_seconds(kernel, card),
            )
    rows = [dict(zip(by, group, strict=True)) | total for group, total in totals.items()]
    return sorted(rows, key=lambda row: -row["modelled_ms"])


def _collective_totals(trace: Trace) -> list[dict[str, Any]]:
    totals: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for collective, times in trace.launches:
        if isinstance(collective, Collective):
            totals[collective.part, collective.name].update(
                calls=times,
                sent_bytes=round(times * collective.sent_bytes),
                between_nodes_bytes=round(times * collective.between_nodes_bytes),
            )
    return [{"part": part, "name": name} | total for (part, name), total in totals.items()]


def show(trace: Trace, figures: dict[str, Any]) -> None:
    facts = summary.facts(trace.plan, f"dry {figures['device']}", trace.attention)
    time = f"{figures['modelled_ms']:,.0f} ms a step, {figures['modelled_tokens_per_second']:,.0f} tokens/s a rank"
    if figures["modelled_mfu"]:
        time += f", MFU {figures['modelled_mfu']:.1%}"
    show_facts(
        [
            *(fact for fact in facts if fact[0] != "output"),
            ("graphs", f"{figures['graphs']}, with {figures['breaks']} kind(s) of break"),
            *(("", reason) for reason in figures["break_reasons"]),
            ("launches", f"{figures['launches']:,}, which move {size(figures['bytes'])}"),
            ("memory", f"{size(figures['peak_bytes'])} at the peak, where plan says {size(figures['planned_bytes'])}"),
            ("modelled", time),
        ]
    )

    def costs(row: dict[str, Any]) -> list[str]:
        share = row["modelled_ms"] / figures["modelled_ms"]
        return [f"{row['launches']:,}", size(row["bytes"]), f"{row['modelled_ms']:,.1f}", f"{share:.0%}"]

    columns = ("launches", "moved", "modelled ms", "share")
    say()
    show_table(("part", "kernels", *columns), [[row["part"], row["kind"], *costs(row)] for row in figures["parts"]])
    say()
    costliest = figures["kernels"][:_KERNELS_SHOWN]
    show_table(("kernel", *columns), [[row["name"][:_NAME_WIDTH], *costs(row)] for row in costliest])
    if figures["collectives"]:
        say()
        rows = [
            [row["part"], row["name"], f"{row['calls']:,}", size(row["sent_bytes"]), size(row["between_nodes_bytes"])]
            for row in figures["collectives"]
        ]
        show_table(("part", "collective", "calls", "sent by a rank", "between nodes"), rows)
