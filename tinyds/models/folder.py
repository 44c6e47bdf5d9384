"""The files of a `transformers` folder, other than its weights."""

import json
from typing import Any

from tinyds.models.config import ModelConfig
from tinyds.models.own.build import OwnModel
from tinyds.models.own.saved import RECORD_KEY, ModuleRecord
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


def metadata_files(model: ModelSpec, seq_len: int, tokenizer_files: dict[str, bytes]) -> dict[str, bytes]:
    """The content of each of those files, by name. `tokenizer_files` includes the generation config."""
    config = config_json(model.config, model.class_name)
    if model.own is None:
        return tokenizer_files | {"config.json": config}
    code = model.own.code
    record = ModuleRecord(
        reference=code.reference,
        files=sorted(code.files),
        arguments=dict(model.own.arguments),
        seed=model.own.seed,
        blocks_module=model.settings.blocks_module,
        head_module=model.settings.head_module,
        seq_len=seq_len,
    )
    fields = json.loads(config) | {RECORD_KEY: record.model_dump(mode="json")} | _auto_map(model.own)
    return {**tokenizer_files, **code.files, "config.json": _json(fields)}


def _auto_map(own: OwnModel) -> dict[str, Any]:
    """The entry with which `from_pretrained(trust_remote_code=True)` finds a subclass, if it is in a file."""
    file, _, name = own.code.reference.rpartition(":")
    if own.config is None or file not in own.code.files:
        return {}
    classes = {"AutoModelForCausalLM": f"{file.removesuffix('.py')}.{name}"}
    config_class = type(own.config)
    config_module = config_class.__module__.rpartition(".")[2]
    if f"{config_module}.py" in own.code.files:
        classes["AutoConfig"] = f"{config_module}.{config_class.__name__}"
    return {"auto_map": classes}


def _json(fields: dict[str, object]) -> bytes:
    return (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()
