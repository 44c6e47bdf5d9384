"""Writes the reference pages that come from the code. `make reference` runs it, and a test holds them current."""

import argparse
import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tinyds
from tinyds.cli import COMMANDS, parser_of
from tinyds.config.schema import described
from tinyds.core.formatting import shown

FOLDER = Path(__file__).parent / "reference"
_NOTICE = "<!-- Written from the code by `make reference`. -->"


def settings() -> Iterator[str]:
    yield "# Settings"
    yield "`tinyds train --help` prints the same list. [Configuration](configuration.md) says how to give them."
    for section, its_settings in itertools.groupby(described(), lambda setting: setting.key.partition(".")[0]):
        rows = []
        for setting in its_settings:
            choices = ", ".join(f"`{choice}`" for choice in setting.choices)
            meaning = f"{setting.meaning} One of {choices}." if len(setting.choices) > 1 else setting.meaning
            rows.append((f"`{setting.key}`", f"`{shown(setting.default)}`", meaning))
        yield f"## {section}"
        yield _table(("Key", "Default", "Meaning"), rows)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "`tinyds COMMAND --help` prints the same. [Exit statuses](refusals.md#exit-statuses) are alike for all."
    for name in COMMANDS:
        parser = parser_of(name)
        yield f"## tinyds {name}"
        yield str(parser.description).strip()
        actions = sorted(parser._actions, key=lambda action: bool(action.option_strings))
        rows = [(_usage(action), _meaning(action)) for action in actions if action.dest != "help"]
        yield _table(("Argument", "Meaning"), rows)


def _usage(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    words = [*action.option_strings[:1], *([str(value)] if action.nargs != 0 else [])]
    if action.nargs in ("*", "+"):
        words.append("...")
    return f"`{' '.join(words)}`"


def _meaning(action: argparse.Action) -> str:
    meaning = str(action.help).replace("%%", "%")
    if len(action.option_strings) > 1:
        meaning += f"; also {', '.join(action.option_strings[1:])}"
    meaning = re.sub(r"<\|\w+\|>|\\\w", r"`\g<0>`", meaning)  # which Markdown would take for its own
    return f"{meaning} (required)" if action.required and action.option_strings else meaning


def python() -> Iterator[str]:
    yield "# Python"
    yield (
        "These names, the commands, their flags and the settings stay compatible in later releases. All other modules\n"
        "are internal. An argument means what [the flag of its name](commands.md) does. Each function can be called\n"
        "many times in one process."
    )
    public = [getattr(tinyds, name) for name in tinyds.__all__]
    for item in sorted(public, key=inspect.isclass):
        yield f"## tinyds.{item.__name__}"
        if inspect.isfunction(item):
            yield f"```text\n{item.__name__}{_signature(item)}\n```"
        elif dataclasses.is_dataclass(item):
            yield f"Fields: {', '.join(f'`{field.name}`' for field in dataclasses.fields(item))}."
        elif issubclass(item, Exception):
            yield f"A subclass of `{item.__base__.__name__}`."
        yield str(inspect.getdoc(item))
        if inspect.isclass(item) and (members := list(_members(item))):
            yield _table(("Member", "Meaning"), members)


def _signature(function: Any) -> str:
    """The arguments and their defaults, folded to the page's width. Types would hide them."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    bare = [each.replace(default=str(each.default)) if isinstance(each.default, Path) else each for each in bare]
    return textwrap.fill(str(inspect.Signature(bare)), 100, subsequent_indent="    ", break_on_hyphens=False)


def _members(kind: type) -> Iterator[tuple[str, str]]:
    for name, member in vars(kind).items():
        if isinstance(member, property):
            yield f"`{name}`", str(member.__doc__)
        elif inspect.isfunction(member) and not name.startswith("_"):
            yield f"`{name}{_signature(member)}`", str(member.__doc__)


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    escaped = [[cell.replace("|", "\\|") for cell in row] for row in [header, *rows]]
    lines = [f"| {' | '.join(row)} |" for row in escaped]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def pages() -> dict[Path, str]:
    writers = (commands, python, settings)
    return {FOLDER / f"{write.__name__}.md": "\n\n".join([_NOTICE, *write()]) + "\n" for write in writers}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
