"""Finds, reads and opens tokenizers' folders, and tells whether two are the same.

Prep and training both go through `tokenizer_folder`, so a name means the same files to both. Training then opens
them with AutoTokenizer. Prep avoids that where it can, because importing torch takes longer than packing 100 MB.
"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from tinyds import migrations
from tinyds.core.errors import UserError, first_line
from tinyds.core.options import option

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


Tokenizer = Any  # whatever AutoTokenizer returns

# Ordinary text on which tokenizers that share a vocabulary may still differ.
PROBES = (
    "Once upon a time, in 1984, THEY'LL say it's 1234567.89...",
    "def f(x):\n    return x  # two  spaces\n\n\tend",
    "naïve café Ελλάδα 吾輩は猫である。",
)
_HUB_ALIASES = {"gpt2": "openai-community/gpt2"}
_HUB_FILES = [
    *TOKENIZER_FILES,
    DEFAULT_TEMPLATE,
    NAMED_TEMPLATES,
    "config.json",  # AutoTokenizer may choose its class by the model's type
    "generation_config.json",
]


def tokenizer_folder(name: str | Path) -> Path:
    """Return the local folder that holds a tokenizer: `name` itself, or the download of that Hub repository."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    name = str(name)
    if path.suffix in (".json", ".model") or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"no tokenizer at {name}. Check the path, or give a Hub name such as gpt2 or OWNER/NAME.")
    return _download(_HUB_ALIASES.get(name, name))


def _download(repository: str) -> Path:
    """Fetch a repository's tokenizer files, at the commit that is cached if any is. A second use needs no network."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    snapshot = None
    try:
        # Another program may have cached only some of the files. Only the repository's listing shows otherwise.
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            get_cached_repo_tree(repository)
            return Path(snapshot_download(repository, allow_patterns=_HUB_FILES, local_files_only=True))
        cached = try_to_load_from_cache(repository, TOKENIZER_JSON)
        snapshot = Path(cached).parent if isinstance(cached, str) else None
        with disable_progress_bars():
            commit = snapshot.name if snapshot else None
            return Path(snapshot_download(repository, revision=commit, allow_patterns=_HUB_FILES))
    except Exception as error:  # the HTTP client's errors come through as they are
        if snapshot and (snapshot / TOKENIZER_CONFIG).exists():  # with no network, the cache has to do
            return snapshot
        raise UserError(
            f"the tokenizer {repository} is not a file or folder here, and cannot be fetched from the Hub "
            f"({first_line(error)}). Check the name and the network. With no network, prep can train a tokenizer: "
            f"{option('tokenizer')} spm:8192."
        ) from error


def open_tokenizer(name: str | Path) -> Tokenizer:
    """Open a folder or a Hub name as a `transformers` tokenizer. No code that comes with it is run."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = tokenizer_folder(name)
    config = migrations.upgrade_tokenizer_config(read_fields(folder / TOKENIZER_CONFIG))
    splits_special_tokens = config.get("split_special_tokens", False)
    # Beside a few types of model, such as qwen2, AutoTokenizer would overrule the class that prep wrote.
    is_plain = config.get("tokenizer_class") == PLAIN_CLASS
    opener = PreTrainedTokenizerFast if is_plain else AutoTokenizer
    try:
        tokenizer = opener.from_pretrained(folder, trust_remote_code=False, split_special_tokens=splits_special_tokens)
    except Exception as error:  # transformers and tokenizers raise every kind, bare Exception included
        raise UserError(f"cannot open a tokenizer from {name}: {first_line(error)}.") from error
    # Given a model's folder with no tokenizer in it, transformers makes up an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{name} holds no tokenizer. Put the tokenizer's files beside the model.")
    return tokenizer


def same_tokenizer(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether ids mean the same to both. Special tokens that only one has appended, such as a pad, do not count."""
    return _ids_carry_over(first, second) and _ids_carry_over(second, first)


def _ids_carry_over(source: Tokenizer, target: Tokenizer) -> bool:
    """Whether each of `source`'s tokens has the same id in `target`, or was appended past the end of `target`."""
    target_ids = target.get_vocab()
    target_size = len(target)
    added = source.get_added_vocab()
    for token, token_id in source.get_vocab().items():
        appended = token in added and token_id >= target_size
        if target_ids.get(token) != token_id and not appended:
            return False
    return True


def is_overruled_beside(config: Any, folder: Path) -> bool:
    """Whether AutoTokenizer will work otherwise once the tokenizer in `folder` lies beside this model's config."""
    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS

    def round_trip(tokenizer: Tokenizer) -> Any:
        ids = tokenizer(list(PROBES))["input_ids"]
        return ids, tokenizer.batch_decode(ids)

    if config.model_type not in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS:
        return False
    try:
        overruled = round_trip(AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False))
    except Exception:  # the model's class cannot even read this kind of vocabulary
        return True
    return overruled != round_trip(open_tokenizer(folder))


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Encode a prompt as the start of a document: with any BOS that the tokenizer adds, and with no EOS.

    A special token's text becomes its id. With no BOS, an empty prompt is the EOS that precedes every document.
    """
    ids = tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
    example = tokenizer("a", return_special_tokens_mask=True)
    is_added = example["special_tokens_mask"]
    bos = example["input_ids"][:1] if is_added[:1] == [1] and not all(is_added) else []
    if ids[:1] == bos:  # a chat template writes the BOS itself
        bos = []
    return [*bos, *ids] or [tokenizer.eos_token_id]
