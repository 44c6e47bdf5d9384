"""An output folder in object storage: leased, brought up to date, and then uploaded in the background."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from tinyds.core.allow import Guard
from tinyds.core.errors import TinydsError, UserError, cause_of
from tinyds.core.files import write_text
from tinyds.core.heartbeat import heartbeat
from tinyds.core.locks import LockHeld, locked
from tinyds.storage.bucket import StoreError
from tinyds.storage.lease import Lease, LeaseLost
from tinyds.storage.mirror import Mirror
from tinyds.storage.store import OutputKind, Store
from tinyds.storage.upload import Uploader
from tinyds.storage.urls import StorageUrl, cache_folder

PATIENCE_SECONDS = 300.0  # for which a job that is done waits for a store that takes nothing
RETRY_PAUSE_SECONDS = 2.0
_SECONDS_BETWEEN_UPLOADS = 60  # of the logs, when there is no new checkpoint
_SECONDS_BETWEEN_WARNINGS = 300
_OWNER = ".tinyds-owner"  # never uploaded


class StoredOutput:
    """A local folder that is mirrored to a URL, from `opened` until the end of that block."""

    def __init__(
        self, url: StorageUrl, kind: OutputKind, say: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self.mirror = Mirror(url, url.output_path)
        self.path = self.mirror.path
        self._kind = kind
        self._say = say
        self._warn = warn
        self._outage = _Outage(url, say, warn)
        self._lease = Lease(self.mirror.bucket)
        self._uploading = threading.Lock()
        self._is_due = threading.Event()
        self._is_closed = threading.Event()
        self._is_waited_for = False
        self._deleted: TinydsError | None = None

    @contextlib.contextmanager
    def opened(
        self, in_use: str, allow: Iterable[str] = (), on_renewal: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Take the lease, and make the folder equal to the store. `in_use` is the error if a live job has it."""
        with contextlib.ExitStack() as stack:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locked(self.path.with_name(f".{self.path.name}.tinyds-job")))
            except LockHeld:
                raise UserError(in_use) from None
            # With that lock in hand, the job that last used this folder is known to be dead.
            self._lease.acquire(self.owner(), in_use, self._say)
            threads = [_started("tinyds-lease", lambda: self._keep_lease(on_renewal))]
            stack.callback(self._is_due.set)
            stack.callback(self._is_closed.set)
            try:
                self._catch_up(allow)
            except (TinydsError, OSError):
                self._close(threads)
                raise
            threads.append(_started("tinyds-upload", self._keep_uploading))
            try:
                yield
                self.wait()
            except Exception:  # what was saved before a failure is still worth having
                with contextlib.suppress(TinydsError, OSError):
                    self._upload()
                self._close(threads)
                raise
            self._close(threads)

    @property
    def has_failed(self) -> bool:
        """Whether nothing more can ever be uploaded. An outage is no such failure."""
        return self._lease.is_lost or self._deleted is not None

    @property
    def has_uploaded_a_folder(self) -> bool:
        return self._uploader.folders_uploaded > 0

    def owner(self) -> str | None:
        """The token of the lease that the last job in this folder had."""
        try:
            text = (self.path / _OWNER).read_text()
        except OSError:
            return None
        token = text.partition(" ")[0]
        return token if text == self._as_owner(token) else None

    def upload_soon(self, folder: str) -> None:
        """Say that the job has written `folder`. `wait` fails unless the store gets it, or a later one beside it."""
        self._uploader.note_written(folder)
        self._is_due.set()

    @contextlib.contextmanager
    def store(self) -> Iterator[Store]:
        """The store, for a change that the job has decided on. No upload runs meanwhile."""
        with self._uploading:
            self._require_folder()
            yield self._store

    @heartbeat.grace_period("waiting for an upload")
    def wait(self) -> None:
        """Wait until the store has all that the folder has."""
        self._is_waited_for = True
        try:
            uploaded, deadline = -1, 0.0
            while not self._upload():
                if uploaded < 0:
                    self._say(f"Waiting up to {PATIENCE_SECONDS:.0f} s for {self.mirror.url} to take the rest.")
                if uploaded < self._store.files_uploaded:
                    uploaded, deadline = self._store.files_uploaded, time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > deadline:
                    raise TinydsError(
                        f"the upload is not complete: {self._outage.problem}. What is missing is kept in "
                        f"{cache_folder()}, and the same command on this machine uploads it."
                    )
                time.sleep(RETRY_PAUSE_SECONDS)
        finally:
            self._is_waited_for = False
        if (folder := self._uploader.newest_if_missing()) is not None:
            raise TinydsError(
                f"{self.mirror.url / folder} was deleted or changed in {cache_folder()} before it was uploaded. The "
                f"same command goes on from what {self.mirror.url} has."
            )

    def _catch_up(self, allow: Iterable[str]) -> None:
        """Upload what an earlier job left here or else set it aside, and fetch what the store has."""
        mirror, kind = self.mirror, self._kind
        self.path.mkdir(exist_ok=True)
        write_text(self.path / _OWNER, self._as_owner(self._lease.token))
        self._store = Store(mirror.listed(), kind, self._lease)
        self._uploader = Uploader(mirror, kind, self._store)
        if not self._lease.is_exclusive:
            Guard(allow, self._warn, has_begun=bool(self._store.commit_markers)).refuse(
                "no-conditional-writes",
                f"the store of {mirror.url} has no conditional writes, so two jobs could write there at once",
                "Use a store that has them",
            )
        for folder in list(self._store.unfinished):
            self._store.clear_unfinished(folder)
        if self._uploader.continues_the_store():
            self._uploader.prefer_own_logs()
            self.wait()
        mirror.listed()
        if aside := self._uploader.give_way_to_the_store():
            self._warn(f"this machine has files that do not continue {mirror.url} as it is now. They are in {aside}.")
        self._uploader.remember_the_store()
        wanted = filter(kind.owned.fullmatch, mirror.objects)
        mirror.fetch(name for name in wanted if not (kind.deferred and kind.deferred.fullmatch(name)))

    def _require_folder(self) -> None:
        if self.owner() != self._lease.token:
            self._deleted = TinydsError(
                f"this job's folder in {cache_folder()} was deleted, so nothing more is uploaded. The same command "
                f"goes on from what {self.mirror.url} has."
            )
            raise self._deleted

    def _upload(self) -> bool:
        """Try once to bring the store up to date, and return whether that worked."""
        with self._uploading:
            self._require_folder()
            known_damage = set(self._uploader.damaged)
            try:
                self._lease.renew()
                self._uploader.upload()
            except (StoreError, OSError) as error:
                self._outage.failed("upload", error)
                return False
            finally:
                for folder in self._uploader.damaged.keys() - known_damage:
                    self._warn(f"this machine's copy of {self.mirror.url / folder} is damaged, and is not uploaded.")
            self._outage.succeeded("upload")
            return True

    def _keep_uploading(self) -> None:
        pause: float = _SECONDS_BETWEEN_UPLOADS
        with contextlib.suppress(TinydsError):  # which `has_failed` shows, and `wait` raises
            while True:
                self._is_due.wait(pause)
                self._is_due.clear()
                if self._is_closed.is_set():
                    return
                if not self._is_waited_for:
                    pause = _SECONDS_BETWEEN_UPLOADS if self._upload() else RETRY_PAUSE_SECONDS

    def _keep_lease(self, on_renewal: Callable[[], None]) -> None:
        with contextlib.suppress(LeaseLost):
            while not self._is_closed.wait(self._lease.renewal_seconds):
                try:
                    self._lease.renew()
                    on_renewal()
                except (StoreError, OSError) as error:
                    self._outage.failed("lease", error)
                else:
                    self._outage.succeeded("lease")

    def _close(self, threads: list[threading.Thread]) -> None:
        self._is_closed.set()
        self._is_due.set()
        for thread in threads:
            thread.join()
        with contextlib.suppress(TinydsError):  # it runs out by itself
            self._lease.release()

    def _as_owner(self, token: str) -> str:
        """The lease's token, with what tells this folder from a copy of it whose original may be alive."""
        return f"{token} {socket.gethostname()} {self.path} {self.path.stat().st_ino}"


class _Outage:
    """Says when the store starts to fail, now and then while it does, and when it is back."""

    def __init__(self, url: StorageUrl, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._url = url
        self._say = say
        self._warn = warn
        self._failing: set[str] = set()
        self._next_warning = 0.0
        self.problem = ""

    def failed(self, activity: str, error: StoreError | OSError) -> None:
        self.problem = error.problem if isinstance(error, StoreError) else cause_of(error)
        if not self._failing or time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            self._warn(f"{self.problem}. The job goes on and keeps trying, but its new work is only on this machine.")
        self._failing.add(activity)

    def succeeded(self, activity: str) -> None:
        if self._failing == {activity}:
            self._say(f"{self._url} is back, and up to date." if activity == "upload" else f"{self._url} is back.")
        self._failing.discard(activity)


def _started(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
