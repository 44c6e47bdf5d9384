"""Logs to Weights & Biases."""

import html
import os
from collections.abc import Sequence

import yaml
from wandb import Html, Settings, init, setup

from tinyds.tracking.trackers.base import Ending, Row, TrackerClient, TrackerCursor

_AXIS = "step"


class WandbClient(TrackerClient):
    def open(self, cursor: TrackerCursor) -> None:
        stated = setup().settings  # by the WANDB_ variables and W&B's own settings files
        self._tracked = init(
            id=stated.run_id or cursor.id,
            resume="allow",
            project=stated.project or cursor.project or "tinyds",
            entity=stated.entity or cursor.entity,
            name=self.run.given_name or stated.run_name or (None if cursor.id else self.run.name),
            dir=os.environ.get("WANDB_DIR") or self.run.folder,
            settings=Settings(console="off", x_stats_pid=os.getppid()),  # system metrics are the trainer's
        )
        # W&B drops a row whose own step is not above the last, so the charts go by a column that may repeat.
        self._tracked.define_metric(_AXIS, hidden=True)
        self._tracked.define_metric("*", step_metric=_AXIS)
        self._next_step = self._tracked.step
        if self._tracked.id != cursor.id:
            cursor.rewind(-1)
        elif not self._tracked.offline:  # a kill may have come between logging a step and uploading it
            cursor.rewind(self._next_step - 1)
        cursor.id, cursor.project = self._tracked.id, self._tracked.project
        cursor.entity = self._tracked.entity or None

    def describe(self) -> None:
        config = self.run.hyperparameters | {"settings": yaml.safe_load(self.run.config_text)}
        self._tracked.config.update(config, allow_val_change=True)

    def scalars(self, rows: Sequence[Row]) -> None:
        for step, scalars in rows:
            self._log(step, dict(scalars), is_complete=step < self.run.steps)  # the last has its evaluation to come

    def samples(self, step: int, texts: Sequence[str]) -> None:
        blocks = [f'<pre style="white-space: pre-wrap">{html.escape(text, quote=False)}</pre>' for text in texts]
        self._log(step, {"samples": Html("<hr>".join(blocks))}, is_complete=False)

    def finish(self, ending: Ending) -> None:
        self._tracked.finish(exit_code=1 if ending == "failed" else 0)

    def _log(self, step: int, values: dict[str, object], is_complete: bool) -> None:
        own_step = max(step, self._next_step)
        self._tracked.log(values | {_AXIS: step}, step=own_step, commit=is_complete)
        self._next_step = own_step + 1 if is_complete else own_step
