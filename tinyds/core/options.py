"""A command's options are the arguments of its public function, and are declared only there.

An argument that is annotated with a `Flag` is also a flag of the command. A message names it with `option`, which
spells it as the caller does: --top-k on the command line, and `top_k` from Python.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The arguments of the public function that was called. It is empty for a command, and None outside of both.
_arguments: ContextVar[Collection[str] | None] = ContextVar("arguments", default=None)


@dataclass(frozen=True)
class Flag:
    help: str = ""  # a default that is not None or False is added to it
    metavar: str | None = None
    choices: Sequence[str] | None = None
    is_positional: bool = False
    is_repeated: bool = False  # whether it may be given again, to make a list
    takes_many: bool = False  # whether several values may follow it


ALLOW = Flag("go on despite the refusal of this name; may be repeated", "NAME", is_repeated=True)


def option(name: str) -> str:
    """An option's name, for a message."""
    return f"`{name}`" if name in (_arguments.get() or ()) else as_flag(name)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def naming_flags() -> contextlib.AbstractContextManager[None]:
    """The context of a command, in which messages name flags even inside a public function."""
    return _called_with(())


def names_its_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have a public function's messages name its arguments."""
    names = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        is_in_a_command = _arguments.get() == ()
        with _called_with(() if is_in_a_command else names):
            return function(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _called_with(arguments: Collection[str]) -> Iterator[None]:
    token = _arguments.set(arguments)
    try:
        yield
    finally:
        _arguments.reset(token)
