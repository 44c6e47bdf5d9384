"""The sweep's end of the pipes to the process that runs its trials (see server.py)."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from tinyds.core.errors import TinydsError

if TYPE_CHECKING:  # it imports torch, and the server is started before that slow import
    from tinyds.sweeps.slots import Slot

_POLL_SECONDS = 0.2


class TrialRunner:
    """Runs trials side by side. Make it early, so that the server does its imports while the trials are planned."""

    def __init__(self) -> None:
        their_orders, self._orders = multiprocessing.Pipe(duplex=False)
        self._news, their_news = multiprocessing.Pipe(duplex=False)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        pipes = [their_orders.fileno(), their_news.fileno()]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or a library that asks whether there is a GPU would start CUDA
        }
        environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "tinyds.sweeps.server", *map(str, pipes)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=pipes,
            env=environment,
        )
        their_orders.close()
        their_news.close()

    def run(
        self,
        trials: Sequence[tuple[Path, Callable[[], Any]]],
        slots: Sequence["Slot"],
        modules: Sequence[str],
        should_stop: Callable[[], bool],
    ) -> Iterator[tuple[str, Path | None]]:
        """Run each trial's function in a process of its own, after importing `modules` once for all.

        Yields ("started", run) and ("ended", run), and ("waiting", None) in between.
        """
        with contextlib.suppress(BrokenPipeError, EOFError):  # either means that the server has ended
            self._orders.send((modules, list(slots), list(trials)))
            while True:
                if should_stop():
                    self._orders.close()
                yield self._news.recv() if self._news.poll(_POLL_SECONDS) else ("waiting", None)
        if self._server.wait() and not should_stop():
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
            raise TinydsError(f"the process that starts trials died. Run the same command to resume.\n{output}".strip())

    def close(self) -> None:
        """End the server, and any trial that is still running."""
        if self._server.poll() is None:
            self._orders.close()
            processes = psutil.Process(self._server.pid).children(recursive=True)
            self._server.kill()
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._server.wait()
        for file in (self._orders, self._news, self._output):
            file.close()
