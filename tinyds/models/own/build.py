"""Builds a user's model, whole, with the weights that its constructor gives it."""

import contextlib
import copy
import dataclasses
import inspect
import math
import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from tinyds.config.schema import ModelSettings
from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.user_code import Factory, UserCode, imports_being_run, users_traceback
from tinyds.data.manifest import Manifest
from tinyds.models.adapter import Model, ModelAdapter
from tinyds.models.config import ModelConfig, converted, fields_of, model_config
from tinyds.models.files import config_file_of
from tinyds.models.own.saved import RECORD_KEY, ModuleRecord, record_in
from tinyds.models.own.structure import adapt_own
from tinyds.models.parameters import saved_buffers, trained_parameters
from tinyds.models.pretrained import load_into
from tinyds.models.spec import Builder
from tinyds.models.weights import NamedTensors

# Settings of ours that are also likely names for a constructor's arguments.
_SHARED_NAMES = ("depth", "activation", "mlp_type", "attn_implementation", "model_type")
_CONFIG_NAMES = {"config", "cfg", "args"}


@dataclass(frozen=True)
class OwnBuilder(Builder):
    """All that it takes to build the same model again."""

    settings: ModelSettings
    code: UserCode
    config: ModelConfig | None  # for a subclass of PreTrainedModel
    arguments: Mapping[str, Any]  # for anything else
    seed: int
    is_stock = False

    @classmethod
    def of(cls, settings: ModelSettings, code: UserCode, data: Manifest, seed: int) -> "OwnBuilder":
        """Turn the settings into the config or the arguments that the code takes."""
        for name in ("tied_layers", "init_overrides"):
            if getattr(settings, name):
                raise UserError(f"model.{name} is for stock models. {code.reference} does that in its own constructor.")
        if kind := config_class_of(code.factory):
            return cls(settings, code, model_config(settings, data, kind=kind), {}, seed)
        stated: dict[str, Any] = {}
        if described_by := settings.pretrained or settings.config:
            record = record_in(described_by)
            if record:
                stated |= record.arguments
            elif settings.config:
                stated |= config_file_of(settings.config)
        stated |= {name: getattr(settings, name) for name in _SHARED_NAMES if getattr(settings, name) is not None}
        stated |= settings.model_extra or {}
        return cls(settings, code, None, arguments_for(code, stated, data.vocab_size), seed)

    def build(self) -> Model:
        with _seeded(self.seed), users_traceback(f"building {self.code.reference}"):
            model = self._call_factory()
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.code.reference} gave a {type(model).__name__}. It must give a torch.nn.Module.")
        if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
            raise UserError(f"{self.code.reference} has lazy layers. State their sizes.")
        model.to("cpu").float()
        if not trained_parameters(model):
            raise UserError(f"{self.code.reference} has no parameters that can be trained.")
        if model.train() is not model:
            raise UserError(f"the train method of {type(model).__name__} must return self, as nn.Module's does.")
        tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        if others := [name for name in model.state_dict() if name not in tensors]:
            raise UserError(f"{others[0]} is in the state dict, but is no parameter or buffer. Keep it in a buffer.")
        return model

    def _call_factory(self) -> Any:
        factory, arguments = self.code.factory, copy.deepcopy(dict(self.arguments))
        if self.config is not None:
            return factory(copy.deepcopy(self.config))
        settings_class = _dataclass_taken_by(factory)
        return factory(settings_class(**arguments)) if settings_class else factory(**arguments)

    @contextlib.contextmanager
    def probing(self, vocabulary: int, seq_len: int) -> Iterator[ModelAdapter]:
        with imports_being_run():
            module = self.build()
            _disturb(module)
            with torch.random.fork_rng(devices=[]), users_traceback(f"the forward pass of {self.code.reference}"):
                yield adapt_own(module, self.settings, self.arguments, vocabulary, seq_len)

    def initial_weights(self, model: ModelAdapter, seed: int) -> NamedTensors:
        module = model.module
        if self.settings.pretrained:
            self.load_pretrained(model)
        state = module.state_dict()
        names = [*dict(module.named_parameters()), *saved_buffers(module)]
        return ((name, state[name]) for name in names)

    def load_pretrained(self, model: ModelAdapter) -> tuple[list[str], list[str]]:
        """Load model.pretrained. Returns the names of the weights that are missing, and left over."""
        assert self.settings.pretrained
        grows_to = getattr(getattr(model.module, "config", None), "vocab_size", None)
        return load_into(model.module, self.settings.pretrained, bool(self.settings.module), grows_to)

    def identity(self, class_name: str) -> dict[str, Any]:
        fields = fields_of(self.config) if self.config else {"model_type": None}
        return fields | {"module": class_name, "arguments": self.arguments}

    def source_files(self) -> Mapping[str, bytes]:
        return self.code.loaded_files()

    def recorded_fields(self, source_files: Mapping[str, bytes], seq_len: int) -> dict[str, Any]:
        record = ModuleRecord(
            reference=self.code.reference,
            files=sorted(source_files),
            arguments=dict(self.arguments),
            seed=self.seed,
            blocks_module=self.settings.blocks_module,
            head_module=self.settings.head_module,
            seq_len=seq_len,
        )
        return {RECORD_KEY: record.model_dump(mode="json")} | self._auto_map(source_files)

    def _auto_map(self, source_files: Mapping[str, bytes]) -> dict[str, Any]:
        """The entry with which `from_pretrained(trust_remote_code=True)` finds a subclass, if it is in a file."""
        file, _, name = self.code.reference.rpartition(":")
        if self.config is None or file not in source_files:
            return {}
        classes = {"AutoModelForCausalLM": f"{file.removesuffix('.py')}.{name}"}
        config_class = type(self.config)
        config_module = config_class.__module__.rpartition(".")[2]
        if f"{config_module}.py" in source_files:
            classes["AutoConfig"] = f"{config_module}.{config_class.__name__}"
        return {"auto_map": classes}


def config_class_of(factory: Any) -> Any:
    """The config class of a subclass of PreTrainedModel. None for anything else."""
    is_pretrained_model = inspect.isclass(factory) and issubclass(factory, PreTrainedModel)
    return factory.config_class if is_pretrained_model else None


def arguments_for(code: UserCode, stated: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Check the stated keyword arguments, give them their declared types, and add `vocab_size` if that is taken."""
    parameters = _parameters(_dataclass_taken_by(code.factory) or code.factory)
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    arguments = {"vocab_size": vocab_size} if "vocab_size" in named else {}
    for name, value in stated.items():
        if name not in named and not takes_any:
            hint = did_you_mean(name, named) or f" It takes {', '.join(named) or 'none'}."
            if named.keys() & _CONFIG_NAMES:
                hint = (
                    " If it is a field of the config, annotate that argument with its dataclass, or write a function."
                )
            raise UserError(f"model.{name} is not an argument of {code.reference}.{hint}")
        arguments[name] = converted(value, _type_of(named[name])) if name in named else value
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in arguments]:
        raise UserError(f"{code.reference} needs the argument {missing[0]}. Add model.{missing[0]}=VALUE.")
    return arguments


def _parameters(factory: Factory) -> Mapping[str, inspect.Parameter]:
    with contextlib.suppress(NameError):  # an annotation that names something imported only for type checkers
        return inspect.signature(factory, eval_str=True).parameters
    return inspect.signature(factory).parameters


def _type_of(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return type(parameter.default) if type(parameter.default) in (int, float) else Any


def _dataclass_taken_by(factory: Factory) -> Any:
    """The dataclass that is a factory's first argument: as annotated, or as in `GPT(config)` beside `GPTConfig`."""
    first = next(iter(_parameters(factory).values()), None)
    if first is None:
        return None
    candidates = [first.annotation, *get_args(first.annotation)]
    if first.annotation is first.empty and first.name in _CONFIG_NAMES:
        candidates = [getattr(sys.modules.get(factory.__module__), f"{getattr(factory, '__name__', '')}Config", None)]
    return next(filter(dataclasses.is_dataclass, candidates), None)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed every generator that a constructor might draw from, so that all ranks build the same model."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@torch.no_grad()
def _disturb(model: Model) -> None:
    """Move every trained weight off its initial value. A zero or a one there can hide what the model will do."""
    generator = torch.Generator().manual_seed(0)
    for parameter in trained_parameters(model).values():
        scale = 0.5 / math.sqrt(parameter.size(-1)) if parameter.ndim >= 2 and parameter.numel() else 0.1
        parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=scale)
