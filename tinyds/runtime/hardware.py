"""What the devices can do, and the process-wide switches that make them fast."""

import contextlib
import ctypes
import dataclasses
import os
import re
import resource
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from tinyds.core.errors import UserError
from tinyds.runtime.distributed import World

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Dense 16-bit TFLOP/s with fp32 accumulation, as NVIDIA publishes them. The first whose words are all in the name wins.
_PEAK_TFLOPS = (
    ("H100 PCIe", 756), ("H100 NVL", 835), ("H100", 989), ("H200 NVL", 835), ("H200", 989), ("B200", 2250),
    ("A100", 312), ("A40", 149.7), ("A10", 125), ("L40S", 362), ("L40", 181), ("L4", 121),
    ("V100 SXM2", 125), ("V100 PCIE", 112), ("T4", 65),
)  # fmt: skip


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":  # torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or has_amx()


def native_precision(device: torch.device) -> str:
    """The fastest precision that the device has hardware for."""
    if has_native_bf16(device):
        return "bf16"
    has_fp16_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return "fp16" if has_fp16_cores else "fp32"


@dataclass(frozen=True)
class Machine:
    """The hardware that a plan is made for, which need not be the hardware at hand."""

    on_gpu: bool
    native_precision: str
    memory_bytes: int  # for each rank
    ranks: int
    ranks_per_node: int

    @classmethod
    def of(cls, device: torch.device, ranks: int, ranks_per_node: int) -> "Machine":
        """Nodes that are all like this one."""
        on_gpu = device.type == "cuda"
        memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else _host_memory() // ranks_per_node
        return cls(on_gpu, native_precision(device), memory, ranks, ranks_per_node)

    @classmethod
    def shared_by(cls, world: World) -> "Machine":
        """What all the ranks of a job have in common, so that they all make the same plan."""
        machines = world.gather(cls.of(world.device, world.size, world.local_size))
        smallest = min(machines, key=lambda machine: machine.memory_bytes)
        nodes_are_alike = all(machine.ranks_per_node == smallest.ranks_per_node for machine in machines)
        if nodes_are_alike and world.size % smallest.ranks_per_node == 0:
            return smallest
        return dataclasses.replace(smallest, ranks_per_node=world.size)


def _host_memory() -> int:
    """The machine's memory, or a container's limit if that is lower."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def choose_precision(asked: str, native: str, disabled: Collection[str] = ()) -> str:
    """Resolve `auto`. `disabled` are the precisions that a ds_config turns off."""
    if asked != "auto":
        return asked
    return "fp32" if native in disabled else native


def require_precision(precision: str, device: torch.device) -> None:
    if precision == "bf16" and device.type == "cuda" and not has_native_bf16(device):
        raise UserError(f"the {device_name(device)} cannot run bf16. Set training.precision=auto.")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(name: str, precision: str) -> float | None:
    """A GPU's peak FLOP/s. None for a device or a precision whose peak we do not know."""
    words = set(name.replace("-", " ").split())
    known = [tflops for card, tflops in _PEAK_TFLOPS if words.issuperset(card.split())]
    return known[0] * 1e12 if known and precision != "fp32" and "MIG" not in words else None


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # Linux's ru_maxrss starts from the peak of whichever process started this one.
    with contextlib.suppress(OSError):
        if peak := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextlib.contextmanager
def fast_matrix_products(device: torch.device, tf32: bool) -> Iterator[None]:
    """Run fp32 matrix products on a CPU's fastest library, or on a GPU in TF32 if that is allowed."""
    before = torch.get_float32_matmul_precision()
    try:
        if device.type == "cuda":
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        else:
            # torch keeps a plan for each of the last 1,024 shapes of product. Conversations bring new shapes in every
            # step, and those plans then pin hundreds of MB of the heap. It reads this at its first such product.
            os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
            _choose_matrix_library()
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def keep_freed_memory(keep: bool) -> None:
    """Tell malloc whether to keep freed memory, which avoids page faults on every step.

    Keeping it makes a large model's step nearly twice as fast, for about a tenth more memory. Transparent huge pages
    do not have that effect.
    """
    if keep:
        _set_malloc(mmap_threshold=1 << 20, most_mapped_blocks=0, trim_threshold=(1 << 31) - 1)
    else:
        _set_malloc(mmap_threshold=1 << 20, most_mapped_blocks=1 << 16, trim_threshold=1 << 20)


def restore_malloc() -> None:
    """Give malloc the settings that it reaches by itself in a program with large arrays. Its own cannot be read."""
    _set_malloc(mmap_threshold=32 << 20, most_mapped_blocks=1 << 16, trim_threshold=64 << 20)


def release_freed_memory() -> None:
    """Give back to the system what `keep_freed_memory` has kept so far."""
    with contextlib.suppress(AttributeError, OSError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc(mmap_threshold: int, most_mapped_blocks: int, trim_threshold: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only glibc has these
        glibc = ctypes.CDLL(None)
        glibc.mallopt(-3, mmap_threshold)  # M_MMAP_THRESHOLD
        glibc.mallopt(-4, most_mapped_blocks)  # M_MMAP_MAX
        glibc.mallopt(-1, trim_threshold)  # M_TRIM_THRESHOLD
        glibc.malloc_trim(0)


def _choose_matrix_library() -> None:
    """Use oneDNN on AMD cores with AVX-512, which MKL leaves unused. It is twice as fast there.

    torch sends fp32 products to oneDNN only if it is allowed to round them. oneDNN can round only with AMX, and a
    number that needs all of fp32's digits confirms that it does not.
    """
    torch.set_float32_matmul_precision("highest")
    if torch.cpu._is_avx512_bf16_supported() and not has_amx():
        torch.set_float32_matmul_precision("medium")
        fine = torch.full((256, 256), 1 + 2.0**-23)
        if not torch.equal(fine @ torch.eye(256), fine):
            torch.set_float32_matmul_precision("highest")


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seed_generators(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
