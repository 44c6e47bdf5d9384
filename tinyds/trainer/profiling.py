"""Traces the steps that `training.profile_steps` names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from tinyds.core.heartbeat import heartbeat


class Profiler:
    def __init__(self, steps: tuple[int, int] | None, folder: Path, rank: int) -> None:
        self._first, self._last = sorted(steps or (0, 0))
        self._path = folder / f"steps-{self._first}-{self._last}-rank-{rank}.json"
        self._trace: torch.profiler.profile | None = None

    @contextlib.contextmanager
    def watching(self, step: int) -> Iterator[None]:
        if self._trace is None and self._first <= step <= self._last:
            self._trace = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._trace.start()
        with torch.profiler.record_function(f"step {step}") if self._trace else contextlib.nullcontext():
            yield
        if step == self._last:
            self.close()

    def close(self) -> None:
        if self._trace:
            with heartbeat.grace_period("writing a profile"):
                self._trace.stop()
                self._path.parent.mkdir(exist_ok=True)
                self._trace.export_chrome_trace(str(self._path))
            self._trace = None
