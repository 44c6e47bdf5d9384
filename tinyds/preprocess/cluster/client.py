"""The client's end of a task."""

import concurrent.futures
import contextlib
import logging
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import distributed

from tinyds.core.errors import TinydsError, UserError, first_line
from tinyds.core.formatting import counted
from tinyds.core.options import option
from tinyds.preprocess.cluster.worker import JobDescription, Parcel, SharedFile, installed_version
from tinyds.preprocess.documents import groups_of
from tinyds.preprocess.workers import Argument, Result, Workers, Worksite

CONNECT_SECONDS = 10
PATIENCE_SECONDS = 10  # after so long with no result, the client looks whether any worker is left
_TASKS_AHEAD = 20_000  # of the one that is awaited
_RESUMES = "What is finished is kept, and the same command goes on from there"


def _make_entry_point() -> Callable[[str, bytes], bytes | str]:
    """A nested function is sent as code and not by its name, so it runs even where tinyds is missing."""

    def prep(expected: str, request: bytes) -> bytes | str:
        try:
            from tinyds.preprocess.cluster.worker import installed_version, run_task

            found = installed_version()
        except ImportError as error:
            found = f"no tinyds that can do this ({error})"
        if found != expected:
            import distributed

            return f"the worker at {distributed.get_worker().address} has {found}"
        return run_task(request)

    return prep


def _set_up(site: Worksite, argument: None) -> None:
    """A task with no work of its own."""


class DaskWorkers(Workers):
    def __init__(self, site: Worksite, client: distributed.Client) -> None:
        super().__init__(site)
        self._client = client
        self._entry_point = _make_entry_point()
        self._version = installed_version()
        description = JobDescription(
            settings=site.settings,
            files={split: list(map(SharedFile.of, items)) for split, items in site.pipeline.inputs.items()},
            vocabulary=site.pipeline.vocabulary,
            working_directory=Path.cwd(),
            filter_versions=[each.version for each in site.criteria.filters],
            phrases=site.criteria.phrases,
            workspace=site.workspace,
        )
        try:
            self._job = Parcel.of(description, site.workspace)
        except (pickle.PicklingError, TypeError) as error:
            raise UserError(f"a filter cannot be sent ({first_line(error)}). Name it as FILE.py:NAME.") from error

    @property
    def reads_here(self) -> bool:
        return False

    def check(self) -> None:
        """Have every worker set the job up, so that one which cannot is found before any work is done."""
        observer = self.site.pipeline.observer
        if not self._client.nthreads():
            observer.note("waiting for the cluster's first worker.")
            self._client.wait_for_workers(1)
        addresses = list(self._client.nthreads())
        observer.note(f"running on {counted(len(addresses), 'worker')}.")
        if len(groups_of(self.site.pipeline.inputs)) < len(addresses):
            observer.warn("some workers will be idle, as one reads each file. More and smaller files would be quicker.")
        for future in [self._submit(_set_up, None, workers=each, allow_other_workers=True) for each in addresses]:
            self._result_of(future)

    def map(self, task: Callable[[Worksite, Argument], Result], arguments: Iterable[Argument]) -> Iterator[Result]:
        futures: deque[distributed.Future] = deque()
        try:
            for number, argument in enumerate(arguments):
                futures.append(self._submit(task, argument, priority=-number))
                if len(futures) > _TASKS_AHEAD:
                    yield self._result_of(futures.popleft())
            while futures:
                yield self._result_of(futures.popleft())
        finally:
            futures.clear()  # Dask cancels a task once nothing refers to it

    def drop_copies(self) -> None:
        if self._client.status == "running":
            with contextlib.suppress(OSError):  # the scheduler has just gone
                self._client.run(self.site.workspace.drop_copies, on_error="ignore")

    def _submit(self, task: Callable[[Worksite, Any], Any], argument: Any, **placing: Any) -> distributed.Future:
        request = pickle.dumps((self._job, self.site.settings.workers, task, argument))
        with _explaining_losses():
            return self._client.submit(self._entry_point, self._version, request, pure=False, **placing)

    def _result_of(self, future: distributed.Future) -> Any:
        with _explaining_losses():
            answer = self._awaited(future)
        if isinstance(answer, str):
            raise UserError(
                f"{answer}, and prep has {self._version}. Install the same on all, and restart the workers."
            )
        result = pickle.loads(answer)
        if isinstance(result, TinydsError):
            raise result
        return result

    def _awaited(self, future: distributed.Future) -> Any:
        while True:
            with contextlib.suppress(TimeoutError):
                future.exception(timeout=PATIENCE_SECONDS)
                break
            if not self._client.nthreads():
                self.site.pipeline.observer.warn("the cluster has no worker left. Prep goes on when one joins.")
        return future.result()


@contextlib.contextmanager
def _explaining_losses() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker as error:
        raise TinydsError(
            f"one task has killed several workers, the last at {error.last_worker.address}. See their logs, and give "
            f"them more memory if they lacked it. {_RESUMES}."
        ) from error
    except (concurrent.futures.CancelledError, distributed.client.ClosedClientError, OSError) as error:
        raise TinydsError(f"the scheduler was lost ({first_line(error)}). {_RESUMES}.") from error


@contextlib.contextmanager
def connected(site: Worksite) -> Iterator[DaskWorkers]:
    address = site.settings.scheduler
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # what it would log is raised here
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"no Dask scheduler answers at {address} ({first_line(error)}). Start one with `dask scheduler`, and give "
            f"{option('scheduler')} the address that it prints, such as tcp://HOST:8786."
        ) from error
    with contextlib.closing(client), contextlib.ExitStack() as cleanup:
        cleanup.callback(site.workspace.drop_copies)
        workers = DaskWorkers(site, client)
        workers.check()
        cleanup.callback(workers.drop_copies)
        yield workers
