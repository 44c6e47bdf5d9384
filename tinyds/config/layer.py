"""One source of settings, such as a file or the command line, as flat `section.key` values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinyds.config.reading import parse_yaml, unquoted
from tinyds.config.schema import CODE_KEYS, Settings, described
from tinyds.config.trainer_keys import translate_trainer_keys
from tinyds.core.allow import Refusal
from tinyds.core.errors import UserError, nearest

KEYS = [setting.key for setting in described()]
_OPEN_PREFIXES = tuple(filter(None, CODE_KEYS.values()))  # only the code that takes these knows their names
# These keep their text as typed. On the command line it is not even YAML, unless it opens with the given bracket.
TEXT_KEYS = {
    "model.config": None,
    "model.pretrained": None,
    "model.module": None,
    "model.blocks_module": None,
    "model.head_module": None,
    "model.tokenizer_name": None,
    "model.freeze": "[",
    "lora.target_modules": "[",
    "loss.type": None,
    "loss.teacher": None,
    "loss.reference": None,
    "training.optim": None,
    "training.lr_scheduler_type": None,
    "data.path": "{",
    "data.eval_path": "[",
    "training.eval_tasks": "[",
    "training.output_dir": None,
    "training.resume_from_checkpoint": None,
    "training.run_name": None,
    "training.hub_model_id": None,
    "training.sample_prompts": "[",
}


@dataclass
class Layer:
    origin: str
    values: dict[str, Any]
    stated: bool = True  # false for what the user did not write: defaults, presets, DeepSpeed's defaults
    warnings: list[str] = field(default_factory=list)
    ds_config: Mapping[str, Any] | None = None  # the content of its ds_config section
    against_pushing: list[Refusal] = field(default_factory=list)
    record: Path | None = None  # the file, if it is the config.yaml that a run recorded

    @property
    def is_record(self) -> bool:
        return self.record is not None

    @property
    def spells_out_every_setting(self) -> bool:
        """Only a run's record has all three of these, since they are mostly null."""
        return self.values.keys() >= {"model.config", "model.pretrained", "training.max_tokens"}


def layer_of(content: Mapping[str, Any], origin: str, stated: bool = True) -> Layer:
    """Make a layer from sections, dotted keys or both. Trainer's spellings are translated, and unknown keys refused."""
    content = dict(content)
    ds_config = content.pop("ds_config", None)
    if not isinstance(ds_config, Mapping | None):
        raise UserError(f"{origin}: ds_config is a section of DeepSpeed's keys. For a file, pass --ds_config FILE.")
    values = {key: _as_meant(key, value) for key, value in flattened(content, origin).items()}
    refusals = []
    if values.get("training.hub_token") not in (None, "", "<HUB_TOKEN>"):  # which Trainer writes in place of one
        problem = f"{origin} has a training.hub_token, which tinyds does not read, so another token would push"
        refusals.append(Refusal("ignored-setting", problem, "Remove it, and set HF_TOKEN or run `hf auth login`"))
    values, warnings = translate_trainer_keys(values, origin)
    for key in values:
        if key not in KEYS and not key.startswith(_OPEN_PREFIXES):
            raise UserError(f"{origin}: unknown setting {key}.{suggestion(key)}")
    return Layer(origin, values, stated, warnings, ds_config, refusals)


def flattened(content: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Give the values in each section their dotted keys."""
    values: dict[str, Any] = {}
    for name, value in content.items():
        if name not in Settings.model_fields:
            values[str(name)] = value
        elif isinstance(value, Mapping | None):
            values |= {f"{name}.{key}": item for key, item in (value or {}).items()}
        else:
            raise UserError(f"{origin}: {name} is a section, so it takes keys, such as {_example(name)}.")
    return values


def _as_meant(key: str, value: Any) -> Any:
    """Read a number or a boolean that is in quotes, so that layers compare alike however each spells it."""
    is_transformers_field = key.startswith("model.") and key not in KEYS  # only its config class knows its type
    return value if key in TEXT_KEYS or is_transformers_field else unquoted(value)


def suggestion(key: str) -> str:
    """A sentence that offers the setting that an unknown key probably means."""
    name = key.rpartition(".")[2]
    for known in KEYS:
        its_name = known.partition(".")[2]
        initials = "".join(word[0] for word in its_name.split("_"))  # lr for learning_rate
        if name in (its_name, initials):
            return f" Did you mean {known}?"
    # The section is left out of the comparison, or it would make any two names look alike.
    by_name = {known.partition(".")[2]: known for known in KEYS}
    if "." not in key:
        by_name |= {section: section for section in Settings.model_fields}
    if close := nearest(name, by_name):
        return f" Did you mean {by_name[close]}?"
    return " `tinyds train --help` lists the settings."


def _example(section: str) -> str:
    return next(key for key in KEYS if key.startswith(section))


def _is_plain_text(key: str, text: str) -> bool:
    if key not in TEXT_KEYS or text == "null":
        return False
    bracket = TEXT_KEYS[key]
    return bracket is None or not text.startswith(bracket)


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Read the command line's key=value words. A value is YAML, unless its setting is a path or a prompt."""
    values = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"{argument!r} is not a setting. Write section.key=value, or --config FILE for a file.")
        try:
            values[key] = text if _is_plain_text(key, text) else parse_yaml(text, TEXT_KEYS, key)
        except ValueError as error:
            raise UserError(f"cannot read the value in {argument!r} as YAML: {error}.") from error
    return values
