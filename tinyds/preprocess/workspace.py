"""A job's intermediate files, which its tasks pass to one another. Each appears whole, or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from pydantic import BaseModel

from tinyds.core.files import flush_to_disk
from tinyds.storage.bucket import Bucket
from tinyds.storage.urls import StorageUrl, cache_folder

WORKSPACES = ".prep-work"  # inside the output folder
Outcome = TypeVar("Outcome", bound=BaseModel)


class Workspace:
    def __init__(self, out: Path, job: str) -> None:
        self._path = out.absolute() / WORKSPACES / job

    @property
    def path(self) -> Path:
        return self._path

    def __str__(self) -> str:
        return str(self.path.parent)

    def open(self) -> None:
        """Make the folder, or take up this job's own. Any other job's is deleted."""
        self.path.mkdir(parents=True, exist_ok=True)
        for other in set(self.path.parent.iterdir()) - {self.path}:
            shutil.rmtree(other, ignore_errors=True)

    def delete(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)  # a task of a killed prep may still be writing

    def drop_copies(self) -> None:
        """Free what this machine alone holds of the files. On a shared disk, that is nothing."""

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """Two workers may write one file at the same time, if the first was wrongly taken for dead."""
        partial = self.path / f"{name}.{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                yield file
            flush_to_disk(partial)
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def path_of(self, name: str) -> Path:
        return self.path / name

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def save(self, name: str, array: np.ndarray) -> None:
        with self.writing(name) as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(np.ascontiguousarray(array).view(np.uint8).data)  # `np.save` would not say that the disk is full

    def load(self, name: str) -> np.ndarray:
        """Map an array. Only what is read of it takes memory, and only until it is dropped."""
        return np.asarray(np.load(self.path_of(name), mmap_mode="r"))

    def record(self, task: str, outcome: BaseModel) -> None:
        """Mark a task as done, once all its files are written."""
        with self.writing(f"{task}.json") as file:
            file.write(outcome.model_dump_json().encode())

    def recorded(self, task: str, kind: type[Outcome]) -> Outcome | None:
        try:
            return kind.model_validate_json(self.path_of(f"{task}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None


class StoredWorkspace(Workspace):
    """One in a bucket, for machines that share no disk. Each keeps a copy of the files that it writes or reads."""

    def __init__(self, out: StorageUrl, job: str) -> None:
        self.prefix = f"{WORKSPACES}/{job}/"
        self._url = out / self.prefix
        self._attempt = uuid.uuid4().hex

    @property
    def path(self) -> Path:
        folder = cache_folder() / "work" / self._attempt
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def __str__(self) -> str:
        return str(self._url.parent)

    def open(self) -> None:
        """A bucket needs no folder."""

    def delete(self) -> None:
        """The objects stay until the shards have been copied from them. `stored.py` deletes them then."""

    def drop_copies(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        with super().writing(name) as file:
            yield file
        with (self.path / name).open("rb") as file:
            Bucket(self._url).upload(name, file.read, os.fstat(file.fileno()).st_size, lambda: None)

    def path_of(self, name: str) -> Path:
        if not (self.path / name).exists():
            if not self.has(name):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self._url / name))
            with super().writing(name) as file:
                Bucket(self._url).download_listed(name, Path(file.name))
        return self.path / name

    def has(self, name: str) -> bool:
        return Bucket(self._url).head(name) is not None
