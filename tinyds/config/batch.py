"""Batch and run-length arithmetic."""

import math
from dataclasses import dataclass
from fractions import Fraction

from tinyds.config.resolve import BATCH_KEYS, Config
from tinyds.config.schema import TrainingSettings
from tinyds.errors import UserError

MICRO_BATCH_TOKENS = 8192  # the most that a derived micro-batch holds


@dataclass(frozen=True)
class Batch:
    micro: int
    accumulation: int
    ranks: int

    @property
    def size(self) -> int:
        return self.micro * self.accumulation * self.ranks


def split_batch(config: Config, ranks: int, seq_len: int, kept: int | None = None) -> Batch:
    """Derive the batch keys that are not given. `kept` is the global batch of the run being resumed."""
    training = config.settings.training
    total = training.global_batch_size
    micro, accumulation = training.per_device_train_batch_size, training.gradient_accumulation_steps
    most = micro or max(1, MICRO_BATCH_TOKENS // seq_len)

    if total and config.stated(BATCH_KEYS[0]):
        return _exactly(total, micro, accumulation, ranks, most)
    if kept:
        if kept % ranks:
            raise UserError(
                f"this run's global batch of {kept} cannot be split over {ranks} ranks. "
                f"Resume it on {_nearest_divisors(kept, ranks)} ranks."
            )
        if accumulation and not micro:
            most = max(1, kept // ranks // accumulation)
        return _at_most(most, kept // ranks, ranks)
    if total:
        return _at_most(most, math.ceil(total / ranks), ranks)
    return Batch(micro or min(most, 8), accumulation or 1, ranks)


def _exactly(total: int, micro: int | None, accumulation: int | None, ranks: int, most: int) -> Batch:
    if total % ranks:
        below = total // ranks * ranks
        sizes = " or ".join(str(size) for size in (below, below + ranks) if size)
        raise UserError(
            f"global_batch_size {total} cannot be split over {ranks} ranks. "
            f"Use {sizes}, or run on {_nearest_divisors(total, ranks)} ranks."
        )
    share = total // ranks
    if micro and accumulation and micro * accumulation != share:
        raise UserError(
            f"global_batch_size {total} is not per_device_train_batch_size {micro} x gradient_accumulation_steps "
            f"{accumulation} x {ranks} rank(s), which is {micro * accumulation * ranks}. Leave one out to have it "
            "derived."
        )
    for name, factor in (("per_device_train_batch_size", micro), ("gradient_accumulation_steps", accumulation)):
        if factor and share % factor:
            raise UserError(
                f"global_batch_size {total} gives each of {ranks} rank(s) {share} sequences, which {name} {factor} "
                f"does not divide. Set it to {_nearest_divisors(share, factor)}."
            )
    return _at_most(share // accumulation if accumulation else most, share, ranks)


def _at_most(most: int, share: int, ranks: int) -> Batch:
    micro = next(size for size in range(min(most, share), 0, -1) if share % size == 0)
    return Batch(micro, share // micro, ranks)


def _nearest_divisors(number: int, near: int) -> str:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    divisors = sorted({*small, *(number // divisor for divisor in small)})
    around = [divisor for divisor in divisors if divisor < near][-1:] + [d for d in divisors if d > near][:1]
    return " or ".join(map(str, around))


def count_steps(training: TrainingSettings, batch_size: int, seq_len: int, samples: int) -> int:
    if training.max_steps:
        return training.max_steps
    if training.max_tokens:
        return math.ceil(Fraction(training.max_tokens, batch_size * seq_len))
    return max(1, Fraction(str(training.num_train_epochs or 1)) * samples // batch_size)


def whole_steps(steps_or_share: float, total: int) -> int:
    return math.ceil(Fraction(str(steps_or_share)) * total) if steps_or_share < 1 else int(steps_or_share)
