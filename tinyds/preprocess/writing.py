"""The main pass: segments are batched, encoded, given their BOS and EOS, and written."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tinyds.data.manifest import Split
from tinyds.preprocess.cursor import Cursors
from tinyds.preprocess.encoder import Encoder
from tinyds.preprocess.folder import OutputFolder, StagingState
from tinyds.preprocess.segments import Segment
from tinyds.preprocess.shards import ShardWriter
from tinyds.tokenization.vocabulary import Vocabulary

BATCH_CHARACTERS = 1 << 21
BATCH_SEGMENTS = 1 << 14


def write_shards(
    segments: Iterable[Segment],
    encoder: Encoder,
    vocabulary: Vocabulary,
    block_size: int,
    folder: OutputFolder,
    state: StagingState,
    cursors: Cursors,
) -> None:
    """Encode and write the input from where `state` has got to, and save `state` after each finished shard."""
    writers = {
        name: ShardWriter(folder.staging, name, split, vocabulary.dtype, block_size)
        for name, split in state.splits.items()
    }
    for batch, encoded in _encoded(_unwritten_batches(cursors.counting(segments), state), encoder):
        streams: dict[str, list[np.ndarray]] = defaultdict(list)
        for segment in batch:
            streams[segment.split] += _ids_of(segment, encoded, vocabulary, state.splits[segment.split])
        finished_a_shard = False
        for name, arrays in streams.items():
            if writers[name].write(np.concatenate(arrays)):
                finished_a_shard = True
        state.batches += 1
        state.segments += len(batch)
        state.cursor = cursors.last_within(state.segments)
        if finished_a_shard:
            folder.save_state(state, writers.values())
    for writer in writers.values():
        writer.finish_shard()


def _unwritten_batches(segments: Iterable[Segment], state: StagingState) -> Iterator[list[Segment]]:
    """Batches depend on the input alone, so passing over those already written restores every reader's state."""
    if state.cursor:  # where the segments start
        return _batches(itertools.islice(segments, state.segments - state.cursor.segments, None))
    batches = _batches(segments)
    state.segments = sum(map(len, itertools.islice(batches, state.batches)))
    return batches


def _batches(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    batch = []
    length = 0
    for segment in segments:
        batch.append(segment)
        length += len(segment.content)
        if length >= BATCH_CHARACTERS or len(batch) == BATCH_SEGMENTS:
            yield batch
            batch = []
            length = 0
    if batch:
        yield batch


def _encoded(
    batches: Iterable[list[Segment]], encoder: Encoder
) -> Iterator[tuple[list[Segment], Iterator[np.ndarray]]]:
    """Yield each batch with the ids of its texts. One batch is encoded while this thread reads the next."""
    pending: deque[tuple[list[Segment], Future[list[np.ndarray]]]] = deque()
    with ThreadPoolExecutor(1) as background:
        for batch in itertools.chain(batches, [[]]):  # the empty batch pushes the last real one out
            texts = [segment.content for segment in batch if isinstance(segment.content, str)]
            pending.append((batch, background.submit(encoder.encode, texts)))
            if len(pending) == 2:
                ready, ids = pending.popleft()
                yield ready, iter(ids.result())


def _ids_of(segment: Segment, encoded: Iterator[np.ndarray], vocabulary: Vocabulary, totals: Split) -> list[np.ndarray]:
    """Return a segment's ids with any BOS and EOS, and add its documents and bytes to `totals`.

    A segment of text takes its ids from `encoded`. One that is token ids already has its own.
    """
    content = segment.content
    if isinstance(content, str):
        ids = next(encoded)[segment.overlap.n_ids :]
        arrays = [ids]
        totals.bytes += _utf8_length(content) - _utf8_length(segment.overlap.text)
        needs_bos = segment.first
        needs_eos = segment.last
        if vocabulary.parses_special_tokens and len(ids):  # the text may bring its own BOS and EOS
            totals.bytes -= _special_token_bytes(content[len(segment.overlap.text) :], ids, vocabulary)
            totals.documents += int(np.count_nonzero(ids == vocabulary.eos_id))
            needs_bos = needs_bos and ids[0] != vocabulary.bos_id
            needs_eos = needs_eos and ids[-1] != vocabulary.eos_id
        if needs_bos:
            arrays.insert(0, vocabulary.bos_ids)
    else:
        arrays = [content]
        totals.bytes += int(vocabulary.token_bytes[content].sum())
        totals.documents += int(np.count_nonzero(content == vocabulary.eos_id))
        needs_eos = segment.last and not segment.packed and content[-1] != vocabulary.eos_id
    if needs_eos:
        arrays.append(vocabulary.eos_ids)
        totals.documents += 1
    return arrays


def _special_token_bytes(text: str, ids: np.ndarray, vocabulary: Vocabulary) -> int:
    """The bytes of `text` that spell special tokens, and so are not counted as text."""
    without_bytes = set(ids[vocabulary.token_bytes[ids] == 0].tolist())
    names = [vocabulary.special_tokens[index] for index in without_bytes if index in vocabulary.special_tokens]
    return sum(text.count(name) * _utf8_length(name) for name in names)


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
