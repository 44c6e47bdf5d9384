"""Finds out whether a model's sequences may be split over ranks, by running it on one, whole and in parts.

That takes no other rank. The whole run records what each attention layer is given and what it returns. Each part must
then give that layer its own columns of the same, and gets its columns of the result, as it would from the other ranks.
If a model passes, its tokens meet nowhere but in that attention.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tinyds.core.errors import first_line
from tinyds.kernels.attention import Attention
from tinyds.kernels.sequence_parallel import SequenceGroup, SequencePart
from tinyds.models.adapter import ModelAdapter
from tinyds.models.experts import routers_of
from tinyds.models.probe import observe
from tinyds.models.spec import ModelSpec
from tinyds.models.tracing import random_tokens

_TRIAL_FLOPS = 1e10  # the trial's sequence is cut to as many tokens as this would train on
_FEWEST_TOKENS = 16
_MOST_PARTS = 8
_TOLERANCE = 1e-4  # of a tensor's largest value. Rounding alone stays far below it

AttentionCall = tuple[Any, Tensor, Tensor, Tensor, Tensor]  # the module, its queries, keys and values, and the output


def obstacle_to_splitting(spec: ModelSpec, seq_len: int, ranks: int, vocabulary: int) -> str | None:
    """Why splitting the model's sequences would be wrong, or None if it is exact."""
    # Llama 4 ignores its positions for this, and the effect starts later than most trials can reach.
    if getattr(spec.config, "attn_temperature_tuning", False) and seq_len >= spec.config.floor_scale:
        return "its attn_temperature_tuning counts the tokens from the start of whatever it is given"
    with spec.probing(vocabulary, seq_len) as model:
        model.module.eval()
        return _obstacle_in_a_trial(model, spec, seq_len, ranks, vocabulary)


def _obstacle_in_a_trial(model: ModelAdapter, spec: ModelSpec, seq_len: int, ranks: int, vocabulary: int) -> str | None:
    if spec.traits.has_auxiliary_loss and not routers_of(model.module):
        return "it returns an auxiliary loss of its own, which a part of a sequence would change"
    affordable = int(_TRIAL_FLOPS / spec.size.flops_per_token(seq_len))
    tokens_BT = random_tokens(vocabulary, min(seq_len, max(_FEWEST_TOKENS, affordable)), rows=1)
    parts = min(ranks, _MOST_PARTS)
    attention = Attention(torch.device("cpu"), "fp32", compiled=False, sparse=spec.traits.sparse_attention)
    # Some kinds of RoPE change with the highest position that they are given, so one token goes to the very end.
    far_apart_BT = torch.arange(tokens_BT.size(1))[None]
    far_apart_BT[0, -1] = seq_len - 1

    try:
        calls = _attention_calls_if_parts_agree(model, attention, parts, tokens_BT, None)
        if calls is None:
            return (
                "a trial gave other results in parts than whole. That happens when tokens meet outside transformers' "
                "sdpa attention, as with eager attention, ALiBi, a convolution or a recurrence, and when a position "
                "encoding depends on the length"
            )
        if _attention_calls_if_parts_agree(model, attention, parts, tokens_BT, far_apart_BT) is None:
            return f"its position encoding changes with the length, and only one rank would know that to be {seq_len:,}"
    except Exception as error:  # a model that cannot be given positions may fail in any way
        return f"it fails when it is given a part of a sequence, with its position_ids: {first_line(error)}"
    attending = {module for module, *_ in calls}
    for path, module in model.module.named_modules():
        if module in attending and path in spec.traits.sometimes_skipped:
            return f"it does not always run {path}, in which the ranks would wait for each other"
    return None


@torch.no_grad()
def _attention_calls_if_parts_agree(
    model: ModelAdapter, attention: Attention, parts: int, tokens_BT: Tensor, positions_BT: Tensor | None
) -> list[AttentionCall] | None:
    """The whole sequence's calls of attention, or None if some part gives another result than it."""

    def run(part: SequencePart, positions_BP: Tensor | None) -> Tensor:
        with attention.kernels(), attention.masks(None, part=part):
            return observe(model, tokens_BT[:, part.columns], positions_BP)

    tokens = tokens_BT.size(1)
    whole = _RecordingPart(tokens)
    expected_TD = run(whole, positions_BT)
    positions_BT = torch.arange(tokens)[None] if positions_BT is None else positions_BT
    for rank in range(parts):
        part = _ReplayingPart(SequenceGroup(rank, parts), tokens, iter(whole.calls))
        actual_PD = run(part, positions_BT[:, part.columns])
        if not (part.agrees and _is_close(actual_PD, expected_TD[part.columns])):
            return None
    return whole.calls


class _RecordingPart(SequencePart):
    """A whole sequence, which notes each call of attention."""

    def __init__(self, tokens: int) -> None:
        super().__init__(SequenceGroup(rank=0, size=1), tokens)
        self.calls: list[AttentionCall] = []

    def attend(self, attend_whole: Callable[..., Any], module: Any, *inputs_BHTD: Tensor) -> Tensor:
        query, key, value = inputs_BHTD
        output_BTHD, _ = attend_whole(module, query, key, value)
        self.calls.append((module, query, key, value, output_BTHD.clone()))
        return output_BTHD


class _ReplayingPart(SequencePart):
    """A part of that sequence, which answers each call from the record."""

    def __init__(self, group: SequenceGroup, tokens: int, calls: Iterator[AttentionCall]) -> None:
        super().__init__(group, tokens)
        self._calls = calls
        self.agrees = True

    def attend(self, attend_whole: Callable[..., Any], module: Any, *inputs_BHPD: Tensor) -> Tensor:
        _, *inputs_BHTD, output_BTHD = next(self._calls)
        for actual, expected in zip(inputs_BHPD, inputs_BHTD, strict=True):
            self.agrees &= _is_close(actual, expected[:, :, self.columns])
        return output_BTHD[:, self.columns].clone()


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """A model may rule an id out with a logit of minus infinity, which counts here as 0."""
    actual, expected = (each.nan_to_num(torch.nan, 0, 0) for each in (actual, expected))
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())
