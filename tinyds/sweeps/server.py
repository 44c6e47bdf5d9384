"""The process that trials are forked from: `python -m tinyds.sweeps.server ORDERS NEWS`.

Most of a short run's time goes on imports, and this process pays for them once. It never computes and never opens a
GPU, because neither a pool of threads nor CUDA survives a fork.

The sweep sends its orders through one pipe, and hears of each start and end through the other. When the first pipe
closes, because the sweep was stopped or has died, the running trials save and no other starts.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from tinyds.core.errors import TinydsError, cause_of
from tinyds.core.libraries import quiet_libraries
from tinyds.runs.divergence import Diverged
from tinyds.sweeps.folder import LOG, Failure
from tinyds.sweeps.slots import Slot

_EVERY_TRIAL_IMPORTS = (
    "tinyds.planning.make",
    "tinyds.trainer.session",
    "tinyds.engines.native",
    "tinyds.trainer.upload",
    "transformers.modeling_utils",
    "torch._dynamo",
)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_GRACE_SECONDS = 10  # for the other ranks to end by themselves, after one has


@dataclass
class _Running:
    run: Path
    slot: Slot
    ranks: list[BaseProcess]


def serve(orders: Connection, news: Connection) -> None:
    torch.set_num_threads(1)
    _import(_EVERY_TRIAL_IMPORTS)
    modules, free_slots, waiting = orders.recv()
    _import(modules)
    gc.freeze()  # or each trial's first collection would copy every page

    received: list[int] = []
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup is respected
            signal.signal(number, lambda number, frame: received.append(number))
    running: list[_Running] = []
    is_stopping = False
    while running or (waiting and not is_stopping):
        if not is_stopping and (received or orders.poll()):
            is_stopping = True
            for rank in (rank for trial in running for rank in trial.ranks):
                rank.terminate()
        while waiting and free_slots and not is_stopping:
            run, train = waiting.pop(0)
            running.append(_start(run, train, free_slots.pop(0)))
            _tell(news, "started", run)
        ended = wait([rank.sentinel for trial in running for rank in trial.ranks], timeout=0.1)
        for trial in [trial for trial in running if any(rank.sentinel in ended for rank in trial.ranks)]:
            _reap(trial, was_stopped=is_stopping or bool(received))
            running.remove(trial)
            free_slots.append(trial.slot)
            _tell(news, "ended", trial.run)


def _import(modules: Iterable[str]) -> None:
    with quiet_libraries():
        for name in modules:
            importlib.import_module(name)


def _tell(news: Connection, event: str, run: Path) -> None:
    with contextlib.suppress(BrokenPipeError):  # the sweep has died, and its trials still have to save
        news.send((event, run))


def _start(run: Path, train: Callable[[], Any], slot: Slot) -> _Running:
    run.mkdir(exist_ok=True)
    Failure.file(run).unlink(missing_ok=True)
    port = _free_port() if slot.ranks > 1 else 0
    fork = multiprocessing.get_context("fork")
    ranks: list[BaseProcess] = [
        fork.Process(target=_run_rank, args=(run, train, slot, rank, port)) for rank in range(slot.ranks)
    ]
    for rank in ranks:
        rank.start()
    return _Running(run, slot, ranks)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _reap(trial: _Running, was_stopped: bool) -> None:
    """End a trial of which one rank has ended. A rank that died could not say why, so that is noted for it."""
    died_with = [rank.exitcode for rank in trial.ranks if rank.exitcode]
    for rank in trial.ranks:
        rank.join(_GRACE_SECONDS)
        rank.kill()
        rank.join()
    statuses = died_with or [rank.exitcode for rank in trial.ranks if rank.exitcode]
    if statuses and not was_stopped:
        status = statuses[0]
        reason = f"it exited with status {status}" if status > 0 else f"it died of {signal.Signals(-status).name}"
        hint = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
        Failure(diverged=False, reason=f"{reason}{hint}.").write(trial.run)


def _run_rank(run: Path, train: Callable[[], Any], slot: Slot, rank: int, port: int) -> None:
    """Be one rank of a trial, as if a launcher had started it."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)  # until training catches them, there is nothing to save
    threading.Thread(target=_stop_when_the_server_dies, daemon=True).start()
    log = os.open(run / LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.environ["OMP_NUM_THREADS"] = str(slot.threads)
    torch.set_num_threads(slot.threads)
    if slot.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
    if slot.ranks > 1:
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(slot.ranks)))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        train()
    except Exception as error:
        is_explained = isinstance(error, TinydsError)
        reason = str(error) if is_explained else f"{type(error).__name__}: {cause_of(error)}."
        Failure(diverged=isinstance(error, Diverged), reason=reason).write(run)
        print(f"error: {reason}" if is_explained else traceback.format_exc(), flush=True)
        os._exit(1)  # an orderly exit would wait for threads that are waiting for other ranks


def _stop_when_the_server_dies() -> None:
    server = multiprocessing.parent_process()
    assert server
    server.join()
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):  # the sweep ended before it gave any orders
        serve(Connection(int(sys.argv[1]), writable=False), Connection(int(sys.argv[2]), readable=False))
    os._exit(0)  # unloading torch would take a second
