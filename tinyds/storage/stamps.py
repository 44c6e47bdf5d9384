"""Remembers, for each file in the cache, which version of its object it was when it was fetched or uploaded."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from tinyds.storage.urls import cache_folder


def side_file(path: Path, suffix: str) -> Path:
    """A file that belongs to a path in the cache, and lies outside every mirror."""
    folder = cache_folder() / "stamps"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}{suffix}"


def record(path: Path, etag: str, status: os.stat_result) -> None:
    """Note that the file, as `status` describes it, is the object with this ETag."""
    with contextlib.suppress(OSError):  # a file with no stamp is only fetched or compared again
        side_file(path, ".json").write_text(json.dumps([_bare(etag), *_identity(status)]))


def forget(path: Path) -> None:
    side_file(path, ".json").unlink(missing_ok=True)


def recorded_etag(path: Path) -> str | None:
    """The ETag of the object that a file is a copy of. None if it is missing, new, or has changed since."""
    try:
        etag, *identity = json.loads(side_file(path, ".json").read_bytes())
        return etag if identity == _identity(path.stat()) else None
    except (OSError, ValueError):
        return None


def is_copy_of(path: Path, etag: str) -> bool:
    return recorded_etag(path) == _bare(etag)


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _bare(etag: str) -> str:
    return etag.strip('"')  # some stores quote it in a header, and not in a listing
