"""Runs one prep, from settings to a finished folder."""

import hashlib
import importlib.util
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from tinyds.core.allow import Refusal
from tinyds.core.errors import UserError, explained
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.data.manifest import FORMAT_VERSION, Manifest, digest, end_ids
from tinyds.preprocess.curation.copy_counter import CopyCounter
from tinyds.preprocess.curation.criteria import Criteria, load_criteria
from tinyds.preprocess.curation.scan import ScannedGroup, scan
from tinyds.preprocess.curation.verdicts import Judgement, judge
from tinyds.preprocess.documents import Input, ReadContext, groups_of
from tinyds.preprocess.encoders.base import Encoder
from tinyds.preprocess.encoders.chat import ConversationEncoder
from tinyds.preprocess.encoders.pairs import PairEncoder
from tinyds.preprocess.encoders.text import TextEncoder
from tinyds.preprocess.folder import OutputFolder
from tinyds.preprocess.packing import Packing
from tinyds.preprocess.pipeline import Pipeline, Stage
from tinyds.preprocess.readers.objects import ObjectSources
from tinyds.preprocess.settings import HELD_OUT, PrepSettings
from tinyds.preprocess.sources import InputFinder
from tinyds.preprocess.stages import BEFORE_CURATION, FROM_CURATION
from tinyds.preprocess.stages.curate import Curate
from tinyds.preprocess.workers import Workers, Worksite
from tinyds.preprocess.workspace import WORKSPACES, Workspace
from tinyds.storage.mirror import with_content
from tinyds.storage.stamps import recorded_etag
from tinyds.storage.urls import url_of
from tinyds.tokenization.chat.template import asked_template
from tinyds.tokenization.loading import load_vocabulary
from tinyds.tokenization.tokenizer import read_fields, tokenizer_folder
from tinyds.tokenization.training import parse_request, train_vocabulary
from tinyds.tokenization.vocabulary import Vocabulary

HASHED_UP_TO_BYTES = 256_000_000
# Folders have been packed with just these settings in their digest. Any other counts only once it leaves its default.
_ALWAYS_DIGESTED = {"block_size", *HELD_OUT, "text_column", "separator", "encoding", "limit", "skip_bad_records"}


@dataclass(frozen=True)
class PrepResult:
    folder: Path
    manifest: Manifest
    skipped: dict[str, int]
    copies: CopyCounter | None = None  # among the training documents, if they were counted
    already_done: bool = False


def pack(settings: PrepSettings, folder: OutputFolder, objects: ObjectSources, observer: Observer) -> PrepResult:
    """Pack the sources into `settings.out`, unless it already holds the result of this very job."""
    with _explaining_failures(folder, observer), _thread_limit(settings.workers):
        criteria = load_criteria(settings, observer)
        finder = InputFinder(settings, objects, observer)
        inputs = finder.find()
        if settings.scheduler:
            _check_for_a_cluster(inputs)
        request = parse_request(settings.tokenizer_name)
        vocabulary = None if request else load_vocabulary(settings.tokenizer_name, observer.note)
        template = asked_template(settings.chat_template)
        largest_block = _largest_block(settings) if settings.packs_conversations and vocabulary else settings.block_size
        if largest_block < settings.block_size:
            observer.note(
                f"the blocks hold {largest_block:,} tokens, which is the context of {settings.tokenizer_name}."
            )
            settings = settings.model_copy(update={"block_size": largest_block})
        own_template = vocabulary.chat_template if vocabulary else None
        job = describe_job(settings, inputs, vocabulary, template or own_template)
        if settings.packs_conversations:
            job["context"] = str(largest_block)
        if settings.curates:
            job["curation"] = criteria.version or uuid.uuid4().hex
        workspace = folder.workspace(digest(job)[:16])
        reader = Pipeline(inputs, settings, observer, vocabulary if settings.tokenizer else None)

        with folder.locked(), ExitStack() as connection:
            curation = _Curation(reader, criteria, workspace, finder.doubts, connection)
            if settings.curates and not criteria.version:  # only what such a filter does can tell if it has changed
                job["curation"] = curation.judgement.version
            earlier = None if settings.overwrite else folder.packed_by_earlier_rules(job)
            finished = None if earlier else folder.finished(job, settings.overwrite)
            if finished:
                manifest, record = finished
                workspace.delete()
                return PrepResult(folder.path, manifest, record.skipped, already_done=True)

            pipeline = curation.whole_pipeline()
            if request:
                vocabulary = train_vocabulary(request, pipeline.training_text(), observer)
            assert vocabulary
            if settings.parse_special_tokens:
                vocabulary.parse_special_tokens()
            encoder: Encoder[Any] = TextEncoder(vocabulary, observer)
            if settings.packs_conversations:
                kind = PairEncoder if settings.preferences else ConversationEncoder
                encoder = kind(vocabulary, template, ReadContext(settings, observer), largest_block)

            parts = (pipeline, vocabulary, encoder, folder, {**job, "tokenizer": vocabulary.digest})
            if settings.scheduler:
                from tinyds.preprocess.cluster.packing import ClusterPacking

                manifest, end = ClusterPacking(*parts, curation.workers, curation.scanned).run()
            else:
                manifest, end = Packing(*parts).run()
            if earlier and (earlier.fingerprint, end_ids(earlier)) != (manifest.fingerprint, end_ids(manifest)):
                raise UserError(
                    f"an earlier tinyds packed {folder.path}, and these conversations are now scored otherwise. Choose "
                    f"another {option('out')}, or pass {option('overwrite')} if no paused run needs that data."
                )
            folder.publish(manifest, job, end.cursor)
            workspace.delete()
            return PrepResult(folder.path, manifest, dict(end.cursor.skipped), end.copies)


@dataclass
class _Curation:
    """The work before packing. None is done until it is asked for, since the folder may be up to date."""

    reader: Pipeline  # with no stages
    criteria: Criteria
    workspace: Workspace
    doubts: list[Refusal]
    connection: ExitStack

    @cached_property
    def workers(self) -> Workers:
        for doubt in self.doubts:
            self.reader.observer.guard.refuse(*doubt)
        settings = self.reader.settings
        site = Worksite(self.reader.followed_by(BEFORE_CURATION), self.criteria, self.workspace)
        if settings.curates or settings.scheduler:
            self.workspace.open()
        if not settings.scheduler:
            return Workers(site)
        from tinyds.preprocess.cluster.client import connected

        return self.connection.enter_context(connected(site))

    @cached_property
    def scanned(self) -> list[ScannedGroup]:
        workers = self.workers
        self.reader.begin_pass("Scanning", self.reader.inputs)
        return scan(workers, groups_of(self.reader.inputs))

    @cached_property
    def judgement(self) -> Judgement:
        return judge(self.workers, self.scanned)

    def whole_pipeline(self) -> Pipeline:
        prepared: dict[type[Stage], Any] = {Curate: self.judgement.verdicts} if self.reader.settings.curates else {}
        return self.workers.site.pipeline.followed_by(FROM_CURATION, prepared)


def _check_for_a_cluster(inputs: dict[str, list[Input]]) -> None:
    if not importlib.util.find_spec("distributed"):
        raise UserError(f"{option('scheduler')} needs Dask. Run: pip install 'tinyds[cluster]'")
    others = [item.name for items in inputs.values() for item in items if item.size is None]
    if others:
        raise UserError(
            f"{option('scheduler')} shares files among the workers, and {others[0]} is not one. Save it as files, on "
            "a shared disk or in a bucket. For a Hub dataset, `hf download NAME --repo-type dataset` does that."
        )


def _largest_block(settings: PrepSettings) -> int:
    """The stated block size, or else the context of any model that lies beside the tokenizer.

    Training cuts plain text to any length, but takes a block of conversations whole.
    """
    if "block_size" in settings.model_fields_set or Path(settings.tokenizer_name).expanduser().is_file():
        return settings.block_size
    config = read_fields(tokenizer_folder(settings.tokenizer_name) / "config.json")
    config = config.get("text_config") or config  # of a model that also takes pictures
    context = config.get("max_position_embeddings") or config.get("n_positions")
    return context if isinstance(context, int) and context > 0 else settings.block_size


def describe_job(
    settings: PrepSettings, inputs: dict[str, list[Input]], vocabulary: Vocabulary | None, template: Any = None
) -> dict[str, str]:
    """Digest each thing that decides the output. `vocabulary` is None if it is yet to be trained.

    `template` is the chat template that will be used, which counts by its text and not by where it came from.

    The digests are stored in prep.json, so a change to how they are made would outdate every packed folder.
    """
    # A small corpus is known by its content, so a fresh checkout of it is no change. A large one would take too long.
    by_content = sum(item.size or 0 for items in inputs.values() for item in items) <= HASHED_UP_TO_BYTES
    # A held-out split that names a source is covered by the digest of the input.
    given_as_sources = [split for split in HELD_OUT if isinstance(getattr(settings, split), str)]
    left_out = {"sources", "out", "tokenizer", "workers", "scheduler", "overwrite", "allow", *given_as_sources}
    left_out |= {"filter", "decontaminate"}  # which count by their content
    options = settings.model_dump(include=_ALWAYS_DIGESTED, exclude=left_out)
    options |= settings.model_dump(exclude=left_out, exclude_defaults=True)
    if settings.packs_conversations:
        options["chat_template"] = template
    return {
        "input": digest({split: [_version(item, by_content) for item in items] for split, items in inputs.items()}),
        "tokenizer": digest(vocabulary.digest if vocabulary else settings.tokenizer_name),
        "settings": digest([FORMAT_VERSION, options]),
    }


def _version(item: Input, by_content: bool) -> list[Any]:
    if item.size is None:
        return [item.name, item.version]
    path = Path(item.name)
    if not by_content and (etag := recorded_etag(path) if url_of(path) else None):  # the same on every machine
        return [path.name, item.size, etag]
    if not by_content:
        return [path.name, item.size, path.stat().st_mtime_ns, path.stat().st_ctime_ns]
    with with_content(path).open("rb") as file:
        return [path.name, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()]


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
        elif (folder.path / WORKSPACES).exists():
            observer.note("interrupted. The work on the finished files is kept: run the same command to carry on.")
        raise
    except OSError as error:
        raise explained(error) from error
