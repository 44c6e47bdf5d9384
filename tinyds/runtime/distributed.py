"""The ranks of a job: joining them, agreeing among them, and ending them together."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tinyds.core.errors import TinydsError, UserError, first_line
from tinyds.runtime import collectives
from tinyds.runtime.device import choose_device
from tinyds.runtime.launcher import Launch, failure

T = TypeVar("T")
_NEVER = timedelta(days=365)
_TIMEOUT_MARGIN = timedelta(hours=1)  # one rank may be compiling or downloading while the rest wait
_LEAST_JOINING_MINUTES = 1  # ranks take different times to import their libraries
_GRACE_SECONDS = 5  # for a rank to report its own error before it is ended for another's
_INTERFACES = "GLOO_SOCKET_IFNAME, and on GPUs NCCL_SOCKET_IFNAME, to the network interface that the nodes share"
_joinings = itertools.count()
_parting = contextlib.ExitStack()  # undoes the latest joining


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. Its methods are collectives, which every rank must call."""

    rank: int = 0
    size: int = 1
    local_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    control: Any = None  # a gloo group, so that agreeing on something never waits for a GPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor)
        return tensor

    def max(self, number: int) -> int:
        if self.size == 1:
            return number
        tensor = torch.tensor(number)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return int(tensor)

    def gather_numbers(self, *numbers: float) -> list[list[float]]:
        """For each of `numbers`, every rank's. It takes one small collective, where `gather` takes two."""
        table = torch.zeros(len(numbers), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(table, group=self.control)
        return table.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all their results. If it fails on any, all raise that failure."""
        outcome: Any
        try:
            outcome = work()
        except (TinydsError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, TinydsError | OSError):
                raise each
        return outcomes

    def on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its failure."""
        results: list[Any] = self.on_each(work if self.leads else lambda: None)
        return results[0]

    def subgroup(self, size: int) -> Any:
        """Divide the ranks into process groups of `size` consecutive ones, and return this rank's."""
        group, _ = dist.new_subgroups(size)
        return group

    def for_saves(self) -> "World":
        """The same ranks with a new control group, for the thread that saves. Two threads cannot share one."""
        world = dataclasses.replace(self, control=dist.new_group(backend="gloo") if self.size > 1 else None)
        with collectives.counted_as_saves():  # what that thread waits for does not hold up training
            world.max(0)
        return world


def use_device(device: torch.device) -> None:
    """Make `device` this thread's current GPU. Each thread has its own, and would otherwise open the first."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextlib.contextmanager
def joined(patience_minutes: float | None) -> Iterator[World]:
    """Join the ranks that a launcher started, or make a world of one. A program may do this many times.

    The ranks have `patience_minutes` to arrive, or for None any time. A collective's own timeout is longer than that,
    so that the stall watch, which can name the rank at fault, always speaks first.
    """
    _parting.close()  # left open by an error that every rank has since caught
    launch = Launch.from_environment()
    device = choose_device(launch.local_rank, launch.local_size)
    threads = torch.get_num_threads()
    if share := launch.thread_share():  # on GPUs too, where an offloaded optimizer runs on these threads
        torch.set_num_threads(share)
    use_device(device)

    timeout = _NEVER
    if patience_minutes:
        timeout = timedelta(minutes=min(patience_minutes, _NEVER / timedelta(minutes=1))) + _TIMEOUT_MARGIN
    with _exit_unless_joined_within(patience_minutes if launch.size > 1 else None, launch.rank):
        world, store = _connect(launch, device, timeout)
    _parting.callback(dist.destroy_process_group)
    _parting.enter_context(_default_timeout(timeout))
    if world.size > 1:
        failure.store = store
        _parting.callback(setattr, failure, "store", None)
        _parting.enter_context(_exit_when_a_rank_dies(world))
    try:
        yield world
        _parting.close()
    finally:
        torch.set_num_threads(threads)
        if world.size == 1:  # after a failure, other ranks may be inside a collective, and parting would hang
            _parting.close()


def _connect(launch: Launch, device: torch.device, timeout: timedelta) -> tuple[World, Any]:
    """Make the default group and the control group. Returns the world, and the store at which its ranks met."""
    # Neither a restarted job nor a second call may read the addresses that were left in the launcher's store.
    prefix = f"tinyds-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_joinings) if launch.size > 1 else 0}"
    store = dist.PrefixStore(prefix, _launchers_store() if launch.size > 1 else dist.HashStore())
    store.set_timeout(timeout)
    on_gpu = device.type == "cuda"
    if on_gpu:
        collectives.have_nccl_note_starts()
    excepthook = sys.excepthook
    try:
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=launch.rank,
            world_size=launch.size,
            timeout=timeout,
            device_id=device if on_gpu else None,
        )
        control = dist.new_group(backend="gloo", timeout=timeout) if launch.size > 1 else None
    except RuntimeError as error:
        if "Duplicate GPU" in str(error):
            raise UserError(
                f"{launch.local_size} ranks were started on a node, and some were given the same GPU. Start one for "
                "each GPU, or under Slurm ask for --gpus-per-task=1."
            ) from error
        raise TinydsError(f"the ranks cannot connect: {first_line(error)}. Set {_INTERFACES}.") from error
    sys.excepthook = excepthook  # torch wraps it on every call
    return World(launch.rank, launch.size, launch.local_size, device, control), store


@functools.cache
def _launchers_store() -> Any:
    """The store at which the ranks meet. It is kept, because rank 0 may be its server."""
    store, _, _ = next(dist.rendezvous("env://", timeout=_NEVER))
    return store


def _default_timeout(timeout: timedelta) -> contextlib.AbstractContextManager[Any]:
    """The context in which every new process group gets `timeout`.

    FSDP2's mesh and DeepSpeed make groups of their own, and name no timeout. torch would not give those the default
    group's, but 10 minutes under NCCL.
    """
    return mock.patch.multiple(distributed_c10d, default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)


@contextlib.contextmanager
def _exit_unless_joined_within(minutes: float | None, rank: int) -> Iterator[None]:
    """End this rank if the block takes too long. No watchdog runs yet, and NCCL's set-up has no timeout of its own."""
    if minutes is None:
        yield
        return
    minutes = max(minutes, _LEAST_JOINING_MINUTES)

    def give_up() -> None:
        print(
            f"error: rank {rank} has waited {60 * minutes:g} s for the others to join. Check that they all started, "
            f"and set {_INTERFACES}. If they were only slow, raise training.stall_minutes.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    timer = threading.Timer(min(60 * minutes, threading.TIMEOUT_MAX), give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def _exit_when_a_rank_dies(world: World) -> Iterator[None]:
    """End this rank soon after any other dies, even while it waits in NCCL, which would not notice.

    Each rank waits for a message from the next, which is sent only on a clean exit. A death breaks that connection.
    """
    group = dist.new_group(backend="gloo", timeout=_NEVER)
    neighbour = (world.rank + 1) % world.size

    def wait() -> None:
        try:
            dist.recv(torch.zeros(1), neighbour, group)
        except RuntimeError:
            time.sleep(_GRACE_SECONDS)
            if failure.is_ours_to_report():
                print(f"error: rank {neighbour} died. Run the same command to resume.", file=sys.stderr, flush=True)
            os._exit(1)

    watcher = threading.Thread(target=wait, name="tinyds-watchdog", daemon=True)
    watcher.start()
    yield
    dist.send(torch.zeros(1), (world.rank - 1) % world.size, group)
    watcher.join()
