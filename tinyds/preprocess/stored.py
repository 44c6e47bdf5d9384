"""Prep's sources and output in object storage. Prep itself sees only their local mirrors."""

import contextlib
import glob
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.data.manifest import JOB_RECORD, MANIFEST, JobRecord, Manifest
from tinyds.data.stored import PACKED_FILES
from tinyds.preprocess.documents import Cursor
from tinyds.preprocess.folder import HEADER_BYTES, OutputFolder
from tinyds.preprocess.settings import HELD_OUT, PrepSettings
from tinyds.preprocess.workspace import WORKSPACES, StoredWorkspace, Workspace
from tinyds.storage.mirror import fetch_file, fetch_matching
from tinyds.storage.output import StoredOutput
from tinyds.storage.store import OutputKind, Store
from tinyds.storage.urls import StorageUrl, is_storage_url, url_of

_SHARD_FILES = re.compile(r"(train|validation|test)-\d{5,}\.[^/]+")


class _PackedOutput(OutputKind):
    owned = PACKED_FILES
    folders = re.compile("")
    commit_file = MANIFEST

    def checksums(self, marker: bytes) -> Mapping[str, str]:
        manifest = Manifest.model_validate(json.loads(marker))
        shards = {shard.file: shard.sha256 for split in manifest.splits.values() for shard in split.shards}
        return shards | manifest.tokenizer_sha256

    def may_replace(self, folder: str) -> bool:
        return True  # prep has packed over the old data, which it does only with --overwrite

    def make_way(self, store: Store, folder: str) -> None:
        """Remove the files that the stored data's own record lists."""
        listed = JobRecord.model_validate_json(store.read(JOB_RECORD)).files if JOB_RECORD in store.names else []
        store.remove(folder, [*store.names.intersection(listed), JOB_RECORD])


class _FolderInBucket(OutputFolder):
    """The mirror of an output whose shards go between the workers and the store, and never come to this machine."""

    def __init__(self, output: StoredOutput, kind: _PackedOutput) -> None:
        super().__init__(output.path)
        self._mirror = output.mirror
        self._kind = kind
        self._staged: dict[str, str] = {}  # each file's object in the workspace

    def workspace(self, job: str) -> Workspace:
        return StoredWorkspace(self._mirror.url, job)

    def stage(self, workspace: Workspace, name: str, final_name: str) -> None:
        assert isinstance(workspace, StoredWorkspace)
        self._staged[final_name] = workspace.prefix + name

    def publish(self, manifest: Manifest, job: dict[str, str], end: Cursor) -> None:
        self._kind.stored_by_others = self._staged
        for name in self._staged:  # an earlier prep on this machine may have left its own
            (self.path / name).unlink(missing_ok=True)
        super().publish(manifest, job, end)

    def _names(self) -> set[str]:
        return super()._names() | set(filter(_SHARD_FILES.fullmatch, self._mirror.objects))

    def _is_staged(self, name: str) -> bool:
        return name in self._staged

    def _has_shards(self, manifest: Manifest, check_hashes: bool) -> bool:
        """Hashing them would take as long as packing again, so that is done instead."""
        stored, width = self._mirror.objects, np.dtype(manifest.dtype).itemsize
        shards = (shard for split in manifest.splits.values() for shard in split.shards)
        return not check_hashes and all(
            shard.file in stored and stored[shard.file].size == HEADER_BYTES + shard.tokens * width for shard in shards
        )


@contextlib.contextmanager
def mirrored(settings: PrepSettings, observer: Observer) -> Iterator[tuple[PrepSettings, OutputFolder]]:
    """Yield the settings with a local path for each URL, and the folder. At the end of the block, that is uploaded."""
    with contextlib.ExitStack() as stack:
        folder = OutputFolder(settings.out.expanduser())
        if url := url_of(settings.out):  # first, so that a lack of access shows before a long download
            settings = settings.model_copy(update={"out": url.output_path})
            folder = stack.enter_context(_stored_out(url, settings, observer))
        local = {name: _fetched(getattr(settings, name)) for name in ("tokenizer", *HELD_OUT)}
        local["sources"] = [_fetched(source, by_workers=bool(settings.scheduler)) for source in settings.sources]
        yield settings.model_copy(update=local), folder


def _fetched(value: Any, by_workers: bool = False) -> Any:
    if not is_storage_url(value):
        return value
    local = fetch_matching(StorageUrl.parse(value), as_stand_ins=by_workers)
    for path in glob.glob(local, recursive=True) or [local]:  # noqa: PTH207 - the pattern is absolute
        if path.endswith(".bin") and (url := url_of(path)):  # Megatron keeps the documents' ends beside it
            fetch_file(url.parent / f"{url.name.removesuffix('.bin')}.idx")
    return local


@contextlib.contextmanager
def _stored_out(url: StorageUrl, settings: PrepSettings, observer: Observer) -> Iterator[OutputFolder]:
    if url in [StorageUrl.parse(source) for source in settings.sources if is_storage_url(source)]:
        raise UserError(f"{url} is both a source and {option('out')}. Give {option('out')} a folder of its own.")
    kind = _PackedOutput()
    kind.deferred = _SHARD_FILES if settings.scheduler else None
    output = StoredOutput(url, kind, observer.note, observer.warn)
    with OutputFolder(output.path).locked():  # which puts in place what a job that was killed had finished
        pass
    with output.opened(
        f"another prep is writing to {url}. Wait for it, or choose another {option('out')}.", settings.allow
    ):
        objects = output.mirror.objects
        foreign = sorted(name for name in objects if not name.startswith(".") and not PACKED_FILES.fullmatch(name))
        if foreign and not (JOB_RECORD in objects or settings.overwrite):
            raise UserError(
                f"{url} holds files that prep did not write, such as {foreign[0]}. Choose an empty {option('out')}, "
                f"or pass {option('overwrite')} to pack beside them; they will not be touched."
            )
        yield _FolderInBucket(output, kind) if settings.scheduler else OutputFolder(output.path)
        observer.stage("Uploading")
        output.upload_soon("")
        if settings.scheduler or any(name.startswith(f"{WORKSPACES}/") for name in objects):
            output.wait()
            with output.store() as store:
                store.delete_all_in(f"{WORKSPACES}/")
