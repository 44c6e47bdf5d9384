"""Opens a file as bytes or as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.core.errors import UserError, first_line, is_disk_full
from tinyds.core.options import option
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE, ReadContext

CHUNK_BYTES = 1 << 20
COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # what json.detect_encoding says of a byte-order mark

# Undecodable bytes become a lone surrogate, which no valid text holds, so that their record can be found and
# skipped. Python's own "surrogateescape" fails on UTF-16.
_BAD_BYTES = "\udcff"
_MARK_BAD_BYTES = "tinyds.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, error.end))


def _open_zstd(file: io.BufferedReader) -> Any:
    import pyarrow

    # The zstandard package, and so fsspec, reads a truncated file without complaint. Arrow's reader raises.
    return pyarrow.CompressedInputStream(file, "zstd")


# By signature rather than by extension, because downloads get misnamed.
_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


def _decompressor(path: Path, file: io.BufferedReader) -> Callable[[io.BufferedReader], Any] | None:
    if path.suffix.lower() == ".bin":  # bare ids may begin with any bytes
        return None
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, file.peek(16)):
            return decompress
    return None


class _ReportingFile(io.FileIO):
    """A file that reports the size of each read, for the progress bar."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: Any) -> int:
        n_bytes = super().readinto(buffer) or 0
        self._advance(n_bytes)
        return n_bytes


@contextmanager
def open_bytes(path: Path, advance: Callable[[int], None] = lambda n_bytes: None) -> Iterator[io.BufferedReader]:
    """Open a file's decompressed content. Its `peek` shows the first CHUNK_BYTES."""
    try:
        file: io.BufferedReader = io.BufferedReader(_ReportingFile(path, advance), CHUNK_BYTES)
        with file:
            decompress = _decompressor(path, file)
            yield io.BufferedReader(decompress(file), CHUNK_BYTES) if decompress else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if is_disk_full(error):  # while the caller wrote a copy
            raise
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"cannot read {path}: {error.strerror}. Check the file and its permissions.") from error
        raise UserError(
            f"{path}: the archive is truncated or damaged ({first_line(error)}). Download or compress it again."
        ) from error


@contextmanager
def uncompressed(path: Path) -> Iterator[Path]:
    """Give `path`, or a temporary decompressed copy of it, for the formats whose readers must seek."""
    with path.open("rb") as file:
        is_compressed = _decompressor(path, file) is not None
    if not is_compressed:
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="tinyds-") as copy:
        with open_bytes(path) as content:
            shutil.copyfileobj(content, copy)
        copy.flush()
        yield Path(copy.name)


@dataclass
class TextFile:
    """An open text file, to be read once, in chunks or in lines. Both have \\n for each line end."""

    path: Path
    head: str  # a copy of its start, from which a reader can tell the layout
    stream: io.TextIOWrapper

    def chunks(self) -> Iterator[str]:
        while chunk := self.stream.read(CHUNK_BYTES):
            while chunk.endswith("\r") and (following := self.stream.read(1)):  # keep a CRLF in one chunk
                chunk += following
            yield _without_crlf(chunk)

    def lines(self, context: ReadContext) -> Iterator[str]:
        """Yield each line with its end. An overlong line is a bad record, and if skipped it comes as a blank one."""
        number = 0
        while line := self.stream.readline(MAX_RECORD_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                context.bad_record(f"{self.path}, line {number:,}", TOO_LARGE, "Split it", len(line))
                while line and not line.endswith("\n"):
                    line = self.stream.readline(CHUNK_BYTES)
                    context.skipped_characters += len(line)
                line = "\n"
            yield _without_crlf(line)


@contextmanager
def open_text(path: Path, content: io.BufferedReader, context: ReadContext, is_table: bool) -> Iterator[TextFile]:
    """Decode the `content` that `open_bytes` gave. An undecodable byte is reported with its line."""
    encoding = _choose_encoding(content.peek(), context.settings.encoding)
    errors = _MARK_BAD_BYTES if context.settings.skip_bad_records else "strict"
    try:
        head = codecs.getincrementaldecoder(encoding)(errors).decode(content.peek())
        if head.count("\0") > len(head) // 4 and not context.settings.encoding:
            raise UserError(
                f"{path} is full of zero bytes. If it is UTF-16, name it, as in {option('encoding')} utf-16-le."
            )
        if encoding.endswith(("-le", "-be")) and not context.settings.encoding:
            context.observer.note(
                f"reading {path} as {encoding}, judging by its first bytes. {option('encoding')} overrides."
            )
        # Universal newlines would also rewrite a stray carriage return inside a document, and so change its ids.
        newline = None if _lines_end_in_cr(head, is_table) else "\n"
        stream = io.TextIOWrapper(content, encoding, errors, newline)
        if head.startswith("\ufeff"):  # a second byte-order mark, from a tool that added one to a file that had one
            stream.read(1)
        head = io.StringIO(head.removeprefix("\ufeff"), newline).read()
        yield TextFile(path, _without_crlf(head), stream)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path}, line {_first_undecodable_line(path, encoding):,}: byte 0x{error.object[error.start]:02x} is not "
            f"valid {encoding.removesuffix('-sig')}. Name the file's encoding, as in {option('encoding')} cp1252, or "
            f"pass {option('skip_bad_records')} to skip and count the documents that hold such bytes."
        ) from None


def _choose_encoding(head: bytes, named: str | None) -> str:
    """Pick the codec. A byte-order mark outranks --encoding, so that one flag serves a folder of mixed files."""
    detected = json.detect_encoding(head)
    if not named or detected in MARKED_ENCODINGS:
        return detected
    codec = codecs.lookup(named).name
    if codec in ("utf-16", "utf-32"):  # these insist on a mark, so the byte order has to be spelt out
        return detected if detected.startswith(codec) else f"{codec}-le"
    return codec


def _lines_end_in_cr(head: str, is_table: bool) -> bool:
    """Whether lines end in a bare carriage return, as on old Macs. A table's cells may hold \\n even so."""
    before_first_lf, lf, _ = head.partition("\n")
    return "\r" in before_first_lf[:-1] and (is_table or not lf)


def _without_crlf(text: str) -> str:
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
