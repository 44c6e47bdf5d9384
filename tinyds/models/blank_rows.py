"""Gives embeddings to the tokens of a chat template that a pretrained model has only a blank row for.

Many models have spare or reserved rows at zero. A norm divides such a token's gradient by almost nothing in each block,
so that it overflows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tinyds.tokenization.tokenizer import Tokenizer

_BLANK = 1e-6  # of the other rows' size


def template_ids(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The added tokens that the chat template spells."""
    template = str(tokenizer.chat_template or "")
    return tuple(number for number, token in tokenizer.added_tokens_decoder.items() if token.content in template)


def blank_among(ids: Sequence[int], weight: Tensor, vocabulary: int) -> list[int]:
    """Those of `ids` whose rows are blank, if a weight is an embedding or a head."""
    if not ids or weight.ndim != 2 or len(weight) != vocabulary:
        return []
    norms_V = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
    is_blank_V = norms_V < _BLANK * norms_V.mean()
    return [number for number in ids if is_blank_V[number]]


def with_rows_filled(ids: Sequence[int], weight: Tensor, vocabulary: int) -> Tensor:
    """Each blank row becomes the mean of the rows in use, as the row of a new token does."""
    blank = blank_among(ids, weight, vocabulary)
    if not blank:
        return weight
    filled = weight.clone()
    filled[blank] = weight[weight.any(dim=1)].mean(0, dtype=torch.float32).to(weight.dtype)
    return filled
