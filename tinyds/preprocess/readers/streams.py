"""Opens a file as bytes or as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import io
import json
import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xopen import xopen

from tinyds.core.errors import UserError, first_line
from tinyds.core.options import option
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE, Place, ReadContext
from tinyds.storage.mirror import with_content

CHUNK_BYTES = 1 << 20
COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # what json.detect_encoding says of a byte-order mark
_ZIP_PDF_OFFICE_OR_TAR = re.compile(rb"PK\x03\x04|%PDF-\d|\xd0\xcf\x11\xe0|.{257}ustar[\x00 ]", re.DOTALL)

# Undecodable bytes become a lone surrogate, which no valid text holds, so that their record can be found and
# skipped. Python's own "surrogateescape" fails on UTF-16.
_BAD_BYTES = "\udcff"
_MARK_BAD_BYTES = "tinyds.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, error.end))


class _Content(io.RawIOBase):
    """A file's decompressed content. It reports its progress through the file, and names the file in any error."""

    def __init__(self, path: Path, file: io.BufferedReader, advance: Callable[[int], None]) -> None:
        self._path = path
        self._file = file
        self._advance = advance
        # Given no name, xopen goes by the first bytes, as downloads get misnamed. It does not know those of pzstd.
        is_zstd = file.peek(4).startswith(b"\x50\x2a\x4d\x18")
        self._content = xopen(file, "rb", threads=0, format="zst" if is_zstd else None)
        if isinstance(self._content, bz2.BZ2File | lzma.LZMAFile):
            # These take a later stream that begins with damage for trailing garbage, and end there without a word.
            self._content._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            n_bytes = self._content.readinto(buffer)  # type: ignore[attr-defined]
        except Exception as error:  # each decompressor has errors of its own
            if isinstance(error, OSError) and error.errno:
                raise _unreadable(self._path, error) from error
            raise UserError(
                f"{self._path}: the archive is truncated or damaged ({first_line(error)}). Download or compress it "
                "again."
            ) from error
        self._advance(self._file.tell() - self._position)
        self._position = self._file.tell()
        return n_bytes


def _unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot read {path}: {error.strerror}. Check the file and its permissions.")


@contextmanager
def open_bytes(path: Path, advance: Callable[[int], None] = lambda n_bytes: None) -> Iterator[io.BufferedReader]:
    """Open a file's decompressed content. Its `peek` shows the first CHUNK_BYTES."""
    try:
        file: io.BufferedReader = io.BufferedReader(io.FileIO(with_content(path)))
    except OSError as error:
        raise _unreadable(path, error) from error
    with file:
        yield io.BufferedReader(_Content(path, file, advance), CHUNK_BYTES)


@contextmanager
def uncompressed(path: Path) -> Iterator[Path]:
    """Give `path`, or a temporary decompressed copy of it, for the formats whose readers must seek."""
    if path.suffix.lower() not in COMPRESSED_SUFFIXES:  # by its name, since bare ids may begin with any bytes
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="tinyds-") as copy:
        with open_bytes(path) as content:
            shutil.copyfileobj(content, copy)
        copy.flush()
        yield Path(copy.name)


def is_container(head: bytes) -> bool:
    """Whether a file that begins with `head` is an archive, a PDF or an office document."""
    return bool(_ZIP_PDF_OFFICE_OR_TAR.match(head))


def is_binary(head: bytes) -> bool:
    """Whether a file of unknown format that begins with `head` is something other than text."""
    return is_container(head) or (b"\0" in head[:4096] and json.detect_encoding(head) not in _MARKED_ENCODINGS)


def refuse_other_than_data(path: Path, head: bytes, way_out: str) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if is_container(head):
        raise UserError(f"{path} is an archive or a document, and is not text or ids. {way_out}.")


@dataclass
class TextFile:
    """An open text file, to be read once, in chunks or in lines."""

    path: Path
    head: str  # a copy of its start, from which a reader can tell the layout
    stream: io.TextIOWrapper

    def chunks(self) -> Iterator[str]:
        """Yield the text, with \\n for each line end."""
        while chunk := self.stream.read(CHUNK_BYTES):
            while chunk.endswith("\r") and (following := self.stream.read(1)):  # keep a CRLF in one chunk
                chunk += following
            yield without_crlf(chunk)

    def lines(self, context: ReadContext) -> Iterator[str]:
        """Yield each line with its end. An overlong line is a bad record, and if skipped it comes as a blank one."""
        number = 0
        while line := self.stream.readline(MAX_RECORD_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                context.bad_record(Place(str(self.path), "line", number), TOO_LARGE, "Split it", len(line))
                while line and not line.endswith("\n"):
                    line = self.stream.readline(CHUNK_BYTES)
                    context.cursor.skipped_characters += len(line)
                line = "\n"
            yield line


@contextmanager
def open_text(path: Path, content: io.BufferedReader, context: ReadContext, newline: str = "\n") -> Iterator[TextFile]:
    """Decode the `content` that `open_bytes` gave. `newline` is as for `open`.

    Universal newlines are no default, as they would rewrite a stray carriage return in a document and change its ids.
    """
    encoding: str = json.detect_encoding(content.peek())
    if encoding not in _MARKED_ENCODINGS:  # a mark outranks --encoding, so that one flag serves a folder of mixed files
        encoding = context.settings.encoding or "utf-8"
    errors = _MARK_BAD_BYTES if context.settings.skip_bad_records else "strict"
    try:
        head = codecs.getincrementaldecoder(encoding)(_MARK_BAD_BYTES).decode(content.peek())
        if head.count("\0") > len(head) // 4:
            raise UnicodeError("it is full of zero bytes")
        is_from_an_old_mac = "\r" in head[:-1] and "\n" not in head
        stream = io.TextIOWrapper(content, encoding, errors, None if is_from_an_old_mac else newline)
        if head.startswith("\ufeff"):  # a second byte-order mark, from a tool that added one to a file that had one
            stream.read(1)
        yield TextFile(path, head.removeprefix("\ufeff"), stream)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path}, line {_first_undecodable_line(path, encoding):,}: byte 0x{error.object[error.start]:02x} is not "
            f"valid {encoding.removesuffix('-sig')}. Name the file's encoding, as in {option('encoding')} cp1252, or "
            f"pass {option('skip_bad_records')} to skip and count the documents that hold such bytes."
        ) from None
    except UnicodeError as error:
        raise UserError(
            f"{path} cannot be read as {encoding}: {error}. If it is UTF-16 with no byte-order mark, pass "
            f"{option('encoding')} utf-16-le or utf-16-be."
        ) from None


def without_crlf(text: str) -> str:
    if "\r" not in text:
        return text
    # Twice, because Windows programs that write CRLF to a file in text mode leave \r\r\n.
    return text.replace("\r\n", "\n").replace("\r\n", "\n")


def _first_undecodable_line(path: Path, encoding: str) -> int:
    """Read the file again to find the line, since a UnicodeDecodeError knows only the block that it was in."""
    line = 1
    with open_bytes(path) as content, io.TextIOWrapper(content, encoding, _MARK_BAD_BYTES) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            decoded, bad_bytes, _ = chunk.partition(_BAD_BYTES)
            line += decoded.count("\n")
            if bad_bytes:
                break
    return line
