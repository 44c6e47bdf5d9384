"""Keeps a run that has begun on the defaults that it began with.

Each checkpoint records the settings that the user left to the defaults, the presets and their rules. On a resume or a
branch those are one more layer, under the ds_config and the stated ones. So the same command gives the same run after a
preset or a default has changed, and a run that is extended does not have its learning rate scaled again.

The record is by the presets that a command names, because a command that names others means to have their values.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from tinyds.config.ds_config.translate import implied_origin
from tinyds.config.resolve import BATCH_KEYS, LENGTH_KEYS, SCHEDULER, Config, with_values
from tinyds.config.schema import CODE_KEYS
from tinyds.core.user_code import names_code
from tinyds.migrations import ANY_PRESETS

# By the presets' names, the values by `section.key`. They are as they were given, and so may be fractions or `auto`.
KeptDefaults = dict[str, dict[str, Any]]

ORIGIN = "the checkpoint"
_DEPTH = "model.depth"
# These follow the machine. The global batch is kept too, but as it was rounded for the ranks: see split_batch.
_NOT_KEPT = (*BATCH_KEYS, "training.engine", "training.precision")


def defaults_to_keep(config: Config, earlier: KeptDefaults, not_from: Collection[str]) -> KeptDefaults:
    """Add this command's defaults to the last checkpoint's record, but for those with an origin in `not_from`."""
    settings, presets = config.settings.flat(), " ".join(config.presets)
    values = {key: settings[key] for key in _open_keys(config) if config.origin(key) not in not_from}
    return earlier | {presets: earlier.get(presets, {}) | values}


def with_kept_defaults(config: Config, record: KeptDefaults, saved_settings: Mapping[str, Any]) -> Config:
    """Put a run's own defaults in the place of today's."""
    settings = config.settings.flat()
    changed = {key: value for key, value in left_to_defaults(config, record).items() if value != settings[key]}
    if changed.get(_DEPTH, settings[_DEPTH]) != saved_settings.get(_DEPTH):
        return config  # the kept shape would hide that the command asks for another model
    if _is_implied_by_the_ds_config(config, SCHEDULER):  # a file with no scheduler does not flatten a run's curve
        changed[SCHEDULER] = saved_settings[SCHEDULER]
    # A checkpoint may be anybody's, so its word runs no code.
    changed = {key: value for key, value in changed.items() if not (key in CODE_KEYS and names_code(value))}
    return dataclasses.replace(with_values(config, changed, ORIGIN), kept=_kept_for(config, record))


def left_to_defaults(config: Config, record: KeptDefaults) -> dict[str, Any]:
    """A run's values of the settings that both it and this command leave to the defaults."""
    open_keys = _open_keys(config)
    return {key: value for key, value in _kept_for(config, record).items() if key in open_keys}


def with_ruled_values(config: Config, values: dict[str, Any], origin: str) -> Config:
    """Apply the values that a preset's rule has chosen, but for any that the run has kept."""
    return with_values(config, {key: config.kept.get(key, value) for key, value in values.items()}, origin)


def _kept_for(config: Config, record: KeptDefaults) -> dict[str, Any]:
    return record.get(ANY_PRESETS, {}) | record.get(" ".join(config.presets), {})


def _open_keys(config: Config) -> list[str]:
    """The settings that neither the user nor the ds_config has given, or displaced with an alternative."""
    closed = set(_NOT_KEPT)
    if any(map(config.stated, LENGTH_KEYS)):
        closed.update(LENGTH_KEYS)
    closed.update(key for key in config.sources if config.stated(key) or _is_implied_by_the_ds_config(config, key))
    closed.update([".".join(key.split(".")[:2]) for key in closed if key.startswith("training.")])  # by an entry
    keys = [key for key in config.settings.flat() if key in config.sources or not key.startswith("model.")]
    return [key for key in keys if key not in closed]


def _is_implied_by_the_ds_config(config: Config, key: str) -> bool:
    return config.ds_config is not None and config.origin(key) == implied_origin(config.ds_config)
