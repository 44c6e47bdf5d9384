"""Lays the encoded tokens out in shards, as one machine's writer would, and has workers copy them there.

A split's files of tokens are thought of as joined end to end. A `range` is a stretch of that, and a negative one is so
much padding.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tinyds.core.errors import TinydsError
from tinyds.data.manifest import ChatSplit, Shard
from tinyds.data.shard_file import PAGE_CHECKSUMS, page_checksums
from tinyds.preprocess.cluster.encoding import ITEM
from tinyds.preprocess.encoders.base import Encoder
from tinyds.preprocess.encoders.chat import by_split, in_blocks
from tinyds.preprocess.folder import SHARDS_HASHED_WHOLE, StagingState, shard_name
from tinyds.preprocess.pipeline import SPLITS
from tinyds.preprocess.workers import Worksite
from tinyds.preprocess.workspace import Workspace
from tinyds.preprocess.writer import batches_of, shard_capacity, shard_header

_COPIED_AT_ONCE = 1 << 22  # tokens


class TokenFile(NamedTuple):
    name: str
    span: range


class ShardTask(NamedTuple):
    name: str  # in the workspace
    split: str
    number: int
    dtype: str
    padding: int  # the token
    files: list[TokenFile]


class _EncodedChat(NamedTuple):
    split: str
    content: range  # only its length matters, which decides where a batch ends
    is_rendered: bool
    runs: list[range]


def blocks_of_conversations(
    workspace: Workspace, groups: Iterable[str], encoder: Encoder[Any], state: StagingState
) -> Iterator[tuple[str, range]]:
    """Arrange the conversations as `ConversationEncoder.encode` does, and add the padding to `state`."""
    written = dict.fromkeys(SPLITS, 0)
    for batch in batches_of(_encoded_chats(workspace, groups), encoder):
        for name, chats in by_split(batch).items():
            split = state.splits[name]
            assert isinstance(split, ChatSplit)
            runs = [run for chat in sorted(chats, key=lambda chat: chat.is_rendered) for run in chat.runs]
            for stretch in in_blocks(runs, state.block_size, written[name], lambda length: range(-length, 0)):
                written[name] += len(stretch)
                if stretch.start < 0:
                    split.padding += len(stretch)
                    split.tokens += len(stretch)
                yield name, stretch


def _encoded_chats(workspace: Workspace, groups: Iterable[str]) -> Iterator[_EncodedChat]:
    ends = dict.fromkeys(SPLITS, 0)
    for group in groups:
        lengths = iter(workspace.load(f"{group}.runs").tolist())
        for number, length, is_rendered, n_runs in workspace.load(f"{group}.items").view(ITEM).tolist():
            split = SPLITS[number]
            runs = []
            for run_length in itertools.islice(lengths, n_runs):
                runs.append(range(ends[split], ends[split] + run_length))
                ends[split] += run_length
            yield _EncodedChat(split, range(length), is_rendered, runs)


def cut_into_shards(stretches: Iterable[tuple[str, range]], block_size: int) -> Iterator[tuple[str, int, list[range]]]:
    """Yield each shard's split, its number there, and its stretches."""
    numbers = dict.fromkeys(SPLITS, 0)
    rooms = dict.fromkeys(SPLITS, shard_capacity(0, block_size))
    filling: dict[str, list[range]] = {split: [] for split in SPLITS}
    for split, stretch in stretches:
        while stretch:
            part, stretch = stretch[: rooms[split]], stretch[rooms[split] :]
            filling[split].append(part)
            rooms[split] -= len(part)
            if not rooms[split]:
                yield split, numbers[split], filling[split]
                numbers[split] += 1
                rooms[split] = shard_capacity(numbers[split], block_size)
                filling[split] = []
    for split in SPLITS:
        if filling[split]:
            yield split, numbers[split], filling[split]


def write_shard(site: Worksite, task: ShardTask) -> tuple[ShardTask, Shard]:
    workspace = site.workspace
    shard = workspace.recorded(task.name, Shard)
    if shard and all(map(workspace.has, files_of(task))):
        return task, shard

    stretches = workspace.load(f"{task.name}.stretches")
    tokens = int(np.diff(stretches).sum())
    hashed = hashlib.sha256()
    shard_file, *pages_file = files_of(task)
    with workspace.writing(shard_file) as file:
        for content in itertools.chain([shard_header(task.dtype, tokens)], _tokens_in(stretches, task, workspace)):
            file.write(content)
            hashed.update(content)
    shard = Shard(file=shard_name(task.split, task.number), tokens=tokens, sha256=hashed.hexdigest())
    for name in pages_file:
        with workspace.writing(name) as file:
            file.write(page_checksums(workspace.path_of(shard_file), shard.sha256))
    workspace.record(task.name, shard)
    return task, shard


def files_of(task: ShardTask) -> dict[str, str]:
    """The names of the shard and of any page checksums: in the workspace, and in the packed folder."""
    final = Path(shard_name(task.split, task.number))
    suffixes = [final.suffix, PAGE_CHECKSUMS] if task.number >= SHARDS_HASHED_WHOLE else [final.suffix]
    return {task.name + suffix: final.with_suffix(suffix).name for suffix in suffixes}


def _tokens_in(stretches: np.ndarray, task: ShardTask, workspace: Workspace) -> Iterator[bytes]:
    dtype = np.dtype(task.dtype).newbyteorder("<")
    paths = [workspace.path_of(file.name) for file in task.files]
    starts = [file.span.start for file in task.files]
    for start, stop in stretches.tolist():
        if start < 0:
            yield np.full(stop - start, task.padding, dtype).tobytes()
        while 0 <= start < stop:
            number = int(np.searchsorted(starts, start, side="right")) - 1
            count = min(stop, task.files[number].span.stop, start + _COPIED_AT_ONCE) - start
            with paths[number].open("rb", buffering=0) as file:
                file.seek((start - starts[number]) * dtype.itemsize)
                content = file.read(count * dtype.itemsize)
            if len(content) != count * dtype.itemsize:
                raise TinydsError(f"{paths[number]} is cut short. Delete {workspace}, and run the same command again.")
            yield content
            start += count
