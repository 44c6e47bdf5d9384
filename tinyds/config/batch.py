"""Batch and run-length arithmetic."""

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tinyds.config.resolve import Config
from tinyds.config.schema import TrainingSettings
from tinyds.core.errors import UserError

MICRO_BATCH_TOKENS = 8192  # the most that a derived micro-batch holds on a CPU
_TRAINERS_MICRO_BATCH = 8  # Hugging Face's default, for a config that states only the accumulation


@dataclass(frozen=True)
class Batch:
    micro: int  # sequences in one forward pass on one rank
    accumulation: int  # forward passes in a step
    ranks: int
    sequence_parallel_size: int = 1  # how many of those share each sequence

    @property
    def data_ranks(self) -> int:
        """The data-parallel ranks, which each get different sequences. Ranks that share theirs count as one."""
        return self.ranks // self.sequence_parallel_size

    @property
    def size(self) -> int:
        return self.micro * self.accumulation * self.data_ranks

    def tokens_on_a_rank(self, seq_len: int) -> int:
        """The most tokens that any rank has in one forward pass."""
        return self.micro * math.ceil(seq_len / self.sequence_parallel_size)

    def as_settings(self) -> dict[str, Any]:
        return {
            "global_batch_size": self.size,
            "per_device_train_batch_size": self.micro,
            "gradient_accumulation_steps": self.accumulation,
            "sequence_parallel_size": self.sequence_parallel_size,
        }

    def splits(self, largest_micro: int) -> list["Batch"]:
        """Every way to split the same global batch over the same ranks, with the largest micro-batch first."""
        share = self.micro * self.accumulation
        micros = (micro for micro in range(min(largest_micro, share), 0, -1) if share % micro == 0)
        return [dataclasses.replace(self, micro=micro, accumulation=share // micro) for micro in micros]

    def halved(self) -> "Batch | None":
        """The same global batch in micro-batches of at most half the size. None if they hold one sequence."""
        return self.splits(self.micro // 2)[0] if self.micro > 1 else None


def split_batch(config: Config, ranks: int, seq_len: int, kept: int | None = None) -> Batch:
    """Derive the batch keys that are not given. `kept` is the global batch of the run being resumed."""
    sharing = config.settings.training.sequence_parallel_size
    called = "ranks" if sharing == 1 else f"groups of {sharing} sequence-parallel ranks"
    batch = _over_data_ranks(config, ranks // sharing, called, math.ceil(seq_len / sharing), kept)
    return dataclasses.replace(batch, ranks=ranks, sequence_parallel_size=sharing)


def _over_data_ranks(config: Config, ranks: int, called: str, seq_len: int, kept: int | None) -> Batch:
    """The batch for data-parallel ranks that each hold `seq_len` tokens of a sequence. `called` is for errors."""
    training = config.settings.training
    total = training.global_batch_size
    micro = training.per_device_train_batch_size
    accumulation = training.gradient_accumulation_steps
    largest_micro = micro or max(1, MICRO_BATCH_TOKENS // seq_len)

    if total and config.stated("training.global_batch_size"):
        if micro and config.sources["training.per_device_train_batch_size"].is_record:
            micro = None  # what fitted that run is only an upper limit, since it may have had fewer ranks
        return _exactly(total, micro, accumulation, ranks, called, largest_micro)
    if kept:
        if kept % ranks:
            raise UserError(
                f"this run's global batch of {kept} cannot be split over {ranks} {called}. "
                f"Resume it on {_nearest_divisors(kept, ranks)} {called}."
            )
        if accumulation and not micro:
            largest_micro = max(1, kept // ranks // accumulation)
        return _at_most(largest_micro, kept // ranks, ranks)
    # Any global batch that is left is from a preset or the defaults, so it may be rounded up.
    if total and micro:
        return Batch(micro, math.ceil(total / (micro * ranks)), ranks)
    if total:
        return _at_most(largest_micro, math.ceil(total / ranks), ranks)
    return Batch(micro or min(largest_micro, _TRAINERS_MICRO_BATCH), accumulation or 1, ranks)


def _exactly(
    total: int, micro: int | None, accumulation: int | None, ranks: int, called: str, largest_micro: int
) -> Batch:
    """Split a stated global batch, or say why it cannot be split."""
    if total % ranks:
        below = total // ranks * ranks
        sizes = " or ".join(str(size) for size in (below, below + ranks) if size)
        raise UserError(
            f"global_batch_size {total} cannot be split over {ranks} {called}. "
            f"Use {sizes}, or run on {_nearest_divisors(total, ranks)} {called}."
        )
    share = total // ranks
    if micro and accumulation and micro * accumulation != share:
        raise UserError(
            f"global_batch_size {total} is not per_device_train_batch_size {micro} x gradient_accumulation_steps "
            f"{accumulation} x {ranks} data-parallel rank(s), which is {micro * accumulation * ranks}. Leave one out "
            "to have it derived."
        )
    for name, factor in (("per_device_train_batch_size", micro), ("gradient_accumulation_steps", accumulation)):
        if factor and share % factor:
            raise UserError(
                f"global_batch_size {total} gives each of {ranks} data-parallel rank(s) {share} sequences, which "
                f"{name} {factor} does not divide. Set it to {_nearest_divisors(share, factor)}."
            )
    return _at_most(share // accumulation if accumulation else largest_micro, share, ranks)


def _at_most(largest_micro: int, share: int, ranks: int) -> Batch:
    """Split each rank's share into the largest micro-batches that divide it."""
    return Batch(share, 1, ranks).splits(largest_micro)[0]


def _nearest_divisors(number: int, near: int) -> str:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    divisors = sorted({*small, *(number // divisor for divisor in small)})
    below = [divisor for divisor in divisors if divisor < near]
    above = [divisor for divisor in divisors if divisor > near]
    return " or ".join(map(str, below[-1:] + above[:1]))


def token_budget(
    training: TrainingSettings, data_tokens: int, parameters: int, flops_per_token: int
) -> Fraction | None:
    """The run's length in tokens, from whichever setting gives it. None if it is given in steps."""
    if training.max_steps:
        return None
    if training.max_tokens:
        return Fraction(training.max_tokens)
    if training.tokens_per_parameter:
        return Fraction(str(training.tokens_per_parameter)) * parameters
    if training.max_flops:
        return Fraction(training.max_flops) / flops_per_token
    return Fraction(str(training.num_train_epochs or 1)) * data_tokens


def count_steps(training: TrainingSettings, tokens: Fraction, tokens_per_step: int) -> int:
    """The steps that train on this many tokens, rounded as the setting that gave them asks."""
    steps = tokens / tokens_per_step
    if training.max_tokens or training.tokens_per_parameter:
        return math.ceil(steps)
    if training.max_flops and 0 < steps < 1:
        raise UserError(
            f"training.max_flops is {training.max_flops:.3g}, which is less than one step takes. Raise it, or choose a "
            "smaller model or batch."
        )
    return max(1, math.floor(steps)) if steps > 0 else 0


def whole_steps(length: float, total: int) -> int:
    """A length in steps. A value below 1 is a fraction of the `total`, and is rounded up."""
    return math.ceil(Fraction(str(length)) * total) if length < 1 else int(length)
