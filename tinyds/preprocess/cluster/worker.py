"""A worker's end of a task: it finds the job's files, and sets the job up once for each of its threads."""

import hashlib
import importlib.metadata
import itertools
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import distributed

from tinyds.core.allow import Guard, Refusal
from tinyds.core.errors import TinydsError, UserError, explained, first_line
from tinyds.preprocess.curation.contamination import PhraseIndex
from tinyds.preprocess.curation.criteria import Criteria
from tinyds.preprocess.curation.filters import load_filters
from tinyds.preprocess.documents import Documents, Input, Place, ReadContext
from tinyds.preprocess.pipeline import Pipeline
from tinyds.preprocess.readers.files import read_file
from tinyds.preprocess.settings import PrepSettings
from tinyds.preprocess.stages import BEFORE_CURATION
from tinyds.preprocess.workers import Worksite
from tinyds.preprocess.workspace import Workspace
from tinyds.storage.mirror import fetch_file
from tinyds.storage.urls import StorageUrl, is_storage_url, location_of, with_urls
from tinyds.tokenization.vocabulary import Vocabulary

_SHARE_THE_FILES = "Every worker needs the sources and --out at the same paths, on a shared disk or in a bucket"
# Taken now, since a worker goes on with the code that it has imported, whatever becomes of the files.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))).hexdigest()

_loaded = threading.local()


@cache
def installed_version() -> str:
    """All that must be the same on the client and the workers, for their results to be."""
    names = ("tinyds", "tokenizers", "transformers")
    found = (each for name in names for each in itertools.islice(importlib.metadata.distributions(name=name), 1))
    packages = ", ".join(f"{each.name} {each.version}" for each in found)
    return f"{packages}, Python {sys.version_info.major}.{sys.version_info.minor} and the source {_SOURCE[:8]}"


class Parcel(NamedTuple):
    """A large value that many tasks need. It goes by way of the workspace, where it outlives any worker."""

    workspace: Workspace
    kind: str
    sha256: str

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.sha256[:16]}"

    @classmethod
    def of(cls, value: Any, workspace: Workspace) -> "Parcel":
        content = cloudpickle.dumps(value) + uuid.uuid4().bytes  # so no worker reuses what it set up for another prep
        parcel = cls(workspace, type(value).__name__, hashlib.sha256(content).hexdigest())
        with workspace.writing(parcel.name) as file:
            file.write(content)
        return parcel

    def opened(self, set_up: Callable[[Any], Any] = lambda value: value) -> Any:
        """What `set_up` makes of the value. This thread keeps that until it opens another parcel of the kind."""
        sha256, result = getattr(_loaded, self.kind, (None, None))
        if sha256 != self.sha256:
            result = set_up(self._value())
            setattr(_loaded, self.kind, (self.sha256, result))
        return result

    def _value(self) -> Any:
        try:
            content = self.workspace.path_of(self.name).read_bytes()
        except FileNotFoundError:
            raise UserError(f"it cannot see {self.workspace}, where prep has written. {_SHARE_THE_FILES}.") from None
        if hashlib.sha256(content).hexdigest() != self.sha256:  # unpickling runs code, so it must be the client's
            raise TinydsError(f"{self.name} in {self.workspace} is damaged. Run the same command again.")
        try:
            return pickle.loads(content)
        except (ImportError, AttributeError) as error:
            raise UserError(f"it cannot import a filter ({first_line(error)}). Name it as FILE.py:NAME.") from error


class SharedFile(NamedTuple):
    name: str  # as the client knows it
    location: str  # an absolute path, or a URL
    source: str
    size: int

    @classmethod
    def of(cls, item: Input) -> "SharedFile":
        return cls(item.name, location_of(Path(item.name).absolute()), item.source, item.size or 0)

    def here(self) -> Path:
        is_stored = is_storage_url(self.location)
        path = fetch_file(StorageUrl.parse(self.location)) if is_stored else Path(self.location)
        if not (path and path.is_file()):
            raise UserError(f"it cannot see {self.location}. {_SHARE_THE_FILES}.")
        if (size := path.stat().st_size) != self.size:
            raise UserError(
                f"it finds {size:,} bytes in {self.location}, where prep found {self.size:,}. {_SHARE_THE_FILES}."
            )
        return path

    def read(self, context: ReadContext) -> Documents:
        name = self.location if is_storage_url(self.location) else self.name
        for document in read_file(self.here(), self.source, context):
            if document.place.name != name:
                document.place = Place(name, document.place.unit, document.place.number)
            yield document


class JobDescription(NamedTuple):
    settings: PrepSettings
    files: dict[str, list[SharedFile]]
    vocabulary: Vocabulary | None
    working_directory: Path
    filter_versions: list[str | None]
    phrases: PhraseIndex | None
    workspace: Workspace


class Recorder(Guard):
    """A worker's observer. It keeps one task's messages, for the client to show."""

    def __init__(self, allow: tuple[str, ...]) -> None:
        super().__init__(allow, lambda text: None)
        self.guard: Guard = self
        self.clear()

    def clear(self) -> None:
        self.notes: dict[str, str] = {}  # by topic
        self.refusals: list[Refusal] = []
        self.lifted.clear()

    def refuse(self, name: str, problem: str, way_out: str) -> None:
        super().refuse(name, problem, way_out)
        self.refusals.append(Refusal(name, with_urls(problem), way_out))

    def note(self, text: str, topic: str | None = None) -> None:
        self.notes.setdefault(topic or with_urls(text), with_urls(text))

    def stage(self, label: str, total_bytes: int | None = None) -> None:
        """The client shows the progress."""

    def advance(self, n_bytes: int) -> None:
        """The client shows the progress."""


def _set_up_job(job: JobDescription) -> Worksite:
    for files in job.files.values():
        for file in files[:1]:
            file.here()
    filters = load_filters(job.settings.filter, job.working_directory)
    for each, version in zip(filters, job.filter_versions, strict=True):
        if each.version != version:
            raise UserError(f"its source of the filter {each.reason} is not prep's. Install the same, and restart it.")
    inputs = {split: [Input(file.name, file.read, file.size) for file in files] for split, files in job.files.items()}
    reader = Pipeline(inputs, job.settings, Recorder(job.settings.allow), job.vocabulary)
    return Worksite(reader.followed_by(BEFORE_CURATION), Criteria(filters, job.phrases), job.workspace)


def run_task(request: bytes) -> bytes:
    """Return the pickled result, or the error that the client is to raise."""
    job, threads, task, argument = pickle.loads(request)
    worker = distributed.get_worker()
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads or worker.state.nthreads))  # read once in a process
    run = partial(_as_result, f"the worker at {worker.address}")
    site = run(lambda: job.opened(_set_up_job))
    return pickle.dumps(site if isinstance(site, TinydsError) else run(lambda: task(site, argument)))


def _as_result(where: str, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (TinydsError, OSError) as failure:
        error = explained(failure) if isinstance(failure, OSError) else failure
        kind = UserError if isinstance(error, UserError) else TinydsError
        return kind(f"{where}: {with_urls(str(error))}")
