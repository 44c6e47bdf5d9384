"""Arguments in, exit status out."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from tinyds.errors import TinydsError


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = importlib.import_module(f"tinyds.commands.{arguments[0]}")
    parser = argparse.ArgumentParser(prog=f"tinyds {arguments[0]}", description=command.__doc__)
    command.add_arguments(parser)
    try:
        command.run(parser.parse_intermixed_args(arguments[1:]))
    except TinydsError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    return 0
