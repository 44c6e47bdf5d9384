"""Reads the files of an existing tokenizer into a `Vocabulary`. No code that comes with them is ever run."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, processors

from tinyds.core.errors import UserError, first_line
from tinyds.tokenization.byte_level import MINBPE_HEADER, byte_level, read_minbpe
from tinyds.tokenization.model_class import class_defaults, names_a_class, open_with_its_class
from tinyds.tokenization.tokenizer import TOKENIZER_JSON, read_fields, token_name, tokenizer_config, tokenizer_folder
from tinyds.tokenization.vocabulary import Vocabulary, same_ids

_MAIN_FILES = (TOKENIZER_JSON, "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_FORMS = "Give a Hub name, a folder, a tokenizer.json, a SentencePiece or minbpe .model, spm:N or bpe:N."


def load_vocabulary(name: str, note: Callable[[str], None]) -> Vocabulary:
    """Load the tokenizer that `name` stands for: a file, a folder, or a repository on the Hub."""
    path = Path(name).expanduser()
    try:
        if path.is_file() and path.name == TOKENIZER_JSON:  # the files beside it describe it, and name its EOS
            return _from_folder(name, path.parent, note)
        if path.is_file():
            return _from_file(path, {}, note)
        return _from_folder(name, tokenizer_folder(name), note)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(f"cannot read the tokenizer {name} ({first_line(error)}). {_FORMS}") from error


def _from_folder(name: str, folder: Path, note: Callable[[str], None]) -> Vocabulary:
    """Read a folder's own files, and turn to transformers where they alone do not make the whole tokenizer."""
    config = _config(folder)
    notes: list[str] = []  # held back, since they are untrue if transformers' reading is the one used
    vocabulary = _from_own_files(folder, config, notes.append)
    if vocabulary is None or not _is_whole(vocabulary, folder, config):
        opened = open_with_its_class(folder)
        if opened:
            rebuilt_notes: list[str] = []
            rebuilt = Vocabulary(opened.pipeline, config | opened.config, rebuilt_notes.append)
            if vocabulary is None or not _packs_alike(vocabulary, rebuilt):
                vocabulary, notes = rebuilt, rebuilt_notes
    if vocabulary is None:
        raise UserError(f"{name} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt. {_FORMS}")
    for text in notes:
        note(text)
    vocabulary.note = note
    vocabulary.class_folder = folder if names_a_class(folder) or not (folder / TOKENIZER_JSON).is_file() else None
    return vocabulary


def _from_own_files(folder: Path, config: dict[str, Any], note: Callable[[str], None]) -> Vocabulary | None:
    for main in _MAIN_FILES:
        if (folder / main).is_file():
            return _from_file(folder / main, config, note)
    vocab = folder / "vocab.json"
    merges = folder / "merges.txt"
    if vocab.is_file() and merges.is_file():
        return Vocabulary(byte_level(models.BPE.from_file(str(vocab), str(merges))), config, note)
    return None


def _is_whole(vocabulary: Vocabulary, folder: Path, config: dict[str, Any]) -> bool:
    """Whether the folder has a tokenizer.json, with an id for the EOS and each added token that its configs list."""
    added = config.get("added_tokens_decoder") or {}
    names = [*map(token_name, added.values()), *read_fields(folder / "added_tokens.json")]
    names.append(token_name(config.get("eos_token")))
    has_all = all(vocabulary.tokenizer.token_to_id(name) is not None for name in names if name)
    return has_all and (folder / TOKENIZER_JSON).is_file()


def _packs_alike(own: Vocabulary, rebuilt: Vocabulary) -> bool:
    if (own.bos_id, own.eos_id) != (rebuilt.bos_id, rebuilt.eos_id):
        return False
    if own.sentencepiece:  # which is the authority on how its model encodes
        return own.tokenizer.get_vocab() == rebuilt.tokenizer.get_vocab()
    return same_ids(own.tokenizer, rebuilt.tokenizer)


def _from_file(path: Path, config: dict[str, Any], note: Callable[[str], None]) -> Vocabulary:
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the tokenizer. Run `git lfs pull` in its repository.")
    start = content[:64].decode(json.detect_encoding(content), "ignore")
    if start.startswith(MINBPE_HEADER):
        return Vocabulary(read_minbpe(_text(content)), config, note)
    if path.suffix.lower() == ".json" or start.startswith("{"):
        return Vocabulary(Tokenizer.from_str(_text(content)), config, note)
    if _TIKTOKEN_LINE.match(content):
        raise UserError(
            f"{path} is a tiktoken file, which lacks the pattern that splits words, and the special tokens. "
            "Give the model's tokenizer.json, or its Hub name."
        )
    return _from_sentencepiece(content, config, note)


def _from_sentencepiece(model: bytes, config: dict[str, Any], note: Callable[[str], None]) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    from tinyds.tokenization.sentencepiece_model import convert

    try:
        original = SentencePieceProcessor(model_proto=model)
    except RuntimeError as error:  # its message is a line of its own source code
        raise ValueError("it is neither JSON nor a whole SentencePiece or minbpe model") from error
    tokenizer = convert(model)
    ids = {"bos_token": original.bos_id(), "eos_token": original.eos_id(), "unk_token": original.unk_id()}
    names = {role: original.id_to_piece(index) for role, index in ids.items() if index >= 0}
    bos = names.get("bos_token")
    if bos and config.get("add_bos_token"):
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, ids["bos_token"])])
    return Vocabulary(tokenizer, names | config, note, original)


def _config(folder: Path) -> dict[str, Any]:
    """The tokenizer's config, with the special tokens of the older special_tokens_map.json."""
    config = {key: value for key, value in tokenizer_config(folder).items() if value not in (None, "")}
    older = {key: value for key, value in read_fields(folder / "special_tokens_map.json").items() if value}
    # transformers lets the older file win, unless the config is recent enough to list the added tokens.
    merged = older | config if "added_tokens_decoder" in config else config | older
    return class_defaults(folder) | merged


def _text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content))
