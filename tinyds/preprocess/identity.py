"""Digests that tell one job, or one result, from another."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from tinyds.data.manifest import FORMAT_VERSION, Split, digest, fingerprint_of
from tinyds.preprocess.documents import Input
from tinyds.preprocess.settings import HELD_OUT, PrepSettings
from tinyds.storage.stamps import recorded_etag
from tinyds.storage.urls import url_of
from tinyds.tokenization.vocabulary import Vocabulary

HASHED_UP_TO_BYTES = 256_000_000
# Folders have been packed with just these settings in their digest. Any other counts only once it leaves its default.
_ALWAYS_DIGESTED = {"block_size", *HELD_OUT, "text_column", "separator", "encoding", "limit", "skip_bad_records"}


def describe_job(
    settings: PrepSettings, inputs: dict[str, list[Input]], vocabulary: Vocabulary | None, template: Any = None
) -> dict[str, str]:
    """Digest each thing that decides the output. `vocabulary` is None if it is yet to be trained.

    `template` is the chat template that will be used, which counts by its text and not by where it came from.

    The digests are stored in prep.json, so a change to how they are made would outdate every packed folder.
    """
    # A small corpus is known by its content, so a fresh checkout of it is no change. A large one would take too long.
    by_content = sum(item.size or 0 for items in inputs.values() for item in items) <= HASHED_UP_TO_BYTES
    # A held-out split that names a source is covered by the digest of the input.
    given_as_sources = [split for split in HELD_OUT if isinstance(getattr(settings, split), str)]
    left_out = {"sources", "out", "tokenizer", "workers", "overwrite", "allow", *given_as_sources}
    options = settings.model_dump(include=_ALWAYS_DIGESTED, exclude=left_out)
    options |= settings.model_dump(exclude=left_out, exclude_defaults=True)
    if settings.chat:
        options["chat_template"] = template
    return {
        "input": digest({split: [_version(item, by_content) for item in items] for split, items in inputs.items()}),
        "tokenizer": digest(vocabulary.digest if vocabulary else settings.tokenizer_name),
        "settings": digest([FORMAT_VERSION, options]),
    }


def fingerprint(splits: Mapping[str, Split], vocabulary: Vocabulary) -> str:
    return fingerprint_of(splits, vocabulary.size, vocabulary.bos_id, vocabulary.eos_id)


def _version(item: Input, by_content: bool) -> list[Any]:
    if item.size is None:
        return [item.name, item.version]
    path = Path(item.name)
    if not by_content and (etag := recorded_etag(path) if url_of(path) else None):  # the same on every machine
        return [path.name, item.size, etag]
    if not by_content:
        return [path.name, item.size, path.stat().st_mtime_ns, path.stat().st_ctime_ns]
    with path.open("rb") as file:
        return [path.name, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()]
