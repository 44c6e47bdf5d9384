"""Shares this machine's GPUs or cores among the trials that run at once."""

import os
import subprocess
from dataclasses import dataclass

import psutil
import torch

from tinyds.core import console, formatting

_BUSY_MEMORY_SHARE = 0.1  # a GPU with more of its memory in use is another job's
_PROCESS_BYTES = 500e6  # what a rank needs beside its tensors


@dataclass(frozen=True)
class Slot:
    """The place of one trial at a time."""

    ranks: int
    threads: int  # for each rank
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them. Empty on a CPU


def slots_for(trials: int, ranks: int, jobs: int | None, on_gpu: bool, bytes_per_rank: int) -> list[Slot]:
    """As many slots as `jobs` asks for, or else as the machine has room for."""
    cores = _cores()
    chosen_threads = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(chosen_threads) if chosen_threads.isdigit() else 0
    gpus = _free_gpus(ranks) if on_gpu else []
    if on_gpu:
        room = len(gpus) // ranks
    else:
        memory_room = int(psutil.virtual_memory().available / (ranks * (bytes_per_rank + _PROCESS_BYTES)))
        room = max(1, min(cores // (ranks * (threads or 1)), memory_room))
    count = min(jobs or room, trials)
    threads = threads or max(1, cores // (count * ranks))
    firsts = [number % room * ranks for number in range(count)]  # with more jobs than room, GPUs are shared
    return [Slot(ranks, threads, tuple(gpus[first : first + ranks])) for first in firsts]


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def _free_gpus(needed: int) -> list[str]:
    """The visible GPUs that no other job is using. If they are too few, all the visible ones."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    busy = _busy_uuids()
    free = [name for index, name in enumerate(names) if str(torch.cuda.get_device_properties(index).uuid) not in busy]
    if len(free) < needed:
        console.warn(f"{len(free)} of {formatting.counted(count, 'GPU')} free, so trials share with other jobs.")
        return names
    return free


def _busy_uuids() -> set[str]:
    """Ask nvidia-smi, because torch would have to open each GPU, and so take memory on it."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return set()
    gpus = [line.split(", ") for line in listing.splitlines()]
    return {
        uuid.removeprefix("GPU-")
        for uuid, used, total in gpus
        if used.isdigit() and int(used) > _BUSY_MEMORY_SHARE * int(total)
    }
