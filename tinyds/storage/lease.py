"""The right to write under a URL. It is one object, which its holder keeps rewriting by compare-and-swap.

No two clocks are compared: a lease is dead when it has not changed for as long as its holder said.
"""

import socket
import threading
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

from pydantic import BaseModel, Field

from tinyds.core.errors import TinydsError, UserError
from tinyds.core.heartbeat import heartbeat
from tinyds.storage.bucket import Bucket, NotImplementedByStore, StoredObject

LEASE = ".tinyds-lease"
LEASE_SECONDS = 30.0
_RENEWALS_IN_A_LEASE = 6
_PROBE = ".tinyds-probe"
_POLL_SECONDS = 0.25


class LeaseLost(TinydsError):
    """Another job has taken the lease, or it was deleted."""


class _Holder(BaseModel):
    token: str = ""
    host: str = "an unknown machine"
    seconds: float = Field(default=LEASE_SECONDS, gt=0, le=3600)
    renewals: int = 0  # so that each renewal changes the ETag


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.is_exclusive = True  # false if the store has no conditional writes, so that two jobs could both take it
        self._holder = _Holder(token=uuid.uuid4().hex, host=socket.gethostname(), seconds=LEASE_SECONDS)
        self._renewing = threading.Lock()
        self._renewed_at = 0.0  # by the wall clock, which unlike the monotonic one runs while a machine is suspended
        self.token = self._holder.token
        self.renewal_seconds = self._holder.seconds / _RENEWALS_IN_A_LEASE
        self.is_lost = False

    def acquire(self, dead_token: str | None, in_use: str, say: Callable[[str], None]) -> None:
        """Take the lease, waiting for a dead job's to run out. If its holder is alive, raise the error `in_use`.

        `dead_token` is that of a job that is known to be dead.
        """
        now = self._probe()
        holder, found = self._read()
        if found and holder.token != dead_token:
            age = (now.modified - found.modified).total_seconds() - 1 if now else 0  # its times are in whole seconds
            found = self._wait_out(holder, found, holder.seconds - max(0, age), in_use, say)
        try:
            if not self._write(found):
                raise UserError(in_use)
            self.is_exclusive = self._store_obeys_conditions()
        except NotImplementedByStore:
            self.is_exclusive = False
            self._write(found)

    def renew(self) -> None:
        with self._renewing:
            if not self.is_lost:
                holder, found = self._read()
                # A lease that has vanished is lost too: another job may have come and gone.
                self.is_lost = holder.token != self.token or not self._write(found)
        if self.is_lost:
            raise LeaseLost(
                f"this job has lost its lease on {self._bucket.url}, to another job or because that was deleted, and "
                "has stopped writing there. If no other job is going on with it, run the same command."
            )

    def confirm(self) -> None:
        """Make sure that the lease will outlast a request that starts now."""
        if self.is_lost or abs(time.time() - self._renewed_at) > self._holder.seconds / 3:
            self.renew()

    def release(self) -> None:
        self.renew()
        self._bucket.delete(LEASE)

    def _probe(self) -> StoredObject | None:
        """Check that objects can be written, read and deleted. The one that is returned tells the store's time."""
        self._bucket.write(_PROBE, b"")
        written = self._bucket.head(_PROBE)
        self._bucket.delete(_PROBE)
        return written

    def _store_obeys_conditions(self) -> bool:
        """Whether the store refuses to make the lease a second time, and to change a version that it does not have."""
        content = self._holder.model_dump_json().encode()
        other_version = StoredObject(0, f'"{"0" * 32}"', version="1", modified=datetime.now(UTC))
        return not (self._bucket.swap(LEASE, content, None) or self._bucket.swap(LEASE, content, other_version))

    @heartbeat.grace_period("waiting for a lease")
    def _wait_out(
        self, holder: _Holder, found: StoredObject, seconds: float, in_use: str, say: Callable[[str], None]
    ) -> StoredObject | None:
        """Watch a lease until it runs out or is released. Returns it as it is then."""
        if seconds > 0:
            say(
                f"A job on {holder.host} holds the lease on {self._bucket.url}. Waiting up to {seconds:.0f} s, to see "
                "whether that job is dead."
            )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            _, latest = self._read()
            if latest is None:
                return None
            if latest.etag != found.etag:
                raise UserError(in_use)
        return found

    def _read(self) -> tuple[_Holder, StoredObject | None]:
        content, found = self._bucket.read(LEASE) or (b"", None)
        try:
            return _Holder.model_validate_json(content), found
        except ValueError:
            return _Holder(), found

    def _write(self, expected: StoredObject | None) -> bool:
        started = time.time()
        self._holder.renewals += 1
        content = self._holder.model_dump_json().encode()
        if not self.is_exclusive:
            self._bucket.write(LEASE, content)
        elif not self._bucket.swap(LEASE, content, expected):
            # If the store's answer was lost, the write has been tried again, and has failed because it had succeeded.
            return self._read()[0].token == self.token
        self._renewed_at = started
        return True
