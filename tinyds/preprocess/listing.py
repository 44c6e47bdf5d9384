"""Tells from their names which files of a folder make up its corpus, and which belong to a held-out split."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tinyds.core.allow import Refusal
from tinyds.core.errors import UserError
from tinyds.data.manifest import JOB_RECORD
from tinyds.preprocess.readers.files import ID_KINDS, kind_of
from tinyds.preprocess.readers.streams import is_binary, is_container, open_bytes

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    "test": "test",
}
_WORDS_IN_NAMES = {
    **SPLIT_WORDS,
    **dict.fromkeys(["eval", "evaluation", "validate", "heldout", "holdout", "valset", "devset"], "validation"),
    **dict.fromkeys(["testing", "testset"], "test"),
    "trainset": "train",
}
# What numbers a split's files, as in test-00000-of-00002-8c7c51afc6d45980, and what says nothing of the corpus.
_FILLER = re.compile(r"[0-9a-f]{16,}|(?<![a-z])(of|part|shard|chunk|split|set|data)(?![a-z])")
_MANUALS = (".md", ".rst")
_PLAIN_TEXT = ("", ".raw", ".tokens")  # the last two are WikiText's

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state|manifest|prep|tokenizer(_config)?)\.json", re.I
)
# These may be part of a corpus of manuals or code, but not of a dataset that comes in splits.
_ABOUT_THE_SPLITS = re.compile(
    r"(changelog|changes|history|notes?|notice|citation|contributing|authors|datasheet|meta(data)?|stats|info)(\.\w+)?",
    re.I,
)
_SIDE_FILE = re.compile(
    r".*_indexmap_.*\.npy|.*[-_](doc(ument)?|sample|shuffle|dataset)_(idx|index)\.npy"  # Megatron's index maps
    r"|[0-9a-f]{32}([-_].*)?(\.dsc|-description\.txt)"  # and its descriptions of them
    r"|.*\.idx(\.npy|\.info)?|.*\.ds\.(index|metadata|loss)"  # the indexes of Megatron, NeMo and datatrove
    r"|(special_tokens_map|added_tokens|generation_config)\.json|(sha\d+|md5)sums?(\.txt)?|checksums?\.\w+",
    re.I,
)
_BPE_FILES = ("vocab.json", "merges.txt")


def split_named_in(path: Path, words: dict[str, str] = SPLIT_WORDS) -> str | None:
    """Return the split that a word in the file's name gives, or else one in the nearest folder that has any."""
    found = (word for part in reversed(path.parts) for word in re.findall(r"[a-z]+", _in_lower_case(part)))
    return next((words[word] for word in found if word in words), None)


def splits_of_a_dataset(names: list[Path]) -> list[str] | None:
    """Return each file's split, if every name has one and `train` is one of several."""
    for words in (SPLIT_WORDS, _WORDS_IN_NAMES):
        splits = [split_named_in(name, words) for name in names]
        if None not in splits and "train" in splits and len(set(splits)) > 1:
            return [str(split) for split in splits]
    return None


def splits_of(names: list[Path]) -> list[str | None]:
    """Return the split that each path plainly names, if any: `val.txt` does, and `the-acid-test.txt` does not."""
    if splits := splits_of_a_dataset(names):
        return list(splits)
    has_train = any(split_named_in(name, _WORDS_IN_NAMES) == "train" for name in names)
    # The corpora, such as "stories" for stories-a.txt and for stories-train.txt.
    corpora = set()
    for name in names:
        split, rest = _named_by(name.name)
        if split in (None, "train"):
            corpora.update([rest, rest[:-1]] if rest and len(rest[-1]) == 1 else [rest])
    return [_plainly_named(name, corpora, has_train) for name in names]


def _plainly_named(path: Path, corpora: set[tuple[str, ...]], has_train: bool) -> str | None:
    is_code = kind_of(path) is None and path.suffix not in _PLAIN_TEXT
    is_manual = path.suffix.lower() in _MANUALS
    if is_code:  # where test_loader.py and dev/ are part of the corpus
        return None
    split, rest = _named_by(path.name)
    if split is None or rest:  # a name that is only a split's says more than its folder does
        for folder in reversed(path.parts[:-1]):
            folders_split, other_words = _named_by(folder)
            if folders_split and not other_words and (has_train or not is_manual):
                return folders_split
    if split is None or (is_manual and not has_train):
        return None
    is_table = kind_of(path) not in (None, "text")  # which is named for a dataset, and not for one document
    ends_the_name = _words(path.name)[-1] in _WORDS_IN_NAMES
    if not rest or rest in corpora or (is_table and (has_train or ends_the_name)):
        return split
    return None


def _named_by(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the split that the last such word in a name gives, and the name's other words."""
    words = _words(name)
    for index, word in reversed(list(enumerate(words))):
        if word in _WORDS_IN_NAMES:
            return _WORDS_IN_NAMES[word], (*words[:index], *words[index + 1 :])
    return None, tuple(words)


def _words(name: str) -> list[str]:
    path = Path(name)
    while kind_of(path):
        path = path.with_suffix("")
    return re.findall(r"[^\W\d_]+", _FILLER.sub(" ", _in_lower_case(path.name)))


def _in_lower_case(name: str) -> str:
    """Lower the case, and keep the words of a name such as valData apart."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def walk(folder: Path, out: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `folder` in sorted order. A hidden or packed folder is yielded, but not entered.

    `above` holds the folders that lead here, so that a link back to one of them is not followed.
    """
    above = (*above, folder.resolve())
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir() or entry.name.startswith(".") or (entry / JOB_RECORD).exists():
            yield entry
        elif entry.resolve() not in (*above, out.resolve()):
            yield from walk(entry, out, above)


def data_files(folder: Path, files: list[Path]) -> list[Path]:
    """Choose the files of a folder that make up its corpus."""
    files = list(filter(_may_be_data, files))
    ids = [file for file in files if kind_of(file) in ID_KINDS]
    # nanoGPT leaves train.bin beside the text that it was made from.
    if any(split_named_in(file.relative_to(folder)) == "train" for file in ids):
        return ids
    known = [file for file in files if kind_of(file) not in (None, *ID_KINDS)]
    return known or ids or [file for file in files if _holds_text(file)]


def is_side_file(file: Path) -> bool:
    """Whether a tool wrote this file to index or describe the data beside it."""
    if file.name in _BPE_FILES:
        return all(file.with_name(name).exists() for name in _BPE_FILES)
    if file.name.endswith(".csv.gz"):  # Dolma lists the documents of each array so
        return file.with_name(f"{file.name.removesuffix('.csv.gz')}.npy").exists()
    return bool(_SIDE_FILE.fullmatch(file.name))


def notes_on_a_dataset(names: list[Path]) -> list[Path]:
    """Return the files such as CHANGELOG.md, if all the others are a dataset that comes in splits."""

    def is_note(name: Path) -> bool:
        is_named_so = name.suffix.lower() == ".md" or _ABOUT_THE_DATA.fullmatch(name.name)
        return split_named_in(name) is None and bool(is_named_so or _ABOUT_THE_SPLITS.fullmatch(name.name))

    return list(filter(is_note, names)) if splits_of_a_dataset([name for name in names if not is_note(name)]) else []


def doubt_of_what_is_ignored(folder: Path, read: list[Path], ignored: list[Path]) -> Refusal | None:
    """Doubt a choice of files that are small beside ignored ones that hold text, such as code beside a notes.txt."""
    by_suffix = defaultdict(list)
    for file in filter(_may_be_data, ignored):
        by_suffix[file.suffix].append(file)
    sizes = {
        suffix: sum(file.stat().st_size for file in files)
        for suffix, files in by_suffix.items()
        if _may_hold_documents(files[0])  # one file speaks for its kind, since there may be millions
    }
    read_bytes = sum(file.stat().st_size for file in read)
    if not read or sum(sizes.values()) <= 4 * read_bytes:
        return None
    suffix = max(sizes, key=lambda suffix: sizes[suffix])
    pattern = shlex.quote(f"{glob.escape(str(folder))}/**/*{suffix}")
    return Refusal(
        "ignored-files",
        f"only {read_bytes / (read_bytes + sum(sizes.values())):.1%} of the data in {folder} is read, and most of the "
        f"rest is in files such as {by_suffix[suffix][0].name}",
        f"Unpack any archives, or name the files with a glob such as {pattern} in place of the folder",
    )


def _may_be_data(file: Path) -> bool:
    if not file.is_file() or file.name.startswith("."):
        return False
    return not (_ABOUT_THE_DATA.fullmatch(file.name) or is_side_file(file))


def _may_hold_documents(file: Path) -> bool:
    """Whether a file is text or could have text inside it, unlike a picture or an array of embeddings."""
    if kind_of(file):
        return kind_of(file) not in ID_KINDS or file.with_suffix(".idx").exists()
    try:
        with open_bytes(file) as content:
            return is_container(content.peek()) or not is_binary(content.peek())
    except UserError:  # an ignored file is no reason to stop
        return False


def _holds_text(file: Path) -> bool:
    with open_bytes(file) as content:
        return not is_binary(content.peek())
