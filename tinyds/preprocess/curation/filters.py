"""--filter: the user's own functions, each of which is given a record and says whether to keep it."""

import inspect
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tinyds.core.errors import UserError
from tinyds.core.files import sha256_of
from tinyds.core.options import option
from tinyds.core.user_code import definition_of, load_code, users_traceback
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
    filters = []
    taken = set(BUILT_IN_REASONS)
    for number, each in enumerate(given):
        if isinstance(each, str):
            name = each.rpartition(":")[2]
            keeps, version = _imported(each, folder, number)
        else:
            name = definition_of(each).__name__.strip("<>")
            keeps, version = each, None
        if inspect.isclass(keeps) or inspect.isgeneratorfunction(keeps) or inspect.iscoroutinefunction(keeps):
            raise UserError(f"the filter {name} must be a plain function of a record, which returns True to keep it.")
        reason = f"{name}_{number + 1}" if name in taken else name
        taken.add(reason)
        filters.append(Filter(reason, keeps, version))
    return filters


def _imported(reference: str, folder: Path, number: int) -> tuple[Keeps, str]:
    # Each stays imported beside the others, since importing one for a setting undoes that setting's last import.
    with _importing:
        code = load_code(reference, folder, option("filter") + " " * number)
    if code.files:
        return code.factory, digest({name: source.hex() for name, source in code.files.items()})
    installed = getattr(inspect.getmodule(definition_of(code.factory)), "__file__", None)
    return code.factory, sha256_of(Path(installed)) if installed else ""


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
                verdict = each.keeps(dict(record))
                if isinstance(verdict, str | dict):  # which is true, whatever it holds
                    raise TypeError(f"it returned a {type(verdict).__name__}, and must return True or False")
                if not verdict:
                    return number
            except Exception:
                with users_traceback(f"{part.place}: the filter {each.reason}", f" The fields: {', '.join(record)}."):
                    raise
        return None
