"""Everything that the host must learn about a step, fetched with one all-reduce and one wait for the device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tinyds.models.experts import AuxiliaryTally
from tinyds.optim.statistics import GradientStatistics
from tinyds.runtime.distributed import World

_STOP_FLAGS = 8  # a stop flag is a whole number below this


class Reading(NamedTuple):
    """The same on all ranks."""

    loss: float
    grad_norm: float | None  # before clipping; None when it was not finite, and so the step is skipped
    statistics: dict[str, float]  # by tag, if they were asked for
    stop_flag: int  # the highest that any rank raised


class Readout(NamedTuple):
    """What the caller wants to learn along with a step's loss and norm. It costs no further message or wait."""

    statistics: GradientStatistics | None = None
    stop_flag: Callable[[], int] = lambda: 0  # asked once, as late in the step as possible

    def read(self, loss: torch.Tensor, squared_norm: torch.Tensor, tally: AuxiliaryTally, world: World) -> Reading:
        """Average `loss` over the ranks, and add up their parts of `squared_norm` and of `tally`."""
        flags = torch.zeros(_STOP_FLAGS, dtype=torch.float64, device=world.device)
        flags[self.stop_flag()].fill_(1)
        parts = [loss.double().view(1), squared_norm.double().view(1), flags]
        auxiliary = tally.take()
        if auxiliary is not None:
            parts.append(auxiliary)
        if self.statistics:
            parts.append(self.statistics.sums.flatten())
        summed_loss, square, *rest = world.sum(torch.cat(parts)).cpu().tolist()

        is_finite = math.isfinite(square)
        statistics_start = _STOP_FLAGS if auxiliary is None else _STOP_FLAGS + len(auxiliary)
        statistics = {}
        if self.statistics and is_finite:
            statistics = self.statistics.scalars(rest[statistics_start:])
            if auxiliary is not None:
                statistics |= tally.scalars(rest[_STOP_FLAGS:statistics_start])
        return Reading(
            loss=summed_loss / world.size,
            grad_norm=math.sqrt(square) if is_finite else None,
            statistics=statistics,
            stop_flag=max(stop_flag for stop_flag in range(_STOP_FLAGS) if rest[stop_flag]),
        )
