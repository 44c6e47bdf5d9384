"""Reads CSV and TSV as spreadsheets save them. Every cell is text: nothing becomes a number or a null.

The standard library parses, because pyarrow.csv silently takes the rest of a file as one cell after an unclosed
quotation mark. The delimiter is the one under which the first rows make the most regular table with a text column.
csv.Sniffer does not serve, since prose is full of commas and semicolons.
"""

import csv
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from tinyds.core.errors import UserError
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, TOO_LARGE, Documents, Place, ReadContext
from tinyds.preprocess.readers.columns import Record, choose_column, column_by_name
from tinyds.preprocess.readers.records import first_records, read_records
from tinyds.preprocess.readers.streams import TextFile, without_crlf

_DELIMITERS = ",;\t|"
_ROWS_INSPECTED = 200
_MAX_TITLE_ROWS = 20
_MAX_TITLE_ROWS_OF_ONE_COLUMN = 3  # where a title looks like any row, and so does a row that reads "story"
_NUMBER = re.compile(r"[\d\s.,:/%+\-]*(?:[eE][+-]?\d+)?")


class _Table(NamedTuple):
    """What the start of a file looks like when it is parsed with one dialect."""

    dialect: dict[str, Any]  # options for csv.reader
    title_rows: int  # rows above the header, blank ones aside
    header: list[str]
    names_text_column: bool
    regularity: float  # about the share of rows that are as wide as the header

    def plausibility(self) -> tuple[bool, float, int]:
        return self.names_text_column, self.regularity, len(self.header)


def read_csv(file: TextFile, is_tsv: bool, source: str, context: ReadContext) -> Documents:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    dialects: list[dict[str, Any]] = [{"delimiter": delimiter} for delimiter in "\t" * is_tsv + _DELIMITERS]
    if "\t" in file.head or is_tsv:  # many TSV files leave quotation marks as they are
        dialects.append({"delimiter": "\t", "quoting": csv.QUOTE_NONE})
    tables = [_table_in(file.head, dialect, context) for dialect in dialects]
    table = max(filter(None, tables), key=_Table.plausibility, default=None)  # the first wins a tie
    if table is None:
        if any(line.strip(_DELIMITERS + " \r\n") for line in file.lines(context)):
            raise UserError(f"{file.path}, line 1: no header row can be read. Begin the file with its column names.")
        return
    records = _records(file, table, context)
    sample = list(first_records(records))
    if not sample:
        return
    rows = [fields for _, fields in sample]
    holds_strings = {name: any(not _NUMBER.fullmatch(row.get(name, "")) for row in rows) for name in rows[0]}
    column = choose_column(str(file.path), holds_strings, rows, context)
    if table.header.count(column) > 1:
        raise UserError(f'{file.path} has more than one "{column}" column. Rename all but one.')
    yield from read_records(source, itertools.chain(sample, records), context, column)


def _table_in(head: str, dialect: dict[str, Any], context: ReadContext) -> _Table | None:
    reader = csv.reader(io.StringIO(head, newline=""), strict=True, **dialect)
    rows: list[list[str]] = []
    broken = False
    try:
        for row in itertools.islice(filter(_filled_cells, reader), _ROWS_INSPECTED):
            rows.append(row)
    except csv.Error as error:
        broken = "end of data" not in str(error)  # the head may well stop inside a cell
    if not rows:
        return None
    if "skipinitialspace" not in dialect and _has_space_after_delimiter(rows):
        return _table_in(head, {**dialect, "skipinitialspace": True}, context)

    title_rows, names_text_column = _find_header(rows, context)
    header = rows[title_rows]
    body = rows[title_rows + 1 :]
    regularity = (sum(len(row) == len(header) for row in body) + 1) / (len(body) + 1)
    if broken:
        regularity -= 1
    if len(header) == 1 and not names_text_column:
        regularity /= 2  # any delimiter that the file lacks gives one perfectly regular column
    return _Table(dialect, title_rows, header, names_text_column, regularity)


def _has_space_after_delimiter(rows: list[list[str]]) -> bool:
    """Whether the first row and nearly all others have such a space, which is then no part of the cell."""
    spaced = [row[1].startswith(" ") for row in rows if len(row) > 1]
    return bool(spaced) and spaced[0] and sum(spaced) >= 0.9 * len(spaced)


def _find_header(rows: list[list[str]], context: ReadContext) -> tuple[int, bool]:
    """The index of the header row, and whether it names a text column."""
    widths = Counter(len(row) for row in rows)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    top = rows[:_MAX_TITLE_ROWS]
    filled = [_filled_cells(row) for row in top]
    if len(top[0]) == 2 and not top[0][0]:  # pandas gives its index no name
        filled[0] += 1

    # A title has fewer cells than the header, even where a spreadsheet pads it with empty ones.
    full_rows = (i for i, row in enumerate(top) if len(row) == usual_width and filled[i] >= min(usual_width, 2))
    first_full = next(full_rows, 0)

    named = [i for i, row in enumerate(top) if column_by_name(row, context) is not None]
    if usual_width > 1:
        # Below a row that could be the header, a word such as "text" is more likely to be data.
        named = [i for i in named if i <= first_full or filled[i] > filled[first_full]]
    else:
        named = [i for i in named if i <= _MAX_TITLE_ROWS_OF_ONE_COLUMN]
    if named:
        return max(named, key=lambda i: filled[i]), True
    return first_full, False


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


def _records(file: TextFile, table: _Table, context: ReadContext) -> Iterator[Record]:
    name, skipped, header = str(file.path), context.cursor.skipped, table.header
    lines = _RowLines(file.lines(context))
    reader = csv.reader(lines, strict=True, **table.dialect)
    for _ in range(table.title_rows + 1):
        next(filter(_filled_cells, reader), None)
    if table.title_rows:
        skipped["title row"] += table.title_rows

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
            if _has_swallowed_rows(lines.of_row, table.dialect["delimiter"], len(header)):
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
