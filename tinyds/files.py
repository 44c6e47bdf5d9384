"""Careful file access, shared by packed data, checkpoints and configs."""

import codecs
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from tinyds.errors import UserError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def sniff_encoding(head: bytes) -> str:
    """The codec for a file that begins with `head`. The locale plays no part."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Mostly-Latin text in UTF-16 with no mark has a zero in every other byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def bundled(folder: str) -> Path:
    """One of the checkout's top-level folders (`ds_configs`, `data_prep`), or its copy inside the wheel."""
    package = Path(__file__).parent
    in_wheel = package / "bundled" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder


def inside(folder: Path, name: str) -> Path:
    """The file that a manifest in `folder` names, which may not lead out of the folder, even through a link."""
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
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step: a reader finds the old text or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush_to_disk(partial)
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
