"""Opens and checks the packed folders of `data.eval_path`."""

import shlex
from collections.abc import Sequence

from tinyds.core.errors import UserError
from tinyds.data.checks import has_ids_of
from tinyds.data.packed import Corpus, PackedFolder, TokenStream
from tinyds.tokenization.tokenizer import Tokenizer, open_tokenizer, same_tokenizer

_SPLITS = ("validation", "test", "train")  # the first of these that a folder has is scored


def held_out_streams(paths: Sequence[str], corpus: Corpus, tokenizer: Tokenizer) -> dict[str, TokenStream]:
    """The split to score in each folder, under a name that no other folder and no source of a mixture has."""
    sources = corpus.streams("validation") if len(corpus.folders) > 1 else {}
    folders = {folder.path.resolve(): folder for folder in map(PackedFolder, paths)}
    for source in sources.values():  # which is scored already
        folders.pop(source.folder.path.resolve(), None)
    names = [path.name for path in folders]
    streams: dict[str, TokenStream] = {}
    for number, (name, folder) in enumerate(zip(names, folders.values(), strict=True), 1):
        folder.require_intact()
        _require_same_ids(folder, corpus.primary, tokenizer)
        distinct = f"{name}-{number}" if names.count(name) > 1 else name
        while distinct in sources or distinct in streams:
            distinct += "-eval"
        streams[distinct] = _untrained_split(folder, corpus)
    return streams


def _require_same_ids(folder: PackedFolder, training: PackedFolder, tokenizer: Tokenizer) -> None:
    if not (has_ids_of(training, folder) and same_tokenizer(tokenizer, open_tokenizer(folder.tokenizer_path))):
        raise UserError(
            f"{folder.path}, in data.eval_path, was packed with another tokenizer than {training.path}. Pack it again: "
            f"tinyds prep YOUR_TEXT --tokenizer {shlex.quote(str(training.tokenizer_path))} --out NEW_FOLDER"
        )


def _untrained_split(folder: PackedFolder, corpus: Corpus) -> TokenStream:
    split = next(filter(folder.has, _SPLITS), _SPLITS[0])
    stream = folder.stream(split)
    trained_on = {shard.sha256 for source in corpus.train for shard in source.folder.manifest.splits["train"].shards}
    if any(shard.sha256 in trained_on for shard in folder.manifest.splits[split].shards):
        raise UserError(
            f"{folder.path}, in data.eval_path, is not held out: data.path trains on the tokens of its {split} split. "
            "Give another folder, or pack this one with a validation split of its own."
        )
    return stream
