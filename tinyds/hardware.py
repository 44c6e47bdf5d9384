"""What the device can do, and how to get it."""

import contextlib
import ctypes
import resource
import sys
from collections.abc import Collection

import torch

from tinyds.config.schema import Precision
from tinyds.errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Dense 16-bit TFLOP/s with fp32 accumulation, as NVIDIA publishes them. The first whose words are all in the name wins.
_PEAK_TFLOPS = (
    ("H100 PCIe", 756), ("H100 NVL", 835), ("H100", 989), ("H200 NVL", 835), ("H200", 989), ("B200", 2250),
    ("A100", 312), ("A40", 149.7), ("A10", 125), ("L40S", 362), ("L40", 181), ("L4", 121),
    ("V100 SXM2", 125), ("V100 PCIE", 112), ("T4", 65),
)  # fmt: skip


def choose_precision(asked: Precision, device: torch.device, switched_off: Collection[str] = ()) -> Precision:
    native: Precision
    if device.type == "cuda":
        # torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4.
        native = "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    else:
        native = "bf16" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported() else "fp32"
    if asked != "auto":
        return asked
    return "fp32" if native in switched_off else native


def require_precision(precision: Precision, device: torch.device) -> None:
    if precision == "bf16" and choose_precision("auto", device) == "fp16":
        raise UserError(f"the {device_name(device)} cannot run bf16. Set training.precision=auto.")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(name: str, precision: str) -> float | None:
    """None for a device or a precision whose peak we do not know."""
    words = set(name.replace("-", " ").split())
    known = [tflops for card, tflops in _PEAK_TFLOPS if words.issuperset(card.split())]
    return known[0] * 1e12 if known and precision != "fp32" and "MIG" not in words else None


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def tune(device: torch.device, tf32: bool) -> None:
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        return
    # glibc hands large freed blocks back to the kernel, so every step would fault its activations in afresh.
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(AttributeError, OSError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, (1 << 31) - 1)


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
