"""A program's own hooks into a run."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tinyds.core.errors import UserError
from tinyds.core.heartbeat import heartbeat


@dataclass
class Event:
    """A logged step or an evaluation. `metrics` are by their tags in TensorBoard, such as train/loss."""

    step: int
    metrics: Mapping[str, float]
    stop_requested: bool = False

    def stop(self) -> None:
        """Ask all ranks to save and pause after this step."""
        self.stop_requested = True


class Callback:
    """Override either method. They are called on the first rank only, with figures that cover all the ranks."""

    def on_step(self, event: Event) -> None:
        """Called after each logged step."""

    def on_evaluation(self, event: Event) -> None:
        """Called after each evaluation."""


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise UserError(f"`callbacks` takes instances of subclasses of tinyds.Callback, not {callback!r}.")
    return listed


class Callbacks:
    """Calls a run's callbacks. If one raises, the run is saved before the exception goes on."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._error: Exception | None = None
        self.any = bool(callbacks)
        self.want_to_stop = False

    def call(self, method: str, step: int, metrics: Mapping[str, float]) -> None:
        for callback in self._callbacks:
            event = Event(step, dict(metrics))
            try:
                # An evaluation of the user's own may take any time, and show no progress.
                with heartbeat.grace_period("in a callback") if method == "on_evaluation" else contextlib.nullcontext():
                    getattr(callback, method)(event)
            except Exception as error:
                self._error = self._error or error
                event.stop()
            self.want_to_stop |= event.stop_requested

    def raise_any_error(self) -> None:
        if self._error:
            raise self._error
