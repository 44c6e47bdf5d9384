"""Refuses a result that lacks much of the input, or on which a flag had no effect."""

import shlex
from collections.abc import Callable

import numpy as np

from tinyds.core.options import option
from tinyds.preprocess.documents import BAD_RECORD, EMPTY, Document, Documents, ReadContext
from tinyds.preprocess.pipeline import Check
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


class LossCheck(Check):
    def __init__(self, context: ReadContext, vocabulary: Vocabulary) -> None:
        super().__init__(context, vocabulary)
        self._totals = self.memory
        self._totals.setdefault("documents", 0)
        self._totals.setdefault("length", 0)

    def see(self, document: Document) -> None:
        self._totals["documents"] += document.last
        self._totals["length"] += len(document.content)

    def see_listed(self, name: str, parts: np.ndarray, read: Callable[[], Documents]) -> None:
        self._totals["documents"] += int(parts["last"].sum())
        self._totals["length"] += int(parts["length"].sum())

    def finish(self) -> None:
        self._refuse_losses()
        self._refuse_unused_settings()

    def _refuse_losses(self) -> None:
        cursor = self.context.cursor
        bad = cursor.skipped[BAD_RECORD]
        empty = cursor.skipped[EMPTY]
        lost = cursor.skipped_characters
        documents = self._totals["documents"]
        bad_share = bad / (bad + documents)
        if lost > _FEW_CHARACTERS:
            bad_share = max(bad_share, lost / (lost + self._totals["length"]))
        if is_much(bad, bad_share):
            self.context.refuse(
                "much-skipped",
                f"about {bad_share:.0%} of the input was skipped as bad records",
                f"Run without {option('skip_bad_records')} to see the first, and how to put it right",
            )
        if empty >= 10 and empty / (empty + documents) > _MAX_EMPTY_SHARE:
            self.context.refuse(
                "much-skipped",
                f"{empty:,} of {empty + documents:,} documents are empty, and were skipped",
                f"If their text is in another column, name it with {option('text_column')}",
            )

    def _refuse_unused_settings(self) -> None:
        for name, reason in _WITHOUT_EFFECT.items():
            value = getattr(self.context.settings, name)
            if value is not None and name not in self.context.cursor.seen:
                problem = f"--{name.replace('_', '-')} {shlex.quote(value)} had no effect: {reason}"
                self.context.refuse("unused-flag", problem, "Correct it, or leave it out")
