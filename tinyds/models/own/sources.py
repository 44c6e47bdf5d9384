"""Finds the source files that a user's model needs. They go into its checkpoints, so no other may be among them."""

import ast
import builtins
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

_PACKAGE = Path(__file__).parents[2]
_imports_run: set[tuple[str, int]] = set()  # the file and the line of each import that a model has been seen to run


@contextlib.contextmanager
def imports_being_run() -> Iterator[None]:
    """Take note of the import statements that run, even those of a module that is loaded already."""
    original = builtins.__import__

    def noting(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        _imports_run.add((caller.f_code.co_filename, caller.f_lineno))
        return original(*args, **kwargs)

    with mock.patch.object(builtins, "__import__", noting):
        yield


def file_of(parts: list[str], folder: Path) -> Path | None:
    """The file of the module with this dotted name, if it is in `folder`."""
    stem = folder.joinpath(*parts)
    candidates = [stem / "__init__.py", *([stem.with_name(f"{stem.name}.py")] if parts else [])]
    return next((path for path in candidates if path.is_file()), None)


def source_files(first: Path, root: Path, only_loaded: bool = False) -> dict[str, bytes]:
    """The content of a file, and of all that it imports from `root`, directly or not."""
    files: dict[str, bytes] = {}
    unread = [first, *(folder / "__init__.py" for folder in first.parents if root in folder.parents)]
    while unread:
        path = unread.pop()
        if not path.is_file() or not path.is_relative_to(root) or path.is_relative_to(_PACKAGE):
            continue
        name = path.relative_to(root).as_posix()
        if name not in files:
            files[name] = path.read_bytes()
            unread += _imported_files(files[name], path, root, only_loaded)
    return files


def _imported_files(source: bytes, path: Path, root: Path, only_loaded: bool) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it gives the message
        return
    for node in _statements_that_run(tree, path) if only_loaded else ast.walk(tree):
        if isinstance(node, ast.Import):
            folder, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = path.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            yield from filter(None, (file_of(parts[:length], folder) for length in range(1, len(parts) + 1)))


def _statements_that_run(tree: ast.Module, path: Path) -> Iterator[ast.AST]:
    """Those that were seen to run. A file that the user's program imported was not watched, so add its top level."""
    lines = {
        line for file, line in _imports_run if Path(file).name == path.name and Path(file).resolve() == path.resolve()
    }
    yield from (node for node in ast.walk(tree) if getattr(node, "lineno", None) in lines)
    unread: list[ast.AST] = list(tree.body)
    while unread:
        node = unread.pop()
        yield node
        if isinstance(node, ast.If) and any(name in ast.unparse(node.test) for name in ("__main__", "TYPE_CHECKING")):
            unread += node.orelse
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            unread += ast.iter_child_nodes(node)
