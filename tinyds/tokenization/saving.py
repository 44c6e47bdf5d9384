"""Saves a `Vocabulary` so that AutoTokenizer makes of it what it makes of the original tokenizer."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tinyds.core.files import write_json, write_text
from tinyds.tokenization.files import PLAIN_CLASS, TOKENIZER_CONFIG, TOKENIZER_JSON, token_name
from tinyds.tokenization.tokenizer import PROBES

# These keys say where a tokenizer came from, or repeat what tokenizer.json holds.
_LEFT_OUT = {
    *("tokenizer_class", "processor_class", "name_or_path", "backend", "is_local", "local_files_only"),
    *("added_tokens_decoder", "add_bos_token", "add_eos_token", "model_specific_special_tokens"),
}
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


def save_tokenizer(folder: Path, pipeline: Tokenizer, config: dict[str, Any]) -> None:
    """Write tokenizer.json and its config, in a form that needs no tokenizer class of a particular model."""
    fields = {key: value for key, value in config.items() if key not in _LEFT_OUT and not key.endswith("_file")}
    fields = {
        "clean_up_tokenization_spaces": False,
        "padding_side": "right",  # migrations.py relies on this key being there
        **_without_unknown_tokens(fields, pipeline),
        "tokenizer_class": PLAIN_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_text(folder / TOKENIZER_JSON, pipeline.to_str())
    write_json(folder / TOKENIZER_CONFIG, dict(sorted(fields.items())))


def _without_unknown_tokens(config: dict[str, Any], pipeline: Tokenizer) -> dict[str, Any]:
    """Give special tokens as text, less those that have no id: transformers would add them, beyond the model's ids."""

    def known(token: Any) -> str | None:
        name = token_name(token)
        return name if name and pipeline.token_to_id(name) is not None else None

    kept: dict[str, Any] = {}
    for key, value in config.items():
        if key in _TOKEN_LISTS and isinstance(value, dict):
            kept[key] = {role: name for role, token in value.items() if (name := known(token))}
        elif key in _TOKEN_LISTS:  # transformers 4 takes a list only under the older name
            names = [*kept.get(_TOKEN_LISTS[0], []), *filter(None, map(known, value or []))]
            kept[_TOKEN_LISTS[0]] = list(dict.fromkeys(names))
        elif not (key.endswith("_token") and token_name(value)):
            kept[key] = value
        elif known(value):
            kept[key] = known(value)
    return kept


def same_ids(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether two pipelines have one vocabulary, and give the same ids for ordinary text."""

    def ids(pipeline: Tokenizer) -> list[list[int]]:
        return [pipeline.encode(text, add_special_tokens=False).ids for text in PROBES]

    return first.get_vocab() == second.get_vocab() and ids(first) == ids(second)
