"""manifest.json: what a packed folder holds. Prep writes it last, so its presence means the folder is whole."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from tinyds.errors import UserError, did_you_mean, first_line

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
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


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    block_size: PositiveInt
    dtype: Literal["uint16", "uint32"]
    vocab_size: PositiveInt
    bos_id: int | None
    eos_id: int
    fingerprint: str  # of the content alone: the same tokens give the same value wherever the folder lies
    splits: dict[str, Split]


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
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{folder} is packed in format {version}, and this tinyds reads up to {FORMAT_VERSION}. Upgrade tinyds."
            )
        return Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or is not ours ({first_line(error)}). Run prep again.") from error
