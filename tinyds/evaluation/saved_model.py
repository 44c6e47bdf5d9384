"""Scores a saved model, ours or anybody's, with the code that scores a model during training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinyds.config.batch import MICRO_BATCH_TOKENS
from tinyds.config.schema import DataSettings
from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.data.loader import Batcher
from tinyds.data.packed import Corpus, PackedFolder, document_start_id, sequence_length, tokenizer_of
from tinyds.data.tasks import encode_task, read_tasks
from tinyds.engines.runner import Inference, Runner
from tinyds.evaluation.loss import SMALL_BATCH_TOKENS, evaluate_split, score_tokens
from tinyds.evaluation.reference import reference_and_loss
from tinyds.evaluation.tasks import TaskScorer
from tinyds.kernels.attention import Attention
from tinyds.models.checks import check_models_tokenizer
from tinyds.models.config import ModelConfig, context_of
from tinyds.models.folder import SavedModel, open_model
from tinyds.models.language_model import LanguageModel
from tinyds.models.transforms import fuse_gelu
from tinyds.runs.locate import locate_model, run_of
from tinyds.runs.model_tokenizer import open_models_tokenizer
from tinyds.runtime.distributed import World
from tinyds.runtime.hardware import fast_matrix_products
from tinyds.storage.urls import location_of

_WITHOUT_THE_NEW_TOKENS = (
    "Its chat template added tokens, which a model gains when it is tuned. That run's evaluation at step 0 is the "
    "untuned model's."
)


def score_model(
    model: str | Path,
    data: str | Path | None,
    split: str | None,
    task_sources: Sequence[str],
    seq_len: int | None,
    best: bool,
    trust_remote_code: bool,
    guard: Guard,
    world: World,
) -> dict[str, Any]:
    """Score a model on tasks, on a split, or on both. With tasks, a split is scored only if it or data is named."""
    source = locate_model(model, best)
    tasks = read_tasks(task_sources)
    saved = open_model(source, trust_remote_code, guard)
    language_model = _ready(saved, world)
    traits = language_model.traits
    inference = Inference(Runner(language_model).to(world.device), world)
    batch_tokens = MICRO_BATCH_TOKENS if traits.head and world.device.type == "cuda" else SMALL_BATCH_TOKENS

    results: dict[str, Any] = {"model": location_of(source)}
    with fast_matrix_products(world.device, tf32=False):
        if data or split or not tasks:
            split = split or "validation"
            corpus, batcher = _data_to_score(
                source, saved.model.config, data, split, seq_len, batch_tokens, guard, world
            )
            if corpus.primary.has_pairs:
                results |= _score_pairs(language_model, source, corpus, split, batcher, trust_remote_code, guard, world)
            else:
                results |= evaluate_split(inference, corpus, split, batcher)
            results |= {"split": split, "seq_len": batcher.seq_len}
        if tasks:
            context = _task_context(saved, seq_len)
            tokenizer, _ = open_models_tokenizer(source)
            encoded = [encode_task(task, tokenizer, context, saved.model.config.vocab_size) for task in tasks]
            results["tasks"] = TaskScorer(inference, traits, "fp32", context, batch_tokens).results(encoded)
    return results


def losses_of_samples(
    model: str,
    windows: list[np.ndarray],
    seq_len: int,
    masked_folders: list[PackedFolder],
    trust_remote_code: bool,
    guard: Guard,
    world: World,
) -> list[float]:
    """Each sample's mean cross-entropy. `masked_folders` are the run's data, if its documents are masked."""
    saved = open_model(locate_model(model), trust_remote_code, guard)
    if (context := context_of(saved.model.config)) and seq_len > context:
        raise UserError(
            f"{model} takes {context:,} tokens, and these samples have {seq_len:,}. Name a later checkpoint."
        )
    inference = Inference(Runner(_ready(saved, world)).to(world.device), world)
    mask_after = mask_before = None
    if masked_folders:
        corpus = Corpus({location_of(folder.path): 1.0 for folder in masked_folders})
        mask_after, mask_before = corpus.primary.manifest.eos_id, document_start_id(corpus, tokenizer_of(corpus))
    batcher = Batcher(1, seq_len, mask_after, world.device, mask_before=mask_before)
    with fast_matrix_products(world.device, tf32=False):
        totals = [inference.run(score_tokens, batcher.collate([window]).to(world.device)) for window in windows]
    return [(nats / tokens.clamp(min=1)).item() for nats, tokens in totals]


def _ready(saved: SavedModel, world: World) -> LanguageModel:
    traits = saved.traits()
    fuse_gelu(saved.model)
    saved.model.move_attributes(world.device)
    attention = Attention(world.device, "fp32", compiled=False, sparse=traits.sparse_attention)
    return LanguageModel(saved.model, traits, attention)


def _score_pairs(
    model: LanguageModel,
    source: str,
    corpus: Corpus,
    split: str,
    batcher: Batcher,
    trust_remote_code: bool,
    guard: Guard,
    world: World,
) -> dict[str, Any]:
    place, reference, loss = reference_and_loss(source, corpus, trust_remote_code, guard)
    with_reference = LanguageModel(model.adapter, model.traits, model.attention, teacher=_ready(reference, world))
    inference = Inference(Runner(with_reference).to(world.device), world)
    return evaluate_split(inference, corpus, split, batcher, loss=loss) | {"reference": location_of(place)}


def _task_context(saved: SavedModel, seq_len: int | None) -> int | None:
    """The most tokens that a task's item may take."""
    limit = context_of(saved.model.config)
    if seq_len and limit and seq_len > limit:
        raise UserError(f"{option('seq_len')} {seq_len} is longer than the model's context of {limit:,}. Shorten it.")
    return seq_len or saved.context


def _data_to_score(
    source: str,
    config: ModelConfig,
    data: str | Path | None,
    split: str,
    seq_len: int | None,
    batch_tokens: int,
    guard: Guard,
    world: World,
) -> tuple[Corpus, Batcher]:
    """A run's model takes the run's data, sequence length and masking by default."""
    run = run_of(source)
    recorded = run.settings() if run else {}
    corpus = Corpus(str(data) if data else recorded.get("data.path", DataSettings().path))
    if not corpus.streams(split):
        raise corpus.primary.missing_split(split)
    tokenizer = tokenizer_of(corpus)
    for warning in corpus.warnings:
        console.warn(warning)
    check_models_tokenizer(source, corpus.primary, tokenizer, guard)
    if config.vocab_size < corpus.primary.manifest.vocab_size:
        way_out = _WITHOUT_THE_NEW_TOKENS if corpus.primary.is_chat else "Pack it with the model's tokenizer."
        raise UserError(f"{corpus.primary.path} has more token ids than {source}. {way_out}")
    asked = seq_len or recorded.get("data.seq_len")
    seq_len = sequence_length(asked, seq_len is not None, corpus, context_of(config))

    mask_after = corpus.primary.manifest.eos_id if recorded.get("data.mask_documents") else None
    mask_before = None if mask_after is None else document_start_id(corpus, tokenizer)
    rows = max(1, batch_tokens // seq_len)
    return corpus, Batcher(rows, seq_len, mask_after, world.device, world.rank, world.size, mask_before)
