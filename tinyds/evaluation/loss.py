"""The loss on a split of packed data. It is exact on any engine and any number of ranks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from tinyds.data.loader import Batcher, MicroBatch, StepBatch
from tinyds.data.packed import Corpus, TokenStream
from tinyds.engines.runner import Inference, ModelFunction
from tinyds.models.language_model import LanguageModel

SMALL_BATCH_TOKENS = 1024  # for a CPU, and for a model whose logits all exist at once
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


@dataclass(frozen=True)
class Score:
    nats: float = 0.0  # the summed loss
    tokens: int = 0
    bytes: float = 0.0  # of the text that those tokens stand for

    def results(self) -> dict[str, Any]:
        loss = self.nats / self.tokens
        return {
            "loss": loss,
            "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss),
            "bits_per_byte": self.nats / math.log(2) / max(1.0, self.bytes),
            "tokens": self.tokens,
        }


def evaluate_split(
    model: Inference, corpus: Corpus, split: str, batcher: Batcher, max_tokens: int | None = None
) -> dict[str, Any]:
    """Score a split, or `max_tokens` of it. Empty if no source has the split. Every rank must call this.

    A mixture's sources count as in training: by their weights, and the share of their tokens that is scored. Each
    one's own results are under `sources`.
    """
    streams = corpus.streams(split)
    if not streams:
        return {}
    tokens_per_source = max(1, max_tokens // len(streams)) if max_tokens else None
    scores = {name: _score(model, stream, batcher, tokens_per_source) for name, stream in streams.items()}
    if len(corpus.folders) == 1:
        return next(iter(scores.values())).results()
    weights = [
        corpus.weights[corpus.folders.index(stream.folder)] * (stream.scored_tokens / (len(stream) - 1))
        for stream in streams.values()
    ]
    sources = {name: score.results() for name, score in scores.items()}
    return _mixed(list(scores.values()), weights).results() | {"sources": sources}


def evaluate_stream(model: Inference, stream: TokenStream, batcher: Batcher, max_tokens: int | None) -> dict[str, Any]:
    """Score one folder's split, or `max_tokens` of it. Every rank must call this."""
    return _score(model, stream, batcher, max_tokens).results()


def batch_loss(model: Inference, loss: ModelFunction, batch: StepBatch) -> float:
    """The loss that a step would log for its batch, without training on it. Every rank must call this."""
    total = torch.stack([model.run(loss, micro_batch) for micro_batch in batch.micro_batches]).double().sum()
    return model.world.sum(total).item() / batch.divisor


def _mixed(scores: list[Score], weights: list[float]) -> Score:
    """The score of as many tokens, had they been drawn from the sources by these weights."""
    tokens = sum(score.tokens for score in scores)
    nats = n_bytes = 0.0
    for score, weight in zip(scores, weights, strict=True):
        scale = weight / sum(weights) * tokens / score.tokens
        nats += scale * score.nats
        n_bytes += scale * score.bytes
    return Score(nats, tokens, n_bytes)


def _score(model: Inference, stream: TokenStream, batcher: Batcher, max_tokens: int | None) -> Score:
    nats, tokens = _totals(model, batcher.covering(stream, max_tokens))
    # A part of a split is credited with the whole split's mean bytes per token.
    return Score(nats, tokens, stream.bytes * tokens / stream.scored_tokens)


def _totals(model: Inference, batches: Iterable[MicroBatch]) -> tuple[float, int]:
    """The summed cross-entropy of the batches of all ranks, and how many tokens it is over."""
    totals = torch.zeros(2, dtype=torch.float64, device=model.world.device)
    for batch in batches:
        totals += model.run(score_tokens, batch)
    nats, tokens = model.world.sum(totals).tolist()
    return nats, round(tokens)


def score_tokens(model: LanguageModel, batch: MicroBatch) -> torch.Tensor:
    """The summed cross-entropy of this rank's targets, and their count."""
    output = model(model.own_part(batch))
    return torch.stack([-output.logprobs().sum(dtype=torch.float64), output.scored_BT.sum(dtype=torch.float64)])
