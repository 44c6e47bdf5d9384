"""Brings a checkpoint's files to rank 0, from the nodes that do not share its disk."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from tinyds.core.files import flush_to_disk
from tinyds.runtime.distributed import World

_CHUNK_BYTES = 16 * 2**20


def bring_to_leader(folder: Path, names_by_rank: Sequence[Collection[str]], world: World) -> None:
    """Move each rank's files into rank 0's `folder`, unless they are there already. Every rank must call this."""
    written = [(rank, name) for rank, names in enumerate(names_by_rank) for name in names]
    lacking = world.on_leader(lambda: [(rank, name) for rank, name in written if not (folder / name).exists()])
    if not lacking:
        return

    def take_part() -> None:
        failures = []
        for rank, name in lacking:  # all of them even after a failure, or the other side would wait for ever
            try:
                if world.leads:
                    _receive(folder / name, rank, world)
                elif world.rank == rank:
                    _send(folder / name, world)
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    world.on_each(take_part)
    if not world.leads and any(rank == world.rank for rank, _ in lacking):
        with contextlib.suppress(OSError):  # another rank of this node has removed it
            folder.rmdir()


def _send(path: Path, world: World) -> None:
    """Send a file in chunks, each after its length, and then a length of 0. The file is deleted."""
    chunk = torch.empty(_CHUNK_BYTES, dtype=torch.uint8)
    try:
        with path.open("rb") as file:
            while length := file.readinto(chunk.numpy().data):
                dist.send(torch.tensor(length), 0, world.control)
                dist.send(chunk[:length], 0, world.control)
    finally:
        dist.send(torch.tensor(0), 0, world.control)
        path.unlink(missing_ok=True)


def _receive(path: Path, rank: int, world: World) -> None:
    chunks = _chunks_from(rank, world)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(chunks)
        flush_to_disk(path)
    finally:
        for _ in chunks:
            pass


def _chunks_from(rank: int, world: World) -> Iterator[memoryview]:
    length, chunk = torch.tensor(0), torch.empty(_CHUNK_BYTES, dtype=torch.uint8)
    while True:
        dist.recv(length, rank, world.control)
        if not length:
            return
        dist.recv(chunk[: int(length)], rank, world.control)
        yield chunk.numpy().data[: int(length)]
