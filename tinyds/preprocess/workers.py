"""Where a job's tasks run. `Workers` runs them in this process, and `cluster/client.py` has the other kind."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from tinyds.preprocess.curation.criteria import Criteria
from tinyds.preprocess.pipeline import Pipeline
from tinyds.preprocess.settings import PrepSettings
from tinyds.preprocess.workspace import Outcome, Workspace

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class ReadsInput(Protocol):
    """The argument of a task that reads some of the input."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...


Group = TypeVar("Group", bound=ReadsInput)


@dataclass
class Worksite:
    """All that a task needs of its job. Each process that runs tasks has its own."""

    pipeline: Pipeline  # with the stages that come before curation
    criteria: Criteria
    workspace: Workspace

    @property
    def settings(self) -> PrepSettings:
        return self.pipeline.settings


class Workers:
    def __init__(self, site: Worksite) -> None:
        self.site = site

    def map(self, task: Callable[[Worksite, Argument], Result], arguments: Iterable[Argument]) -> Iterator[Result]:
        """Yield each task's result, in order. The first to fail raises its error in its turn."""
        return (task(self.site, argument) for argument in arguments)

    def each_group(
        self, task: Callable[[Worksite, Group], Outcome], groups: list[Group], kind: type[Outcome]
    ) -> Iterator[Outcome]:
        """As `map`, for tasks that read input. One that an interrupted job finished is not run again."""
        outcomes = self.map(functools.partial(_unless_done, task, kind), groups)
        for group, (outcome, was_done) in zip(groups, outcomes, strict=True):
            if was_done:
                self.site.pipeline.observer.note("resuming: the files that were finished are not read again.")
            if was_done or not self.reads_here:
                self.site.pipeline.observer.advance(group.size)
            yield outcome

    @property
    def reads_here(self) -> bool:
        """If so, the readers move the progress bar themselves."""
        return True


def _unless_done(
    task: Callable[[Worksite, Group], Outcome], kind: type[Outcome], site: Worksite, group: Group
) -> tuple[Outcome, bool]:
    name = f"{kind.__name__}-{group.name}"
    if earlier := site.workspace.recorded(name, kind):
        return earlier, True
    outcome = task(site, group)
    site.workspace.record(name, outcome)
    return outcome, False
