"""Continue a prompt, or talk with a model. The text streams out, and ends where the model ends it."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from tinyds import api
from tinyds.cli import options
from tinyds.core import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="default: start a new document, or with --chat a conversation")
    parser.add_argument("--chat", action="store_true", help="answer --prompt, or else each line that you type")
    parser.add_argument("--system", metavar="TEXT", help="a system message, for --chat")
    parser.add_argument("--max-new-tokens", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="X", help="0 is greedy; default: 0.8")
    parser.add_argument("--top-k", type=int, default=50, metavar="N", help="0 for no limit; default: 50")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="X", help="default: 1")
    parser.add_argument("--seed", type=int, metavar="N", help="default: another text each time")


def run(args: argparse.Namespace) -> None:
    flags = vars(args)
    prompt, chat = flags.pop("prompt"), flags.pop("chat")
    if chat and prompt is None:
        api.converse(questions=_typed_lines(), on_text=_show, **flags)
    else:
        api.generate(prompt=prompt or "", chat=chat, on_text=_show, **flags)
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
