"""Everything that the host must learn about a step, fetched with one all-reduce and one wait for the device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tinyds.models.experts import AuxiliaryTally
from tinyds.optim.statistics import GradientStatistics
from tinyds.runtime.distributed import World

_VOTES = 8  # a vote is a whole number below this


class Reading(NamedTuple):
    """The same on all ranks."""

    loss: float
    grad_norm: float | None  # before clipping; None when it was not finite, and so the step is skipped
    statistics: dict[str, float]  # by tag, if they were asked for
    vote: int  # the highest that any rank cast


class Readout(NamedTuple):
    """What the caller wants to learn along with a step's loss and norm. It costs no further message or wait."""

    statistics: GradientStatistics | None = None
    vote: Callable[[], int] = lambda: 0  # asked once, as late in the step as possible

    def read(self, loss: torch.Tensor, squared_norm: torch.Tensor, tally: AuxiliaryTally, world: World) -> Reading:
        """Average `loss` over the ranks, and add up their parts of `squared_norm` and of `tally`."""
        votes = torch.zeros(_VOTES, dtype=torch.float64, device=world.device)
        votes[self.vote()].fill_(1)
        parts = [loss.double().view(1), squared_norm.double().view(1), votes]
        auxiliary = tally.take()
        if auxiliary is not None:
            parts.append(auxiliary)
        if self.statistics:
            parts.append(self.statistics.sums.flatten())
        summed_loss, square, *rest = world.sum(torch.cat(parts)).cpu().tolist()

        is_finite = math.isfinite(square)
        statistics_start = _VOTES if auxiliary is None else _VOTES + len(auxiliary)
        statistics = {}
        if self.statistics and is_finite:
            statistics = self.statistics.scalars(rest[statistics_start:])
            if auxiliary is not None:
                statistics |= tally.scalars(rest[_VOTES:statistics_start])
        return Reading(
            loss=summed_loss / world.size,
            grad_norm=math.sqrt(square) if is_finite else None,
            statistics=statistics,
            vote=max(vote for vote in range(_VOTES) if rest[vote]),
        )
