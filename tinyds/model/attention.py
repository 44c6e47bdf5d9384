"""Keeps SDPA on a fast kernel in the two cases where transformers' own call would miss it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tinyds import hardware


@contextlib.contextmanager
def tuned_attention(device: torch.device, precision: str) -> Iterator[None]:
    if device.type == "cuda":
        has_flash = precision != "fp32" and hardware.has_native_bf16(device)  # both came with Ampere
        replacement = None if has_flash else _with_repeated_heads
    else:
        replacement = None if precision == "fp32" or hardware.has_amx() else _in_fp32
    with contextlib.ExitStack() as restore:
        if replacement:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = replacement
            restore.callback(ALL_ATTENTION_FUNCTIONS.pop, "sdpa")  # uncovers the stock entry
        yield


def _with_repeated_heads(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Of the GPU's fused kernels only flash takes grouped queries. The fallback would keep all the scores."""
    groups = query.size(1) // key.size(1)
    if kwargs.get("is_causal") is None:
        kwargs["is_causal"] = getattr(module, "is_causal", True)
    return sdpa_attention_forward(None, query, repeat_kv(key, groups), repeat_kv(value, groups), *args, **kwargs)


def _in_fp32(*args: Any, **kwargs: Any) -> Any:
    """Without AMX, the CPU's kernel is about twice as fast in fp32 as in 16 bits."""

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else args[1].dtype
    with torch.autocast("cpu", enabled=False):
        output, _ = sdpa_attention_forward(*map(widened, args), **{name: widened(kwargs[name]) for name in kwargs})
    return output.to(dtype), None
