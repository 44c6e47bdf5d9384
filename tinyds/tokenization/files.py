"""Reads the files of a tokenizer's folder, for copying them beside a model. This needs no `transformers`."""

import json
import re
from pathlib import Path
from typing import Any

from tinyds import migrations
from tinyds.core.errors import UserError, first_line

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# A model's own tokenizer class rebuilds the pipeline in its own way; this one loads tokenizer.json as it is.
PLAIN_CLASS = "PreTrainedTokenizerFast"
# Glob patterns of the files that hold a tokenizer, apart from its chat templates.
TOKENIZER_FILES = (
    "tokenizer*",
    "spiece.model",
    "sentencepiece*.model",
    "spm*.model",
    "vocab.*",
    "merges.txt",
    "bpe.codes",
    "emoji.json",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
)
DEFAULT_TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


def read_fields(path: Path) -> dict[str, Any]:
    """The fields of a JSON config, or none if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy or download it again.") from error


def json_bytes(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


def token_name(token: Any) -> str | None:
    """A special token's text. Older configs give each token as an object."""
    name = token.get("content") if isinstance(token, dict) else token
    return name if isinstance(name, str) else None


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """The folder's tokenizer_config.json, with every chat template in it."""
    config = migrations.upgrade_tokenizer_config(read_fields(folder / TOKENIZER_CONFIG))
    config.pop("auto_map", None)  # it names code, which is neither run nor copied
    paths = {"default": folder / DEFAULT_TEMPLATE} | {path.stem: path for path in sorted(folder.glob(NAMED_TEMPLATES))}
    # As in transformers, templates in files take the place of those in the config.
    templates = {name: path.read_text("utf-8") for name, path in paths.items() if path.is_file()}
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    return config


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    """The content of each of the tokenizer's files, by name, with the config as `tokenizer_config` gives it."""
    paths = sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern))
    files = {path.name: path.read_bytes() for path in paths if path.is_file() and _is_tokenizer_data(path)}
    config = tokenizer_config(folder)
    if config != read_fields(folder / TOKENIZER_CONFIG):
        files[TOKENIZER_CONFIG] = json_bytes(config)
    return files


def _is_tokenizer_data(path: Path) -> bool:
    """Rule out code, and strays such as "tokenizer (1).json", whose names a list of checksums could not hold."""
    return path.suffix != ".py" and re.fullmatch(r"[\w.-]+", path.name, re.ASCII) is not None
