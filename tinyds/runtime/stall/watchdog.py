"""The process that watches one rank.

A thread could not do this: it would stop when its rank is stopped, and could not run while the rank holds the GIL. Nor
can it use the ranks' store, whose server may be the rank that hangs. So each watchdog reports to rank 0's over a
connection of its own. That one judges, and the others watch that it keeps answering.

Every rank starts one, so it imports only the standard library, and takes about 10 MB.
"""

import contextlib
import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tinyds.core.heartbeat import RECORD_BYTES, HeartbeatRecord, Phase
from tinyds.runtime.stall.judge import SILENT, Judge, RankReport, Stall, headline, silence_limit, stack_of, whereabouts

DUMP_SIGNAL = signal.SIGURG  # which nothing else uses, and which is harmless where it is not caught
KEEP_QUIET = b"q"
EXIT = b"x"
_ANSWER_SECONDS = 3  # for a rank to give its stack, or to exit when it is told to


class WatchOrders(NamedTuple):
    """What a rank tells its watchdog. The last four are open file descriptors."""

    rank: int
    pid: int
    thread: int  # the one that trains, as Python numbers it
    native_thread: int  # the same, as the kernel does
    leads_its_node: bool
    minutes: float
    ending_file: str
    heartbeat: int
    stack_dump: int
    to_rank: int
    to_watchdogs: list[tuple[int, int]]  # each with its rank. Rank 0 has all the others, and they have rank 0


def tick_seconds(minutes: float) -> float:
    return min(1.0, max(0.02, 60 * minutes / 20))


class _Link:
    """A connection to another watchdog, with a JSON value on each line. It never blocks."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._unsent = b""
        self._unread = b""
        self.has_left = False

    def send(self, value: Any) -> None:
        self._unsent += json.dumps(value).encode() + b"\n"
        with contextlib.suppress(OSError):
            self._unsent = self._unsent[self._socket.send(self._unsent) :]

    def receive(self) -> list[Any]:
        try:
            while data := self._socket.recv(1 << 16):
                self._unread += data
            self.has_left = True
        except ConnectionResetError:
            self.has_left = True
        except TimeoutError:  # its node has vanished. Another read would look like a clean end, so there is none
            self._socket.close()
        except OSError:  # there is nothing more to read
            pass
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]


class _WatchedRank:
    def __init__(self, orders: WatchOrders) -> None:
        self._orders = orders
        self._memory = mmap.mmap(orders.heartbeat, RECORD_BYTES)
        self._pulses = 0
        self._pulseless_for = 0.0

    @property
    def is_alive(self) -> bool:
        return os.getppid() == self._orders.pid

    def report(self, seconds_passed: float = 0.0) -> RankReport:
        fields = HeartbeatRecord.read(self._memory)._asdict()
        pulses = fields.pop("pulses")
        self._pulseless_for = self._pulseless_for + seconds_passed if pulses == self._pulses else 0.0
        self._pulses = pulses
        phase = fields.pop("phase")
        state = self._read(f"task/{self._orders.native_thread}/stat").rpartition(b")")[2][1:2]
        in_grace_period = time.monotonic() < fields.pop("grace_ends")
        is_unseen = not state and phase != Phase.STEPPING  # with no /proc, a download or a save looks like a hang
        return RankReport(
            process=f"pid {self._orders.pid} on {socket.gethostname()}",
            in_grace_period=in_grace_period or is_unseen,
            is_stopped=state in (b"T", b"t"),
            is_computing_at_start=state == b"R" and phase == Phase.STARTING,
            # In a step, an upload in the background must not hide a hang.
            megabytes_moved=0 if phase == Phase.STEPPING else self._megabytes_moved(),
            holds_gil=self._pulseless_for > 60 * self._orders.minutes / 2,
            **fields,
        )

    def last_report(self) -> RankReport:
        """A report with the rank's stack. From now on, the rank says nothing when it sees the others go."""
        self._tell(KEEP_QUIET)
        report = self.report()
        if report.is_stopped:
            return report._replace(stack=[])
        self._signal(DUMP_SIGNAL)
        dump = b""
        for _ in _ticks(0.1, _ANSWER_SECONDS):
            earlier, dump = dump, os.pread(self._orders.stack_dump, 1 << 22, 0)
            if dump and dump == earlier:
                break
        return report._replace(stack=stack_of(self._orders.thread, dump.decode(errors="replace")))

    def end(self) -> None:
        """Have the rank exit with status 1 if it can still run Python, and otherwise kill it."""
        report = self.report()
        if not (report.is_stopped or report.holds_gil):
            self._tell(EXIT)
            for _ in _ticks(0.05, _ANSWER_SECONDS):
                if not self.is_alive:
                    break
        self._signal(signal.SIGKILL)

    def _megabytes_moved(self) -> int:
        """What all the rank's threads have read and written. Whole megabytes leave out the trickle of a lease."""
        counters = dict(line.split(b": ") for line in self._read("io").splitlines())
        # The first two grow as each call returns, and the others inside a long one or through a memory map.
        return sum(int(counters.get(name, 0)) for name in (b"rchar", b"wchar", b"read_bytes", b"write_bytes")) >> 20

    def _read(self, name: str) -> bytes:
        """One of the rank's files in /proc. It is empty if there is none."""
        try:
            with open(f"/proc/{self._orders.pid}/{name}", "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
                return file.read()
        except OSError:
            return b""

    def _tell(self, order: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._orders.to_rank, order)

    def _signal(self, number: int) -> None:
        if self.is_alive:  # or its id may be another process's by now
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._orders.pid, number)


def _ticks(interval: float, total: float = float("inf")) -> Iterator[float]:
    """Yield the seconds since the last tick. A long gap means that this process was suspended, and does not count."""
    last = time.monotonic()
    while total > 0:
        time.sleep(interval)
        now = time.monotonic()
        seconds = min(now - last, 2 * interval)
        last = now
        total -= seconds
        yield seconds


def _lead(orders: WatchOrders, own: _WatchedRank, links: dict[int, _Link]) -> None:
    """Be rank 0's watchdog: judge all the reports, and end the job if it stalls."""
    judge = Judge(60 * orders.minutes)

    def hear_the_others() -> None:
        for rank, link in list(links.items()):
            for fields in link.receive():
                judge.hear(rank, RankReport(*fields))
            if link.has_left:
                judge.forget(rank)
                del links[rank]

    def tell_the_others(**news: Any) -> None:
        for link in links.values():
            link.send(news)

    for seconds in _ticks(tick_seconds(orders.minutes)):
        if not own.is_alive:
            return
        judge.hear(0, own.report(seconds))
        hear_the_others()
        if stall := judge.after(seconds):
            break
        tell_the_others(process=judge.reports[0].process)

    assert stall
    first_line = headline(stall, judge.reports, orders.minutes)
    silent = judge.silent_ranks()
    tell_the_others(stall=first_line)
    judge.hear(0, own.last_report())
    for _ in _ticks(0.05, 2 * _ANSWER_SECONDS):
        hear_the_others()
        if all(report.stack is not None for rank, report in judge.reports.items() if rank not in silent):
            break
    _announce(f"{first_line}\n{whereabouts(judge.reports, silent)}", orders)
    tell_the_others(end=True)
    own.end()


def _follow(orders: WatchOrders, own: _WatchedRank, leader: _Link) -> None:
    """Be any other rank's watchdog: report to rank 0's, and end this rank if that says so or falls silent."""
    first_rank: RankReport | None = None
    silent_for = 0.0
    for seconds in _ticks(tick_seconds(orders.minutes)):
        report = own.report(seconds)
        news = leader.receive()
        if headlines := [item["stall"] for item in news if "stall" in item]:
            leader.send(own.last_report())
            if orders.leads_its_node:  # which may have a log of its own
                _print(headlines[0])
            # Once any rank exits, the launcher kills them all, so rank 0's watchdog must have printed by then.
            for _ in _ticks(0.05, 4 * _ANSWER_SECONDS):
                if any("end" in item for item in news) or leader.has_left:
                    break
                news = leader.receive()
            break
        if leader.has_left or not own.is_alive:
            return
        leader.send(report)
        if news:
            first_rank = RankReport(news[-1]["process"])
        silent_for = 0.0 if news or report.is_stopped else silent_for + seconds
        if first_rank and silent_for >= silence_limit(60 * orders.minutes):
            if orders.leads_its_node or orders.rank == 1:
                _announce(headline(Stall([0], SILENT), {0: first_rank}, orders.minutes), orders)
            _print(whereabouts({orders.rank: own.last_report()}))
            time.sleep(2 * tick_seconds(orders.minutes) + 1)  # for the other watchdogs to print too
            break
    own.end()


def _announce(text: str, orders: WatchOrders) -> None:
    """Tell the user, and leave word for a scheduler's script."""

    def leave_word() -> None:
        with contextlib.suppress(OSError), open(orders.ending_file, "w") as file:  # noqa: PTH123
            file.write("stall")

    _in_time(leave_word)
    _print(text)


def _print(text: str) -> None:
    def write() -> None:
        with contextlib.suppress(OSError):
            start = "\r\x1b[K\x1b[?25h" if sys.stderr.isatty() else ""  # clears the progress bar, and shows the cursor
            print(start + text, file=sys.stderr, flush=True)

    _in_time(write)


def _in_time(write: Callable[[], None]) -> None:
    """Wait only a little for a write. The disk or the pipe may be the very thing that has hung."""
    thread = threading.Thread(target=write, daemon=True)
    thread.start()
    thread.join(_ANSWER_SECONDS)


def main() -> None:
    # Launchers and Slurm send these to all of a job's processes. The rank then saves, and may yet hang as it does.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    orders = WatchOrders(*json.loads(sys.argv[1]))
    links = {rank: _Link(descriptor) for rank, descriptor in orders.to_watchdogs}
    if orders.rank == 0:
        _lead(orders, _WatchedRank(orders), links)
    else:
        _follow(orders, _WatchedRank(orders), links[0])
    os._exit(0)  # without waiting for a write that has hung
