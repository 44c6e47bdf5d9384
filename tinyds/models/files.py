"""Reads a model's config as plain data, from a file, a folder or the Hub. No code that comes with it is run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tinyds.config.bare_weights import folder_of_weights, has_config
from tinyds.config.reading import read_mapping
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError, first_line
from tinyds.core.options import option

# A run puts this before the model_type of a stock class that the user's code has changed. Otherwise from_pretrained
# would open its checkpoints as the stock class, without those changes.
CHANGED_TYPE_PREFIX = "changed_"
CHANGED_CONFIG_MODULE = "configuration_changed"  # with which transformers reads that config, if it may run code

_ARCHAI = {
    "arch_type": "model_type",
    "d_model": "n_embd",
    "d_inner": "n_inner",
    "dropatt": "attn_pdrop",
    "max_sequence_length": "n_positions",
}


def config_file_of(name: str) -> dict[str, Any]:
    """The fields in a config file, or in the config.json of a folder or a Hub repository. Bare weights have none."""
    if not has_config(name):
        return {}
    path = Path(folder_of_weights(name)).expanduser()
    if path.is_dir():
        path /= "config.json"
    is_hub_name = not path.exists() and path.suffix != ".json" and len(path.parts) <= 2 and not path.is_absolute()
    if not is_hub_name:
        fields = PreTrainedConfig._decode_special_floats(read_mapping(path))  # transformers' way to store infinity
        fields = _with_the_stock_type(fields)
        return {_ARCHAI.get(key, key): value for key, value in fields.items()} if "arch_type" in fields else fields
    try:
        fields, _ = PreTrainedConfig.get_config_dict(name)
    except Exception as error:  # a Hub error and a bad name share no base class
        raise UserError(
            f"{name} is not a file or folder here, nor a model on the Hub ({first_line(error)})."
        ) from error
    return _with_the_stock_type(fields)


def _with_the_stock_type(fields: dict[str, Any]) -> dict[str, Any]:
    """Undo `folder.own_config_files`."""
    if str(fields.get("model_type")).startswith(CHANGED_TYPE_PREFIX):
        fields["model_type"] = fields["model_type"].removeprefix(CHANGED_TYPE_PREFIX)
        auto_map = fields.get("auto_map", {})
        if auto_map.get("AutoConfig", "").startswith(CHANGED_CONFIG_MODULE):
            del auto_map["AutoConfig"]
    return fields


def own_class_of(name: str) -> str | None:
    """The model class whose code a folder or a repository brings, as `module.Class`."""
    auto_map = config_file_of(name).get("auto_map")
    return auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else None


def opens_as_stock(fields: Mapping[str, Any]) -> bool:
    """Whether transformers knows no class for a config.json but one of its own."""
    return fields.get("model_type") in CONFIG_MAPPING_NAMES and "auto_map" not in fields


def needs_trust(source: str, what: str) -> str:
    return (
        f"{source} brings {what}, which is not run unless you allow it. If you trust it, add "
        f"{option('trust_remote_code')}."
    )


def check_class(source: str, stock_class: str, guard: Guard) -> None:
    """Refuse to use a stock class in place of another that `source` brings, or was saved from."""
    if own_class := own_class_of(source):
        if own_class.rpartition(".")[2] != stock_class:
            raise UserError(needs_trust(source, f"its own class, {own_class}"))
        problem = f"{source} brings its own {stock_class}, which may differ from transformers'"
        guard.refuse("stock-class", problem, f"If you trust its code, add {option('trust_remote_code')}")
        return
    for name in map(str, config_file_of(source).get("architectures") or []):
        if not hasattr(transformers, name) and name.lower() != stock_class.lower():
            problem = f"{source} was saved from a {name}, and would be opened as a {stock_class}"
            guard.refuse("stock-class", problem, "Name that class with model.module")
