"""manifest.json: what a packed folder holds, and the checks of its tokenizer and prep's record against that.

Prep writes it last, so its presence means that the folder is whole.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt, PositiveInt
from tokenizers import Tokenizer

from tinyds import migrations
from tinyds.core.errors import UserError, did_you_mean, first_line
from tinyds.core.files import inside, sha256_of
from tinyds.tokenization.tokenizer import TOKENIZER_CONFIG, TOKENIZER_JSON, read_fields, token_name

FORMAT_VERSION = 1  # of plain text
CHAT_FORMAT_VERSION = 2
PAIRS_FORMAT_VERSION = 3
MANIFEST = "manifest.json"
JOB_RECORD = "prep.json"
TOKENIZER = "tokenizer"

CONTAMINATED = "contaminated"
# Why prep removes documents, and how that is said. Any other reason is the name of a filter.
BUILT_IN_REASONS = {
    "held_out": "from train, as also held out",
    "in_test": "from validation, as also in the test split",
    CONTAMINATED: "as contaminated by a task's items",
    "duplicate": "as exact duplicates",
    "near_duplicate": "as near duplicates",
}
EXAMPLES_KEPT = 3  # for each reason


class Shard(BaseModel):
    file: str
    tokens: NonNegativeInt
    sha256: str  # of the whole file


class Split(BaseModel):
    documents: NonNegativeInt
    tokens: NonNegativeInt
    bytes: NonNegativeInt  # of the documents' text, in UTF-8
    shards: list[Shard]


class ChatSplit(Split):
    """Its documents are conversations, its bytes are those of their answers, and its tokens include the padding."""

    scored_tokens: NonNegativeInt = 0
    padding: NonNegativeInt = 0


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    block_size: PositiveInt
    dtype: Literal["uint16", "uint32"]
    vocab_size: PositiveInt
    bos_id: int | None
    eos_id: int
    fingerprint: str  # of the content alone: the same tokens give the same value wherever the folder lies
    splits: dict[str, Split]
    # Another program that writes this format may leave these out.
    removed: dict[str, NonNegativeInt] = {}  # documents that prep left out, by the reason
    allowed: list[str] = []  # the refusals that were lifted
    tokenizer_sha256: dict[str, str] = {}  # by file
    checksum: str | None = None  # of all the other fields

    def own_checksum(self) -> str:
        # Defaults are left out, so that a field which is added later does not outdate it.
        return digest(self.model_dump(exclude={"checksum"}, exclude_defaults=True))

    def with_checksums(self, tokenizer_sha256: dict[str, str]) -> "Manifest":
        """A copy with the checksums of the tokenizer's files, and its own."""
        manifest = self.model_copy(update={"tokenizer_sha256": tokenizer_sha256})
        return manifest.model_copy(update={"checksum": manifest.own_checksum()})


class ChatManifest(Manifest):
    """Of whole conversations in blocks, whose tokens carry the marks of tokenization/chat/marks.py."""

    format_version: int = CHAT_FORMAT_VERSION
    splits: dict[str, ChatSplit]  # type: ignore[assignment]
    end_of_turn_ids: list[int]


class PairManifest(ChatManifest):
    """Its conversations come in pairs, the chosen one first, and a pair lies in one block. Its documents are pairs."""

    format_version: int = PAIRS_FORMAT_VERSION


_BY_VERSION: dict[int, type[Manifest]] = {CHAT_FORMAT_VERSION: ChatManifest, PAIRS_FORMAT_VERSION: PairManifest}


class RemovedDocument(BaseModel):
    place: str  # its file and line
    detail: str  # such as what it is a copy of
    text: str  # its start


class JobRecord(BaseModel):
    """prep.json: the job that made a finished folder, and which of its files are ours to replace."""

    job: dict[str, str]
    files: list[str]
    tokenizer_sha256: dict[str, str]
    skipped: dict[str, int]
    examples: dict[str, list[RemovedDocument]] = {}  # the first that were removed, by the reason


def read_job_record(folder: Path) -> JobRecord | None:
    try:
        return JobRecord.model_validate_json((folder / JOB_RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def end_ids(manifest: Manifest) -> list[int]:
    """The ids with which a model that is trained on the data ends what it writes."""
    end_of_turn_ids = manifest.end_of_turn_ids if isinstance(manifest, ChatManifest) else []
    return list(dict.fromkeys([manifest.eos_id, *end_of_turn_ids]))


def fingerprint_of(splits: Mapping[str, Split], vocab_size: int, bos_id: int | None, eos_id: int) -> str:
    """Digest the packed tokens alone, so that the same data has the same value wherever it lies."""
    shards = {name: [shard.sha256 for shard in split.shards] for name, split in splits.items()}
    return digest([vocab_size, bos_id, eos_id, shards])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        others = [str(manifest.parent) for manifest in sorted(folder.parent.glob(f"*/{MANIFEST}"))]
        raise UserError(
            f"no packed data in {folder}.{did_you_mean(str(folder), others)} Run `make prep`, or "
            "`tinyds prep YOUR_TEXT --out DIR` and pass that folder."
        )
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) > PAIRS_FORMAT_VERSION:
            raise UserError(
                f"{folder} is packed in format {version}, and this tinyds reads up to {PAIRS_FORMAT_VERSION}. "
                "Upgrade tinyds."
            )
        fields = migrations.upgrade_manifest(fields, folder / JOB_RECORD)
        return _BY_VERSION.get(version, Manifest).model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or is not ours ({first_line(error)}). Run prep again.") from error


_CONFIG = f"{TOKENIZER}/{TOKENIZER_CONFIG}"


class Findings(NamedTuple):
    damage: list[str]
    warnings: list[str]


def check_metadata(folder: Path, manifest: Manifest) -> Findings:
    """Check everything but the shards. This costs the same for a corpus of any size, bar the manifest's length."""
    recorded = manifest.tokenizer_sha256
    damage = []
    warnings = []
    for name, sha256 in recorded.items():
        path = inside(folder, name)
        if not path.is_file():
            damage.append(f"{path} is missing")
        elif sha256_of(path) == sha256:
            continue
        elif name == _CONFIG and not manifest.checksum:  # only a manifest with a checksum rules out edits
            warnings.append(f"{path} has been edited since it was packed, and is used as it is now.")
        else:
            damage.append(f"{path} has changed since it was packed")
    for path in sorted((folder / TOKENIZER).rglob("[!.]*")):
        name = str(path.relative_to(folder))
        if inside(folder, name).is_file() and recorded and name not in recorded:
            warnings.append(f"{path} was not written by prep, and may change what the tokenizer does.")
    damage += _manifest_damage(folder / MANIFEST, manifest, by_prep=bool(recorded))
    if not (damage or manifest.checksum) and (folder / TOKENIZER / TOKENIZER_JSON).is_file():
        damage += _disagreements(folder, manifest)
    return Findings(damage, warnings)


def _manifest_damage(path: Path, manifest: Manifest, by_prep: bool) -> list[str]:
    """Check the manifest against itself. One that another program wrote may have any fingerprint."""
    damage = []
    for field, token_id in (("eos_id", manifest.eos_id), ("bos_id", manifest.bos_id)):
        if token_id is not None and not 0 <= token_id < manifest.vocab_size:
            damage.append(f"{path} gives {field} as {token_id}, outside its vocabulary of {manifest.vocab_size:,}")
    for name, split in manifest.splits.items():
        if split.tokens != sum(shard.tokens for shard in split.shards):
            damage.append(f"{path} gives its {name} split {split.tokens:,} tokens, which its shards do not add up to")
    fingerprint = fingerprint_of(manifest.splits, manifest.vocab_size, manifest.bos_id, manifest.eos_id)
    if by_prep and manifest.fingerprint != fingerprint:
        damage.append(f"{path} has changed: its eos_id, bos_id, vocab_size or shards do not match its fingerprint")
    elif manifest.checksum not in (None, manifest.own_checksum()):
        damage.append(f"{path} has changed since it was packed")
    return damage


def _disagreements(folder: Path, manifest: Manifest) -> list[str]:
    """Compare the tokenizer's own size and EOS with the manifest's, where no checksum ties the two together."""
    path = inside(folder, TOKENIZER)
    try:
        ids = Tokenizer.from_file(str(path / TOKENIZER_JSON)).get_vocab()
        eos_token = token_name(read_fields(path / TOKENIZER_CONFIG).get("eos_token"))
    except Exception as error:  # `tokenizers` raises nothing more specific
        return [f"{path} cannot be opened ({first_line(error)})"]
    size = max(ids.values(), default=-1) + 1
    if size != manifest.vocab_size:
        return [f"{path} has {size:,} ids, but {folder / MANIFEST} gives vocab_size as {manifest.vocab_size:,}"]
    if eos_token and ids.get(eos_token) != manifest.eos_id:
        return [f"the EOS of {path} is {eos_token}, but {folder / MANIFEST} gives eos_id as {manifest.eos_id}"]
    return []
