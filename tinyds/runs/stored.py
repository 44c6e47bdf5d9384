"""Runs and models in object storage: which of their files are mirrored, and which a reader needs."""

import hashlib
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from tinyds.core.errors import UserError
from tinyds.runs.checkpoint import CHECKSUMS, LAST_ENTRY, STATE, parse_checksums
from tinyds.runs.directory import SAVED_MARKER
from tinyds.runs.retention import Retention
from tinyds.storage.mirror import Mirror
from tinyds.storage.store import OutputKind, Store
from tinyds.storage.urls import StorageUrl

_CHECKPOINT = r"checkpoints/step-\d{8,}(\.damaged(-\d+)?)?"
_FINAL = r"final(\.replaced|-step-\d{8,})?(-\d+)?"
_TENSORS = r"(model|optimizer)(-\d+-of-\d+)?\.safetensors"
_RESULTS = r"(final-step-[\d-]+\.)?(train|eval|test)_results\.json(-\d+)?"
_SETTINGS_AND_METRICS = r"\.tinyds-run|config(\.edited)?\.yaml(-\d+)?|ds_config\.json|metrics\.jsonl"
_RECORDS = rf"{_SETTINGS_AND_METRICS}|{_RESULTS}"
_LOGS = r"tensorboard/events\.[^/]+|trackers/\w+\.json|profile/steps-[^/]+"
_STATES = re.compile(rf"checkpoints/step-\d+/({STATE}|{CHECKSUMS})")
_FOR_A_READER = re.compile(rf"{_RECORDS}|({_CHECKPOINT}|final)/(?!{_TENSORS}$).+")


class RunOutput(OutputKind):
    """A run folder. What was set aside is only fetched, since the store sets its own objects aside."""

    owned = re.compile(rf"{_RECORDS}|{_LOGS}|({_CHECKPOINT}|{_FINAL})/.+")
    # The final model is not deferred, because extending the run renames it.
    deferred = re.compile(rf"({_CHECKPOINT}|(?!final/){_FINAL})/{_TENSORS}|profile/.+")
    folders = re.compile(r"checkpoints/step-\d{8,}/|final/")
    commit_file = CHECKSUMS
    logs = re.compile(rf"{_SETTINGS_AND_METRICS}|{_LOGS}")
    results = ("eval_results.json", "test_results.json", "train_results.json")
    results_are_of = "final/"

    def __init__(self) -> None:
        self.retention: Retention | None = None  # the job's latest
        self._has_marked_a_save = False
        self._sound_metrics: tuple[int, bytes] | None = None  # the length and the digest of a start that lacks nothing

    def checksums(self, marker: bytes) -> Mapping[str, str]:
        return parse_checksums(marker, last=STATE if STATE.encode() in marker else LAST_ENTRY)

    def may_replace(self, folder: str) -> bool:
        return folder == self.results_are_of

    def make_way(self, store: Store, folder: str) -> None:
        """Keep the final model that is being replaced, with its results, under the names that a local run gives it."""
        names, results = store.listing(folder), [name for name in self.results if name in store.names]
        step = _finished_step(store)
        is_extended = step is not None and step < max(_checkpoint_folders(store), default=0)
        kept = store.unused(f"final-step-{step:08}/" if is_extended else "final.replaced/")
        store.copy_folder(folder, kept, names)
        for name in results if is_extended else ():
            store.copy(name, f"{kept.removesuffix('/')}.{name}")
        for name in reversed(results):
            store.delete(name)
        store.remove(folder, names)

    def mended_log(self, store: Store, name: str, file: BinaryIO) -> bytes | None:
        """Put back the stored rows of metrics.jsonl that the cache has lost, up to the newest stored checkpoint."""
        if name != "metrics.jsonl":
            return None
        content = file.read()
        length, digest = self._sound_metrics or (0, None)
        if hashlib.sha256(content[:length]).digest() != digest:
            newest, rows = max(_checkpoint_folders(store), default=-1), _rows_by_step(content)
            lost = {
                step: row
                for step, row in _rows_by_step(store.read(name)).items()
                if step <= newest and step not in rows
            }
            if lost:
                self._sound_metrics = None
                return b"".join(row for _, row in sorted((rows | lost).items()))
        start = content[: content.rfind(b"\n", 0, -1) + 1]  # the last row may yet get its evaluation
        self._sound_metrics = len(start), hashlib.sha256(start).digest()
        return None

    def prune(self, store: Store) -> None:
        """Choose among the checkpoints that the store has, so that those which are only in the cache count for none."""
        if self.retention is None:
            return
        folders = _checkpoint_folders(store)
        if folders and not self._has_marked_a_save:
            store.put(SAVED_MARKER, io.BytesIO(), size=0)
            self._has_marked_a_save = True
        for step in self.retention.steps_to_prune(sorted(folders)):
            folder = folders[step]
            try:
                ours = {*self.checksums(store.commit_markers[folder]), CHECKSUMS}
            except ValueError:  # with no list of its files, nothing in it is known to be ours
                continue
            names = store.listing(folder)
            if added := set(names) - ours:
                leftovers = store.unused(f"{folder.removesuffix('/')}.leftovers/")
                for name in added:
                    store.copy(folder + name, leftovers + name)
            store.remove(folder, names)


def _checkpoint_folders(store: Store) -> dict[int, str]:
    return {int(step[1]): folder for folder in store.commit_markers if (step := re.search(r"step-(\d+)", folder))}


def _rows_by_step(log: bytes) -> dict[int, bytes]:
    return {int(row[1]): row[0] for row in re.finditer(rb'\{"step": (\d+),[^{\n]*\}\n', log)}


def _finished_step(store: Store) -> int | None:
    if "train_results.json" not in store.names:
        return None
    try:
        return int(json.loads(store.read("train_results.json"))["step"])
    except (ValueError, KeyError, TypeError):
        return None


def fetch_states(url: StorageUrl, path: Path | None = None) -> Path:
    """Fetch the trainer states of a run's checkpoints, and return the run folder that they are in."""
    mirror = Mirror(url, path).listed()
    mirror.drop_stale(spare=lambda name: bool(path) and not name.startswith("checkpoints/"))
    mirror.fetch(filter(_STATES.fullmatch, mirror.objects))
    return mirror.path


def fetch_saved(url: StorageUrl, expected: str) -> Path:
    """Fetch a run, a checkpoint or a model. Tensors that have checksums come later, when they are verified.

    `expected` says what the URL should be, for the error if it is none of these.
    """
    mirror = Mirror(url).listed()
    is_model = any(name in mirror.objects for name in ("config.json", STATE, CHECKSUMS))
    if is_model and (url.name == "final" or url.parent.name == "checkpoints"):  # its run has the settings and results
        _fetch_run(Mirror(url.parent if url.name == "final" else url.parent.parent).listed())
    if _fetch_run(mirror):
        return mirror.path
    if not is_model:
        if mirror.unfinished_markers and not mirror.objects:
            raise UserError(f"the upload of {url} is not complete. Wait for it, or use an earlier checkpoint.")
        raise UserError(f"{url} {'is something else' if mirror.objects else 'does not exist'}. Give {expected}.")
    mirror.drop_stale()
    is_verified = CHECKSUMS in mirror.objects
    mirror.fetch(name for name in mirror.objects if not (is_verified and re.fullmatch(_TENSORS, name)))
    return mirror.path


def _fetch_run(mirror: Mirror) -> bool:
    """Fetch all that a reader needs of a run but its tensors. Returns whether it is a run."""
    if ".tinyds-run" not in mirror.objects and not any(map(_STATES.fullmatch, mirror.objects)):
        return False
    mirror.drop_stale()
    mirror.fetch(filter(_FOR_A_READER.fullmatch, mirror.objects))
    return True
