"""Keeps a failing log from stopping a run."""

import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tinyds.core import console
from tinyds.core.errors import cause_of

Log = TypeVar("Log")


class GuardedLog(Generic[Log]):
    """A log whose first failure is a warning. It is then opened again for the next write."""

    def __init__(self, name: str, open_after: Callable[[int], Log], resumed_at: int) -> None:
        """`open_after` opens the log, and drops what it holds of the steps after the given one."""
        self._name = name
        self._open_after = open_after
        self._log: Any = None
        self._has_warned = False
        self.write(resumed_at, lambda log: None)

    def write(self, after_step: int, entry: Callable[[Log], None]) -> None:
        """Have `entry` write to the log, which holds the steps up to `after_step`."""
        try:
            if self._log is None:
                self._log = self._open_after(after_step)
            entry(self._log)
        except Exception as error:  # TensorBoard raises classes of its own
            if not self._has_warned:
                console.warn(
                    f"cannot log to {self._name}: {cause_of(error)}. Training goes on, with a gap in that log."
                )
            self._has_warned = True
            self.close()

    def close(self) -> None:
        if self._log is not None:
            with contextlib.suppress(Exception):
                self._log.close()
        self._log = None
