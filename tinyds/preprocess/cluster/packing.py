"""The client's part in packing on a cluster. It handles a few numbers for each document, and no tokens."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tinyds.data.manifest import EXAMPLES_KEPT, digest
from tinyds.preprocess.cluster.encoding import EncodingOrders, EncodingTask, GroupEncoding, encode_group
from tinyds.preprocess.cluster.shards import (
    ShardTask,
    TokenFile,
    blocks_of_conversations,
    cut_into_shards,
    files_of,
    write_shard,
)
from tinyds.preprocess.cluster.worker import Parcel, installed_version
from tinyds.preprocess.curation.scan import ScannedGroup
from tinyds.preprocess.documents import Cursor, ReadContext
from tinyds.preprocess.encoders.chat import ConversationEncoder, padding_token
from tinyds.preprocess.encoders.fast import FastEncoderDiffers
from tinyds.preprocess.folder import StagingState
from tinyds.preprocess.packing import Packing
from tinyds.preprocess.pipeline import SPLITS, Check, all_held_out
from tinyds.preprocess.stages.curate import Curate
from tinyds.preprocess.stages.holdout import Holdout, Router
from tinyds.preprocess.workers import Workers
from tinyds.preprocess.workspace import Workspace
from tinyds.preprocess.writer import batches_of


@dataclass(frozen=True)
class ClusterPacking(Packing):
    workers: Workers
    scanned: list[ScannedGroup]

    @property
    def _workspace(self) -> Workspace:
        return self.workers.site.workspace

    def _state_so_far(self) -> StagingState:
        """What is finished is in the workspace, where each task looks for its own result."""
        return self._empty_state()

    def _write(self, state: StagingState) -> ReadContext:
        encoder = self.encoder
        if isinstance(encoder, ConversationEncoder):
            encoder.begin(state)
            documents = self.pipeline.documents(self.pipeline.new_context(), checks=())
            seen = set().union(*(each.found.seen for each in self.scanned))
            encoder.settle(batches_of(encoder.items(documents), encoder), seen)

        context = self.pipeline.begin_pass("Packing", self.pipeline.inputs)
        tasks = list(self._encoding_tasks(state))
        files = self._encode(tasks, state, context)

        stretches: Iterable[tuple[str, range]] = [(name, range(each.tokens)) for name, each in state.splits.items()]
        if isinstance(encoder, ConversationEncoder):
            encoder.report(state)
            runs = (self._workspace.load(f"{task.name}.runs") for task in tasks)
            state.block_size = encoder.block_size_for(int(max(lengths.max(initial=0) for lengths in runs)))
            stretches = blocks_of_conversations(self._workspace, [task.name for task in tasks], encoder, state)

        self.pipeline.observer.stage("Writing shards")
        shard_tasks = self._shard_tasks(stretches, files, state, tasks[0].name)
        for task, shard in self.workers.map(write_shard, shard_tasks):
            state.splits[task.split].shards.append(shard)
            for name, final_name in files_of(task).items():
                self.folder.stage(self._workspace, name, final_name)
        return context

    def _encoding_tasks(self, state: StagingState) -> Iterator[EncodingTask]:
        prepared = self.pipeline.prepared.copy()
        for stage in prepared.keys() - {Curate, Holdout}:  # the workers prepare the others themselves
            del prepared[stage]
        orders = Parcel.of(EncodingOrders(self.encoder.for_a_worker(), state, prepared), self._workspace)
        version = digest([self.job, state.try_fast, installed_version()])[:8]
        router = Router(prepared[Holdout], memory={})
        for each in sorted(self.scanned, key=lambda each: SPLITS.index(each.group.split)):
            keys = self._held_out_keys(each, router) if each.group.split == "train" else []
            yield EncodingTask(f"{version}-{each.group.name}", orders, each.group, range(each.first, each.end), keys)

    def _held_out_keys(self, scanned: ScannedGroup, router: Router) -> list[int]:
        keys = []
        for spill in scanned.spills:
            rows = self._workspace.load(f"{spill.name}.rows")
            if verdicts := self.pipeline.prepared.get(Curate):
                rows = rows[verdicts.codes()[spill.first : spill.first + spill.documents] == 0]
            keys += router.capped_keys_among(rows["routing_key"], rows["first_length"], rows["length"])
        return keys

    def _encode(
        self, tasks: list[EncodingTask], state: StagingState, context: ReadContext
    ) -> dict[str, list[TokenFile]]:
        """Run the tasks, and add up what they count. Returns each split's files of tokens."""
        checks = self._checks(context)
        files: dict[str, list[TokenFile]] = {split: [] for split in SPLITS}
        parts_read = dict.fromkeys(self.pipeline.inputs, 0)
        training_documents = 0
        for task, result in zip(tasks, self.workers.each_group(encode_group, tasks, GroupEncoding), strict=True):
            if state.try_fast and not result.state.try_fast:
                raise FastEncoderDiffers
            for split, added in result.state.splits.items():
                if added.tokens:
                    start = state.splits[split].tokens
                    files[split].append(TokenFile(f"{task.name}.{split}.tokens", range(start, start + added.tokens)))
            self._add_up(task, result, state, context)
            parts_read[task.group.split] += self._check(task, checks)
            training_documents += result.state.splits["train"].tokens + result.state.skipped.total()

        for split, count in parts_read.items():
            if not count:
                raise self.pipeline.no_documents(split, context.cursor)
        if not training_documents:
            raise all_held_out()
        for check in checks:
            check.finish()
        return files

    def _add_up(self, task: EncodingTask, result: GroupEncoding, state: StagingState, context: ReadContext) -> None:
        for topic, text in result.notes.items():
            context.observer.note(text, topic)
        for refusal in result.refusals:
            context.refuse(*refusal)
        _add_cursor(context.cursor, result.cursor)
        context.copies.add_counted(result.counted_documents, self._workspace.load(f"{task.name}.hashes"))
        for name, added in result.state.splits.items():
            split = state.splits[name]
            for field in type(split).model_fields:
                setattr(split, field, getattr(split, field) + getattr(added, field))
        state.skipped += result.state.skipped
        state.ids_ending_answers |= result.state.ids_ending_answers
        state.ids_inside_answers |= result.state.ids_inside_answers
        if isinstance(self.encoder, ConversationEncoder):
            self.encoder.needs_template |= result.needs_template

    def _check(self, task: EncodingTask, checks: Sequence[Check]) -> int:
        """Show the checks each input that a task has read. Returns how many documents, or parts of them, that was."""
        parts = self._workspace.load(f"{task.name}.parts")
        for of_one_input in np.split(parts, np.flatnonzero(np.diff(parts["input"])) + 1) if len(parts) else ():
            item = self.pipeline.inputs[task.group.split][of_one_input["input"][0]]
            for check in checks:
                check.see_listed(item.name, of_one_input, partial(item.read, self.pipeline.new_context()))
                check.finish_input()
        return len(parts)

    def _shard_tasks(
        self,
        stretches: Iterable[tuple[str, range]],
        files: dict[str, list[TokenFile]],
        state: StagingState,
        prefix: str,
    ) -> Iterator[ShardTask]:
        padding = padding_token(self.vocabulary.eos_id)
        starts = {split: [file.span.start for file in of_split] for split, of_split in files.items()}
        for split, number, of_shard in cut_into_shards(stretches, state.block_size):
            name = f"{prefix}-shard-{split}-{number}"
            bounds = np.array([(each.start, each.stop) for each in of_shard], np.int64)
            self._workspace.save(f"{name}.stretches", bounds)
            of_tokens = bounds[bounds[:, 0] >= 0]
            first = bisect.bisect_right(starts[split], of_tokens[:, 0].min()) - 1
            after_last = bisect.bisect_left(starts[split], of_tokens[:, 1].max())
            yield ShardTask(name, split, number, self.encoder.dtype, padding, files[split][first:after_last])


def _add_cursor(total: Cursor, added: Cursor) -> None:
    total.skipped += added.skipped
    total.skipped_characters += added.skipped_characters
    total.removed += added.removed
    total.seen |= added.seen
    for reason, examples in added.examples.items():
        total.examples[reason] = [*total.examples.get(reason, []), *examples][:EXAMPLES_KEPT]
