"""Shows prep's progress (a bar on a terminal, plain lines in a log) and then its summary."""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from tokenizers import Tokenizer

from tinyds.core.allow import Guard
from tinyds.core.console import console, printable, say, show_facts, show_table, warn
from tinyds.core.files import inside
from tinyds.core.formatting import counted, duration, size
from tinyds.core.options import option
from tinyds.data.manifest import BUILT_IN_REASONS, TOKENIZER, ChatManifest, Manifest, PairManifest
from tinyds.preprocess.curation.copy_counter import CopyCounter
from tinyds.preprocess.job import PrepResult
from tinyds.storage.mirror import fetch_file
from tinyds.storage.urls import url_of
from tinyds.tokenization.byte_level import without_cut_characters
from tinyds.tokenization.chat.marks import SCORED_MARKS, SIDES, decoded_conversations, with_scored_text_marked

_SECONDS_BETWEEN_LINES = 10
_EXCERPT_CHARACTERS = 300


class PackingProgress:
    """The observer that a packing job reports to."""

    def __init__(self, bar: Progress, allow: Iterable[str]) -> None:
        self.guard = Guard(allow, self.warn)
        self._bar = bar
        self._task = bar.add_task("", visible=False)
        self._notes: set[str] = set()
        self._last_line = time.monotonic()

    def stage(self, label: str, total_bytes: int | None = None) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(printable(label), total=total_bytes)
        if self._bar.disable:
            self._bar.console.print(printable(f"{label} {size(total_bytes)}" if total_bytes else label))

    def advance(self, n_bytes: int) -> None:
        self._bar.advance(self._task, n_bytes)
        if self._bar.disable and time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            (task,) = self._bar.tasks
            share = f" ({task.percentage:.0f}%)" if task.total else ""
            left = f", {duration(task.time_remaining)} left" if task.time_remaining else ""
            self._bar.console.print(printable(f"{task.description}: {size(task.completed)} read{share}{left}"))

    def note(self, text: str, topic: str | None = None) -> None:
        if (topic or text) not in self._notes:
            self._notes.add(topic or text)
            say(f"note: {text}")

    def warn(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            warn(text)


@contextmanager
def packing_progress(allow: Iterable[str], on_stderr: bool = False) -> Iterator[PackingProgress]:
    """`on_stderr` is for a command whose result goes to standard output."""
    screen = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True) if on_stderr else console
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
    )
    interactive = screen.is_terminal or screen.is_jupyter
    # The bar prints standard error above itself, unless that goes to a file.
    bar = Progress(
        *columns, console=screen, transient=True, disable=not interactive, redirect_stderr=sys.stderr.isatty()
    )
    if bar.disable:  # stopping a disabled bar would print an empty line
        yield PackingProgress(bar, allow)
    else:
        with bar:
            yield PackingProgress(bar, allow)


def show_summary(headline: str, result: PrepResult, tokenizer: str) -> None:
    manifest = result.manifest
    say(headline, style="bold")
    if isinstance(manifest, ChatManifest):
        _show_chat_splits(manifest)
    else:
        _show_text_splits(manifest)
    show_facts(
        [
            ("tokenizer", f"{tokenizer}, {manifest.vocab_size:,} ids, stored as {manifest.dtype}"),
            ("skipped", ", ".join(counted(n, kind) for kind, n in result.skipped.items()) or "nothing"),
            *removed_and_allowed(manifest.removed, manifest.allowed),
            *([("copies", _share_of_copies(result.copies))] if result.copies and result.copies.documents else []),
            *((label, text.replace("\n", "\\n")) for label, text in _excerpts(result.folder, manifest).items()),
        ]
    )
    if isinstance(manifest, ChatManifest):
        verb = "compare" if isinstance(manifest, PairManifest) else "write"
        say(f"The model is trained to {verb} what stands between {' and '.join(SCORED_MARKS)}.")


def removed_and_allowed(removed: dict[str, int], allowed: list[str]) -> list[tuple[str, str]]:
    """Return a line for each kind of document that prep removed, and one for the refusals that were lifted."""
    facts = [("removed", f"{counted(n, 'document')} {why_removed(reason)}") for reason, n in removed.items()]
    if allowed:
        facts.append(("allowed", ", ".join(allowed)))
    return facts


def why_removed(reason: str) -> str:
    return BUILT_IN_REASONS.get(reason, f"by the filter {reason}")


def _share_of_copies(counter: CopyCounter) -> str:
    copies, documents = counter.copies, counter.documents
    if not counter.is_exact and copies < 0.005 * documents:  # which the estimate cannot tell from none
        return f"under 0.5% of {documents:,} documents are exact duplicates"
    if not copies:
        return "no document is an exact duplicate"
    amount = f"{copies / documents:.1%} of the documents ({copies:,} of {documents:,})"
    if not counter.is_exact:
        amount = f"about {copies / documents:.1%} of {documents:,} documents"
    return f"{amount} are exact duplicates of earlier ones. To remove them, add {option('dedup', 'exact')}"


def _show_text_splits(manifest: Manifest) -> None:
    rows = (
        (
            name,
            f"{split.documents:,}",
            f"{split.tokens:,}",
            f"{split.tokens // manifest.block_size:,}",
            size(split.bytes),
            f"{split.bytes / split.tokens:.2f}",
        )
        for name, split in manifest.splits.items()
    )
    show_table(("split", "documents", "tokens", f"blocks of {manifest.block_size}", "text", "bytes per token"), rows)


def _show_chat_splits(manifest: ChatManifest) -> None:
    rows = (
        (
            name,
            f"{split.documents:,}",
            f"{split.tokens:,}",
            f"{math.ceil(split.tokens / manifest.block_size):,}",
            f"{split.scored_tokens:,} ({split.scored_tokens / split.tokens:.0%})",
            f"{split.padding / split.tokens:.1%}",
        )
        for name, split in manifest.splits.items()
    )
    unit = "pairs" if isinstance(manifest, PairManifest) else "conversations"
    show_table(("split", unit, "tokens", f"blocks of {manifest.block_size}", "scored", "padding"), rows)


def _excerpts(folder: Path, manifest: Manifest) -> dict[str, str]:
    """Read the first ids of the training split back from `folder`, and decode them with its own tokenizer."""
    path = inside(folder, manifest.splits["train"].shards[0].file)
    if not path.exists() and (url := url_of(path)):  # a cluster's workers wrote it
        path = fetch_file(url) or path
    shard = np.load(path, mmap_mode="r")
    tokenizer = Tokenizer.from_str((folder / TOKENIZER / "tokenizer.json").read_text(encoding="utf-8"))
    if not isinstance(manifest, ChatManifest):
        ids = without_cut_characters(shard[: 4 * _EXCERPT_CHARACTERS].tolist(), tokenizer)
        text = tokenizer.decode(ids, skip_special_tokens=False)
        return {"excerpt": text if len(text) <= _EXCERPT_CHARACTERS else f"{text[:_EXCERPT_CHARACTERS]}..."}

    labels = SIDES if isinstance(manifest, PairManifest) else ("excerpt",)
    texts = list(map(with_scored_text_marked, decoded_conversations(shard[: 4 * manifest.block_size], tokenizer)))
    documents = [texts[start : start + len(labels)] for start in range(0, len(texts), len(labels))]
    shortest = min(documents, key=lambda sides: sum(map(len, sides)))  # the first is the longest, and shows less
    ends = (text if len(text) <= _EXCERPT_CHARACTERS else f"...{text[-_EXCERPT_CHARACTERS:]}" for text in shortest)
    return dict(zip(labels, ends, strict=True))
