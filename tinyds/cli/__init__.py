"""Picks a command, and turns its errors into messages and exit statuses.

Each command is a module of this package, with its arguments and its output. Commands import their
libraries only when they run, so that help is instant.
"""

import argparse
import importlib
import os
import select
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn, TextIO

from tinyds.config.layer import KEYS
from tinyds.core.errors import TinydsError, UserError, did_you_mean, explained, system_error_behind
from tinyds.core.options import naming_flags
from tinyds.core.unblocked import discard_output
from tinyds.runtime.launcher import Launch, failure

COMMANDS = {
    "prep": "pack text into token blocks",
    "plan": "show what a run would do and need, without starting it",
    "train": "train a model, or resume a run",
    "sweep": "train a grid of runs, and compare them",
    "eval": "measure loss, perplexity and bits per byte",
    "generate": "continue a prompt",
    "export": "write a model as a plain transformers folder",
    "inspect": "describe packed data, a checkpoint or runs",
}
_USAGE = "\n".join(
    [
        "usage: tinyds COMMAND ...\n\nA DeepSpeed and FSDP trainer for small and mid-sized language models.\n",
        *(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()),
        "\n`tinyds COMMAND --help` describes each.",
    ]
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        hint = self._hint(unknown[0]) if unknown else ""
        raise UserError(f"{message}.{hint} See `{self.prog} --help`.")

    def _hint(self, word: str) -> str:
        flags = [flag for action in self._actions for flag in action.option_strings if action.dest != "help"]
        if not word.startswith("-"):
            with_values = [flag for action in self._actions for flag in action.option_strings if action.nargs != 0]
            with_values.sort(key=lambda flag: flag == "--allow")
            return f" A value needs its flag, such as {with_values[0]}."
        name = word.lstrip("-").partition("=")[0].replace("-", "_")
        keys = [key for key in KEYS if f".{key}".endswith(f".{name}")]
        if keys and "--config" in flags:
            return f" Write a setting as {keys[0]}=VALUE."
        return did_you_mean(word, flags)


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    # The deepspeed launcher puts --local_rank first, even before the command. The environment gives it too.
    words = [word for word in arguments if not word.startswith("--local_rank=")]
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank prints a C++ stack when another one dies
    threading.excepthook = _report_thread_error
    try:
        with naming_flags():
            _run(words)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _fail("interrupted", 1)
    except TinydsError as error:
        return _fail(f"error: {error}", error.exit_status)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _has_no_reader(sys.stdout):  # such as `head`, which has read enough
            discard_output(sys.stdout)
            return 0
        if system_error := system_error_behind(error):
            known = explained(system_error)
            return _fail(f"error: {known}", known.exit_status)
        return _fail(_unexpected(error), 1)
    return 0


def _has_no_reader(output: TextIO) -> bool:
    poller = select.poll()
    poller.register(output, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def _run(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print(_USAGE)
    elif words[0] == "--version":
        from importlib.metadata import version

        print(f"tinyds {version('tinyds')}")
    elif words[0] not in COMMANDS:
        raise UserError(f"there is no command {words[0]}.{did_you_mean(words[0], COMMANDS)} See `tinyds --help`.")
    else:
        arguments = parser_of(words[0]).parse_intermixed_args(words[1:])
        importlib.import_module(f"tinyds.cli.{words[0]}").run(arguments)


def parser_of(name: str) -> argparse.ArgumentParser:
    command = importlib.import_module(f"tinyds.cli.{name}")
    parser = _Parser(
        f"tinyds {name}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a later flag could break somebody's abbreviation
    )
    command.add_arguments(parser)
    return parser


def _report_thread_error(failed: threading.ExceptHookArgs) -> None:
    """Print no traceback when TensorBoard's thread cannot write. The next write raises that error again."""
    if not type(failed.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(failed)


def _unexpected(error: Exception) -> str:
    launch = Launch.from_environment()
    if launch.size == 1:
        return traceback.format_exc()
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("by peer", "Broken pipe")):
        return f"error: rank {launch.rank} lost contact with another rank, which died. Run the same command to resume."
    return f"rank {launch.rank} failed:\n{traceback.format_exc()}"


def _fail(message: str, status: int) -> int:
    from tinyds.core.console import printable

    if failure.is_ours_to_report():
        print(printable(message), file=sys.stderr, flush=True)
    if failure.store is not None:  # an orderly exit would wait for threads that are waiting for other ranks
        sys.stdout.flush()
        os._exit(status)
    return status
