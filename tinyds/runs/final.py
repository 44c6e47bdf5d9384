"""A run's final model: a plain `transformers` folder, with checksums."""

import fnmatch
import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from tinyds.core.files import flush_to_disk, unused_path, write_files
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.checksums import CHECKSUMS, Damaged, checksums_file, damage_to, fetch_missing, read_checksums

LAST_ENTRY = "config.json"
_WEIGHTS = "model*.safetensors*"
# People edit these on purpose, for example to add a chat template. A change to one is named, but stops nothing.
_EDITABLE = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class FinalModel:
    def __init__(self, path: Path, checkpoint: Checkpoint | None = None) -> None:
        """`checkpoint` is the one that it is a copy of. It vouches for a final model that has no checksums."""
        self.path = path
        self._checkpoint = checkpoint

    def verify(self) -> tuple[list[str], list[str]]:
        """Check every file. Returns the damage, and apart from that the changes to files that people edit."""
        fetch_missing(self.path, LAST_ENTRY)
        try:
            checksums = self._checksums()
        except Damaged as error:
            return [str(error)], []
        damage, edits = [], []
        for name, checksum in checksums.items():
            problem = damage_to(self.path, name, checksum)
            if problem and name in _EDITABLE and (self.path / name).is_file():
                edits.append(f"{self.path / name} has changed since the run wrote it")
            elif problem:
                damage.append(problem)
        return damage, edits

    def write(self, checkpoint: Checkpoint, metadata: Mapping[str, bytes], earlier_name: str) -> None:
        """Copy the model out of a checkpoint. A different one that is there is renamed to `earlier_name`, and kept.

        `metadata` has the files other than the weights. They may be repaired versions of the checkpoint's own.
        """
        weights = {name: each for name, each in checkpoint.model_checksums().items() if fnmatch.fnmatch(name, _WEIGHTS)}
        checksums = weights | {name: hashlib.sha256(content).hexdigest() for name, content in metadata.items()}
        listing = checksums_file(checksums, LAST_ENTRY)
        if (self.path / CHECKSUMS).is_file() and (self.path / CHECKSUMS).read_bytes() == listing:
            damage, _ = self.verify()
            if not damage:
                return
        partial = self.path.with_name(".final.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        for name in weights:
            flush_to_disk(shutil.copyfile(checkpoint.path / name, partial / name))
        write_files(partial, {**metadata, CHECKSUMS: listing})
        if self.path.is_dir():
            self._copy_added_files_to(partial)
        if self.path.exists() or self.path.is_symlink():
            self.path.rename(unused_path(self.path.with_name(earlier_name)))
        partial.rename(self.path)
        flush_to_disk(self.path)
        flush_to_disk(self.path.parent)

    def _copy_added_files_to(self, folder: Path) -> None:
        """Carry over the files that somebody added, such as notes."""
        for path in self.path.iterdir():
            is_ours = (folder / path.name).exists() or fnmatch.fnmatch(path.name, _WEIGHTS)
            if path.is_file() and not is_ours:
                shutil.copy2(path, folder)

    def _checksums(self) -> dict[str, str]:
        if (self.path / CHECKSUMS).exists():
            return read_checksums(self.path, LAST_ENTRY)
        try:
            return self._checkpoint.model_checksums() if self._checkpoint else {}
        except Damaged:  # the checkpoint is gone
            return {}
