"""Reads Parquet and Arrow, a batch of rows at a time, and only the columns needed."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tinyds.core.errors import UserError, first_line
from tinyds.preprocess.documents import Documents, Place, ReadContext
from tinyds.preprocess.readers.columns import SAMPLED_RECORDS, Record, choose_column
from tinyds.preprocess.readers.records import columns_needed, first_records, read_records
from tinyds.preprocess.readers.streams import uncompressed

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1024
_DELTA_BATCH_ROWS = 16
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())


def read_columnar(path: Path, kind: str, source: str, context: ReadContext) -> Documents:
    try:
        with uncompressed(path) as plain, pa.OSFile(bytes(plain)) as file:
            open_table = _open_parquet if kind == "parquet" else _open_arrow
            column, batches = open_table(path, file, context)
            records = batch_records(str(path), batches, column, context)
            yield from read_records(source, records, context, column)
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is truncated, or is not {kind.title()} ({first_line(error)}). Download or write it again."
        ) from error
    context.observer.advance(path.stat().st_size)


def column_of(place: str, schema: pa.Schema, first_batches: Iterable[pa.RecordBatch], context: ReadContext) -> str:
    """Choose the column to read, from a table's schema and its first rows."""
    holds_strings = {}
    for field in schema:
        value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        holds_strings[field.name] = value_type in _STRINGS
    rows = (row for batch in first_batches for row in _text_rows(batch.slice(0, SAMPLED_RECORDS)))
    sample = [fields for _, fields in first_records((Place(place, "row", 0), row) for row in rows)]
    return choose_column(place, holds_strings, sample, context)


def _text_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Yield each row's columns that hold strings, at any depth."""
    names = [field.name for field in batch.schema if _has_strings(field.type)]
    for index in range(batch.num_rows):
        row = batch.slice(index, 1)
        try:
            yield {name: next(iter(_cells(row[name]))) for name in names}
        except (ValueError, KeyError, OverflowError):  # a column that may never be read is no reason to stop
            continue


def _has_strings(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _has_strings(data_type.value_type)
    if isinstance(data_type, pa.JsonType):
        return True
    return data_type in _STRINGS or any(_has_strings(data_type.field(i).type) for i in range(data_type.num_fields))


def batch_records(
    name: str, batches: Iterable[pa.RecordBatch], column: str, context: ReadContext, rows_before: int = 0
) -> Iterator[Record]:
    number = rows_before
    for batch in batches:
        names = _needed(column, batch.schema, context)
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            columns = [_cells(batch[each].slice(start, _BATCH_ROWS)) for each in names]
            if context.settings.packs_conversations:
                types = (batch.schema.field(each).type for each in names)
                columns = [map(partial(_as_written, each), cells) for each, cells in zip(types, columns, strict=True)]
            for cells in zip(*columns, strict=True):
                number += 1
                yield Place(name, "row", number), dict(zip(names, cells, strict=True))


def _needed(column: str, schema: pa.Schema, context: ReadContext) -> list[str]:
    with_text = [field.name for field in schema if _has_strings(field.type)]
    return columns_needed(column, schema.names, with_text, context)


def rows_as_written(rows: Iterable[dict[str, Any]], schema: pa.Schema) -> Iterator[dict[str, Any]]:
    types = dict(zip(schema.names, schema.types, strict=True))
    for row in rows:
        yield {name: _as_written(types.get(name, pa.null()), value) for name, value in row.items()}


def _as_written(data_type: pa.DataType, value: Any, depth: int = 0) -> Any:
    """Undo what a table does to nested records.

    All rows share a struct's keys, so each has a null for those of the others. A turn keeps its own, as its content
    may be null. `datasets` stores as JSON text whatever it cannot give one type.
    """
    if isinstance(value, str) and isinstance(data_type, pa.JsonType):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, list) and data_type.num_fields == 1:
        return [_as_written(data_type.field(0).type, item, depth) for item in value]
    if isinstance(value, dict) and isinstance(data_type, pa.StructType):
        types = {field.name: field.type for field in data_type}
        items = {key: _as_written(types.get(key, pa.null()), item, depth + 1) for key, item in value.items()}
        return {key: item for key, item in items.items() if item is not None or not depth}
    return value


def _cells(array: pa.Array) -> Iterable[Any]:
    """Convert a column to Python values. Lists of ids become NumPy arrays, and bytes are taken to be UTF-8."""
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if pa.types.is_integer(array.type.value_type):
            return [cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None for cell in array]
    elif array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        # Arrow does not check its strings, and a bad one should fail as one record, not as its whole batch.
        return map(_decoded, array.cast(pa.large_binary()).to_pylist())
    elif array.type == pa.string_view():
        return (_decoded(cell.as_py()) for cell in array.view(pa.binary_view()))
    # One at a time, since the rows of a dictionary or a view can all be one long string that is stored once.
    return (cell.as_py() for cell in array)


def _decoded(cell: bytes | None) -> str | None:
    return None if cell is None else cell.decode(errors="surrogateescape")


def _open_parquet(path: Path, file: pa.NativeFile, context: ReadContext) -> tuple[str, Iterator[pa.RecordBatch]]:
    table = _parquet_file(file)
    with_strings = [leaf.path for leaf in table.schema if leaf.logical_type.type == "STRING"]
    groups = range(table.num_row_groups)
    first_rows = (row for group in groups for row in table.iter_batches(1, [group], with_strings, use_threads=False))
    column = column_of(str(path), table.schema_arrow, itertools.islice(first_rows, SAMPLED_RECORDS), context)
    names = _needed(column, table.schema_arrow, context)

    def batches() -> Iterator[pa.RecordBatch]:
        for group in groups:
            yield from table.iter_batches(_rows_that_fit(file, table, group, names), [group], names, use_threads=False)

    return column, batches()


def _parquet_file(file: pa.NativeFile, **options: Any) -> pq.ParquetFile:
    # Without a buffer size, a whole row group is read at once, and that can be the whole file.
    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, **options)


def _rows_that_fit(file: pa.NativeFile, table: pq.ParquetFile, index: int, names: list[str]) -> int:
    """How many rows of a row group to read at once.

    Its stored size is not enough to go by: Parquet stores a repeated value, or a repeated start of one, only once.
    """
    group = table.metadata.row_group(index)
    n_bytes = group.total_byte_size
    most_rows = _BATCH_ROWS
    for chunk in map(group.column, range(group.num_columns)):
        leaf = chunk.path_in_schema
        if not any(leaf == name or leaf.startswith(f"{name}.") for name in names):
            continue
        value_bytes = 8
        if "DELTA_BYTE_ARRAY" in chunk.encodings:
            most_rows = _DELTA_BATCH_ROWS
        elif chunk.physical_type == "BYTE_ARRAY" and any("DICTIONARY" in encoding for encoding in chunk.encodings):
            value_bytes = _longest_in_dictionary(file, table, index, leaf)
        n_bytes = max(n_bytes, chunk.num_values * value_bytes)
    return min(most_rows, 1 + _BATCH_BYTES * group.num_rows // (1 + n_bytes))


def _longest_in_dictionary(file: pa.NativeFile, table: pq.ParquetFile, group: int, leaf: str) -> int:
    """The bytes in the longest value of a column's dictionary. A row that is read undecoded brings all of it."""
    undecoded = _parquet_file(file, metadata=table.metadata, read_dictionary=[leaf])
    for batch in undecoded.iter_batches(1, [group], [leaf], use_threads=False):
        array = batch.column(0)
        while array.type.num_fields:  # down through lists and structs, which here have only this leaf
            array = array.field(0) if isinstance(array, pa.StructArray) else array.values
        if isinstance(array, pa.DictionaryArray) and len(array.dictionary):
            return pc.max(pc.binary_length(array.dictionary)).as_py()
        break
    return table.metadata.row_group(group).total_byte_size // _DELTA_BATCH_ROWS


def _open_arrow(path: Path, file: pa.NativeFile, context: ReadContext) -> tuple[str, Iterator[pa.RecordBatch]]:
    has_footer = file.read_at(6, 0) == b"ARROW1"
    file.seek(0)
    if has_footer:
        table = pa.ipc.open_file(file)
        batches = (table.get_batch(index) for index in range(table.num_record_batches))
    else:
        table = pa.ipc.open_stream(file)
        batches = (batch for batch in table)
    first = list(itertools.islice(batches, 1))
    return column_of(str(path), table.schema, first, context), itertools.chain(first, batches)
