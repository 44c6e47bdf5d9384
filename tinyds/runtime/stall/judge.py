"""Decides from the ranks' reports whether the job has stalled and which ranks are the cause, and words that."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

_LEAST_SILENCE_SECONDS = 5  # a busy machine can delay a report this long, however low the limit is
_LEAST_COMPUTING_SECONDS = 600  # start-up may compute this long with nothing to show, however low the limit is

_FRAMES_SHOWN = 12
_PROCESSES_SHOWN = 4


class RankReport(NamedTuple):
    """What a watchdog sees of its rank."""

    process: str  # its id and its host
    is_stopped: bool = False  # by a signal or a debugger
    holds_gil: bool = False
    is_computing_at_start: bool = False
    megabytes_moved: int = 0  # read and written, where that counts as progress
    milestones: int = 0
    beats: int = 0
    in_grace_period: bool = True
    activity: str = "starting up"
    collectives_issued: int = 0
    collectives_started: int = 0
    collectives_of_saves: int = 0
    stack: list[str] | None = None  # only once the job has stalled

    @property
    def position(self) -> tuple[int, int, int, int]:
        """All ranks make the same collectives in the same order, so they all wait for the one that has made fewest."""
        return self.milestones, self.collectives_issued, self.collectives_started, self.collectives_of_saves

    @property
    def progress(self) -> tuple[int, ...]:
        return *self.position, self.beats, self.megabytes_moved


class Stall(NamedTuple):
    ranks: list[int]
    cause: str


STOPPED = "the process is stopped"
SILENT = "the node does not answer"
HOLDS_GIL = "stuck in C code that holds the GIL"
BEHIND = "the other ranks are waiting for it"
GPU_BEHIND = "its GPU has not reached the collective that the others are waiting in"
ALL_ALIKE = "all are at the same point, so the cause may be the network or the disk"


def silence_limit(limit: float) -> float:
    return max(limit, _LEAST_SILENCE_SECONDS)


class Judge:
    """Counts only the seconds that it is told of, so the time for which it was itself suspended does not count."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.reports: dict[int, RankReport] = {}
        self._silent_for: dict[int, float] = {}
        self._stopped_for: dict[int, float] = {}
        self._restart_clocks()

    def _restart_clocks(self) -> None:
        self._without_progress_for = 0.0
        self._idle_for = 0.0  # with no progress, and no computing at start-up either

    def hear(self, rank: int, report: RankReport) -> None:
        before = self.reports.get(rank)
        if before is None or before.progress != report.progress:
            self._restart_clocks()
        self.reports[rank] = report
        self._silent_for[rank] = 0.0
        if before is None or not report.is_stopped:
            self._stopped_for[rank] = 0.0

    def forget(self, rank: int) -> None:
        """Stop watching a rank that has ended."""
        for record in (self.reports, self._silent_for, self._stopped_for):
            record.pop(rank, None)

    def silent_ranks(self) -> list[int]:
        return sorted(rank for rank, seconds in self._silent_for.items() if seconds > self._limit / 2)

    def after(self, seconds: float) -> Stall | None:
        """Let some time pass, and return the stall if there now is one."""
        reports = self.reports
        self._without_progress_for += seconds
        self._idle_for += seconds
        for rank, report in reports.items():
            self._silent_for[rank] += seconds
            self._stopped_for[rank] += seconds if report.is_stopped else 0.0

        silent = self.silent_ranks()
        stopped = sorted(rank for rank, report in reports.items() if report.is_stopped)
        if {*silent, *stopped} == reports.keys():  # the whole job is suspended, and each rank gets time to go on
            self._restart_clocks()
            self._stopped_for = dict.fromkeys(reports, 0.0)
            self._silent_for = {rank: min(time, 0.6 * self._limit) for rank, time in self._silent_for.items()}
            return None
        if _is_in_grace_period(reports):
            self._restart_clocks()
        # Only the ranks that are behind are looked at, because one that waits for a GPU spins as if it were computing.
        if any(reports[rank].is_computing_at_start for rank in _furthest_behind(reports)):
            self._idle_for = 0.0

        # A rank that cannot run at all gets no grace period, whatever it was doing.
        is_stall = (
            self._idle_for >= self._limit
            or self._without_progress_for >= max(self._limit, _LEAST_COMPUTING_SECONDS)
            or max(self._stopped_for.values()) >= self._limit
            or max(self._silent_for.values()) >= silence_limit(self._limit)
        )
        if not is_stall:
            return None
        if stopped:
            return Stall(stopped, STOPPED)
        return Stall(silent, SILENT) if silent else _blame(reports)


def _is_in_grace_period(reports: Mapping[int, RankReport]) -> bool:
    """Whether a rank may rightly be keeping the others waiting. One that is a milestone ahead of another is not."""
    fewest = min(report.milestones for report in reports.values())
    return any(report.in_grace_period for report in reports.values() if report.milestones == fewest)


def _furthest_behind(reports: Mapping[int, RankReport]) -> list[int]:
    last = min(report.position for report in reports.values())
    return sorted(rank for rank, report in reports.items() if report.position == last)


def _blame(reports: Mapping[int, RankReport]) -> Stall:
    """Find the cause among ranks whose processes all run."""
    if holding := sorted(rank for rank, report in reports.items() if report.holds_gil):  # whose counts are out of date
        return Stall(holding, HOLDS_GIL)
    behind = _furthest_behind(reports)
    if len(behind) == len(reports):
        return Stall(behind, ALL_ALIKE if len(behind) > 1 else "")
    hosts_are_level = len({(report.milestones, report.collectives_issued) for report in reports.values()}) == 1
    gpus_are_level = len({report.collectives_started for report in reports.values()}) == 1
    return Stall(behind, GPU_BEHIND if hosts_are_level and not gpus_are_level else BEHIND)


def headline(stall: Stall, reports: Mapping[int, RankReport], minutes: float) -> str:
    processes = [reports[rank].process for rank in stall.ranks]
    if len(processes) > _PROCESSES_SHOWN:
        processes[_PROCESSES_SHOWN:] = ["and others"]
    duration = f"{minutes:g} minutes" if minutes > 1 else f"{60 * minutes:g} s"
    cause = f": {stall.cause}" if stall.cause else ""
    return (
        f"error: {_named(stall.ranks)} ({', '.join(processes)}) stalled, with no progress for {duration}{cause}. "
        "Run the same command to resume. If it was only slow, raise training.stall_minutes."
    )


def whereabouts(reports: Mapping[int, RankReport], silent: Collection[int] = ()) -> str:
    """Where each rank is. Ranks that are at the same place are listed together."""
    ranks_by_place: dict[str, list[int]] = {}
    for rank, report in sorted(reports.items()):
        if rank in silent or report.is_stopped:
            place = f"{report.activity}: {SILENT if rank in silent else STOPPED}"
        elif report.stack:
            place = "\n".join([f"{report.activity} (innermost call first):", *report.stack])
        else:
            place = f"{report.activity}: it gave no stack, so it may be stuck in the kernel, on a disk or a device"
        ranks_by_place.setdefault(place, []).append(rank)
    return "\n".join(f"{_named(ranks)}, {place}" for place, ranks in ranks_by_place.items())


def stack_of(thread: int, dump: str) -> list[str]:
    """One thread's innermost frames, from faulthandler's dump of all threads."""
    found = re.search(rf"hread 0x0*{thread:x} .*\n((?:  .*\n)*)", dump)
    frames = found[1].splitlines() if found else []
    frames = [frame for frame in frames if "torch/nn/modules/module.py" not in frame]  # only calls of forward
    return [re.sub(r'".*/site-packages/', '"', frame) for frame in frames[:_FRAMES_SHOWN]]


def _named(ranks: list[int]) -> str:
    """Write [0, 2, 3, 4] as `ranks 0, 2-4`."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"
