"""Writes checkpoints in the background. Each appears whole, by one rename, or not at all."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tinyds.core.errors import TinydsError, explained, system_error_behind
from tinyds.core.files import flush_to_disk, sha256_of, write_files
from tinyds.runs.checkpoint import CHECKSUMS, OPTIMIZER_PREFIX, STATE, TRAINED_PREFIX, checksums_file
from tinyds.runs.directory import CheckpointDirectory, Retention
from tinyds.runs.divergence import Diverged
from tinyds.runs.run_storage import RunStorage
from tinyds.runs.state import TrainerState
from tinyds.runtime.distributed import World

Tensors = dict[str, torch.Tensor]


class _WrittenShare(NamedTuple):
    """What one rank has written."""

    checksums: dict[str, str]  # by file
    weight_map: dict[str, str]  # each weight's file
    weight_bytes: int


class CheckpointWriter:
    def __init__(
        self,
        directory: CheckpointDirectory,
        world: World,
        metadata_files: Mapping[str, bytes],
        copies: Mapping[str, list[str]],
        untrained: Collection[str],
        keep: int | None,
        storage: RunStorage,
    ) -> None:
        """`copies` gives the other names under which a parameter is stored, and `keep` is save_total_limit.

        `untrained` are the buffers and the frozen parameters.
        """
        self._directory = directory
        self.metadata_files = metadata_files
        self._copies = copies
        self._untrained = {name for each in untrained for name in (each, *copies.get(each, ()))}
        self._keep = keep
        self._storage = storage
        self._world = world.for_saves()
        self._thread = ThreadPoolExecutor(1, "tinyds-checkpoint")
        self._writing: Future[None] | None = None

    def save(self, share: Iterable[tuple[str, str | None, torch.Tensor]], state: TrainerState) -> None:
        """Copy this rank's share of the tensors, and start writing it. A save waits for the one before it."""
        self.wait()
        weights: Tensors = {}
        moments: Tensors = {}
        for name, moment, tensor in share:
            if moment:
                moments[f"{name}.{moment}"] = tensor
            else:
                weights[name] = tensor
                for copy in self._copies.get(name, ()):
                    weights[copy] = tensor.clone()
        self._writing = self._thread.submit(self._write, weights, moments, state.model_copy(deep=True))

    @property
    def has_failed(self) -> bool:
        return self._storage.has_failed or bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        """Wait until the last save is whole. If it failed, every rank raises the same error here."""
        if self._writing:
            self._writing.result()

    def close(self) -> None:
        self._thread.shutdown(wait=self._world.size == 1)  # with several ranks it may be waiting for one that failed

    def _write(self, weights: Tensors, moments: Tensors, state: TrainerState) -> None:
        world, step = self._world, state.progress.step
        prefix = TRAINED_PREFIX if state.base else "model"
        partial = self._directory.at(step).path.with_suffix(".partial")
        retention = Retention(state.progress, self._keep)
        try:
            # The last checkpoint has proved itself by now, so the one before it can make room.
            world.on_leader(lambda: self._directory.prune(retention))
            shares = world.on_each(lambda: self._write_share(partial, prefix, weights, moments, step))
            self._storage.collect(partial, [share.checksums for share in shares], world)
            world.on_leader(lambda: self._commit(partial, shares, state))
            world.on_leader(lambda: self._directory.prune(retention))
            self._storage.keep(self._directory.at(step).path, retention)
        except (OSError, TinydsError) as error:
            world.on_leader(lambda: shutil.rmtree(partial, ignore_errors=True))
            if isinstance(error, TinydsError):
                raise
            failure = explained(error, f"write checkpoint {partial.stem} in {partial.parent}")
            raise TinydsError(f"{failure} Earlier checkpoints are intact.") from error
        finally:
            weights.clear()
            moments.clear()

    def _write_share(self, folder: Path, prefix: str, weights: Tensors, moments: Tensors, step: int) -> _WrittenShare:
        for name, tensor in (weights | moments).items():
            if name in self._untrained or not tensor.numel():  # which may be a mask that holds infinities
                continue
            if not _is_finite(tensor):
                raise Diverged(f"{name} is not finite at step {step}, so that step was not saved.")
        folder.mkdir(parents=True, exist_ok=True)
        rank, ranks = self._world.rank, self._world.size
        ending = f"-{rank + 1:05}-of-{ranks:05}.safetensors" if ranks > 1 else ".safetensors"
        checksums = {}
        for name, tensors in ((f"{prefix}{ending}", weights), (f"{OPTIMIZER_PREFIX}{ending}", moments)):
            if tensors:
                try:
                    save_file(tensors, folder / name, metadata={"format": "pt"})
                except SafetensorError as error:
                    raise system_error_behind(error) or OSError(str(error)) from error
                (folder / name).chmod(folder.stat().st_mode & 0o666)  # it ignores the umask
                flush_to_disk(folder / name)
                checksums[name] = sha256_of(folder / name)
        weight_bytes = sum(tensor.nbytes for tensor in weights.values())
        return _WrittenShare(checksums, dict.fromkeys(weights, f"{prefix}{ending}"), weight_bytes)

    def _commit(self, partial: Path, shares: list[_WrittenShare], state: TrainerState) -> None:
        """Add the small files and the checksums, and give the folder its real name."""
        files = {**self.metadata_files, STATE: state.model_dump_json(indent=2).encode()}
        if self._world.size > 1 and not state.base:
            index = {
                "metadata": {"total_size": sum(share.weight_bytes for share in shares)},
                "weight_map": dict(sorted(entry for share in shares for entry in share.weight_map.items())),
            }
            files["model.safetensors.index.json"] = json.dumps(index, indent=2).encode()
        checksums = {name: checksum for share in shares for name, checksum in share.checksums.items()}
        checksums |= {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        write_files(partial, files | {CHECKSUMS: checksums_file(checksums, last=STATE)})
        flush_to_disk(partial)
        partial.rename(partial.with_suffix(""))
        flush_to_disk(partial.parent)
        self._directory.saved_marker.touch()


def _is_finite(tensor: torch.Tensor) -> bool:
    """In NumPy: torch would give this thread an OpenMP team, whose mere presence slows training on a CPU."""
    if tensor.dtype != torch.float32:  # which only the state of a user's optimizer is
        return True
    return bool(np.isfinite([tensor.numpy().min(), tensor.numpy().max()]).all())
