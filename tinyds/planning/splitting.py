"""Checks that a run's sequences can be split over ranks, as `training.sequence_parallel_size` asks."""

from tinyds.core.errors import UserError
from tinyds.models.spec import ModelSpec
from tinyds.models.split_trial import obstacle_to_splitting
from tinyds.planning.plan import DataPlan


def check_splitting(size: int, ranks: int, model: ModelSpec, data: DataPlan) -> None:
    """Refuse a split over `size` ranks that does not fit the job, or that would change the model's results."""
    if size == 1:
        return
    if ranks % size:
        raise UserError(
            f"training.sequence_parallel_size {size} must divide the {ranks} rank(s). Run on a multiple of {size} "
            "ranks (`tinyds plan` takes --world-size), or set training.sequence_parallel_size=1."
        )
    if data.seq_len < size:
        raise UserError(
            f"a sequence of {data.seq_len} token(s) cannot be split over {size} ranks. Lower "
            "training.sequence_parallel_size, or raise data.seq_len."
        )
    if obstacle := obstacle_to_splitting(model, data.seq_len, size, data.corpus.primary.manifest.vocab_size):
        raise UserError(
            f"training.sequence_parallel_size cannot split the sequences of this {model.name} model, because "
            f"{obstacle}. Set it to 1, or choose an architecture such as llama, qwen3 or gpt2, with sdpa attention."
        )
