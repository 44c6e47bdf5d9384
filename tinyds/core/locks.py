"""Locks that keep two jobs out of one folder, and that a dead job gives up by itself.

A lock is the operating system's `flock`. Where a file system has none, as on NFS without its lock daemon or on Lustre
without the `flock` option, it is a lease: a file that its holder keeps touching, and that lapses when that stops.
"""

import contextlib
import errno
import fcntl
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import LeaseCompromise, SoftFileLease, Timeout

from tinyds.core.heartbeat import heartbeat

LEASE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class LockHeld(Exception):
    """A live process holds the lock."""


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold the lock at `path`. If another process has it, raise LockHeld, or with `wait`, wait for it."""
    with contextlib.ExitStack() as held:
        file = held.enter_context(path.open("ab"))  # NFS gives an exclusive lock only to a writer
        try:
            with heartbeat.grace_period("waiting for a lock") if wait else contextlib.nullcontext():
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough if a forked child has the file too
        except BlockingIOError:
            raise LockHeld(path) from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            held.callback(_take_lease(path.with_name(f"{path.name}.lease"), wait).release)
        yield


@heartbeat.grace_period("waiting for a lock")
def _take_lease(path: Path, wait: bool) -> SoftFileLease:
    lease = SoftFileLease(
        path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 10,
        on_compromise=_end_if_taken_over,
        thread_local=False,
    )
    try:
        lease.acquire(timeout=-1 if wait else LEASE_SECONDS / 10)
    except Timeout:
        # Nodes' clocks differ, so the only way to learn that a holder on another node is dead is to watch its lease.
        patience = 1.25 * LEASE_SECONDS
        _say(f"warning: another job has had {path.parent}. Waiting up to {patience:.0f} s to see whether it is alive.")
        try:
            lease.acquire(timeout=patience)
        except Timeout:
            raise LockHeld(path) from None
    return lease


def _end_if_taken_over(loss: LeaseCompromise) -> None:
    """End this process at once, so that two jobs never go on writing in one folder."""
    if loss.reason == "owner-changed":
        _say(f"error: another job took {Path(loss.lock_file).parent} over while this one was suspended or cut off.")
        os._exit(1)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
