"""A pretend CUDA device, on which the GPU branches of tinyds, FSDP2 and DeepSpeed run with real values on a CPU.

Every storage carries a label, `cpu` or `cuda:N`, which Python code sees as the tensor's device. With that it can

- refuse what CUDA refuses, such as an operation that mixes devices, or a host tensor in an NCCL collective;
- count each time that the host would wait for the device;
- count the bytes that each NCCL collective would send. The collectives themselves run on gloo.

It has no streams, kernels, compiler or memory, so it shows no race, speed or overflow. It is no substitute for a card.

Pass `PretendCuda()` among a job's faults. It changes torch for good, so it is only for processes of their own.
"""

import collections
import contextlib
import os
import sys
import threading
import types
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.faults import wrap
from support.probes import report

CPU = torch.device("cpu")
_STOCK = torch._C.TensorBase  # the methods that torch.Tensor's are replaced over
_FACTORY_NAMES = ("empty", "zeros", "ones", "full", "arange", "tensor", "randn", "rand", "eye", "linspace", "randint")
_FACTORIES = {getattr(torch, name) for name in _FACTORY_NAMES}
_READS_BACK = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount")

waits = collections.Counter()  # by the place in the code
traffic = collections.Counter()  # the bytes that this rank sends, by collective
operations = collections.Counter()  # on the device, by name
_gloo_groups = set()
_thread = threading.local()


@dataclass
class PretendCuda:
    """Rank 0 reports the waits, traffic and operations between one step's start and the next's, as probe `step`."""

    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple[int, int] = (9, 0)
    memory_bytes: int = 80 << 30

    def install(self, rank):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        _label_tensors()
        _stub_torch_cuda(self)
        _run_autocast_on_the_cpu()
        _run_nccl_on_gloo()
        _tell_deepspeed()
        torch.compile = lambda function, **options: function
        wrap("torch.autograd:_engine_run_backward", _with_factories)  # autograd drops function modes
        _Factories().__enter__()
        _Rules().__enter__()
        if rank == 0:
            wrap("tinyds.data.loader:Loader.batch", _report_the_step_before)


T4 = PretendCuda("Tesla T4", (7, 5), 15 << 30)


def _report_the_step_before(original, loader, step):
    report("step", {"number": step - 1, "waits": waits, "traffic": traffic, "operations": operations})
    for counter in (waits, traffic, operations):
        counter.clear()
    return original(loader, step)


# Labels


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        return None if _STOCK.is_meta.__get__(tensor) else _STOCK.untyped_storage(tensor)


def _label(tensor):
    """None for a tensor that C++ made unseen, which is accepted anywhere."""
    return getattr(_storage(tensor), "label", None)


def _labelled(value, device):
    if isinstance(value, torch.Tensor) and _storage(value) is not None:
        _storage(value).label = device
    return value


def _on_gpu(tensor):
    return _label(tensor) not in (None, CPU)


def _current_gpu():
    return getattr(_thread, "gpu", 0)


def _with_index(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", _current_gpu()) if device.type == "cuda" and device.index is None else device


def _count_a_wait(*_):
    """Charge it to the nearest caller outside torch and this file."""
    frame = sys._getframe(1)
    while any(part in frame.f_code.co_filename for part in (__file__, "/torch/", "/accelerator/")):
        frame = frame.f_back
    waits[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}"] += 1  # noqa: PTH119


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype)
    elif args and type(args[0]) is int:
        args = (_with_index(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = _with_index(kwargs["device"])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device.type == "meta" or tensor.is_meta:
        return _STOCK.to(tensor, *args, copy=copy, **kwargs)
    device = _with_index(device)
    moves = device != tensor.device
    if moves and not non_blocking:
        _count_a_wait()
    return _labelled(_STOCK.to(tensor, dtype or tensor.dtype, copy=copy or moves), device)


def _tolist(tensor):
    if _on_gpu(tensor):
        _count_a_wait()
    with torch._C.DisableTorchFunction():  # or the mode would call this function again
        return _STOCK.tolist(tensor)


def _numpy(tensor, **options):
    if _on_gpu(tensor):
        raise TypeError("pretend CUDA: a GPU tensor cannot become a NumPy array")
    return _STOCK.numpy(tensor, **options)


def _label_tensors():
    tensor = torch.Tensor
    tensor.device = property(lambda self: _label(self) or _STOCK.device.__get__(self))
    tensor.is_cuda = property(_on_gpu)
    tensor.is_cpu = property(lambda self: self.device == CPU)
    tensor.to = _to
    tensor.cpu = lambda self: _to(self, CPU)
    tensor.cuda = lambda self, device="cuda": _to(self, device)
    tensor.tolist = _tolist
    tensor.numpy = _numpy
    tensor.pin_memory = lambda self, *_, **__: _labelled(self.clone(), CPU)
    tensor.record_stream = lambda *_: None
    wrap("torch:from_numpy", lambda original, array: _labelled(original(array), CPU))


class _Factories(TorchFunctionMode):
    """Makes on the CPU any tensor that is asked for on a device, and labels it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        only_names_a_device = function in (torch.device, torch._C._nn._parse_to, _STOCK.to)
        if only_names_a_device or isinstance(function, torch._ops.OpOverload):
            return function(*args, **kwargs)
        if kwargs.get("device") is None:
            result = function(*args, **kwargs)
            return _labelled(result, CPU) if function in _FACTORIES else result
        device = _with_index(kwargs["device"])
        if device.type == "meta":
            return function(*args, **kwargs)
        if function is torch.tensor and device != CPU:  # a blocking copy from the host
            _count_a_wait()
        kwargs.pop("pin_memory", None)
        return _labelled(function(*args, **kwargs | {"device": CPU}), device)


def _with_factories(original, *args, **kwargs):
    with _Factories():
        return original(*args, **kwargs)


# CUDA's and NCCL's rules


class _Rules(TorchDispatchMode):
    """Checks the devices of every operation's inputs, and labels its outputs."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back as plain tensors
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        gpus = {_label(tensor) for tensor in tensors if _on_gpu(tensor)}
        on_host = [tensor for tensor in tensors if _label(tensor) == CPU]
        if gpus:
            operations[name] += 1

        if function.namespace == "c10d":
            _check_collective(name, args, tensors, on_host)
        elif name in ("copy_", "_foreach_copy_"):
            _check_copy(args, gpus, on_host)
        elif gpus:
            _check_devices(name, args, gpus, on_host)
        if function is torch.ops.aten.addmm.dtype_out:  # which only CUDA has
            total, left, right, _ = args
            return torch.addmm(total, left.float(), right.float(), **kwargs)
        result = function(*args, **kwargs)
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and _label(output) is None and (gpus or on_host):
                _labelled(output, next(iter(gpus), CPU))
        return result


def _check_devices(name, args, gpus, on_host):
    """A GPU operation takes host tensors only as indices, or as scalars that it does not write to."""
    is_indexing = name in ("index", "index_put", "index_put_") and _on_gpu(args[0])
    misplaced = [tensor for tensor in on_host if tensor.dim() or (tensor is args[0] and name.endswith("_"))]
    if len(gpus) > 1 or (misplaced and not is_indexing):
        raise RuntimeError(f"pretend CUDA: expected all tensors of {name} to be on the same device")
    if name in _READS_BACK:
        _count_a_wait()


def _check_copy(args, gpus, on_host):
    non_blocking = len(args) > 2 and args[2]
    if gpus and on_host and not non_blocking:
        _count_a_wait()


def _check_collective(name, args, tensors, on_host):
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    if group.group_name in _gloo_groups:
        return
    if on_host:
        raise RuntimeError(f"pretend CUDA: NCCL's {name} was given a tensor on the host")
    if name == "alltoall_base_":
        rows, counts = args[1], args[4]  # a rank's own rows are not sent
        traffic[name] += rows.nbytes - (counts[group.rank()] * rows[:1].nbytes if counts else 0)
    else:  # a ring sends all but a rank's own share, and an all-reduce goes round twice
        whole = max((tensor.nbytes for tensor in tensors), default=0)
        traffic[name] += (2 if name == "allreduce_" else 1) * whole * (group.size() - 1) / group.size()


# The rest of CUDA, as far as the libraries ask about it


class _Stream(contextlib.nullcontext):
    """A stream or an event. All work is done at once, so there is never any to wait for."""

    synchronize = _count_a_wait

    def __init__(self, *_, **__):
        super().__init__()

    def record(self, *_):
        pass

    wait = wait_event = wait_stream = record

    def record_event(self, *_):
        return _Stream()

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0


def _stub_torch_cuda(card):
    major, minor = card.capability
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "_is_in_bad_fork": False,
        "device_count": 8,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": types.SimpleNamespace(total_memory=card.memory_bytes, major=major, minor=minor),
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        "get_rng_state": torch.get_rng_state(),
        "mem_get_info": (card.memory_bytes, card.memory_bytes),
        "memory_stats": {},
        **dict.fromkeys(["current_stream", "default_stream"], _Stream()),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state", "empty_cache", "reset_peak_memory_stats"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.stream = torch.cuda.device = _Stream
    torch.cuda.synchronize = _count_a_wait
    torch.cuda.current_device = _current_gpu
    torch.cuda.set_device = lambda device: setattr(_thread, "gpu", _with_index(device).index)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None


def _run_autocast_on_the_cpu():
    def for_the_cpu(original, *args, **kwargs):
        args = ["cpu" if arg == "cuda" else arg for arg in args]
        return original(*args, **{name: "cpu" if value == "cuda" else value for name, value in kwargs.items()})

    for target in ("torch:autocast.__init__", "torch:is_autocast_enabled", "torch:get_autocast_dtype"):
        wrap(target, for_the_cpu)


def _run_nccl_on_gloo():
    def init_process_group(original, backend, device_id=None, **options):
        return original("gloo", **options)

    def new_group(original, *args, **options):
        group = original(*args, **options)
        if options.get("backend") == "gloo":
            _gloo_groups.add(group.group_name)
        return group

    wrap("torch.distributed:init_process_group", init_process_group)
    wrap("torch.distributed:new_group", new_group)
    dist.get_backend = lambda group=None: "gloo" if group and group.group_name in _gloo_groups else "nccl"


def _tell_deepspeed():
    """The ranks are forked from a process in which DeepSpeed has already chosen the CPU."""
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    set_accelerator(CUDA_Accelerator())
