"""The terminal. Whatever is printed here stays text: nothing in it is read as markup or as a control code."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tinyds.core.unblocked import discard_output
from tinyds.storage.urls import with_urls


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on in silence when the output pipe closes. rich would exit, and lose the run."""
        self.quiet = True
        discard_output(sys.stdout)


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control codes, and whatever the terminal's encoding lacks. A mirror's path is shown as its URL."""
    spelt = _CONTROL_CODES.sub(lambda code: f"\\x{ord(code[0]):02x}", with_urls(text))
    return spelt.encode(console.encoding, "backslashreplace").decode(console.encoding)


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style)


def warn(text: str) -> None:
    if not console.quiet:
        print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


def show_facts(facts: Iterable[tuple[str, str]]) -> None:
    """Print labelled lines, with the values aligned."""
    facts = list(facts)
    width = max(len(label) for label, _ in facts)
    for label, value in facts:
        console.print(Text.assemble((f"{printable(label):<{width}}  ", "bold"), printable(value)))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if console.is_terminal:
        console.print(table)
    else:  # a log file has no right edge, so its rows are not folded
        Console(width=10_000, quiet=console.quiet).print(table)
