"""How far this rank has got with its collectives, from the counts that PyTorch's flight recorder keeps anyway.

Reading them sends nothing and never waits for a GPU, and any thread may do it. They cover the collectives that the
libraries make in C++ too.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from torch._C import _distributed_c10d as c10d

_groups_of_saves: set[str] = set()  # gloo groups, by the recorder's number for them


class CollectiveCounts(NamedTuple):
    issued: int  # by the host
    started: int  # on a GPU, a collective starts only when the kernels before it are done
    is_waiting: bool  # whether one has started and not finished
    of_saves: int  # issued by the thread that writes checkpoints, which the others leave out


def have_nccl_note_starts() -> None:
    """Have NCCL's groups record when each collective starts on the GPU. They read this as they are made."""
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


def collective_counts() -> CollectiveCounts:
    gloo = _gloo_groups()
    groups = [(issued, issued, done) for name, (issued, _, done) in gloo.items() if name not in _groups_of_saves]
    groups += _groups("_dump_nccl_trace_json").values()
    return CollectiveCounts(
        issued=sum(issued for issued, _, _ in groups),
        started=sum(started for _, started, _ in groups),
        is_waiting=any(started > done for _, started, done in groups),
        of_saves=sum(issued for name, (issued, _, _) in gloo.items() if name in _groups_of_saves),
    )


@contextlib.contextmanager
def counted_as_saves() -> Iterator[None]:
    """From now on, count apart any gloo group whose first collective is inside the block."""
    known = set(_gloo_groups())
    yield
    _groups_of_saves.update(set(_gloo_groups()) - known)


def _gloo_groups() -> dict[str, tuple[int, int, int]]:
    return _groups("_dump_fr_trace_json")


def _groups(dump_name: str) -> dict[str, tuple[int, int, int]]:
    """How many collectives each group has issued, started and completed."""
    dump = getattr(c10d, dump_name, None)  # a build of torch has this only for the backends that it has
    statuses = json.loads(dump(False)).get("pg_status", {}) if dump else {}  # False leaves out each collective
    counts = {}
    for name, status in statuses.items():
        issued, started, completed = (
            max(0, int(status[f"last_{stage}_collective"])) for stage in ("enqueued", "started", "completed")
        )
        counts[name] = (issued, started, completed)
    return counts
