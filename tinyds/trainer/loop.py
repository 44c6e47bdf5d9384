"""The training loop. Every rank runs it, on every engine."""

import math
from dataclasses import dataclass
from typing import Any

from tinyds.core import console
from tinyds.core.heartbeat import Phase, heartbeat
from tinyds.data.loader import Loader
from tinyds.engines.base import Engine, Reading, Readout, StepResult
from tinyds.planning.plan import Plan
from tinyds.runs.directory import is_new_best
from tinyds.runs.state import Base
from tinyds.runs.writer import CheckpointWriter
from tinyds.tracking.callbacks import Callbacks
from tinyds.tracking.report import Report
from tinyds.trainer.evaluator import Evaluator
from tinyds.trainer.meter import Meter
from tinyds.trainer.profiling import Profiler
from tinyds.trainer.recovery import describe_divergence, describe_spike
from tinyds.trainer.resume import trainer_state
from tinyds.trainer.stopping import StopFlags, StopReason
from tinyds.trainer.whole_weights import standing_by


@dataclass
class Loop:
    plan: Plan
    engine: Engine
    base: Base | None  # the frozen weights that checkpoints leave out
    loader: Loader
    meter: Meter
    evaluator: Evaluator
    checkpoints: CheckpointWriter
    report: Report
    callbacks: Callbacks
    profiler: Profiler
    stop_flags: StopFlags

    def run(self) -> StopReason:
        """Train to the plan's last step, or until there is a reason to pause."""
        plan, meter, report = self.plan, self.meter, self.report
        stop = StopReason.NONE
        meter.start_clock()
        if meter.step == 0 and plan.training.eval_on_start:
            self.evaluate(0)
            report.step_done(0)
        steps = range(meter.step + 1, plan.steps + 1)
        first_step = next((step for step in steps if not plan.leaves_out(step)), None)  # the libraries set up in it
        for step in steps:
            heartbeat.reach(f"in step {step}", Phase.STARTING if step == first_step else Phase.STEPPING)
            with self.profiler.watching(step):
                result = self.leave_out(step) if plan.leaves_out(step) else self.take(step)
            self.watch_for_spikes(step, result.reading)
            stop = self.stop_flags.outcome(step, result.reading.stop_flag)
            if plan.logs_at(step):
                scalars = meter.scalars()
                report.training(step, scalars)
                self.call_back("on_step", step, scalars)
            validation = {}
            if plan.evaluates_at(step):
                validation = self.evaluate(step)
            # An evaluation can be long, and a callback that asks to stop means this very step.
            if plan.evaluates_at(step) or (plan.logs_at(step) and self.stop_flags.has_callbacks):
                stop = max(stop, self.stop_flags.ask_now())
            report.step_done(step)
            is_due = plan.saves_at(step) or bool(stop)
            if is_due or (plan.saves_best and is_new_best(meter.progress, validation)):
                self.save(validation, only_as_best=not is_due)
            if stop:
                break
        self.checkpoints.wait()
        return stop

    def take(self, step: int) -> StepResult:
        with self.meter.timing("data_wait_seconds"):
            batch = self.loader.batch(step)
        readout = Readout(self.meter.statistics_for(step), self.stop_flags.own_flag)
        result = self.engine.train_step(step, batch, self.plan.schedule.learning_rate_at(step), readout)
        self.meter.record(result)
        self.watch_loss(step, result)
        return result

    def leave_out(self, step: int) -> StepResult:
        """Pass over a step's samples. It is still logged, evaluated and saved when that is due."""
        console.say(f"Step {step:,} is left out, as training.skip_steps asks.")
        reading = Reading(math.nan, None, {}, self.stop_flags.ask_now())
        result = StepResult(reading, self.plan.schedule.learning_rate_at(step), loss_scale_can_fall=False)
        self.meter.record_left_out(result)
        return result

    def watch_for_spikes(self, step: int, reading: Reading) -> None:
        watch, spike = self.meter.progress.spike_watch, None
        if self.meter.progress.loss_watch.has_diverged:
            watch.start_again()
        elif reading.grad_norm is not None and math.isfinite(reading.loss):
            spike = watch.observe(step, reading.loss)
        if step == self.plan.steps:
            spike = spike or watch.conclude()
        if spike:
            self.wait_for_saves()
            console.warn(describe_spike(self.plan, spike, watch))

    def wait_for_saves(self) -> None:
        """The checkpoint to go back to may still be on its way to the disk."""
        heartbeat.reach(f"waiting for a save after step {self.meter.step}", Phase.BETWEEN_STEPS)
        self.checkpoints.wait()

    def watch_loss(self, step: int, result: StepResult) -> None:
        """Say so when the run diverges, and when it recovers."""
        watch, reading = self.meter.progress.loss_watch, result.reading
        had_diverged = watch.has_diverged
        if reading.grad_norm is not None:
            watch.observe(step, reading.loss, self.plan.uniform_loss)
        elif not result.loss_scale_can_fall:
            watch.observe(step, math.nan)
        if watch.divergence and watch.has_diverged and not had_diverged:
            self.wait_for_saves()
            console.warn(describe_divergence(self.plan, watch.divergence))
        elif had_diverged and not watch.has_diverged:
            console.say(f"By step {step:,} the loss is back where it was before the run diverged.")

    def evaluate(self, step: int) -> dict[str, Any]:
        with self.meter.clock_paused():
            heartbeat.reach(f"evaluating step {step}", Phase.BETWEEN_STEPS)
            validation = self.evaluator.validation()
            self.report_evaluation(step, self.evaluator.scalars(validation), self.evaluator.samples())
        return validation

    def report_evaluation(self, step: int, scalars: dict[str, float], samples: list[str]) -> None:
        self.report.evaluation(step, scalars, samples)
        if scalars:
            self.call_back("on_evaluation", step, scalars)

    def call_back(self, method: str, step: int, scalars: dict[str, float]) -> None:
        """Call the first rank's callbacks. The other ranks stand by, in case one of those asks for the weights."""
        if self.stop_flags.has_callbacks:
            with standing_by(self.plan, self.engine, self.base) as whole_weights:
                if whole_weights:
                    self.report.add(self.callbacks.call(method, step, scalars, whole_weights))

    def save(self, validation: dict[str, Any], only_as_best: bool) -> None:
        progress = self.meter.progress
        progress.add_validation(progress.step, validation)
        if self.plan.keeps(progress.step):
            progress.kept_steps.append(progress.step)
        if only_as_best:
            progress.saved_for_best.append(progress.step)
        with self.meter.clock_paused(), self.meter.timing("save_wait_seconds"):
            heartbeat.reach(f"saving step {progress.step}", Phase.BETWEEN_STEPS)
            self.report.flush()
            self.checkpoints.save(self.engine.state(), trainer_state(self.plan, self.engine, progress, self.base))
