"""Chooses the reader for a file."""

import json
from pathlib import Path
from typing import Any

from tinyds.core.errors import UserError
from tinyds.preprocess.documents import Documents, ReadContext
from tinyds.preprocess.readers.columns import column_by_name
from tinyds.preprocess.readers.csv_file import read_csv
from tinyds.preprocess.readers.ids import read_id_file
from tinyds.preprocess.readers.json_file import json_records
from tinyds.preprocess.readers.records import read_records
from tinyds.preprocess.readers.streams import (
    COMPRESSED_SUFFIXES,
    is_binary,
    open_bytes,
    open_text,
    refuse_other_than_data,
)
from tinyds.preprocess.readers.text import read_text, unescape
from tinyds.storage.mirror import with_content

ID_KINDS = ("npy", "bin")
_KINDS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    **{f".{kind}": kind for kind in ("json", "csv", "tsv", *ID_KINDS)},
}
_SAVE_AS_TEXT = "Unpack it, or save it as one of: UTF-8 text, JSONL, JSON, CSV, TSV, Parquet, Arrow"


def kind_of(path: Path) -> str | None:
    """The format that a file's extension names, looking past a compression extension."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return _KINDS.get(name.suffix.lower())


def read_file(path: Path, source: str, context: ReadContext) -> Documents:
    """Read the documents of one file. `source` is what the user typed to name it, such as its folder."""
    _refuse_other_tools_shards(path)
    path = with_content(path)
    kind = kind_of(path)
    if kind in ID_KINDS:
        _refuse_for_chat(path, context)
        return read_id_file(path, context)
    if kind in ("parquet", "arrow"):
        from tinyds.preprocess.readers.columnar import read_columnar

        return read_columnar(path, kind, source, context)
    return _read_text_format(path, kind, source, context)


def _read_text_format(path: Path, kind: str | None, source: str, context: ReadContext) -> Documents:
    is_table = kind in ("csv", "tsv")
    with open_bytes(path, context.observer.advance) as content:
        said_to_be_text = bool(kind or context.settings.encoding or "\0" in unescape(context.settings.separator or ""))
        refuse_other_than_data(path, content.peek(), _SAVE_AS_TEXT)
        if is_binary(content.peek()) and not said_to_be_text:
            raise UserError(f"{path} is not text. {_SAVE_AS_TEXT}.")
        with open_text(path, content, context, newline="" if is_table else "\n") as file:
            if kind is None and _starts_with_record(file.head, context):
                kind = "jsonl"
            if is_table:
                yield from read_csv(file, kind == "tsv", source, context)
            elif kind in ("json", "jsonl"):
                yield from read_records(source, json_records(file, kind, context), context)
            else:
                _refuse_for_chat(path, context)
                _refuse_json_lines(path, file.head, context)
                yield from read_text(file, context)


def _refuse_other_tools_shards(path: Path) -> None:
    """Refuse the shards of MosaicML's streaming and of LitData, which the index.json beside them describes."""
    index = path.with_name("index.json")
    if not (path == index or ".mds" in path.suffixes or path.name.startswith("chunk-")):
        return
    head = b""
    if index.is_file():
        with open_bytes(index) as content:
            head = content.peek()
    if ".mds" in path.suffixes or (b'"shards"' in head and b'"raw_data"' in head):
        layout = "MosaicML's streaming format (MDS)"
    elif b'"chunks"' in head and b'"chunk_bytes"' in head:
        layout = "LitData's format"
    else:
        return
    raise UserError(
        f"{path.parent} holds shards in {layout}, which prep does not read. Give the files that they were made from, "
        "or open them in Python with that library and pass the samples to tinyds.prep."
    )


def _refuse_for_chat(path: Path, context: ReadContext) -> None:
    if context.settings.packs_conversations:
        raise UserError(
            f"{path} has no records, so conversations and pairs cannot be read from it. Give JSONL, JSON, CSV, "
            "Parquet or Arrow. To mix chats with plain text, pack each on its own, and name both folders in "
            "data.path."
        )


def _starts_with_record(head: str, context: ReadContext) -> bool:
    """Whether the first line is a JSON object with a text column."""
    first = _json_object(head.partition("\n")[0])
    return first is not None and column_by_name(first, context) is not None


def _refuse_json_lines(path: Path, head: str, context: ReadContext) -> None:
    lines = head.split("\n", 2)[:2]
    if len(lines) == 2 and all(map(_json_object, lines)):
        context.refuse(
            "json-as-text",
            f"{path} looks like JSON lines, but its name makes it plain text, braces and all",
            "To read it as records, give it the extension .jsonl",
        )


def _json_object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
