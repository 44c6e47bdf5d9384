"""Splits plain text into documents, without ever holding a long one whole."""

import itertools
import re
from collections.abc import Iterable, Iterator

from tinyds.core.errors import UserError
from tinyds.core.formatting import is_unicode
from tinyds.core.options import option
from tinyds.preprocess.documents import PART_LENGTH, Document, Documents, Place, ReadContext
from tinyds.preprocess.readers.streams import TextFile

# None of these consumes the line end after it, so a match is final wherever the buffer happens to stop.
_SEPARATORS = {
    None: r"\n<\|endoftext\|>[ \t]*(?=\n)",
    "line": r"\n",
    "blank-line": r"\n[ \t\n]*(?=\n)",
}
_ESCAPE = re.compile(r"\\(?:[nt]|f(?![a-z])|0[0-7]{0,2}|x[0-9a-fA-F]{2})")  # \frac is no form feed


def read_text(file: TextFile, context: ReadContext) -> Documents:
    context.cursor.seen.add("text file")
    name = str(file.path)
    first = True
    keep = True
    for text, last, line in _split(file.chunks(), context):
        if first:
            place = Place(name, "line", line)
            may_have_text_later = text.isspace() and not last
            keep = may_have_text_later or context.is_usable(text, place)
        elif keep and not is_unicode(text):
            raise UserError(
                f"{place}: undecodable bytes, too far into a long document for it to be skipped. Name the file's "
                f"encoding with {option('encoding')}, or make shorter documents with {option('separator')}."
            )
        if keep:
            yield Document(text, place, fields={}, first=first, last=last)
        elif not first:
            context.cursor.skipped_characters += len(text)
        first = last


def _split(chunks: Iterable[str], context: ReadContext) -> Iterator[tuple[str, bool, int]]:
    """Yield text, whether its document ends there, and the line on which it starts.

    A file that is one document keeps its outer line breaks.
    """
    separator = context.settings.separator
    pattern = re.compile(f"({_SEPARATORS.get(separator) or re.escape(unescape(separator or ''))})")
    seen_separator = False
    mid_document = False  # part of the current document has been yielded already

    # A line break is added at each end of the file, so that its first and last lines look like any other.
    buffer = "\n"
    line = 0  # on which the buffer starts
    for chunk in itertools.chain(chunks, ["\n"]):
        *pieces, buffer = pattern.split(buffer + chunk)
        if pieces:
            context.cursor.seen.add("separator")
        for document, divider in zip(pieces[::2], pieces[1::2], strict=True):
            text = document.rstrip("\n") if mid_document else document.strip("\n")
            # Nothing between two separators is an empty document, to be counted. A mere blank line is not.
            counts_if_empty = seen_separator and separator != "line"
            if text or mid_document or counts_if_empty:
                yield text, True, line + _leading_breaks(document)
            line += document.count("\n") + divider.count("\n")
            seen_separator = True
            mid_document = False

        strips_line_breaks = separator is not None or seen_separator
        if strips_line_breaks and not mid_document and buffer.startswith("\n\n"):
            line += _leading_breaks(buffer) - 1
            buffer = "\n" + buffer.lstrip("\n")
        while len(buffer) > 2 * PART_LENGTH:
            if not mid_document and buffer.startswith("\n"):
                buffer = buffer[1:]
                line += 1
            yield buffer[:PART_LENGTH], False, line
            line += buffer.count("\n", 0, PART_LENGTH)
            buffer = buffer[PART_LENGTH:]
            mid_document = True

    if separator is None and not seen_separator:
        text = buffer if mid_document else buffer[1:]
        yield text[:-1], True, 1  # without the line breaks that were added
    elif mid_document:
        yield buffer.rstrip("\n"), True, line
    elif buffer.strip("\n"):
        yield buffer.strip("\n"), True, line + _leading_breaks(buffer)


def _leading_breaks(text: str) -> int:
    return len(text) - len(text.lstrip("\n"))


def unescape(separator: str) -> str:
    """Turn a typed \\n, \\t, \\f, \\0 or \\x1e into the real character, which is hard to type in a shell."""
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), separator)
