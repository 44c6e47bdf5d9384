"""Write a model as a plain transformers folder, with its tokenizer, generation config and a model card."""

import argparse
import signal

from tinyds import api
from tinyds.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype", default="fp32", choices=[*api.DTYPE_NAMES, *api.DTYPE_NAMES.values()], help="default: fp32"
    )
    parser.add_argument("--pth", action="store_true", help="also write the state dict as model.pth")
    parser.add_argument("--gguf", action="store_true", help="also write model.gguf, for llama.cpp")
    parser.add_argument(
        "--gguf-type", choices=list(api.GGUF_TYPES), help="write model.gguf in this type (default: that of --dtype)"
    )
    parser.add_argument("--push", metavar="REPO", help="upload the folder to this Hub repository")
    parser.add_argument("--public", action="store_true", help="let --push create a public repository, or upload to one")


def run(args: argparse.Namespace) -> None:
    # As with Ctrl-C, a half-written export is then cleared away.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        api.export(**vars(args))
    finally:
        signal.signal(signal.SIGTERM, before)
