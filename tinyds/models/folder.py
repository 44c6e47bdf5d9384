"""A model's `transformers` folder: writes the files beside its weights, and opens one to use the model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tinyds.config.schema import ModelSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.user_code import users_traceback
from tinyds.models.adapter import ModelAdapter
from tinyds.models.config import ModelConfig, context_of, pretrained_config
from tinyds.models.files import CHANGED_CONFIG_MODULE, CHANGED_TYPE_PREFIX, config_file_of
from tinyds.models.own.build import OwnBuilder, config_class_of
from tinyds.models.own.saved import RECORD_KEY, code_of, record_in
from tinyds.models.pretrained import about_unused, load_into, load_pretrained, refuse_unused
from tinyds.models.probe import Traits
from tinyds.models.skeleton import adapt_stock
from tinyds.models.spec import ModelSpec
from tinyds.models.stock import StockBuilder

_CONFIG_SOURCE = '''"""Written by tinyds, to read a config.json whose model_type says that it is no stock model."""

import transformers


class {name}(transformers.{name}):
    @classmethod
    def get_config_dict(cls, *arguments, **options):
        fields, options = super().get_config_dict(*arguments, **options)
        return fields | {{"model_type": cls.model_type}}, options
'''

_DEFAULT_LENGTH = 1024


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


@dataclass(frozen=True)
class SavedModel:
    model: ModelAdapter
    traits: Callable[[], Traits]  # which take a while to find, and which generating does not need
    context: int | None  # for generating. A module with no limit of its own keeps to the length that it was trained on


def open_model(source: str, trust_remote_code: bool, guard: Guard) -> SavedModel:
    code = code_of(source, trust_remote_code)
    if code is None:
        config, settings = pretrained_config(source), ModelSettings()
        return SavedModel(
            adapt_stock(load_pretrained(source, guard), config),
            lambda: ModelSpec.of(settings, StockBuilder(settings, config), config.vocab_size, _DEFAULT_LENGTH).traits,
            context_of(config),
        )

    record, fields = record_in(source), config_file_of(source)
    fields.pop(RECORD_KEY, None)
    if not isinstance(fields.get("vocab_size"), int):
        raise UserError(f"the config.json of {source} has no vocab_size.")
    kind = config_class_of(code.factory)
    with users_traceback(f"reading the config of {source}"):
        config = kind.from_dict(fields | {"dtype": torch.float32}) if kind else None
    settings = (
        ModelSettings(**record.model_dump(include={"blocks_module", "head_module"})) if record else ModelSettings()
    )
    builder = OwnBuilder(settings, code, config, {}, seed=0)
    if record:
        builder = OwnBuilder(settings, code, config, record.exact_arguments(), record.seed, record.init_method)
    seq_len = record.seq_len if record else _DEFAULT_LENGTH
    # A padded head scores more ids than the embedding may have, so the probe keeps to the first few.
    spec = ModelSpec.of(settings, builder, min(fields["vocab_size"], 100), seq_len)
    model = spec.build()
    _, unused = load_into(model.module.eval(), source, may_lack=False)
    if unused and record:  # the code has built another model than the one that was saved
        raise UserError(f"{about_unused(model.module, source, unused)}.")
    refuse_unused(model, source, unused, guard)
    return SavedModel(model, lambda: spec.traits, context_of(spec.config) or seq_len)
