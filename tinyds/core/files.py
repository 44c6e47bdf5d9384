"""File helpers that packed data, checkpoints and configs share: safe paths, checksums and atomic writes."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinyds.core.errors import UserError
from tinyds.core.heartbeat import heartbeat

_SLOWEST_DISK_BYTES_PER_SECOND = 2e6


def bundled(folder: str) -> Path:
    """Find one of the checkout's top-level folders (`ds_configs`, `data_prep`), or its copy inside the wheel."""
    package = Path(__file__).parents[1]
    in_wheel = package / "bundled" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


def inside(folder: Path, name: str) -> Path:
    """Join a name from a manifest to its `folder`, refusing one that leads out of it, even through a link."""
    path = folder / name
    if "\0" in name or not path.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{folder} names {name!r}, which leads out of it. Put the real file inside the folder.")
    return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # The kernel shows nothing of a flush's progress.
        with heartbeat.grace_period("flushing a file", os.fstat(descriptor).st_size / _SLOWEST_DISK_BYTES_PER_SECOND):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write `path` atomically: a reader finds the old text or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush_to_disk(partial)
    partial.replace(path)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files by their relative paths, and make them survive a power cut."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        flush_to_disk(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Write strict JSON. That has no NaN or infinity, so those become null."""
    return json.dumps(_finite(value), indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def unused_path(wanted: str | Path) -> Path:
    """`wanted`, or if that is taken, the first of wanted-2, wanted-3 and so on that is not."""
    candidate = Path(wanted)
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = Path(f"{wanted}-{number}")
    return candidate
