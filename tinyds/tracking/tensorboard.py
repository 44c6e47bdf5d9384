"""The run's TensorBoard log, written by torch's SummaryWriter."""

import contextlib
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer import event_file_writer
from torch.utils.tensorboard import SummaryWriter, summary

from tinyds.core.console import printable
from tinyds.core.files import flush_to_disk
from tinyds.core.formatting import shown, verbatim

_CUSTOM_CHARTS = {
    "Loss": {"training and validation": ["Multiline", [r"^train/loss$", r"^eval/loss(/.*)?$"]]},
    "Time": {"seconds training and waiting": ["Multiline", [r"^perf/\w+_seconds$"]]},
}
_TEXT_WIDTH = 110  # the text tab does not wrap a code block
_PREFIX = "events.out.tfevents."
_TIMESTAMP_DIGITS = 10


class TensorBoardLog:
    def __init__(self, folder: Path, resumed_at: int) -> None:
        self._folder = folder
        self._first_step = resumed_at + 1
        # purge_step hides the steps that are about to be run again. Some readers ignore a run's first such mark, so a
        # new run gets one too.
        purge_step = self._first_step if resumed_at else 0  # a new start evaluates step 0 again
        with _named_after_earlier_files(folder):
            self._writer: Any = SummaryWriter(str(folder), purge_step=purge_step, filename_suffix=".tinyds")
        self._path = _event_files(folder)[-1]

    def describe(self, config_text: str, settings: Mapping[str, Any]) -> None:
        """Log the run's config, its custom charts, and its row in the HParams table."""
        self._writer.file_writer.add_summary(summary.custom_scalars(_CUSTOM_CHARTS), self._first_step)
        self._add_text("config", verbatim(config_text), self._first_step)
        # SummaryWriter.add_hparams would start a second run for the row.
        row = {key: value if isinstance(value, int | float) else shown(value) for key, value in settings.items()}
        self._writer.file_writer.add_summary(hparams_pb(row, trial_id=str(self._folder.parent)), self._first_step)

    def scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def samples(self, step: int, texts: list[str]) -> None:
        self._add_text("samples", "\n\n".join(verbatim(_wrapped(text)) for text in texts), step)

    def flush(self) -> None:
        self._writer.flush()
        flush_to_disk(self._path)

    def close(self) -> None:
        self._writer.close()

    def _add_text(self, tag: str, markdown: str, step: int) -> None:
        text = summary.text(tag, markdown)
        text.value[0].tag = tag  # SummaryWriter.add_text would append "/text_summary"
        self._writer.file_writer.add_summary(text, step)


def _event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_PREFIX}{'[0-9]' * _TIMESTAMP_DIGITS}*.tinyds"))


def _named_after_earlier_files(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """The context in which a new event file gets a name that sorts after the folder's others.

    Readers take the files in the order of their names, which begin with a timestamp. That goes wrong when a run
    resumes within a second, or on a machine whose clock is behind. The writer takes no name, so its clock is set.
    """
    earlier = [int(path.name.removeprefix(_PREFIX).partition(".")[0]) for path in _event_files(folder)]
    timestamp = max(time.time(), max(earlier, default=0) + 1)
    return mock.patch.object(event_file_writer, "time", SimpleNamespace(time=lambda: timestamp))


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, _TEXT_WIDTH) for line in printable(text).split("\n"))
