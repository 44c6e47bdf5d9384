"""Runs stages in processes of their own, against one deadline. A crash or a hang costs only its own stage."""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import pkgutil
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.card.stage import CheckFailed, Context, Figures, Stage
from benchmarks.loopback import environments_of_ranks
from tinyds.core.errors import TinydsError, first_line
from tinyds.core.libraries import quiet_libraries

OUT_OF_TIME = "out of time"
_LEAST_SHARE = 0.2  # of the whole time. With less, every stage might be cut short, and none would show anything
_GRACE_SECONDS = 3  # for the other ranks to say why, once one has failed
_STACK_SECONDS = 1  # before its limit, a rank writes where it is
_OUTPUT_LINES = 200  # enough for the stacks of a rank's threads
_PRELOADED = [
    "benchmarks.card.numerics",
    "benchmarks.card.engines",
    "tinyds.trainer.session",
    "tinyds.engines.zero.engine",
]


class Runner:
    def __init__(self, context: Context, deadline: float) -> None:
        self._context = context
        self._deadline = deadline  # on time.monotonic's clock
        self._least_seconds = _LEAST_SHARE * (deadline - time.monotonic())
        self._is_stopped = False
        self._processes: Any = multiprocessing.get_context("spawn")

    def import_only_once(self) -> None:
        """Fork later stages from a process that has the libraries. Not for a GPU, since CUDA does not survive that."""
        os.environ["DS_ACCELERATOR"] = "cpu"  # or DeepSpeed warns that it found no GPU
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(_PRELOADED)

    def run(self, stages: Sequence[Stage], at_once: int, share: float = 1.0) -> Iterator[Figures]:
        """Yield each stage's record as it ends. Together they get a `share` of the time that is left."""
        end = self._deadline - (1 - share) * (self._deadline - time.monotonic())
        with ThreadPoolExecutor(at_once) as threads:
            futures = []
            for number, stage in enumerate(stages):
                turns_left = math.ceil((len(stages) - number) / at_once)
                futures.append(threads.submit(self._record_of, stage, end, turns_left))
            try:
                for future in as_completed(futures, timeout=self._deadline - time.monotonic()):
                    futures.remove(future)
                    yield future.result()
            except TimeoutError:  # as when a process is still starting, and so cannot be waited for with a limit
                self.stop()
                yield from (future.result() for future in futures)
            finally:
                if futures:
                    self.stop()

    def stop(self) -> None:
        """End every process, and start no more."""
        self._is_stopped = True
        # multiprocessing's tracker of resources ends by itself, and complains if it is killed.
        _kill(child for child in psutil.Process().children(recursive=True) if not _is_the_resource_tracker(child))

    def _record_of(self, stage: Stage, end: float, turns_left: int) -> Figures:
        started = time.monotonic()
        limit = min(end, started + max(self._least_seconds, (end - started) / turns_left))
        log = self._context.scratch / f"{stage.name}.log"
        log.touch()
        figures: Figures = {}
        try:
            may_start = started < limit and not self._is_stopped
            error = self._run_ranks(stage, limit, log, figures) if may_start else OUT_OF_TIME
        except (OSError, EOFError) as cause:  # `stop` has ended a process that was starting
            error = first_line(cause)
        if error and self._is_stopped:
            error = OUT_OF_TIME
        record = {"name": stage.name, "passed": error is None, "seconds": round(time.monotonic() - started, 1)}
        if error:
            record |= {"error": error, "output": log.read_text(errors="replace").splitlines()[-_OUTPUT_LINES:]}
        return record | figures

    def _run_ranks(self, stage: Stage, limit: float, log: Path, figures: Figures) -> str | None:
        """Gather what the ranks yield into `figures`, and return why the stage failed, if it did."""
        ranks = {}
        with contextlib.ExitStack() as cleanup:
            for environment in environments_of_ranks(stage.ranks):
                ours, theirs = self._processes.Pipe(duplex=False)
                arguments = (stage, self._context, environment, log, limit, theirs)
                ranks[ours] = process = self._processes.Process(target=_rank, args=arguments)
                process.start()
                theirs.close()
                cleanup.callback(_kill_with_descendants, process)

            errors, crashes = [], []
            while ranks and (seconds_left := limit - time.monotonic()) > 0:
                for pipe in wait(list(ranks), seconds_left):
                    try:
                        message = pipe.recv()
                    except EOFError:
                        process = ranks.pop(pipe)
                        process.join(_GRACE_SECONDS)
                        crashes.append(f"a process ended with status {process.exitcode}")
                        continue
                    if isinstance(message, dict):
                        figures |= message
                        continue
                    del ranks[pipe]
                    if message is not None:
                        errors.append(message)
                if errors or crashes:
                    limit = min(limit, time.monotonic() + _GRACE_SECONDS)
        return next(iter(errors + crashes), OUT_OF_TIME if ranks else None)


def _rank(
    stage: Stage, context: Context, environment: dict[str, str], log: Path, limit: float, pipe: Connection
) -> None:
    """Send each of the stage's figures, and then None or why it failed."""
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(0.01, limit - _STACK_SECONDS - time.monotonic()))
    try:
        with quiet_libraries():
            for figures in pkgutil.resolve_name(f"benchmarks.card.{stage.function}")(context, *stage.arguments):
                pipe.send(figures)
    except (CheckFailed, TinydsError) as error:
        pipe.send(str(error))
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {first_line(error)}")
    else:
        pipe.send(None)


def _kill_with_descendants(process: Any) -> None:
    """A rank has a watchdog, and the compiler's workers."""
    if process.is_alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            rank = psutil.Process(process.pid)
            _kill([rank, *rank.children(recursive=True)])
    process.join(_GRACE_SECONDS)  # a GPU's memory is free only once the process is gone


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in list(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _is_the_resource_tracker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "resource_tracker" in " ".join(process.cmdline())
    return False
