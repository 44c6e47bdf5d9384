"""Reads CSV and TSV as spreadsheets save them. Every cell is text: nothing becomes a number or a null.

The standard library parses, because pyarrow.csv silently takes the rest of a file as one cell after an unclosed
quotation mark. Only the header is sniffed for the delimiter, since prose is full of commas and semicolons.
"""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from tinyds.core.errors import UserError
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE, Documents, Place, ReadContext
from tinyds.preprocess.readers.columns import Record, choose_column, column_by_name
from tinyds.preprocess.readers.records import first_records, read_records
from tinyds.preprocess.readers.streams import TextFile, without_crlf

_DELIMITERS = "\t;,|"  # if a header has several, the first
_NO_DELIMITER = "\x1f"  # for a table of one column
_QUOTED_CELL = re.compile(r'(^|[\t;,|]) *"')
_SENTENCE = re.compile(r"""\w \w.*[.!]["”]?\s*\Z""", re.DOTALL)  # as no column is named
_SNIFFED_CHARACTERS = 1000
_MAX_TITLE_LINES = 20
_NUMBER = re.compile(r"[\d\s.,:/%+\-]*(?:[eE][+-]?\d+)?")


class _Line(NamedTuple):
    """One of a file's first lines, as it would be read if it were the header."""

    lines_above: int
    delimiter: str
    names: list[str]  # its cells that are not blank


def read_csv(file: TextFile, source: str, context: ReadContext) -> Documents:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    head = io.StringIO(file.head, newline="").readlines()
    header_line = _find_header(head, context)
    if header_line is None:
        if any(line.strip(_DELIMITERS + " \r\n") for line in file.lines(context)):
            raise UserError(f"{file.path}, line 1: no header row can be read. Begin the file with its column names.")
        return
    dialect = _dialect(head[header_line.lines_above :], header_line.delimiter)
    records = _records(file, header_line.lines_above, dialect, context)
    sample = list(first_records(records))
    if not sample:
        return
    rows = [fields for _, fields in sample]
    holds_strings = {name: any(not _NUMBER.fullmatch(row.get(name, "")) for row in rows) for name in rows[0]}
    column = choose_column(str(file.path), holds_strings, rows, context)
    if header_line.names.count(column) > 1:
        raise UserError(f'{file.path} has more than one "{column}" column. Rename all but one.')
    yield from read_records(source, itertools.chain(sample, records), context, column)


def _find_header(head: list[str], context: ReadContext) -> _Line | None:
    """Pass over any titles. A title has fewer cells than the header, even where a spreadsheet pads it."""
    top = list(itertools.islice((line for line in _lines_as_headers(head) if line.names), _MAX_TITLE_LINES + 1))
    if not top:
        return None
    wide = (line for line in top if len(line.names) > 1 and not _SENTENCE.search(line.names[-1][-100:]))
    first_wide = next(wide, None)
    named = [line for line in top if column_by_name(line.names, context) is not None]
    if first_wide:  # below a line that could be the header, a word such as "text" is more likely to be data
        width = len(first_wide.names)
        named = [line for line in named if line.lines_above <= first_wide.lines_above or len(line.names) > width]
    if named:
        return max(named, key=lambda line: len(line.names))
    return first_wide or top[0]


def _lines_as_headers(head: list[str]) -> Iterator[_Line]:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    lines = enumerate(head)
    for index, text in lines:
        if text.count('"') % 2 and _QUOTED_CELL.search(text):  # the cell goes on until another odd line
            for _, following in lines:
                text += following
                if following.count('"') % 2:
                    break
        try:
            delimiter = sniffer.sniff(re.sub('"[^"]*"', "", text)[:_SNIFFED_CHARACTERS], _DELIMITERS).delimiter
        except csv.Error:
            delimiter = _NO_DELIMITER
        cells = next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), [])
        yield _Line(index, delimiter, [cell for cell in cells if cell.strip()])


def _dialect(lines: list[str], delimiter: str) -> dict[str, Any]:
    """The options for `csv.reader`, from a table's first lines."""
    dialect: dict[str, Any] = {"delimiter": delimiter}
    lines = lines[:200]
    spaced = [row[1].startswith(" ") for row in csv.reader(lines, **dialect) if len(row) > 1]
    if spaced and spaced[0] and sum(spaced) >= 0.9 * len(spaced):  # such a space is no part of the cell
        dialect["skipinitialspace"] = True
    if delimiter == "\t":
        try:
            deque(csv.reader(lines, strict=True, **dialect), maxlen=0)
        except csv.Error as error:
            if "end of data" not in str(error):  # many TSV files leave quotation marks as they are
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect


class _RowLines:
    """Gives `csv.reader` its lines, and keeps those of the current row so that they can be given again."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._again: deque[str] = deque()
        self.of_row: list[str] = []
        self.row_start = 1  # the number of the row's first line

    def __iter__(self) -> "_RowLines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines)
        self.of_row.append(line)
        return line

    def start_row(self) -> None:
        self.row_start += len(self.of_row)
        self.of_row = []

    def keep_only_first(self) -> None:
        """Put back all but the row's first line. A stray quotation mark runs on through the rows after its own."""
        self._again.extendleft(reversed(self.of_row[1:]))
        del self.of_row[1:]


def _records(file: TextFile, lines_above: int, dialect: dict[str, Any], context: ReadContext) -> Iterator[Record]:
    name, skipped = str(file.path), context.cursor.skipped
    lines = _RowLines(file.lines(context))
    for title in itertools.islice(lines, lines_above):
        if title.strip(_DELIMITERS + ' "\r\n'):
            skipped["title row"] += 1
    header = next(csv.reader(lines, **dialect))
    reader = csv.reader(lines, strict=True, **dialect)

    def bad_row(problem: str, remedy: str) -> None:
        lines.keep_only_first()
        context.bad_record(Place(name, "line", lines.row_start), problem, remedy, len(lines.of_row[0]))

    while True:
        lines.start_row()
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = TOO_LARGE if "field limit" in str(error) else f"a broken row ({str(error).partition(' - ')[0]})"
            bad_row(problem, "Check its quotation marks")
            continue
        if not _filled_cells(row):
            skipped["blank row"] += 1
        elif row == header and len(header) > 1:
            skipped["repeated header"] += 1
        elif len(row) < _filled_cells(header) or _filled_cells(row[len(header) :]):
            problem = f"the header has {len(header)} cells, and this row {len(row)}"
            bad_row(problem, "Put cells that hold the delimiter in quotes")
        else:
            if _has_swallowed_rows(lines.of_row, dialect["delimiter"], len(header)):
                context.refuse(
                    "stray-quote",
                    f"{file.path}, line {lines.row_start:,}: one cell runs on through {len(lines.of_row) - 1:,} "
                    "lines that look like rows",
                    "Check for a stray quotation mark",
                )
            yield Place(name, "line", lines.row_start), dict(zip(header, map(without_crlf, row), strict=False))


def _has_swallowed_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether each line of one row would be a row itself, as when two stray quotation marks pair up."""
    if len(lines) < 3 or width < 2:
        return False
    for line in lines:
        cells = line.split(delimiter)
        has_number = any(cell.strip() and _NUMBER.fullmatch(cell) for cell in cells)
        if len(cells) != width or not has_number:
            return False
    return True


def _filled_cells(row: list[str]) -> int:
    return sum(1 for cell in row if cell and not cell.isspace())
