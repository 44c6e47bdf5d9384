"""Logs to MLflow."""

import json
import os
import re
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import unquote, urlparse

import mlflow
from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException

from tinyds.core.formatting import shown
from tinyds.core.locks import locked
from tinyds.tracking.trackers.base import Ending, Row, TrackerClient, TrackerCursor

_SQLITE = "sqlite:///"
_STATUSES = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}


class MlflowTrackingClient(TrackerClient):
    def open(self, cursor: TrackerCursor) -> None:
        # The sender tries again by itself. MLflow's own seven tries would hide the cause for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        self._client = _connected_client()
        self._stores_files = urlparse(self._client.tracking_uri).scheme in ("", "file")
        if stated_id := os.environ.get("MLFLOW_RUN_ID"):
            tracked = self._client.get_run(stated_id)
        else:
            tracked = self._existing_run(cursor.id) or self._new_run()
        self._id = tracked.info.run_id
        self._recorded_parameters = tracked.data.params
        if self._id != cursor.id:
            cursor.rewind(-1)
        cursor.id = self._id
        self._client.update_run(self._id, status="RUNNING", name=self.run.given_name)

    def describe(self) -> None:
        parameters = []
        for name, value in self.run.hyperparameters.items():
            key, text = _allowed(name), shown(value)
            if self._recorded_parameters.get(key, text) != text:  # MLflow refuses to change a parameter
                key = f"{key}.from_step_{self.run.resumed_at + 1}"
            if key not in self._recorded_parameters:
                parameters.append(Param(key, text))
        self._client.log_batch(self._id, params=parameters)
        self._client.log_text(self._id, self.run.config_text, "config.yaml")

    def scalars(self, rows: Sequence[Row]) -> None:
        milliseconds = int(time.time() * 1000)
        metrics = [
            Metric(self._key(tag, scalars), value, milliseconds, step)
            for step, scalars in rows
            for tag, value in scalars.items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def samples(self, step: int, texts: Sequence[str]) -> None:
        self._client.log_text(self._id, "\n\n".join(texts), f"samples/step-{step:08}.txt")

    def finish(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _existing_run(self, run_id: str | None) -> Run | None:
        if run_id is None:
            return None
        try:
            tracked = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return tracked if tracked.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Run:
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment_id:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tinyds"
            experiment = self._client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        tags = json.loads(os.environ.get("MLFLOW_TAGS") or "{}")
        return self._client.create_run(experiment_id, tags=tags, run_name=self.run.given_name or self.run.name)

    def _key(self, tag: str, other_tags: Collection[str]) -> str:
        # MLflow's file store has a file for each key, so eval/loss cannot also be the folder of eval/loss/NAME.
        parent, _, name = tag.rpartition("/")
        return _allowed(f"{parent}.{name}" if self._stores_files and parent in other_tags else tag)


def _connected_client() -> mlflow.MlflowClient:
    uri = mlflow.get_tracking_uri()
    if not uri.startswith(_SQLITE):
        return mlflow.MlflowClient()
    # MLflow makes a new database's tables with no lock, so runs that start together would leave it broken for good.
    database = unquote(uri.removeprefix(_SQLITE).partition("?")[0])
    Path(database).parent.mkdir(parents=True, exist_ok=True)
    with locked(Path(f"{database}.lock"), wait=True):
        return mlflow.MlflowClient()


def _allowed(key: str) -> str:
    """Replace the characters that MLflow refuses in a key."""
    return re.sub(r"[^/\w.\- :]", "_", key)
