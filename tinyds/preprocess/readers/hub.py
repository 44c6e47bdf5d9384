"""Streams datasets from the Hugging Face Hub, through `datasets`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from tinyds.core.errors import UserError, first_line
from tinyds.preprocess.documents import Documents, Input, ReadContext
from tinyds.preprocess.readers.columnar import batch_records, column_of
from tinyds.preprocess.readers.columns import Record
from tinyds.preprocess.readers.records import read_records


def hub_splits(source: str) -> dict[str, Input]:
    """Open `[hf:]NAME[:CONFIG][@SPLIT]`. Splits keep the dataset's names, but a chosen one comes as `train`."""
    address, _, chosen = source.removeprefix("hf:").partition("@")
    name, _, config = address.partition(":")
    with _calling_datasets(f"{source} is not a file or folder here, and cannot be opened as a Hub dataset"):
        revision = _revision(name)
        splits = datasets.load_dataset(name, config or None, streaming=True, revision=revision)
    if chosen and chosen not in splits:
        raise UserError(f"{address} has no split {chosen}. It has: {', '.join(splits)}.")
    # A local folder has no revision, so its files' times stand in for one.
    version = revision or str([(file, file.stat().st_mtime_ns) for file in sorted(Path(name).rglob("*"))])
    inputs = {}
    for split, rows in splits.items():
        label = f"{address}@{split}"
        inputs[str(split)] = Input(label, partial(_read_by_file, label, source, rows), version=version)
    return {"train": inputs[chosen]} if chosen else inputs


def _revision(name: str) -> str | None:
    """The current commit, so that every pass reads the same data and a later change is noticed."""
    return None if Path(name).is_dir() else huggingface_hub.dataset_info(name, timeout=30).sha


def _read_by_file(name: str, source: str, rows: Any, context: ReadContext) -> Documents:
    """Read a streamed dataset from the file that the pass has reached, and save the cursor before each file."""
    cursor = context.cursor

    def counted(records: Iterator[Record]) -> Iterator[Record]:
        for record in records:
            cursor.row += 1
            yield record

    for file in range(cursor.file, rows.num_shards):
        cursor.file = file
        context.saved_cursors.save(cursor)
        batches = _batches(name, rows, context, file)
        first = next(batches, None)
        if first is None:
            continue
        cursor.column = cursor.column or column_of(name, first.schema, [first], context)
        records = batch_records(name, chain([first], batches), cursor.column, context, rows_before=cursor.row)
        yield from read_records(source, counted(records), context, cursor.column)


def read_dataset(name: str, source: str, rows: Any, context: ReadContext) -> Documents:
    """Read the documents of a `Dataset` or an `IterableDataset`."""
    batches = _batches(name, rows, context)
    first = next(batches, None)
    if first is None:
        return
    column = column_of(name, first.schema, [first], context)
    records = batch_records(name, chain([first], batches), column, context)
    yield from read_records(source, records, context, column)


def _batches(name: str, rows: Any, context: ReadContext, file: int | None = None) -> Iterator[Any]:
    with _calling_datasets(f"streaming {name} failed"):
        if file is not None:
            rows = rows.shard(rows.num_shards, file)
        for table in rows.with_format("arrow").iter(batch_size=256):
            context.observer.advance(table.nbytes)
            yield from table.to_batches()


@contextmanager
def _calling_datasets(failure: str) -> Iterator[None]:
    """Keep `datasets` from importing torch, and turn its errors into a message that begins with `failure`."""
    # A streamed dataset imports torch, which takes seconds, only to subclass its IterableDataset.
    available = datasets.config.TORCH_AVAILABLE
    datasets.config.TORCH_AVAILABLE = available and "torch" in sys.modules
    try:
        yield
    except Exception as error:  # `datasets` passes on whatever its file systems and parsers raise
        raise UserError(
            f"{failure} ({first_line(error)}). Check the name (OWNER/NAME:CONFIG@SPLIT) and the network; "
            "a gated dataset needs `hf auth login`."
        ) from error
    finally:
        datasets.config.TORCH_AVAILABLE = available
