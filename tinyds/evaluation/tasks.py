"""Scores a model on tasks, by the likelihood that it gives each answer. It is exact on any engine and rank count.

The passages are laid out as rows with little padding. Few of their tokens are scored, so the head runs on those alone.

Shapes: B rows in a batch, T tokens in each, N scored tokens, S ids in a tile.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.data.tasks import EncodedTask, Passage, TaskForm, TaskItem
from tinyds.engines.runner import Inference
from tinyds.evaluation.loss import Score
from tinyds.models.language_model import LanguageModel
from tinyds.models.probe import Traits

_CPU_TILE_IDS = 1024  # so that a tile's logits stay in cache
_GPU_TILE_IDS = 4096

_TREE_WIDTH = 1024
_ROUNDING_IN_FP32 = 1e-3  # the most by which rounding alone moves a token's loss
_ROUNDING_IN_16_BITS = 5e-2


@dataclass
class PassageRow:
    """Passages as trees of tokens, in the form that kernels/tree.py describes. One passage alone is a plain text."""

    inputs: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    answers: list[tuple[int, list[int]]] = field(default_factory=list)  # each one's number, and its scored columns
    _last_ids: tuple[int, ...] = ()
    _last_columns: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.inputs)

    def columns_needed(self, passage: Passage) -> int:
        return len(passage.ids) - 1 - self._shared_columns(passage)

    def add(self, passage: Passage) -> None:
        """Add a passage. Its beginning takes no room, as far as the last passage began alike."""
        columns = self._last_columns[: self._shared_columns(passage)]
        for position in range(len(columns), len(passage.ids) - 1):
            columns.append(len(self.inputs))
            self.inputs.append(passage.ids[position])
            self.targets.append(IGNORED)
            self.positions.append(position)
        scored_columns = columns[-passage.scored :]
        for column, target in zip(scored_columns, passage.ids[-passage.scored :], strict=True):
            self.targets[column] = target
        self.answers.append((passage.answer, scored_columns))
        self._last_ids, self._last_columns = passage.ids, columns

    def _shared_columns(self, passage: Passage) -> int:
        """A column has one target, so it is shared only if the id after it is the same too."""
        same_ids = 0
        for ours, theirs in zip(self._last_ids, passage.ids, strict=False):
            if ours != theirs:
                break
            same_ids += 1
        return max(0, same_ids - 1)


def rows_of(passages: Iterable[Passage], tree_width: int) -> list[PassageRow]:
    """Fill rows of up to `tree_width` tokens. A longer passage has its own row, as they all have if that is 0.

    Sorting puts passages that begin alike side by side. Equal ones share all their columns, and so tie exactly.
    """
    rows: list[PassageRow] = []
    for passage in sorted(passages):
        if not rows or rows[-1].columns_needed(passage) > max(0, tree_width - len(rows[-1])):
            rows.append(PassageRow())
        rows[-1].add(passage)
    return rows


def batches_of(rows: Iterable[PassageRow], batch_tokens: int) -> list[list[PassageRow]]:
    """Group rows of about the same length, longest first, into batches of up to `batch_tokens` with their padding."""
    batches: list[list[PassageRow]] = []
    for row in sorted(rows, key=len, reverse=True):
        if not batches or (len(batches[-1]) + 1) * len(batches[-1][0]) > batch_tokens:
            batches.append([])
        batches[-1].append(row)
    return batches


def collate_rows(rows: Sequence[PassageRow], as_trees: bool) -> MicroBatch:
    inputs_BT = np.zeros((len(rows), max(map(len, rows))), np.int64)
    targets_BT = np.full_like(inputs_BT, IGNORED)
    positions_BT = np.zeros_like(inputs_BT)
    for number, row in enumerate(rows):
        inputs_BT[number, : len(row)] = row.inputs
        targets_BT[number, : len(row)] = row.targets
        positions_BT[number, : len(row)] = row.positions
    return MicroBatch(torch.from_numpy(inputs_BT), torch.from_numpy(targets_BT), positions_BT if as_trees else None)


def score_answers(model: LanguageModel, batch: MicroBatch) -> Tensor:
    """Each target's loss, and that of its runner-up: the likeliest other token. Returns shape (B, T, 2), in fp32.

    The batch's positions may describe trees, as in kernels/tree.py.
    """
    output = model(batch, as_trees=True)
    scored_BT, device = output.scored_BT, batch.inputs_BT.device
    tiles = output.scored_logits(_CPU_TILE_IDS if device.type == "cpu" else _GPU_TILE_IDS)
    losses_BT2 = torch.zeros(*scored_BT.shape, 2, device=device)
    with torch.autocast(device.type, enabled=False):
        losses_BT2[scored_BT] = _losses(tiles, batch.targets_BT[scored_BT])
    return losses_BT2


def _losses(tiles: Iterable[Tensor], targets_N: Tensor) -> Tensor:
    """Walk the vocabulary's logits, which are overwritten, and return the losses of the targets and runners-up."""
    log_total_N = torch.full(targets_N.shape, -torch.inf, device=targets_N.device)
    target_logit_N = runner_up_logit_N = log_total_N
    first_id = 0
    for logits_NS in tiles:
        log_total_N = torch.logaddexp(log_total_N, logits_NS.logsumexp(1))
        column_N = (targets_N - first_id).clamp(0, logits_NS.size(1) - 1)
        is_target_N = first_id + column_N == targets_N
        in_column_N = logits_NS.gather(1, column_N[:, None])[:, 0]
        target_logit_N = torch.where(is_target_N, in_column_N, target_logit_N)
        logits_NS.scatter_(1, column_N[:, None], in_column_N.masked_fill(is_target_N, -torch.inf)[:, None])
        runner_up_logit_N = torch.maximum(runner_up_logit_N, logits_NS.amax(1))
        first_id += logits_NS.size(1)
    return torch.stack([log_total_N - target_logit_N, log_total_N - runner_up_logit_N], dim=1)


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
