"""Lays a task's passages out as rows of tokens, and the rows as batches, with little padding.

Shapes: B rows in a batch, T tokens in each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.data.task_tokens import Passage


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
