"""Everything that is known about a model before it has weights, and the interface through which it is built."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel

from tinyds.config.schema import ModelSettings
from tinyds.models import lora
from tinyds.models.activations import BytesPerToken, kept_on_a_gpu
from tinyds.models.adapter import Model, ModelAdapter, Structure
from tinyds.models.blank_rows import with_rows_filled
from tinyds.models.config import ModelConfig, activation_of
from tinyds.models.effects import fields_being_read
from tinyds.models.parameters import (
    ModelSize,
    copies_of,
    first_names_of,
    mlp_type_of,
    roles_of,
    saved_buffers,
    turn_into_buffers,
)
from tinyds.models.probe import Traits, probe
from tinyds.models.tuning import Tuning
from tinyds.models.weights import NamedTensors


class Builder(ABC):
    """Makes a model, and its first weights. stock.py has transformers' builder, and own/build.py the user's."""

    is_stock: ClassVar[bool]

    @abstractmethod
    def build(self) -> Model:
        """A new copy of the model, whose parameters need not have storage."""

    @abstractmethod
    def probing(self, vocabulary: int, seq_len: int) -> contextlib.AbstractContextManager[ModelAdapter]:
        """Yield a copy with weights that suit a probe. Any exception that its code raises becomes a UserError."""

    @abstractmethod
    def initial_weights(self, model: ModelAdapter, seed: int) -> NamedTensors:
        """Every parameter of a new copy, and any buffer that does not start as its constructor leaves it."""

    @abstractmethod
    def identity(self, class_name: str) -> dict[str, Any]:
        """The fields that must stay the same when a run resumes."""

    def source_files(self) -> Mapping[str, bytes]:
        """The user's code that building and probing the model have loaded, by relative path."""
        return {}

    def recorded_fields(self, source_files: Mapping[str, bytes], seq_len: int) -> dict[str, Any]:
        """What config.json must add to the model's config, for the model to be built again."""
        return {}


@dataclass(frozen=True)
class ModelSpec:
    settings: ModelSettings
    builder: Builder
    config: ModelConfig
    structure: Structure
    class_name: str
    attention: str | None  # transformers' name for the implementation
    activation: str | None
    mlp_type: str | None
    size: ModelSize
    shapes: Mapping[str, torch.Size]
    frozen: frozenset[str]  # the parameters that are not trained
    roles: Mapping[str, str]
    copies: Mapping[str, list[str]]
    first_names: Mapping[str, str]  # for each further name of a shared parameter
    buffers: tuple[str, ...]  # those that are saved
    tuning: Tuning
    traits: Traits
    fields_read: frozenset[str]  # those of the config that building or running the model looks at
    source_files: Mapping[str, bytes]
    template_ids: tuple[int, ...] = ()  # whose blank rows in model.pretrained are filled
    _activations: dict[tuple[str, bool], BytesPerToken | None] = field(default_factory=dict)  # slow to find

    @classmethod
    def of(
        cls,
        settings: ModelSettings,
        builder: Builder,
        vocabulary: int,
        seq_len: int,
        tune: Callable[[ModelAdapter], Tuning] = lambda model: Tuning(),
    ) -> "ModelSpec":
        """Build a model, and run it on a few of the first `vocabulary` ids. `seq_len` is the length that is wanted."""
        with fields_being_read() as fields_read, builder.probing(vocabulary, seq_len) as model:
            mlp_type = mlp_type_of(model)
            tuning = tune(model)
            traits = probe(model, vocabulary, seq_len)
        module = model.module
        return cls(
            settings=settings,
            builder=builder,
            config=model.config,
            structure=model.structure,
            class_name=type(module).__name__,
            attention=module.config._attn_implementation if isinstance(module, PreTrainedModel) else None,
            activation=activation_of(model.config),
            mlp_type=mlp_type,
            size=ModelSize.of(model, traits.multiplied),
            shapes={name: parameter.shape for name, parameter in module.named_parameters()},
            frozen=frozenset(name for name, parameter in module.named_parameters() if not parameter.requires_grad),
            # torch's optimizers pass over a parameter with no gradient. With no weight decay, ours leaves it as it is.
            roles=roles_of(model) | dict.fromkeys(traits.idle_parameters, "vector"),
            copies=copies_of(model),
            first_names={name: first for name, first in first_names_of(module).items() if name != first},
            buffers=saved_buffers(module),
            tuning=tuning,
            traits=traits,
            fields_read=frozenset(fields_read),
            source_files=builder.source_files(),
        )

    @property
    def is_stock(self) -> bool:
        return self.builder.is_stock

    @property
    def name(self) -> str:
        return self.config.model_type if self.is_stock else self.class_name

    @property
    def trained_roles(self) -> dict[str, str]:
        return {name: role for name, role in self.roles.items() if name not in self.frozen}

    def kept_on_a_gpu(self, precision: str, under_autocast: bool) -> BytesPerToken | None:
        """The activations in 16 bits. A user's own code is not run on the meta device to find out."""
        case = precision, under_autocast
        if self.is_stock and case not in self._activations:
            self._activations[case] = kept_on_a_gpu(self.build(), *case, self.traits.sparse_attention)
        return self._activations.get(case)

    def source_digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.source_files.items()}

    def build(self) -> ModelAdapter:
        """A new copy of the model. A stock one has its parameters on the meta device, and the user's own is whole."""
        model = self.build_untuned()
        self.tuning.apply(model)
        return model

    def build_untuned(self) -> ModelAdapter:
        module = self.builder.build()
        turn_into_buffers(module, self.structure.constants)
        return ModelAdapter(module, self.config, self.structure, self.is_stock)

    @contextlib.contextmanager
    def probing(self, vocabulary: int, seq_len: int) -> Iterator[ModelAdapter]:
        """Yield a copy with weights that suit a trial, and take little memory if the model is a stock one."""
        with self.builder.probing(vocabulary, seq_len) as model:
            self.tuning.apply(model)
            yield model

    def initial_weights(self, seed: int) -> NamedTensors:
        for name, weight in self.builder.initial_weights(self.build_untuned(), seed):
            yield name, with_rows_filled(self.template_ids, weight, self.config.vocab_size)
        if self.tuning.lora:
            yield from lora.initial_weights(self.tuning.lora, self.shapes, seed)

    def identity(self) -> dict[str, Any]:
        return self.builder.identity(self.class_name)
