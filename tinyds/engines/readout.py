"""Everything that the host must learn about a step, fetched with one all-reduce and one wait for the device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tinyds.optim.statistics import GradientStatistics
from tinyds.runtime.distributed import World
from tinyds.runtime.step_metrics import StepMetrics, sum_over_ranks

_STOP_FLAGS = 8  # a stop flag is a whole number below this


class Reading(NamedTuple):
    """The same on all ranks."""

    loss: float
    grad_norm: float | None  # before clipping; None when it was not finite, and so the step is skipped
    metrics: dict[str, float]  # by tag, if the step is logged
    stop_flag: int  # the highest that any rank raised


class Readout(NamedTuple):
    """What the caller wants to learn along with a step's loss and norm. It costs no further message or wait."""

    statistics: GradientStatistics | None = None  # given for a step that is logged
    stop_flag: Callable[[], int] = lambda: 0  # asked once, as late in the step as possible

    def read(self, loss: torch.Tensor, squared_norm: torch.Tensor, metrics: StepMetrics, world: World) -> Reading:
        """Average `loss` over the ranks, and add up their parts of `squared_norm` and of `metrics`."""
        flags = torch.zeros(_STOP_FLAGS, dtype=torch.float64, device=world.device)
        flags[self.stop_flag()].fill_(1)
        sums = {"loss": loss, "squared_norm": squared_norm, "stop_flags": flags}
        if self.statistics:
            metrics.add("gradient", self.statistics.sums, self.statistics.scalars)
            sums |= metrics.sums
        totals = sum_over_ranks(sums, world)

        grad_norm = math.sqrt(totals["squared_norm"])
        is_finite = math.isfinite(grad_norm)
        return Reading(
            loss=float(totals["loss"]) / world.size,
            grad_norm=grad_norm if is_finite else None,
            metrics=metrics.scalars(totals) if self.statistics and is_finite else {},
            stop_flag=int(totals["stop_flags"].nonzero().max()),
        )
