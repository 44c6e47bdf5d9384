"""What a run evaluates as it trains: validation loss, held-out sets, tasks and samples, and at the end test loss."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from tinyds.data.in_use import marked_in_use
from tinyds.data.loader import Batcher
from tinyds.data.packed import TokenStream
from tinyds.engines.runner import Inference
from tinyds.evaluation.loss import SMALL_BATCH_TOKENS, evaluate_split, evaluate_stream
from tinyds.evaluation.samples import sample
from tinyds.evaluation.tasks import TaskScorer
from tinyds.planning.plan import Plan

_COUNTS = ("items", "cut_items")  # of a task. They never change, so they are not logged


class Evaluator:
    """Every rank must make the same calls."""

    def __init__(self, plan: Plan, model: Inference, batcher: Batcher) -> None:
        self._plan = plan
        self._model = model
        self._batcher = batcher
        batch_tokens = max(SMALL_BATCH_TOKENS, plan.batch.tokens_on_a_rank(plan.data.seq_len))
        self._scorer = TaskScorer(model, plan.model.traits, plan.training.precision, plan.context, batch_tokens)
        self._locks = contextlib.ExitStack()
        for stream in plan.data.held_out.values():
            self._locks.enter_context(marked_in_use(stream.folder.path))

    def close(self) -> None:
        self._locks.close()

    def validation(self) -> dict[str, Any]:
        """The validation split's results, with those of `held_out` sets and `tasks`. Empty if there are none.

        Packed data is scored on at most `max_eval_tokens`, which are the same tokens every time.
        """
        return self._losses(self._plan.training.max_eval_tokens) | self._tasks()

    def final_validation(self) -> dict[str, Any]:
        """The same on all tokens. Where earlier evaluations scored fewer, the results on those are under `capped`."""
        plan, max_tokens = self._plan, self._plan.training.max_eval_tokens
        results = self._losses(None)
        if "loss" in results and max_tokens:
            is_mixture = "sources" in results  # whose sources each have their part of the cap
            tokens = sum(len(stream) for stream in plan.data.corpus.streams("validation").values())
            if is_mixture or tokens + plan.data.seq_len > max_tokens:
                capped = self._split("validation", max_tokens)
                _add_if_fewer_tokens(results, capped)
        for name, whole in results.get("held_out", {}).items():
            if max_tokens and len(plan.data.held_out[name]) + plan.data.seq_len > max_tokens:
                capped = self._stream(plan.data.held_out[name], max_tokens)
                _add_if_fewer_tokens(whole, capped)
        results |= self._tasks()
        return {"step": plan.steps, **results} if results else {}

    def final_results(self, split: str) -> dict[str, Any]:
        """The finished model's results on the whole of a split. Empty if the data has no such split."""
        results = self._split(split, max_tokens=None)
        return {"step": self._plan.steps, **results} if results else {}

    def samples(self) -> list[str]:
        plan, length = self._plan, self._plan.training.sample_tokens
        config, manifest = plan.model.config, plan.data.corpus.primary.manifest
        return [
            sample(self._model, config, plan.data.tokenizer, manifest, prompt, length, plan.context, plan.training.seed)
            for prompt in plan.training.sample_prompts
        ]

    def scalars(self, results: dict[str, Any]) -> dict[str, float]:
        """The figures of a validation, by tag.

        Each `eval/loss` is repeated as `eval/full_loss` or `eval/capped_loss`, whose curves never mix the two.
        """
        figures = {name: value for name, value in results.items() if isinstance(value, float)}
        scalars = {f"eval/{name}": value for name, value in figures.items()}
        for suffix, scored, streams in self._scored_sets(results):
            is_whole = scored["tokens"] == sum(stream.scored_tokens for stream in streams)
            scalars[f"eval/loss{suffix}"] = scored["loss"]
            scalars[f"eval/tokens{suffix}"] = scored["tokens"]
            scalars[f"eval/{'full' if is_whole else 'capped'}_loss{suffix}"] = scored["loss"]
            if "capped" in scored:
                scalars[f"eval/capped_loss{suffix}"] = scored["capped"]["loss"]
        for task, figures in results.get("tasks", {}).items():
            scalars |= {f"tasks/{task}/{name}": value for name, value in figures.items() if name not in _COUNTS}
        return scalars

    def _scored_sets(self, results: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], Iterable[TokenStream]]]:
        """For the validation split, each source and each held-out set: its tags' ending, its results and its data."""
        sources = self._plan.data.corpus.streams("validation")
        if "loss" in results:
            yield "", results, sources.values()
        for name, scored in results.get("sources", {}).items():
            with_capped = dict(scored)
            if "capped" in results:
                _add_if_fewer_tokens(with_capped, results["capped"]["sources"][name])
            yield f"/{name}", with_capped, [sources[name]]
        for name, scored in results.get("held_out", {}).items():
            yield f"/{name}", scored, [self._plan.data.held_out[name]]

    def _losses(self, max_tokens: int | None) -> dict[str, Any]:
        data = self._plan.data
        results = self._split("validation", max_tokens)
        if data.held_out:
            results["held_out"] = {name: self._stream(stream, max_tokens) for name, stream in data.held_out.items()}
        return results

    def _split(self, split: str, max_tokens: int | None) -> dict[str, Any]:
        return evaluate_split(self._model, self._plan.data.corpus, split, self._batcher, max_tokens, self._plan.loss)

    def _stream(self, stream: TokenStream, max_tokens: int | None) -> dict[str, Any]:
        return evaluate_stream(self._model, stream, self._batcher, max_tokens, self._plan.loss)

    def _tasks(self) -> dict[str, Any]:
        return {"tasks": self._scorer.results(self._plan.tasks)} if self._plan.tasks else {}


def _add_if_fewer_tokens(whole: dict[str, Any], capped: dict[str, Any]) -> None:
    if capped["tokens"] != whole["tokens"]:
        whole["capped"] = capped
