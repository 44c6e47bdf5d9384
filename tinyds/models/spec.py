"""Everything that is known about a model before it has weights."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tinyds.config.schema import ModelSettings
from tinyds.core.errors import UserError
from tinyds.models.activations import BytesPerToken, kept_on_a_gpu
from tinyds.models.config import ModelConfig, activation_of, fields_of
from tinyds.models.effects import fields_being_read
from tinyds.models.own.build import OwnModel
from tinyds.models.pretrained import load_into, pretrained_weights
from tinyds.models.probe import Traits, probe
from tinyds.models.skeleton import (
    Anatomy,
    Model,
    ModelSize,
    copies_of,
    mlp_type_of,
    roles_of,
    saved_buffers,
    set_anatomy,
    skeleton,
)
from tinyds.models.weights import NamedTensors, check_overrides, random_weights


@dataclass(frozen=True)
class ModelSpec:
    settings: ModelSettings
    config: ModelConfig
    class_name: str
    attention: str | None  # transformers' name for the implementation
    activation: str | None
    mlp_type: str | None
    size: ModelSize
    shapes: Mapping[str, torch.Size]
    roles: Mapping[str, str]
    copies: Mapping[str, list[str]]
    buffers: tuple[str, ...]  # those that are saved
    traits: Traits
    fields_read: frozenset[str]  # those of the config that building or running the model looks at
    own: OwnModel | None = None  # for a model whose code is the user's
    anatomy: Anatomy | None = None  # likewise
    updated_buffers: tuple[str, ...] = ()  # likewise: those that each forward pass changes anew
    behaviour: tuple[float, ...] = ()  # likewise: figures that tell its function from another

    @classmethod
    def of(cls, settings: ModelSettings, config: ModelConfig) -> "ModelSpec":
        """Build a stock model with no weights, check it against the settings, and run it on a few tokens."""
        with fields_being_read() as read_to_build:
            model = skeleton(config, settings.tied_layers, settings.attn_implementation)
        if model.get_output_embeddings() is None:
            raise UserError(f"a {config.model_type} model has no output head that tinyds can find. Choose another.")
        mlp_type = mlp_type_of(model)
        if settings.mlp_type not in (None, mlp_type):
            raise UserError(
                f"a {config.model_type} model cannot have a {settings.mlp_type} MLP. Remove model.mlp_type."
            )
        check_overrides(model, settings.init_overrides)
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        with fields_being_read() as read_to_run:
            traits = probe(model)
        return cls(
            settings=settings,
            config=config,
            class_name=type(model).__name__,
            attention=model.config._attn_implementation,
            activation=activation_of(config),
            mlp_type=mlp_type,
            size=ModelSize.of(model),
            shapes=shapes,
            roles=roles_of(model),
            copies=copies_of(model),
            buffers=saved_buffers(model),
            traits=traits,
            fields_read=frozenset(read_to_build | read_to_run),
        )

    @property
    def name(self) -> str:
        return self.class_name if self.own else self.config.model_type

    @functools.cached_property
    def kept_under_autocast(self) -> BytesPerToken | None:
        """The activations on a GPU with fp32 weights. A user's own code is not run on the meta device to find out."""
        return None if self.own else kept_on_a_gpu(self.skeleton(), True, self.traits.sparse_attention)

    @functools.cached_property
    def kept_with_16_bit_weights(self) -> BytesPerToken | None:
        return None if self.own else kept_on_a_gpu(self.skeleton(), False, self.traits.sparse_attention)

    def skeleton(self) -> Model:
        """A new copy of the model. A stock one has its parameters on the meta device, and the user's own is whole."""
        if not (self.own and self.anatomy):
            return skeleton(self.config, self.settings.tied_layers, self.settings.attn_implementation)
        model = self.own.build()
        set_anatomy(model, self.anatomy)
        return model

    def initial_weights(self, seed: int) -> NamedTensors:
        """Every parameter, and any buffer that does not start as the model's constructor leaves it."""
        model, pretrained = self.skeleton(), self.settings.pretrained
        if self.own:
            if pretrained:
                load_into(model, pretrained, may_lack=bool(self.settings.module))
            state = model.state_dict()
            return ((name, state[name]) for name in (*self.shapes, *self.buffers))
        if pretrained:
            return pretrained_weights(model, pretrained)
        return random_weights(model, seed, self.settings.init_overrides)

    def identity(self) -> dict[str, Any]:
        """The fields that must stay the same when a run resumes."""
        if self.own is None:
            return fields_of(self.config) | {"tied_layers": self.settings.tied_layers, "module": None}
        fields = fields_of(self.own.config) if self.own.config else {"model_type": None}
        return fields | {"module": self.class_name, "arguments": self.own.arguments}
