"""From a grid to planned trials. Every mistake that `tinyds plan` would find is found here, before any trial starts."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tinyds.config.kept import left_to_defaults
from tinyds.config.layer import KEYS, layer_of
from tinyds.config.resolve import LENGTH_KEYS, Config, load_config
from tinyds.config.schema import LEARNING_KEYS
from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.files import unused_path
from tinyds.core.options import option
from tinyds.migrations import LATER_SETTINGS
from tinyds.planning.checks import too_little_data
from tinyds.planning.code import changed_code
from tinyds.planning.make import make_plan
from tinyds.planning.plan import Plan
from tinyds.runs.locate import state_so_far
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.state import changes
from tinyds.runtime.hardware import Machine
from tinyds.sweeps.folder import SweepFolder, SweepRecord, TrialRecord
from tinyds.sweeps.grid import FILE_KEYS, Point, folder_name, label_of
from tinyds.sweeps.rows import has_result
from tinyds.trainer import resume

_OUTPUT_DIR = "training.output_dir"
_RESOLVED_KEYS = ("training.global_batch_size", "data.seq_len")
_OTHER_KEYS_THAT_TRAIN = (
    *LENGTH_KEYS,
    "training.global_batch_size",
    "training.gradient_accumulation_steps",
    "training.sequence_parallel_size",
    "training.cooldown_steps",
    "training.seed",
    "training.resume_from_checkpoint",
)
# These change how a run is carried out or watched, and not what it learns.
INCIDENTAL_KEYS = {key for key in KEYS if key.startswith("training.")} - {*LEARNING_KEYS, *_OTHER_KEYS_THAT_TRAIN}


@dataclass(frozen=True)
class TrainArguments:
    """The arguments of `tinyds.train`."""

    settings: Mapping[str, Any]
    config: Sequence[str | Path]
    ds_config: str | Path | None

    def at(self, point: Point) -> "TrainArguments":
        """These arguments, overridden by a point's values. A swept config file goes on top of the others."""
        settings = dict(self.settings)
        if any(key in point for key in LENGTH_KEYS):
            settings = {key: value for key, value in settings.items() if key not in LENGTH_KEYS}
        settings |= {key: value for key, value in point.items() if key not in FILE_KEYS}
        config = [*self.config, point["config"]] if point.get("config") else self.config
        return TrainArguments(settings, config, point.get("ds_config", self.ds_config))

    def loaded(self) -> Config:
        return load_config(self.config, self.ds_config, self.settings)


@dataclass(frozen=True)
class Trial:
    """What a sweep needs of a trial's plan. The plan itself holds a tokenizer, and is too large to keep for each."""

    point: Point
    run: Path
    arguments: TrainArguments
    steps: int
    flops: int
    parameters: int
    flops_per_token: int
    memory_bytes: int
    model_type: str
    uses_zero: bool
    has_validation: bool
    resolved: str  # the same for two trials that come to the same run
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, point: Point, run: Path, arguments: TrainArguments, plan: Plan) -> "Trial":
        zero = plan.zero and plan.zero.content(plan.batch)
        return cls(
            point,
            run,
            arguments,
            steps=plan.steps,
            flops=plan.flops,
            parameters=plan.model.size.parameters,
            flops_per_token=plan.workload.flops_per_token,
            memory_bytes=plan.workload.memory_bytes(plan.layout, plan.batch),
            model_type=plan.model.config.model_type,
            uses_zero=plan.zero is not None,
            has_validation=any(data.has("validation") for data in plan.data.corpus.folders),
            resolved=repr([plan.as_settings() | {_OUTPUT_DIR: None}, zero]),
            warnings=plan.warnings,
        )


class ChangedDefault(NamedTuple):
    """A value that an earlier release gave a trial, and what today's would give it."""

    key: str
    before: Any
    now: Any
    is_constant: bool  # so that it holds for every trial, where a learning rate may follow the size that is swept


def shared_arguments(
    settings: Mapping[str, Any], config: Sequence[str | Path], ds_config: str | Path | None
) -> TrainArguments:
    """The arguments that all trials share, with dotted keys, so that a point can override any of them."""
    layer = layer_of(settings, "the command line")
    if _OUTPUT_DIR in layer.values:
        raise UserError(f"each trial gets a folder of its own in {option('out')}. Leave {_OUTPUT_DIR} out.")
    section = {"ds_config": layer.ds_config} if layer.ds_config else {}
    for warning in layer.warnings:
        console.warn(warning)
    return TrainArguments(layer.values | section, config, ds_config)


def plan_trials(
    shared: TrainArguments, points: list[Point], folder: SweepFolder, machine: Machine
) -> tuple[list[Trial], SweepRecord]:
    """Plan a trial for each point. Also returns the folder's record, with these and its earlier results in it."""
    earlier = folder.record()
    kept = [each for each in earlier.trials if _has_trained(folder.path / each.name)]
    swept_before = earlier.keys if kept else []
    record = SweepRecord(keys=list(dict.fromkeys([*points[0], *swept_before])), trials=list(kept))
    for each in kept:
        _check_comparable(shared, each, record, folder)

    entries: dict[str, TrialRecord] = {}
    for point in points:
        with _naming(point):
            entry = _entered(record, point, _settings_at(point, shared.at(point).loaded()))
            if entry.name in entries:
                raise UserError(f"{option('grid')} has it twice. Give each value once.")
            entries[entry.name] = entry
    is_resumed = entries.keys() <= {each.name for each in earlier.trials}
    changed_defaults: list[ChangedDefault] = []
    # Unless every earlier trial is in the grid, where it is checked, and nothing is left to start.
    if entries.keys() != {each.name for each in kept}:
        for each in kept:
            changed_defaults += _check_resolved_alike(shared, each, record, folder, machine, is_resumed)

    trials: list[Trial] = []
    for point, entry in zip(points, entries.values(), strict=True):
        with _naming(point):
            run = folder.path / entry.name
            point_in_run = point | {_OUTPUT_DIR: str(run)}
            if changed_defaults and entry not in kept:
                entry.earlier_defaults = _earlier_defaults(changed_defaults, shared.at(point_in_run), machine)
            arguments = shared.at(entry.earlier_defaults | point_in_run)
            trials.append(Trial.of(point, run, arguments, _checked_plan(arguments, run, machine)))
    return trials, record


@contextlib.contextmanager
def _naming(point: Point) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"trial {label_of(point)}: {error}") from error


def _has_trained(run: Path) -> bool:
    return has_result(run) or bool(RunFolder(run).checkpoints.steps())


def _settings_at(point: Point, config: Config) -> dict[str, Any]:
    """All the settings at a point, as JSON values. The schema's reading comes first, so that 1e3 and 1000 are alike."""
    settings = point | config.settings.flat()
    return json.loads(json.dumps(settings, default=str))


def _entered(record: SweepRecord, point: Point, settings: dict[str, Any]) -> TrialRecord:
    """Find the record's trial for a point, or add one."""
    new = TrialRecord(name=folder_name(point), point={key: settings[key] for key in point}, settings=settings)
    for trial in record.trials:
        if record.point_of(trial) == record.point_of(new):
            return trial
    if any(trial.name == new.name for trial in record.trials):
        new.name += f"_{len(record.trials) + 1}"
    record.trials.append(new)
    return new


def _check_comparable(shared: TrainArguments, trial: TrialRecord, record: SweepRecord, folder: SweepFolder) -> None:
    """Refuse to put a trial that was trained with other settings in one table with this command's."""
    point = _whole_point(trial, record)
    config = shared.at(point).loaded()
    now = _settings_at(point, config)
    # A default that has changed is no change of the command's, and the trial keeps its own.
    saved = RunFolder(folder.path / trial.name).checkpoints.newest_state()
    defaults = left_to_defaults(config, saved.defaults) if saved else {}
    before = LATER_SETTINGS | trial.settings
    keys = [key for key in before | now if key not in INCIDENTAL_KEYS and key not in defaults]
    keys = [key for key in keys if key in before or key.startswith(("model.", "loss."))]  # or it is a later release's
    if differences := changes({key: before.get(key) for key in keys}, dict.fromkeys(keys) | now):
        raise UserError(
            f"{folder.path / trial.name} was trained with other settings: {'; '.join(differences)}. Put that back, "
            f"add that key to {option('grid')}, or choose another {option('out')}."
        )


def _whole_point(trial: TrialRecord, record: SweepRecord) -> Point:
    newly_swept = {key: value for key, value in record.point_of(trial).items() if value is not None}
    return newly_swept | trial.point


def _check_resolved_alike(
    shared: TrainArguments,
    trial: TrialRecord,
    record: SweepRecord,
    folder: SweepFolder,
    machine: Machine,
    is_resumed: bool,
) -> list[ChangedDefault]:
    """Refuse a trial whose point would now give another run, as when the ranks or the data's content have changed.

    A new release's defaults must not stop a sweep that is only being resumed, so those differences are returned.
    """
    run = folder.path / trial.name
    saved = RunFolder(run).checkpoints.newest_state()
    afresh = shared.at(_whole_point(trial, record) | {_OUTPUT_DIR: str(unused_path(run))}).loaded()
    plan = make_plan(afresh, machine)
    before = saved.settings if saved else RunFolder(run).settings()
    differences = changes({key: before[key] for key in _RESOLVED_KEYS if key in before}, plan.as_settings())
    if saved and saved.data != plan.data.corpus.identity():
        differences.append("the data has other content")
    if saved and resume.computes_something_else(plan.model, saved):
        differences.append(f"the code of {plan.model.name} has changed")
    differences += changed_code(plan.code, saved) if saved else []
    fractions = _fractions_in(trial.settings | trial.earlier_defaults)
    learnt_with = _learning_values(before, saved.model if saved else {}) | fractions
    today = _learning_values(plan.as_settings(), plan.model.identity()) | _fractions_in(afresh.settings.flat())
    if not is_resumed:
        differences += changes(learnt_with, today)
    if differences:
        _refuse_to_rank(f"{run} cannot be ranked with this command's trials: {'; '.join(differences)}", plan)
        return []
    return [
        ChangedDefault(key, value, today[key], key in fractions or key.startswith("model."))
        for key, value in learnt_with.items()
        if today.get(key, value) != value
    ]


def _fractions_in(given: Mapping[str, Any]) -> dict[str, float]:
    """The schedule's lengths that are given as fractions of the run, and so mean the same at any length."""
    return {key: given[key] for key in ("training.warmup_steps", "training.decay_steps") if 0 < given[key] < 1}


def _earlier_defaults(changed: list[ChangedDefault], arguments: TrainArguments, machine: Machine) -> dict[str, Any]:
    """The values with which a trial that starts now matches those that an earlier release began."""
    plan = make_plan(arguments.loaded(), machine)
    today = _learning_values(plan.as_settings(), plan.model.identity())
    values = {each.key: each.before for each in changed if each.is_constant or today.get(each.key) == each.now}
    if unknown := sorted({each.key for each in changed} - values.keys()):
        _refuse_to_rank(f"the default of {unknown[0]} has changed since the sweep's other trials began", plan)
    return values


def _learning_values(settings: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizer's settings and the model's fields, as JSON values."""
    values = {key: settings[key] for key in LEARNING_KEYS if key in settings}
    return json.loads(json.dumps(values | {f"model.{field}": value for field, value in model.items()}))


def _refuse_to_rank(problem: str, plan: Plan) -> None:
    way_out = f"Put that back, or choose another {option('out')}"
    Guard(plan.training.allow, console.warn).refuse("incomparable-trials", problem, way_out)


def _checked_plan(arguments: TrainArguments, run: Path, machine: Machine) -> Plan:
    plan = make_plan(arguments.loaded(), machine)
    if plan.training.push_to_hub:
        raise UserError("a sweep uploads nothing. Afterwards, upload the trial you choose with `tinyds export --push`.")
    start = state_so_far(str(run), plan.training.resume_from_checkpoint)
    if obstacle := too_little_data(plan) or (start and resume.refusal(plan, start)):
        raise UserError(obstacle)
    if start and has_result(run) and resume.computes_something_else(plan.model, start):
        _refuse_to_rank(f"{run} has its result, and the code of {plan.model.name} has changed since", plan)
    for change in changed_code(plan.code, start) if start and has_result(run) else []:
        _refuse_to_rank(f"{run} has its result, and {change} since", plan)
    return plan


def warnings_about(trials: list[Trial]) -> list[str]:
    """The plans' warnings, each once, and those about the sweep as a whole."""
    warnings = list(dict.fromkeys(warning for trial in trials for warning in trial.warnings))
    if not all(trial.has_validation for trial in trials):
        warnings.append("the data has no validation split, so trials are ranked by their last training loss.")
    first_with: dict[str, Trial] = {}
    for trial in trials:
        if (twin := first_with.setdefault(trial.resolved, trial)) is not trial:
            warnings.append(f"the trials {label_of(twin.point)} and {label_of(trial.point)} come to the same run.")
            break
    return warnings
