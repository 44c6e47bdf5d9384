"""Starts real ranks quickly: they are forked from a server that has already imported the slow libraries."""

import functools
import multiprocessing.forkserver
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
TIMEOUT = 180

_context = multiprocessing.get_context("forkserver")


@functools.cache
def _start_server():
    on_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") != ""  # importing DeepSpeed starts CUDA, which a fork breaks
    _context.set_forkserver_preload(["tinyds.trainer.session" if on_gpu else "support.preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # which it is not given otherwise
        multiprocessing.forkserver.ensure_running()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(arguments, environment, log, faults, folder):
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    import torch

    from tinyds.cli import main

    # torch replaces its pool of threads at the first such call after a fork. Two threads that make it at once crash.
    torch.set_num_threads(1)
    for fault in faults:
        fault.install(int(environment.get("RANK", 0)))
    sys.exit(main(arguments))


class Job:
    """`tinyds ARGUMENTS` on some ranks. `folders` gives each its working folder."""

    def __init__(self, *arguments, ranks=1, faults=(), environment=None, folders=None, nodes=1):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        _start_server()
        port, per_node = free_port(), ranks // nodes
        self.processes = []
        for rank in range(ranks):
            launcher = {"RANK": rank, "LOCAL_RANK": rank % per_node, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": per_node}
            launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables = {
                name: str(value) for name, value in ((launcher if ranks > 1 else {}) | (environment or {})).items()
            }
            folder = folders[rank] if folders else Path.cwd()
            words = [str(word) for word in arguments]
            self.processes.append(
                _context.Process(target=_rank, args=(words, variables, self._log.name, faults, folder))
            )
            self.processes[-1].start()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait(self):
        deadline = time.monotonic() + TIMEOUT
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        self.statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        assert None not in self.statuses, f"a rank hung:\n{self.output}"
        return self

    def succeed(self):
        assert set(self.wait().statuses) == {0}, self.output
        return self

    def fail(self, status, *phrases):
        """With one message that has all the phrases, and no traceback."""
        assert set(self.wait().statuses) == {status}, self.output
        assert ("\n" + self.output).count("\nerror: ") == 1 and "Traceback" not in self.output, self.output
        assert all(phrase in self.output for phrase in phrases), self.output
        return self


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
