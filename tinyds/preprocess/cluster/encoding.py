"""The task that encodes a group of inputs. Its tokens go to the workspace, and only their counts to the client."""

import array
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydantic import BaseModel

from tinyds.core.allow import Refusal
from tinyds.preprocess.cluster.worker import Parcel, Recorder
from tinyds.preprocess.documents import Cursor, Document, InputGroup
from tinyds.preprocess.encoders.base import Encoder
from tinyds.preprocess.encoders.chat import Chat, ConversationEncoder, by_split
from tinyds.preprocess.encoders.fast import FastEncoderDiffers
from tinyds.preprocess.folder import StagingState
from tinyds.preprocess.pipeline import PART, SPLITS, Check, Stage
from tinyds.preprocess.stages import FROM_CURATION
from tinyds.preprocess.stages.check_ids import IdCheck
from tinyds.preprocess.stages.check_repeats import repeat_key
from tinyds.preprocess.stages.curate import Curate
from tinyds.preprocess.stages.holdout import Holdout, memory_that_holds_out
from tinyds.preprocess.workers import Worksite
from tinyds.preprocess.writer import batches_of

# A conversation or a pair, and the runs of tokens that it became. Those of each split lie one after another.
ITEM = np.dtype([("split", "<i8"), ("length", "<i8"), ("is_rendered", "<i8"), ("runs", "<i8")])


class EncodingOrders(NamedTuple):
    """What the client has settled for the whole corpus."""

    encoder: Encoder[Any]
    state: StagingState  # with nothing counted yet
    prepared: dict[type[Stage], Any]


class EncodingTask(NamedTuple):
    name: str
    orders: Parcel
    group: InputGroup
    documents: range  # its numbers in the scan
    held_out_keys: list[int]  # of its documents that the default validation split takes

    @property
    def size(self) -> int:
        return self.group.size


class GroupEncoding(BaseModel):
    cursor: Cursor
    state: StagingState
    notes: dict[str, str]
    refusals: list[Refusal]
    counted_documents: int  # among which copies were looked for
    needs_template: bool


def encode_group(site: Worksite, task: EncodingTask) -> GroupEncoding:
    orders: EncodingOrders = task.orders.opened()
    encoder, recorder = orders.encoder, site.pipeline.observer
    assert isinstance(recorder, Recorder)
    recorder.clear()
    encoder.report_to(recorder)

    prepared = dict(orders.prepared)
    if Curate in prepared:
        prepared[Curate] = prepared[Curate]._replace(first=task.documents.start, end=task.documents.stop)
    pipeline = site.pipeline.followed_by(FROM_CURATION, prepared)
    context = pipeline.new_context()
    context.cursor.stages[Holdout.__name__] = memory_that_holds_out(task.held_out_keys)
    parts = _PartList(context, encoder.given_vocabulary)
    documents = pipeline.documents_of(task.group, context, [IdCheck(context, encoder.given_vocabulary), parts])

    state = orders.state.model_copy(deep=True)
    batches = batches_of(encoder.items(documents), encoder)
    if isinstance(encoder, ConversationEncoder):
        tokens = _conversations_apart(encoder, batches, state, site, task.name)
    else:
        tokens = (each for batch in encoder.encode(batches, state) for each in batch.tokens.items())
    try:
        _write(tokens, encoder.dtype, state, site, task.name)
    except FastEncoderDiffers:
        state.try_fast = False

    site.workspace.save(f"{task.name}.parts", np.frombuffer(parts.rows, PART))
    site.workspace.save(f"{task.name}.hashes", context.copies.lowest_hashes())
    context.cursor.stages.clear()
    return GroupEncoding(
        cursor=context.cursor,
        state=state,
        notes=recorder.notes,
        refusals=recorder.refusals,
        counted_documents=context.copies.documents,
        needs_template=isinstance(encoder, ConversationEncoder) and encoder.needs_template,
    )


def _write(
    tokens: Iterable[tuple[str, np.ndarray]], dtype: str, state: StagingState, site: Worksite, name: str
) -> None:
    with contextlib.ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for split, ids in tokens:
            if split not in files:
                files[split] = stack.enter_context(site.workspace.writing(f"{name}.{split}.tokens"))
            files[split].write(ids.astype(np.dtype(dtype).newbyteorder("<")).data)
            state.splits[split].tokens += len(ids)


def _conversations_apart(
    encoder: ConversationEncoder, batches: Iterable[list[Chat]], state: StagingState, site: Worksite, name: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each conversation's tokens, with no padding, and list them for the client to arrange in blocks."""
    encoder.begin(state)
    items, run_lengths = array.array("q"), array.array("q")
    for batch in batches:
        usable = {
            id(each.chat): each for split, chats in by_split(batch).items() for each in encoder.usable(chats, split)
        }
        for chat in batch:
            encoded = usable.get(id(chat))
            runs = encoded.sequences if encoded else []
            items.extend(
                (SPLITS.index(chat.split), len(chat.content), bool(encoded and encoded.is_rendered), len(runs))
            )
            run_lengths.extend(map(len, runs))
            for run in runs:
                yield chat.split, run
    site.workspace.save(f"{name}.items", np.frombuffer(items, ITEM))
    site.workspace.save(f"{name}.runs", np.frombuffer(run_lengths, np.int64))


class _PartList(Check):
    """Lists what is read, for the client's checks, which need the whole corpus."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rows = array.array("Q")

    def see(self, document: Document) -> None:
        content = document.content
        row = (self.context.cursor.input, repeat_key(document), len(content), document.last, isinstance(content, str))
        self.rows.extend(row)
