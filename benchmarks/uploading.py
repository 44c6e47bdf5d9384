"""The pause for a save when the run is in object storage, beside a local one: ZeRO-2 on two ranks, moto on loopback."""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import tinyds
from benchmarks.contest import Clock, Contestant, spread, take_turns, workspace
from benchmarks.trainers import Shape, settings
from tinyds.core.console import say, show_table
from tinyds.core.formatting import size
from tinyds.trainer.loop import Loop

_MOMENTS = ("with nothing to upload", "while the checkpoint before is uploading")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks uploading", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--nice", type=int, default=19, help="the server's niceness; use 0 on a busy machine")
    options = parser.parse_args(arguments)
    with workspace() as scratch, _bucket(scratch, options.nice) as url:
        parameters = Shape(options.width, 6, 4, 32_768, 2).save_model(scratch).num_parameters()
        contestants = [Contestant(saves, scratch, out, ranks=2) for out in (f"{url}/run", str(scratch / "run"))]
        stored, local = take_turns(contestants, 1, options.rounds)
    say(f"GPT-2 of {parameters / 1e6:.0f}M parameters, {size(12 * parameters)} a checkpoint")
    rows = []
    for number, moment in enumerate(_MOMENTS):
        ours, theirs = ([max(rank[number] for rank in turn.result) for turn in turns] for turns in (stored, local))
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        rows.append((moment, spread(ours, ".3f"), spread(theirs, ".3f"), spread(ratios)))
    show_table(("the pause", "seconds, stored", "seconds, local", "times as long"), rows)


def saves(clock: Clock, scratch: Path, output_dir: str) -> None:
    """A turn is two steps, each with a save. It ends once all is uploaded, so as not to disturb the other's turn."""
    save, pauses = Loop.save, []

    def timed_save(loop: Loop, *args: Any, **kwargs: Any) -> None:
        started = time.perf_counter()
        save(loop, *args, **kwargs)
        pauses.append(time.perf_counter() - started)
        loop.checkpoints.wait()  # a real run's next save comes long after this one is on disk
        if len(pauses) == len(_MOMENTS):
            loop.checkpoints._storage.wait(loop.engine.world)
            clock.end_turn(list(pauses))
            pauses.clear()

    chosen = settings(scratch, 2, ranks=2, save_steps=1, save_total_limit=1, output_dir=output_dir)
    with mock.patch.object(Loop, "save", timed_save), mock.patch("tinyds.core.console.warn"):
        tinyds.train(chosen | {"data.seq_len": 8}, ds_config="z2")


@contextlib.contextmanager
def _bucket(scratch: Path, niceness: int) -> Iterator[str]:
    """Start an S3 server, point the environment at it alone, and yield a bucket's URL."""
    import boto3
    from botocore.config import Config

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "TINYDS_CACHE": str(scratch / "cache"),
    }
    # A real store runs on other machines, so this one gets only the time that training leaves.
    command = ["nice", f"-n{niceness}", sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with mock.patch.dict(os.environ, environment, clear=True):
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            until_it_is_up = Config(retries={"max_attempts": 12}, region_name="us-east-1")
            boto3.client("s3", config=until_it_is_up).create_bucket(Bucket="bench")
            yield "s3://bench"
        finally:
            server.kill()
            server.wait()
