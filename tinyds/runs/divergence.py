"""Tells a diverging run from a noisy one, by its training loss. Checkpoints store this, so it outlasts a resume."""

import math
from collections.abc import Callable, Iterable

from pydantic import BaseModel

from tinyds.core.errors import TinydsError

_SMOOTHING_STEPS = 10
_LEAST_RISE = 1.0  # in nats. Less than this is never called a divergence
_RISE_IN_NOISE = 3  # nor is less than this many times the usual change between two steps
_PATIENCE = 3  # steps in a row, both to diverge and to recover


class Diverged(TinydsError):
    """Training cannot go on, because its numbers are no longer finite."""

    exit_status = 3


class Divergence(BaseModel):
    step: int  # the first whose loss was far too high
    last_good_step: int
    loss_before: float
    recovered: bool = False


class LossWatch(BaseModel):
    """A step is good if its loss is near the lowest that the run has held, and bad if it is far above that."""

    steps: int = 0  # that went into the averages
    previous: float = 0.0
    average: float = 0.0
    lowest_average: float = 0.0
    noise: float = 0.0  # the mean change between two steps
    good_in_a_row: int = 0
    bad_in_a_row: int = 0
    first_bad_step: int = 0  # of those. Steps that were left out may lie between them
    last_good_step: int = 0  # its loss vouches for every earlier step's weights, but not for its own update
    divergence: Divergence | None = None  # the latest
    is_in_the_log: bool = False  # whether all this is still to be worked out from the logged losses

    @classmethod
    def from_log(cls, losses: Iterable[tuple[int, float]]) -> "LossWatch":
        """Go through logged losses, each of which is the mean of the steps since the one before."""
        watch, previous = cls(), 0
        for step, loss in losses:
            for covered in range(max(previous, step - _PATIENCE) + 1, step + 1):
                watch.observe(covered, loss)
            previous = step
        return watch

    @property
    def has_diverged(self) -> bool:
        return self.divergence is not None and not self.divergence.recovered

    def observe(self, step: int, loss: float, uniform_loss: float = math.inf) -> None:
        """Take a step's loss, which is NaN if the step had to be skipped.

        `uniform_loss` is that of a model that gives every token the same chance. A run that diverges in its first
        steps may fall back to that and learn no more, which is no recovery.
        """
        margin = self._margin()
        rise = loss - self.lowest_average
        is_good = rise < margin / 4 and math.isfinite(loss)
        is_bad = not rise < margin
        self.good_in_a_row = self.good_in_a_row + 1 if is_good else 0
        self.bad_in_a_row = self.bad_in_a_row + 1 if is_bad else 0
        if self.bad_in_a_row == 1:
            self.first_bad_step = step

        if self.divergence and self.has_diverged:
            has_learnt = loss < uniform_loss - _LEAST_RISE / 4
            self.divergence.recovered = self.good_in_a_row >= _PATIENCE and has_learnt
        elif self.bad_in_a_row >= _PATIENCE:
            first = self.first_bad_step or step - self.bad_in_a_row + 1  # which an older checkpoint does not have
            self.divergence = Divergence(
                step=first, last_good_step=self.last_good_step, loss_before=self.lowest_average
            )
        elif not is_bad:
            self._add_to_averages(loss)
        if is_good and not self.has_diverged:
            self.last_good_step = step

    def conclude(self, last_step: int, loss_at: Callable[[int], float]) -> None:
        """Judge a run's last updates, by the losses that the steps after them would have."""
        for step in range(last_step + 1, last_step + 1 + _PATIENCE):
            if self.has_diverged:
                break
            self.observe(step, loss_at(step))
            if not self.bad_in_a_row:
                break
        if self.divergence:
            self.divergence.step = min(self.divergence.step, last_step)

    def _margin(self) -> float:
        if not self.steps:
            return math.inf
        margin = max(_LEAST_RISE, _RISE_IN_NOISE * self.noise)
        return margin if self.steps >= _SMOOTHING_STEPS else 2 * margin  # while the averages are still rough

    def _add_to_averages(self, loss: float) -> None:
        if self.steps:
            self.noise += (abs(loss - self.previous) - self.noise) / min(self.steps, 5 * _SMOOTHING_STEPS)
        self.steps += 1
        self.previous = loss
        self.average += (loss - self.average) / min(self.steps, _SMOOTHING_STEPS)
        is_settled = self.steps > _SMOOTHING_STEPS
        self.lowest_average = min(self.lowest_average, self.average) if is_settled else self.average
