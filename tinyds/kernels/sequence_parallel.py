"""Sequence parallelism: several ranks share each sequence, and each runs the model on a consecutive part of it.

Tokens meet only in attention. Just before it, the ranks trade tokens for heads with an all-to-all, as in DeepSpeed
Ulysses, and just after it they trade back. In between, a rank has whole sequences for some of the heads, so every
kernel and mask works as it does in one process.

Shapes: B sequences, T tokens in each, P tokens in this rank's part, R ranks, H heads, G = H / R, D head width.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.sdpa_attention import repeat_kv

from tinyds.kernels.visibility import Visibility


class SequenceGroup:
    """The ranks that share each sequence. Its methods are collectives, which all of them must call."""

    def __init__(self, rank: int, size: int, process_group: Any = None) -> None:
        self.rank = rank
        self.size = size
        self._process_group = process_group

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank in turn its count of `rows`, and return the rows that come back, in the ranks' order."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, self._process_group)
        return arrived

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.clone()
        dist.all_reduce(total, group=self._process_group)
        return total


class SequencePart:
    """This rank's part of sequences of `tokens`. Where the ranks do not divide those, the first have one more."""

    def __init__(self, group: SequenceGroup, tokens: int) -> None:
        self.group = group
        self.tokens = tokens
        self._lengths = [len(range(rank, tokens, group.size)) for rank in range(group.size)]
        self._length = self._lengths[group.rank]
        start = sum(self._lengths[: group.rank])
        self.columns = slice(start, start + self._length)

    def cut(
        self, inputs_BT: Tensor, targets_BT: Tensor, positions_BT: np.ndarray | None
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        """This rank's columns of a micro-batch. They always have positions, as the model would count from 0."""
        if positions_BT is None:
            positions_BT = np.tile(np.arange(self.tokens), (len(inputs_BT), 1))
        inputs_BP, targets_BP = (each[:, self.columns].contiguous() for each in (inputs_BT, targets_BT))
        return inputs_BP, targets_BP, positions_BT[:, self.columns].copy()

    @torch.compiler.disable  # a compiler may reorder or repeat work, and all ranks must exchange in the same order
    def attend(
        self,
        attend_whole: Callable[..., tuple[Tensor, None]],
        module: Any,
        query_BHPD: Tensor,
        key_BHPD: Tensor,
        value_BHPD: Tensor,
    ) -> Tensor:
        """The attention of this rank's tokens, in the shape (B, P, H, D). `attend_whole` gets whole sequences."""
        heads, key_heads = query_BHPD.size(1), key_BHPD.size(1)
        sent_heads, sent_key_heads = heads_to_exchange(heads, key_heads, self.group.size)
        copies = min(heads, sent_key_heads) // key_heads
        # Under autocast, RoPE leaves the queries and keys in fp32. Attention would cast them anyway.
        query_BHPD, key_BHPD = query_BHPD.to(value_BHPD.dtype), key_BHPD.to(value_BHPD.dtype)
        query = self._tokens_for_heads(query_BHPD, sent_heads)
        key = self._tokens_for_heads(repeat_kv(key_BHPD, copies), sent_key_heads)
        value = self._tokens_for_heads(repeat_kv(value_BHPD, copies), sent_key_heads)
        # All that the kernels read from the module is how many heads share a key, which may have changed.
        grouping = SimpleNamespace(num_key_value_groups=sent_heads // sent_key_heads)
        output_BTGD, _ = attend_whole(grouping, query, key, value)
        return self._heads_for_tokens(output_BTGD)[:, :, :heads].contiguous()

    def _tokens_for_heads(self, states_BHPD: Tensor, heads: int) -> Tensor:
        """Pad with zeros to `heads`, and trade. Returns the shape (B, G, T, D)."""
        if padding := heads - states_BHPD.size(1):
            states_BHPD = F.pad(states_BHPD, (0, 0, 0, 0, 0, padding))
        states_RPBGD = states_BHPD.unflatten(1, (self.group.size, -1)).permute(1, 3, 0, 2, 4)
        to_each = [self._length] * self.group.size
        states_TBGD = _AllToAll.apply(states_RPBGD.flatten(0, 1), self.group, to_each, self._lengths)
        return states_TBGD.permute(1, 2, 0, 3)

    def _heads_for_tokens(self, output_BTGD: Tensor) -> Tensor:
        """Trade back. Returns the shape (B, P, H, D)."""
        from_each = [self._length] * self.group.size
        arrived = _AllToAll.apply(output_BTGD.transpose(0, 1), self.group, self._lengths, from_each)
        output_RPBGD = arrived.unflatten(0, (self.group.size, -1))
        return output_RPBGD.permute(2, 1, 0, 3, 4).flatten(2, 3)


class SplitMask:
    """Stands in for the mask of a split sequence, and holds that of the whole one. None is plain causal attention.

    A model hands its mask to each block. So a block that is recomputed, long after the forward pass, is split again.
    """

    def __init__(self, part: SequencePart, whole: Visibility | None) -> None:
        self.part = part
        self.whole = whole


def heads_to_exchange(heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """How many query heads, and how many key or value heads, give each rank an equal share.

    Keys are repeated until the ranks divide them. If they do not divide the queries, each query gets a key of its own,
    and idle heads make up the number.
    """
    if heads % ranks == 0:
        return heads, math.lcm(key_heads, ranks)
    padded = math.ceil(heads / ranks) * ranks
    return padded, padded


class _AllToAll(torch.autograd.Function):
    """An all-to-all, whose backward pass returns each row's gradient to the rank that sent the row."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: SequenceGroup, sent: list[int], received: list[int]) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return group.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.group.all_to_all(grad, ctx.received, ctx.sent), None, None, None
