"""The learning rate, as a pure function of the step."""

import math
from collections.abc import Mapping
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

    @classmethod
    def of(cls, settings: Mapping[str, Any], prefix: str = "") -> "Schedule":
        return cls(**{field.name: settings[prefix + field.name] for field in fields(cls)})

    def learning_rate_at(self, step: int) -> float:
        """The learning rate of update `step`, counted from 1."""
        if self.lr_scheduler_type != "constant" and step <= self.warmup_steps:
            return self.learning_rate * _between(self.warmup_min_ratio, self._warmup_height(step))
        if self.lr_scheduler_type.startswith("constant") or step <= self._decay_start:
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
