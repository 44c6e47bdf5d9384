"""Continue a prompt, or talk with a model. The text streams out, and ends where the model ends it."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from tinyds import api
from tinyds.cli import options
from tinyds.core import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_flags_of(api.generate, parser)


def run(args: argparse.Namespace) -> None:
    flags = vars(args)
    if "chat" in flags and "prompt" not in flags:
        api.converse(_typed_lines(), _show, **flags)
    else:
        api.generate(on_text=_show, **flags)
        _show("\n")


def _show(text: str) -> None:
    print(console.printable(text), end="", flush=True)


def _typed_lines() -> Iterator[str]:
    """Yield each line of standard input that is not blank."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - it gives `input` editing and a history
        console.say("Type a message, and press Enter. Ctrl-D ends the conversation.")
    while True:
        try:
            line = input("\n> " if is_typed else "")
        except EOFError:
            _show("\n" if is_typed else "")
            return
        if line.strip():
            yield line
