"""Words an evaluation for the terminal."""

from collections.abc import Mapping
from typing import Any

from tinyds.core import console, formatting


def evaluation_lines(scalars: Mapping[str, float]) -> list[str]:
    """A line for the validation loss, one for each source or held-out set, and one for each task."""
    lines = []
    if "eval/loss" in scalars:
        parts = [f"validation loss {scalars['eval/loss']:.4f}", *reward_figures(scalars, "eval/")]
        if "eval/perplexity" in scalars:
            parts.append(f"perplexity {formatting.perplexity(scalars['eval/perplexity'])}")
            parts.append(f"bits/byte {scalars['eval/bits_per_byte']:.3f}")
        lines.append("  ".join([*parts, _extent(scalars, "")]))
    tasks: dict[str, dict[str, float]] = {}
    for tag, value in scalars.items():
        if tag.startswith("eval/loss/"):
            name = tag.removeprefix("eval/loss/")
            lines.append(f"{name} {value:.4f}  {_extent(scalars, f'/{name}')}")
        elif tag.startswith("tasks/"):
            _, task, figure = tag.split("/")
            tasks.setdefault(task, {})[figure] = value
    for task, figures in tasks.items():
        parts = [task, f"accuracy {_percent(figures, 'accuracy')}"]
        if "accuracy_norm" in figures:
            parts.append(f"normalized {_percent(figures, 'accuracy_norm')}")
        lines.append("  ".join([*parts, f"loss {figures['loss']:.4f}"]))
    return lines


def reward_figures(scalars: Mapping[str, float], prefix: str) -> list[str]:
    """DPO's margin and accuracy, if the figures have them."""
    forms = {"margin": ".3f", "accuracy": ".1%"}
    tags = {name: f"{prefix}rewards/{name}" for name in forms}
    return [f"{name} {scalars[tag]:{forms[name]}}" for name, tag in tags.items() if tag in scalars]


def show_tasks(tasks: Mapping[str, Mapping[str, Any]]) -> None:
    """Print the results of tasks as a table."""
    rows = [
        (
            name,
            task_size(figures["items"], figures["cut_items"]),
            _percent(figures, "accuracy"),
            _percent(figures, "accuracy_norm") if "accuracy_norm" in figures else "",
            f"{figures['loss']:.4f}",
        )
        for name, figures in tasks.items()
    ]
    console.show_table(("task", "size", "accuracy", "normalized", "loss"), rows)


def task_size(items: int, cut_items: int) -> str:
    cut = f", {cut_items:,} cut to fit the context" if cut_items else ""
    return formatting.counted(items, "item") + cut


def _extent(scalars: Mapping[str, float], suffix: str) -> str:
    """Say whether a loss is over all of its data, or over the part that max_eval_tokens allows."""
    tokens = f"{scalars[f'eval/tokens{suffix}']:,.0f} tokens"
    if f"eval/full_loss{suffix}" not in scalars:
        return f"(capped, {tokens})"
    capped = scalars.get(f"eval/capped_loss{suffix}")
    return f"(full, {tokens})" if capped is None else f"(full, {tokens}; capped {capped:.4f})"


def _percent(figures: Mapping[str, float], name: str) -> str:
    """An accuracy, with its standard error."""
    return f"{figures[name]:.1%} +- {100 * figures[f'{name}_stderr']:.1f}"
