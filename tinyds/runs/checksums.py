"""checksums.sha256, which lists the files of a checkpoint or a final model as `sha256sum -c` reads them."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from tinyds.core.errors import TinydsError
from tinyds.core.files import inside, sha256_of
from tinyds.storage.mirror import fetch_again, fetch_rest
from tinyds.storage.urls import url_of

CHECKSUMS = "checksums.sha256"
_LINE = re.compile(r"([0-9a-f]{64})  ((?:\w+/)*[^/\\\x00-\x1f]+)\n")


class Damaged(TinydsError):
    """A stored file is missing, or is not what was written."""


def checksums_file(checksums: Mapping[str, str], last: str) -> bytes:
    """The file's content. It ends with the entry `last`, so that a reader can tell if it was cut short."""
    names = sorted(checksums, key=lambda name: (name == last, name))
    return "".join(f"{checksums[name]}  {name}\n" for name in names).encode()


def parse_checksums(content: bytes, last: str) -> dict[str, str]:
    """Raises ValueError if the file is damaged."""
    lines = content.decode("utf-8", "replace").splitlines(keepends=True)
    entries = [match for line in lines if (match := _LINE.fullmatch(line))]
    if not entries or len(entries) < len(lines) or entries[-1][2] != last:
        raise ValueError(f"{CHECKSUMS} is damaged")
    return {entry[2]: entry[1] for entry in entries}


def read_checksums(folder: Path, last: str) -> dict[str, str]:
    try:
        return _read_checksums(folder, last)
    except Damaged:
        if not fetch_again(folder, CHECKSUMS):
            raise
    return _read_checksums(folder, last)


def _read_checksums(folder: Path, last: str) -> dict[str, str]:
    try:
        return parse_checksums(inside(folder, CHECKSUMS).read_bytes(), last)
    except FileNotFoundError:
        raise Damaged(f"{folder / CHECKSUMS} is missing") from None
    except ValueError:
        raise Damaged(f"{folder / CHECKSUMS} is damaged") from None


def fetch_missing(folder: Path, last: str) -> None:
    """If the folder stands for one in object storage, and is not all here, fetch the rest."""
    if url_of(folder):
        with contextlib.suppress(Damaged):
            if all(inside(folder, name).is_file() for name in read_checksums(folder, last)):
                return
        fetch_rest(folder)


def damage_to(folder: Path, name: str, checksum: str) -> str | None:
    """What is wrong with a file. One in object storage is fetched again first, as the fault may be in this copy."""
    problem = _damage_to(folder, name, checksum)
    if problem and fetch_again(folder, name):
        return _damage_to(folder, name, checksum)
    return problem


def _damage_to(folder: Path, name: str, checksum: str) -> str | None:
    if not (path := inside(folder, name)).is_file():
        return f"{path} is missing, though {CHECKSUMS} lists it"
    return None if sha256_of(path) == checksum else f"{path} does not match its entry in {CHECKSUMS}"
