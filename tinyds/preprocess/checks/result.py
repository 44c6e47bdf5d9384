"""Runs every check over one pass, and compares what was packed with what was read."""

import shlex
from collections.abc import Iterator

import numpy as np

from tinyds.core.options import option
from tinyds.preprocess.checks.ids import IdCheck
from tinyds.preprocess.checks.markers import MarkerCheck
from tinyds.preprocess.checks.repeats import RepeatCheck
from tinyds.preprocess.documents import DocumentPart, Input, ReadContext
from tinyds.tokenization.chat.conversation import LabelledIds
from tinyds.tokenization.vocabulary import Vocabulary

_FEW_CHARACTERS = 1000
_MAX_EMPTY_SHARE = 0.7  # a corpus of lines, such as WikiText, can be half blank
_WITHOUT_EFFECT = {
    "separator": "it divides text files, and none of them holds it",
    "text_column": "no input has columns. JSON lines and tables are known by extensions such as .jsonl and .csv",
}


def is_much(n_bad: int, share: float) -> bool:
    """Whether bad records that are this share of the input are more than --skip-bad-records is meant for."""
    return share > 0.7 or (share > 0.1 and n_bad >= 10)


def _stretches(row: LabelledIds) -> list[np.ndarray]:
    """Cut a row into prompts and answers, which may have been encoded apart. Unscored ids at its end do no harm."""
    stretches = np.split(row.ids, np.flatnonzero(np.diff(row.is_scored)) + 1)
    return stretches if row.is_scored[-1] else stretches[:-1]


class ResultCheck:
    def __init__(self, vocabulary: Vocabulary, context: ReadContext) -> None:
        self._context = context
        self._ids = IdCheck(vocabulary, context)
        self._markers = MarkerCheck(vocabulary, context)
        self._repeats = RepeatCheck(context)
        self._totals = context.cursors.here  # which a resumed pass starts with

    def watch(self, item: Input) -> Iterator[DocumentPart]:
        """Read one input, showing each part of it to the checks."""
        self._finish_input()  # --limit may have ended the last one early
        for part in item.read(self._context):
            if part.chat is None:  # those two checks look for the ends of documents
                if isinstance(part.content, str):
                    self._markers.add(item.name, part.content)
                else:
                    self._ids.add(item.name, part.content, part.packed)
            elif isinstance(part.chat.conversation, LabelledIds):
                for ids in _stretches(part.chat.conversation):
                    self._ids.add(item.name, ids, packed=False)
            self._repeats.add(item.name, part.content)
            self._totals.documents += part.last
            self._totals.length += len(part.content)
            yield part
        self._finish_input()

    def _finish_input(self) -> None:
        self._ids.finish_input()
        self._repeats.finish_input()

    def report(self) -> None:
        self._finish_input()
        self._repeats.finish()
        self._refuse_losses()
        self._refuse_unused_settings()
        for note in self._markers.notes():
            self._context.observer.note(note)

    def _refuse_losses(self) -> None:
        bad = self._context.skipped["bad record"]
        empty = self._context.skipped["empty document"]
        lost = self._context.skipped_characters
        documents = self._totals.documents
        bad_share = bad / (bad + documents)
        if lost > _FEW_CHARACTERS:
            bad_share = max(bad_share, lost / (lost + self._totals.length))
        if is_much(bad, bad_share):
            self._context.refuse(
                "much-skipped",
                f"about {bad_share:.0%} of the input was skipped as bad records",
                f"Run without {option('skip_bad_records')} to see the first, and how to put it right",
            )
        if empty >= 10 and empty / (empty + documents) > _MAX_EMPTY_SHARE:
            self._context.refuse(
                "much-skipped",
                f"{empty:,} of {empty + documents:,} documents are empty, and were skipped",
                f"If their text is in another column, name it with {option('text_column')}",
            )

    def _refuse_unused_settings(self) -> None:
        for name, reason in _WITHOUT_EFFECT.items():
            value = getattr(self._context.settings, name)
            if value is not None and name not in self._context.used_settings:
                problem = f"--{name.replace('_', '-')} {shlex.quote(value)} had no effect: {reason}"
                self._context.refuse("unused-flag", problem, "Correct it, or leave it out")
