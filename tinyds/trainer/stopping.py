"""Reasons to pause. Any one rank may see one, and all ranks then act on it after the same step."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from types import FrameType
from typing import TYPE_CHECKING

from tinyds.config.schema import TrainingSettings
from tinyds.runtime.launcher import Launch, Launchers, under_torchrun
from tinyds.tracking.callbacks import Callbacks

if TYPE_CHECKING:  # these import torch, and signals must be caught before that slow import
    from tinyds.runs.run_folder import RunFolder
    from tinyds.runs.writer import CheckpointWriter
    from tinyds.runtime.distributed import World

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class StopReason(IntEnum):
    """When there are several, the highest is the one that is reported."""

    NONE = 0
    STEP = 1
    TIME = 2
    FILE = 3
    SIGNAL = 4
    LAUNCHER = 5
    CALLBACK = 6
    FAILED_SAVE = 7

    def __str__(self) -> str:
        reasons = (
            "",
            "stop_at_step",
            "max_minutes",
            "the STOP file",
            "a signal",
            "the launcher died",
            "a callback",
            "a failed save",
        )
        return reasons[self]


class Interruptions:
    """Watches the clock, signals and the launcher. It is made before the slow imports, so that nothing is missed."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._launchers = Launchers()
        self._received: set[int] = set()

    def reason(self, max_minutes: float | None) -> StopReason:
        if self._launchers.any_died() and signal.SIGINT not in self._received:  # Ctrl-C ends deepspeed's too
            return StopReason.LAUNCHER
        if self._received:
            return StopReason.SIGNAL
        if max_minutes and time.monotonic() - self._started >= 60 * max_minutes:
            return StopReason.TIME
        return StopReason.NONE

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        previous = {}
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [number for number in _SIGNALS if not (is_under_nohup and number == signal.SIGHUP)]
            previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # Only a second Ctrl-C means "now". torchrun passes it on as SIGTERM; deepspeed adds a SIGTERM to the first.
        second_press = (signal.SIGINT, signal.SIGTERM) if under_torchrun() else (signal.SIGINT,)
        if signal.SIGINT in self._received and number in second_press:
            raise KeyboardInterrupt
        if number == signal.SIGINT and Launch.from_environment().rank == 0 and sys.stderr.isatty():
            _say_if_it_can_be(b"\r\x1b[KSaving after this step. Press Ctrl-C again to quit at once.\n")
        self._received.add(number)


def _say_if_it_can_be(message: bytes) -> None:
    """Write from a signal's handler, unless the terminal is blocked."""
    if select.select([], [2], [], 0)[1]:
        os.write(2, message)


class StopFlags:
    """Brings the ranks to agree on whether to pause, without holding up a step.

    Each rank's stop flag travels in the all-reduce that a step makes anyway. The STOP file may be on a slow shared
    disk, so the first rank looks for it in the background.
    """

    def __init__(
        self,
        training: TrainingSettings,
        interruptions: Interruptions,
        folder: "RunFolder",
        checkpoints: "CheckpointWriter",
        callbacks: Callbacks,
        world: "World",
    ) -> None:
        self._training = training
        self._interruptions = interruptions
        self._folder = folder
        self._checkpoints = checkpoints
        self._callbacks = callbacks
        self._world = world
        self.has_callbacks = any(world.gather(callbacks.any))
        self._thread = ThreadPoolExecutor(1, "tinyds-stop-file")
        self._search = self._thread.submit(self._take_stop_file)

    def own_flag(self) -> int:
        """This rank's own reason to pause, if it has one."""
        if self._checkpoints.has_failed:
            return StopReason.FAILED_SAVE
        if self._callbacks.want_to_stop:
            return StopReason.CALLBACK
        return max(self._interruptions.reason(self._training.max_minutes), self._stop_file_reason())

    def outcome(self, step: int, highest_flag: int) -> StopReason:
        """The reason to pause after a step, which is the same on all ranks."""
        if not highest_flag and step == self._training.stop_at_step:
            return StopReason.STEP
        return StopReason(highest_flag)

    def ask_now(self) -> StopReason:
        """Exchange the flags outside a step, which makes the ranks wait for each other."""
        return StopReason(self._world.max(int(self.own_flag())))

    def close(self) -> None:
        self._thread.shutdown()

    def _stop_file_reason(self) -> StopReason:
        """What the last search found. If it is done and found nothing, the next one starts."""
        if not self._search.done():
            return StopReason.NONE
        if self._search.result():
            return StopReason.FILE
        self._search = self._thread.submit(self._take_stop_file)
        return StopReason.NONE

    def _take_stop_file(self) -> bool:
        return self._world.leads and self._folder.take_stop_file()
