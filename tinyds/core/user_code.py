"""Imports a user's class or function, such as a model or a loss, and finds the source files that it needs.

A model's files go into its checkpoints, so no other may be among them.
"""

import ast
import builtins
import contextlib
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import re
import sys
import traceback
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from tinyds.core.errors import TinydsError, UserError, did_you_mean

Factory = Callable[..., Any]

MODEL = "model.module"

_loadings = itertools.count()
_given: dict[tuple[str, str, str], Factory] = {}  # what `train` was given, by setting, name and digest of its source
_being_imported: list[str] = []
_last_imports: dict[str, contextlib.ExitStack] = defaultdict(contextlib.ExitStack)  # undoes each setting's

_PACKAGE = Path(__file__).parents[1]
_PRESETS = "tinyds/presets/"  # a model there is found wherever tinyds is installed, and is saved as a user's would be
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
        if not path.is_file() or not path.is_relative_to(root) or _is_tinyds(path):
            continue
        name = path.relative_to(root).as_posix()
        if name not in files:
            files[name] = path.read_bytes()
            unread += _imported_files(files[name], path, root, only_loaded)
    return files


def _is_tinyds(path: Path) -> bool:
    return path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE.parent / _PRESETS)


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


@dataclass(frozen=True)
class UserCode:
    factory: Factory
    reference: str  # FILE.py:NAME or package.module:NAME, as it is found from a folder that holds `files`
    files: Mapping[str, bytes]  # by relative path. An installed package has none
    first_file: Path | None = None
    root: Path = Path()  # that `files` are relative to
    is_given: bool = False  # as an object, by the program that is running

    def digest(self) -> str:
        """A digest of the source. A program's file changes for other reasons too, so there only the object counts."""
        if not self.is_given:
            return f"files:{_digest(self.loaded_files())}"
        source = ""
        with contextlib.suppress(OSError, TypeError):  # it was typed at a prompt
            source = inspect.getsource(definition_of(self.factory))
        return f"object:{_digest({'': source.encode()})}"

    def has_changed_since(self, digest: str) -> bool:
        now = self.digest()
        return now != digest and now.partition(":")[0] == digest.partition(":")[0]

    def loaded_files(self) -> dict[str, bytes]:
        """Those of `files` that importing or running the model has loaded so far. The others may hold anything."""
        needed = source_files(self.first_file, self.root, only_loaded=True) if self.first_file else {}
        return {name: content for name, content in self.files.items() if name in needed}


def names_code(value: Any) -> bool:
    """Whether a setting's value is FILE.py:NAME or package.module:NAME, and not the name of something built in."""
    return isinstance(value, str) and ":" in value


def load_code(reference: str, folder: Path | None = None, setting: str = MODEL, adds: bool = False) -> UserCode:
    """Run the code that `setting` names as `reference`, which is relative to `folder` or the working directory.

    What was imported for that setting before is forgotten, unless this `adds` to it. The last run's files may have had
    the same names, or may since have changed.
    """
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise UserError(f"{setting} cannot be {reference}: write FILE.py:NAME, or package.module:NAME.")
    base = _PACKAGE.parent if location.startswith(_PRESETS) else (folder or Path()).absolute()
    is_file = location.endswith(".py")
    path: Path | None
    if is_file:
        path = base / Path(location).expanduser()
        if not path.is_file():
            raise UserError(f"{setting} names {location}, and there is no such file. Check the path.")
        root, location = path.parent, path.name
        if package := _package_imported_by(path):
            root, is_file = package.parent, False
            location = ".".join(path.relative_to(root).with_suffix("").parts)
    else:
        root, path = _find_module(location, base)
    files = source_files(path, root) if path else {}
    if (setting, name, _digest(files)) in _given:
        return UserCode(_given[setting, name, _digest(files)], f"{location}:{name}", files, path, root, is_given=True)
    if not is_importable(reference):
        raise UserError(f"{name} was not defined at the top level of a file, so only its own program can build it.")
    if not adds:
        _last_imports[setting].close()
    with users_traceback(f"importing {location}"), imports_being_run():
        _being_imported.append(location)
        try:
            module = _import(location, root, is_file, _last_imports[setting])
        finally:
            _being_imported.pop()
    return UserCode(_attribute(module, name, location), f"{location}:{name}", files, path, root)


def _package_imported_by(path: Path) -> Path | None:
    """A folder above a file that the file imports by name, as nanochat/gpt.py does with `nanochat.common`."""
    imported = set(re.findall(rb"(?m)^\s*(?:from|import) +(\w+)", path.read_bytes()))
    for folder in path.parents:
        parts = path.relative_to(folder).with_suffix("").parts
        is_beside_it = file_of([folder.name], path.parent) if folder.name else None
        is_named = folder.name.encode() in imported and all(map(str.isidentifier, parts)) and not is_beside_it
        if is_named and folder != _PACKAGE and not _is_another_package(folder):
            return folder
    return None


def _is_another_package(folder: Path) -> bool:
    """Whether importing the folder's name gives something else, as for a project in a folder named `torch`."""
    found = importlib.machinery.PathFinder.find_spec(folder.name)
    places = found.submodule_search_locations or [] if found else [folder]
    return folder.name in sys.stdlib_module_names or folder.resolve() not in [Path(place).resolve() for place in places]


def definition_of(given: Factory) -> Any:
    """The class or function that an object is, or else is a partial or an instance of."""
    if isinstance(given, functools.partial):
        return definition_of(given.func)
    return given if inspect.isclass(given) or inspect.isroutine(given) else type(given)


def reference_to(factory: Factory, setting: str = MODEL) -> str:
    """The value of `setting` that stands for a callable. In this process it gives that very object."""
    named = definition_of(factory)
    module = sys.modules.get(named.__module__)
    path = Path(getattr(module, "__file__", None) or "")
    if path.is_file() and not _is_installed(path) and not getattr(module, "__package__", None):
        location, files = str(path), source_files(path, path.parent)
    else:
        location = named.__module__
        root, source = _find_module(location, Path().absolute())
        files = source_files(source, root) if source else {}
    name = named.__qualname__
    if named is not factory:
        name = f"<{'partial' if isinstance(factory, functools.partial) else 'instance of'} {name}>"
    _given[setting, name, _digest(files)] = factory
    return f"{location}:{name}"


def settings_for(factory: Factory, setting: str, prefix: str | None) -> dict[str, Any]:
    """The settings that stand for a callable. A partial's plain keywords are settings too, if they have a `prefix`."""
    if prefix and isinstance(factory, functools.partial) and not factory.args:
        keywords = {f"{prefix}{name}": value for name, value in factory.keywords.items()}
        if all(isinstance(value, int | float | str | None) for value in keywords.values()):
            return settings_for(factory.func, setting, prefix) | keywords
    return {setting: reference_to(factory, setting)}


def is_importable(reference: str) -> bool:
    """Whether another process can find what a reference names, as it cannot a lambda or a notebook's class."""
    return "<" not in reference.rpartition(":")[2] and not reference.startswith("__main__:")


def refuse_if_importing() -> None:
    if _being_imported:
        raise UserError(
            f"{_being_imported[-1]} starts training when tinyds imports it. Put that call under "
            '`if __name__ == "__main__":`.'
        )


@contextlib.contextmanager
def users_traceback(doing: str, advice: str = "") -> Iterator[None]:
    """Turn an exception in the user's code into an error that shows its traceback, without tinyds's own frames."""
    try:
        yield
    except TinydsError:
        raise
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        frames = [frame for frame in report.stack if not _is_plumbing(frame)]
        report.stack = traceback.StackSummary.from_list(frames)
        raise UserError(f"{doing} failed.{advice}\n{''.join(report.format()).rstrip()}") from error


def _is_plumbing(frame: traceback.FrameSummary) -> bool:
    in_library = any(part in frame.filename for part in ("importlib", "contextlib", "torch/nn/modules/module.py"))
    return in_library or Path(frame.filename).is_relative_to(_PACKAGE)


def _find_module(name: str, base: Path) -> tuple[Path, Path | None]:
    """The folder from which a module is imported, and its file unless it is installed. Nothing is run."""
    parts = name.split(".")
    for folder in (base, *(Path(entry).absolute() for entry in sys.path)):
        if path := file_of(parts, folder):
            return (base, None) if _is_installed(path) else (folder, path)
    return base, None


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(_PACKAGE)


def _import(location: str, root: Path, is_file: bool, last_import: contextlib.ExitStack) -> types.ModuleType:
    known = set(sys.modules)
    sys.path.insert(0, str(root))  # it stays, for imports inside the model's methods
    last_import.callback(_forget, root, known)
    importlib.invalidate_caches()
    if is_file:  # the folder becomes a package, so that relative imports work and the file may have any name
        package = types.ModuleType(f"tinyds_model_{next(_loadings)}")
        package.__path__ = [str(root)]
        sys.modules[package.__name__] = package
        location = f"{package.__name__}.{location.removesuffix('.py')}"
    writes_none = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # which would land in a checkpoint
    try:
        return importlib.import_module(location)
    finally:
        sys.dont_write_bytecode = writes_none


def _forget(root: Path, known: set[str]) -> None:
    with contextlib.suppress(ValueError):
        sys.path.remove(str(root))
    for name in sys.modules.keys() - known:
        is_local = not name.startswith("tinyds") and (root / name.partition(".")[0]).is_dir()
        if is_local or (root / f"{name}.py").is_file():
            del sys.modules[name]


def _attribute(module: types.ModuleType, name: str, location: str) -> Factory:
    try:
        factory = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        callables = [each for each, value in vars(module).items() if callable(value)]
        raise UserError(f"{location} defines no {name}.{did_you_mean(name, callables)}") from None
    if not callable(factory):
        raise UserError(f"{name} in {location} is a {type(factory).__name__}. Name a class, or a function.")
    return factory


def _digest(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()


def is_instance(factory: Any) -> bool:
    """Whether this is an object that has been built already, and not a class or a function that builds one."""
    inner = factory.func if isinstance(factory, functools.partial) else factory
    return not (inspect.isclass(inner) or inspect.isroutine(inner))


def parameters_of(factory: Factory) -> Mapping[str, inspect.Parameter]:
    with contextlib.suppress(NameError):  # an annotation that names something imported only for type checkers
        return inspect.signature(factory, eval_str=True).parameters
    return inspect.signature(factory).parameters


def by_keyword(parameters: Iterable[inspect.Parameter]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that have names, and whether any other keyword is taken too."""
    listed = list(parameters)
    named = {each.name: each for each in listed if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return named, any(each.kind == each.VAR_KEYWORD for each in listed)
