"""From the model settings to the spec of a user's own model."""

import dataclasses
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tinyds.config.schema import ModelSettings
from tinyds.core.errors import UserError
from tinyds.data.manifest import Manifest
from tinyds.models.config import activation_of, context_of, model_config
from tinyds.models.effects import fields_being_read
from tinyds.models.files import config_file_of
from tinyds.models.own import trial
from tinyds.models.own.anatomy import find_anatomy
from tinyds.models.own.build import OwnModel, arguments_for, config_class_of
from tinyds.models.own.code import ModelCode, users_traceback
from tinyds.models.own.saved import record_in
from tinyds.models.own.sources import imports_being_run
from tinyds.models.probe import own_traits
from tinyds.models.skeleton import Model, ModelSize, blocks_of, head_of, roles_of, saved_buffers, set_anatomy
from tinyds.models.spec import ModelSpec

# Settings of ours that are also likely names for a constructor's arguments.
_SHARED_NAMES = ("depth", "activation", "mlp_type", "attn_implementation", "model_type")
_LONGEST_TRIED = 1024  # tokens, for which all the logits are held at once


def own_model(settings: ModelSettings, code: ModelCode, data: Manifest, seed: int) -> OwnModel:
    """Turn the settings into the config or the arguments that the code takes."""
    for name in ("tied_layers", "init_overrides"):
        if getattr(settings, name):
            raise UserError(f"model.{name} is for stock models. {code.reference} does that in its own constructor.")
    if kind := config_class_of(code.factory):
        return OwnModel(code, model_config(settings, data, kind=kind), {}, seed)
    stated: dict[str, Any] = {}
    if described_by := settings.pretrained or settings.config:
        record = record_in(described_by)
        if record:
            stated |= record.arguments
        elif settings.config:
            stated |= config_file_of(settings.config)
    stated |= {name: getattr(settings, name) for name in _SHARED_NAMES if getattr(settings, name) is not None}
    stated |= settings.model_extra or {}
    return OwnModel(code, None, arguments_for(code, stated, data.vocab_size), seed)


def own_spec(settings: ModelSettings, own: OwnModel, vocabulary: int, seq_len: int) -> ModelSpec:
    """Build the model, and try it on the first `vocabulary` ids. `seq_len` is the length that is wanted of it."""
    with fields_being_read() as read, imports_being_run():
        model = own.build()
        trial.disturb(model)
        with torch.random.fork_rng(devices=[]), users_traceback(f"the forward pass of {own.code.reference}"):
            context = context_of(model.config) if isinstance(model, PreTrainedModel) else None
            if context is None:
                longest = trial.longest_sequence(model, seq_len, own.arguments)
                context = longest if longest < seq_len else None
            tokens_BT = trial.some_tokens(vocabulary, min(trial.TOKENS, context or seq_len))
            scored_ids = trial.check_shape(model, tokens_BT, vocabulary)
            behaviour = trial.behaviour_of(model, vocabulary, min(seq_len, context or seq_len, _LONGEST_TRIED))
            trial.check_causal(model, tokens_BT, vocabulary)
            anatomy = find_anatomy(model, tokens_BT, settings.blocks_module, settings.head_module)
            set_anatomy(model, anatomy)
            findings = trial.findings_of(model, tokens_BT, vocabulary)
            traits = own_traits(model, tokens_BT[:1], findings)
            updated_buffers = trial.updated_buffers(model, tokens_BT, vocabulary)

    config = _config_of(model, scored_ids, context)
    size = ModelSize.of(model, config)
    if not isinstance(model, PreTrainedModel):  # counted as it runs, since it may skip weights or use them twice
        size = dataclasses.replace(size, multiplied=findings.multiplied)
    return ModelSpec(
        settings=settings,
        config=config,
        class_name=type(model).__name__,
        attention=config._attn_implementation if isinstance(model, PreTrainedModel) else None,
        activation=activation_of(config),
        mlp_type=None,
        size=size,
        shapes={name: parameter.shape for name, parameter in model.named_parameters()},
        # torch's optimizers pass over a parameter that has no gradient. With no weight decay, ours leaves it as it is.
        roles=roles_of(model) | dict.fromkeys(findings.idle, "vector"),
        copies=_aliases(model),
        buffers=saved_buffers(model),
        traits=traits,
        fields_read=frozenset(read),
        own=dataclasses.replace(own, code=own.code.without_unused_files()),
        anatomy=anatomy,
        updated_buffers=updated_buffers,
        behaviour=behaviour,
    )


def _config_of(model: Model, scored_ids: int, context: int | None) -> Any:
    """The model's config. A plain module is given one, with what tinyds needs to know of its size."""
    config = model.config if isinstance(model, PreTrainedModel) else PreTrainedConfig()
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    width = getattr(head_of(model), "in_features", None) or (embeddings[0].embedding_dim if embeddings else 1)
    known = {"hidden_size": width, "num_hidden_layers": max(1, len(blocks_of(model)))}
    if not isinstance(model, PreTrainedModel):
        known["num_attention_heads"] = 1  # for the estimate of attention's FLOPs, which depends only on the width
    if context and context_of(config) is None:
        known["max_position_embeddings"] = context
    for name, value in known.items():
        if not hasattr(config, name):
            setattr(config, name, value)
    config.vocab_size = scored_ids
    return config


def _aliases(model: Model) -> dict[str, list[str]]:
    """The other names of each tied parameter. `load_state_dict` wants a tensor under every one."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    aliases: dict[str, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name != first_names[parameter]:
            aliases.setdefault(first_names[parameter], []).append(name)
    return aliases
