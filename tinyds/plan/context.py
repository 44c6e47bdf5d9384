"""A new model's context is the longest sequence that it trains on, since it is of little use on longer ones."""

from collections.abc import Mapping
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from tinyds.checkpoint.state import TrainerState
from tinyds.config.resolve import Config, with_values
from tinyds.data.packed import Corpus
from tinyds.model.config import ModelConfig, context_of, model_config, recorded_config
from tinyds.plan.checks import sequence_length

ORIGIN = "data.seq_len"
_FIELD = "max_position_embeddings"


def with_trained_context(config: Config, corpus: Corpus, saved: TrainerState | None) -> Config:
    """Set the context of a stock model, unless the user has. That of a branch grows with its sequences."""
    model = config.settings.model
    if model.module or (saved and saved.model.get("module")):
        return config
    if saved and saved.settings.get("model.model_type") != model.model_type:  # which is refused later
        return config
    is_described_elsewhere = bool(model.pretrained or model.config)
    if saved:
        built = recorded_config(saved.model)
    elif is_described_elsewhere or (model.model_type or "llama") not in CAUSAL_TYPES:
        return config
    else:
        built = model_config(model, corpus.primary.manifest)
    present = getattr(built, _FIELD, None)
    key = _key_for(built, config)
    is_recorded = key in config.sources and config.sources[key].is_record
    if not isinstance(present, int) or present < 1 or (config.stated(key) and not is_recorded):
        return config

    asked, is_stated = config.settings.data.seq_len, config.stated("data.seq_len")
    if saved or is_recorded:
        limit = max(present, asked or 0, config.settings.flat().get(key) or 0)
        context = max(present, sequence_length(asked, is_stated, corpus, limit))
    elif _scales_positions(built):
        return config
    else:
        context = sequence_length(asked, is_stated, corpus, context_of(built))

    if is_recorded and config.settings.flat()[key] >= context:
        return config
    if saved and context == present and key not in config.sources and key not in saved.settings:
        return config
    return with_values(config, {key: context}, ORIGIN)


def _key_for(built: ModelConfig, config: Config) -> str:
    """The setting for the context, in the architecture's own spelling if that is the one that was given."""
    spellings = (f"model.{_FIELD}", f"model.{built.attribute_map.get(_FIELD, _FIELD)}")
    return next((key for key in reversed(config.sources) if key in spellings), spellings[0])


def _scales_positions(built: ModelConfig) -> bool:
    """Whether RoPE is scaled, which takes the context for one of its own settings."""
    rope: Mapping[str, Any] = getattr(built, "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, Mapping))]
    return any(kind.get("rope_type", "default") != "default" for kind in kinds)
