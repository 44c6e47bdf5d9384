"""Refusals that a user may overrule with `--allow NAME`.

A command that can tell that its result would be wrong, or that something would be lost or published unasked, does the
right thing if it can. If it cannot, it refuses through a `Guard`, under one of the names below.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.options import option

REFUSALS = (
    # Prep's. docs/reference/refusals.md describes them all.
    "foreign-ids",
    "held-out-names",
    "ignored-files",
    "json-as-text",
    "masked-labels",
    "much-skipped",
    "no-stop-token",
    "other-eos",
    "padded-ids",
    "repeated-input",
    "same-held-out",
    "stray-quote",
    "suspect-column",
    "template-drops",
    "unclear-flag",
    "unsplit-documents",
    "unused-column",
    "unused-flag",
    # The others.
    "ignored-setting",
    "unchecked-tokenizer",
    "other-tokenizer-class",
    "stock-class",
    "unused-weights",
    "unused-loss",
    "frozen-new-tokens",
    "rank-dependent",
    "unapplied-changes",
    "lost-checkpoints",
    "prunable-model",
    "incomparable-trials",
    "diverged",
    "inexact-gguf",
    "publish-source",
    "replace-parent",
    "no-conditional-writes",
)


def allowed_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Read names as people give them: one, a list, or several with commas. Raises ValueError for an unknown one."""
    items = [given] if isinstance(given, str) else list(given or ())
    names = {name.strip().replace("_", "-") for item in items for name in str(item).split(",")} - {""}
    for name in sorted(names.difference(REFUSALS)):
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
            raise UserError(f"{option('allow')}: {error}{'' if str(error).endswith('?') else '.'}") from None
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
            raise UserError(f"{problem}. {way_out}. To go on all the same, add {option('allow', name)}.")
        self.lifted.add(name)
        if warning not in self._warnings_given:
            self._warnings_given.add(warning)
            self.warn(warning)
