"""Refusals that a user may overrule with `--allow NAME`.

A command that can tell that its result would be wrong, or that something would be lost or published unasked, does the
right thing if it can. If it cannot, it refuses through a `Guard`, under one of the names below.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tinyds.errors import UserError, did_you_mean

# Each name, with what allowing it does. docs/refusals.md lists them.
PREP_REFUSALS: dict[str, str] = {
    "foreign-ids": "Pack ids that look like another tokenizer's",
    "held-out-names": "Train on files that are named like a validation or test split",
    "ignored-files": "Pack the few files of a folder that prep reads, and leave the rest",
    "json-as-text": "Pack a file of JSON lines as plain text",
    "masked-labels": "Train on every id, though a labels column keeps some out of the loss",
    "much-skipped": "Pack what is left when much of the input is skipped",
    "no-stop-token": "Use a chat template that ends answers with no special token",
    "other-eos": "Pack ids whose documents end with another token than the tokenizer's EOS",
    "padded-ids": "Train on ids that look like padding",
    "repeated-input": "Pack an input whose documents another input has too",
    "same-held-out": "Keep a validation split whose documents are all in the test split",
    "stray-quote": "Pack a CSV cell that runs on through lines that look like rows",
    "suspect-column": "Pack a column that holds little of the records' text",
    "template-drops": "Use a chat template that leaves out a role or the tools",
    "unsplit-documents": "Pack as text a marker that seems to stand between documents",
    "unused-flag": "Pack though --separator or --text-column has no effect",
}

OTHER_REFUSALS: dict[str, str] = {
    "ignored-setting": "Train, though a setting that you gave has no effect",
    "unchecked-tokenizer": "Use data whose tokenizer could not be compared with the model's",
    "other-tokenizer-class": "Train a model beside which AutoTokenizer would encode otherwise than the data",
    "stock-class": "Open a model as a stock class, though it was saved from another",
    "unused-weights": "Open a model without some of its saved weights",
    "rank-dependent": "Train your own model, though its result depends on the ranks and the micro-batch",
    "unapplied-changes": "Take a run's earlier results, though its settings or its model have changed",
    "lost-checkpoints": "Start a run again whose checkpoints are gone, and overwrite its logs",
    "incomparable-trials": "Rank a sweep's trials together, though their data or their batches differ",
    "diverged": "Export a model from after its run diverged",
    "inexact-gguf": "Write a GGUF file that computes something other than the model does",
    "publish-source": "Push your own model with its source files",
    "no-conditional-writes": "Write to an object store in which two jobs could take the same lease",
}

REFUSALS = PREP_REFUSALS | OTHER_REFUSALS


def allowed_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Read names as people give them: one, a list, or several with commas. Raises ValueError for an unknown one."""
    items = [given] if isinstance(given, str) else list(given or ())
    names = {name.strip().replace("_", "-") for item in items for name in str(item).split(",")} - {""}
    for name in sorted(names - REFUSALS.keys()):
        hint = did_you_mean(name, REFUSALS) or " Each refusal that can be lifted gives its name."
        raise ValueError(f"no refusal is named {name}.{hint}".removesuffix("."))
    return tuple(sorted(names))


class Refusal(NamedTuple):
    """The arguments of `Guard.refuse`, for code that finds a problem before it is known what is allowed."""

    name: str
    problem: str
    way_out: str


class Guard:
    """Refuses on behalf of one command, unless the user has allowed that refusal."""

    def __init__(self, allow: str | Iterable[str] | None, warn: Callable[[str], None], has_begun: bool = False) -> None:
        """`has_begun` is for a run that is being resumed, which none of these refusals stops."""
        try:
            self._allowed = allowed_names(allow)
        except ValueError as error:
            raise UserError(f"--allow: {error}{'' if str(error).endswith('?') else '.'}") from None
        self._has_begun = has_begun
        self._warnings_given: set[str] = set()
        self.warn = warn
        self.lifted: set[str] = set()  # the names that were needed, for the result to record

    def refuse(self, name: str, problem: str, way_out: str) -> None:
        """Raise, or only warn if `name` is allowed. `problem` and `way_out` are sentences with no full stop."""
        assert name in REFUSALS, name
        if name in self._allowed:
            warning = f"{problem}. That is allowed, as {name}."
        elif self._has_begun:
            warning = f"{problem}. The run goes on as it began."
        else:
            raise UserError(f"{problem}. {way_out}. To go on all the same, add --allow {name}.")
        self.lifted.add(name)
        if warning not in self._warnings_given:
            self._warnings_given.add(warning)
            self.warn(warning)
