"""Which of a run's checkpoints is the best, which is safe to go back to, and which pruning keeps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinyds.runs.state import Progress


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
        return sorted(set(steps) - set(kept))
