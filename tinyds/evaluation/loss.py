"""The loss on a split of packed data. It is exact on any engine and any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tinyds.data.loader import IGNORED, Batcher, MicroBatch, StepBatch
from tinyds.data.packed import Corpus, TokenStream
from tinyds.engines.runner import Inference, ModelFunction
from tinyds.losses.base import Loss
from tinyds.models.language_model import LanguageModel

SMALL_BATCH_TOKENS = 1024  # for a CPU, and for a model whose logits all exist at once
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


@dataclass(frozen=True)
class Score:
    nats: float = 0.0  # the summed loss
    tokens: int = 0
    bytes: float = 0.0  # of the text that those tokens stand for
    pairs: float = 0.0  # if the loss is a mean over those, and not over the tokens
    terms: Mapping[str, float] = field(default_factory=dict)  # of such a loss, summed likewise

    def results(self) -> dict[str, Any]:
        if self.pairs:
            means = {name: total / self.pairs for name, total in {"loss": self.nats, **self.terms}.items()}
            return means | {"pairs": round(self.pairs), "tokens": self.tokens}
        loss = self.nats / self.tokens
        return {
            "loss": loss,
            "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss),
            "bits_per_byte": self.nats / math.log(2) / max(1.0, self.bytes),
            "tokens": self.tokens,
        }


def evaluate_split(
    model: Inference,
    corpus: Corpus,
    split: str,
    batcher: Batcher,
    max_tokens: int | None = None,
    loss: Loss | None = None,
) -> dict[str, Any]:
    """Score a split, or `max_tokens` of it. Empty if no source has the split. Every rank must call this.

    A mixture's sources count as in training: by their weights, and the share of their tokens that is scored. Each
    one's own results are under `sources`. Pairs are scored by `loss`, and all else by the cross-entropy.
    """
    streams = corpus.streams(split)
    if not streams:
        return {}
    tokens_per_source = max(1, max_tokens // len(streams)) if max_tokens else None
    scores = {name: _score(model, stream, batcher, tokens_per_source, loss) for name, stream in streams.items()}
    if len(corpus.folders) == 1:
        return next(iter(scores.values())).results()
    weights = [corpus.weights[corpus.folders.index(stream.folder)] * _density(stream) for stream in streams.values()]
    sources = {name: score.results() for name, score in scores.items()}
    return _mixed(list(scores.values()), weights).results() | {"sources": sources}


def evaluate_stream(
    model: Inference, stream: TokenStream, batcher: Batcher, max_tokens: int | None, loss: Loss | None = None
) -> dict[str, Any]:
    """Score one folder's split, or `max_tokens` of it. Every rank must call this."""
    return _score(model, stream, batcher, max_tokens, loss).results()


def batch_loss(model: Inference, loss: ModelFunction, batch: StepBatch) -> float:
    """The loss that a step would log for its batch, without training on it. Every rank must call this."""
    total = torch.stack([model.run(loss, micro_batch) for micro_batch in batch.micro_batches]).double().sum()
    return model.world.sum(total).item() / batch.divisor


def _density(stream: TokenStream) -> float:
    """How much of what the loss is a mean over there is in each token."""
    return (stream.documents if stream.folder.has_pairs else stream.scored_tokens) / (len(stream) - 1)


def _mixed(scores: list[Score], weights: list[float]) -> Score:
    """The score of as many tokens or pairs, had they been drawn from the sources by these weights."""
    counts = [score.pairs or score.tokens for score in scores]
    nats = n_bytes = 0.0
    terms: defaultdict[str, float] = defaultdict(float)
    for score, count, weight in zip(scores, counts, weights, strict=True):
        scale = weight / sum(weights) * sum(counts) / count
        nats += scale * score.nats
        n_bytes += scale * score.bytes
        for name, total in score.terms.items():
            terms[name] += scale * total
    return Score(nats, sum(score.tokens for score in scores), n_bytes, sum(score.pairs for score in scores), terms)


def _score_pairs(model: Inference, batches: Iterable[MicroBatch], loss: Loss) -> Score:
    names: list[str] = []

    def sums_of(language_model: LanguageModel, batch: MicroBatch) -> torch.Tensor:
        total, terms = loss.values(language_model, batch)
        names[:] = sorted(terms)
        pairs = torch.as_tensor(loss.count(batch), device=total.device)
        sums = (total, (batch.targets_BT != IGNORED).sum(), pairs, *(terms[name] for name in names))
        return torch.stack([each.double() for each in sums])

    totals = torch.stack([model.run(sums_of, batch) for batch in batches]).sum(0)
    nats, tokens, pairs, *terms = model.world.sum(totals).tolist()
    return Score(nats, round(tokens), pairs=pairs, terms=dict(zip(names, terms, strict=True)))


def _score(model: Inference, stream: TokenStream, batcher: Batcher, max_tokens: int | None, loss: Loss | None) -> Score:
    if stream.folder.has_pairs:
        assert loss
        return _score_pairs(model, batcher.covering(stream, max_tokens), loss)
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
