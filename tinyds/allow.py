"""Refusals that a user may overrule with `--allow NAME`.

A command that can tell that its result would be wrong, or that something would be lost or published unasked, does the
right thing if it can. If it cannot, it refuses through a `Guard`, under one of the names below.
"""

from collections.abc import Callable, Iterable

from tinyds.errors import UserError, did_you_mean

# Each name, with what allowing it does. docs/refusals.md lists them.
PREP_REFUSALS: dict[str, str] = {}

# Those of the commands that train a model or open one.
MODEL_REFUSALS: dict[str, str] = {
    "no-conditional-writes": "Write to an object store in which two jobs could take the same lease",
}

REFUSALS = PREP_REFUSALS | MODEL_REFUSALS


def allowed_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Read names as people give them: one, a list, or several with commas. Raises ValueError for an unknown one."""
    items = [given] if isinstance(given, str) else list(given or ())
    names = {name.strip().replace("_", "-") for item in items for name in str(item).split(",")} - {""}
    for name in sorted(names - REFUSALS.keys()):
        hint = did_you_mean(name, REFUSALS) or " Each refusal that can be lifted gives its name."
        raise ValueError(f"no refusal is named {name}.{hint}".removesuffix("."))
    return tuple(sorted(names))


class Guard:
    """Refuses on behalf of one command, unless the user has allowed that refusal."""

    def __init__(self, allow: str | Iterable[str] | None, warn: Callable[[str], None], has_begun: bool = False) -> None:
        """`has_begun` is for a run that is being resumed, which none of these refusals stops."""
        try:
            self._allowed = allowed_names(allow)
        except ValueError as error:
            raise UserError(f"--allow: {error}{'' if str(error).endswith('?') else '.'}") from None
        self._has_begun = has_begun
        self._warn = warn
        self.lifted: set[str] = set()  # the names that were needed, for the result to record

    def refuse(self, name: str, problem: str, way_out: str) -> None:
        """Raise, or only warn if `name` is allowed. `problem` and `way_out` are sentences with no full stop."""
        assert name in REFUSALS, name
        if name in self._allowed:
            self.lifted.add(name)
            self._warn(f"{problem}. That is allowed, as {name}.")
        elif self._has_begun:
            self._warn(f"{problem}. The run goes on as it began.")
        else:
            raise UserError(f"{problem}. {way_out}. To go on all the same, add --allow {name}.")
