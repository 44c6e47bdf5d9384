"""What the user is told of a stall."""

import re
from collections.abc import Collection, Mapping

from tinyds.runtime.stall.judge import SILENT, STOPPED, RankReport, Stall

_FRAMES_SHOWN = 12
_PROCESSES_SHOWN = 4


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
