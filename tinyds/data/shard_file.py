"""Reads one shard, and never returns a byte that has not been checked.

A shard is hashed whole before its first read, and again if the file changes. The later shards of a large corpus also
have page checksums, so that a read needs to check only the pages that it touches.
Reads are system calls, because a memory map shows unchecked changes, and kills the process if its file is cut short.
"""

import hashlib
import io
import os
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tinyds.core.errors import UserError, first_line
from tinyds.core.files import inside
from tinyds.data.manifest import Shard

PAGE_CHECKSUMS = ".xxh3"  # the suffix that takes the place of the shard's own
PAGE_BYTES = 1 << 14
WAY_OUT = "Copy the folder again, or run prep with --overwrite."
_CHECKSUM_BYTES = 8


class FileStamp(NamedTuple):
    """What changes whenever a file is written to or replaced."""

    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: io.BufferedReader) -> "FileStamp":
        status = os.fstat(file.fileno())
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def page_checksums(path: Path, sha256: str) -> bytes:
    """The content of a shard's file of page checksums."""
    with path.open("rb") as file:
        pages = iter(partial(file.read, PAGE_BYTES), b"")
        return b"".join(_page_checksum(page, number, sha256) for number, page in enumerate(pages))


def _page_checksum(page: bytes, number: int, sha256: str) -> bytes:
    # The seed ties it to the manifest's entry, so another shard does not pass by bringing its own checksums.
    return xxhash.xxh3_64_digest(page, seed=xxhash.xxh3_64_intdigest(f"{sha256} {number}".encode()))


class ShardFile:
    def __init__(self, folder: Path, shard: Shard, dtype: str) -> None:
        self.path = inside(folder, shard.file)
        self.tokens = shard.tokens
        self.verified: FileStamp | None = None  # the file as it was when it matched its checksum
        self._sha256 = shard.sha256
        self._dtype = np.dtype(dtype)
        self._pages_path = self.path.with_suffix(PAGE_CHECKSUMS)

    @property
    def has_page_checksums(self) -> bool:
        return self._pages_path.is_file()

    def damage(self, hashed: bool = True) -> str | None:
        """What is wrong with the file. Unless it is to be `hashed`, only its size is checked."""
        if not self.path.is_file():
            return f"{self.path} is missing"
        if self.path.stat().st_size < self.tokens * self._dtype.itemsize:
            return f"{self.path} is cut short"
        if not hashed:
            return None
        try:
            with self.path.open("rb") as file:
                stamp = FileStamp.of(file)
                if hashlib.file_digest(file, "sha256").hexdigest() != self._sha256:
                    return f"{self.path} has changed since it was packed"
        except OSError as error:
            return f"{self.path} cannot be read ({error.strerror})"
        self.verified = stamp
        return None

    def verify(self) -> None:
        was_sound = self.verified is not None
        if not (problem := self.damage()):
            return
        if was_sound:
            raise UserError(
                f"{problem}, though it was sound when this job first read it. Put the data back as it was, and run "
                "the same command."
            )
        raise UserError(f"{problem}. {WAY_OUT}")

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop`, or to the shard's end."""
        width = self._dtype.itemsize
        content = self._checked_bytes(self._offset + start * width, self._offset + min(stop, self.tokens) * width)
        return np.frombuffer(content, self._dtype)

    @cached_property
    def _offset(self) -> int:
        """Where the tokens begin, after the .npy header."""
        header = io.BytesIO(self._checked_bytes(0, PAGE_BYTES))
        try:
            is_version_1 = np.lib.format.read_magic(header) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(header)
        except ValueError as error:
            raise UserError(f"cannot read {self.path}: {first_line(error)}. Run prep again.") from error
        is_whole = self.path.stat().st_size >= header.tell() + self.tokens * self._dtype.itemsize
        if shape != (self.tokens,) or dtype != self._dtype or not is_whole:
            raise UserError(f"{self.path} is not the shard that its manifest describes. Run prep again.")
        return header.tell()

    def _checked_bytes(self, start: int, stop: int) -> bytes:
        first_page = start // PAGE_BYTES
        begin = first_page * PAGE_BYTES
        end = -(-stop // PAGE_BYTES) * PAGE_BYTES
        while True:
            try:
                with self.path.open("rb") as file:
                    content = os.pread(file.fileno(), end - begin, begin)
                    stamp = FileStamp.of(file)  # after the read, so that it shows a write during the read
            except OSError as error:
                self.verify()  # which names a file that has gone
                raise UserError(f"cannot read {self.path}: {error.strerror}. Run the same command again.") from error
            is_long_enough = stamp.size >= max(stop, self.tokens * self._dtype.itemsize)
            if stamp == self.verified or (is_long_enough and self._pages_match(content, first_page)):
                return content[start - begin : stop - begin]
            self.verify()

    def _pages_match(self, content: bytes, first_page: int) -> bool:
        """Whether the shard has page checksums, and these pages match them."""
        pages = (content[start : start + PAGE_BYTES] for start in range(0, len(content), PAGE_BYTES))
        found = b"".join(_page_checksum(page, number, self._sha256) for number, page in enumerate(pages, first_page))
        try:
            with self._pages_path.open("rb") as file:
                return os.pread(file.fileno(), len(found), first_page * _CHECKSUM_BYTES) == found
        except OSError:
            return False
