"""The run folder: its layout, the settings that it records, and who may write in it.

Only what tinyds wrote is ever replaced. To tell that, the first line of config.yaml has a checksum of the rest, and of
the ds_config.json that goes with it.
"""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tinyds import migrations
from tinyds.config.ds_config.keys import untranslated
from tinyds.config.layer import layer_of
from tinyds.config.reading import read_mapping, to_yaml
from tinyds.config.resolve import load_config
from tinyds.core import console
from tinyds.core.errors import UserError, explained
from tinyds.core.files import to_json, unused_path, write_text
from tinyds.core.locks import LockHeld, locked
from tinyds.runs.checkpoint import FinalModel, WeightsWriter
from tinyds.runs.data_record import DATA_RECORD, DataRecord
from tinyds.runs.directory import CheckpointDirectory, Retention
from tinyds.runs.divergence import Divergence, LossWatch
from tinyds.runs.metrics import read_metrics
from tinyds.runs.state import Progress
from tinyds.runtime.distributed import World
from tinyds.storage.urls import StorageUrl, is_storage_url

_FIRST_LINE = re.compile(rb"# Written by tinyds\. Checksums: (\w+) (\w+)\r?\n")

RESULT_KINDS = ("train", "eval", "test")
_LOG_BYTES_REPLAYED = 4_000_000  # about 10,000 lines
_PAUSES = ("training.stop_at_step", "training.max_minutes")

PATIENCE_SECONDS = 70  # an NFS client remembers for up to 60 s that a name was not there
_WARN_AFTER_SECONDS = 3
_RETRY_SECONDS = 0.5


class SettingsFiles:
    def __init__(self, config: Path, ds_config: Path) -> None:
        self._config = config
        self._ds_config = ds_config

    @property
    def were_recorded(self) -> bool:
        """Whether config.yaml is a run's record, even if it has been edited since."""
        return bool(_FIRST_LINE.match(self._config_content()))

    def write(self, config_text: str, ds_config_text: str) -> None:
        """Record the settings. A run with no ds_config has an empty `ds_config_text`."""
        config = self._config_content()
        if is_ds_config_intact(_content(self._ds_config), config):
            self._ds_config.unlink(missing_ok=True)
        if self._config.exists() and not is_config_intact(config):
            kept = unused_path(self._config.with_suffix(".edited.yaml"))
            shutil.copyfile(self._config, kept)
            console.say(f"{self._config} is written again. Your version of it is kept as {kept.name}.")
        write_text(self._config, _first_line(config_text.encode(), ds_config_text.encode()) + config_text)
        if ds_config_text and not self._ds_config.exists():  # config.yaml has all that the run needs of it
            write_text(self._ds_config, ds_config_text)

    def _config_content(self) -> bytes:
        def first_line(config: bytes, has_ds_config: bool) -> bytes:
            return _first_line(config, _content(self._ds_config) if has_ds_config else b"").encode()

        return migrations.upgrade_recorded_config(_content(self._config), first_line)


def is_config_intact(config: bytes) -> bool:
    """Whether this is a config.yaml as tinyds wrote it."""
    line = _FIRST_LINE.match(config)
    return line is not None and line[1].decode() == _checksum(config[line.end() :])


def is_ds_config_intact(ds_config: bytes, config: bytes) -> bool:
    """Whether this is the ds_config.json that tinyds wrote with that config.yaml."""
    line = _FIRST_LINE.match(config)
    return line is not None and line[2].decode() == _checksum(ds_config)


def _first_line(config: bytes, ds_config: bytes) -> str:
    return f"# Written by tinyds. Checksums: {_checksum(config)} {_checksum(ds_config)}\n"


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


class RunStatus(NamedTuple):
    step: int  # the furthest that was logged or saved
    is_finished: bool  # whether the final model is of that step
    divergence: Divergence | None  # unless the run has recovered from it
    latest: dict[str, Any]  # the last value of each metric
    progress: Progress


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = StorageUrl.parse(str(path)).output_path if is_storage_url(path) else Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.ds_config = self.path / "ds_config.json"
        self.data_order = self.path / DATA_RECORD
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.trackers = self.path / "trackers"
        self.final = self.path / "final"
        self.profile = self.path / "profile"
        self.stop_file = self.path / "STOP"
        # Why training last ended, for a scheduler's script: finished, a reason to pause, or a stall.
        self.ending = Path(os.environ.get("TINYDS_ENDING_FILE") or self.path / ".tinyds-ended")
        self.checkpoints = CheckpointDirectory(self.path / "checkpoints")
        self._marker = self.path / ".tinyds-run"
        self._settings_files = SettingsFiles(self.config, self.ds_config)

    @property
    def is_run(self) -> bool:
        return self._marker.exists() or bool(self.checkpoints.newest_state())  # `cp run/*` leaves the marker behind

    def record_settings(self, settings: Mapping[str, Any], ds_config: dict[str, Any] | None) -> str:
        """Write config.yaml and ds_config.json, and return the text of the first.

        config.yaml is itself a valid --config. It leaves out the pauses, which belong to one command.
        """
        sections: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            if key not in _PAUSES:
                section, _, name = key.partition(".")
                sections.setdefault(section, {})[name] = value
        if ds_config:
            sections["ds_config"] = untranslated(ds_config)
        text = to_yaml(sections)
        self._settings_files.write(text, f"{to_json(ds_config, indent=2)}\n" if ds_config else "")
        return self.config.read_text("utf-8")

    def settings(self) -> dict[str, Any]:
        """The settings that the run recorded, by `section.key`. A checkpoint's stand in for a broken config.yaml."""
        try:
            validated = load_config([self.config]).settings.flat()
            recorded = layer_of(read_mapping(self.config), str(self.config)).values
            return migrations.LATER_SETTINGS | {key: validated[key] for key in recorded if key in validated}
        except UserError as error:
            state = self.checkpoints.newest_state()
            if self.config.exists():
                console.warn(f"{error} {'The checkpoint has the settings too.' if state else 'It is passed over.'}")
            return state.settings if state else {}

    def data_record(self) -> DataRecord | None:
        """A run from an earlier release has only what its checkpoints know."""
        try:
            return DataRecord.model_validate_json(self.data_order.read_bytes())
        except (FileNotFoundError, ValueError):
            state = self.checkpoints.newest_state()
            return DataRecord.of(state) if state else None

    def progress(self) -> Progress:
        """The newest checkpoint's progress, with what was learnt after that was saved."""
        state = self.checkpoints.newest_state()
        return self.with_results(state.progress) if state else Progress()

    def status(self) -> RunStatus:
        """Where the run stands, by its log, its checkpoints and its results together."""
        latest: dict[str, Any] = {}
        for row in read_metrics(self.metrics):
            latest |= row
        progress, finished_at = self.progress(), self.finished_at()
        step = max(latest.get("step", 0), finished_at or 0, *self.checkpoints.steps())
        divergence = progress.loss_watch.divergence
        if finished_at == step and (recorded := self.final_divergence()):  # which needs no checkpoint
            divergence = recorded
        if divergence and divergence.recovered:
            divergence = None
        return RunStatus(step, finished_at == step, divergence, latest, progress)

    def retention(self) -> Retention | None:
        """What a finished run decided to keep."""
        state = self.checkpoints.newest_state()
        if state is None or self.finished_at() != state.progress.step:
            return None
        return Retention(self.with_results(state.progress), state.settings["training.save_total_limit"], finished=True)

    def with_results(self, progress: Progress) -> Progress:
        """Add a finished run's last evaluation, which comes after its last save, to that checkpoint's progress."""
        if progress.loss_watch.is_in_the_log:
            rows = (row for row in read_metrics(self.metrics, _LOG_BYTES_REPLAYED) if row["step"] <= progress.step)
            losses = ((row["step"], row["train/loss"]) for row in rows if row.get("train/loss") is not None)
            progress.loss_watch = LossWatch.from_log(losses)
        if self.finished_at() == progress.step:
            results = migrations.upgrade_final_validation(
                self.results("eval"), self.results("train"), progress.eval_tokens
            )
            progress.add_validation(progress.step, results.get("capped", results))
            if divergence := self.final_divergence():
                progress.loss_watch.divergence = divergence
        return progress

    def final_divergence(self) -> Divergence | None:
        """The latest divergence in a finished run's results, whether or not it recovered."""
        recorded = self.results("train").get("divergence")
        return Divergence.model_validate(recorded) if recorded else None

    def final_model(self) -> FinalModel:
        step = self.finished_at()
        return FinalModel(self.final, self.checkpoints.at(step) if step else None)

    def results_file(self, kind: str) -> Path:
        return self.path / f"{kind}_results.json"

    def results(self, kind: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.results_file(kind).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def finished_at(self) -> int | None:
        """The step of the final model. train_results.json is written last, so it vouches for the rest."""
        step = self.results("train").get("step")
        return step if isinstance(step, int) and self.final.is_dir() else None

    def take_stop_file(self) -> bool:
        """Whether there is a STOP file. It is removed, so that the same command resumes."""
        if not self.stop_file.exists():
            return False
        self.stop_file.unlink(missing_ok=True)
        return True

    @contextlib.contextmanager
    def claimed(self, world: World) -> Iterator[None]:
        """Lock the folder for this job, and check that all ranks see it. The lock dies with the job."""
        with contextlib.ExitStack() as lock:
            token = world.on_leader(lambda: self._claim(lock))
            require_shared(self._marker, token, world)
            yield

    def _claim(self, lock: contextlib.ExitStack) -> str:
        ours = [self.config, self.ds_config, self.metrics, self.tensorboard, self.final, self.checkpoints.path]
        ours += [self.data_order]
        ours += [self.results_file(kind) for kind in RESULT_KINDS]
        if self.checkpoints.path.is_symlink() and not self.checkpoints.path.exists():
            raise UserError(
                f"{self.checkpoints.path} is a link to {self.checkpoints.path.readlink()}, which is not there. Mount "
                "that disk, or mend the link."
            )
        taken = [path.name for path in ours if path.is_file() or (path.is_dir() and any(path.iterdir()))]
        if taken and not self._has_begun():
            raise UserError(
                f"{self.path} is not a tinyds run, and training would overwrite its {', '.join(taken)}. "
                "Choose another training.output_dir."
            )
        token = uuid.uuid4().hex
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.enter_context(locked(self.path / ".tinyds-lock"))
            write_text(self._marker, token)
        except LockHeld:
            raise UserError(
                f"another job is training in {self.path}. Stop it (touch {shlex.quote(str(self.stop_file))}), or "
                "choose another training.output_dir."
            ) from None
        except OSError as error:
            raise UserError(str(explained(error, f"write in {self.path}, which is training.output_dir"))) from error
        self.checkpoints.clear_unfinished()
        return token

    def _has_begun(self) -> bool:
        """Whether training has written here. The marker alone is also left by a command that was refused."""
        has_checkpoints = self.checkpoints.steps() or self.checkpoints.set_aside()
        return self.is_run and bool(has_checkpoints or self.finished_at() or self._settings_files.were_recorded)

    def replace_final(self, step: int, write_weights: WeightsWriter, metadata: Mapping[str, bytes]) -> None:
        """Make the model of `step` the final one. An earlier one is kept beside it, with its results."""
        earlier_step = self.finished_at()
        if earlier_step in (None, step):
            FinalModel(self.final).write(write_weights, metadata, earlier_name="final.replaced")
        else:
            kept = unused_path(self.path / f"final-step-{earlier_step:08}")
            FinalModel(self.final).write(write_weights, metadata, earlier_name=kept.name)
            for kind in RESULT_KINDS:
                if self.results_file(kind).exists():
                    self.results_file(kind).rename(unused_path(self.path / f"{kept.name}.{kind}_results.json"))
        self.results_file("train").unlink(missing_ok=True)  # until it is back, the same command does all this again


def require_shared(marker: Path, token: str, world: World) -> None:
    """Wait until every rank reads `token` in the file `marker`. Raises if one never does."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    tries = 0
    while not all(sees := world.gather(_reads(marker, token))):
        problem = f"rank {sees.index(False)} does not see the {marker.parent} that rank 0 writes to"
        if world.max(int(time.monotonic() > deadline)):
            raise UserError(f"{problem}. Put training.output_dir on a file system that all nodes share.")
        tries += 1
        if tries == _WARN_AFTER_SECONDS / _RETRY_SECONDS:
            console.warn(f"{problem}. Waiting up to {PATIENCE_SECONDS} s, as NFS may need.")
        time.sleep(_RETRY_SECONDS)
        # Opening a folder makes NFS ask whether it has changed, and if so forget the names that it had missed there.
        for folder in reversed(marker.absolute().parents):
            with contextlib.suppress(OSError):
                os.scandir(folder).close()


def _reads(marker: Path, token: str) -> bool:
    try:
        return marker.read_text() == token
    except OSError:  # which includes a stale handle, if an earlier job's marker has been replaced
        return False
