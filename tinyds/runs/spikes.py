"""Notices a loss that jumps and soon falls back, which is most often the fault of that step's samples."""

import itertools
import statistics

from pydantic import BaseModel

_LEAST_RISE = 0.3  # in nats
_RISE_IN_NOISE = 5  # times the usual change between two steps
_FEWEST_STEPS = 10  # of ordinary losses, before any is judged
_RECENT_STEPS = 40  # which give the usual change
_LEVEL_STEPS = 5  # which give the level. It falls quickly at first
_LONGEST = 10  # steps. A loss that stays up for longer has shifted, or diverged
_SPIKES_LISTED = 20
_SPIKES_UNDOABLE = 3  # for so many of the highest, the checkpoint before is kept


class Spike(BaseModel):
    steps: list[int]  # whose loss was high
    loss: float  # the highest
    loss_before: float
    threshold: float  # above which a loss counted as high

    @property
    def rise(self) -> float:
        return self.loss - self.loss_before


class SpikeWatch(BaseModel):
    spikes: list[Spike] = []  # the highest so far, in the order of their steps
    rising: Spike | None = None
    recent: list[float] = []  # the losses that were not high

    @property
    def highest(self) -> list[Spike]:
        return sorted(self.spikes, key=lambda spike: spike.rise, reverse=True)[:_SPIKES_UNDOABLE]

    def observe(self, step: int, loss: float) -> Spike | None:
        """Take a step's loss. Returns a spike that has just ended."""
        if self.rising is None and len(self.recent) >= _FEWEST_STEPS:
            level = statistics.median(self.recent[-_LEVEL_STEPS:])
            noise = statistics.fmean(abs(after - before) for before, after in itertools.pairwise(self.recent))
            threshold = level + max(_LEAST_RISE, _RISE_IN_NOISE * noise)
            if loss > threshold:
                self.rising = Spike(steps=[], loss=loss, loss_before=level, threshold=threshold)

        if self.rising is None or loss <= self.rising.threshold:
            self.recent = [*self.recent, loss][-_RECENT_STEPS:]
            return self.conclude()
        self.rising.steps.append(step)
        self.rising.loss = max(self.rising.loss, loss)
        if len(self.rising.steps) > _LONGEST:
            self.start_again()
        return None

    def start_again(self) -> None:
        """Forget the level, since the losses to come are not like those so far."""
        self.rising = None
        self.recent = []

    def conclude(self) -> Spike | None:
        spike, self.rising = self.rising, None
        if spike is None:
            return None
        self.spikes.append(spike)
        if len(self.spikes) > _SPIKES_LISTED:
            self.spikes.remove(min(self.spikes, key=lambda each: each.rise))
        return spike
