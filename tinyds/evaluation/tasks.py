"""Scores a model on tasks, by the likelihood that it gives each answer. It is exact on any engine and rank count."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tinyds.data.task_tokens import EncodedTask, Passage
from tinyds.data.tasks import TaskForm, TaskItem
from tinyds.engines.runner import Inference
from tinyds.evaluation.answers import score_answers
from tinyds.evaluation.loss import Score
from tinyds.evaluation.rows import PassageRow, batches_of, collate_rows, rows_of
from tinyds.models.probe import Traits

_TREE_WIDTH = 1024
_ROUNDING_IN_FP32 = 1e-3  # the most by which rounding alone moves a token's loss
_ROUNDING_IN_16_BITS = 5e-2


class AnswerScore(NamedTuple):
    nats: float  # the summed loss
    tokens: int
    is_greedy: bool  # whether each of its tokens was likelier than any other


@dataclass(frozen=True)
class TaskScorer:
    model: Inference
    traits: Traits
    precision: str
    context: int | None  # the longest sequence that the model takes
    batch_tokens: int

    def results(self, tasks: Sequence[EncodedTask]) -> dict[str, dict[str, Any]]:
        """Each task's figures, by its name. Every rank must call this."""
        as_trees = bool(tasks) and self.reads_trees()
        return {encoded.task.name: _figures(encoded, self.answer_scores(encoded, as_trees)) for encoded in tasks}

    def reads_trees(self) -> bool:
        """Whether answers can share their context's tokens, which needs attention to be all that joins tokens.

        A convolution or a recurrence would carry one answer into the next. To find that, a text is scored once directly
        after its context, and once after another branch of the tree.
        """
        if not (self.traits.separates_documents and self.traits.sparse_attention) or self._tree_width < 8:
            return False
        text, other = Passage((1, 2, 3, 4, 5), 3, answer=0), Passage((1, 2, 6, 7, 8), 3, answer=1)
        first, second = PassageRow(), PassageRow()
        for row, passages in ((first, (text, other)), (second, (other, text))):
            for passage in passages:
                row.add(passage)
        losses_BT = self._losses([first, second], as_trees=True)[..., 0]
        gaps = losses_BT[0, dict(first.answers)[0]] - losses_BT[1, dict(second.answers)[0]]
        rounding = _ROUNDING_IN_FP32 if self.precision == "fp32" else _ROUNDING_IN_16_BITS
        return all(self.model.world.gather(bool(np.abs(gaps).max() <= rounding)))

    def answer_scores(self, encoded: EncodedTask, as_trees: bool) -> list[AnswerScore]:
        """The score of every answer, item after item. The ranks share the batches."""
        world = self.model.world
        batches = batches_of(rows_of(encoded.passages, self._tree_width if as_trees else 0), self.batch_tokens)
        nats, misses = totals = np.zeros((2, len(encoded.answer_tokens)))
        for first in range(0, len(batches), world.size):
            if first + world.rank >= len(batches):  # a forward pass may be a collective, so this rank joins in
                self._losses(batches[-1], as_trees)
                continue
            rows = batches[first + world.rank]
            for row, losses_T2 in zip(rows, self._losses(rows, as_trees), strict=True):
                for answer, columns in row.answers:
                    losses, runners_up = losses_T2[columns].T
                    nats[answer] += losses.sum(dtype=np.float64)
                    misses[answer] += not (losses < runners_up).all()
        all_nats, all_misses = world.sum(torch.from_numpy(totals)).tolist()
        by_answer = zip(all_nats, encoded.answer_tokens, all_misses, strict=True)
        return [AnswerScore(total, tokens, is_greedy=not missed) for total, tokens, missed in by_answer]

    @property
    def _tree_width(self) -> int:
        return min(_TREE_WIDTH, self.context or _TREE_WIDTH)

    def _losses(self, rows: Sequence[PassageRow], as_trees: bool) -> np.ndarray:
        batch = collate_rows(rows, as_trees).to(self.model.world.device)
        return self.model.run(score_answers, batch).cpu().numpy()


def _figures(encoded: EncodedTask, scores: list[AnswerScore]) -> dict[str, Any]:
    form, items = encoded.task.form, encoded.task.items
    remaining = iter(scores)
    by_item = [(item, [next(remaining) for _ in item.answers]) for item in items]
    figures = _share("accuracy", [_is_right(form, item, answers) for item, answers in by_item])
    if form is TaskForm.CHOICES:
        figures |= _share("accuracy_norm", [_is_right_by_character(item, answers) for item, answers in by_item])

    right_answers = [answers[item.gold] for item, answers in by_item]
    nats = sum(answer.nats for answer in right_answers)
    n_bytes = sum(len(f" {item.answers[item.gold]}".encode()) for item in items)
    by_token = Score(nats, sum(answer.tokens for answer in right_answers), n_bytes).results()
    figures |= {"loss": by_token["loss"], "bits_per_byte": by_token["bits_per_byte"]}
    if form is TaskForm.LAST_WORD:  # of a word, however many tokens it has
        figures["perplexity"] = Score(nats, len(items)).results()["perplexity"]
    return figures | {"items": len(items), "cut_items": encoded.cut_items}


def _is_right(form: TaskForm, item: TaskItem, answers: list[AnswerScore]) -> bool:
    if form is TaskForm.LAST_WORD:
        return answers[0].is_greedy
    if form is TaskForm.PAIRS:  # the good sentence is always first, so a tie must not go to it
        return answers[0].nats < answers[1].nats
    return _is_lowest(item.gold, [answer.nats for answer in answers])


def _is_right_by_character(item: TaskItem, answers: list[AnswerScore]) -> bool:
    with_texts = zip(answers, item.answers, strict=True)
    return _is_lowest(item.gold, [answer.nats / len(text) if text else math.inf for answer, text in with_texts])


def _is_lowest(gold: int, losses: list[float]) -> bool:
    """A tie goes to the first, as in lm-eval. A diverged model's answer is never right."""
    return math.isfinite(losses[gold]) and int(np.argmin(losses)) == gold


def _share(name: str, outcomes: list[bool]) -> dict[str, Any]:
    """The share of items that are right, and its standard error, which one item alone does not have."""
    error = statistics.stdev(outcomes) / math.sqrt(len(outcomes)) if len(outcomes) > 1 else math.nan
    return {name: statistics.fmean(outcomes), f"{name}_stderr": error}
