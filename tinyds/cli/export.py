"""Write a model as a plain transformers folder, with its tokenizer, generation config and a model card."""

import argparse
import signal

from tinyds import api
from tinyds.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_flags_of(api.export, parser)


def run(args: argparse.Namespace) -> None:
    # As with Ctrl-C, a half-written export is then cleared away.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        api.export(**vars(args))
    finally:
        signal.signal(signal.SIGTERM, before)
