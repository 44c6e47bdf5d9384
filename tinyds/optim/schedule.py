"""The learning rate, as a pure function of the step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Schedule:
    """The fields are the settings of the same names, with every length in whole steps."""

    learning_rate: float
    lr_scheduler_type: str
    max_steps: int
    warmup_steps: int
    warmup_type: str
    warmup_min_ratio: float
    decay_steps: int
    min_lr_ratio: float

    own_curve: Callable[[int, int], float] | None = None  # the user's function of the step and the steps

    @classmethod
    def of(
        cls, settings: Mapping[str, Any], prefix: str = "", own_curve: Callable[[int, int], float] | None = None
    ) -> "Schedule":
        names = [field.name for field in fields(cls) if field.name != "own_curve"]
        return cls(**{name: settings[prefix + name] for name in names}, own_curve=own_curve)

    def learning_rate_at(self, step: int) -> float:
        """The learning rate of update `step`, counted from 1."""
        multiplier = float(self.own_curve(step, self.max_steps)) if self.own_curve else 1.0
        return self._built_in_rate_at(step) * multiplier

    def _built_in_rate_at(self, step: int) -> float:
        if self.lr_scheduler_type != "constant" and step <= self.warmup_steps:
            return self.learning_rate * _between(self.warmup_min_ratio, self._warmup_height(step))
        if self.own_curve or self.lr_scheduler_type.startswith("constant") or step <= self._decay_start:
            return self.learning_rate
        return self.learning_rate * _between(self.min_lr_ratio, self._decay_height(step))

    @property
    def _decay_start(self) -> int:
        if self.lr_scheduler_type == "warmup_stable_decay":
            return max(self.warmup_steps, self.max_steps - self.decay_steps)
        return self.warmup_steps

    def _warmup_height(self, step: int) -> float:
        if self.warmup_type == "linear":
            return step / self.warmup_steps
        return min(1.0, math.log(step + 1, max(2, self.warmup_steps)))

    def _decay_height(self, step: int) -> float:
        done = (step - self._decay_start) / (self.max_steps - self._decay_start)
        if self.lr_scheduler_type == "cosine":
            return (1 + math.cos(math.pi * done)) / 2
        return 1 - done


def _between(floor: float, height: float) -> float:
    """Map a height from 0 to 1 onto the range from `floor` to 1."""
    return floor + (1 - floor) * height
