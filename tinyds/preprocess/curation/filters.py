"""--filter: the user's own functions, each of which is given a record and says whether to keep it."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tinyds.core.errors import UserError
from tinyds.core.files import sha256_of
from tinyds.core.options import option
from tinyds.core.user_code import UserCode, definition_of, load_code, users_traceback
from tinyds.data.manifest import BUILT_IN_REASONS, digest
from tinyds.preprocess.documents import MAX_RECORD_CHARACTERS, Document

Keeps = Callable[[dict[str, Any]], Any]

_importing = threading.Lock()  # a worker may have several threads, and importing changes sys.path


class Filter(NamedTuple):
    reason: str  # its name in the manifest
    keeps: Keeps
    version: str | None  # a digest of its source. None for an object, whose state the source does not show


def load_filters(given: Sequence[str | Keeps], folder: Path) -> list[Filter]:
    """`folder` is the one that relative paths start from."""
    codes = _imported([each for each in given if isinstance(each, str)], folder)
    filters = []
    taken = set(BUILT_IN_REASONS)
    for number, each in enumerate(given):
        if isinstance(each, str):
            name = each.rpartition(":")[2]
            keeps, version = codes[each].factory, _version_of(codes[each])
        else:
            name = definition_of(each).__name__.strip("<>")
            keeps, version = each, None
        if inspect.isclass(keeps) or inspect.isgeneratorfunction(keeps) or inspect.iscoroutinefunction(keeps):
            raise UserError(f"the filter {name} must be a plain function of a record, which returns True to keep it.")
        reason = f"{name}_{number + 1}" if name in taken else name
        taken.add(reason)
        filters.append(Filter(reason, keeps, version))
    return filters


def _imported(references: list[str], folder: Path) -> dict[str, UserCode]:
    codes: dict[str, UserCode] = {}
    with _importing:
        for reference in references:
            codes[reference] = load_code(reference, folder, option("filter"), adds=bool(codes))
    _check_helpers(codes.values())
    return codes


def _check_helpers(codes: Iterable[UserCode]) -> None:
    """Python would give the first module of a name to every filter that imports that name."""
    homes: dict[str, UserCode] = {}
    for code in codes:
        for name in code.files.keys() - {code.reference.rpartition(":")[0]}:  # FILE.py itself is imported apart
            first = homes.setdefault(name, code)
            if first.files[name] != code.files[name]:
                raise UserError(f"one filter imports {first.root / name}, and another {code.root / name}. Rename one.")


def _version_of(code: UserCode) -> str:
    if code.files:
        return digest({name: source.hex() for name, source in code.files.items()})
    installed = getattr(inspect.getmodule(definition_of(code.factory)), "__file__", None)
    return _digest_when_imported(installed) if installed else ""


@functools.cache
def _digest_when_imported(file: str) -> str:
    """A process imports an installed module once, and goes on with that whatever becomes of the file."""
    return sha256_of(Path(file))


class Filtering:
    """Applies the filters to one document after another."""

    def __init__(self, filters: Sequence[Filter]) -> None:
        self._filters = filters
        self._waiting: list[str] = []  # the parts of a long document
        self._length = 0

    def first_to_object(self, part: Document, text: str) -> int | None:
        """The number of the first filter that removes the document, once as much of it has come as a record holds."""
        self._waiting.append(text)
        self._length += len(text)
        if not part.last and self._length < MAX_RECORD_CHARACTERS:
            return None
        record = {"text": "".join(self._waiting), **part.fields}
        self._waiting = []
        self._length = 0
        for number, each in enumerate(self._filters):
            try:
                if not _keeps(each, dict(record)):
                    return number
            except Exception:
                with users_traceback(f"{part.place}: the filter {each.reason}", f" The fields: {', '.join(record)}."):
                    raise
        return None


def _keeps(each: Filter, record: dict[str, Any]) -> bool:
    try:
        verdict = each.keeps(record)
    except SystemExit as error:  # which would end prep as if it had finished, or kill a worker
        raise RuntimeError("it called sys.exit") from error
    if isinstance(verdict, str | dict | tuple | list):  # such as (False, "too short"), which is true
        raise TypeError(f"it returned a {type(verdict).__name__}, and must return True or False")
    return bool(verdict)
