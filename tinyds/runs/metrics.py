"""metrics.jsonl: one line for each step that has anything to record."""

import json
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tinyds.core.files import flush_to_disk, to_json


def read_metrics(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Read the rows one at a time, or those at the file's end. A line that a kill cut short is passed over."""
    if path.is_file():
        with path.open("rb") as file:
            if last_bytes:
                file.seek(max(0, path.stat().st_size - last_bytes))
            yield from filter(None, map(parse_row, file))


def last_metrics(path: Path, step: int) -> dict[str, Any]:
    """The row of a recent step. Empty if it has none."""
    row, _ = _last_row_up_to(path, step) if path.is_file() else ({}, 0)
    return row if row.get("step") == step else {}


def parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _last_row_up_to(path: Path, step: int) -> tuple[dict[str, Any], int]:
    """Find the last row of `step` or before, and where its line starts. Only the lines after it are read."""
    if path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = len(content)
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                row = parse_row(content[start:end])
                if row and row["step"] <= step:
                    return row, start
                end = start
    return {}, 0


class MetricsFile:
    def __init__(self, path: Path, resumed_at: int) -> None:
        """Open the file, and drop the steps that are about to be run again."""
        self._path = path
        path.touch()
        self._last_row, start = _last_row_up_to(path, resumed_at or -1)  # a new start evaluates step 0 again
        self._end_with_last_row(start)

    def append(self, step: int, scalars: Mapping[str, float]) -> None:
        """Add a row. If the step has one already, as the last has before its evaluation, add to that."""
        if self._last_row.get("step") == step:
            self._last_row |= scalars
            _, start = _last_row_up_to(self._path, step)
            self._end_with_last_row(start)
            return
        with self._path.open("a", encoding="utf-8") as file:
            file.write(to_json({"step": step, **scalars}) + "\n")
        self._last_row = {"step": step, **scalars}

    def flush(self) -> None:
        flush_to_disk(self._path)

    def close(self) -> None:
        """The file is opened for each write, so there is nothing to close."""

    def _end_with_last_row(self, start: int) -> None:
        with self._path.open("r+b") as file:
            file.seek(start)
            if self._last_row:
                file.write(f"{to_json(self._last_row)}\n".encode())
            file.truncate()
