"""Turns the sources that the user typed (files, folders, globs, Hub names) into the inputs of each split."""

import glob
import json
import os
import platform
import re
import sysconfig
from collections import defaultdict
from functools import partial
from pathlib import Path

from tinyds.core.allow import Refusal
from tinyds.core.errors import UserError, did_you_mean, first_line
from tinyds.core.files import inside
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.preprocess.documents import Input
from tinyds.preprocess.listing import (
    SPLIT_WORDS,
    data_files,
    doubt_of_what_is_ignored,
    is_side_file,
    notes_on_a_dataset,
    splits_of,
    walk,
)
from tinyds.preprocess.readers.files import kind_of, read_file
from tinyds.preprocess.readers.objects import ObjectSources
from tinyds.preprocess.settings import HELD_OUT, PrepSettings
from tinyds.storage.mirror import with_content

InputsBySplit = dict[str, list[Input]]

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[^@]+)?(@.+)?")
_BUILT_IN_BYTES = 4_000_000
_BUILT_IN_PACKAGES = ("asyncio", "email", "http", "json", "logging", "unittest", "urllib", "xml")


class InputFinder:
    """Finds the inputs of each split. What it would refuse is left in `doubts`."""

    def __init__(self, settings: PrepSettings, objects: ObjectSources, observer: Observer) -> None:
        self._settings = settings
        self._objects = objects
        self._observer = observer
        self.doubts: list[Refusal] = []

    def find(self) -> InputsBySplit:
        """Return the inputs. A split that is to be taken out of the training text has none."""
        settings = self._settings
        splits: InputsBySplit = defaultdict(list)
        for source, offered in self._training_sources():
            for split, inputs in offered.items():
                if split == "train" or (split in HELD_OUT and getattr(settings, split) is None):
                    splits[split] += inputs
                else:
                    self._observer.note(f"ignored the {split} split of {source}.")
        if not settings.sources:
            splits["train"] = _file_inputs(_standard_library_files(), "the standard library")
            self._observer.note(
                f"no source given, so packing the built-in corpus: {len(splits['train'])} files of Python "
                f"{platform.python_version()}'s standard library. For your own text, run "
                "`tinyds prep FILE_OR_FOLDER` or `make prep DATA=FILE_OR_FOLDER`."
            )
        given = [split for split in HELD_OUT if isinstance(getattr(settings, split), str)]
        for split in given:
            offered = self._open(getattr(settings, split), is_held_out=True)
            splits[split] = offered.get(split) or offered.get("train", [])
        taken = {os.path.realpath(item.name) for split in given for item in splits[split]}
        for split in (*HELD_OUT, "train"):
            splits[split] = self._without_repeats(split, splits[split], set() if split in given else taken)
        if not splits["train"]:
            raise UserError(
                f"nothing is left to train on. Give a source other than those of {option('validation')} and "
                f"{option('test')}."
            )
        return {split: splits[split] for split in ("train", *HELD_OUT) if splits[split] or split in given}

    def _training_sources(self) -> list[tuple[str, InputsBySplit]]:
        """Open each source. Those with no splits of their own may be the splits of one dataset, by their names."""
        sources = self._settings.sources
        if len(sources) > 1:  # as when the shell has expanded a glob
            kept = set(self._without_side_files([Path(source) for source in sources], "the sources"))
            sources = [source for source in sources if Path(source) in kept]
        opened = [(source, self._open(source)) for source in sources]
        paths = {}
        for number, (source, offered) in enumerate(opened):
            if offered.keys() == {"train"} and offered["train"] and offered["train"][0].size is not None:
                path = Path(source).expanduser().absolute()
                if path.is_dir():  # it counts as one of its files would, if that had no name of its own
                    path /= "0" + "".join(Path(offered["train"][0].name).suffixes)
                paths[number] = path
        names = [Path(*name.parts[-2:]) for name in _from_where_they_differ(list(paths.values()))]
        for number, split in zip(paths, self._splits_by_name(names, "the sources"), strict=True):
            source, offered = opened[number]
            opened[number] = (source, {split: offered["train"]})
        return opened

    def _without_repeats(self, split: str, inputs: list[Input], taken: set[str]) -> list[Input]:
        """Return the inputs whose real paths are not `taken`, each once, and add those paths to it."""
        kept = []
        repeats = []
        for item in inputs:
            real = os.path.realpath(item.name)
            if real in taken:
                repeats.append(item.name)
            else:
                kept.append(item)
                taken.add(real)
        if repeats:
            self._observer.note(f"left out of the {split} split, as held out or already read: {_first_few(repeats)}.")
        return kept

    def _open(self, source: str, is_held_out: bool = False) -> InputsBySplit:
        if source in self._objects:
            limit = None if is_held_out else self._settings.limit
            opened = self._objects.splits(source, self._settings, self._observer, limit)
            return _with_standard_split_names({split: [item] for split, item in opened.items()}, source)
        path = Path(source).expanduser()
        if not source:
            raise UserError("a source is an empty string. Give a file, a folder, a glob or a Hub dataset.")
        if path.is_dir():
            return self._open_folder(path, is_held_out)
        if path.exists():
            return {"train": _file_inputs([path], source)}
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 - the pattern may be absolute
        if matches:
            found: set[Path] = set()
            for match in self._without_side_files(matches, source):
                found.update(self._folder_files(match) if match.is_dir() else [match])
            files = sorted(found)
            return self._by_split(dict(zip(_from_where_they_differ(files), files, strict=True)), source, is_held_out)
        looks_like_hub_name = _HUB_NAME.fullmatch(source) and not kind_of(path) and not path.parent.exists()
        if source.startswith("hf:") or looks_like_hub_name:
            from tinyds.preprocess.readers.hub import hub_splits

            return _with_standard_split_names({split: [item] for split, item in hub_splits(source).items()}, source)
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = did_you_mean(path.name, neighbours) or " Give a file, a folder, a glob, or a Hub dataset as OWNER/NAME."
        raise UserError(f"no file or folder matches {source}.{hint}")

    def _open_folder(self, folder: Path, is_held_out: bool) -> InputsBySplit:
        if folder.resolve() == self._settings.out.expanduser().resolve():
            raise UserError(f"{folder} is both a source and {option('out')}. Give {option('out')} a folder of its own.")
        saved = _saved_dataset(folder)
        if saved:
            inputs = {split: _file_inputs(files, str(folder)) for split, files in saved.items()}
            return _with_standard_split_names(inputs, str(folder))
        files = self._folder_files(folder)
        if not files:
            raise UserError(f"{folder} holds no text, JSON, CSV, Parquet, Arrow or id files. Check the path.")
        return self._by_split({file.relative_to(folder): file for file in files}, str(folder), is_held_out)

    def _folder_files(self, folder: Path) -> list[Path]:
        everything = list(walk(folder, self._settings.out))
        files = data_files(folder, everything)
        others = sorted(set(everything) - set(files))
        if others:
            self._note_ignored([file.relative_to(folder) for file in others], str(folder))
            if doubt := doubt_of_what_is_ignored(folder, files, others):
                self.doubts.append(doubt)
        return files

    def _without_side_files(self, paths: list[Path], where: str) -> list[Path]:
        side_files = {path for path in paths if is_side_file(path) and path.is_file()}
        if not side_files or side_files == set(paths):
            return paths
        self._note_ignored(sorted(side_files), where)
        return [path for path in paths if path not in side_files]

    def _by_split(self, files: dict[Path, Path], source: str, is_held_out: bool) -> InputsBySplit:
        """Share out the files of one source by their names, which are the keys of `files`."""
        if notes := set(notes_on_a_dataset(list(files))):
            self._note_ignored(sorted(notes), source)
        names = [name for name in files if name not in notes]
        if is_held_out:  # all of it is, unless it has a training split to leave
            named = splits_of(names)
            splits = [split or "train" for split in named] if "train" in named else ["train"] * len(names)
        else:
            splits = self._splits_by_name(names, source)
        by_split = defaultdict(list)
        for name, split in zip(names, splits, strict=True):
            by_split[split].append(files[name])
        return {split: _file_inputs(members, source) for split, members in by_split.items()}

    def _splits_by_name(self, names: list[Path], where: str) -> list[str]:
        """Return each training file's split. Files that are all named for one split were chosen to be trained on."""
        splits = [split or "train" for split in splits_of(names)]
        all_train = ["train"] * len(names)
        if len(set(splits)) < 2:
            return all_train
        held_out = _first_few([str(name) for name, split in zip(names, splits, strict=True) if split != "train"])
        if "train" not in splits or "held-out-names" in self._settings.allow:
            problem = f"in {where}, training would read files that are named as held out: {held_out}"
            self.doubts.append(Refusal("held-out-names", problem, "Add the training files, or name only one of these"))
            return all_train
        self._observer.note(
            f"the names in {where} hold these out of training: {held_out}. To train on them, add {option('allow')} "
            "held-out-names"
        )
        return splits

    def _note_ignored(self, names: list[Path], where: str) -> None:
        listed = _first_few([str(name) for name in names])
        self._observer.note(f"ignored in {where}: {listed}. To read such a file, name it.")


def _from_where_they_differ(paths: list[Path]) -> list[Path]:
    """Drop the folders that all the paths lie in, whose names say nothing of any one."""
    if not paths:
        return []
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared) for path in paths]


def _saved_dataset(folder: Path) -> dict[str, list[Path]] | None:
    """List the Arrow files of each split, if `datasets` wrote the folder with save_to_disk.

    `load_from_disk` would map the files, so that resident memory grows with the dataset, and is slow to import.
    """

    def arrow_files(part: Path) -> list[Path]:
        state = json.loads(with_content(part / "state.json").read_bytes())
        return [inside(part, entry["filename"]) for entry in state["_data_files"]]

    try:
        index = folder / "dataset_dict.json"
        if index.exists():
            return {
                split: arrow_files(inside(folder, split))
                for split in json.loads(with_content(index).read_bytes())["splits"]
            }
        if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            return {"train": arrow_files(folder)}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is a damaged `datasets` folder ({first_line(error)}). Save it again.") from error
    return None


def _with_standard_split_names(splits: InputsBySplit, source: str) -> InputsBySplit:
    """Rename splits such as `dev` to ours. A dataset's only split is its training split, whatever its name."""
    if len(splits) == 1:
        return {"train": next(iter(splits.values()))}
    renamed: InputsBySplit = defaultdict(list)
    for split, inputs in splits.items():
        renamed[SPLIT_WORDS.get(split.lower(), split)] += inputs
    if "train" not in renamed:
        raise UserError(
            f"{source} has no train split (found: {', '.join(splits)}). "
            "Choose one, as FOLDER/SPLIT or as OWNER/NAME@SPLIT."
        )
    return renamed


def _file_inputs(files: list[Path], source: str) -> list[Input]:
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing or is not a regular file. Prep reads twice, so save a pipe to a file.")
    return [Input(str(file), partial(read_file, file, source), file.stat().st_size, source=source) for file in files]


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def _standard_library_files() -> list[Path]:
    """The built-in corpus, which every machine has.

    It is the running Python's own source: its top-level modules, and then packages if those are too few.
    """
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    total_bytes = 0
    for package in (".", *_BUILT_IN_PACKAGES):
        for path in sorted((root / package).glob("*.py")):
            if total_bytes >= _BUILT_IN_BYTES:
                return files
            # These two describe the installation, and so differ between copies of one Python.
            if not path.name.startswith(("_sysconfigdata", "sitecustomize")):
                files.append(path)
                total_bytes += path.stat().st_size
    return files
