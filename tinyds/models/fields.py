"""The fields of a `transformers` config: which ones an architecture has, and how stated values go into them."""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tinyds.config.layer import KEYS, suggestion
from tinyds.core.errors import UserError, did_you_mean

ROPE = "rope_parameters"
# Models with RoPE take these, even if their configs do not declare them.
_WITH_ROPE = {"rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim"}
_OF_ANY_ROPE_TYPE = ("rope_theta", "partial_rotary_factor")


def field_names(kind: Any) -> set[str]:
    names = {*inspect.signature(kind).parameters, *kind.attribute_map} - {"kwargs"}
    with contextlib.suppress(Exception):  # a few configs have no defaults that are valid together
        names |= kind().to_dict().keys()
    return names | (_WITH_ROPE if ROPE in names else set())


def refuse_unknown(fields: Mapping[str, Any], kind: Any, prefix: str) -> None:
    known = field_names(kind)
    for name in fields.keys() - known:
        ours = [key.removeprefix("model.") for key in KEYS if key.startswith("model.")]
        misplaced = any(key.endswith(f".{name}") for key in KEYS)
        common = {its: usual for usual, its in CONFIG_MAPPING["gpt2"].attribute_map.items()}  # nanoGPT's names
        hint = suggestion(name) if misplaced else did_you_mean(common.get(name, name), [*sorted(known), *ours])
        raise UserError(f"{prefix}{name} is not a setting of a {kind.model_type} model.{hint or ' Remove it.'}")


def as_declared(fields: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Give each field the architecture's own name for it, such as n_embd for hidden_size, and its declared type."""
    types = {field.name: field.type for field in dataclasses.fields(kind)} | {"rope_theta": float, "head_dim": int}
    renamed = {kind.attribute_map.get(name, name): value for name, value in fields.items()}
    return {name: converted(value, types.get(name, Any)) for name, value in renamed.items()}


def converted(value: Any, annotation: Any) -> Any:
    """Convert "64" or 64.0 to an int if that is wanted, and so on. A value that does not convert stays as it is."""
    if type(value) not in (str, int, float) or annotation is Any:
        return value
    for read in (type(value), float):  # pydantic reads 50e3 as an int, but not "50e3"
        with contextlib.suppress(Exception):  # some annotations are beyond it too
            return TypeAdapter(annotation).validate_python(read(value))
    return value


def overridden(fields: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Put stated values over a config's. A mapping changes only the entries that it has."""
    result = dict(fields)
    for name, value in stated.items():
        if isinstance(value, Mapping) and isinstance(result.get(name), Mapping):
            result[name] = overridden(result[name], value)
        else:
            result[name] = value
    return result


def stated_rope(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings among the stated fields, in whichever of transformers' spellings, as `rope_parameters`."""
    rope: dict[str, Any] = {}
    for name in ("rope_scaling", ROPE):
        if name in stated and stated[name] is None:
            rope["rope_type"] = "default"
        elif name in stated and not isinstance(stated[name], Mapping):
            raise UserError(f"model.{name} takes keys, such as model.{name}.rope_type=linear.")
        elif name in stated:
            rope |= stated[name]
    if "type" in rope:
        rope["rope_type"] = rope.pop("type")
    rope |= {name: stated[name] for name in _OF_ANY_ROPE_TYPE if stated.get(name) is not None}
    return {name: converted(value, int | float) if isinstance(value, str) else value for name, value in rope.items()}


def overridden_rope(rope: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Put stated RoPE settings over a config's. Where each kind of layer has its own, they go to full attention."""
    if isinstance(rope.get("full_attention"), Mapping):
        by_layer = {name: value for name, value in stated.items() if name in rope}
        general = {name: value for name, value in stated.items() if name not in rope}
        return overridden(rope, by_layer) | {
            "full_attention": overridden_rope(rope["full_attention"], by_layer.get("full_attention", {}) | general)
        }
    if stated.get("rope_type", rope.get("rope_type")) != rope.get("rope_type"):
        rope = {name: value for name, value in rope.items() if name in _OF_ANY_ROPE_TYPE}
    return overridden(rope, stated)
