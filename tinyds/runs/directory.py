"""A run's checkpoint directory: finds the newest intact checkpoint, and prunes old ones."""

import contextlib
import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from tinyds.core.errors import TinydsError
from tinyds.runs.checkpoint import Checkpoint, Damaged
from tinyds.runs.retention import Retention
from tinyds.runs.state import TrainerState
from tinyds.runtime.distributed import World
from tinyds.storage.urls import url_of

SAVED_MARKER = ".tinyds-saved"  # shows that a run has had a checkpoint


class CheckpointDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved_marker = path.parent / SAVED_MARKER  # outside, since the directory may be on another disk

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step:08}")

    def steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self._matching(""))

    def set_aside(self) -> list[Path]:
        return self._matching(r"\.damaged(-\d+)?")

    def newest_state(self) -> TrainerState | None:
        """The newest trainer state that can be read. Its checkpoint's tensors are not verified."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                return self.at(step).state()
        return None

    def newest_intact(
        self, world: World, set_aside: Callable[[Checkpoint], Path], warn: Callable[[str], None]
    ) -> Checkpoint | None:
        """Find the newest checkpoint whose checksums hold. The ranks share the checking, and all get the same answer.

        A damaged one is set aside under another name, never deleted.
        """
        for step in reversed(world.on_leader(self.steps)):
            checkpoint = self.at(step)
            if not (problem := first_damage(checkpoint, world)):
                return checkpoint
            aside = world.on_leader(functools.partial(set_aside, checkpoint))
            warn(f"{problem}. That checkpoint is set aside as {aside.name}.")
        if damaged := world.on_leader(self.set_aside):
            raise TinydsError(
                f"no checkpoint in {self.path} is usable ({', '.join(path.name for path in damaged)}). Restore one "
                "from a backup, or start over with another training.output_dir."
            )
        return None

    def clear_unfinished(self) -> None:
        """Delete what a kill left of a save or of a pruning."""
        for path in self._matching(r"\.(partial|pruned)"):
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)

    def prune(self, retention: Retention) -> None:
        """Delete the checkpoints that are no longer needed. One that is a link lies elsewhere, and is left alone."""
        for step in retention.steps_to_prune(self.steps()):
            checkpoint = self.at(step)
            if not checkpoint.path.is_symlink():
                with contextlib.suppress(TinydsError):  # with no list of its files, nothing in it is known to be ours
                    checkpoint.remove()

    def _matching(self, suffix: str) -> list[Path]:
        named = [path for path in self.path.glob("step-*") if re.fullmatch(rf"step-\d{{8,}}{suffix}", path.name)]
        return sorted(path for path in named if path.is_dir() or path.is_symlink())


def first_damage(checkpoint: Checkpoint, world: World) -> str | None:
    """Verify a checkpoint, each rank its share of the files, and return the first problem that any finds."""
    sharing = world.local_size if url_of(checkpoint.path) else world.size  # each node fetches a copy of its own
    shares = world.on_each(lambda: checkpoint.damage(world.rank % sharing, sharing))
    return next((problem for share in shares for problem in share), None)
