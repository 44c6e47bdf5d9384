"""The figure of a sweep: loss against tokens, beside the final losses or the scaling fit."""

import itertools
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from tinyds.runs.metrics import read_metrics
from tinyds.runs.run_folder import RunFolder
from tinyds.sweeps.grid import BUDGET, brief, is_number, short_names
from tinyds.sweeps.rows import DIVERGED, SeedGroup
from tinyds.sweeps.scaling import ScalingFit
from tinyds.sweeps.table import METRIC_NAMES, labelled

_FEWEST_EVALUATIONS = 4  # that make a curve
_MOST_POINTS = 200  # more are averaged in runs of neighbours, since they would only draw noise

_STYLE: Any = {
    "font.size": 9,
    "legend.fontsize": 7.5,
    "legend.title_fontsize": 7.5,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "errorbar.capsize": 2.5,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # a $ in a user's value stays a $
}
_PANEL_INCHES = (3.6, 2.9)
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_LONGEST_LEGEND = 16
_LONGEST_LABEL = 48
_CHARACTERS_PER_INCH = 16
_LEGEND_ROW_INCHES = 0.14


@dataclass(frozen=True)
class Curve:
    tokens: np.ndarray
    mean: np.ndarray
    spread: np.ndarray  # the standard deviation over seeds, or zeros


def curves_of(groups: Sequence[SeedGroup]) -> tuple[str, list[Curve | None]]:
    """A curve for each group that has logged anything, and the metric that they show.

    That is the validation loss, unless most runs were evaluated too seldom.
    """
    logs = [[_losses(row.run) for row in group.counted or group.rows] for group in groups]
    evaluations = [run["eval_loss"].shape[1] for runs in logs for run in runs if run["train_loss"].size]
    metric = "eval_loss" if evaluations and np.median(evaluations) >= _FEWEST_EVALUATIONS else "train_loss"
    return metric, [_averaged([run[metric] for run in runs if run[metric].size]) for runs in logs]


def _losses(run: Path) -> dict[str, np.ndarray]:
    """Each metric's tokens and losses, as the two rows of an array."""
    tags = {"tokens": "train/tokens_seen", "eval_loss": "eval/loss", "train_loss": "train/loss"}
    columns = {name: (array("d"), array("d")) for name in tags}  # steps and values. Whole rows would take 3 kB each
    for row in itertools.chain([{"step": 0, tags["tokens"]: 0}], read_metrics(RunFolder(run).metrics)):
        for name, (steps, values) in columns.items():
            if row.get(tags[name]) is not None:
                steps.append(row["step"])
                values.append(row[tags[name]])
    counts = columns.pop("tokens")
    # An evaluation may fall between two steps that log their tokens.
    return {metric: np.array([np.interp(steps, *counts), losses]) for metric, (steps, losses) in columns.items()}


def _averaged(runs: list[np.ndarray]) -> Curve | None:
    """The mean of runs, as far as the shortest has got."""
    if not runs:
        return None
    tokens = min(runs, key=lambda run: run[0, -1])[0]
    losses = np.array([np.interp(tokens, *run) for run in runs])
    if len(tokens) > _MOST_POINTS:
        stretches = np.array_split(np.arange(len(tokens)), _MOST_POINTS)
        losses = np.stack([losses[:, stretch].mean(axis=1) for stretch in stretches], axis=1)
        tokens = np.array([tokens[stretch].mean() for stretch in stretches])
    spread = losses.std(axis=0, ddof=1) if len(runs) > 1 else np.zeros_like(tokens)
    return Curve(tokens, losses.mean(axis=0), spread)


def save_figure(paths: Sequence[Path], groups: Sequence[SeedGroup], fit: ScalingFit | None) -> None:
    """Draw ranked groups of runs, and write the figure to each path, in the format that its name says."""
    with matplotlib.rc_context(_STYLE):
        figure = draw(groups, fit)
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)


def draw(groups: Sequence[SeedGroup], fit: ScalingFit | None) -> Figure:
    groups = labelled(groups)
    keys = list(groups[0].point)
    has_final_losses = sum(group.has_final_loss for group in groups) > 1
    panels = 1 + has_final_losses + bool(fit and fit.parameters)
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * max(panels, 1.4), height), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    loss_name = f"Final {METRIC_NAMES[groups[0].metric]}"
    if fit:
        _draw_curves(axes[0], groups, [key for key in keys if key != BUDGET], dashes=False)
        _draw_isoflops(axes[1], fit, loss_name)
        if fit.parameters:
            _draw_power_law(axes[2], fit)
    else:
        _draw_curves(axes[0], groups, keys, dashes=True)
        if has_final_losses:
            _draw_final_losses(axes[1], groups, keys, loss_name)
    return figure


def _draw_curves(axes: Axes, groups: Sequence[SeedGroup], keys: list[str], dashes: bool) -> None:
    """Draw loss against tokens. With `dashes`, the first key has the colours and the others have the line styles."""
    metric, curves = curves_of(groups)
    drawn = [(group, curve) for group, curve in zip(groups, curves, strict=True) if curve]
    axes.set(xlabel="Tokens", ylabel=METRIC_NAMES[metric].capitalize())
    if not drawn:
        return
    # Of too many for a legend, the best are named and the rest are grey.
    named = list(dict.fromkeys(_text(group, keys) for group, _ in drawn))
    named = named if len(named) <= _LONGEST_LEGEND else named[: len(_COLORS)]
    in_order = _in_order([group for group, _ in drawn if _text(group, keys) in named], keys)
    styles = list(dict.fromkeys(_text(group, keys[1:]) for group in _in_order(in_order, keys[1:])))
    has_dashes = dashes and len(styles) <= len(_DASHES)
    color_keys = keys[:1] if has_dashes else keys
    colors = _colors([_text(group, color_keys) for group in in_order])

    lines: dict[str, Any] = {}
    for group, curve in drawn:
        text = _text(group, keys)
        if text not in named:
            axes.plot(curve.tokens, curve.mean, color="0.8", linewidth=0.7, zorder=1)
            continue
        color = colors[_text(group, color_keys)]
        dash = _DASHES[styles.index(_text(group, keys[1:])) if has_dashes else 0]
        marker = "o" if len(curve.tokens) == 1 else ""
        (line,) = axes.plot(curve.tokens, curve.mean, color=color, linestyle=dash, marker=marker)
        axes.fill_between(curve.tokens, curve.mean - curve.spread, curve.mean + curve.spread, fc=color, alpha=0.15)
        has_diverged = all(row.status == DIVERGED for row in group.rows)
        lines.setdefault(text, (line, _shortened(text) + (" (diverged)" if has_diverged else "")))

    sound = [curve for group, curve in drawn if group.counted] or [curve for _, curve in drawn]
    lowest = min((curve.mean - curve.spread).min() for curve in sound)
    highest = max(curve.mean[len(curve.mean) // 20 :].max() for curve in sound)  # the first fall would flatten the rest
    margin = 0.05 * (highest - lowest) or 0.1
    axes.set_ylim(lowest - margin, highest + margin)
    ends = [curve.tokens[-1] for curve in sound]
    if max(ends) > 8 * min(ends) > 0:
        _use_log_scale(axes, "x", _count)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _count(value)))
    if keys:
        entries = [lines[text] for text in dict.fromkeys(_text(group, keys) for group in in_order)]
        _add_legend(axes, [line for line, _ in entries], [label for _, label in entries], _title(keys))


def _add_legend(axes: Axes, lines: list[Any], labels: list[str], title: str) -> None:
    """Put a small legend inside its panel. One that would cover the curves goes under the figure, which grows."""
    longest = max(map(len, labels))
    columns = 1 + (len(labels) > 6)
    if len(labels) <= 12 and columns * longest <= 24 and len(title) <= 36:
        axes.legend(lines, labels, title=title, ncols=columns, labelspacing=0.25)
        return
    figure: Any = axes.figure
    columns = min(len(labels), int(figure.get_figwidth() * _CHARACTERS_PER_INCH / (longest + 10)))
    figure.legend(lines, labels, title=title, ncols=columns, loc="outside lower center", labelspacing=0.25)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * (2 + math.ceil(len(labels) / columns)))


def _draw_final_losses(axes: Axes, groups: Sequence[SeedGroup], keys: list[str], loss_name: str) -> None:
    """Draw the final loss against the first key if that is a number, and otherwise as a ranked list."""
    groups = [group for group in groups if group.has_final_loss]
    key, others = keys[0], keys[1:]
    series: dict[str, list[SeedGroup]] = {}
    for group in _in_order(groups, [*others, key]):
        series.setdefault(_text(group, others), []).append(group)
    is_a_curve = len({brief(group.point[key]) for group in groups}) > 1 and len(series) <= len(_DASHES)
    if not (is_a_curve and len(series) < len(groups) and all(is_number(group.point[key]) for group in groups)):
        _draw_ranking(axes, groups, keys, loss_name)
        return

    lines = []
    for members, dash, marker in zip(series.values(), _DASHES, "os^D", strict=False):
        values, means = [group.point[key] for group in members], [group.mean or 0 for group in members]
        lines += axes.plot(values, means, color="0.2", linestyle=dash, marker=marker)
        _draw_spreads(axes, members, values)
    values = sorted({group.point[key] for group in groups})
    if values[0] > 0 and values[-1] >= 4 * values[0]:
        axes.set_xscale("log")
    if len(values) <= 7:
        axes.set_xticks(values, [brief(value) for value in values])
        axes.xaxis.set_minor_locator(NullLocator())
    elif axes.get_xscale() == "log":
        _use_log_scale(axes, "x", brief)
    axes.set(xlabel=_title([key]), ylabel=loss_name)
    if len(series) > 1:
        axes.legend(lines, [_shortened(text) for text in series], title=_title(others), handlelength=3)


def _draw_spreads(axes: Axes, groups: Sequence[SeedGroup], positions: Sequence[float]) -> None:
    for group, position in zip(groups, positions, strict=True):
        if group.spread is not None:
            axes.errorbar(position, group.mean or 0, group.spread, color="0.2", linewidth=0.8)


def _draw_ranking(axes: Axes, groups: Sequence[SeedGroup], keys: list[str], loss_name: str) -> None:
    if len(groups) > _LONGEST_LEGEND:
        axes.set_title(f"The best {_LONGEST_LEGEND} of {len(groups)}", fontsize=9)
        groups = groups[:_LONGEST_LEGEND]
    for place, group in enumerate(groups):
        axes.errorbar(group.mean or 0, place, xerr=group.spread, color="0.2", marker="o", linewidth=0.8)
    axes.set_yticks(range(len(groups)), [_shortened(_text(group, keys), 28) for group in groups])
    axes.tick_params("y", labelsize=7.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel=loss_name, ylabel=_title(keys), ylim=(len(groups) - 0.5, -0.5))


def _draw_isoflops(axes: Axes, fit: ScalingFit, loss_name: str) -> None:
    """Draw each budget's losses against size, with its parabola, and a star at its best size if that was fitted."""
    shades = matplotlib.colormaps["plasma"](np.linspace(0.75, 0.05, len(fit.budgets)))
    for best, color in zip(fit.budgets, shades, strict=True):
        sizes, _, losses = zip(*best.sizes, strict=True)
        label = brief(best.flops) + (" (best at the edge)" if best.edge else "")
        axes.plot(sizes, losses, "o:", color=color, linewidth=0.6, label=label)
        if best.parabola and best.fitted_between:
            between = np.geomspace(best.fitted_between[0], best.fitted_between[1], 50)
            axes.plot(between, np.polyval(best.parabola, np.log(between)), color=color)
            axes.plot(best.parameters, best.loss, "*", color=color, markersize=11, markeredgecolor="white", mew=0.5)
    _use_log_scale(axes, "x", _count)
    axes.set(xlabel="Parameters", ylabel=loss_name)
    axes.legend(title="FLOPs", labelspacing=0.25)


def _draw_power_law(axes: Axes, fit: ScalingFit) -> None:
    assert fit.parameters
    inside = [best for best in fit.budgets if not best.edge]
    flops = [best.flops for best in inside]
    law = f"$N \\propto C^{{{fit.parameters.exponent:.2f}}}$"
    axes.plot(flops, [fit.parameters.at(budget) for budget in flops], "--", color="0.4", label=law)
    axes.plot(flops, [best.parameters for best in inside], "*", color="0.1", markersize=9)
    _use_log_scale(axes, "x", brief)
    _use_log_scale(axes, "y", _count)
    axes.set(xlabel="FLOPs, C", ylabel="Best number of parameters, N")
    axes.legend(fontsize=9).get_texts()[0].set_parse_math(True)


def _use_log_scale(axes: Axes, name: str, write: Any) -> None:
    """Make an axis logarithmic, with a few round ticks however narrow its range is."""
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    if decades < 0.8:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1,) if decades > 2.5 else (1, 3) if decades > 1.5 else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: write(float(f"{value:.6g}"))))
    axis.set_minor_formatter(NullFormatter())


def _count(number: float) -> str:
    """Write 1500000 as 1.5M."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"


def _colors(texts: Sequence[str]) -> dict[str, Any]:
    names = list(dict.fromkeys(texts))
    palette = (
        _COLORS if len(names) <= len(_COLORS) else matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(names)))
    )
    return dict(zip(names, palette, strict=False))


def _in_order(groups: Sequence[SeedGroup], keys: Sequence[str]) -> list[SeedGroup]:
    """Sort groups by their values, with numbers before text."""

    def order(value: Any) -> tuple[float, str]:
        return (value, "") if is_number(value) else (math.inf, brief(value))

    return sorted(groups, key=lambda group: [order(group.point[key]) for key in keys])


def _text(group: SeedGroup, keys: Sequence[str]) -> str:
    return ", ".join(brief(group.point[key]) for key in keys)


def _title(keys: Sequence[str]) -> str:
    return ", ".join(short_names(keys).values())


def _shortened(text: str, length: int = _LONGEST_LABEL) -> str:
    """Cut the middle out of a long text, since paths and lists differ at either end."""
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-length // 2 :]}"
