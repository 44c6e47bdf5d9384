"""Tokenize a corpus and pack it into blocks for training.

A source is a file, a folder or a glob (text, JSONL, JSON, CSV, TSV, Parquet, Arrow, or token ids; compressed or not),
or a Hub dataset as OWNER/NAME[:CONFIG][@SPLIT]. With no source, a small built-in corpus is packed, offline.
"""

import argparse

from tinyds import api
from tinyds.cli.options import add_allow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help="what to pack (default: the built-in corpus)")
    add("--out", metavar="DIR", help="the folder to write (default: data/packed)")
    add(
        "--tokenizer",
        metavar="T",
        help="an existing tokenizer (a Hub name, a folder, a tokenizer.json, or a SentencePiece or minbpe .model), "
        "or spm:N or bpe:N to train a SentencePiece or byte-level BPE tokenizer of N tokens on your text "
        "(default: gpt2, or spm:4096 for the built-in corpus)",
    )
    add(
        "--block-size",
        type=int,
        metavar="N",
        help="tokens in a block, which is training's default sequence length (default: 1024)",
    )
    add(
        "--validation",
        metavar="SOURCE|FRACTION",
        help="the validation split: a source, a fraction of the training text such as 0.05, or 0 for none "
        "(default: the source's own split, or else 3%%, and less of a large corpus)",
    )
    add(
        "--test",
        metavar="SOURCE|FRACTION",
        help="the test split: a source, a fraction of the training text, or 0 for none "
        "(default: the source's own split, or else none)",
    )
    add(
        "--text-column",
        metavar="C",
        help="the column that holds the text, or a field inside one such as messages.content "
        "(default: found by name or type)",
    )
    add(
        "--separator",
        metavar="S",
        help="what divides a text file into documents: line, blank-line or any string, with escapes such as \\n and "
        "\\0 (default: <|endoftext|> lines)",
    )
    add(
        "--parse-special-tokens",
        action="store_true",
        help="pack the text of a special token, such as <|im_start|>, as that token's id (default: as ordinary text)",
    )
    add("--chat", action="store_true", help="pack conversations, to train on the assistant's answers alone")
    add(
        "--chat-template",
        metavar="T",
        help="a Jinja file, a template's text, or chatml (default: the tokenizer's own, or else chatml)",
    )
    add("--encoding", metavar="E", help="the encoding of files with no byte-order mark (default: UTF-8)")
    add("--limit", type=int, metavar="N", help="read only the first N documents of the training sources")
    add("--skip-bad-records", action="store_true", help="skip and count broken records, instead of stopping at one")
    add(
        "--workers",
        type=int,
        metavar="N",
        help="tokenizer threads; the output does not depend on them (default: every core)",
    )
    add(
        "--recipe",
        metavar="FILE",
        help="a YAML file of these settings, or a bundled one: tinystories, fineweb-edu, pile",
    )
    add("--overwrite", action="store_true", help="replace packed data in --out, once the new data is complete")
    add_allow(parser)


def run(args: argparse.Namespace) -> None:
    flags = vars(args)
    api.prep(*flags.pop("sources"), **flags)
