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
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_is_a_command: ContextVar[bool] = ContextVar("is_a_command", default=False)
_arguments: ContextVar[Collection[str]] = ContextVar("arguments", default=())  # of the function that was called


@dataclass(frozen=True)
class Flag:
    help: str = ""  # a default that is not None or False is added to it
    metavar: str | None = None
    choices: Sequence[str] | None = None
    is_positional: bool = False
    is_repeated: bool = False  # whether it may be given again, to make a list
    takes_many: bool = False  # whether several values may follow it


ALLOW = Flag("go on despite the refusal of this name; may be repeated", "NAME", is_repeated=True)


def option(name: str, value: str | None = None) -> str:
    """An option's name, for a message, and perhaps a value for it."""
    is_an_argument = name in _arguments.get() and not _is_a_command.get()
    if is_an_argument:
        return f'`{name}="{value}"`' if value else f"`{name}`"
    return f"{as_flag(name)} {value}" if value else as_flag(name)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def naming_flags() -> contextlib.AbstractContextManager[None]:
    """The context of a command, in which messages name flags even inside a public function."""
    return _set(_is_a_command, True)


def names_its_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have a public function's messages name its arguments."""
    names = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _set(_arguments, names):
            return function(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
