"""Packed data in object storage. Each node fetches a shard once, verifies it, and keeps it in its cache."""

import re
import shlex
from collections.abc import Sequence

import numpy as np

from tinyds.core.errors import UserError
from tinyds.data.manifest import JOB_RECORD, MANIFEST, TOKENIZER, Shard, read_manifest
from tinyds.data.shard_file import ShardFile
from tinyds.storage.mirror import Mirror
from tinyds.storage.urls import StorageUrl

PACKED_FILES = re.compile(rf"{MANIFEST}|{JOB_RECORD}|{TOKENIZER}/.+|(train|validation|test)-\d{{5,}}\.[^/]+")


def fetch_metadata(url: StorageUrl) -> Mirror:
    """Fetch all of a packed folder but its shards, and drop any cached shard that the store has since replaced."""
    mirror = Mirror(url).listed()
    if MANIFEST not in mirror.objects:
        is_unfinished = mirror.unfinished_markers and not mirror.objects
        way_out = "Its upload is not complete: wait, or run that prep again" if is_unfinished else "Check the URL"
        command = f"tinyds prep YOUR_TEXT --out {shlex.quote(str(url))}"
        raise UserError(f"no packed data in {url}. {way_out}, or run `{command}`.")
    mirror.drop_stale()
    mirror.fetch([MANIFEST])
    shards = {shard.file for split in read_manifest(mirror.path).splits.values() for shard in split.shards}
    mirror.fetch(name for name in mirror.objects if PACKED_FILES.fullmatch(name) and name not in shards)
    return mirror


class StoredShard(ShardFile):
    """A shard that is fetched when it is first hashed or read."""

    def __init__(self, mirror: Mirror, shard: Shard, dtype: str) -> None:
        super().__init__(mirror.path, shard, dtype)
        self.name = shard.file
        self._mirror = mirror

    def damage(self, hashed: bool = True) -> str | None:
        stored = self._mirror.objects.get(self.name)
        if stored is None:
            return f"{self.path} is missing"
        if not hashed:
            return f"{self.path} is cut short" if stored.size < self.tokens * self._dtype.itemsize else None
        self._mirror.fetch([self.name])
        if super().damage():  # the fault may be in this copy alone
            self.path.unlink(missing_ok=True)
            self._mirror.fetch([self.name])
            return super().damage()
        return None

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self.path.exists():
            self.verify()
        return super().read(start, stop)


def fetch_shards(mirror: Mirror, shards: Sequence[ShardFile]) -> None:
    """Fetch the shards that are not cached yet, several at a time, and verify each as it arrives."""
    by_name = {shard.name: shard for shard in shards if isinstance(shard, StoredShard)}
    mirror.fetch(by_name, on_arrival=lambda name: by_name[name].verify())
