"""Notes each kernel and collective that is launched on the dry GPU, and the memory that is in use."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

from benchmarks.trace.cards import RANKS_PER_NODE

_LAUNCH_NOTHING = ("_unsafe_view", "detach", "as_strided_", "lift_fresh", "resize_storage_bytes_")
_IGNORE_THEIR_FIRST_INPUT = ("copy_", "fill_", "zero_", "zeros_like", "new_zeros", "new_full")
_READ_ONLY_WHAT_THEY_RETURN = ("embedding", "gather", "index")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # and where among its arguments the left factor is
# Attention's FLOPs for each value of a query and each key that it sees: two products forward, and five backward.
_ATTENTION_FLOPS = {"forward": 4, "backward": 10}


class Kernel(NamedTuple):
    part: str  # of the step: model, loss or optimizer
    kind: str  # product, attention, compiled or eager
    name: str
    flops: float
    moved_bytes: int  # read from and written to the card's memory


class Collective(NamedTuple):
    part: str
    name: str
    sent_bytes: float  # by this rank
    between_nodes_bytes: float  # those of them that go to other nodes, or round a ring that has other nodes in it


class Recorder(FakeTensorMode):
    """The fake mode in which a step runs."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.launches: list[Kernel | Collective] = []
        self.peak_bytes = 0
        self.keys_per_query = 0.0  # the mean under FlexAttention's mask, whose values cannot be read here
        self._part = "model"
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._is_inside_an_operation = False
        CachingAutotuner.run = lambda kernel, *arguments, **_: self._note_compiled(kernel, arguments)

    def start_afresh(self) -> None:
        self.launches = []
        self.peak_bytes = 0

    def as_part(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function, so that what it launches is counted under `part`."""

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self._set("_part", part):
                return function(*args, **kwargs)

        return wrapper

    def dispatch(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_inside_an_operation:  # the fake mode works some out from others, which a card would not run
            return super().dispatch(operation, types, args, kwargs)
        with self._set("_is_inside_an_operation", True):
            result = super().dispatch(operation, types, args, kwargs)
            if result is not NotImplemented and operation.namespace != "prim":
                self._note(operation, args, kwargs or {}, result)
        return result

    @contextlib.contextmanager
    def _set(self, attribute: str, value: Any) -> Iterator[None]:
        before = getattr(self, attribute)
        setattr(self, attribute, value)
        try:
            yield
        finally:
            setattr(self, attribute, before)

    def _note(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, outputs = operation.overloadpacket.__name__, _on_the_card(result)
        inputs = _on_the_card([args, {key: value for key, value in kwargs.items() if key != "out"}])
        if operation.is_view or name in _LAUNCH_NOTHING or not (inputs or outputs):
            return
        # Sizes are read afresh each time, because FSDP2 frees and regains memory by resizing a storage.
        self._storages.update(tensor.untyped_storage() for tensor in outputs)
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages))
        if "empty" in name:
            return
        if operation.namespace == "c10d":
            self.launches.append(Collective(self._part, name, *_bytes_sent(name, args, inputs)))
            return

        kind, flops = "eager", 0.0
        moved_bytes = _bytes_moved(name, args, inputs, outputs)
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            kind, flops = "product", 2 * left.numel() * right.size(-1)
            name = f"{name} {list(left.shape)} x {right.size(-1)}"
        elif name.startswith("_scaled_dot_product"):
            kind, flops = "attention", _sdpa_flops(operation, args)
        self.launches.append(Kernel(self._part, kind, name, flops, moved_bytes))

    def _note_compiled(self, kernel: CachingAutotuner, arguments: Sequence[Any]) -> None:
        name = kernel.inductor_meta["kernel_name"]
        named = dict(zip(kernel.fn.arg_names, arguments, strict=False))  # its constants come last, and are not passed
        # A kernel that gathers from a large tensor touches only as many elements as it has threads.
        extents = [value for key, value in named.items() if key.endswith("numel")]
        threads = math.prod(extents) if extents else math.inf
        moved_bytes = 0
        for key, tensor in named.items():
            if isinstance(tensor, Tensor):
                passes = 2 if key.startswith("in_out") else 1
                moved_bytes += passes * min(threads, tensor.numel()) * tensor.element_size()

        kind, flops = "compiled", 0.0
        if "arg_Q" in named:  # FlexAttention's template
            direction = "backward" if "arg_DO" in named else "forward"
            kind, flops = "attention", _ATTENTION_FLOPS[direction] * named["arg_Q"].numel() * self.keys_per_query
        self.launches.append(Kernel(self._part, kind, name, flops, moved_bytes))


def _on_the_card(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, FakeTensor) and leaf.fake_device.type == "cuda"]


def _bytes_of(tensors: Sequence[Tensor]) -> int:
    """A tensor that is broadcast has fewer bytes than elements."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes() or tensor.nbytes) for tensor in tensors)


def _bytes_moved(name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """What an operation reads and writes, if it touches each of its tensors once."""
    if name in _IGNORE_THEIR_FIRST_INPUT:
        return _bytes_of(inputs[1:]) + _bytes_of(outputs)
    if name in _READ_ONLY_WHAT_THEY_RETURN:
        return 2 * _bytes_of(outputs)
    if name == "_fused_adamw_":  # reads weights, gradients and two moments, and writes all but the gradients
        return 7 * _bytes_of(_on_the_card(args[0]))
    if name.startswith("_foreach") and name.endswith("_") and "copy" not in name:  # returns nothing that it wrote
        return _bytes_of(inputs) + _bytes_of(_on_the_card(args[0]))
    return _bytes_of(inputs) + _bytes_of(outputs)


def _sdpa_flops(operation: Any, args: Any) -> float:
    named = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False))
    keys_per_query = named["key"].size(2) * (0.5 if named.get("is_causal") else 1)
    direction = "backward" if "backward" in operation.name() else "forward"
    return _ATTENTION_FLOPS[direction] * named["query"].numel() * keys_per_query


def _bytes_sent(name: str, args: Any, inputs: list[Tensor]) -> tuple[float, float]:
    """What rank 0 sends in a collective: in all, and between nodes."""
    group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
    ranks = dist.get_process_group_ranks(group)
    if name == "alltoall_base_":
        rows, counts = args[1], args[4] or [len(args[1]) // len(ranks)] * len(ranks)
        row_bytes = rows.shape[1:].numel() * rows.element_size()
        to_others = {rank: count * row_bytes for rank, count in zip(ranks, counts, strict=True) if rank != 0}
        return sum(to_others.values()), sum(size for rank, size in to_others.items() if rank >= RANKS_PER_NODE)
    # A ring passes on all but a rank's own share, and an all-reduce goes round twice.
    rounds = 2 if name == "allreduce_" else 1
    sent = rounds * max(tensor.nbytes for tensor in inputs) * (len(ranks) - 1) / len(ranks)
    return sent, sent if max(ranks) >= RANKS_PER_NODE else 0
