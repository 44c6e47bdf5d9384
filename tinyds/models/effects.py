"""Finds the stated fields that a model takes no notice of, by watching which fields it reads.

A config accepts fields that its model never looks at, and drops or replaces others.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from unittest import mock

from transformers import PreTrainedConfig

from tinyds.core.formatting import shown
from tinyds.models.config import CONTEXT_FIELDS, ROPE, ModelConfig, fields_of
from tinyds.models.experts import EXPERT_COUNTS

# These matter to tinyds, to generation or to the initial weights, even if building and running the model reads none.
_READ_ELSEWHERE = (
    *CONTEXT_FIELDS,
    *EXPERT_COUNTS,
    "use_cache",
    "initializer_range",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


@contextlib.contextmanager
def fields_being_read() -> Iterator[set[str]]:
    """Yield a set that collects the names of the fields, and of RoPE's settings, that are read from any config."""
    names = set(_READ_ELSEWHERE)
    read_attribute = PreTrainedConfig.__getattribute__

    class WatchedRope(dict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            names.add(name)
            value = super().__getitem__(name)
            return WatchedRope(value) if isinstance(value, dict) else value

        def get(self, name: str, default: Any = None) -> Any:
            return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def watched(config: Any, name: str) -> Any:
        value = read_attribute(config, name)
        if "_post_init_done" not in read_attribute(config, "__dict__"):  # a config that is still filling itself in
            return value
        if not sys._getframe(1).f_globals["__name__"].startswith("tinyds."):  # our own reads show nothing
            names.add(type(config).attribute_map.get(name, name))
        return WatchedRope(value) if name == ROPE and type(value) is dict else value

    with mock.patch.object(PreTrainedConfig, "__getattribute__", watched):
        yield names


def ineffective(
    stated: Mapping[str, Any],
    config: ModelConfig,
    read: Collection[str],
    build: Callable[[dict[str, Any]], ModelConfig],
) -> list[str]:
    """Describe each stated field that has no effect. `build` makes the config from other stated fields."""

    def is_read(path: tuple[str, ...]) -> bool:
        return all(name in read for name in path)

    fields = dict(_leaves(fields_of(config)))
    found = []
    for path, value in _leaves(stated):
        own_path = (config.attribute_map.get(path[0], path[0]), *path[1:])
        is_kept = own_path in fields and _same(fields[own_path], value)
        if is_kept and is_read(own_path):
            continue
        try:
            otherwise = dict(_leaves(fields_of(build(_without(stated, path)))))
        except Exception:  # the model cannot do without it
            continue
        changed = {each for each in fields | otherwise if fields.get(each) != otherwise.get(each)}
        restates_a_default = not changed and (is_kept or _is_held_under_another_name(path, value, fields))
        if restates_a_default or any(map(is_read, changed)):
            continue
        outcome = f", and has {shown(fields[own_path])}" if own_path in fields and not is_kept else ""
        found.append(
            f"model.{'.'.join(path)}={shown(value)} has no effect: with these settings, a {config.model_type} model "
            f"does not use it{outcome}"
        )
    return found


def _leaves(fields: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, str(name)))
        else:
            yield (*path, str(name)), value


def _without(fields: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    rest = {name: value for name, value in fields.items() if str(name) != path[0]}
    if len(path) > 1:
        rest[path[0]] = _without(fields[path[0]], path[1:])
    return rest


def _same(held: Any, stated: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return float(held) == float(stated)
    return shown(held) == shown(stated)


def _is_held_under_another_name(path: tuple[str, ...], value: Any, fields: Mapping[tuple[str, ...], Any]) -> bool:
    """RoPE's settings have older spellings, and null asks for whatever the architecture derives."""
    in_rope = [held for each, held in fields.items() if each[0] == ROPE]
    return value is None or (
        path[0].startswith(("rope_", "partial_rotary")) and any(_same(held, value) for held in in_rope)
    )
