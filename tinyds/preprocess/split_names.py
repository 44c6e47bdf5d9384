"""Tells from their names which files belong to a held-out split."""

import re
from pathlib import Path

from tinyds.preprocess.readers.files import kind_of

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
