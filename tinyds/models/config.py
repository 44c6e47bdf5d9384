"""From the model section to a `transformers` config. Those accept any key at all, so the checking is done here."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from transformers import AutoConfig
from transformers.activations import ACT2CLS
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from tinyds.config.bare_weights import folder_of_weights, has_config
from tinyds.config.layer import KEYS, suggestion
from tinyds.config.schema import ACTIVATION_FIELDS, ModelSettings
from tinyds.core.errors import UserError, did_you_mean
from tinyds.data.manifest import ChatManifest, Manifest
from tinyds.models.files import config_file_of

ModelConfig = Any  # a transformers.PreTrainedConfig

CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len")
# Fields that say where a config came from, or which code to fetch, rather than what the model is.
_PROVENANCE = ("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "transformers_weights")

ROPE = "rope_parameters"
# Models with RoPE take these, even if their configs do not declare them.
_WITH_ROPE = {"rope_theta", "rope_scaling", "partial_rotary_factor", "head_dim"}
_OF_ANY_ROPE_TYPE = ("rope_theta", "partial_rotary_factor")


def model_config(
    model: ModelSettings, data: Manifest, recorded: dict[str, Any] | None = None, kind: Any = None
) -> ModelConfig:
    """Build and check the config. `kind` is its class, if that is the user's own.

    `recorded` is a checkpoint's record of it, which stands in for model.pretrained.
    """
    fields = _without_our_keys(recorded) if recorded else _inherited_fields(model, kind)
    inherited_type = fields.pop("model_type", None)
    if kind is None:
        kind = _stock_config_class(model, inherited_type)
        if kind.model_type == "arcee" and "arcee" not in (inherited_type, model.model_type):
            fields.setdefault("hidden_act", "silu")  # as in the Llama that it stands for

    refuse_unknown(model.model_extra or {}, kind, "model.")
    stated = as_declared(model.model_extra or {}, kind)
    rope = stated_rope(stated) if ROPE in field_names(kind) else {}
    if rope:
        stated = {name: value for name, value in stated.items() if name not in (ROPE, "rope_scaling")}
    fields = overridden(as_declared(fields, kind), stated)
    if model.activation:
        fields[_activation_field(kind)] = model.activation
    if not (recorded or describing(model.pretrained)):
        fields |= _vocabulary(kind, fields.get("vocab_size"), data)
    elif isinstance(data, ChatManifest) and isinstance(fields.get("vocab_size"), int):
        fields["vocab_size"] = max(fields["vocab_size"], data.vocab_size)  # a chat template may have added tokens
    if rope:  # the architecture first gathers its own from its defaults and the older spellings
        fields[ROPE] = overridden_rope(_build(kind, fields).rope_parameters or {}, rope)
        fields.pop("rope_scaling", None)
    config = _build(kind, fields)
    _check(config, data)
    return config


def describing(pretrained: str | None) -> str | None:
    """model.pretrained, unless that is bare weights, which the other settings must describe."""
    return pretrained if pretrained and has_config(pretrained) else None


def recorded_config(recorded: dict[str, Any]) -> ModelConfig:
    """The config of a stock model that a checkpoint's trainer state records."""
    fields = _without_our_keys(recorded)
    return _build(_config_class(fields.pop("model_type")), fields)


def _without_our_keys(recorded: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in recorded.items() if name not in ("tied_layers", "module")}


def _stock_config_class(model: ModelSettings, inherited_type: str | None) -> Any:
    if inherited_type and model.model_type not in (None, inherited_type):
        raise UserError(
            f"model_type is {model.model_type}, but {model.pretrained or model.config} is a {inherited_type}."
        )
    model_type = inherited_type or model.model_type or "llama"
    if (model_type, model.mlp_type) == ("llama", "plain"):
        model_type = "arcee"  # Llama with an ungated MLP
    return _config_class(model_type)


def pretrained_config(name: str) -> ModelConfig:
    try:
        return AutoConfig.from_pretrained(folder_of_weights(name), trust_remote_code=False)
    except Exception as error:  # a missing folder, a Hub error and a bad field share no base class
        raise UserError(
            f"cannot open a model at {name}: {_reason(error)}. Give a run folder, a transformers folder or a Hub name."
        ) from error


def context_of(config: ModelConfig) -> int | None:
    """The longest sequence that the model takes. None for an architecture with no limit, as with ALiBi."""
    sizes = (getattr(config, name, None) for name in CONTEXT_FIELDS)
    return next((size for size in sizes if size and size > 0), None)


def activation_of(config: ModelConfig) -> str | None:
    values = (getattr(config, name, None) for name in ACTIVATION_FIELDS)
    return next((value for value in values if isinstance(value, str)), None)


def fields_of(config: ModelConfig) -> dict[str, Any]:
    """The config's fields, less those that only say where it came from."""
    return _without_provenance(config.to_dict())


def _without_provenance(fields: dict[str, Any]) -> dict[str, Any]:
    ignored = (*_PROVENANCE, "attn_implementation", "tinyds_module")
    return {name: value for name, value in fields.items() if name not in ignored and not name.startswith("_")}


def _inherited_fields(model: ModelSettings, own_kind: Any) -> dict[str, Any]:
    if own_kind and (source := describing(model.pretrained) or model.config):
        return _without_provenance(config_file_of(source))
    if source := describing(model.pretrained):
        return fields_of(pretrained_config(source))
    if not model.config:
        return {}
    fields = config_file_of(model.config)
    if not (model_type := fields.get("model_type") or model.model_type):
        raise UserError(f"{model.config} has no model_type or arch_type. Add one, or set model.model_type.")
    if not fields.keys() & _PROVENANCE:  # one that transformers wrote may hold fields that it has since retired
        refuse_unknown(fields, _config_class(str(model_type)), f"{model.config}: ")
    return _without_provenance(fields)


def _config_class(model_type: str) -> Any:
    if model_type not in CAUSAL_TYPES:
        raise UserError(
            f"model_type {model_type} is not a causal language model in transformers."
            f"{did_you_mean(model_type.lower(), CAUSAL_TYPES)}"
        )
    return CONFIG_MAPPING[model_type]


def _activation_field(kind: Any) -> str:
    if not (names := [name for name in ACTIVATION_FIELDS if name in field_names(kind)]):
        raise UserError(f"a {kind.model_type} model has a fixed activation. Remove model.activation.")
    return names[0]


def _vocabulary(kind: Any, stated_size: Any, data: Manifest) -> dict[str, Any]:
    if stated_size is not None and type(stated_size) is not int:
        raise UserError(f"model.vocab_size cannot be {stated_size}: it should be a whole number.")
    fields = {
        "vocab_size": max(stated_size or 0, data.vocab_size),
        "bos_token_id": data.bos_id,
        "eos_token_id": data.eos_id,
        "pad_token_id": None,  # nothing is padded, and the row of a pad token would never learn
    }
    required = [field.name for field in dataclasses.fields(kind) if field.type is int]
    if "bos_token_id" in required and data.bos_id is None:
        fields["bos_token_id"] = data.eos_id
    if "pad_token_id" in required:
        fields["pad_token_id"] = data.vocab_size
        fields["vocab_size"] = max(stated_size or 0, data.vocab_size + 1)
    return fields


def _build(kind: Any, fields: dict[str, Any]) -> ModelConfig:
    try:
        config = kind(**copy.deepcopy(fields))  # it changes the mappings that it is given
        heads = vars(config).get("num_attention_heads", 0)
        key_heads = vars(config).get("num_key_value_heads")
        if (
            isinstance(key_heads, int) and key_heads and heads % key_heads and "num_key_value_heads" not in fields
        ):  # Qwen3's default stays 32
            config = kind(**fields, num_key_value_heads=heads)
    except Exception as error:  # each architecture validates in its own way
        raise UserError(f"these settings do not make a {kind.model_type} model: {_reason(error)}.") from error
    return config


def _check(config: ModelConfig, data: Manifest) -> None:
    if getattr(config, "is_heterogeneous", False):
        raise UserError(f"the layers of this {config.model_type} model have configs of their own. Choose another.")
    if getattr(config, "quantization_config", None):
        raise UserError("this model's weights are quantized, and cannot be trained. Start from the unquantized model.")
    if config.sub_configs.keys() & {"text_config", "vision_config"} or config.is_encoder_decoder:
        raise UserError(f"{config.model_type} has several parts. Choose a model_type that is a text decoder alone.")
    for name in ("hidden_size", "num_hidden_layers", "num_attention_heads"):
        if isinstance(size := getattr(config, name, 1), int) and size < 1:
            raise UserError(f"model.{name} must be at least 1, not {size}.")
    key_heads = getattr(config, "num_key_value_heads", None)
    if isinstance(key_heads, int) and key_heads and config.num_attention_heads % key_heads:
        raise UserError(
            f"model.num_key_value_heads {key_heads} does not divide num_attention_heads {config.num_attention_heads}."
        )
    if (activation := activation_of(config)) and activation not in ACT2CLS and config.model_type in CAUSAL_TYPES:
        raise UserError(f"transformers has no activation {activation}.{did_you_mean(activation.lower(), ACT2CLS)}")
    if config.vocab_size < data.vocab_size:
        raise UserError(
            f"the model has {config.vocab_size:,} token ids, but the data's tokenizer has {data.vocab_size:,}. "
            "Pack the data with the model's own tokenizer: tinyds prep YOUR_TEXT --tokenizer MODEL"
        )


def _reason(error: BaseException) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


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
