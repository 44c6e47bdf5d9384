"""A run's checkpoints: which is the newest intact one, the best, and safe to go back to, and which are pruned."""

import contextlib
import functools
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.core.errors import TinydsError
from tinyds.runs.checkpoint import Checkpoint, Damaged
from tinyds.runs.state import Progress, TrainerState
from tinyds.runtime.distributed import World
from tinyds.storage.urls import url_of

SAVED_MARKER = ".tinyds-saved"  # shows that a run has had a checkpoint


def ranked_by_validation(steps: Sequence[int], progress: Progress) -> list[list[int]]:
    """Sort the evaluated steps, best first, in groups whose losses are over the same tokens and so can be compared.

    The group of the latest evaluation comes first. There are others only if `max_eval_tokens` was changed.
    """
    evaluated = sorted((step for step in steps if step in progress.eval_losses), reverse=True)
    latest_tokens = progress.eval_tokens[max(progress.eval_tokens)] if progress.eval_tokens else None
    groups: dict[int | None, list[int]] = {}
    for step in evaluated:
        groups.setdefault(progress.eval_tokens.get(step, latest_tokens), []).append(step)
    return [sorted(group, key=progress.eval_losses.__getitem__) for group in groups.values()]


def best_step(steps: Sequence[int], progress: Progress) -> int | None:
    groups = ranked_by_validation(steps, progress)
    return groups[0][0] if groups else None


def is_new_best(progress: Progress, validation: Mapping[str, Any]) -> bool:
    """Whether a validation is better than that of every checkpoint so far with which it can be compared."""
    if "loss" not in validation:
        return False
    tokens = validation["tokens"]
    earlier = [loss for step, loss in progress.eval_losses.items() if progress.eval_tokens.get(step, tokens) == tokens]
    return validation["loss"] < min(earlier, default=math.inf)


def newest_before(steps: Sequence[int], good_step: int) -> int | None:
    """The newest checkpoint that training went on from with a good loss."""
    return max((step for step in steps if step < good_step), default=None)


@dataclass(frozen=True)
class Retention:
    """A run's decision on which checkpoints it still needs."""

    progress: Progress
    limit: int | None  # save_total_limit
    finished: bool = False

    def steps_to_prune(self, steps: Sequence[int]) -> list[int]:
        """All but the newest `limit` of `steps`, and those that are kept however old they are."""
        progress = self.progress
        steps = [step for step in steps if step <= progress.step]  # a later one was saved after this decision
        regular = [step for step in steps if step not in progress.saved_for_best]
        kept: list[int | None] = [*steps[-1:], *(regular[-self.limit :] if self.limit else regular)]
        kept += [group[0] for group in ranked_by_validation(steps, progress)]
        kept += progress.finished_steps + progress.kept_steps
        watch = progress.loss_watch
        if not self.finished:  # the newest may hold the start of a divergence that no loss has shown yet
            kept.append(newest_before(steps, watch.last_good_step))
        if watch.divergence:
            kept.append(newest_before(steps, watch.divergence.last_good_step))
        kept += [newest_before(steps, spike.steps[0]) for spike in progress.spike_watch.highest]
        return sorted(set(steps) - set(kept))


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
