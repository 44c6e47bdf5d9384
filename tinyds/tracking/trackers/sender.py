"""Passes a run's log on to a tracker's client: each step once, in order, and again after a failure."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tinyds.core.errors import cause_of
from tinyds.core.files import write_text
from tinyds.core.locks import locked
from tinyds.runs.metrics import read_metrics
from tinyds.tracking.trackers.base import Ending, Row, TrackerClient, TrackerCursor

_SAMPLES = "samples"
_ROWS_PER_CALL = 50
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60.0


class Sender:
    """`add` and `end` never block. `run` does the sending, in another thread."""

    def __init__(self, client: TrackerClient, cursor_file: Path, complain: Callable[[str], None]) -> None:
        self._client = client
        self._run = client.run
        self._cursor_file = cursor_file
        self._complain = complain
        self._entries: collections.deque[dict[str, Any]] = collections.deque()
        self._has_news = threading.Event()
        self._has_ended = threading.Event()
        self._ending: Ending = "failed"
        self._call_started: float | None = None

    def add(self, entry: dict[str, Any]) -> None:
        """Queue a step's scalars or its samples."""
        self._entries.append(entry)
        self._has_news.set()

    def end(self, ending: Ending) -> None:
        self._ending = ending
        self._has_ended.set()
        self._has_news.set()

    def seconds_in_call(self) -> float:
        """How long the client's present call has taken."""
        started = self._call_started
        return 0.0 if started is None else time.monotonic() - started

    def run(self) -> None:
        self._run.folder.mkdir(exist_ok=True)
        # The sender of a trainer that was killed may still be finishing.
        with locked(self._cursor_file.with_name(f".{self._cursor_file.stem}.lock"), wait=True):
            self._cursor = self._starting_cursor()
            if not self._with_retries(self._open):
                return
            self._once(self._client.describe)
            self._entries.extendleft(reversed(self._missed_entries()))
            is_all_sent = self._send_until_the_end()
            self._once(lambda: self._finish(is_all_sent))

    def _finish(self, is_all_sent: bool) -> None:
        self._client.finish(self._ending)
        if is_all_sent:
            self._cursor.ended_as = self._ending
            self._save_cursor()

    def _starting_cursor(self) -> TrackerCursor:
        try:
            cursor = TrackerCursor.model_validate_json(self._cursor_file.read_bytes())
        except FileNotFoundError:
            cursor = TrackerCursor()
        except ValidationError:
            self._complain(f"{self._cursor_file} is damaged, so a new tracked run starts")
            cursor = TrackerCursor()
        if cursor.recipe != self._run.recipe:  # the steps that are run again will not come out as they were sent
            cursor.rewind(self._run.resumed_at)
            if not self._run.has_checkpoint:  # nothing is left of the earlier attempt
                cursor = TrackerCursor()
        cursor.recipe = self._run.recipe
        cursor.ended_as = None
        return cursor

    def _open(self) -> None:
        try:
            self._client.open(self._cursor)
        finally:  # the tracked run may exist, even if a later call failed
            self._save_cursor()

    def _missed_entries(self) -> list[dict[str, Any]]:
        """The steps from before this command that the tracker lacks. metrics.jsonl has them."""
        entries = []
        for row in read_metrics(self._run.metrics):
            step = row.pop("step")
            if self._cursor.step <= step <= self._run.resumed_at:
                scalars = {tag: math.nan if value is None else value for tag, value in row.items()}
                entries.append({"step": step, "scalars": scalars})
        return entries

    def _send_until_the_end(self) -> bool:
        """Returns whether the tracker took everything."""
        while not self._has_ended.is_set() or self._entries:
            if not self._entries:
                self._has_news.wait()
                self._has_news.clear()
            elif _SAMPLES in self._entries[0]:
                self._send_samples(**self._entries.popleft())
            elif not self._send_rows():
                return False
        return True

    def _send_samples(self, step: int, samples: list[str]) -> None:
        if self._cursor.lacks(step, _SAMPLES):
            self._once(lambda: self._client.samples(step, samples))
            self._cursor.advance(step, [_SAMPLES])

    def _send_rows(self) -> bool:
        """Send the scalars at the head of the queue. Returns whether the tracker took them."""
        rows: list[Row] = []
        advanced = self._cursor.model_copy()
        while self._entries and "scalars" in self._entries[0] and len(rows) < _ROWS_PER_CALL:
            entry = self._entries.popleft()
            step = entry["step"]
            scalars = {tag: value for tag, value in entry["scalars"].items() if advanced.lacks(step, tag)}
            if scalars:
                rows.append((step, scalars))
                advanced.advance(step, list(scalars))
        if rows and not self._with_retries(lambda: self._client.scalars(rows)):
            return False
        self._cursor = advanced
        self._once(self._save_cursor)
        return True

    def _save_cursor(self) -> None:
        write_text(self._cursor_file, self._cursor.model_dump_json(indent=2) + "\n")

    def _once(self, call: Callable[[], None]) -> None:
        """Make a call whose failure must not keep the scalars back. Files may go to another server than they do."""
        try:
            with self._timed():
                call()
        except Exception as error:
            self._complain(cause_of(error))

    def _with_retries(self, call: Callable[[], None]) -> bool:
        """Repeat a call, ever more slowly, until it succeeds or training has ended. Returns whether it succeeded."""
        pause = _FIRST_RETRY_SECONDS
        is_first_try = True  # whose failure may only mean that another run made the same experiment a moment earlier
        while True:
            is_last_try = self._has_ended.is_set() and not is_first_try
            try:
                with self._timed():
                    call()
                return True
            except Exception as error:
                if not is_first_try:
                    self._complain(cause_of(error))
            if is_last_try:
                return False
            self._has_ended.wait(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)
            is_first_try = False

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self._call_started = time.monotonic()
        try:
            yield
        finally:
            self._call_started = None
