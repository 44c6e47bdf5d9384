"""Upgrades what earlier releases stored, so that the rest of tinyds knows only today's formats.

Each function is called by the reader of one kind of file, and works on plain data. No file is rewritten.

"The first release" wrote packed format 1 and trainer state 1. The second wrote chat data, and added fields to both
without raising their versions, so within format 1 the two are told apart by the fields that they have.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import yaml

Fields = dict[str, Any]

ANY_PRESETS = "*"  # in a trainer state's defaults, for a run that did not record which presets it had
# A count of validation tokens that no later evaluation has, so that the two are never ranked together.
_UNWEIGHTED_MIXTURE = 0
_EARLY_FAST_DECAY = 0.3  # of the run
_OPTIMIZER_SETTINGS = "learning_rate weight_decay muon_momentum max_grad_norm adam_beta1 adam_beta2 adam_epsilon"
# Later settings that decide what a run learns, with the values that describe a run from before them.
LATER_SETTINGS = {
    "loss.type": "cross_entropy",
    "loss.z_loss": 0.0,
    "training.lr_multipliers": {},
    "training.optim_args": {},
    "loss.teacher": None,
    "loss.temperature": None,
    "loss.alpha": None,
    "loss.beta": None,
    "loss.reference": None,
    "model.freeze": [],
    "lora.rank": None,
    "lora.alpha": 8.0,
    "lora.dropout": 0.0,
    "lora.target_modules": [],
    "training.skip_steps": [],
}
_FIRST_TOKENIZER_KEYS = {
    *("tokenizer_class", "split_special_tokens", "clean_up_tokenization_spaces", "model_input_names", "chat_template"),
    *("bos_token", "eos_token", "unk_token", "pad_token"),
}


# trainer_state.json


def upgrade_trainer_state(state: Fields) -> Fields:
    """Bring a checkpoint's trainer state up to format 2, with today's settings."""
    if state["format_version"] == 1:
        if state.get("from_recipe") is None:
            state = _upgrade_first_trainer_state(state)
        state = state | {"format_version": 2, "defaults": {ANY_PRESETS: _values_to_keep(state)}}
    if "model.init_method" not in state["settings"]:  # no such method was called
        state = state | {
            "settings": state["settings"] | {"model.init_method": False if state["model"].get("module") else None}
        }
    lacking = {key: value for key, value in LATER_SETTINGS.items() if key not in state["settings"]}
    if not lacking:
        return state
    defaults = state["defaults"] | {ANY_PRESETS: state["defaults"].get(ANY_PRESETS, {}) | lacking}
    return state | {"settings": state["settings"] | lacking, "defaults": defaults}


def _values_to_keep(state: Fields) -> Fields:
    """The run's values of the settings whose defaults have changed since format 1, which did not record its own."""
    settings = state["settings"]
    depth = settings.get("model.depth") or 0
    keys = set(state["from_recipe"])
    if depth:  # the first release scaled any preset's rate by it, and the second kept that rate
        keys.add("training.learning_rate")
    if settings.get("model.pretrained"):  # for which the rates were not lowered
        keys |= {"training.learning_rate", "training.matrix_lr_multiplier", "training.embedding_lr_multiplier"}
    if depth >= 4 and settings.get("model.model_type") == "nanochat":  # in `fast`, these did not follow the depth
        keys |= {"data.seq_len", "model.rope_theta", "model.num_attention_heads", "training.warmup_steps"}
    values = {key: settings[key] for key in sorted(keys) if key in settings}
    if cap := state["model"].get("final_logit_softcapping"):  # `fast` left that to the architecture
        values["model.final_logit_softcapping"] = cap
    if settings["training.decay_steps"] == _whole_steps(_EARLY_FAST_DECAY, settings):
        values["training.decay_steps"] = _EARLY_FAST_DECAY
    return values


def _whole_steps(fraction: float, settings: Fields) -> int:
    return math.ceil(Fraction(str(fraction)) * settings["training.max_steps"])


def _upgrade_first_trainer_state(state: Fields) -> Fields:
    settings, progress = dict(state["settings"]), dict(state["progress"])

    # These were recorded as they were given, which may be as a fraction of the run.
    for key in ("training.warmup_steps", "training.decay_steps"):
        if settings[key] < 1:
            settings[key] = _whole_steps(settings[key], settings)

    # Divergences were not recorded.
    progress["loss_watch"] = {"is_in_the_log": True}

    # Presets had no rules yet, so today's must leave the optimizer alone.
    from_recipe = [f"training.{name}" for name in _OPTIMIZER_SETTINGS.split()]

    # A mixture's validation loss did not weight its sources.
    if len(state["data"]) > 1:
        progress["eval_tokens"] = dict.fromkeys(progress["eval_losses"], _UNWEIGHTED_MIXTURE)

    return state | {"settings": settings, "progress": progress, "from_recipe": from_recipe}


# The run folder


def upgrade_final_validation(validation: Fields, train_results: Fields, eval_tokens: Mapping[int, int]) -> Fields:
    """Rank the last validation of a mixture that the first release finished with that run's earlier ones."""
    is_unweighted = "lineage" not in train_results and _UNWEIGHTED_MIXTURE in eval_tokens.values()
    return validation | {"tokens": _UNWEIGHTED_MIXTURE} if is_unweighted else validation


def upgrade_lineage(ancestors: Sequence[Fields], settings: Mapping[str, Any]) -> list[Fields]:
    """The checkpoints that a run was branched from. The first release recorded only the last, as a setting."""
    parent = settings.get("training.resume_from_checkpoint")
    return [{"checkpoint": parent}] if parent and not ancestors else list(ancestors)


def has_saved_without_marker(ending: Path, metrics: Path) -> bool:
    """Whether a run from before .tinyds-saved has had a checkpoint. Any that ended cleanly has."""
    return ending.is_file() and ending.read_text() != "stall" and metrics.exists()


def upgrade_recorded_config(content: bytes, first_line: Callable[[bytes, bool], bytes]) -> bytes:
    """Give a run's config.yaml from before there were checksums the line that has them.

    `first_line` makes that line, given the text that the run wrote and whether it wrote a ds_config.json too.
    """
    if not content.startswith(b"model:\n"):
        return content
    try:
        sections = yaml.safe_load(content)
        is_record = "config" in sections["model"] and "pretrained" in sections["model"]
        is_record = is_record and "max_tokens" in sections["training"]
        has_ds_config = sections["training"].get("engine") == "zero"
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return content
    if not is_record:
        return content
    as_written = re.sub(rb"(?m)(^|\s)#.*", b"", content)  # a comment shows that somebody has edited it
    return first_line(as_written, has_ds_config) + content


def lacks_ds_config(recorded: Mapping[str, Any], ds_config: Mapping[str, Any] | None) -> bool:
    """Whether a run's config.yaml leaves its ZeRO settings to the ds_config.json beside it, as the first did."""
    return recorded.get("training.engine") == "zero" and ds_config is None


# Tokenizers


def has_lost_its_config(tokenizer_config: Mapping[str, Any]) -> bool:
    """Whether the first release wrote this tokenizer_config.json, dropping most of the original's keys.

    Later releases always write `padding_side`, which it never did.
    """
    is_plain = tokenizer_config.get("tokenizer_class") == "PreTrainedTokenizerFast"
    return is_plain and "model_input_names" in tokenizer_config and tokenizer_config.keys() <= _FIRST_TOKENIZER_KEYS


def upgrade_tokenizer_config(config: Fields) -> Fields:
    """Take out the `split_special_tokens` that the first release set, which breaks chat prompts."""
    if not has_lost_its_config(config):
        return config
    return {key: value for key, value in config.items() if key != "split_special_tokens"}


def original_tokenizer(
    model: Path, config_in: Callable[[Path], Fields], pretrained_of: Callable[[Path], Path | None]
) -> Path:
    """The folder with a model's whole tokenizer config: its own, or that of a model that it was tuned from.

    `pretrained_of` gives the folder that a model started from, if that can be read and has the same tokens.
    """
    seen = {model.resolve()}
    while has_lost_its_config(config_in(model)):
        pretrained = pretrained_of(model)
        if pretrained is None or pretrained.resolve() in seen:
            break
        model = pretrained
        seen.add(model.resolve())
    return model


# Packed data


def upgrade_manifest(manifest: Fields, job_record: Path) -> Fields:
    """Add the tokenizer's checksums, which the first release kept in prep.json. Training does not need that file."""
    if manifest.get("tokenizer_sha256"):
        return manifest
    try:
        checksums = json.loads(job_record.read_bytes())["tokenizer_sha256"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return manifest
    return manifest | {"tokenizer_sha256": checksums} if isinstance(checksums, dict) else manifest


def upgrade_staging_state(state: Fields) -> Fields:
    """Bring the state of an interrupted prep up to date.

    Format 1 had no version. Its prep left held-out documents in training, ignored Megatron's .idx, counted outsized
    documents towards a share, and could take a chat's private-use characters for special tokens. Only a pass over all
    the input shows whether that matters, so its place in a Hub dataset is dropped.
    """
    if "format_version" in state:
        return state
    return state | {"is_unconfirmed": True}
