"""The output folder. Work is staged inside it, and takes the place of the old data only once it is whole."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from tinyds import migrations
from tinyds.core.errors import UserError
from tinyds.core.files import flush_to_disk, inside, sha256_of, write_json
from tinyds.core.locks import LockHeld, locked
from tinyds.core.options import option
from tinyds.data.in_use import is_in_use
from tinyds.data.manifest import (
    JOB_RECORD,
    MANIFEST,
    TOKENIZER,
    ChatSplit,
    JobRecord,
    Manifest,
    Split,
    check_metadata,
    read_job_record,
    read_manifest,
)
from tinyds.data.shard_file import PAGE_CHECKSUMS, page_checksums
from tinyds.preprocess.documents import Cursor
from tinyds.preprocess.workspace import Workspace

# A split's first shards, 400 million tokens in all, are quick to hash whole. Each later one gets page checksums.
SHARDS_HASHED_WHOLE = 16
STAGING_FORMAT = 2
HEADER_BYTES = 128  # of a shard. NumPy pads a flat array's header to this, whatever its length
_STAGING = ".prep-partial"
_LOCK = ".prep-lock"
_STAGING_STATE = "checkpoint.json"
_OUR_NAMES = re.compile(
    rf"{MANIFEST}|{JOB_RECORD}|(train|validation|test)-\d{{5,}}\.(npy|xxh3)"
    rf"|{TOKENIZER}/tokenizer(\.json|_config\.json|\.model)"
)


class StagingState(BaseModel):
    """How far an unfinished job has come. It is saved beside the staged shards, so that the job can resume."""

    job: dict[str, str]
    format_version: int = STAGING_FORMAT
    is_unconfirmed: bool = False  # whether an earlier release began it, which may have chosen other documents
    batches: int = 0
    items: int = 0  # in those batches
    cursor: Cursor | None = None  # the last within them, if a Hub dataset has left any
    try_fast: bool = True
    block_size: int = 0  # which grows to fit conversations. 0 if an earlier release began the job
    splits: dict[str, Split | ChatSplit] = {}
    skipped: Counter[str] = Counter()  # conversations, which are passed over only once they are encoded
    text_pairs_are_plain: bool | None = None  # or else are exchanges. None until the first have been seen
    ids_ending_answers: set[int] = set()  # of the added tokens
    ids_inside_answers: set[int] = set()
    allowed: set[str] = set()  # the refusals that were lifted, which a resumed job may not meet again


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / _STAGING

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other preps. On leaving, delete staged work that cannot be resumed."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{option('out')} {self.path} is a file. Give a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = ExitStack()
        try:
            lock.enter_context(locked(self.path / _LOCK))
        except LockHeld:
            raise UserError(
                f"another prep is writing to {self.path}. Wait for it, or choose another {option('out')}."
            ) from None
        try:
            if (self.staging / MANIFEST).exists():  # the last job was stopped while it moved its files in
                self._move_in()
            yield
        finally:
            if not self.can_resume():
                shutil.rmtree(self.staging, ignore_errors=True)
            lock.close()

    def workspace(self, job: str) -> Workspace:
        return Workspace(self.path, job)

    def can_resume(self) -> bool:
        return (self.staging / _STAGING_STATE).exists() or (self.staging / MANIFEST).exists()

    def finished(self, job: dict[str, str], overwrite: bool) -> tuple[Manifest, JobRecord] | None:
        """Return the folder's data if this very job made it. Raise if packing would destroy anything unasked."""
        record = _read_record(self.path)
        self._refuse_foreign_files(record, overwrite)
        if record is None or not (self.path / MANIFEST).exists():
            return None
        changed = [name for name in job | record.job if record.job.get(name) != job.get(name)]
        if not changed:
            manifest = self._manifest_if_intact(record, check_hashes=overwrite)
            if manifest:
                return manifest, record
        if not overwrite:
            reason = f"the {' and '.join(changed)} changed since" if changed else "some of its files are damaged"
            raise UserError(
                f"{self.path} already holds packed data, and {reason}. Pass {option('overwrite')} (OVERWRITE=1 with "
                f"make) to replace it, or choose another {option('out')}."
            )
        self._refuse_if_in_use()
        return None

    def packed_by_earlier_rules(self, job: dict[str, str]) -> Manifest | None:
        """The folder's data, if an earlier release made it from the same job. That recorded less about chats."""
        record = _read_record(self.path)
        if record and record.job != job and record.job == {key: job[key] for key in job if key != "context"}:
            return self._manifest_if_intact(record, check_hashes=False)
        return None

    def _refuse_if_in_use(self) -> None:
        if is_in_use(self.path):
            raise UserError(f"a run is training on {self.path}. Wait for it to end, or choose another {option('out')}.")

    def _refuse_foreign_files(self, record: JobRecord | None, overwrite: bool) -> None:
        """Refuse to replace a file that prep did not write, or to pack beside such files without `overwrite`."""
        ours = {*record.files, JOB_RECORD, MANIFEST} if record else set()
        foreign = sorted(self._names() - ours)
        in_the_way = [name for name in foreign if _OUR_NAMES.fullmatch(name)]
        if (self.path / TOKENIZER).is_symlink() or (self.path / TOKENIZER).is_file():
            in_the_way.append(TOKENIZER)
        if in_the_way:
            raise UserError(
                f"{self.path / in_the_way[0]} was not written by prep, which will not replace it. Move it, or choose "
                f"another {option('out')}."
            )
        if foreign and not (record or overwrite or self.can_resume()):
            raise UserError(
                f"{self.path} holds files that prep did not write, such as {foreign[0]}. Choose an empty "
                f"{option('out')}, or pass {option('overwrite')} to pack beside them; they will not be touched."
            )

    def _names(self) -> set[str]:
        entries = [*self.path.glob("[!.]*"), *self.path.glob(f"{TOKENIZER}/*")]
        return {str(entry.relative_to(self.path)) for entry in entries}

    def _has_shards(self, manifest: Manifest, check_hashes: bool) -> bool:
        return _are_on_disk(self.path, manifest.splits, manifest.dtype, check_hashes)

    def _is_staged(self, name: str) -> bool:
        return (self.staging / name).exists()

    def _manifest_if_intact(self, record: JobRecord, check_hashes: bool) -> Manifest | None:
        try:
            manifest = read_manifest(self.path)
            if check_metadata(self.path, manifest).damage:
                return None
            for name, sha256 in record.tokenizer_sha256.items():
                if sha256_of(inside(self.path, name)) != sha256:
                    return None
        except (UserError, FileNotFoundError):
            return None
        return manifest if self._has_shards(manifest, check_hashes) else None

    def saved_state(self, job: dict[str, str], dtype: str) -> StagingState | None:
        """Return the state of an interrupted run of this very job, if its shards are intact."""
        try:
            fields = json.loads((self.staging / _STAGING_STATE).read_bytes())
            state = StagingState.model_validate(migrations.upgrade_staging_state(dict(fields)))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        if state.job == job and _are_on_disk(self.staging, state.splits, dtype, check_hashes=True):
            return state
        return None

    def start_afresh(self) -> None:
        if self.staging.exists():
            shutil.rmtree(self.staging)
        self.staging.mkdir()

    def stage(self, workspace: Workspace, name: str, final_name: str) -> None:
        """Take in a file that a worker has written."""
        workspace.path_of(name).replace(self.staging / final_name)

    def save_state(self, state: StagingState) -> None:
        """Record how far the job has come. The ids that `state` counts must be on disk."""
        self._write_page_checksums(state.splits)  # now, while the newest shard is still cached in memory
        write_json(self.staging / _STAGING_STATE, state.model_dump(mode="json"))

    def _write_page_checksums(self, splits: dict[str, Split]) -> list[str]:
        """Give each staged shard that needs page checksums its file of them, and return all those files' names."""
        names = []
        for shard in (shard for split in splits.values() for shard in split.shards[SHARDS_HASHED_WHOLE:]):
            path = (self.staging / shard.file).with_suffix(PAGE_CHECKSUMS)
            if not self._is_staged(path.name):
                partial = path.with_suffix(".partial")
                partial.write_bytes(page_checksums(self.staging / shard.file, shard.sha256))
                flush_to_disk(partial)
                partial.replace(path)
            names.append(path.name)
        return names

    def publish(self, manifest: Manifest, job: dict[str, str], end: Cursor) -> None:
        """Put the staged data in place. Once its manifest is staged, the next run would finish the move."""
        tokenizer = {
            f"{TOKENIZER}/{path.name}": sha256_of(path) for path in sorted(self.staging.glob(f"{TOKENIZER}/*"))
        }
        files = [*tokenizer, *(shard.file for split in manifest.splits.values() for shard in split.shards)]
        files += self._write_page_checksums(manifest.splits)
        skipped = dict(sorted(end.skipped.items()))
        record = JobRecord(job=job, files=files, tokenizer_sha256=tokenizer, skipped=skipped, examples=end.examples)
        self._refuse_foreign_files(_read_record(self.path), overwrite=True)  # one may have come while we worked
        self._refuse_if_in_use()
        write_json(self.staging / JOB_RECORD, record.model_dump(exclude_defaults=True))
        write_json(self.staging / MANIFEST, manifest.with_checksums(tokenizer).model_dump())
        self._move_in()

    def _move_in(self) -> None:
        """Swap the staged files for the old ones. Stopped at any line, this can be run again to finish."""
        new = _read_record(self.staging)
        if new:  # otherwise an earlier attempt has moved everything but the manifest
            (self.path / MANIFEST).unlink(missing_ok=True)
            old = _read_record(self.path)
            if old:
                for name in set(old.files) - set(new.files):
                    (self.path / name).unlink(missing_ok=True)
            (self.path / TOKENIZER).mkdir(exist_ok=True)
            for name in [*new.files, JOB_RECORD]:
                if (self.staging / name).exists():
                    (self.staging / name).replace(self.path / name)
            flush_to_disk(self.path / TOKENIZER)
            flush_to_disk(self.path)
        (self.staging / MANIFEST).replace(self.path / MANIFEST)
        flush_to_disk(self.path)
        shutil.rmtree(self.staging)


def _read_record(folder: Path) -> JobRecord | None:
    record = read_job_record(folder)
    # These names get deleted, so a record that lists any other is not one of ours.
    return record if record and all(map(_OUR_NAMES.fullmatch, record.files)) else None


def _are_on_disk(folder: Path, splits: dict[str, Split], dtype: str, check_hashes: bool) -> bool:
    """Whether `folder` holds every id that `splits` count, those of an unfinished shard included."""

    def holds(file: str, tokens: int) -> bool:
        path = folder / file
        return path.is_file() and path.stat().st_size >= HEADER_BYTES + tokens * np.dtype(dtype).itemsize

    for name, split in splits.items():
        unfinished = unfinished_tokens(split)
        if unfinished and not holds(shard_name(name, len(split.shards)), unfinished):
            return False
        for shard in split.shards:
            if not holds(shard.file, shard.tokens):
                return False
            if check_hashes and sha256_of(folder / shard.file) != shard.sha256:
                return False
    return True


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:05}.npy"


def unfinished_tokens(split: Split) -> int:
    return split.tokens - sum(shard.tokens for shard in split.shards)
