"""The objects under a URL that this job has leased. Nothing else writes or deletes an output's own objects.

Only an explicit decision deletes one: `remove` is that decision, and whoever calls it has decided from what the store
holds. Nothing here looks at the cache, so no state of the cache can cost the store an object.
"""

import contextlib
import hashlib
import itertools
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from tinyds.storage.lease import Lease
from tinyds.storage.mirror import UNFINISHED, Mirror
from tinyds.storage.urls import cache_folder

_REQUESTS_AT_ONCE = 64


class DamagedInCache(Exception):
    """A file that was to be uploaded is not the one that was written."""


class OutputKind(ABC):
    """What a kind of output folder holds. A folder is named with its last slash, and the output's own is empty."""

    owned: re.Pattern[str]  # the names that are fetched. No other file in the cache is touched
    deferred: re.Pattern[str] | None = None  # those of them that are fetched only when they are needed
    folders: re.Pattern[str]  # matches the folder at the start of a name, for folders that are uploaded as a whole
    commit_file: str  # the file of such a folder that has the others' checksums. It is uploaded last
    logs: re.Pattern[str] | None = None  # files that are uploaded whenever they have changed
    appended: re.Pattern[str] | None = None  # those of them that only ever grow
    results: tuple[str, ...] = ()  # files that are uploaded, in this order, once the store has the folder below
    results_are_of = ""
    stored_by_others: Mapping[str, str] = {}  # files that are not in the cache, and the object that each is a copy of

    @abstractmethod
    def checksums(self, marker: bytes) -> Mapping[str, str]:
        """The SHA-256 of each file that a commit marker lists. Raises ValueError if it is damaged."""

    @abstractmethod
    def may_replace(self, folder: str) -> bool:
        """Whether a job ever writes this folder a second time."""

    @abstractmethod
    def make_way(self, store: "Store", folder: str) -> None:
        """Move or remove a stored folder, whose new version is whole and about to be uploaded."""

    def prune(self, store: "Store") -> None:  # noqa: B027 (most kinds prune nothing)
        """Remove what the job has decided that it no longer needs."""

    def merge(self, store: "Store", name: str, stored: bytes, local: bytes, is_this_jobs: bool) -> bytes:
        """Choose the content of a stored log or result that differs in the cache, where it may have been damaged.

        `is_this_jobs` says whether the stored version is one that the running job wrote.
        """
        return stored

    def folder_of(self, name: str) -> str | None:
        found = self.folders.match(name)
        return found[0] if found else None


class Store:
    """Wherever a change is cut off, each folder is either whole and committed, or marked as unfinished."""

    def __init__(self, mirror: Mirror, kind: OutputKind, lease: Lease) -> None:
        self._bucket = mirror.bucket
        self._kind = kind
        self._lease = lease
        self._arrived: dict[str, tuple[str, str]] = {}  # the checksum and ETag of each file of an unfinished upload
        self.names = set(filter(kind.owned.fullmatch, mirror.objects))
        self.commit_markers = {  # the content of each whole folder's
            folder: mirror.content_of(name)
            for name in sorted(self.names)
            if (folder := kind.folder_of(name)) is not None and name == folder + kind.commit_file
        }
        marked = (marker.removesuffix(UNFINISHED) for marker in mirror.unfinished_markers)
        # Another run may lie under this one's URL.
        self.unfinished = {folder for folder in marked if kind.owned.fullmatch(folder + kind.commit_file)}
        self.files_uploaded = 0

    def holds(self, folder: str) -> bool:
        return any(name.startswith(folder) for name in self.names)

    def listing(self, folder: str) -> list[str]:
        """The names inside a folder as they are now, with any that somebody has added."""
        return sorted(name for name in self._bucket.at(folder).listing() if name != UNFINISHED)

    def read(self, name: str) -> bytes:
        return self._bucket.read_listed(name)

    def unused(self, wanted: str) -> str:
        """The folder `wanted`, or if that is taken, the first of wanted-2, wanted-3 and so on that is not."""
        candidate, number = wanted, 1
        while self.listing(candidate):
            number += 1
            candidate = f"{wanted.removesuffix('/')}-{number}/"
        return candidate

    def put(self, name: str, file: BinaryIO, size: int, checksum: str | None = None) -> str:
        """Upload a file's first `size` bytes, and return the ETag. With another checksum, it never arrives."""
        hashed = hashlib.sha256()

        def read(length: int) -> bytes:
            self._lease.confirm()
            content = file.read(length)
            hashed.update(content)
            return content

        def before_it_counts() -> None:
            self._lease.confirm()
            if checksum not in (None, hashed.hexdigest()):
                raise DamagedInCache(name)

        file.seek(0)
        etag = self._bucket.upload(name, read, size, before_it_counts)
        self.files_uploaded += 1
        if self._kind.folder_of(name) is None and self._kind.owned.fullmatch(name):
            self.names.add(name)
        return etag

    def put_folder(self, folder: str, files: Mapping[str, BinaryIO], marker: bytes) -> dict[str, str]:
        """Upload a folder that the store does not hold, and return its files' ETags. `files` are by name inside it."""
        checksums = {**self._kind.checksums(marker), self._kind.commit_file: hashlib.sha256(marker).hexdigest()}
        copies = {name: source for name, source in self._kind.stored_by_others.items() if name.startswith(folder)}
        with self._marked_unfinished(folder, [*files, *(name.removeprefix(folder) for name in copies)]):
            self._for_each(lambda name: self._bucket.copy(copies[name], name), copies)
            for name in self._commit_file_last(files):
                checksum = checksums.get(name, "")
                has_arrived = checksum and self._arrived.get(folder + name, ("",))[0] == checksum
                if name == self._kind.commit_file or not has_arrived:
                    size = os.fstat(files[name].fileno()).st_size
                    self._arrived[folder + name] = (
                        checksum,
                        self.put(folder + name, files[name], size, checksum or None),
                    )
        self.names.update(copies, (folder + name for name in files))
        self.commit_markers[folder] = marker
        return {name: self._arrived.pop(folder + name)[1] for name in files}

    def copy(self, name: str, new_name: str) -> None:
        """Copy an object by way of this machine. A store's own copying stops at 5 GB."""
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            path = Path(folder, "object")
            self._bucket.download_listed(name, path)
            with path.open("rb") as file:
                self.put(new_name, file, path.stat().st_size)

    def copy_folder(self, folder: str, new_folder: str, names: Collection[str]) -> None:
        with self._marked_unfinished(new_folder, names):
            for name in self._commit_file_last(names):
                self.copy(folder + name, new_folder + name)

    def remove(self, folder: str, names: Collection[str]) -> None:
        """Delete these files of a folder, and its commit marker."""
        with self._marked_unfinished(folder, names):
            self.commit_markers.pop(folder, None)
            for name in names:
                self.delete(folder + name)

    def delete(self, name: str) -> None:
        self._lease.confirm()
        self._bucket.delete(name)
        self.names.discard(name)
        self._arrived.pop(name, None)

    def delete_all_in(self, folder: str) -> None:
        """Delete a folder of the job's own intermediate files."""
        self._for_each(self._bucket.delete, (folder + name for name in self.listing(folder)))

    def _for_each(self, request: Callable[[str], None], names: Iterable[str]) -> None:
        remaining = iter(names)
        while some := list(itertools.islice(remaining, _REQUESTS_AT_ONCE)):
            self._lease.confirm()
            with ThreadPoolExecutor(len(some), "tinyds-store") as threads:
                list(threads.map(request, some))

    def clear_unfinished(self, folder: str) -> None:
        """Finish a removal that was cut off, or undo such an upload. Its UNFINISHED object lists the files."""
        present = self._bucket.at(folder).listing()
        if self._kind.commit_file in present:  # the change was complete, or had not begun
            if self._kind.folder_of(folder + self._kind.commit_file) == folder:
                self.commit_markers[folder] = self.read(folder + self._kind.commit_file)
                self.names.update(filter(self._kind.owned.fullmatch, (folder + name for name in present)))
        elif UNFINISHED in present:
            self.commit_markers.pop(folder, None)
            for name in present.keys() & self.read(folder + UNFINISHED).decode(errors="replace").splitlines():
                self.delete(folder + name)
        self.delete(folder + UNFINISHED)
        self.unfinished.remove(folder)

    @contextlib.contextmanager
    def _marked_unfinished(self, folder: str, names: Collection[str]) -> Iterator[None]:
        """Mark a folder with the names that are about to change, and delete any commit marker that it has."""
        self._lease.confirm()
        self.unfinished.add(folder)
        self._bucket.write(folder + UNFINISHED, "".join(f"{name}\n" for name in names).encode())
        if folder + self._kind.commit_file in self.names:
            self.delete(folder + self._kind.commit_file)
        yield
        self.delete(folder + UNFINISHED)
        self.unfinished.remove(folder)

    def _commit_file_last(self, names: Collection[str]) -> list[str]:
        return sorted(names, key=lambda name: (name == self._kind.commit_file, name))
