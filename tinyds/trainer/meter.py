"""Turns steps into the numbers that are logged, among them which rank the others wait for."""

import contextlib
import math
import statistics
import threading
import time
from collections.abc import Iterator, Sequence

from tinyds.core.heartbeat import heartbeat
from tinyds.engines.base import Engine, StepResult
from tinyds.optim.statistics import GradientStatistics
from tinyds.planning.plan import Plan
from tinyds.runs.divergence import Diverged
from tinyds.runs.state import Progress
from tinyds.runtime.collectives import collective_counts
from tinyds.runtime.hardware import device_name, peak_flops, peak_memory_bytes, wait_for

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


class Meter:
    def __init__(self, plan: Plan, engine: Engine, progress: Progress, waiting: WaitSampler) -> None:
        self._waiting = waiting
        self._plan = plan
        self._engine = engine
        self._world = engine.world
        self.progress = progress
        self._peak_flops = peak_flops(device_name(engine.world.device), plan.training.precision)
        self._clock = 0.0  # when `train_seconds` was last brought up to date
        self._last_logged_step = progress.step
        self._last_logged_seconds = progress.train_seconds

    @property
    def step(self) -> int:
        return self.progress.step

    def start_clock(self) -> None:
        """Count all time from now on as training, apart from the blocks of `clock_paused`."""
        self._clock = time.perf_counter()

    @contextlib.contextmanager
    def clock_paused(self) -> Iterator[None]:
        """Leave a block out of the training time. The work that training has queued on the device is not left out."""
        wait_for(self._world.device)
        self._read_clock()
        yield
        self.start_clock()

    def _read_clock(self) -> None:
        now = time.perf_counter()
        self.progress.train_seconds += now - self._clock
        self._clock = now

    @contextlib.contextmanager
    def timing(self, counter: str) -> Iterator[None]:
        """Add the time that the block takes to one of Progress's counters."""
        started = time.perf_counter()
        yield
        setattr(self.progress, counter, getattr(self.progress, counter) + time.perf_counter() - started)

    def statistics_for(self, step: int) -> GradientStatistics | None:
        """What should observe a step's gradient. That costs a pass over it, so only logged steps are observed."""
        if not self._plan.logs_at(step):
            return None
        return GradientStatistics(self._engine.sharding, self._engine.rules.roles, self._plan.training.log_layer_norms)

    def record(self, result: StepResult) -> None:
        """Count a step. Raises once too many in a row have been skipped."""
        self._read_clock()  # the step has just waited for the device, so the clock is not ahead of the work
        progress = self.progress
        progress.step += 1
        self._last_result = result
        if result.reading.grad_norm is not None:
            progress.skipped_in_a_row = 0
            progress.unlogged_losses.append(result.reading.loss)
            return
        progress.skipped_steps += 1
        if not result.loss_scale_can_fall:
            progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= self._plan.training.max_skipped_steps:
            raise Diverged(
                f"{progress.skipped_in_a_row} steps in a row, up to step {progress.step}, had gradients that were not "
                "finite."
            )

    def record_left_out(self, result: StepResult) -> None:
        self._read_clock()
        self.progress.step += 1
        self.progress.left_out_steps.append(self.progress.step)
        self._last_logged_step += 1  # so that it adds nothing to the speed
        self._last_result = result

    def scalars(self) -> dict[str, float]:
        """The figures of the steps since the last call, by tag. Every rank must call this."""
        scalars = self._training_scalars() | self._performance_scalars()
        known = {tag: value for tag, value in scalars.items() if value is not None}
        return known | self._last_result.reading.metrics

    def _training_scalars(self) -> dict[str, float | None]:
        progress, loss_scale = self.progress, self._engine.loss_scale
        losses = progress.unlogged_losses
        progress.unlogged_losses = []
        if losses:
            progress.loss = math.fsum(losses) / len(losses)
        return {
            "train/loss": progress.loss if losses else None,
            "train/learning_rate": self._last_result.learning_rate,
            "train/grad_norm": self._last_result.reading.grad_norm,
            "train/skipped_steps": progress.skipped_steps,
            "train/left_out_steps": len(progress.left_out_steps) or None,
            "train/loss_scale": loss_scale.value if loss_scale else None,
            "train/tokens_seen": self._plan.tokens_at(progress.step),
        }

    def _performance_scalars(self) -> dict[str, float | None]:
        plan, progress = self._plan, self.progress
        seconds = progress.train_seconds - self._last_logged_seconds
        steps_per_second = (progress.step - self._last_logged_step) / seconds
        self._last_logged_step = progress.step
        self._last_logged_seconds = progress.train_seconds
        tokens_per_second = steps_per_second * plan.tokens_per_step
        flops_per_second = tokens_per_second * plan.workload.flops_per_token
        peak_bytes, wait_shares = self._world.gather_numbers(peak_memory_bytes(self._world.device), self._waiting.share)
        return {
            "perf/tokens_per_second": tokens_per_second,
            "perf/steps_per_second": steps_per_second,
            "perf/mfu": flops_per_second / (self._peak_flops * self._world.size) if self._peak_flops else None,
            "perf/peak_memory_mb": max(peak_bytes) / 1e6,
            "perf/train_seconds": progress.train_seconds,
            "perf/data_wait_seconds": progress.data_wait_seconds,
            "perf/save_wait_seconds": progress.save_wait_seconds,
            **straggler_scalars(wait_shares),
        }
