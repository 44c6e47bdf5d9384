"""The trainer's side of the trackers: it starts their processes and hands them the log, without ever waiting."""

import contextlib
import importlib.util
import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import IO, Any

from tinyds.core import console
from tinyds.core.errors import cause_of
from tinyds.core.heartbeat import heartbeat
from tinyds.tracking.trackers.base import Deadlines, Ending, RunDescription

DEADLINES = Deadlines()
_SECRET_VARIABLE = re.compile(r"KEY|TOKEN|PASSWORD|SECRET")
_SHORTEST_SECRET = 6  # a shorter value, such as true, is a switch


class Trackers:
    """All of a run's trackers. Leaving the context ends their tracked runs, and takes a bounded time."""

    def __init__(self, names: Sequence[str], run: RunDescription, verbose: bool) -> None:
        self._last_step = run.steps
        self._ending: Ending = "paused"
        self._processes = []
        for name in names:
            if importlib.util.find_spec(name) is None:
                _warn(name, f"it is not installed (pip install 'tinyds[{name}]')")
                continue
            try:
                self._processes.append(_TrackerProcess(name, verbose))
            except OSError as error:
                _warn(name, cause_of(error))
        self._send({"run": run.model_dump(mode="json"), "deadlines": DEADLINES.model_dump()})
        self._note_step(run.resumed_at)

    def scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._send({"step": step, "scalars": scalars})
        self._note_step(step)

    def samples(self, step: int, texts: Sequence[str]) -> None:
        self._send({"step": step, "samples": [console.printable(text) for text in texts]})

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._send({"ending": "failed" if error else self._ending})
        deadline = time.monotonic() + DEADLINES.exit_seconds
        with contextlib.ExitStack() as cleanup:
            for process in self._processes:
                cleanup.callback(process.close)
            if not isinstance(error, KeyboardInterrupt):  # a second Ctrl-C means "now"
                for process in self._processes:
                    process.wait_until(deadline)

    def _note_step(self, step: int) -> None:
        if step >= self._last_step:
            self._ending = "finished"

    def _send(self, entry: Mapping[str, Any]) -> None:
        for process in self._processes:
            process.send(entry)


class _TrackerProcess:
    """One tracker's process, with a thread that feeds it and one that turns its first complaint into a warning."""

    def __init__(self, name: str, verbose: bool) -> None:
        self._name = name
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._first_warning = threading.Lock()  # taken once, and never released
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tinyds.tracking.trackers", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # with no terminal, it can ask nothing
            text=True,
        )
        self._feeding = threading.Thread(target=self._feed, args=(self._process.stdin,), daemon=True)
        self._listening = threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True)
        self._feeding.start()
        self._listening.start()

    def send(self, entry: Mapping[str, Any]) -> None:
        if self._feeding.is_alive():
            self._lines.put(json.dumps(entry) + "\n")

    @heartbeat.grace_period("waiting for a tracker")
    def wait_until(self, deadline: float) -> None:
        self._listening.join(max(0.0, deadline - time.monotonic()))
        if self._listening.is_alive():
            self._warn_once(f"it was not done {DEADLINES.exit_seconds:g} seconds after the last step")

    def close(self) -> None:
        self._first_warning.acquire(blocking=False)  # being killed here is no news
        self._lines.put(None)
        self._process.kill()

    def _feed(self, pipe: IO[str]) -> None:
        with contextlib.suppress(OSError), pipe:  # if the process has gone, the other thread says why
            for line in iter(self._lines.get, None):
                pipe.write(line)
                pipe.flush()

    def _listen(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(ValueError):  # not ours, but printed while Python started
                    self._warn_once(str(json.loads(line)))
        if status := self._process.wait():
            self._warn_once(f"its process ended with status {status}")

    def _warn_once(self, problem: str) -> None:
        if self._first_warning.acquire(blocking=False):
            _warn(self._name, problem)


def _warn(name: str, problem: str) -> None:
    console.warn(
        f"cannot log to {name}: {_without_credentials(problem)}. Training is not affected, and metrics.jsonl and "
        "TensorBoard have every step."
    )


def _without_credentials(text: str) -> str:
    """Hide passwords and keys. A client's error may quote them, and a job's output often ends up in a file."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)
