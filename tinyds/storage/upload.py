"""Finds the work in a job's folder that the store lacks, and uploads it or sets it aside.

Work that has not been uploaded is never deleted. It is uploaded if it continues what the store holds. If the output
has gone on elsewhere since, it is moved to the cache's `unsent` folder.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from io import BufferedReader, BytesIO
from pathlib import Path

from tinyds.core.files import unused_path, write_text
from tinyds.storage import stamps
from tinyds.storage.mirror import Mirror, files_in, remove_empty_folders
from tinyds.storage.store import DamagedInCache, OutputKind, Store

# The digests of the store's commit markers, and of those on their way there. It is never uploaded.
_LAST_SEEN = ".tinyds-last-seen"


class Uploader:
    def __init__(self, mirror: Mirror, kind: OutputKind, store: Store) -> None:
        self._mirror = mirror
        self._path = mirror.path
        self._kind = kind
        self._store = store
        self._sending: set[str] = set()
        # By parent, the folder that was written last, and its commit marker.
        self._newest: dict[Path, tuple[str, bytes]] = {}
        # Folders that may differ from the store's, though they have the same commit marker.
        self._rewritten: set[str] = set()
        self._last_uploads: dict[str, tuple[int, str]] = {}  # the length and digest of each log and result
        self.folders_uploaded = 0
        self.damaged: dict[str, bytes] = {}  # the commit markers of the folders that cannot be uploaded

    def note_written(self, folder: str) -> None:
        """Take note of a folder that the job has just written, and that the store must get."""
        self._newest[Path(folder).parent] = folder, self._commit_marker_of(folder)
        names = self._under(folder, self._scan())
        if self._kind.may_replace(folder) and not all(stamps.recorded_etag(self._path / name) for name in names):
            self._rewritten.add(folder)

    def newest_if_missing(self) -> str | None:
        """The job's last checkpoint, its final model or its packed data, if the store does not have that."""
        for folder, marker in self._newest.values():
            if self._store.commit_markers.get(folder) != marker or folder in self.damaged:
                return folder
        return None

    def upload(self) -> None:
        """Upload what the store lacks. The folder may change meanwhile, and the next call then catches up."""
        results = [name for name in self._kind.results if self._has_changed(name)]  # first, as they are written last
        local = self._scan()
        unsent = self._unsent_folders(local)
        for folder in self._store.unfinished - set(unsent):
            self._store.clear_unfinished(folder)
        for folder in unsent:
            marker = self._commit_marker_of(folder)
            try:
                with self._opened(folder, local) as files:
                    self._upload_logs(local)  # a checkpoint must never be ahead of the logs
                    self._upload_folder(folder, files, marker)
            except DamagedInCache:
                if self._commit_marker_of(folder):  # or else it has been pruned
                    self.damaged[folder] = marker
        self._upload_logs(local)
        final = self._kind.results_are_of
        if self._store.commit_markers.get(final) == self._commit_marker_of(final):
            for name in results:
                self._upload_file(name)
        self._kind.prune(self._store)
        self.remember_the_store()

    def continues_the_store(self) -> bool:
        """Whether the store holds nothing that this folder has not seen, and has not been emptied since."""
        try:
            stored, sending = json.loads((self._path / _LAST_SEEN).read_bytes())
        except (OSError, ValueError):
            stored, sending = [], []
        if stored and not self._store.commit_markers:
            return False
        seen = {*stored, *sending, *(_digest(self._commit_marker_of(folder)) for folder in self._store.commit_markers)}
        return seen.issuperset(map(_digest, self._store.commit_markers.values()))

    def prefer_own_logs(self) -> None:
        """If there are folders to upload, have this job's logs go with them. Another job may have cut the store's."""
        local = self._scan()
        if self._unsent_folders(local):
            for name in filter(self._is_log, local):
                stamps.forget(self._path / name)

    def remember_the_store(self) -> None:
        stored = sorted(map(_digest, self._store.commit_markers.values()))
        with contextlib.suppress(OSError):  # a full disk must not hold up an upload
            write_text(self._path / _LAST_SEEN, json.dumps([stored, sorted(self._sending)]))

    def give_way_to_the_store(self) -> Path | None:
        """Leave only copies of stored objects in the folder. Returns where any other work was moved to."""
        mirror = self._mirror
        outdated = [name for name in self._scan() if not mirror.has_copy_of(name)]
        # If the store has lost every folder, as to a lifecycle rule, these may be the last copies.
        last_copies = {
            name for name in outdated if self._kind.folder_of(name) is not None and not self._store.commit_markers
        }
        unsent = [name for name in outdated if name in last_copies or not self._has_been_stored(name)]
        aside = unused_path(mirror.url.unsent_path)
        for name in unsent:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self._path / name).rename(aside / name)
        for name in outdated:
            (self._path / name).unlink(missing_ok=True)
        remove_empty_folders(self._path)
        self.damaged.clear()
        self._last_uploads.clear()  # so far they were of the last job's files
        return aside if unsent else None

    def _has_been_stored(self, name: str) -> bool:
        """Whether the store has, or once had, all that a file holds."""
        folder = self._kind.folder_of(name)
        if folder is not None and (marker := self._commit_marker_of(folder)):  # which counts only as a whole
            if marker == self._store.commit_markers.get(folder):
                return name in self._mirror.objects
            name = folder + self._kind.commit_file
        return bool(stamps.recorded_etag(self._path / name)) or self._mirror.begins_with_local_file(name)

    def _unsent_folders(self, local: Collection[str]) -> list[str]:
        """With the newest checkpoint first, because that matters most."""
        unsent = []
        for folder in {self._kind.folder_of(name) for name in local}:
            if folder is None or (marker := self._commit_marker_of(folder)) in (b"", self.damaged.get(folder)):
                continue
            differs = marker != self._store.commit_markers.get(folder)
            is_new = differs and self._has_changed(folder + self._kind.commit_file)
            if is_new or folder in self._rewritten:
                unsent.append(folder)
        return sorted(unsent, key=lambda folder: (folder.count("/"), folder), reverse=True)

    def _upload_folder(self, folder: str, files: dict[str, BufferedReader], marker: bytes) -> None:
        try:
            checksums = self._kind.checksums(marker)
        except ValueError:
            raise DamagedInCache(folder) from None
        elsewhere = {name.removeprefix(folder) for name in self._kind.stored_by_others}
        checksums = {name: checksum for name, checksum in checksums.items() if name not in elsewhere}
        if not checksums.keys() <= files.keys():
            raise DamagedInCache(folder)
        if self._store.holds(folder):
            is_whole = all(
                hashlib.file_digest(files[name], "sha256").hexdigest() == checksums[name] for name in checksums
            )
            if not (is_whole and self._kind.may_replace(folder)):
                raise DamagedInCache(folder)
            self._kind.make_way(self._store, folder)
        self._sending.add(_digest(marker))
        self.remember_the_store()
        statuses = {name: os.fstat(file.fileno()) for name, file in files.items()}
        for name, etag in self._store.put_folder(folder, files, marker).items():
            stamps.record(self._path / folder / name, etag, statuses[name])
        self._sending.remove(_digest(marker))
        self._rewritten.discard(folder)
        self.folders_uploaded += 1

    @contextlib.contextmanager
    def _opened(self, folder: str, local: Collection[str]) -> Iterator[dict[str, BufferedReader]]:
        """A folder's files, by name inside it. Open files can be read to their end, even if they are pruned."""
        with contextlib.ExitStack() as stack:
            try:
                files = {
                    name: stack.enter_context((self._path / name).open("rb")) for name in self._under(folder, local)
                }
            except FileNotFoundError:
                raise DamagedInCache(folder) from None
            yield {name.removeprefix(folder): file for name, file in files.items()}

    def _upload_logs(self, local: Collection[str]) -> None:
        for name in sorted(filter(self._is_log, local)):
            if self._has_changed(name):
                self._upload_file(name)

    def _upload_file(self, name: str) -> None:
        path = self._path / name
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                local = file.read(status.st_size)
        except FileNotFoundError:
            return
        content = local
        if name in self._store.names and not self._only_grew(name, local):
            stored = self._store.read(name)
            if stored == local and name in self._mirror.objects:  # it was only touched
                stamps.record(path, self._mirror.objects[name].etag, status)
            if stored.startswith(local):
                return
            content = self._kind.merge(self._store, name, stored, local, is_this_jobs=name in self._last_uploads)
            if content == stored:
                return
        etag = self._store.put(name, BytesIO(content), len(content))
        self._mirror.note_uploaded(name, len(content), etag)
        self._last_uploads[name] = len(content), _digest(content)
        if content == local:
            stamps.record(path, etag, status)

    def _only_grew(self, name: str, content: bytes) -> bool:
        """Whether a log starts with what this job last uploaded, which saves reading the store's copy."""
        length, digest = self._last_uploads.get(name, (0, None))
        is_appended_to = bool(self._kind.appended and self._kind.appended.fullmatch(name))
        return is_appended_to and _digest(content[:length]) == digest

    def _scan(self) -> set[str]:
        """The names of the local files, from a moment at which nothing was being renamed."""
        before = None
        while before != (names := files_in(self._path)):
            before = names
        return set(filter(self._kind.owned.fullmatch, names))

    def _commit_marker_of(self, folder: str) -> bytes:
        try:
            return (self._path / folder / self._kind.commit_file).read_bytes()
        except FileNotFoundError:
            return b""

    def _has_changed(self, name: str) -> bool:
        """Whether a file is here, and is not known to be as it was fetched or uploaded."""
        return (self._path / name).exists() and stamps.recorded_etag(self._path / name) is None

    def _is_log(self, name: str) -> bool:
        return bool(self._kind.logs and self._kind.logs.fullmatch(name))

    def _under(self, folder: str, names: Collection[str]) -> list[str]:
        return [name for name in names if name.startswith(folder)]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
