"""A program's own hooks into a run."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tinyds.core.errors import UserError
from tinyds.core.heartbeat import heartbeat

if TYPE_CHECKING:
    from torch import Tensor


_RUNS_OWN = re.compile(
    r"|step|train/(loss|learning_rate|grad_norm|skipped_steps|loss_scale|tokens_seen|zero_grad_fraction)"
    r"|eval/((full_|capped_)?loss|perplexity|bits_per_byte|tokens|rewards)(/.*)?|(perf|tasks|experts|grad_norm|weight_norm)/.*"
)


@dataclass
class Event:
    """A logged step or an evaluation. `metrics` are by their tags in TensorBoard, such as train/loss."""

    step: int
    metrics: Mapping[str, float]
    stop_requested: bool = False
    logged: dict[str, float] = field(default_factory=dict, repr=False)
    _gather_weights: Callable[[], "dict[str, Tensor]"] | None = field(default=None, repr=False)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Log figures of your own at this step, by their tags, wherever the run's go."""
        for tag, value in metrics.items():
            if not isinstance(tag, str) or tag in self.metrics or _RUNS_OWN.fullmatch(tag):
                raise UserError(f"a callback cannot log under {tag!r}. Give a tag of your own, such as mine/accuracy.")
            self.logged[tag] = float(value)

    def weights(self) -> "dict[str, Tensor]":
        """A copy of the whole model's state dict, in fp32 on the CPU, with any LoRA merged. Any engine has this."""
        if self._gather_weights is None:
            raise UserError("an event has the weights only during the call that it is given to.")
        return self._gather_weights()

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

    def call(
        self, method: str, step: int, metrics: Mapping[str, float], gather_weights: Callable[[], "dict[str, Tensor]"]
    ) -> dict[str, float]:
        """Returns what the callbacks have logged."""
        logged: dict[str, float] = {}
        for callback in self._callbacks:
            event = Event(step, dict(metrics), logged=logged, _gather_weights=gather_weights)
            try:
                # An evaluation of the user's own may take any time, and show no progress.
                with heartbeat.grace_period("in a callback") if method == "on_evaluation" else contextlib.nullcontext():
                    getattr(callback, method)(event)
            except Exception as error:
                self._error = self._error or error
                event.stop()
            event._gather_weights = None  # the other ranks will have gone on
            self.want_to_stop |= event.stop_requested
        return logged

    def raise_any_error(self) -> None:
        if self._error:
            raise self._error
