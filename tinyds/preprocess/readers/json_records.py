"""Reads JSON lines, JSON arrays, and indented objects one after another, a record at a time."""

from collections.abc import Iterator

from tinyds.preprocess.documents import ReadContext
from tinyds.preprocess.readers.json_scanner import (
    DECODER,
    NOT_BLANK,
    TOO_DEEP,
    JsonScanner,
    NumberedValue,
    describe_error,
    is_too_deep,
)
from tinyds.preprocess.readers.json_wrapper import unwrapped_values
from tinyds.preprocess.readers.records import NumberedRecord
from tinyds.preprocess.readers.streams import TextFile


def json_records(file: TextFile, kind: str, context: ReadContext) -> Iterator[NumberedRecord]:
    """Yield each record with its line. A bare string becomes a record with only a text field."""
    path = file.path
    if _has_one_value_a_line(file.head, kind):
        values = _line_values(file, context)
    else:
        values = unwrapped_values(JsonScanner(file), context)
    for line, value in values:
        if isinstance(value, str | None):
            yield line, {context.settings.text_column or "text": value}
        elif not isinstance(value, dict):
            context.bad_record(f"{path}, line {line:,}", f"a {type(value).__name__} in place of an object or a string")
        elif is_too_deep(value):
            context.bad_record(f"{path}, line {line:,}", TOO_DEEP)
        else:
            yield line, value


def _has_one_value_a_line(head: str, kind: str) -> bool:
    """Tell JSON lines by their content, since C4 and others name them `.json`."""
    first, _, rest = head.strip().partition("\n")
    first = first.rstrip()
    if first.startswith("["):
        return False
    if kind == "jsonl":
        return first != "{"
    return first.endswith("}") and bool(rest)


def _line_values(file: TextFile, context: ReadContext) -> Iterator[NumberedValue]:
    for number, line in enumerate(file.lines(context), 1):
        if not NOT_BLANK.search(line):
            continue
        line = line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        try:
            yield number, DECODER.decode(line.removesuffix("\n"))
        except (ValueError, RecursionError) as error:
            context.bad_record(f"{file.path}, line {number:,}", describe_error(error), length=len(line))
