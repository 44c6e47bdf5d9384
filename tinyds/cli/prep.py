"""Tokenize a corpus and pack it into blocks for training.

A source is a file, a folder or a glob (text, JSONL, JSON, CSV, TSV, Parquet, Arrow, or token ids; compressed or not),
or a Hub dataset as OWNER/NAME[:CONFIG][@SPLIT]. With no source, a small built-in corpus is packed, offline.
"""

import argparse

from tinyds import api
from tinyds.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_flags_of(api.prep, parser)


def run(args: argparse.Namespace) -> None:
    flags = vars(args)
    api.prep(*flags.pop("sources"), **flags)
