"""A new model's context is the longest sequence that it trains on, since it is of little use on longer ones."""

from collections.abc import Mapping
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from tinyds.config.resolve import Config, with_values
from tinyds.data.checks import sequence_length
from tinyds.data.packed import Corpus
from tinyds.models.config import CONTEXT_FIELDS, ModelConfig, context_of, model_config, recorded_config
from tinyds.runs.state import TrainerState

CONTEXT_ORIGIN = "data.seq_len"


def with_trained_context(config: Config, corpus: Corpus, saved: TrainerState | None) -> Config:
    """Set the context of a stock model, unless the user has. That of a branch grows with its sequences."""
    built = _saved_model(config, saved) if saved else _new_model(config, corpus)
    present = context_of(built) if built else None
    if present is None:
        return config
    key = _key_for(built, config)
    source = config.sources.get(key)
    is_recorded = bool(source and source.is_record)
    given = config.settings.flat().get(key) or 0
    if is_recorded and source:  # a run whose context followed its sequences hands that rule on, and not the number
        follows_the_sequences = given == source.values.get("data.seq_len")
    else:
        follows_the_sequences = not config.stated(key)
    if not (follows_the_sequences or is_recorded):
        return config

    asked = config.settings.data.seq_len
    may_grow = saved is not None or is_recorded
    limit = max(present, given, asked or 0) if may_grow else present
    context = sequence_length(asked, config.stated("data.seq_len"), corpus, limit)
    if not follows_the_sequences:
        context = max(context, given)
    if saved or _scales_positions(built):
        context = max(context, present)

    is_as_it_would_be = context == (given or present) and not (saved and not given and key in saved.settings)
    return config if is_as_it_would_be else with_values(config, {key: context}, CONTEXT_ORIGIN)


def _new_model(config: Config, corpus: Corpus) -> ModelConfig | None:
    """The config of a stock model that the settings alone describe."""
    model = config.settings.model
    if model.module or model.pretrained or model.config or (model.model_type or "llama") not in CAUSAL_TYPES:
        return None
    return model_config(model, corpus.primary.manifest)


def _saved_model(config: Config, saved: TrainerState) -> ModelConfig | None:
    """The config of the stock model that is being resumed, unless the settings ask for another kind."""
    model = config.settings.model
    if model.module or saved.model.get("module") or saved.settings.get("model.model_type") != model.model_type:
        return None
    return recorded_config(saved.model)


def _key_for(built: ModelConfig, config: Config) -> str:
    """The setting for the context, in the architecture's own spelling if that is the one that was given."""
    field = next(name for name in CONTEXT_FIELDS if getattr(built, name, None))
    spellings = (f"model.{field}", f"model.{built.attribute_map.get(field, field)}")
    return next((key for key in reversed(config.sources) if key in spellings), spellings[0])


def _scales_positions(built: ModelConfig) -> bool:
    """Whether RoPE is scaled, which takes the context for one of its own settings."""
    rope: Mapping[str, Any] = getattr(built, "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, Mapping))]
    return any(kind.get("rope_type", "default") != "default" for kind in kinds)
