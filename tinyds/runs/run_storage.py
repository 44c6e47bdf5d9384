"""Where a run is kept: in its run folder, or in object storage with that folder as its mirror."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from tinyds import migrations
from tinyds.core import console
from tinyds.core.files import flush_to_disk
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.directory import SAVED_MARKER, Retention
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.stored import RunOutput, fetch_states
from tinyds.runtime.distributed import World
from tinyds.storage.output import StoredOutput
from tinyds.storage.urls import StorageUrl, is_storage_url

_CHUNK_BYTES = 16 * 2**20


class RunStorage:
    """A run folder on a disk that all ranks share. Once a file is written there, nothing is left to do."""

    def claimed(self, folder: RunFolder, world: World) -> contextlib.AbstractContextManager[None]:
        return folder.claimed(world)

    def collect(self, folder: Path, names_by_rank: Sequence[Collection[str]], world: World) -> None:
        """Give rank 0 the files that the ranks have written in `folder`."""

    def keep(self, folder: Path, retention: Retention) -> None:
        """Say that there is a new checkpoint or final model, and which checkpoints the run still needs."""

    def set_aside(self, checkpoint: Checkpoint) -> Path:
        """Rename a damaged checkpoint, on rank 0."""
        return checkpoint.set_aside()

    def has_saved(self, folder: RunFolder) -> bool:
        """Whether the run has ever had a checkpoint, on rank 0."""
        is_marked = folder.checkpoints.saved_marker.exists()
        return is_marked or migrations.has_saved_without_marker(folder.ending, folder.metrics)

    def forget_saves(self, folder: RunFolder) -> None:
        folder.ending.unlink(missing_ok=True)
        folder.checkpoints.saved_marker.unlink(missing_ok=True)

    def wait(self, world: World) -> None:
        """Wait until all that was written is safe. If that cannot be, every rank raises the same error."""

    @property
    def has_failed(self) -> bool:
        return False


class MirroredRunStorage(RunStorage):
    """A URL. Rank 0 alone has the whole run folder, holds the lease and uploads. Other ranks have no `output`."""

    def __init__(self, output: StoredOutput | None, kind: RunOutput) -> None:
        self._output = output
        self._kind = kind

    @contextlib.contextmanager
    def claimed(self, folder: RunFolder, world: World) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            world.on_leader(lambda: stack.enter_context(folder.claimed(World())))
            yield

    def collect(self, folder: Path, names_by_rank: Sequence[Collection[str]], world: World) -> None:
        bring_to_leader(folder, names_by_rank, world)

    def keep(self, folder: Path, retention: Retention) -> None:
        if self._output:
            self._kind.retention = retention
            self._output.upload_soon(f"{folder.relative_to(self._output.path)}/")

    def set_aside(self, checkpoint: Checkpoint) -> Path:
        assert self._output
        name = checkpoint.path.relative_to(self._output.path)
        with self._output.store() as store:
            names = store.listing(f"{name}/")
            if names:
                store.copy_folder(f"{name}/", store.unused(f"{name}.damaged/"), names)
                store.remove(f"{name}/", names)
            return checkpoint.set_aside()

    def has_saved(self, folder: RunFolder) -> bool:
        assert self._output
        return folder.metrics.exists() and SAVED_MARKER in self._output.mirror.objects

    def forget_saves(self, folder: RunFolder) -> None:
        assert self._output
        with self._output.store() as store:
            store.delete(SAVED_MARKER)

    def wait(self, world: World) -> None:
        world.on_leader(lambda: self._output.wait() if self._output else None)

    @property
    def has_failed(self) -> bool:
        return bool(self._output and self._output.has_failed)


@contextlib.contextmanager
def storage_of(output_dir: str, allow: Iterable[str], world: World) -> Iterator[RunStorage]:
    """For a URL, take its lease, and give each node what the store has of the run so far."""
    if not is_storage_url(output_dir):
        yield RunStorage()
        return
    url, folder = StorageUrl.parse(output_dir), RunFolder(output_dir)
    kind = RunOutput()
    output = StoredOutput(url, kind, console.say, console.warn)
    stop = folder.stop_file.name
    in_use = (
        f"another job is training in {url}. Stop it (upload an empty object as {url / stop}), or choose another "
        "training.output_dir."
    )

    def take_stop_object() -> None:
        if folder.path.is_dir() and output.mirror.bucket.head(stop):
            folder.stop_file.touch()
            output.mirror.bucket.delete(stop)

    def lead() -> str | None:
        stack.enter_context(output.opened(in_use, allow, on_renewal=take_stop_object))
        folder.stop_file.unlink(missing_ok=True)  # it was meant for an earlier job
        take_stop_object()
        if output.has_uploaded_a_folder:  # for the last job, which could not prune the store either
            kind.retention = folder.retention()
        return output.owner()

    with contextlib.ExitStack() as stack:
        token = world.on_leader(lead)
        world.on_each(lambda: None if output.owner() == token else fetch_states(url, folder.path))
        yield MirroredRunStorage(output if world.leads else None, kind)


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
