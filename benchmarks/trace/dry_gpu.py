"""Makes torch's CPU build believe in a card. Dynamo, Inductor and FSDP2 then run as they would there, on fake tensors.

It changes torch for good, through private names of the release in constraints.txt. Import it after
`before_torch.prepare`, and call `install` before anything imports `torch._dynamo`.
"""

import contextlib
import ctypes
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend

from benchmarks.trace.cards import Card

DEVICE = torch.device("cuda", 0)
# Values of c10::DeviceType.
_CUDA = 1
_META = 14


def install(card: Card) -> None:
    _borrow_a_device_guard()
    _answer_for_cuda(card)
    _answer_for_triton(card)
    _keep_inductor_from_running_kernels()
    _choose_sdpa_kernels(card)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _Idle(contextlib.nullcontext[None]):
    """A stream, an event or a device's context. None ever has work to wait for."""

    cuda_stream = stream_id = device_index = 0
    record = wait = wait_event = wait_stream = synchronize = _always(None)
    query = _always(True)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def record_event(self, *_: Any) -> "_Idle":
        return _Idle()


def _borrow_a_device_guard() -> None:
    """C++ switches devices through a guard. A CPU build has none for CUDA, and the meta device's does nothing."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_META]


def _answer_for_cuda(card: Card) -> None:
    major, minor = card.capability
    properties = types.SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        major=major,
        minor=minor,
        total_memory=card.memory_bytes,
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65_536,
        warp_size=32,
        L2_cache_size=50 << 20,
        shared_memory_per_block=49_152,
        shared_memory_per_block_optin=card.shared_memory_bytes,
        shared_memory_per_multiprocessor=card.shared_memory_bytes + 1024,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "get_rng_state": torch.get_rng_state(),
        "current_stream": _Idle(),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    torch.cuda._DeviceGuard = torch.cuda.stream = _Idle
    torch._C._cuda_getCurrentRawStream = _always(0)
    torch.accelerator.is_available = _always(False)
    Tensor.pin_memory = lambda tensor: tensor
    Tensor.record_stream = _always(None)
    FakeTensorMode.avoid_device_init = True


def install_streams() -> None:
    """Give FSDP2 its streams and events. Dynamo subclasses the real ones, so it must have been imported by now."""
    torch.cuda.Stream = torch.cuda.Event = _Idle


def _answer_for_triton(card: Card) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    major, minor = card.capability
    driver = types.SimpleNamespace(
        get_current_target=_always(GPUTarget("cuda", 10 * major + minor, warp_size=32)),
        get_current_device=_always(0),
        get_current_stream=_always(0),
        utils=types.SimpleNamespace(get_device_properties=_always({"max_shared_mem": card.shared_memory_bytes})),
    )
    triton.runtime.driver.set_active(driver)


def _keep_inductor_from_running_kernels() -> None:
    """Inductor still writes each kernel, and the code that allocates its buffers and launches it."""

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device=DEVICE)

    def view(tensor: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        return tensor.as_strided(size, stride, tensor.storage_offset() + offset)

    # That code calls these helpers, whose C++ would touch real memory.
    helpers = torch._C._dynamo.guards
    helpers._empty_strided_cuda = allocate
    helpers._reinterpret_tensor = view
    helpers.assert_alignment = helpers.assert_size_stride = _always(None)
    helpers.copy_misaligned = helpers.copy_if_misaligned = lambda tensor: tensor

    from torch._inductor import config, utils
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    utils.copy_misaligned_inputs = _always(([], []))
    triton_helpers.set_driver_to_gpu = _always(None)
    CachingAutotuner.precompile = _always(None)
    config.use_static_cuda_launcher = False
    config.shape_padding = False  # which times matrix products
    config.joint_graph_constant_folding = False  # which runs kernels


def _choose_sdpa_kernels(card: Card) -> None:
    """SDPA chooses its kernel in C++, by asking the card. These are the choices that it makes for usual heads."""
    on_the_cpu = torch.nn.functional.scaled_dot_product_attention
    aten = torch.ops.aten

    def choice(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **_: Any) -> int:
        if value.dtype == torch.float32 or card.capability < (8, 0):
            return SDPBackend.EFFICIENT_ATTENTION.value
        if card.capability >= (9, 0) and torch.backends.cuda.cudnn_sdp_enabled():
            return SDPBackend.CUDNN_ATTENTION.value
        return (SDPBackend.FLASH_ATTENTION if attn_mask is None else SDPBackend.EFFICIENT_ATTENTION).value

    def sdpa(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if not query.is_cuda:
            return on_the_cpu(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        query, key = query.to(value.dtype), key.to(value.dtype)  # as autocast would
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(value.dtype).expand(*query.shape[:3], key.size(2))
        backend = choice(query, key, value, attn_mask)
        if backend == SDPBackend.FLASH_ATTENTION.value:
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        kernel = aten._scaled_dot_product_efficient_attention
        if backend == SDPBackend.CUDNN_ATTENTION.value:
            kernel = aten._scaled_dot_product_cudnn_attention
        return kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]

    torch.nn.functional.scaled_dot_product_attention = torch.compiler.allow_in_graph(sdpa)
    torch._fused_sdp_choice = choice
