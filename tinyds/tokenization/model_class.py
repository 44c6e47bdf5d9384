"""What `transformers` makes of a tokenizer's folder, through the tokenizer class of a particular model.

Such a class has default special tokens, and builds a pipeline of its own around the vocabulary. Importing
`transformers` takes seconds, so prep asks it only about a folder that needs such a class.
"""

from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from tinyds.core.errors import UserError
from tinyds.tokenization.tokenizer import PLAIN_CLASS, TOKENIZER_CONFIG, TOKENIZER_JSON, open_tokenizer, read_fields

_PLAIN_CLASSES = (PLAIN_CLASS, "TokenizersBackend")
_CLASS_ATTRIBUTES = ("padding_side", "truncation_side", "model_max_length", "clean_up_tokenization_spaces")


class OpenedTokenizer(NamedTuple):
    class_name: str
    pipeline: Tokenizer
    config: dict[str, Any]  # what a plain class must be told in order to behave as this one


def names_a_class(folder: Path) -> bool:
    """Whether the folder names a model's own class, by itself or through the model's type."""
    stated = read_fields(folder / TOKENIZER_CONFIG).get("tokenizer_class")
    if stated:
        return stated not in _PLAIN_CLASSES
    return (folder / "config.json").is_file() and not _is_gpt2s_own(folder)


def class_defaults(folder: Path) -> dict[str, str]:
    """The special tokens of GPT-2's class, if that is the folder's. It is prep's default, and so must load quickly."""
    return dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") if _is_gpt2s_own(folder) else {}


def _is_gpt2s_own(folder: Path) -> bool:
    has_no_options = read_fields(folder / TOKENIZER_CONFIG).keys() <= {"model_max_length"}
    is_gpt2 = read_fields(folder / "config.json").get("model_type") == "gpt2"
    return is_gpt2 and has_no_options and (folder / TOKENIZER_JSON).is_file()


def open_with_its_class(folder: Path) -> OpenedTokenizer | None:
    """Open the folder as training would. None if that needs its own code, or gives no `tokenizers` pipeline."""
    try:
        tokenizer = open_tokenizer(folder)
    except UserError:
        return None
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    pipeline = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    pipeline.no_padding()
    pipeline.no_truncation()
    config = {name: getattr(tokenizer, name) for name in _CLASS_ATTRIBUTES}
    config |= tokenizer.special_tokens_map
    config["additional_special_tokens"] = list(map(str, tokenizer.extra_special_tokens))
    return OpenedTokenizer(type(tokenizer).__name__, pipeline, config)
