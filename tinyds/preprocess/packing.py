"""The main pass, which stages the shards and the tokenizer."""

from dataclasses import dataclass
from typing import Any

from tinyds.core.options import option
from tinyds.data.manifest import TOKENIZER, Manifest, fingerprint_of
from tinyds.preprocess.documents import Cursor, ReadContext
from tinyds.preprocess.encoders.base import Encoder
from tinyds.preprocess.encoders.chat import BlockTooSmall
from tinyds.preprocess.encoders.fast import FastEncoderDiffers
from tinyds.preprocess.folder import OutputFolder, StagingState
from tinyds.preprocess.pipeline import SPLITS, Check, Pipeline
from tinyds.preprocess.stages import CHECKS
from tinyds.preprocess.stages.holdout import Holdout
from tinyds.preprocess.writer import write_shards
from tinyds.tokenization.vocabulary import Vocabulary


@dataclass(frozen=True)
class Packing:
    """It takes up an interrupted run of the same job."""

    pipeline: Pipeline
    vocabulary: Vocabulary
    encoder: Encoder[Any]
    folder: OutputFolder
    job: dict[str, str]

    def run(self) -> tuple[Manifest, ReadContext]:
        """Returns the manifest, and the pass as it ended."""
        note = self.pipeline.observer.note
        state = self._state_so_far()
        while True:
            try:
                end = self._write(state)
            except FastEncoderDiffers:
                note("fastokens and `tokenizers` differ on this text, so all of it is encoded by `tokenizers`.")
                state = self._empty_state(try_fast=False)
            except BlockTooSmall as need:
                note(
                    f"starting again with blocks of {need.block_size:,} tokens, to fit {need.place}. To skip such long "
                    f"records and train in less memory, state a {option('block_size')}."
                )
                state = self._empty_state(block_size=need.block_size)
            else:
                if not state.is_unconfirmed or self._is_plain_text_as_read(end.cursor):
                    end.cursor.skipped += state.skipped
                    return self._manifest(state, end.cursor), end
                note("starting again: the interrupted prep was an earlier release's, whose rules differ here.")
                state = self._empty_state()

    def _write(self, state: StagingState) -> ReadContext:
        """Write all that `state` lacks."""
        context = self.pipeline.begin_pass("Packing", self.pipeline.inputs, start=state.cursor)
        documents = self.pipeline.documents(context, self._checks(context))
        write_shards(documents, self.encoder, self.folder, state, context)
        return context

    def _checks(self, context: ReadContext) -> list[Check]:
        return [check(context, self.vocabulary) for check in CHECKS if check.is_wanted(context.settings)]

    def _is_plain_text_as_read(self, end: Cursor) -> bool:
        """Whether the input is one that every release packs alike: see `migrations.upgrade_staging_state`."""
        is_plain_text = not self.pipeline.settings.packs_conversations and "ids" not in end.seen
        return is_plain_text and not end.removed and not self.pipeline.prepared[Holdout].spares_outsized

    def _state_so_far(self) -> StagingState:
        observer = self.pipeline.observer
        saved = self.folder.saved_state(self.job, self.encoder.dtype)
        if saved:
            observer.note(f"resuming after {sum(split.tokens for split in saved.splits.values()):,} tokens.")
            observer.guard.lifted |= saved.allowed
            saved.allowed = observer.guard.lifted
            saved.block_size = saved.block_size or self.pipeline.settings.block_size
            return saved
        if self.folder.can_resume():
            observer.note(
                "starting again: the interrupted prep had other input or settings, or its shards are damaged."
            )
        return self._empty_state()

    def _empty_state(self, try_fast: bool = True, block_size: int | None = None) -> StagingState:
        self.folder.start_afresh()
        splits = {name: self.encoder.split_class(documents=0, tokens=0, bytes=0, shards=[]) for name in SPLITS}
        block_size = block_size or self.pipeline.settings.block_size
        state = StagingState(job=self.job, try_fast=try_fast, block_size=block_size, splits=splits)
        state.allowed = self.pipeline.observer.guard.lifted  # one set, so that the state is saved with each new name
        return state

    def _manifest(self, state: StagingState, end: Cursor) -> Manifest:
        vocabulary = self.encoder.vocabulary
        vocabulary.save(self.folder.staging / TOKENIZER)
        splits = {name: split for name, split in state.splits.items() if split.tokens}
        for split in splits.values():
            split.documents = max(1, split.documents)  # ids with no EOS are one document
        manifest = self.encoder.manifest(
            block_size=state.block_size,
            dtype=self.encoder.dtype,
            vocab_size=vocabulary.size,
            bos_id=vocabulary.bos_id,
            eos_id=vocabulary.eos_id,
            fingerprint=fingerprint_of(splits, vocabulary.size, vocabulary.bos_id, vocabulary.eos_id),
            splits=splits,
            removed=end.removed,
        )
        manifest.allowed = sorted(state.allowed)  # last, as the encoder may only now have needed a name
        return manifest
