"""Keeps a run that has begun on the defaults that it began with.

Each checkpoint records the settings that the user left to the defaults, the presets and their rules. On a resume or a
branch those are one more layer, under the stated ones. So the same command gives the same run after a preset or a
default has changed, and a run that is extended does not have its learning rate scaled again.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from tinyds.config.resolve import BATCH_KEYS, LENGTH_KEYS, Config, with_values

ORIGIN = "the checkpoint"
_DEPTH = "model.depth"
# These follow the machine. The global batch is kept too, but as it was rounded for the ranks: see split_batch.
_NOT_KEPT = (*BATCH_KEYS, "training.engine", "training.precision")


class KeptDefaults(BaseModel, frozen=True):
    presets: list[str] | None = []  # that the values go with. None if that is not known
    values: dict[str, Any] = {}  # by `section.key`, as they were given, and so perhaps as fractions or `auto`


def defaults_to_keep(config: Config, earlier: KeptDefaults | None, not_from: Collection[str]) -> KeptDefaults:
    """What a checkpoint records, given the last one's record. Values with an origin in `not_from` are left out."""
    settings = config.settings.flat()
    values = {key: settings[key] for key in _open_keys(config) if config.origin(key) not in not_from}
    if earlier and not config.presets:  # as with a run's own config.yaml, after which its first command must still work
        return KeptDefaults(presets=earlier.presets, values=earlier.values | values)
    return KeptDefaults(presets=config.presets, values=dict(config.kept) | values)


def with_kept_defaults(config: Config, kept: KeptDefaults, depth: int | None, is_new_branch: bool) -> Config:
    """Put a run's own defaults in the place of today's, unless the command asks for other presets or another depth."""
    has_same_presets = kept.presets == config.presets
    if kept.presets is None:  # a run's own command is taken to be the same, but a branch may well name a new preset
        has_same_presets = not (is_new_branch and config.presets)
    has_same_depth = config.settings.model.depth == depth or (_DEPTH in kept.values and not config.stated(_DEPTH))
    if not (has_same_presets and has_same_depth):
        return config
    settings = config.settings.flat()
    open_keys = _open_keys(config)
    changed = {key: value for key, value in kept.values.items() if key in open_keys and value != settings[key]}
    return dataclasses.replace(with_values(config, changed, ORIGIN), kept=kept.values)


def with_ruled_values(config: Config, values: dict[str, Any], origin: str) -> Config:
    """Apply the values that a preset's rule has chosen, but for any that the run has kept."""
    return with_values(config, {key: config.kept.get(key, value) for key, value in values.items()}, origin)


def _open_keys(config: Config) -> list[str]:
    """The settings that the user has neither stated nor displaced with an alternative."""
    closed = set(_NOT_KEPT)
    if any(map(config.stated, LENGTH_KEYS)):
        closed.update(LENGTH_KEYS)
    keys = [key for key in config.settings.flat() if key in config.sources or not key.startswith("model.")]
    return [key for key in keys if key not in closed and not config.stated(key)]
