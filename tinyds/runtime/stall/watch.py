"""A rank's side of the watch: it starts its watchdog, connects that to the others, and keeps its heartbeat."""

import contextlib
import faulthandler
import ipaddress
import json
import mmap
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from torch._dynamo import callback_handler

from tinyds.core import console
from tinyds.core.errors import cause_of
from tinyds.core.heartbeat import RECORD_BYTES, heartbeat
from tinyds.runtime.collectives import collective_counts
from tinyds.runtime.distributed import World
from tinyds.runtime.launcher import Launch, failure
from tinyds.runtime.stall.watchdog import DUMP_SIGNAL, EXIT, KEEP_QUIET, WatchOrders, tick_seconds

_CONNECT_SECONDS = 60
_COMPILING_SECONDS = 1800  # for one graph, which usually takes under a minute
_GREETING_BYTES = 40  # a secret of 32 characters, and a rank
# An empty module stands in for the package, whose __init__ would import libraries that the watchdog has no use for.
_WATCHDOG = (
    "import sys; sys.modules['tinyds'] = package = type(sys)('tinyds'); package.__path__ = [sys.argv[2]]; "
    "from tinyds.runtime.stall.watchdog import main; main()"
)


@contextlib.contextmanager
def ending_on_a_stall(world: World, minutes: float | None, ending_file: Path) -> Iterator[None]:
    """End the job if, inside the block, it makes no progress for `minutes`. Every rank must enter it."""
    with contextlib.ExitStack() as cleanup:
        links = _connect(world, cleanup) if minutes else None
        if minutes and links is not None:
            cleanup.enter_context(_watchdog(world.rank, minutes, ending_file, links))
            cleanup.enter_context(_grace_while_compiling())
        yield


@contextlib.contextmanager
def _watchdog(rank: int, minutes: float, ending_file: Path, links: dict[int, socket.socket]) -> Iterator[None]:
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile() as record, tempfile.TemporaryFile() as stack_dump:
        record.truncate(RECORD_BYTES)
        heartbeat.start(mmap.mmap(record.fileno(), RECORD_BYTES))
        faulthandler.register(DUMP_SIGNAL, stack_dump)  # its handler is in C, and needs no GIL
        orders = WatchOrders(
            rank=rank,
            pid=os.getpid(),
            thread=threading.get_ident(),
            native_thread=threading.get_native_id(),
            leads_its_node=Launch.from_environment().local_rank == 0,
            minutes=minutes,
            ending_file=str(ending_file),
            heartbeat=record.fileno(),
            stack_dump=stack_dump.fileno(),
            to_rank=theirs.fileno(),
            to_watchdogs=[(other, link.fileno()) for other, link in links.items()],
        )
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, json.dumps(orders), str(Path(__file__).parents[2])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[orders.heartbeat, orders.stack_dump, orders.to_rank, *(link.fileno() for link in links.values())],
            process_group=0,  # or a signal that stops the rank's group would stop the watchdog too
        )
        for each in (theirs, *links.values()):
            each.close()
        pulse = threading.Thread(target=_pulse, args=(ours, tick_seconds(minutes)), name="tinyds-pulse", daemon=True)
        pulse.start()
        try:
            yield
        finally:
            if failure.is_reported:  # a stall, and the job ends though this rank may have woken since
                pulse.join()
            process.kill()
            process.wait()
            ours.shutdown(socket.SHUT_RDWR)
            pulse.join()
            faulthandler.unregister(DUMP_SIGNAL)


def _pulse(to_watchdog: socket.socket, interval: float) -> None:
    """Show that Python code can run, and do as the watchdog says, until the watchdog is gone."""
    to_watchdog.settimeout(interval)
    while True:
        counts = collective_counts()
        heartbeat.pulse(counts.issued, counts.started, counts.of_saves)
        with contextlib.suppress(TimeoutError):
            order = to_watchdog.recv(1)
            if order == KEEP_QUIET:
                failure.is_reported = True
            elif order == EXIT:
                os._exit(1)
            else:
                return


@contextlib.contextmanager
def _grace_while_compiling() -> Iterator[None]:
    """torch.compile may compile again at any step, for a new shape or branch."""
    compiling = contextlib.ExitStack()

    def on_start(_: object) -> None:
        compiling.enter_context(heartbeat.grace_period("compiling", _COMPILING_SECONDS))

    def on_end(_: object) -> None:
        compiling.close()

    callback_handler.register_start_callback(on_start)
    callback_handler.register_end_callback(on_end)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # torch.compiler.reset() has removed them
            callback_handler.remove_start_callback(on_start)
            callback_handler.remove_end_callback(on_end)


def _connect(world: World, cleanup: contextlib.ExitStack) -> dict[int, socket.socket] | None:
    """Connect every other rank to rank 0, and return this rank's connections by rank. None if that fails anywhere."""
    links: dict[int, socket.socket] = {}
    if world.size == 1:
        return links
    host = "127.0.0.1" if world.local_size == world.size else os.environ["MASTER_ADDR"]
    with contextlib.ExitStack() as listening:
        listener = listening.enter_context(_listener(host, world.size)) if world.leads else None
        port, secret = world.gather((listener.getsockname()[1], secrets.token_hex(16)) if listener else (0, ""))[0]
        problem = None
        try:
            if not listener:
                links[0] = cleanup.enter_context(socket.create_connection((host, port), _CONNECT_SECONDS))
                links[0].sendall(f"{secret}{world.rank:08}".encode())
            while listener and len(links) < world.size - 1:
                link = cleanup.enter_context(listener.accept()[0])
                if rank := _rank_that_greets(link, secret):
                    links[rank] = link
        except OSError as error:
            problem = cause_of(error)
    if problems := [each for each in world.gather(problem) if each]:
        console.warn(
            f"not every rank can reach port {port} of {host} ({problems[-1]}), so training.stall_minutes has no "
            "effect. Make MASTER_ADDR the address of rank 0's own node."
        )
        return None
    return links


def _listener(host: str, ranks: int) -> socket.socket:
    """Listen where the ranks will call. A node's own name may mean loopback there, and another address elsewhere."""
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if is_loopback:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=ranks)
    else:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", 0), family=family, backlog=ranks, dualstack_ipv6=both)
    listener.settimeout(_CONNECT_SECONDS)
    return listener


def _rank_that_greets(link: socket.socket, secret: str) -> int | None:
    """The rank at the other end, or None for a caller that is not part of this job."""
    link.settimeout(_CONNECT_SECONDS / 4)
    try:
        greeting = link.recv(_GREETING_BYTES)
    except OSError:
        return None
    return int(greeting[len(secret) :]) if greeting.startswith(secret.encode()) else None
