"""Time `tinyds prep --scheduler` on one worker and on two, each held to one core, and measure the client's share.

The cluster is `dask scheduler` and `dask worker` on loopback, started afresh for each timing. The text is that of
`python -m benchmarks dedup`, in 16 files.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.dedup import endless, with_near_copies, write_parts
from benchmarks.loopback import free_port
from benchmarks.prep import installed_source, prep_command, up_to
from tinyds.core.console import show_table

_ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks cluster", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="size of the corpus")
    parser.add_argument("--text", type=Path, help="a text file, with <|endoftext|> between documents")
    parser.add_argument("--rounds", type=int, default=2, help="of each timing; the fastest counts")
    args = parser.parse_args(arguments)
    texts = args.text.read_text("utf-8").split("<|endoftext|>") if args.text else list(up_to(100, installed_source()))

    rows = []
    with tempfile.TemporaryDirectory(prefix="tinyds-bench-") as scratch:
        corpus = Path(scratch, "corpus")
        write_parts(corpus, up_to(args.megabytes, with_near_copies(endless(texts))), 16)
        for flags in ([], ["--dedup=near"]):
            timings = [(workers, *timed(corpus, flags, workers)) for _ in range(args.rounds) for workers in (1, 2)]
            (one, _), (two, client) = (min(each[1:] for each in timings if each[0] == count) for count in (1, 2))
            rows.append((" ".join(["prep", *flags]), f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}", f"{client:.1f}"))
    show_table(("command", "seconds, 1 worker", "2 workers", "times as fast", "the client's CPU seconds"), rows)


def timed(corpus: Path, flags: list[str], workers: int) -> tuple[float, float]:
    """The seconds of one whole command, and the CPU seconds of its own process."""
    with tempfile.TemporaryDirectory(dir=corpus.parent) as out, cluster(workers, corpus.parent) as address:
        started = time.perf_counter()
        command = [*prep_command(corpus, Path(out)), *flags, "--scheduler", address]
        prep = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(prep.pid, 0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed")
        return time.perf_counter() - started, usage.ru_utime + usage.ru_stime


@contextlib.contextmanager
def cluster(workers: int, folder: Path) -> Iterator[str]:
    from distributed import Client

    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:

        def start(*words: str) -> int:
            command = [sys.executable, "-m", "dask", *words, *_ON_LOOPBACK]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
            stack.callback(process.terminate)
            return process.pid

        start("scheduler", "--port", str(port))
        for core in sorted(os.sched_getaffinity(0))[:workers]:
            os.sched_setaffinity(start("worker", address, "--nthreads", "1"), {core})
        with Client(address, timeout=60) as client:
            client.wait_for_workers(workers, timeout=60)
        yield address
