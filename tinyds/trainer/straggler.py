"""Finds the rank that the others wait for."""

import statistics
import threading
from collections.abc import Sequence

from tinyds.core.heartbeat import heartbeat
from tinyds.runtime.collectives import collective_counts

_SAMPLES_PER_SECOND = 20
_REMEMBERED_SAMPLES = 60 * _SAMPLES_PER_SECOND


class WaitSampler:
    """Measures the share of its training time that this rank spends inside collectives, over about the last minute.

    A thread looks many times a second, so the step itself has nothing to do, and every engine is measured alike.
    """

    def __init__(self, ranks: int) -> None:
        self.share = 0.0
        self._closed = threading.Event()
        if ranks > 1:
            threading.Thread(target=self._sample, name="tinyds-wait-sampler", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        samples = 0
        while not self._closed.wait(1 / _SAMPLES_PER_SECOND):
            if heartbeat.is_in_an_ordinary_step:  # and not compiling, evaluating or saving
                samples = min(samples + 1, _REMEMBERED_SAMPLES)
                self.share += (collective_counts().is_waiting - self.share) / samples


def straggler_scalars(shares: Sequence[float]) -> dict[str, float]:
    """Compare the ranks' shares of waiting.

    The slowest rank is the last to reach each collective, so it waits least: only while the data travels. What the
    others wait beyond that, they wait for it.
    """
    least, *others = sorted(shares)
    waiting_for_it = statistics.fmean(others) - least if others else 0.0
    return {"perf/slowest_rank": shares.index(least), "perf/straggler_wait_share": waiting_for_it}
