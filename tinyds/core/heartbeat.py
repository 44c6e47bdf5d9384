"""How a rank shows its watchdog that it is getting somewhere, or that it has a reason to be slow.

Put a wait that may rightly be long inside `with heartbeat.grace_period("waiting for X", seconds)`.

The record lies in memory that the watchdog's process shares, so it can be read even while this one holds the GIL.
"""

import contextlib
import enum
import math
import mmap
import struct
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

_PROGRESS = struct.Struct("qqdB103s")  # milestones, beats, grace_ends, phase, activity
_PULSE = struct.Struct("qqqq")  # pulses, collectives_issued, collectives_started, collectives_of_saves
RECORD_BYTES = _PROGRESS.size + _PULSE.size


class Phase(enum.IntEnum):
    """What a rank is doing, which decides what counts as progress. A beat or a collective always does."""

    STARTING = 0  # up to the end of the first step. Reading and writing count, and for a while so does computing
    STEPPING = 1
    BETWEEN_STEPS = 2  # evaluating, saving or finishing. Reading and writing count


class HeartbeatRecord(NamedTuple):
    milestones: int  # all ranks pass the same ones, so the rank with the fewest is behind
    beats: int
    grace_ends: float  # on time.monotonic's clock, which a machine's processes share
    phase: int
    activity: str
    pulses: int  # counted by a thread of its own, so it stands still only if no Python code can run
    collectives_issued: int
    collectives_started: int
    collectives_of_saves: int

    @classmethod
    def read(cls, memory: mmap.mmap) -> "HeartbeatRecord":
        milestones, beats, grace_ends, phase, activity = _PROGRESS.unpack_from(memory)
        activity = activity.rstrip(b"\0").decode(errors="ignore")
        return cls(milestones, beats, grace_ends, phase, activity, *_PULSE.unpack_from(memory, _PROGRESS.size))


class Heartbeat:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._grace_periods: list[tuple[str, float]] = []  # each activity, and when its grace period ends
        self._beats = 0
        self._pulses = 0
        self.start(bytearray(RECORD_BYTES))

    def start(self, memory: mmap.mmap | bytearray) -> None:
        """Begin a new record, in `memory`."""
        self._memory = memory
        self._milestones = 0
        self.reach("starting up", Phase.STARTING)

    def reach(self, activity: str, phase: Phase) -> None:
        """Pass a milestone. Every rank must pass the same ones."""
        self._milestones += 1
        self._activity = activity
        self._phase = phase
        self._publish()

    def wind_down(self) -> None:
        """Leave the steps behind. This is no milestone, because a rank that fails gets here alone."""
        self._activity = "finishing"
        self._phase = Phase.BETWEEN_STEPS
        self._publish()

    def beat(self) -> None:
        """Note some progress between two milestones."""
        self._beats += 1
        self._publish()

    @contextlib.contextmanager
    def grace_period(self, activity: str, seconds: float = math.inf) -> Iterator[None]:
        """Let a block take `seconds` before it can count as a stall, for this rank or for those that wait for it."""
        period = activity, time.monotonic() + seconds
        self._grace_periods.append(period)
        self._publish()
        try:
            yield
        finally:
            self._grace_periods.remove(period)
            self._publish()

    @property
    def is_in_an_ordinary_step(self) -> bool:
        return self._phase == Phase.STEPPING and not self._grace_periods

    def pulse(self, issued: int, started: int, of_saves: int) -> None:
        """Show that Python code can run, and how many collectives this rank has made."""
        self._pulses += 1
        self._memory[_PROGRESS.size :] = _PULSE.pack(self._pulses, issued, started, of_saves)

    def _publish(self) -> None:
        with self._lock:
            activity = ", ".join([self._activity, *(name for name, _ in self._grace_periods)]).encode()
            grace_ends = max((until for _, until in self._grace_periods), default=-math.inf)
            progress = _PROGRESS.pack(self._milestones, self._beats, grace_ends, self._phase, activity)
            # Not pack_into, which clears the record first. The watchdog would now and then read those zeros.
            self._memory[: _PROGRESS.size] = progress


heartbeat = Heartbeat()
