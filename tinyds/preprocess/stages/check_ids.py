"""Checks that ready-made ids look like documents that this tokenizer encoded."""

from collections import Counter

import numpy as np

from tinyds.core.options import option
from tinyds.preprocess.documents import PART_LENGTH, Document
from tinyds.preprocess.pipeline import Check
from tinyds.tokenization.chat.labelled import LabelledIds
from tinyds.tokenization.vocabulary import Vocabulary

_ENOUGH_IDS = 200  # to judge an input by its statistics
_PADDING_RUN = 4  # of a special id, of 0, or of an id that is seldom seen outside such runs
_LONG_RUN = 256  # of any other id; indentation and rules make shorter ones
_MAX_SHARE_IN_RUNS = 0.02
_MAX_SHARE_OF_PADDING = 0.4
_MIN_DISTINCT = 8
_ENCODED_AGAIN = 4000  # ids of each input
_MAX_SHARE_CHANGED = 0.05  # under 0.01 for a tokenizer's own ids, and mostly 0.04 to 0.7 for another's


class IdCheck(Check):
    """Judges each input of ids by itself: after its first million ids, so as to refuse early, and at its end."""

    _current: "_IdStatistics | None" = None

    def see(self, document: Document) -> None:
        if isinstance(document.conversation, LabelledIds):
            for ids in _prompts_and_answers(document.conversation):
                self._add(document.place.name, ids, packed=False)
        elif not isinstance(document.content, str):
            self._add(document.place.name, document.content, document.packed)

    def _add(self, name: str, ids: np.ndarray, packed: bool) -> None:
        if self._current is None:
            self._current = _IdStatistics(name, self.vocabulary)
        before = self._current.total
        self._current.add(ids, packed)
        if before < PART_LENGTH <= self._current.total:
            self._judge(self._current)

    def finish_input(self) -> None:
        if self._current and self._current.total:
            self._judge(self._current)
        self._current = None

    def _judge(self, statistics: "_IdStatistics") -> None:
        statistics.count_waiting()
        if problem := statistics.padding():
            way_out = (
                "Remove any padding, or give the ids as rows with an attention_mask column. If they are wider than "
                "they were read as, save them with numpy.save"
            )
            self.context.refuse("padded-ids", problem, way_out)
        if problem := statistics.foreign_ids():
            way_out = f"Check that {option('tokenizer')} names the tokenizer that made them"
            self.context.refuse("foreign-ids", problem, way_out)
        separator = statistics.other_separator()
        if separator is None:
            return
        problem = f"the documents in {statistics.name} are separated by {statistics.describe(separator)} alone"
        if separator != self.vocabulary.named_bos_id:
            eos = statistics.describe(self.vocabulary.eos_id)
            way_out = f"End each with the EOS, or name a {option('tokenizer')} whose EOS is id {separator}"
            self.context.refuse("other-eos", f"{problem}, and not by the EOS, {eos}", way_out)
        else:
            self.context.observer.note(f"{problem}, which is the BOS. They are kept so, and are not counted.", "BOS")


def _prompts_and_answers(row: LabelledIds) -> list[np.ndarray]:
    """Cut a row into prompts and answers, which may have been encoded apart. Unscored ids at its end do no harm."""
    stretches = np.split(row.ids, np.flatnonzero(np.diff(row.is_scored)) + 1)
    return stretches if row.is_scored[-1] else stretches[:-1]


class _IdStatistics:
    """The counts of one input's ids, and what they show. Each finding is a message, or None."""

    def __init__(self, name: str, vocabulary: Vocabulary) -> None:
        self.name = name
        self.packed = False
        self.total = 0
        self.counts = np.zeros(vocabulary.size, np.int64)
        self._vocabulary = vocabulary
        self._special_ids = list(vocabulary.special_tokens)
        self._padding_ids = [0, *self._special_ids]
        self._counts_in_runs = np.zeros(vocabulary.size, np.int64)
        self._counts_in_long_runs = np.zeros(vocabulary.size, np.int64)
        self._first_rows: list[np.ndarray] = []
        self._waiting: list[np.ndarray] = []  # rows are counted many at a time, which is quicker
        self._n_waiting = 0

    def add(self, ids: np.ndarray, packed: bool) -> None:
        if self.total < _ENCODED_AGAIN:
            self._first_rows.append(ids[: _ENCODED_AGAIN - self.total])
        self.packed |= packed
        self.total += len(ids)
        self._waiting.append(ids)
        self._n_waiting += len(ids)
        if self._n_waiting >= PART_LENGTH // 8:
            self.count_waiting()

    def count_waiting(self) -> None:
        if not self._waiting:
            return
        ids = np.concatenate(self._waiting)
        self._waiting = []
        self._n_waiting = 0
        self.counts += np.bincount(ids, minlength=len(self.counts))

        # A run of n equal ids is a stretch of n - 1 places where an id repeats the one before.
        edges = np.flatnonzero(np.diff(ids[1:] == ids[:-1], prepend=False, append=False))
        starts = edges[::2]
        lengths = edges[1::2] - starts + 1
        for counts, shortest in ((self._counts_in_runs, _PADDING_RUN), (self._counts_in_long_runs, _LONG_RUN)):
            np.add.at(counts, ids[starts[lengths >= shortest]], lengths[lengths >= shortest])

    def padding(self) -> str | None:
        may_pad = self._counts_in_runs > 0.9 * self.counts
        for index in np.flatnonzero(may_pad).tolist():
            may_pad[index] = not self._vocabulary.decode([index]).isspace()  # indentation comes in runs too
        may_pad[self._padding_ids] = True
        counts = np.where(may_pad, self._counts_in_runs, self._counts_in_long_runs)
        share_in_runs = counts.sum() / self.total
        if share_in_runs > _MAX_SHARE_IN_RUNS:
            return (
                f"{share_in_runs:.0%} of the ids in {self.name} are long runs of one id, mostly "
                f"{self.describe(int(counts.argmax()))}, which looks like padding"
            )
        commonest = max(self._padding_ids, key=lambda index: self.counts[index])
        share = self.counts[commonest] / self.total
        if share > _MAX_SHARE_OF_PADDING and self.total >= _ENOUGH_IDS:
            return f"{share:.0%} of the ids in {self.name} are {self.describe(commonest)}"
        return None

    def foreign_ids(self) -> str | None:
        ordinary = np.setdiff1d(np.flatnonzero(self.counts), self._special_ids)
        if self.counts[ordinary].sum() < _ENOUGH_IDS:
            return None
        size = self._vocabulary.size
        if len(ordinary) < _MIN_DISTINCT or ordinary[-1] < min(1000, size // 4):
            return (
                f"{self.name} has only {len(ordinary):,} distinct ids, none above {ordinary[-1]:,}, from a vocabulary "
                f"of {size:,}. They may be characters or bytes"
            )
        changed = self._share_changed_by_encoding_again()
        if changed > _MAX_SHARE_CHANGED:
            return (
                f"the ids in {self.name} are not how this tokenizer encodes text: {changed:.0%} of the first ones "
                "change when they are decoded and encoded again"
            )
        return None

    def other_separator(self) -> int | None:
        """The special id that stands between a stream's documents in place of the EOS, if one does."""
        others = [index for index in self._special_ids if index != self._vocabulary.unk_id]
        commonest = max(others, key=lambda index: self.counts[index], default=self._vocabulary.eos_id)
        n_eos = self.counts[self._vocabulary.eos_id]
        if self.packed and self.counts[commonest] > 1 and not n_eos:
            return commonest
        return None

    def _share_changed_by_encoding_again(self) -> float:
        """Decode the first ids and encode that text. A tokenizer's own ids come back, and another's do not."""
        stretches = []
        for row in self._first_rows:
            for stretch in np.split(row, np.flatnonzero(np.isin(row, self._special_ids))):
                stretches.append(stretch[~np.isin(stretch, self._special_ids)])
        stretches = [stretch for stretch in stretches if len(stretch)]
        texts = [self._vocabulary.decode(stretch.tolist()) for stretch in stretches]
        changed = 0
        for before, after in zip(stretches, self._vocabulary.encode(texts), strict=True):
            # The first id may change in any case, since a stretch can begin inside a word.
            changed += (Counter(before[1:].tolist()) - Counter(after.tolist())).total()
        return changed / max(_ENOUGH_IDS, sum(map(len, stretches)))

    def describe(self, index: int) -> str:
        return f"id {index} ({self._vocabulary.tokenizer.id_to_token(index)})"
