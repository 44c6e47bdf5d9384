"""Runs one prep, from settings to a finished folder."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.core.errors import explained
from tinyds.core.observer import Observer
from tinyds.data.manifest import TOKENIZER, ChatManifest, Manifest, Split
from tinyds.preprocess.chat import writing as chat_writing
from tinyds.preprocess.checks.excerpt import excerpt
from tinyds.preprocess.corpus import DocumentStream
from tinyds.preprocess.cursor import Cursors
from tinyds.preprocess.documents import ReadContext
from tinyds.preprocess.encoder import Encoder, FastEncoderDiffers
from tinyds.preprocess.folder import OutputFolder, StagingState
from tinyds.preprocess.identity import describe_job, fingerprint
from tinyds.preprocess.objects import ObjectSources
from tinyds.preprocess.segments import cut_into_segments
from tinyds.preprocess.settings import PrepSettings
from tinyds.preprocess.sources import InputFinder
from tinyds.preprocess.writing import write_shards
from tinyds.tokenization.chat.template import ChatTemplate, asked_template
from tinyds.tokenization.files import read_fields
from tinyds.tokenization.loading import load_vocabulary
from tinyds.tokenization.tokenizer import tokenizer_folder
from tinyds.tokenization.training import parse_request, train_vocabulary
from tinyds.tokenization.vocabulary import Vocabulary

# Rules 2 remove held-out documents, read Megatron's .idx, and leave outsized documents out of a share.
RULES = 2


@dataclass(frozen=True)
class PrepResult:
    folder: Path
    manifest: Manifest
    skipped: dict[str, int]
    excerpt: str  # the start of the training split, decoded from its shard
    already_done: bool = False


def pack(settings: PrepSettings, objects: ObjectSources, observer: Observer) -> PrepResult:
    """Pack the sources into `settings.out`, unless it already holds the result of this very job."""
    folder = OutputFolder(settings.out.expanduser())
    with _explaining_failures(folder, observer), _thread_limit(settings.workers):
        finder = InputFinder(settings, objects, observer)
        inputs = finder.find()
        request = parse_request(settings.tokenizer_name)
        vocabulary = None if request else load_vocabulary(settings.tokenizer_name, observer.note)
        template = asked_template(settings.chat_template)
        if settings.chat and vocabulary:
            settings = _within_the_models_context(settings, observer)
        own_template = vocabulary.chat_template if vocabulary else None
        job = describe_job(settings, inputs, vocabulary, template or own_template)
        with folder.locked():
            finished = folder.finished(job, settings.overwrite)
            if finished:
                manifest, record = finished
                return PrepResult(
                    folder.path, manifest, record.skipped, excerpt(folder.path, manifest), already_done=True
                )
            for doubt in finder.doubts:
                observer.guard.refuse(*doubt)
            documents = DocumentStream(inputs, settings, observer, vocabulary if settings.tokenizer else None)
            if request:
                vocabulary = train_vocabulary(request, documents.training_text(), observer)
            assert vocabulary
            if settings.parse_special_tokens:
                vocabulary.parse_special_tokens()
            staging = _Staging(folder, {**job, "tokenizer": vocabulary.digest}, documents, observer)
            if settings.chat:
                manifest, skipped = _pack_chats(documents, vocabulary, template, settings, staging, observer)
            else:
                manifest, skipped = _pack_text(documents, vocabulary, settings, staging, observer)
            folder.publish(manifest, job, skipped)
            return PrepResult(folder.path, manifest, skipped, excerpt(folder.path, manifest))


def _within_the_models_context(settings: PrepSettings, observer: Observer) -> PrepSettings:
    """Lower the default block size to the context of a model that lies beside the tokenizer.

    Training cuts plain text to any length, but takes a block of conversations whole.
    """
    if "block_size" in settings.model_fields_set or Path(settings.tokenizer_name).expanduser().is_file():
        return settings
    config = read_fields(tokenizer_folder(settings.tokenizer_name) / "config.json")
    context = config.get("max_position_embeddings") or config.get("n_positions")
    if not isinstance(context, int) or not 0 < context < settings.block_size:
        return settings
    observer.note(f"the blocks hold {context:,} tokens, which is the context of {settings.tokenizer_name}.")
    return settings.model_copy(update={"block_size": context})


@dataclass(frozen=True)
class _Staging:
    """Where a job writes its shards, and how it takes up an interrupted run of itself."""

    folder: OutputFolder
    job: dict[str, str]
    documents: DocumentStream
    observer: Observer

    def empty_state(self, try_fast: bool = True) -> StagingState:
        self.folder.start_afresh()
        splits = {name: Split(documents=0, tokens=0, bytes=0, shards=[]) for name in self.documents.split_names}
        state = StagingState(job=self.job, rules=RULES, try_fast=try_fast, splits=splits)
        state.allowed = self.observer.guard.lifted  # one set, so that the state is saved with each name that is added
        return state

    def written(self, write: Callable[[StagingState], None], dtype: str) -> StagingState:
        """Write the shards, going on from an interrupted run unless its rules give other documents than today's."""
        state = self._state_so_far(dtype)
        if state.rules == RULES:
            write(state)
            return state
        state.cursor = None  # only a pass over all the input shows whether the rules differ on it
        if not self.documents.is_mended:
            write(state)
        if self.documents.is_mended:
            self.observer.note(
                "starting again: the interrupted prep was an earlier release's, whose rules differ here."
            )
            state = self.empty_state()
            write(state)
        return state

    def _state_so_far(self, dtype: str) -> StagingState:
        saved = self.folder.saved_state(self.job, dtype)
        if saved:
            self.observer.note(f"resuming after {sum(split.tokens for split in saved.splits.values()):,} tokens.")
            self.observer.guard.lifted |= saved.allowed
            saved.allowed = self.observer.guard.lifted
        elif self.folder.can_resume():
            self.observer.note(
                "starting again: the interrupted prep had other input or settings, or its shards are damaged."
            )
        return saved or self.empty_state()

    def finish(self, state: StagingState, vocabulary: Vocabulary) -> dict[str, Any]:
        """Save the tokenizer, and return the manifest's fields that it and the shards decide."""
        vocabulary.save(self.folder.staging / TOKENIZER)
        splits = {name: split for name, split in state.splits.items() if split.tokens}
        for split in splits.values():
            split.documents = max(1, split.documents)  # ids with no EOS are one document
        return {
            "vocab_size": vocabulary.size,
            "bos_id": vocabulary.bos_id,
            "eos_id": vocabulary.eos_id,
            "fingerprint": fingerprint(splits, vocabulary),
            "splits": splits,
            "removed": self.documents.removed,
            "allowed": sorted(state.allowed),
        }


def _pack_text(
    documents: DocumentStream, vocabulary: Vocabulary, settings: PrepSettings, staging: _Staging, observer: Observer
) -> tuple[Manifest, dict[str, int]]:
    """Stage the shards and the tokenizer. Returns the manifest, and the count of what was skipped."""

    def write(state: StagingState) -> None:
        cursors = Cursors(state.cursor)
        stream = cut_into_segments(documents.parts(vocabulary, cursors), vocabulary, observer)
        encoder = Encoder(vocabulary, observer.note, state.try_fast)
        write_shards(stream, encoder, vocabulary, settings.block_size, staging.folder, state, cursors)

    try:
        state = staging.written(write, vocabulary.dtype)
    except FastEncoderDiffers:
        observer.note("fastokens and `tokenizers` differ on this text, so all of it is encoded by `tokenizers`.")
        state = staging.empty_state(try_fast=False)
        write(state)
    manifest = Manifest(block_size=settings.block_size, dtype=vocabulary.dtype, **staging.finish(state, vocabulary))
    return manifest, documents.skipped


def _pack_chats(
    documents: DocumentStream,
    vocabulary: Vocabulary,
    template: ChatTemplate | None,
    settings: PrepSettings,
    staging: _Staging,
    observer: Observer,
) -> tuple[Manifest, dict[str, int]]:
    """Stage the shards of conversations, and the tokenizer with its template. Returns what `_pack_text` does."""
    writer = chat_writing.ChatWriter(vocabulary, template, ReadContext(settings, observer, vocabulary.size))

    def write(state: StagingState) -> None:
        writer.write(documents.parts(vocabulary, Cursors()), staging.folder, state)

    state = staging.written(write, chat_writing.DTYPE)
    manifest = ChatManifest(
        block_size=settings.block_size,
        dtype=chat_writing.DTYPE,
        end_of_turn_ids=writer.end_of_turn_ids(),
        **staging.finish(state, writer.vocabulary),
    )
    return manifest, dict(Counter(documents.skipped) + Counter(state.skipped))


@contextmanager
def _thread_limit(workers: int | None) -> Iterator[None]:
    """Set the encoders' thread count. They read it from the environment, when a process first uses them."""
    before = os.environ.get("RAYON_NUM_THREADS")
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("RAYON_NUM_THREADS", None)
        else:
            os.environ["RAYON_NUM_THREADS"] = before


@contextmanager
def _explaining_failures(folder: OutputFolder, observer: Observer) -> Iterator[None]:
    """Say what is kept after Ctrl-C or a full disk, and turn other file errors into messages."""
    try:
        yield
    except KeyboardInterrupt:
        if folder.can_resume():
            observer.note("interrupted. The finished shards are kept: run the same command to carry on from them.")
        raise
    except OSError as error:
        raise explained(error) from error
