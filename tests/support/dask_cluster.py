"""A real Dask cluster on loopback: the commands `dask scheduler` and `dask worker`, each in its own process."""

import contextlib
import os
import subprocess
import sys
import time

from distributed import Client

from support.jobs import TIMEOUT, free_port

_ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder  # where its processes run, which is not where prep does
        port = free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("scheduler", "--port", str(port))
        self.workers = []
        self.client = self.enter_context(Client(self.address, timeout=TIMEOUT, set_as_default=False))

    def _start(self, *arguments, **environment):
        log = self.enter_context((self._folder / "log").open("a"))
        command = [sys.executable, "-m", "dask", *arguments, *_ON_LOOPBACK]
        process = subprocess.Popen(command, cwd=self._folder, env=os.environ | environment, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def add_workers(self, *environments):
        for environment in environments:
            arguments = ("worker", self.address, "--nthreads", "1", "--no-nanny", "--local-directory", ".")
            self.workers.append(self._start(*arguments, **environment))
        deadline = time.monotonic() + TIMEOUT
        while len(self.client.nthreads()) != sum(worker.poll() is None for worker in self.workers):
            assert time.monotonic() < deadline
            time.sleep(0.05)
