"""How a job tells its caller what it is doing."""

from typing import Protocol

from tinyds.core.allow import Guard


class Observer(Protocol):
    guard: Guard  # for a sign that the result would not be what the user meant

    def stage(self, label: str, total_bytes: int | None = None) -> None:
        """A new stage begins. It will read `total_bytes` of input, where that is known."""

    def advance(self, n_bytes: int) -> None:
        """Another `n_bytes` of input have been read."""

    def note(self, text: str, topic: str | None = None) -> None:
        """Something the user should know. It may be repeated, and of those on one topic only the first is shown."""

    def warn(self, text: str) -> None:
        """A trouble that cannot make the result wrong. It may be repeated, as a note may."""
