"""Keeps a stock model's attention on a fast kernel, and its masks off the critical path.

Left alone, transformers reads a tensor back from the device in every forward pass, to see whether documents are packed.
For document masks and sliding windows it then gives SDPA a dense mask, which rules out flash attention and saves no
work. So while a model runs, `Attention` stands in for its mask builder and for its call of SDPA.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tinyds.kernels import attention_cpu, attention_cuda
from tinyds.kernels.sequence_parallel import SequencePart, SplitMask
from tinyds.kernels.tree import TreeVisibility
from tinyds.kernels.visibility import Visibility, attend_by_segment
from tinyds.runtime import hardware

_DROPOUT_FIELDS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


class Attention:
    """The attention of one model on one device.

    `sparse` says that the architecture passes its masks to the attention function unread, so that a Visibility can
    take their place. `compiled` says that torch.compile may be used.
    """

    def __init__(self, device: torch.device, precision: str, compiled: bool, sparse: bool) -> None:
        self._device = device
        self._dtype = hardware.DTYPES[precision]
        self._sparse = sparse
        self._compiled = compiled
        self._causal_kernel = _causal_kernel(device, precision, compiled)
        self._function = functools.partial(_attend, self._causal_kernel)

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        """The context in which a block runs."""
        # Outside training the shapes keep changing, and a model that is not sparse may give SDPA a mask unseen.
        may_use_cudnn = self._sparse and torch.is_grad_enabled()
        backends = contextlib.nullcontext() if may_use_cudnn else attention_cuda.without_cudnn()
        with _overriding_sdpa(ALL_ATTENTION_FUNCTIONS, self._function), backends:
            yield

    def describe(self, config: Any, tokens: int, has_documents: bool) -> str:
        """The kernel that trains a model on sequences of `tokens`, and why if a faster one cannot."""
        on_gpu = self._device.type == "cuda"
        if not self._sparse:
            return "the model's own code" + (", without cuDNN, as it may pass SDPA a mask" if on_gpu else "")

        dropout = dropout_of(config)
        if has_documents or window_within(config, tokens):
            obstacle = "has no dropout" if on_gpu and dropout else self._flex_obstacle(config)
            return f"SDPA on each segment, as FlexAttention {obstacle}" if obstacle else "FlexAttention"
        if on_gpu:
            return attention_cuda.describe_causal(self._device, self._dtype, tokens, _head_width(config), dropout)
        if self._causal_kernel is attention_cpu.in_bands and not dropout:
            return "matrix products in bands"
        return "SDPA's math kernel, as its flash kernel has no dropout on a CPU" if dropout else "SDPA's flash kernel"

    def _flex_obstacle(self, config: Any) -> str | None:
        if self._device.type != "cuda":
            return "trains only on a GPU"
        if not self._compiled:
            return "needs training.torch_compile"
        return attention_cuda.flex_obstacle(self._device, self._dtype, _head_width(config))

    @contextlib.contextmanager
    def masks(
        self, positions_BT: np.ndarray | None, as_trees: bool = False, part: SequencePart | None = None
    ) -> Iterator[None]:
        """The context of a forward pass over whole sequences. `positions_BT` is given if documents are masked.

        With `as_trees`, any positions describe texts that share their beginnings, which only a sparse model can run.
        With a `part`, the model is given only that part of the sequences, and the positions are still the whole's.
        """
        needs_dense_documents = positions_BT is not None and not self._sparse
        with contextlib.ExitStack() as stack:
            stock_search = masking_utils.find_packed_sequence_indices
            stack.callback(setattr, masking_utils, "find_packed_sequence_indices", stock_search)
            masking_utils.find_packed_sequence_indices = _document_numbers if needs_dense_documents else _no_documents
            if self._sparse:
                build_mask: Callable[..., Any] = functools.partial(self._build_mask, positions_BT, as_trees)
                if part:
                    build_mask = functools.partial(_build_split_mask, part, build_mask)
                stack.enter_context(_overriding_sdpa(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, build_mask))
            yield

    def _build_mask(
        self, positions_BT: np.ndarray | None, as_trees: bool, **request: Any
    ) -> Visibility | Tensor | None:
        """Answer transformers' request for a mask. None stands for plain causal attention."""
        window, config, tokens = request.get("local_size"), request["config"], request["q_length"]
        is_causal_or_sliding = request["allow_is_causal_skip"] and window in (
            None,
            getattr(config, "sliding_window", None),
        )
        if not is_causal_or_sliding:
            if positions_BT is not None:
                raise NotImplementedError("this model's own mask cannot be joined with a document mask")
            return masking_utils.sdpa_mask(**request)
        if positions_BT is None:
            if window is None or window >= tokens:
                return None
            positions_BT = np.tile(np.arange(tokens), (request["batch_size"], 1))

        kernels = attention_cuda if self._device.type == "cuda" else attention_cpu
        if as_trees:
            return TreeVisibility(positions_BT, window, self._device, kernels.MASKED_BAND_ROWS)
        visibility = Visibility(positions_BT, window, self._device, kernels.MASKED_BAND_ROWS)
        if self._flex_obstacle(config) is None:
            visibility.block_mask = attention_cuda.block_mask_of(visibility)
        return visibility


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def dropout_of(config: Any) -> float:
    return max(getattr(config, name, None) or 0.0 for name in _DROPOUT_FIELDS)


def window_within(config: Any, tokens: int) -> int:
    """The sliding window, if some layer has one that is shorter than `tokens`, or else 0."""
    window = getattr(config, "sliding_window", None) or 0
    kinds_of_layer = getattr(config, "layer_types", None) or ["sliding_attention"]
    return window if window < tokens and "sliding_attention" in kinds_of_layer else 0


def _build_split_mask(part: SequencePart, build_whole_mask: Callable[..., Any], **request: Any) -> SplitMask:
    whole = build_whole_mask(**request | {"q_length": part.tokens, "kv_length": part.tokens})
    if isinstance(whole, Tensor):
        raise NotImplementedError("this model needs a dense mask, which would cover the whole sequence on every rank")
    return SplitMask(part, whole)


def _causal_kernel(device: torch.device, precision: str, compiled: bool) -> Callable[..., Any]:
    if device.type == "cuda":
        has_flash = precision != "fp32" and hardware.has_native_bf16(device)  # both came with Ampere
        return sdpa_attention_forward if has_flash else attention_cuda.with_repeated_heads
    if precision == "bf16" and hardware.has_native_bf16(device) and not (hardware.has_amx() or compiled):
        return attention_cpu.in_bands
    return sdpa_attention_forward


def _attend(
    causal_kernel: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: SplitMask | Visibility | Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function, with the signature that transformers calls."""
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    if isinstance(attention_mask, SplitMask):
        attend_whole = functools.partial(_attend, causal_kernel, attention_mask=attention_mask.whole, **options)
        return attention_mask.part.attend(attend_whole, module, query, key, value), None
    if attention_mask is None and options.get("position_bias") is None:
        return causal_kernel(module, query, key, value, None, **options)
    if not isinstance(attention_mask, Visibility):
        with attention_cuda.without_cudnn():
            return causal_kernel(module, query, key, value, attention_mask, **options)

    if options.get("position_bias") is not None or options.get("softcap") is not None:
        raise NotImplementedError("this model changes its attention scores, which the sparse kernels cannot do")
    scale, dropout = options.get("scaling"), options.get("dropout") or 0.0
    key, value = (repeat_kv(each, query.size(1) // each.size(1)) for each in (key, value))
    if attention_mask.block_mask is not None and not dropout:  # FlexAttention has no dropout
        return attention_cuda.block_sparse(query, key, value, attention_mask.block_mask, scale), None
    return _fall_back_on_segments(query, key, value, attention_mask, scale, dropout), None


@torch.compiler.disable  # the lengths differ in every batch, and would make a compiled block compile again
def _fall_back_on_segments(*arguments: Any) -> Tensor:
    with attention_cuda.without_cudnn():
        return attend_by_segment(*arguments)


def _no_documents(position_ids: Tensor) -> None:
    """Stands in for transformers' search for packed documents, when there are none or a Visibility has them."""


def _document_numbers(position_ids: Tensor) -> Tensor:
    """Stands in for that search when a dense mask is needed. Unlike it, this never reads its result back."""
    return (position_ids == 0).cumsum(-1)


@contextlib.contextmanager
def _overriding_sdpa(interface: MutableMapping[str, Any], function: Callable[..., Any]) -> Iterator[None]:
    interface["sdpa"] = function
    try:
        yield
    finally:
        del interface["sdpa"]  # uncovers the stock entry
