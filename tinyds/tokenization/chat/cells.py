"""Reads the values of a record, however a table has stored them."""

import ast
import contextlib
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

MAX_LITERAL_CHARACTERS = 500_000  # Python's parser needs several hundred bytes for each
MAX_CELL_CHARACTERS = 16_000_000
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


class BrokenConversation(Exception):
    """What is wrong with one conversation. Whoever catches it knows the file and the line."""


def list_in(column: str, value: Any) -> list[Any]:
    """A list, which may come as JSON or Python text, or as one list for each key of its items."""
    value = parsed(value)
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        keys, rows = list(value), zip(*value.values(), strict=False)
        value = [dict(zip(keys, row, strict=True)) for row in rows]
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list):
        raise BrokenConversation(f'"{column}" is not a list, or the JSON of one')
    return value


def parsed(value: Any) -> Any:
    """What a text holds as JSON, or as pandas writes it. Any other text or value comes back as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    if len(value) > MAX_CELL_CHARACTERS:
        raise BrokenConversation(f"a cell has {len(value):,} characters, and the limit is {MAX_CELL_CHARACTERS:,}")
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) > MAX_LITERAL_CHARACTERS:
        raise BrokenConversation(f"a cell of over {MAX_LITERAL_CHARACTERS:,} characters must be valid JSON, and is not")
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(value.replace("}\n {", "}, {"))  # pandas parts an array's items with line breaks
    return value


def truth_of(value: Any) -> bool | None:
    """A flag, as JSON or a spreadsheet spells it. None if the value is neither true nor false."""
    return _TRUTH.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def first_of(names: Iterable[str], fields: Mapping[str, Any]) -> str | None:
    return next((name for name in names if name in fields), None)


def holds_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas marks a gap with NaN


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_missing(value)


def without_blanks(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table gives a null for each column that only other rows have."""
    return {name: value for name, value in fields.items() if not is_blank(value)}
