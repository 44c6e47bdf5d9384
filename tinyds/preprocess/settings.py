"""Prep's settings. Each is a flag, an argument of `tinyds.prep`, and a key of a recipe file, which those override."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tinyds.config.reading import read_mapping
from tinyds.core.allow import allowed_names
from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.files import bundled
from tinyds.core.options import ALLOW, Flag, option
from tinyds.storage.urls import NOT_A_PATH, StorageUrl, is_storage_url, is_url, problem_with_location

HELD_OUT = ("validation", "test")
_MOST_FILTERS = 250  # a verdict is one byte
_TEXT_KEYS = (
    "scheduler",
    "filter",
    "decontaminate",
    "sources",
    "out",
    "tokenizer",
    "text_column",
    "text-column",
    "separator",
    "chat_template",
    "chat-template",
)


class PrepSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    sources: list[str] = []
    out: Annotated[Path, Flag("the folder to write", "DIR")] = Path("data/packed")
    tokenizer: Annotated[
        str | None,
        Flag(
            "an existing tokenizer (a Hub name, a folder, a tokenizer.json, or a SentencePiece or minbpe .model), "
            "or spm:N or bpe:N to train a SentencePiece or byte-level BPE tokenizer of N tokens on your text "
            "(default: gpt2, or spm:4096 for the built-in corpus)",
            "T",
        ),
    ] = None
    block_size: Annotated[
        PositiveInt,
        Flag(
            "tokens in a block, and training's default sequence length. Unless it is stated, a block of conversations "
            "fits the longest, up to the model's context",
            "N",
        ),
    ] = 1024
    validation: Annotated[
        float | str | None,
        Flag(
            "the validation split: a source, a fraction of the training text such as 0.05, or 0 for none "
            "(default: the source's own split, or else 3%, and less of a large corpus)",
            "SOURCE|FRACTION",
        ),
    ] = None
    test: Annotated[
        float | str | None,
        Flag(
            "the test split: a source, a fraction of the training text, or 0 for none "
            "(default: the source's own split, or else none)",
            "SOURCE|FRACTION",
        ),
    ] = None
    text_column: Annotated[
        str | None,
        Flag(
            "the column that holds the text, or a field inside one such as messages.content "
            "(default: found by name or type)",
            "C",
        ),
    ] = None
    separator: Annotated[
        str | None,
        Flag(
            "what divides a text file into documents: line, blank-line or any string, with escapes such as \\n and "
            "\\0 (default: <|endoftext|> lines)",
            "S",
        ),
    ] = None
    encoding: Annotated[str | None, Flag("the encoding of files with no byte-order mark (default: UTF-8)", "E")] = None
    limit: Annotated[PositiveInt | None, Flag("read only the first N documents of the training sources", "N")] = None
    skip_bad_records: Annotated[bool, Flag("skip and count broken records, instead of stopping at one")] = False
    parse_special_tokens: Annotated[
        bool,
        Flag("pack the text of a special token, such as <|im_start|>, as that token's id (default: as ordinary text)"),
    ] = False
    filter: Annotated[
        tuple[str | Callable[..., Any], ...],
        Flag(
            "a function of a record, as a dict, that returns whether to train on it; may be repeated",
            "FILE.py:NAME",
            is_repeated=True,
        ),
    ] = ()
    decontaminate: Annotated[
        tuple[str, ...],
        Flag("remove the documents that share a long phrase with an item of these tasks", "TASK", takes_many=True),
    ] = ()
    dedup: Annotated[
        Literal["exact", "near"] | None,
        Flag("keep only the first of each set of copies: exact ones, or near ones too", choices=("exact", "near")),
    ] = None
    chat: Annotated[bool, Flag("pack conversations, to train on the assistant's answers alone")] = False
    preferences: Annotated[bool, Flag("pack pairs of a chosen and a rejected answer, for DPO")] = False
    chat_template: Annotated[
        str | None,
        Flag("a Jinja file, a template's text, or chatml (default: the tokenizer's own, or else chatml)", "T"),
    ] = None
    workers: Annotated[
        PositiveInt | None, Flag("tokenizer threads; the output does not depend on them (default: every core)", "N")
    ] = None
    scheduler: Annotated[
        str | None, Flag("run on the Dask cluster at this address; the output does not depend on it", "ADDRESS")
    ] = None
    overwrite: Annotated[bool, Flag("replace packed data in --out, once the new data is complete")] = False
    allow: Annotated[tuple[str, ...], ALLOW] = ()

    @field_validator("allow", mode="before")
    @classmethod
    def _known_refusals(cls, value: Any) -> tuple[str, ...]:
        return allowed_names(_as_list(value))

    @field_validator("sources", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> list[Any]:
        sources = value if isinstance(value, list | tuple) else [value]
        return [_path_as_text(source) for source in sources]

    @field_validator("filter", "decontaminate", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> list[Any]:
        return [_path_as_text(each) for each in _as_list(value)]

    @field_validator("scheduler")
    @classmethod
    def _not_a_dashboard(cls, value: str | None) -> str | None:
        if value is not None and (not value.strip() or value.startswith(("http:", "https:"))):
            raise ValueError("it must be the address that `dask scheduler` prints, such as tcp://HOST:8786")
        return value

    @field_validator("filter")
    @classmethod
    def _not_too_many(cls, value: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(value) > _MOST_FILTERS:
            raise ValueError(f"there may be {_MOST_FILTERS} at most")
        return value

    @field_validator("tokenizer", "chat_template", mode="before")
    @classmethod
    def _name_or_path(cls, value: Any) -> Any:
        return _path_as_text(value)

    @field_validator(*HELD_OUT, mode="before")
    @classmethod
    def _fraction_or_source(cls, value: Any) -> Any:
        try:
            fraction = float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else float(value)
        except (TypeError, ValueError):
            return _path_as_text(value)
        if not 0 <= fraction < 1:
            raise ValueError("a fraction is at least 0 and below 1, such as 0.05")
        return fraction

    @field_validator("sources", "out", "tokenizer", *HELD_OUT, mode="before")
    @classmethod
    def _path_or_storage_url(cls, value: Any, field: ValidationInfo) -> Any:
        for name in value if isinstance(value, list | tuple) else [value]:
            if _is_remote(str(name)) and (problem := problem_with_location(str(name))):
                where = "the source" if field.field_name == "sources" else option(str(field.field_name))
                raise UserError(f"cannot use {where} {name}: {problem}.")
        return StorageUrl.parse(value).output_path if field.field_name == "out" and is_storage_url(value) else value

    @field_validator("separator", "text_column", mode="before")
    @classmethod
    def _as_typed(cls, value: Any) -> Any:
        """Restore non-ASCII characters, which an ASCII locale passes from the command line as escaped bytes."""
        return value.encode(errors="surrogateescape").decode() if isinstance(value, str) else value

    @field_validator("separator")
    @classmethod
    def _not_empty(cls, value: str | None) -> str | None:
        if value == "":
            raise ValueError("give `line`, `blank-line`, or the text that stands between documents")
        return value

    @field_validator("encoding")
    @classmethod
    def _known_codec(cls, value: str | None) -> str | None:
        if value is None:
            return None
        try:
            "a".encode(value)  # unlike codecs.lookup, this also refuses codecs such as base64
        except LookupError:
            raise ValueError("no such text encoding. Common ones are utf-8, cp1252, latin-1 and shift_jis") from None
        return value

    @model_validator(mode="after")
    def _something_left_to_train_on(self) -> "PrepSettings":
        if sum(share for share in (self.validation, self.test) if isinstance(share, float)) >= 1:
            raise UserError(
                f"{option('validation')} and {option('test')} together leave nothing to train on. Lower them."
            )
        return self

    @model_validator(mode="after")
    def _chat_has_what_it_needs(self) -> "PrepSettings":
        if self.chat_template is not None and not self.packs_conversations:
            raise UserError(f"{option('chat_template')} is for conversations. Add {option('chat')} as well.")
        if self.chat and not self.sources:
            raise UserError(f"{option('chat')} needs a source of conversations, such as chats.jsonl.")
        if self.preferences and not self.sources:
            raise UserError(f"{option('preferences')} needs a source of pairs, such as pairs.jsonl.")
        return self

    @property
    def packs_conversations(self) -> bool:
        """Alone, or in pairs."""
        return self.chat or self.preferences

    @property
    def curates(self) -> bool:
        return bool(self.filter or self.decontaminate or self.dedup)

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or ("gpt2" if self.sources else "spm:4096")


def resolve_settings(flags: dict[str, Any], recipe: str | os.PathLike[str] | None) -> PrepSettings:
    """Read the recipe, if any, and override its settings with each flag that is given."""
    if unknown := [name for name in flags if name not in PrepSettings.model_fields]:
        raise UserError(f"prep has no argument {unknown[0]}.{did_you_mean(unknown[0], PrepSettings.model_fields)}")
    switches = [name for name, field in PrepSettings.model_fields.items() if field.annotation is bool]
    given = {name: value for name, value in flags.items() if value is not None and (value or name not in switches)}
    from_recipe = _read_recipe(os.fspath(recipe)) if recipe else {}
    if "allow" in given and "allow" in from_recipe:  # a refusal says to add its name, not to replace the others
        given["allow"] = [*_as_list(from_recipe["allow"]), *_as_list(given["allow"])]
    try:
        return PrepSettings(**(from_recipe | given))
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        where = option(key) if key in given else f"{recipe}: {key}"
        reason = problem["msg"].removeprefix("Value error, ")
        stop = "" if reason.endswith("?") else "."
        raise UserError(f"{where} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}{stop}") from None


def _read_recipe(name: str) -> dict[str, Any]:
    if _is_remote(name):
        raise UserError(f"cannot use {option('recipe')} {name}: {NOT_A_PATH}.")
    shipped = {path.stem: path for path in sorted(bundled("data_prep").glob("*.yaml"))}
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in shipped:
            raise UserError(f"no recipe {name}. Give a YAML file, or one of: {', '.join(shipped)}.")
        path = shipped[name]
    fields = {
        str(key).replace("-", "_"): value for key, value in read_mapping(path, _TEXT_KEYS).items() if value is not None
    }
    if not fields:
        raise UserError(f"the recipe {path} is empty. Give it at least `sources: [FILE]`.")
    for key in fields:
        if key not in PrepSettings.model_fields:
            hint = (
                did_you_mean(key, PrepSettings.model_fields)
                or f" The keys are: {', '.join(PrepSettings.model_fields)}."
            )
            raise UserError(f"{path}: unknown key {key}.{hint}")
    for key in fields.keys() & {"sources", "tokenizer", "chat_template", "decontaminate", *HELD_OUT}:
        fields[key] = _beside(path.parent, fields[key])
    if "filter" in fields:
        fields["filter"] = [_code_beside(path.parent, str(each)) for each in _as_list(fields["filter"])]
    return fields


def _beside(folder: Path, value: Any) -> Any:
    """Resolve a recipe's relative paths from its own `folder`, when they match something there."""
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    if not isinstance(value, str) or not value or is_storage_url(value) or "{" in value:  # as in a template's text
        return value
    matches = glob.iglob(value, root_dir=folder, recursive=True)  # noqa: PTH207 - Path.glob refuses absolute patterns
    return str(folder / value) if (folder / value).exists() or any(matches) else value


def _code_beside(folder: Path, reference: str) -> str:
    file, colon, name = reference.rpartition(":")
    return f"{_beside(folder, file)}{colon}{name}" if file.endswith(".py") else reference


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_remote(name: str) -> bool:
    """Whether a name is a URL. hf:/PATH is not: it is the Hub's layout in a local folder."""
    return is_url(name) and not re.match("hf:/[^/]", name)
