"""Sources that are Python objects: a dataset from `datasets`, or any iterable of strings or of records.

Prep reads its input more than once, and a generator can be read only once. So an iterable is first copied to a
temporary file, whose digest also tells a rerun whether it has changed. A `Dataset` is read where it lies.
"""

import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.preprocess.documents import Documents, Input, Place, ReadContext
from tinyds.preprocess.readers.columns import Record, column_by_name
from tinyds.preprocess.readers.files import kind_of
from tinyds.preprocess.readers.records import read_records
from tinyds.preprocess.settings import PrepSettings

_ITEMS_INSPECTED = 20
_LONGEST_PATH = 4096


class ObjectSources(ExitStack):
    """Gives each object a name that can stand for it in the settings. On closing, it deletes the copies."""

    def __init__(self) -> None:
        super().__init__()
        self._objects: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._objects

    def names_of(self, source: Any) -> list[Any]:
        """Turn one argument into sources as the settings hold them. A list of paths gives those paths."""
        if isinstance(source, str | os.PathLike) or not isinstance(source, Iterable):
            return [source]
        label = f"<{type(source).__name__} {len(self._objects) + 1}>"
        if not _is_from_datasets(source, "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict"):
            if isinstance(source, bytes | Mapping) or hasattr(source, "columns"):
                raise UserError(
                    f"a {type(source).__name__} cannot be a source, since iterating over it does not give documents. "
                    'Pass its strings, as in table["text"], or a `datasets.Dataset`.'
                )
            items = iter(source)
            head = list(itertools.islice(items, _ITEMS_INSPECTED))
            source = itertools.chain(head, items)
            if head and all(map(_is_path, head)):
                return list(source)
        self._objects[label] = source
        return [label]

    def held_out(self, value: Any) -> Any:
        """Turn a `validation` or `test` argument into its setting."""
        name, *others = self.names_of(value)
        if others:
            raise UserError(
                f"{option('validation')} and {option('test')} take one path each. Name several files with a glob or a "
                "folder."
            )
        return name

    def splits(self, name: str, settings: PrepSettings, observer: Observer, limit: int | None) -> dict[str, Input]:
        """Open an object, with the splits under its own names. Training's is read no further than `limit` needs."""
        source = self._objects[name]
        if not isinstance(source, Mapping):
            return {"train": self._input(name, name, source, settings, observer, limit)}
        inputs = {}
        for split, rows in source.items():
            is_training = len(source) == 1 or str(split).lower().startswith("train")
            label = f"{name}[{split}]"
            inputs[str(split)] = self._input(label, name, rows, settings, observer, limit if is_training else None)
        return inputs

    def _input(
        self, name: str, source: str, rows: Any, settings: PrepSettings, observer: Observer, limit: int | None
    ) -> Input:
        if _is_from_datasets(rows, "Dataset") and rows.format["type"] != "custom":  # a transform needs Python rows
            from tinyds.preprocess.readers.hub import read_dataset

            return Input(name, partial(read_dataset, name, source, rows), version=rows._fingerprint)

        if settings.packs_conversations and _is_from_datasets(rows, "IterableDataset") and rows.features:
            from tinyds.preprocess.readers.columnar import rows_as_written

            rows = rows_as_written(rows, rows.features.arrow_schema)
        observer.stage(f"Copying {name}")
        copy = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tinyds-"))) / "items.jsonl"
        digest = xxhash.xxh3_128()
        with copy.open("wb") as file:
            for fields in _records(name, rows, ReadContext(settings, observer), limit):
                try:
                    line = json.dumps(fields, default=_as_json, skipkeys=True).encode() + b"\n"
                except RecursionError:
                    raise UserError(f"{name} has an item that is nested too deep. Flatten it.") from None
                file.write(line)
                digest.update(line)
                observer.advance(len(line))
        return Input(name, partial(_read_copy, name, source, copy), version=digest.hexdigest())


def _is_from_datasets(source: Any, *class_names: str) -> bool:
    """`datasets` is slow to import, and whoever has one of its objects has imported it already."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(source, tuple(getattr(datasets, name) for name in class_names))


def _is_path(item: Any) -> bool:
    """Whether an item is meant as a source, and not as a document. A mistyped file name is still meant as one."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if not 0 < len(item) < _LONGEST_PATH or "\n" in item:
        return False
    if os.path.exists(item):  # noqa: PTH110 - Path.exists raises if a name is too long
        return True
    return " " not in item and ("/" in item or kind_of(Path(item)) is not None)


def _records(name: str, items: Iterable[Any], context: ReadContext, limit: int | None) -> Iterator[Mapping[str, Any]]:
    """Yield each item as a record, and stop once `limit` of them are not empty."""
    n_documents = 0
    for number, item in enumerate(items, 1):
        if isinstance(item, str | None):
            item = {context.settings.text_column or "text": item}
        elif not isinstance(item, Mapping):
            raise UserError(
                f"{name}, item {number:,} is of type {type(item).__name__}, not str or dict. "
                'Yield text, or records such as {"text": ...} or {"input_ids": ...}.'
            )
        yield dict(item)
        if limit:
            content = item.get(column_by_name(item, context), item)
            n_documents += bool(content.strip()) if isinstance(content, str) else content is not None
            if n_documents == limit:
                return


def _as_json(value: Any) -> Any:
    """Store an array as a list. Anything else that JSON lacks, such as a date or a picture, cannot be the text."""
    return value.tolist() if hasattr(value, "tolist") else None


def _read_copy(name: str, source: str, copy: Path, context: ReadContext) -> Documents:
    def records() -> Iterator[Record]:
        with copy.open("rb") as file:
            for number, line in enumerate(file, 1):
                context.observer.advance(len(line))
                yield Place(name, "item", number), json.loads(line)

    return read_records(source, records(), context)
