"""Contestants run in processes of their own, and take turns, so that a noisy machine treats them alike."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import tinyds
from benchmarks.loopback import environments_of_ranks
from tinyds.core.console import console, say
from tinyds.runtime.hardware import peak_memory_bytes

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


class Turn(NamedTuple):
    seconds: float
    peak_bytes: int
    result: Any
    loopback_bytes: int = 0  # what the ranks sent to each other


class Clock:
    """A contestant's side of the pipe."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        pipe.recv()
        self.restart()

    def restart(self) -> None:
        self._started = time.perf_counter()

    def end_turn(self, result: Any = None) -> None:
        """Report, and wait for the next turn."""
        if ON_GPU:
            torch.cuda.synchronize()
        self._pipe.send(Turn(time.perf_counter() - self._started, peak_memory_bytes(DEVICE), result))
        self._pipe.recv()
        self.restart()


def _loopback_bytes() -> int:
    interfaces = psutil.net_io_counters(pernic=True)
    return sum(interfaces[name].bytes_sent for name in ("lo", "lo0") if name in interfaces)


def _rank(work: Callable[..., None], arguments: tuple[Any, ...], pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    work(Clock(pipe), *arguments)


class Contestant(contextlib.AbstractContextManager["Contestant"]):
    """`work(clock, *arguments)` on some ranks."""

    def __init__(self, work: Callable[..., None], *arguments: Any, ranks: int = 1) -> None:
        context = multiprocessing.get_context("spawn")
        self.turns: list[Turn] = []
        self._ranks = []
        for environment in environments_of_ranks(ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(work, arguments, theirs, environment))
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def take_turn(self) -> Turn:
        """The slowest rank's time, the largest rank's memory, and each rank's result."""
        sent_before = _loopback_bytes()
        for _, pipe in self._ranks:
            pipe.send(None)
        seconds, peaks, results, _ = zip(*(pipe.recv() for _, pipe in self._ranks), strict=True)
        self.turns.append(Turn(max(seconds), max(peaks), results, _loopback_bytes() - sent_before))
        return self.turns[-1]

    def __exit__(self, *_: object) -> None:
        for process, _pipe in self._ranks:
            process.kill()
        for process, _pipe in self._ranks:
            process.join()


def take_turns(contestants: Sequence[Contestant], warmup: int, rounds: int) -> list[list[Turn]]:
    with contextlib.ExitStack() as stack:
        for contestant in contestants:
            stack.enter_context(contestant)
        for _ in range(warmup + rounds):
            for contestant in contestants:
                contestant.take_turn()
    return [contestant.turns[warmup:] for contestant in contestants]


def speed_ups(ours: Sequence[Turn], theirs: Sequence[Turn]) -> list[float]:
    return [slow.seconds / fast.seconds for fast, slow in zip(ours, theirs, strict=True)]


def median_seconds(turns: Sequence[Turn]) -> float:
    return statistics.median(turn.seconds for turn in turns)


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range."""
    middle = f"{statistics.median(values):{form}}"
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle


def say_speed_up(ours: Sequence[Turn], theirs: Sequence[Turn]) -> None:
    """Compare two trainers, whose turns each end with a loss."""
    gap = max(abs(one.result[0] - other.result[0]) for one, other in zip(ours, theirs, strict=True))
    say(f"tinyds is {spread(speed_ups(ours, theirs))} times as fast; losses differ by {gap:.1e} at most")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    console.quiet = True
    try:
        yield
    finally:
        console.quiet = False


@contextlib.contextmanager
def workspace(*sources: str, **options: Any) -> Iterator[Path]:
    """A scratch folder whose `data` is the sources, or the built-in corpus, packed with spm:4096."""
    with tempfile.TemporaryDirectory(prefix="tinyds-bench-") as scratch:
        with quiet():
            tinyds.prep(*sources, out=Path(scratch, "data"), tokenizer="spm:4096", **options)
        yield Path(scratch)
