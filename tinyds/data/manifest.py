"""manifest.json: what a packed folder holds. Prep writes it last, so its presence means the folder is whole."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from tinyds import migrations
from tinyds.core.errors import UserError, did_you_mean, first_line

FORMAT_VERSION = 1  # of plain text
CHAT_FORMAT_VERSION = 2
MANIFEST = "manifest.json"
JOB_RECORD = "prep.json"
TOKENIZER = "tokenizer"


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
    removed: dict[str, NonNegativeInt] = {}  # documents that another split has too, by the reason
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
        if (version := fields["format_version"]) > CHAT_FORMAT_VERSION:
            raise UserError(
                f"{folder} is packed in format {version}, and this tinyds reads up to {CHAT_FORMAT_VERSION}. "
                "Upgrade tinyds."
            )
        fields = migrations.upgrade_manifest(fields, folder / JOB_RECORD)
        return (ChatManifest if version == CHAT_FORMAT_VERSION else Manifest).model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or is not ours ({first_line(error)}). Run prep again.") from error
