"""How many bytes a stock model keeps for its backward pass on a GPU in 16 bits, found without one.

That is not simply half of fp32's: norms keep fp32 values, autocast keeps a cast of each input, and the compiler keeps
little but what goes into and comes out of products. So the model runs on the meta device, in the types of a real step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tinyds.kernels.attention import Attention
from tinyds.models.adapter import ModelAdapter, no_logits
from tinyds.models.transforms import fuse_gelu, norms_around_blocks

_TOKENS = 8
_SDPA = "scaled_dot_product_attention"
# What CUDA's autocast runs in 16 bits, and what it runs in fp32, of the functions that language models use.
_PRODUCTS = {"linear", "addmm", "mm", "bmm", "baddbmm", "matmul", "einsum", "conv1d", "_grouped_mm", _SDPA}
_IN_FP32 = {"layer_norm", "pow", "square", "rsqrt", "softmax", "log_softmax", "exp", "log", "softplus", "sum", "cumsum"}


class BytesPerToken(NamedTuple):
    uncompiled: int
    compiled: int


def kept_on_a_gpu(
    model: ModelAdapter, precision: str, under_autocast: bool, sparse_attention: bool
) -> BytesPerToken | None:
    """What a skeleton keeps, with fp32 weights under autocast or else with 16-bit ones. None if it needs values."""
    model.module.train().to("meta", torch.float32 if under_autocast else torch.bfloat16)
    for module in model.module.modules():
        if precision == "bf16" and isinstance(module, torch.nn.Embedding):  # as the engine casts them
            module.bfloat16()
    fuse_gelu(model)
    attention = Attention(torch.device("meta"), "fp32", compiled=False, sparse=sparse_attention)
    try:
        with attention.kernels(), attention.masks(None), model.head_replaced(no_logits), torch.enable_grad():
            # One more sequence leaves the weights and their casts the same, so the difference is its own.
            fewer, more = (_kept_for(model, sequences, under_autocast) for sequences in (2, 3))
    except Exception:  # an architecture that reads a value can fail in any way
        return None
    return BytesPerToken(*((large - small) // _TOKENS for small, large in zip(fewer, more, strict=True)))


def _kept_for(model: ModelAdapter, sequences: int, under_autocast: bool) -> tuple[int, int]:
    """The bytes that a forward pass keeps when it is not compiled, and when its blocks and norms are."""
    step = _GpuStep(under_autocast)
    norms = norms_around_blocks(model)
    hooks = [module.register_forward_pre_hook(step.enter_compiled) for module in (*model.blocks, *norms)]
    hooks += [block.register_forward_hook(step.leave_block) for block in model.blocks]
    hooks += [norm.register_forward_hook(step.leave_compiled) for norm in norms]
    with step, torch.autograd.graph.saved_tensors_hooks(step.save, lambda nothing: nothing):
        model.run(torch.zeros(sequences, _TOKENS, dtype=torch.long, device="meta"))
    for hook in hooks:
        hook.remove()
    return _bytes_under(step.kept_uncompiled), _bytes_under(step.kept_compiled)


def _bytes_under(tensors: list[Tensor]) -> int:
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


class _GpuStep(TorchFunctionMode):
    """Runs each function as a GPU would, and notes what is kept."""

    def __init__(self, under_autocast: bool) -> None:
        super().__init__()
        self._under_autocast = under_autocast
        self._is_in_compiled_code = False
        self.kept_uncompiled: list[Tensor] = []
        self.kept_compiled: list[Tensor] = []

    def save(self, tensor: Tensor) -> None:
        self.kept_uncompiled.append(tensor)
        if not self._is_in_compiled_code:
            self.kept_compiled.append(tensor)

    def enter_compiled(self, module: Any, inputs: tuple[Any, ...]) -> None:
        self._is_in_compiled_code = True
        self.kept_compiled += _tensors_in(inputs[:1])

    def leave_compiled(self, *_: Any) -> None:
        self._is_in_compiled_code = False

    def leave_block(self, *_: Any) -> None:
        self.leave_compiled()
        self.kept_compiled.pop()  # the last product's output lives on only in the next block's input

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.removeprefix("__").removesuffix("__"), kwargs or {}
        if self._under_autocast and name in _PRODUCTS:
            args, kwargs = _cast((args, kwargs), torch.bfloat16)
        elif self._under_autocast and name in _IN_FP32:
            args, kwargs = _cast((args, kwargs), torch.float32)

        if name == _SDPA:  # whose fused kernels keep no scores, unlike the one that the meta device would get
            result = torch.ops.aten._scaled_dot_product_flash_attention(*args[:3])[0]
        else:
            result = function(*args, **kwargs)
        if self._is_in_compiled_code and name in _PRODUCTS:
            self.kept_compiled += [*_tensors_in(args), result]
        return result


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)
