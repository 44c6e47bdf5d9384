"""Attention on a GPU: SDPA's fused kernels when it is plainly causal, and block-sparse FlexAttention when it is not.

Shapes: B sequences, H heads, T tokens, D head width, Q blocks of queries, K blocks of keys.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from tinyds.core.errors import first_line
from tinyds.kernels.visibility import Visibility, attend_by_segment
from tinyds.runtime.hardware import device_name, to_device

MASKED_BAND_ROWS = 1024  # where FlexAttention is not used. Large, because each band is a launch
_BLOCK = 128
_AMPERE = (8, 0)  # the first cards for which Triton uses the tensor cores, and SDPA has flash attention
_SDPA_KERNELS = {
    SDPBackend.CUDNN_ATTENTION.value: "cuDNN",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "memory-efficient",
}


def without_cudnn() -> contextlib.AbstractContextManager[Any]:
    """The context for any attention but a training step's plain causal one.

    cuDNN, which SDPA prefers on an H100, builds a plan for each new shape. With a mask it also gives NaN gradients at
    some lengths (https://github.com/pytorch/pytorch/issues/196678).
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def describe_causal(device: torch.device, dtype: torch.dtype, tokens: int, head_width: int, dropout: float) -> str:
    """Ask SDPA which kernel it takes for plain causal attention. If that is a slower one, say why."""
    query = torch.empty(1, 1, tokens, head_width, dtype=dtype, device=device, requires_grad=True)
    kernel = _SDPA_KERNELS.get(torch._fused_sdp_choice(query, query, query, dropout_p=dropout, is_causal=True))
    if kernel is None:
        return f"SDPA's math kernel, which keeps every score, as no fused one takes heads of {head_width}"
    if kernel != "memory-efficient":
        return f"SDPA's {kernel} kernel"
    if torch.cuda.get_device_capability(device) < _AMPERE:
        reason = f"needs a newer card than the {device_name(device)}"
    elif dtype == torch.float32:
        reason = "has no fp32"
    else:
        reason = f"does not take heads of {head_width} on this card"
    return f"SDPA's {kernel} kernel, as flash attention {reason}"


def with_repeated_heads(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Call SDPA with a key and a value for every head.

    Of its fused kernels only flash takes grouped queries, and without that one it would keep all the scores.
    """
    key, value = (repeat_kv(each, query.size(1) // each.size(1)) for each in (key, value))
    return sdpa_attention_forward(None, query, key, value, attention_mask, **options)


def block_sparse(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask, scale: float | None) -> Tensor:
    """Attention that skips the blocks which the mask rules out. Returns shape (B, T, H, D)."""
    flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
    # Under autocast, RoPE leaves the queries and keys in fp32.
    output_BHTD = flex(query.to(value.dtype), key.to(value.dtype), value, block_mask=block_mask, scale=scale)
    return output_BHTD.transpose(1, 2).contiguous()


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)  # uncompiled, it would hold all the scores


def block_mask_of(visibility: Visibility) -> BlockMask:
    """FlexAttention's form of a Visibility. Its shapes depend only on the batch's, so nothing compiles again."""
    tokens = visibility.first_key_BT.shape[1]
    starts_K = np.arange(0, tokens, _BLOCK)
    lasts_K = np.minimum(starts_K + _BLOCK, tokens) - 1
    # A later query's first key is never an earlier one, so a block's first and last queries bound all of them.
    earliest_BQ1 = visibility.first_key_BT[:, starts_K, None]
    latest_BQ1 = visibility.first_key_BT[:, lasts_K, None]
    touched_BQK = (earliest_BQ1 <= lasts_K) & (starts_K <= starts_K[:, None])
    full_BQK = (latest_BQ1 <= starts_K) & (starts_K < starts_K[:, None])

    def counts_and_indices(blocks_BQK: np.ndarray) -> list[Tensor]:
        lists = blocks_BQK.sum(2), np.argsort(~blocks_BQK, axis=2, kind="stable")
        return [to_device(each[:, None].astype(np.int32), visibility.device) for each in lists]

    first_key_BT = to_device(visibility.first_key_BT, visibility.device)

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first_key_BT[sequence, query] <= key) & (key <= query)

    partial_counts, partial_indices = counts_and_indices(touched_BQK & ~full_BQK)
    full_counts, full_indices = counts_and_indices(full_BQK)
    return BlockMask.from_kv_blocks(
        partial_counts, partial_indices, full_counts, full_indices, _BLOCK, sees, seq_lengths=(tokens, tokens)
    )


def flex_obstacle(device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    """Why FlexAttention is not for this card and head width, if it is not."""
    if torch.cuda.get_device_capability(device) < _AMPERE:
        return f"would not use the tensor cores of the {device_name(device)}"
    return flex_failure(device, dtype, head_width)


@functools.cache
def flex_failure(device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    """Try FlexAttention. None if it compiles and agrees with SDPA, its gradients included."""
    positions_BT = np.concatenate([np.arange(length) for length in (50, 3 * _BLOCK - 50, _BLOCK)])[None]
    visibility = Visibility(positions_BT, None, device, MASKED_BAND_ROWS)
    values = torch.randn(3, 1, 2, positions_BT.size, head_width, generator=torch.Generator().manual_seed(0))
    query, key, value = inputs = [each.to(device, dtype).requires_grad_() for each in values]
    try:
        with torch.enable_grad(), without_cudnn():
            outputs = (
                block_sparse(query, key, value, block_mask_of(visibility), scale=None),
                attend_by_segment(query, key, value, visibility, scale=None, dropout=0.0),
            )
            actual, expected = ([output, *torch.autograd.grad(output.square().sum(), inputs)] for output in outputs)
    except Exception as error:  # each of the compiler's stages fails in its own way
        return f"fails here ({first_line(error)})"
    errors = ((one - other).float().norm() / other.float().norm() for one, other in zip(actual, expected, strict=True))
    return None if all(error < 0.02 for error in errors) else "gives other results than SDPA here"
