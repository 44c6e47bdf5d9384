"""A sweep's grid: the values to try for each setting, and how its points are named."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tinyds.config.layer import parse_overrides
from tinyds.config.resolve import LENGTH_KEYS
from tinyds.core.errors import UserError
from tinyds.core.formatting import path_as_text, shown
from tinyds.core.options import option

Point = dict[str, Any]  # one value for each swept key
SEED = "training.seed"
BUDGET = "training.max_flops"
FILE_KEYS = ("config", "ds_config")  # these sweep over train's flags of the same names
MOST_TRIALS = 1000
_LONGEST_FOLDER_NAME = 120


def parse_grid(arguments: Iterable[str]) -> dict[str, list[Any]]:
    """Read the command line's KEY=A,B words. Each value is read as it would be in KEY=A."""
    grid: dict[str, list[Any]] = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        values = _split_at_commas(text)
        if not key or not all(values):
            raise UserError(
                f"{option('grid')} {argument} lacks a key or a value. Write it as {option('grid')} {SEED}=0,1."
            )
        if key in grid:
            raise UserError(f"{option('grid')} has {key} twice. Give all its values at once, with commas between them.")
        grid[key] = [parse_overrides([f"{key}={value}"])[key] for value in values]
    return grid


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside brackets, so that a value can be a list or a mapping."""
    values, depth = [""], 0
    for character in text:
        if character in "[{":
            depth += 1
        elif character in "]}":
            depth -= 1
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def points_of(grid: Mapping[str, Iterable[Any]]) -> list[Point]:
    """Every combination of the grid's values."""
    if not grid:
        raise UserError(f"there is nothing to sweep. Give {option('grid')} a setting and its values.")
    if "training.output_dir" in grid:
        raise UserError(f"training.output_dir cannot be swept. Each trial gets a folder of its own in {option('out')}.")
    if len(lengths := [key for key in grid if key in LENGTH_KEYS]) > 1:
        raise UserError(f"{' and '.join(lengths)} each set the run's length. Sweep one of them.")
    columns = []
    for key, values in grid.items():
        is_a_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        column = [_plain(value) for value in itertools.islice(values, 10**6)] if is_a_list else []
        if not column:
            raise UserError(f"{option('grid')} needs a list of values for {key}, not {values!r}.")
        columns.append(column)
    if (count := math.prod(map(len, columns))) > MOST_TRIALS:
        raise UserError(
            f"{option('grid')} has {count:,} points, and a sweep takes {MOST_TRIALS:,} at most. Give fewer values."
        )
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*columns)]


def _plain(value: Any) -> Any:
    """Turn a Path or one of NumPy's numbers into what JSON can hold."""
    return value.item() if hasattr(value, "item") else path_as_text(value)


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """Each key without its section, unless another would then have the same name."""
    names = [key.rpartition(".")[2] for key in keys]
    return {key: name if names.count(name) == 1 else key for key, name in zip(keys, names, strict=True)}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def brief(value: Any) -> str:
    """Write a value in few characters, and without rounding it: 3e12 for 3000000000000.0."""
    if is_number(value) and float(f"{value:g}") == value:
        return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:g}")
    return shown(value)


def label_of(point: Point) -> str:
    """Describe a point, as in `learning_rate=0.01 seed=0`."""
    return " ".join(f"{name}={brief(point[key])}" for key, name in short_names(list(point)).items())


def folder_name(point: Point) -> str:
    """A name for a point's run folder, which a shell needs no quotes for."""
    parts = []
    for key, name in short_names(list(point)).items():
        value = re.sub(r"[^\w.-]+", "-", brief(point[key]), flags=re.ASCII).strip("-")
        parts.append(f"{name}={value}")
    return "_".join(parts).replace("/", "-")[:_LONGEST_FOLDER_NAME]
