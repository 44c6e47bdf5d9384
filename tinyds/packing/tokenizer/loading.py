"""Finished tokenizers: a file, a folder, or a name on the Hub. No code of theirs is ever run."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, processors

from tinyds.errors import UserError, first_line
from tinyds.files import sniff_encoding
from tinyds.packing.tokenizer.byte_level import MINBPE_HEADER, byte_level, read_minbpe
from tinyds.packing.tokenizer.vocabulary import Vocabulary

_ALIASES = {"gpt2": "openai-community/gpt2"}
_MAIN_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_FORMS = "Give a Hub name, a folder, a tokenizer.json, a SentencePiece or minbpe .model, spm:N or bpe:N."

Find = Callable[[str], Path | None]


def load_vocabulary(name: str, note: Callable[[str], None]) -> Vocabulary:
    path = Path(name).expanduser()
    try:
        if path.is_file():
            # A tokenizer.json is described by the config beside it, which names its EOS.
            config = _config(partial(_in_folder, path.parent)) if path.name == "tokenizer.json" else {}
            return _from_file(path, config, note)
        if path.is_dir():
            return _from_files(name, partial(_in_folder, path), note)
        if path.suffix in (".json", ".model") or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise UserError(f"no tokenizer at {name}. {_FORMS}")
        return _from_files(name, partial(_on_hub, _ALIASES.get(name, name)), note)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(f"cannot read the tokenizer {name} ({first_line(error)}). {_FORMS}") from error


def _from_files(name: str, find: Find, note: Callable[[str], None]) -> Vocabulary:
    if main := next(filter(None, map(find, _MAIN_FILES)), None):
        return _from_file(main, _config(find), note)
    if (vocab := find("vocab.json")) and (merges := find("merges.txt")):
        return Vocabulary(byte_level(models.BPE.from_file(str(vocab), str(merges))), _config(find), note)
    raise UserError(f"{name} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt. {_FORMS}")


def _from_file(path: Path, config: dict[str, Any], note: Callable[[str], None]) -> Vocabulary:
    content = path.read_bytes()
    start = content[:64].decode(sniff_encoding(content[:64]), "ignore")
    if start.startswith(MINBPE_HEADER):
        return Vocabulary(read_minbpe(_text(content)), config, note)
    if path.suffix.lower() == ".json" or start.startswith("{"):
        return Vocabulary(Tokenizer.from_str(_text(content)), config, note)
    return _from_sentencepiece(content, config, note)


def _from_sentencepiece(model: bytes, config: dict[str, Any], note: Callable[[str], None]) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    from tinyds.packing.tokenizer.sentencepiece_model import convert

    original, tokenizer = SentencePieceProcessor(model_proto=model), convert(model)
    ids = {"bos_token": original.bos_id(), "eos_token": original.eos_id(), "unk_token": original.unk_id()}
    names = {role: original.id_to_piece(index) for role, index in ids.items() if index >= 0}
    if config.get("add_bos_token") and (bos := names.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, ids["bos_token"])])
    return Vocabulary(tokenizer, {**names, **config}, note, original)


def _config(find: Find) -> dict[str, Any]:
    def read(name: str) -> dict[str, Any]:
        path = find(name)
        return json.loads(_text(path.read_bytes())) if path else {}

    config = read("tokenizer_config.json")
    return config if config.get("eos_token") else {**config, **read("special_tokens_map.json")}


def _text(content: bytes) -> str:
    return content.decode(sniff_encoding(content[:4096]))


def _in_folder(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _on_hub(repository: str, name: str) -> Path | None:
    """The cache is asked first, so that a second prep needs no network and gets the same tokenizer."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if (cached := try_to_load_from_cache(repository, name)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the HTTP client's errors come through as they are
        # Offline, a cache that has the tokenizer itself is taken to have all that goes with it.
        if name not in _MAIN_FILES and isinstance(try_to_load_from_cache(repository, "tokenizer_config.json"), str):
            return None
        raise UserError(
            f"{repository} is not a file or folder here, and cannot be fetched from the Hub ({first_line(error)}). "
            "Check the name and the network, or train a tokenizer offline with --tokenizer spm:8192."
        ) from error
