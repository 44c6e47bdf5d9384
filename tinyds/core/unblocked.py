"""Keeps a terminal or a pipe that takes nothing, such as an unread `less`, from holding training up."""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

_PATIENCE_SECONDS = 0.5  # for a write, after which output is queued
_MOST_WRITES_QUEUED = 100_000  # older ones are dropped


class _Writer:
    """Writes in a thread of its own, in the order in which it was asked."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[TextIO, str]] = collections.deque(maxlen=_MOST_WRITES_QUEUED)
        self._changed = threading.Condition()
        self._is_busy = False
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="tinyds-output", daemon=True)
        self._thread.start()

    def write(self, stream: TextIO, text: str) -> None:
        """Wait until the text is out, so that a sudden exit loses none of it, unless the output is blocked."""
        if not self._thread.is_alive():  # a library's logger has kept the stream, or this process is a fork
            stream.write(text)
            return
        with self._changed:
            was_blocked = self._is_busy
            self._is_busy = True
            self._queue.append((stream, text))
            self._changed.notify_all()
            if not was_blocked:
                self._changed.wait_for(lambda: not self._is_busy, _PATIENCE_SECONDS)

    def close(self) -> None:
        """Wait for the reader to take the rest."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._is_busy = bool(self._queue)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue or self._is_closed)
                if not self._queue:
                    return
                stream, text = self._queue.popleft()
            try:
                stream.write(text)
                stream.flush()
            except OSError:  # the pipe is closed, or the terminal has hung up
                discard_output(stream)


class _Stream:
    def __init__(self, stream: TextIO, writer: _Writer) -> None:
        self._stream = stream
        self._writer = writer

    def write(self, text: str) -> int:
        text.encode(self._stream.encoding, self._stream.errors or "strict")  # so that the caller gets this error
        self._writer.write(self._stream, text)
        return len(text)

    def flush(self) -> None:
        """Each write is flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def discard_output(stream: TextIO) -> None:
    """Send whatever is written to a stream from now on nowhere."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


@contextlib.contextmanager
def unblocked_output() -> Iterator[None]:
    """Make writes to standard output and error wait for no reader. A notebook's own streams are left alone."""
    if (sys.stdout, sys.stderr) != (sys.__stdout__, sys.__stderr__) or not (sys.stdout and sys.stderr):
        yield
        return
    with contextlib.closing(_Writer()) as writer:
        output: Any = _Stream(sys.stdout, writer)
        errors: Any = _Stream(sys.stderr, writer)
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            yield
