"""Continue a prompt. The text streams out, and ends at the end-of-text token."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from tinyds.commands import options
from tinyds.errors import UserError
from tinyds.report import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="default: start a new document")
    parser.add_argument("--max-new-tokens", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="X", help="0 is greedy; default: 0.8")
    parser.add_argument("--top-k", type=int, default=50, metavar="N", help="0 for no limit; default: 50")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="X", help="default: 1")
    parser.add_argument("--seed", type=int, metavar="N", help="default: another text each time")


def run(args: argparse.Namespace) -> None:
    def show(text: str) -> None:
        print(console.printable(text), end="", flush=True)

    generate(**vars(args), on_text=show)
    show("\n")


def generate(
    model: str | Path,
    prompt: str = "",
    *,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 50,
    top_p: float = 1.0,
    seed: int | None = None,
    on_text: Callable[[str], None] | None = None,
) -> str:
    """The prompt and its continuation. `on_text` is given each part as it is written."""
    for is_fine, rule in (
        (max_new_tokens >= 1, "--max-new-tokens must be at least 1"),
        (0 <= temperature < math.inf, "--temperature must be 0 or more"),
        (top_k >= 0, "--top-k must be 0 or more"),
        (0 < top_p <= 1, "--top-p must be above 0 and at most 1"),
    ):
        if not is_fine:
            raise UserError(f"{rule}.")
    sampling = {"temperature": float(temperature), "top_k": top_k, "top_p": float(top_p)} if temperature > 1e-6 else {}
    with options.quiet_libraries():
        from tinyds.run.generation import continue_prompt

        return continue_prompt(model, prompt, max_new_tokens, sampling, seed, on_text or (lambda text: None))
