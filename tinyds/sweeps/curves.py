"""Loss against tokens, read from runs' metrics and averaged over seeds."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinyds.runs.metrics import read_metrics
from tinyds.runs.run_folder import RunFolder
from tinyds.sweeps.rows import SeedGroup

_FEWEST_EVALUATIONS = 4  # that make a curve
_MOST_POINTS = 200  # more are averaged in runs of neighbours, since they would only draw noise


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
