"""The files of a `transformers` folder, other than its weights."""

import json
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tinyds.models.config import ModelConfig
from tinyds.models.files import CHANGED_CONFIG_MODULE, CHANGED_TYPE_PREFIX
from tinyds.models.spec import ModelSpec

_CONFIG_SOURCE = '''"""Written by tinyds, to read a config.json whose model_type says that it is no stock model."""

import transformers


class {name}(transformers.{name}):
    @classmethod
    def get_config_dict(cls, *arguments, **options):
        fields, options = super().get_config_dict(*arguments, **options)
        return fields | {{"model_type": cls.model_type}}, options
'''


def config_json(config: ModelConfig, architecture: str, dtype: str = "float32") -> bytes:
    """The model's config.json, written so that both transformers 4 and 5 read it alike."""
    fields = json.loads(config.to_json_string()) | {"architectures": [architecture], "dtype": dtype}
    # Mamba's initialization would apply this again to the weights that it has just loaded.
    if fields.get("rescale_prenorm_residual"):
        fields["rescale_prenorm_residual"] = False
    # transformers 4 does not read rope_parameters, and would silently use a theta of 10,000.
    rope = dict(fields.get("rope_parameters") or {})
    if "rope_theta" in rope:
        fields["rope_theta"] = rope.pop("rope_theta")
        if config.model_type == "gpt_neox":
            fields["rotary_emb_base"] = fields["rope_theta"]
            fields["rotary_pct"] = rope.get("partial_rotary_factor", 0.25)
        if rope.get("rope_type", "default") != "default":
            fields["rope_scaling"] = fields["rope_parameters"]
    return _json(fields)


def config_fields(model: ModelSpec, seq_len: int) -> dict[str, Any]:
    """The fields of config.json, with what it takes to build the model again."""
    fields = json.loads(config_json(model.config, model.class_name))
    return fields | model.builder.recorded_fields(model.source_files, seq_len)


def metadata_files(model: ModelSpec, seq_len: int, tokenizer_files: dict[str, bytes]) -> dict[str, bytes]:
    """The content of each of those files, by name. `tokenizer_files` includes the generation config."""
    fields = config_fields(model, seq_len)
    files = {"config.json": _json(fields)} if model.is_stock else own_config_files(fields)
    return {**tokenizer_files, **model.source_files, **files}


def own_config_files(fields: dict[str, Any]) -> dict[str, bytes]:
    """The config.json of a user's own model, written so that transformers never opens it as a stock one.

    Given a model_type that it knows, `from_pretrained` silently takes its own class unless it may run the folder's.
    """
    if fields.get("model_type") not in CONFIG_MAPPING_NAMES:
        return {"config.json": _json(fields)}
    changed = fields | {"model_type": CHANGED_TYPE_PREFIX + fields["model_type"]}
    auto_map = fields.get("auto_map")
    if not auto_map or "AutoConfig" in auto_map:
        return {"config.json": _json(changed)}
    name = CONFIG_MAPPING_NAMES[fields["model_type"]]
    changed["auto_map"] = auto_map | {"AutoConfig": f"{CHANGED_CONFIG_MODULE}.{name}"}
    return {"config.json": _json(changed), f"{CHANGED_CONFIG_MODULE}.py": _CONFIG_SOURCE.format(name=name).encode()}


def _json(fields: dict[str, object]) -> bytes:
    return (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()
