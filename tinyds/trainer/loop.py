"""The training loop. Every rank runs it, on every engine."""

import math
from dataclasses import dataclass
from typing import Any

from tinyds.core import console
from tinyds.core.heartbeat import Phase, heartbeat
from tinyds.data.loader import Loader
from tinyds.engines.base import Engine, Readout, StepResult
from tinyds.planning.plan import Plan
from tinyds.runs.directory import is_new_best
from tinyds.runs.state import Base
from tinyds.runs.writer import CheckpointWriter
from tinyds.tracking.callbacks import Callbacks
from tinyds.tracking.report import Report
from tinyds.trainer.evaluator import Evaluator
from tinyds.trainer.meter import Meter
from tinyds.trainer.profiling import Profiler
from tinyds.trainer.recovery import describe_divergence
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
        first_step = meter.step + 1  # in which the libraries set themselves up
        for step in range(first_step, plan.steps + 1):
            heartbeat.reach(f"in step {step}", Phase.STARTING if step == first_step else Phase.STEPPING)
            with self.profiler.watching(step):
                with meter.timing("data_wait_seconds"):
                    batch = self.loader.batch(step)
                readout = Readout(meter.statistics_for(step), self.stop_flags.own_flag)
                result = self.engine.train_step(step, batch, plan.schedule.learning_rate_at(step), readout)
            meter.record(result)
            self.watch_loss(step, result)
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

    def watch_loss(self, step: int, result: StepResult) -> None:
        """Say so when the run diverges, and when it recovers."""
        watch, reading = self.meter.progress.loss_watch, result.reading
        had_diverged = watch.has_diverged
        if reading.grad_norm is not None:
            watch.observe(step, reading.loss, self.plan.uniform_loss)
        elif not result.loss_scale_can_fall:
            watch.observe(step, math.nan)
        if watch.divergence and watch.has_diverged and not had_diverged:
            heartbeat.reach(f"waiting for a save after step {step}", Phase.BETWEEN_STEPS)
            self.checkpoints.wait()  # the checkpoint to go back to may still be on its way to the disk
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
