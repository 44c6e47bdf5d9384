"""From the model settings to the model of a plan, and the checks that it is the model that was asked for.

A new model's context is the longest sequence that it trains on, since it is of little use on longer ones.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from tinyds.config.bare_weights import has_config
from tinyds.config.resolve import DEFAULT, Config, with_values
from tinyds.config.schema import ModelSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.user_code import UserCode, is_importable, is_instance, load_code, names_code
from tinyds.data.manifest import Manifest
from tinyds.data.packed import Corpus, PackedFolder, sequence_length
from tinyds.models.adapter import ModelAdapter
from tinyds.models.blank_rows import template_ids
from tinyds.models.checks import check_models_tokenizer
from tinyds.models.config import (
    CONTEXT_FIELDS,
    ModelConfig,
    context_of,
    describing,
    field_names,
    fields_of,
    model_config,
    recorded_config,
)
from tinyds.models.effects import ineffective
from tinyds.models.files import check_class
from tinyds.models.own.build import OwnBuilder, config_class_of
from tinyds.models.own.saved import code_of, registered_code
from tinyds.models.pretrained import (
    about_unused,
    find_base,
    has_distinct_head,
    listed,
    open_weights,
    pretrained_weights,
    refuse_unused,
    unused_weights,
)
from tinyds.models.skeleton import skeleton
from tinyds.models.spec import ModelSpec
from tinyds.models.stock import StockBuilder
from tinyds.models.tuning import Tuning, tune
from tinyds.optim.optimizer import algorithm_of
from tinyds.runs.locate import locate_model, locate_weights
from tinyds.runs.state import Base, TrainerState
from tinyds.storage.urls import is_storage_url, location_of
from tinyds.tokenization.tokenizer import Tokenizer, is_overruled_beside

_IGNORED = "ignored-setting"

CONTEXT_ORIGIN = "data.seq_len"


def plan_model(
    config: Config, data: PackedFolder, tokenizer: Tokenizer, saved: TrainerState | None, guard: Guard
) -> ModelSpec:
    """The model, with `model.pretrained` resolved to the folder or Hub name that holds its weights."""
    settings, recorded = config.settings.model, None
    if settings.pretrained:
        started_from = saved.settings["model.pretrained"] if saved else None
        if saved and saved.base and saved.base.names:
            source = _base_to_resume_on(settings.pretrained, saved.base, config.settings.training.output_dir)
        elif saved and started_from and Path(started_from).is_relative_to(Path(settings.pretrained).expanduser()):
            # The run has its own weights and config by now, so the folder that it started from may be gone.
            source, recorded = started_from, saved.model
            if is_storage_url(source) and saved.model.get("module"):  # whose code and arguments are read from there
                source = locate_model(source)
        else:
            source = locate_weights(settings.pretrained)
            check_models_tokenizer(source, data, tokenizer, guard)
            if saved:
                _check_same_start(source, started_from, config, guard)
        settings = settings.model_copy(update={"pretrained": source})
    ids = template_ids(tokenizer) if settings.pretrained and data.is_chat else ()
    if code := _own_code(settings, is_recorded=bool(saved and recorded and not saved.model.get("module"))):
        model = _own(config, settings, code, data, ids, saved, guard)
    else:
        model = _stock(config, settings, recorded, data, ids, saved, guard)
    if not settings.pretrained and is_overruled_beside(model.config, data.tokenizer_path):
        guard.refuse(
            "other-tokenizer-class",
            f"beside a {model.config.model_type} model, AutoTokenizer always uses that model's own tokenizer class, "
            f"which works otherwise than {data.tokenizer_path}",
            "Choose another model.model_type, such as qwen3 or llama, or pack the text with that model's own tokenizer",
        )
    return dataclasses.replace(model, template_ids=ids)


def _base_to_resume_on(pretrained: str, base: Base, output_dir: str) -> str:
    """Where the base is now. It may have moved, and a run that it was taken from may have gone on."""
    stated = pretrained if is_storage_url(pretrained) else Path(pretrained).expanduser().absolute()
    is_part_of_that = Path(base.source).is_relative_to(stated)
    source, _ = find_base(base, [pretrained, *([base.source] if is_part_of_that else [])], needed_by=output_dir)
    return source


def _tuner(
    config: Config,
    settings: ModelSettings,
    vocabulary: int,
    template: tuple[int, ...],
    saved: TrainerState | None,
    guard: Guard,
) -> Callable[[ModelAdapter], Tuning]:
    lora = config.settings.lora
    if lora.rank and not settings.pretrained:
        raise UserError("LoRA adapts a model that is trained already. Name one with model.pretrained.")
    if not lora.rank and (stated := lora.model_dump(exclude_defaults=True)):
        guard.refuse(_IGNORED, f"lora.{next(iter(stated))} has no effect without lora.rank", "Set that, or remove it")
    if saved and saved.base:
        return functools.partial(Tuning.as_recorded, saved.base, lora.dropout)
    if saved:  # its checkpoints are whole, and stay so
        settings = settings.model_copy(update={"pretrained": None})
    return functools.partial(
        tune, settings=settings, adapters=lora, vocabulary=vocabulary, template_ids=template, guard=guard
    )


def _stock(
    config: Config,
    settings: ModelSettings,
    recorded: dict[str, Any] | None,
    data: PackedFolder,
    template: tuple[int, ...],
    saved: TrainerState | None,
    guard: Guard,
) -> ModelSpec:
    for name in ("blocks_module", "head_module", "init_method"):
        if getattr(settings, name):
            guard.refuse(_IGNORED, f"model.{name} has no effect, because it is for a model.module", "Remove it")
    built = model_config(settings, data.manifest, recorded)
    if (
        settings.pretrained
        and has_config(settings.pretrained)
        and not recorded
        and not config.stated("model.tie_word_embeddings")
    ):
        began_tied = saved and saved.model.get("tie_word_embeddings")
        if not began_tied and has_distinct_head(built, open_weights(settings.pretrained)):
            built.tie_word_embeddings = False
            guard.warn(f"{settings.pretrained} says that its head is tied, but holds a distinct one, which is kept.")
    if (
        saved
        and not saved.model.get("module")
        and _has_same_settings(settings, saved)
        and saved.model["vocab_size"] >= data.manifest.vocab_size  # chat data may have added tokens
        and (changes := saved.model_changes(fields_of(built)))
    ):
        built = recorded_config(saved.model)
        guard.warn(f"the run keeps the model that it started with. In a new run, model.{changes[0]}.")
    tuner = _tuner(config, settings, built.vocab_size, template, saved, guard)
    model = ModelSpec.of(settings, StockBuilder(settings, built), built.vocab_size, data.manifest.block_size, tuner)
    if not saved and (described_by := settings.pretrained or settings.config):
        check_class(described_by, model.class_name, guard)
    if not saved and settings.pretrained:
        _check_unused_weights(model, settings.pretrained, data.manifest, guard)
    _refuse_ineffective(config, model, built, data.manifest, recorded, saved, guard)
    return model


def _check_unused_weights(model: ModelSpec, source: str, data: Manifest, guard: Guard) -> None:
    """Refuse to leave out weights of `source`, other than those that the user's own settings take away."""
    asked_for = model.build_untuned()
    if not has_config(source):  # so the settings alone say what the weights are
        for _ in pretrained_weights(asked_for.module, source):  # which refuses a missing one, or another shape
            pass
        refuse_unused(asked_for, source, unused_weights(asked_for.module, source), guard)
        return
    if unused := unused_weights(asked_for.module, source):
        described = model_config(ModelSettings(pretrained=source), data)
        if has_distinct_head(described, open_weights(source)):
            described.tie_word_embeddings = False
        never_used = set(unused_weights(skeleton(described, {}), source))
        refuse_unused(asked_for, source, [name for name in unused if name in never_used], guard)
        if dropped := [name for name in unused if name not in never_used]:
            guard.warn(f"{about_unused(asked_for.module, source, dropped)}.")


def _own_code(settings: ModelSettings, is_recorded: bool) -> UserCode | None:
    """The user's code that makes the model, if there is any. `is_recorded` says that a stock model is being resumed."""
    if settings.module:
        return load_code(settings.module)
    if is_recorded:
        return None
    described_by = describing(settings.pretrained) or settings.config
    return code_of(described_by, settings.trust_remote_code) if described_by else registered_code(settings.model_type)


def _own(
    config: Config,
    settings: ModelSettings,
    code: UserCode,
    data: PackedFolder,
    template: tuple[int, ...],
    saved: TrainerState | None,
    guard: Guard,
) -> ModelSpec:
    if is_instance(code.factory):
        raise UserError(f"{code.reference} is a {type(code.factory).__name__}. Name a class, or a function.")
    settings = _settings_for(config_class_of(code.factory), settings, config)
    if saved and settings.init_method is None:  # it goes on as it began
        settings = settings.model_copy(update={"init_method": saved.settings["model.init_method"]})
    builder = OwnBuilder.of(settings, code, data.manifest, config.settings.training.seed)
    seq_len = config.settings.data.seq_len or data.manifest.block_size
    vocabulary = data.manifest.vocab_size
    model = ModelSpec.of(
        settings, builder, vocabulary, seq_len, _tuner(config, settings, vocabulary, template, saved, guard)
    )
    if builder.config:
        _refuse_ineffective(config, model, builder.config, data.manifest, None, saved, guard)
    if settings.pretrained and not saved:
        built = model.build_untuned()
        missing, unused = builder.load_pretrained(built)
        refuse_unused(built, settings.pretrained, unused, guard)
        if missing:
            guard.warn(f"{settings.pretrained} lacks {listed(missing)}, which start as the constructor leaves them.")
    _refuse_dependence_on_ranks(model, guard)
    if not is_importable(code.reference):
        guard.warn(
            f"no other process can import {code.reference}, so `tinyds eval` and `generate` will not open this run. "
            "Define the model at the top level of a file."
        )
    if settings.head_module and not model.traits.head:
        guard.warn(f"the logits are not provably {settings.head_module}'s output, so the loss is not fused.")
    if not model.structure.blocks:
        problem, way_out = f"no blocks were found in {model.name}", "Name them with model.blocks_module"
        optim = config.settings.training.optim
        if not names_code(optim) and (algorithm := algorithm_of("matrix", optim)).needs_whole_matrices:
            problem += f", so {algorithm.__name__} has nothing to train"
            guard.refuse(_IGNORED, problem, f"{way_out}, or set training.optim=adamw")
        else:
            guard.warn(f"{problem}, so compiling and gradient checkpointing have nothing to act on. {way_out}.")
    if saved and (changed := changed_source_files(model, saved)):
        guard.warn(
            f"the model's source has changed since step {saved.progress.step:,}: {', '.join(changed)}. That "
            "checkpoint keeps the earlier version."
        )
    return model


def changed_source_files(model: ModelSpec, saved: TrainerState) -> list[str]:
    digests = model.source_digests()
    return sorted(name for name, digest in digests.items() if saved.source and saved.source.get(name) != digest)


def _refuse_dependence_on_ranks(model: ModelSpec, guard: Guard) -> None:
    consequence = "so the run would depend on the micro-batch and the number of ranks"
    if not model.traits.auxiliary_loss_is_per_sequence:
        problem = f"a loss that {model.name} returns is not a mean over the sequences, {consequence}"
        guard.refuse("rank-dependent", problem, "Compute it for each sequence, and return the mean")
    if model.traits.updated_buffers:
        problem = f"{model.name} updates {listed(model.traits.updated_buffers)} in its forward pass, {consequence}"
        guard.refuse("rank-dependent", problem, "Make that a parameter, or keep it fixed")


def _settings_for(kind: Any, settings: ModelSettings, config: Config) -> ModelSettings:
    """Drop the model settings of defaults and presets, apart from the fields that the config class `kind` has.

    The default model's small shape is kept only for transformers' own config classes, whose defaults are huge.
    """
    is_stock_kind = kind is not None and kind.__module__.startswith("transformers.")
    fields = field_names(kind) - {"model_type"} if kind else set()
    comes_with_the_preset = not config.stated("model.module") and settings.module
    fields |= {"module", "depth"} if comes_with_the_preset else set()
    kept = {
        name: value
        for name, value in settings
        if _is_stated(config, name) or (name in fields and (is_stock_kind or config.origin(f"model.{name}") != DEFAULT))
    }
    return ModelSettings(**kept)


def _has_same_settings(settings: ModelSettings, saved: TrainerState) -> bool:
    """Whether the command describes the model as it did before. If so, only a release can have changed the result."""
    before = {key.removeprefix("model."): value for key, value in saved.settings.items() if key.startswith("model.")}
    return not settings.config and ModelSettings(**before).model_dump(mode="json") == settings.model_dump(mode="json")


def _check_same_start(source: str, started_from: str | None, config: Config, guard: Guard) -> None:
    """Refuse to resume a run with another model.pretrained. The same weights in another place are no change."""
    output_dir = config.settings.training.output_dir
    if Path(location_of(source)).resolve().is_relative_to(Path(output_dir).expanduser().resolve()):
        return
    if started_from:
        try:
            before = open_weights(locate_weights(started_from))
        except UserError:
            guard.warn(
                f"the run goes on from its own weights, so {source} is not read. It started from {started_from}."
            )
            return
        if Path(source).resolve() == Path(started_from).resolve() or before.equal(open_weights(source)):
            return
    raise UserError(
        f"cannot resume {output_dir}: it started from {started_from or 'random weights'}, and model.pretrained is now "
        f"{source}. Put that back, or choose another training.output_dir."
    )


def _is_stated(config: Config, name: str) -> bool:
    """Whether the user wrote a model setting, or any entry of it."""
    return any(config.stated(key) for key in config.sources if f"{key}.".startswith(f"model.{name}."))


def _refuse_ineffective(
    config: Config,
    model: ModelSpec,
    given_to_the_model: ModelConfig,
    data: Manifest,
    recorded: dict[str, Any] | None,
    saved: TrainerState | None,
    guard: Guard,
) -> None:
    settings = model.settings
    declared = {name: getattr(settings, name) for name in ModelSettings.model_fields}
    extra = settings.model_extra or {}
    stated = {name: value for name, value in extra.items() if _is_stated(config, name)}
    unstated = {name: value for name, value in extra.items() if name not in stated}

    own_kind = None if model.is_stock else type(model.config)

    def build(fields: dict[str, Any]) -> ModelConfig:
        return model_config(ModelSettings(**declared, **unstated, **fields), data, recorded, own_kind)

    problems = ineffective(stated, given_to_the_model, model.fields_read, build)
    has_changed = saved and saved.settings["model.init_overrides"] != settings.init_overrides
    if settings.init_overrides and _is_stated(config, "init_overrides") and (settings.pretrained or has_changed):
        problems.append("model.init_overrides has no effect, because the run starts from saved weights")
    if problems:
        guard.refuse(_IGNORED, ". Also, ".join(problems), "Remove that")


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
