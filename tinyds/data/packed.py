"""Opens packed folders, at a cost that does not grow with their tokens, and checks that they suit their use."""

import bisect
import functools
import itertools
import math
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.files import inside
from tinyds.data.manifest import TOKENIZER, ChatManifest, ChatSplit, PairManifest, check_metadata, read_manifest
from tinyds.data.shard_file import WAY_OUT, ShardFile
from tinyds.data.stored import StoredShard, fetch_metadata, fetch_shards
from tinyds.storage.urls import storage_url
from tinyds.tokenization.chat import marks
from tinyds.tokenization.tokenizer import Tokenizer, open_tokenizer, same_tokenizer

CHECKED_TOKENS = 40_000_000  # so many are hashed on opening, to find damage early. The rest are checked when read

_SAMPLED_TOKENS = 1 << 20


class PackedFolder:
    def __init__(self, path: str | Path) -> None:
        url = storage_url(path)
        self.mirror = fetch_metadata(url) if url else None
        self.path = self.mirror.path if self.mirror else Path(path).expanduser()
        shard_file = (
            functools.partial(StoredShard, self.mirror) if self.mirror else functools.partial(ShardFile, self.path)
        )
        self.manifest = read_manifest(self.path)
        self.is_chat = isinstance(self.manifest, ChatManifest)  # which pairs are too
        self.has_pairs = isinstance(self.manifest, PairManifest)
        self.tokenizer_path = inside(self.path, TOKENIZER)
        self.shards = {
            name: [shard_file(shard, self.manifest.dtype) for shard in split.shards]
            for name, split in self.manifest.splits.items()
        }
        self._metadata_damage, self.warnings = check_metadata(self.path, self.manifest)

    def fetch(self, *splits: str) -> None:
        """If the folder is in object storage, fetch the shards of these splits, and do not wait for each to be read."""
        if self.mirror:
            fetch_shards(self.mirror, [shard for split in splits for shard in self.shards[split]])

    def has(self, split: str) -> bool:
        return split in self.manifest.splits and self.manifest.splits[split].tokens > 1

    def stream(self, split: str) -> "TokenStream":
        if not self.has(split):
            raise self.missing_split(split)
        return TokenStream(self, split)

    def missing_split(self, split: str) -> UserError:
        present = ", ".join(name for name in self.manifest.splits if self.has(name)) or "none"
        return UserError(f"{self.path} has no tokens in a {split} split (it has: {present}). Prep it with one.")

    def damage(self, checked_tokens: float = CHECKED_TOKENS) -> list[str]:
        """What is wrong with the manifest, the tokenizer and the shards. Only some of the shards are hashed."""
        problems = list(self._metadata_damage)
        held_out_first = sorted(self.shards, key=lambda split: split == "train")  # a run reads those last
        for shard in (shard for split in held_out_first for shard in self.shards[split]):
            hashed = shard.tokens <= checked_tokens
            if hashed:
                checked_tokens -= shard.tokens
            if problem := shard.damage(hashed):
                problems.append(problem)
        return problems

    def require_intact(self) -> None:
        if problems := self.damage(CHECKED_TOKENS):
            raise UserError(f"{problems[0]}. {WAY_OUT}")


class TokenStream:
    """One split, as a single run of token ids across its shards."""

    def __init__(self, folder: PackedFolder, split: str) -> None:
        self.folder = folder
        self.split = split
        counts = folder.manifest.splits[split]
        self.bytes = counts.bytes
        self.documents = counts.documents
        self.scored_tokens = counts.scored_tokens if isinstance(counts, ChatSplit) else counts.tokens - 1
        self.shards = folder.shards[split]
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in self.shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def samples(self, seq_len: int) -> int:
        """Text leaves out a last, short sample. Conversations keep it, and the loader pads it."""
        return math.ceil(len(self) / seq_len) if self.folder.is_chat else (len(self) - 1) // seq_len

    def window(self, index: int, seq_len: int) -> np.ndarray:
        """Read sample `index`: its inputs and one more token, so that every position has a target."""
        return self.read(index * seq_len, (index + 1) * seq_len + 1)

    def shards_under(self, index: int, seq_len: int) -> range:
        """The numbers of the shards that sample `index` lies in."""
        last = min((index + 1) * seq_len, len(self) - 1)
        return range(self._shard_at(index * seq_len), self._shard_at(last) + 1)

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop`, with any marks that they have."""
        parts = []
        while start < min(stop, len(self)):
            number = self._shard_at(start)
            parts.append(self.shards[number].read(start - self._starts[number], stop - self._starts[number]))
            start += len(parts[-1])
        tokens = np.concatenate(parts, dtype=np.int64)
        ids = marks.ids_of(tokens) if self.folder.is_chat else tokens
        if ids.max() >= self.folder.manifest.vocab_size:
            raise UserError(f"{self.folder.path} is damaged: it holds ids outside its vocabulary. Run prep again.")
        return tokens

    def _shard_at(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position) - 1


class Corpus:
    """What `data.path` names: one packed folder, or several with weights."""

    def __init__(self, path: str | Mapping[str, float]) -> None:
        self.path = path if isinstance(path, str) else dict(path)
        weights = {path: 1.0} if isinstance(path, str) else path
        self.folders = [PackedFolder(name) for name in weights]
        self.weights = list(weights.values())
        for folder in self.folders:
            folder.require_intact()
        # The folder whose tokenizer the model gets. Chat data may have added a template and tokens to the others'.
        self.primary = max(self.folders, key=lambda folder: (folder.is_chat, folder.manifest.vocab_size))
        self.warnings = [warning for folder in self.folders for warning in folder.warnings]

    @functools.cached_property
    def train(self) -> list[TokenStream]:
        return [folder.stream("train") for folder in self.folders]

    def streams(self, split: str) -> dict[str, TokenStream]:
        """The split of each folder that has it, under a short and distinct name for the folder."""
        names = [folder.path.resolve().name for folder in self.folders]
        if len(set(names)) < len(names):
            names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
        return {
            name: folder.stream(split) for name, folder in zip(names, self.folders, strict=True) if folder.has(split)
        }

    def identity(self) -> list[tuple[str, float]]:
        """Each source's fingerprint and its share of the mixture, which do not depend on where it lies."""
        shares = shares_of(self.weights)
        return [(folder.manifest.fingerprint, share) for folder, share in zip(self.folders, shares, strict=True)]

    def samples(self, seq_len: int) -> int:
        return sum(stream.samples(seq_len) for stream in self.train)


def shares_of(weights: list[float]) -> list[float]:
    return [round(weight / sum(weights), 12) for weight in weights]


def document_start_id(corpus: Corpus, tokenizer: Tokenizer) -> int | None:
    """The BOS, if it marks where documents start.

    One that the tokenizer does not add counts only where it stands in for the EOS: a chat model's may open each turn.
    """
    manifest = corpus.primary.manifest
    bos_id = tokenizer.bos_token_id if manifest.bos_id is None else manifest.bos_id
    if bos_id in (None, manifest.eos_id):
        return None
    if manifest.bos_id is not None:
        return bos_id
    texts = (stream for stream in corpus.streams("train").values() if not stream.folder.is_chat)
    samples = (stream.read(0, _SAMPLED_TOKENS) for stream in texts)
    # The last token is left out, because prep may have ended the stream with an EOS.
    return bos_id if any(bos_id in ids[1:] and manifest.eos_id not in ids[:-1] for ids in samples) else None


def undivided_folders(corpus: Corpus, start_id: int | None) -> list[PackedFolder]:
    """The folders in which nothing separates the documents."""
    found = []
    for stream in corpus.train:
        manifest = stream.folder.manifest
        if stream.folder.is_chat or manifest.splits["train"].documents > 1:
            continue
        ids = stream.read(0, _SAMPLED_TOKENS)
        if manifest.eos_id not in ids[:-1] and (start_id is None or start_id not in ids[1:]):
            found.append(stream.folder)
    return found


def sequence_length(asked: int | None, is_stated: bool, corpus: Corpus, context: int | None) -> int:
    """The length that was asked for, or else the data's block size, at most the model's context.

    Blocks of conversations cannot be cut, so their size overrules a length that the user has not stated.
    """
    chat_folders = [folder for folder in corpus.folders if folder.is_chat]
    if chat_folders and not (asked and is_stated):
        asked = max(folder.manifest.block_size for folder in chat_folders)
    for folder in chat_folders:
        check_blocks_stay_whole(folder, asked or 0, context)
    if asked and context and asked > context:
        raise UserError(
            f"a sequence of {asked:,} tokens is longer than the model's context of {context:,}. Shorten it, or "
            "raise model.max_position_embeddings, or whatever your own class calls that."
        )
    block_size = corpus.primary.manifest.block_size
    return asked or min(block_size, context or block_size)


def check_blocks_stay_whole(folder: PackedFolder, seq_len: int, context: int | None) -> None:
    """Refuse a length of sequence, or a context, that would cut a chat folder's conversations."""
    block_size = folder.manifest.block_size
    if context and block_size > context:
        problem, size = f"the model's context is {context:,}", min(context, seq_len)
    elif seq_len % block_size:
        problem, size = f"sequences of {seq_len:,} would cut them", seq_len
    else:
        return
    raise UserError(
        f"{folder.path} holds conversations in blocks of {block_size:,} tokens, and {problem}. Pack them again with "
        f"--block-size {size}."
    )


def tokenizer_of(corpus: Corpus, expected: str | None = None) -> Tokenizer:
    """Open the corpus's tokenizer. All its folders must share it, and it must match any that is `expected`."""
    primary = corpus.primary
    tokenizer = open_tokenizer(primary.tokenizer_path)
    for folder in corpus.folders:
        if folder is primary:
            continue
        packed_with = open_tokenizer(folder.tokenizer_path)
        require_tokenizer(str(primary.tokenizer_path), tokenizer, folder, packed_with)
        if not has_ids_of(primary, folder):
            raise UserError(
                f"{primary.path} and {folder.path} differ in vocabulary or EOS. Pack both with one tokenizer."
            )
        if folder.is_chat and packed_with.chat_template not in (None, tokenizer.chat_template):
            raise UserError(f"{primary.path} and {folder.path} have different chat templates. Pack both with one.")
    if expected:
        require_tokenizer(expected, open_tokenizer(expected), primary, tokenizer)
    return tokenizer


def has_ids_of(training: PackedFolder, other: PackedFolder) -> bool:
    """Whether a model for one folder has the ids and the EOS of another. Chat data may have added tokens."""
    ours, theirs = training.manifest, other.manifest
    fits = theirs.vocab_size <= ours.vocab_size if training.is_chat else theirs.vocab_size == ours.vocab_size
    return fits and theirs.eos_id == ours.eos_id


def require_tokenizer(name: str, expected: Tokenizer, data: PackedFolder, packed_with: Tokenizer) -> None:
    if not same_tokenizer(expected, packed_with):
        raise UserError(
            f"{data.path} was packed with another tokenizer than that of {name}. Pack the text again: "
            f"tinyds prep YOUR_TEXT --tokenizer {shlex.quote(name)} --out NEW_FOLDER"
        )
