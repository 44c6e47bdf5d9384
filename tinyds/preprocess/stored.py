"""Prep's sources and output in object storage. Prep itself sees only their local mirrors."""

import contextlib
import glob
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.data.manifest import JOB_RECORD, MANIFEST, JobRecord, Manifest
from tinyds.data.stored import PACKED_FILES
from tinyds.preprocess.folder import OutputFolder
from tinyds.preprocess.settings import HELD_OUT, PrepSettings
from tinyds.storage.mirror import fetch_file, fetch_matching
from tinyds.storage.output import StoredOutput
from tinyds.storage.store import OutputKind, Store
from tinyds.storage.urls import StorageUrl, is_storage_url, url_of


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


@contextlib.contextmanager
def mirrored(settings: PrepSettings, observer: Observer) -> Iterator[PrepSettings]:
    """Yield the settings with a local path for each URL. At the end of the block, the packed data is uploaded."""
    with contextlib.ExitStack() as stack:
        if url := url_of(settings.out):  # first, so that a lack of access shows before a long download
            settings = settings.model_copy(update={"out": url.output_path})
            stack.enter_context(_stored_out(url, settings, observer))
        local = {name: _fetched(getattr(settings, name)) for name in ("tokenizer", *HELD_OUT)}
        yield settings.model_copy(update=local | {"sources": [_fetched(source) for source in settings.sources]})


def _fetched(value: Any) -> Any:
    if not is_storage_url(value):
        return value
    local = fetch_matching(StorageUrl.parse(value))
    for path in glob.glob(local, recursive=True) or [local]:  # noqa: PTH207 - the pattern is absolute
        if path.endswith(".bin") and (url := url_of(path)):  # Megatron keeps the documents' ends beside it
            fetch_file(url.parent / f"{url.name.removesuffix('.bin')}.idx")
    return local


@contextlib.contextmanager
def _stored_out(url: StorageUrl, settings: PrepSettings, observer: Observer) -> Iterator[None]:
    if url in [StorageUrl.parse(source) for source in settings.sources if is_storage_url(source)]:
        raise UserError(f"{url} is both a source and {option('out')}. Give {option('out')} a folder of its own.")
    output = StoredOutput(url, _PackedOutput(), observer.note, observer.warn)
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
        yield
        observer.stage("Uploading")
        output.upload_soon("")
