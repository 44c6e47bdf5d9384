"""The learning rate, as a pure function of the step."""

import math

from tinyds.config.schema import TrainingSettings


def learning_rate_at(step: int, training: TrainingSettings) -> float:
    """The rate of update `step`, counted from 1. The settings are a plan's, so their lengths are whole steps."""
    kind, warmup, total = training.lr_scheduler_type, training.warmup_steps, training.max_steps or 1
    if kind != "constant" and step <= warmup:
        risen = step / warmup if training.warmup_type == "linear" else math.log(step + 1, max(2, warmup))
        return training.learning_rate * _between(training.warmup_min_ratio, min(1.0, risen))
    decay_start = max(warmup, total - training.decay_steps) if kind == "warmup_stable_decay" else warmup
    if kind.startswith("constant") or step <= decay_start:
        return training.learning_rate
    done = (step - decay_start) / (total - decay_start)
    left = (1 + math.cos(math.pi * done)) / 2 if kind == "cosine" else 1 - done
    return training.learning_rate * _between(training.min_lr_ratio, left)


def _between(floor: float, height: float) -> float:
    return floor + (1 - floor) * height
