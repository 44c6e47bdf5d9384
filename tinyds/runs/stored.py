"""Runs and models in object storage: which of their files are mirrored, and which a reader needs."""

import io
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinyds.core.errors import UserError
from tinyds.core.files import to_json
from tinyds.runs.checkpoint import CHECKSUMS, LAST_ENTRY, STATE, parse_checksums
from tinyds.runs.data_record import DATA_RECORD
from tinyds.runs.directory import SAVED_MARKER, Retention
from tinyds.runs.metrics import parse_row
from tinyds.runs.run_folder import is_config_intact, is_ds_config_intact
from tinyds.storage.mirror import Mirror
from tinyds.storage.store import OutputKind, Store
from tinyds.storage.urls import StorageUrl

_CHECKPOINT = r"checkpoints/step-\d{8,}(\.damaged(-\d+)?)?"
_FINAL = r"final(\.replaced|-step-\d{8,})?(-\d+)?"
_TENSORS = r"(model|trained|optimizer)(-\d+-of-\d+)?\.safetensors"
_RESULTS = r"(final-step-[\d-]+\.)?(train|eval|test)_results\.json(-\d+)?"
_SETTINGS_AND_METRICS = r"\.tinyds-run|config(\.edited)?\.yaml(-\d+)?|ds_config\.json|data_order\.json|metrics\.jsonl"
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
    appended = re.compile(r"metrics\.jsonl|tensorboard/.+")
    results = ("eval_results.json", "test_results.json", "train_results.json")
    results_are_of = "final/"

    def __init__(self) -> None:
        self.retention: Retention | None = None  # the job's latest
        self._has_marked_a_save = False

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

    def merge(self, store: Store, name: str, stored: bytes, local: bytes, is_this_jobs: bool) -> bytes:
        """Take from the cache only what a job can have written: new rows and events, or a whole new version."""
        if name == "metrics.jsonl":
            # An earlier job's steps after the newest checkpoint are run again.
            settled_step = math.inf if is_this_jobs else max(_checkpoint_folders(store), default=-1)
            return _merge_rows(stored, local, settled_step)
        if self.appended.fullmatch(name):
            return stored + local[len(stored) :]
        if not self._is_new_version(store, name, local):
            return stored
        if name == "config.yaml" and "ds_config.json" in store.names:
            ds_config = store.read("ds_config.json")
            if is_ds_config_intact(ds_config, stored) and not is_ds_config_intact(ds_config, local):
                store.delete("ds_config.json")  # it went with the old settings. Any new one is uploaded next
        return local

    def _is_new_version(self, store: Store, name: str, content: bytes) -> bool:
        if name == "config.yaml":
            return is_config_intact(content)
        if name in self.results:  # a finished run's results change only with its final model: see `make_way`
            return _finished_step(store) is None
        if name.startswith("trackers/"):
            return "id" in _json_object(content)
        if name.startswith("profile/") or name == DATA_RECORD:
            return bool(_json_object(content))
        return name == ".tinyds-run"  # which each job writes, and whose content means nothing to the next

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


def _merge_rows(stored: bytes, local: bytes, settled_step: float) -> bytes:
    """Join two versions of metrics.jsonl. Up to `settled_step`, the stored rows stay as they are."""
    settled = {step: row for step, row in _rows_by_step(stored).items() if step <= settled_step}
    rows = _rows_by_step(local)
    if (last := max(settled, default=-1)) in rows:  # the last step's evaluation comes after its save
        settled[last] = rows[last] | settled[last]
    return "".join(f"{to_json(row)}\n" for _, row in sorted((rows | settled).items())).encode()


def _rows_by_step(log: bytes) -> dict[int, dict[str, Any]]:
    lines = re.findall(rb'\{"step": [^{\n]*\}', log)  # a whole row may follow one that was cut short, on its line
    return {row["step"]: row for row in filter(None, map(parse_row, lines))}


def _json_object(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        return {}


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
