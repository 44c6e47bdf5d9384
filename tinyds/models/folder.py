"""The files of a `transformers` folder, other than its weights."""

import json
from typing import Any

from tinyds.models.config import ModelConfig
from tinyds.models.files import CHANGED_TYPE_PREFIX, opens_as_stock
from tinyds.models.spec import ModelSpec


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
    if not model.is_stock and opens_as_stock(fields):
        fields["model_type"] = CHANGED_TYPE_PREFIX + fields["model_type"]
    return {**tokenizer_files, **model.source_files, "config.json": _json(fields)}


def _json(fields: dict[str, object]) -> bytes:
    return (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()
