"""Makes a local folder follow the store: drops what is out of date, and fetches what is asked for."""

import contextlib
import filecmp
import fnmatch
import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tinyds.core.errors import TinydsError, UserError
from tinyds.core.files import flush_to_disk
from tinyds.core.locks import locked
from tinyds.storage import stamps
from tinyds.storage.bucket import Bucket, StoredObject
from tinyds.storage.urls import StorageUrl, cache_folder, url_of

# A folder with one of these is uploaded as a whole, and that file goes last.
COMMIT_FILES = ("checksums.sha256", "manifest.json")
# While such a folder is being written or deleted it has this object, which tells that from damage.
UNFINISHED = ".tinyds-partial"
_DOWNLOADS_AT_ONCE = 8
_ANNOUNCED_BYTES = 100e6


class Mirror:
    def __init__(self, url: StorageUrl, path: Path | None = None) -> None:
        """`path` is the local folder, which by default is the URL's copy for reading."""
        self.url = url
        self.path = path or url.copy_path
        self.bucket = Bucket(url)
        self.objects: dict[str, StoredObject] = {}  # as last listed, less those of unfinished folders
        self.unfinished_markers: list[str] = []  # the UNFINISHED objects

    def listed(self) -> "Mirror":
        listing = self.bucket.listing()
        self.unfinished_markers = [name for name in listing if Path(name).name == UNFINISHED]
        folders = [marker.removesuffix(UNFINISHED) for marker in self.unfinished_markers]
        unfinished = tuple(folder for folder in folders if not any(folder + name in listing for name in COMMIT_FILES))
        self.objects = {
            name: each
            for name, each in listing.items()
            if not name.startswith(unfinished) and name not in self.unfinished_markers
        }
        return self

    def drop_stale(self, spare: Callable[[str], bool] = lambda name: False) -> None:
        """Delete each local file that is not a copy of a listed object, unless `spare` says to keep it."""
        with _locked(cache_folder()):
            if self.path.is_file():
                self.path.unlink()
            for name in files_in(self.path):
                if not (self.has_copy_of(name) or spare(name)):
                    (self.path / name).unlink()
                    stamps.forget(self.path / name)
            remove_empty_folders(self.path)

    def has_copy_of(self, name: str) -> bool:
        return name in self.objects and stamps.is_copy_of(self.path / name, self.objects[name].etag)

    def content_of(self, name: str) -> bytes:
        """The content of a small listed object."""
        return (self.path / name).read_bytes() if self.has_copy_of(name) else self.bucket.read_listed(name)

    def begins_with_local_file(self, name: str) -> bool:
        """Whether the object is the local file of that name, or a longer version of it."""
        path = self.path / name
        if name not in self.objects or path.stat().st_size > self.objects[name].size:
            return False
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            stored = Path(folder, "object")
            self.bucket.download_listed(name, stored)
            os.truncate(stored, path.stat().st_size)
            return filecmp.cmp(stored, path, shallow=False)

    def note_uploaded(self, name: str, size: int, etag: str) -> None:
        self.objects[name] = StoredObject(size, etag, version=None, modified=datetime.now(UTC))

    def fetch(self, names: Iterable[str], on_arrival: Callable[[str], None] = lambda name: None) -> None:
        """Download the listed objects that are not here. Processes that share the cache download each only once."""
        absent = [name for name in names if name in self.objects and not (self.path / name).is_file()]
        if not absent:
            return
        self._make_room(sum(self.objects[name].size for name in absent))

        def fetch_one(name: str) -> None:
            if self._download(name):
                on_arrival(name)

        threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "tinyds-download")
        try:
            for _ in threads.map(fetch_one, absent):
                pass
        finally:
            threads.shutdown(cancel_futures=True)

    def make_stand_ins(self, names: Iterable[str]) -> None:
        """Make a file of each object's name and size, which takes no room. `with_content` fetches the real one."""
        with _locked(cache_folder()):
            for name in names:
                path = self.path / name
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.truncate(self.objects[name].size)
                stamps.record(path, self.objects[name].etag, path.stat())

    def _make_room(self, needed: int) -> None:
        cache = cache_folder()
        cache.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(cache).free):
            raise TinydsError(
                f"fetching {self.url} needs {needed / 1e9:,.1f} GB of disk, and {cache} has {free / 1e9:,.1f} GB "
                "free. Free some, or set TINYDS_CACHE to a folder on a larger disk."
            )
        if needed >= _ANNOUNCED_BYTES and os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"Fetching {needed / 1e9:,.1f} GB of {self.url} into {cache}.", file=sys.stderr, flush=True)

    def fetch_again(self, name: str) -> bool:
        """Download an object over its local copy, if the store has it. Returns whether it does."""
        return name in self.objects and self._download(name, over_a_copy=True)

    def _download(self, name: str, over_a_copy: bool = False) -> bool:
        path = self.path / name
        partial = stamps.side_file(path, ".partial")
        with _locked(path):
            if path.is_file() and not over_a_copy:  # another process was quicker
                return False
            try:
                etag = self.bucket.download(name, partial)
                if etag is None:  # it was deleted since the listing, and whoever needs it will say so
                    return False
                flush_to_disk(partial)
                with _locked(cache_folder()):
                    for former_object in filter(Path.is_file, path.parents):
                        former_object.unlink()
                    path.parent.mkdir(parents=True, exist_ok=True)
                    partial.replace(path)
                    stamps.record(path, etag, path.stat())
            finally:
                partial.unlink(missing_ok=True)
        return True


def files_in(folder: Path) -> Collection[str]:
    return {str(Path(parent, name).relative_to(folder)) for parent, _, names in os.walk(folder) for name in names}


def remove_empty_folders(tree: Path) -> None:
    for folder, _, _ in os.walk(tree, topdown=False):
        with contextlib.suppress(OSError):  # it is not empty
            Path(folder).rmdir()


def fetch_again(folder: Path, name: str) -> bool:
    """Replace a file of a folder in the cache with the store's version. Returns whether there is one."""
    url = url_of(folder)
    return bool(url and Mirror(url, folder).listed().fetch_again(name))


def fetch_rest(folder: Path) -> None:
    """Fetch whatever a folder in the cache still lacks. A folder anywhere else is left as it is."""
    if url := url_of(folder):
        mirror = Mirror(url, folder).listed()
        mirror.fetch(mirror.objects)


def fetch_file(url: StorageUrl) -> Path | None:
    """The local copy of one object, or None if there is no such object."""
    parent = Mirror(url.parent)
    found = parent.bucket.head(url.name) if url.key else None
    path = url.copy_path
    if found and path.is_dir():
        Mirror(url).drop_stale()
    with _locked(cache_folder()):
        if path.is_file() and not (found and stamps.is_copy_of(path, found.etag)):
            path.unlink()
    if found:
        parent.objects[url.name] = found
        parent.fetch([url.name])
    return path if path.is_file() else None


def with_content(path: Path) -> Path:
    """The path itself, or if it is a stand-in, a copy of its object."""
    url = url_of(path)
    if url is None or path != url.listing_path:
        return path
    return fetch_file(url) or url.copy_path  # whoever opens that says that it is gone


def fetch_matching(url: StorageUrl, as_stand_ins: bool = False) -> str:
    """Fetch an object, a folder, or whatever a glob matches. Returns the local path or glob that stands for it."""

    def mirror_of(folder: StorageUrl) -> Mirror:
        return Mirror(folder, folder.listing_path if as_stand_ins else None)

    if not as_stand_ins and (path := fetch_file(url)):
        return str(path)
    if as_stand_ins and url.key and (found := Bucket(url.parent).head(url.name)):
        mirror_of(url).drop_stale()
        parent = mirror_of(url.parent)
        parent.objects[url.name] = found
        parent.make_stand_ins([url.name])
        return str(url.listing_path)

    mirror = mirror_of(url).listed()
    pattern: list[str] = []
    while not mirror.objects and re.search(r"[*?[]", url.key):
        url, pattern = url.parent, [url.name, *pattern]
    if pattern:
        mirror = mirror_of(url).listed()
    names = [name for name in mirror.objects if _starts_like(name.split("/"), pattern)]
    if not names:
        raise UserError(f"no object or folder matches {url / '/'.join(pattern)}. Check the URL.")
    mirror.drop_stale()
    if as_stand_ins:
        mirror.make_stand_ins(names)
    else:
        mirror.fetch(names)
    return "/".join([glob.escape(str(mirror.path)), *pattern]) if pattern else str(mirror.path)


def _starts_like(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path, or a folder above it, matches a glob."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_starts_like(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], pattern[0]) and _starts_like(parts[1:], pattern[1:])


def _locked(path: Path) -> Any:
    return locked(stamps.side_file(path, ".lock"), wait=True)
