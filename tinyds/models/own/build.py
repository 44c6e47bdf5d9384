"""Builds a user's model, whole, with the weights that its constructor gives it."""

import contextlib
import copy
import dataclasses
import inspect
import math
import random
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from tinyds.config.schema import ModelSettings
from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.user_code import UserCode, by_keyword, imports_being_run, users_traceback
from tinyds.data.manifest import ChatManifest, Manifest
from tinyds.models.adapter import Model, ModelAdapter
from tinyds.models.config import ModelConfig, describing, fields_of, model_config
from tinyds.models.files import config_file_of
from tinyds.models.own.arguments import Constructor
from tinyds.models.own.saved import RECORD_KEY, ModuleRecord, literals_among, record_in
from tinyds.models.own.structure import adapt_own
from tinyds.models.parameters import saved_buffers, trained_parameters
from tinyds.models.pretrained import load_into
from tinyds.models.spec import Builder
from tinyds.models.weights import NamedTensors, arguments_saved_with

# Settings of ours that are also likely names for a constructor's arguments.
_SHARED_NAMES = ("depth", "activation", "mlp_type", "attn_implementation", "model_type")
_INITIALIZER = re.compile(r"(init|initiali[sz]e|reset)_(weights|parameters|params)")


@dataclass(frozen=True)
class OwnBuilder(Builder):
    """All that it takes to build the same model again."""

    settings: ModelSettings
    code: UserCode
    config: ModelConfig | None  # for a subclass of PreTrainedModel
    arguments: Mapping[str, Any]  # for anything else
    seed: int
    init_method: str | None = None  # which is called after the constructor
    vocabulary_grows: bool = False  # whether model.pretrained may have fewer ids
    is_stock = False

    @classmethod
    def of(cls, settings: ModelSettings, code: UserCode, data: Manifest, seed: int) -> "OwnBuilder":
        """Turn the settings into the config or the arguments that the code takes."""
        for name in ("tied_layers", "init_overrides"):
            if getattr(settings, name):
                raise UserError(f"model.{name} is for stock models. {code.reference} does that in its own constructor.")
        kind, is_chat = config_class_of(code.factory), isinstance(data, ChatManifest)
        described_by = describing(settings.pretrained) or settings.config
        record = record_in(described_by) if described_by else None
        config, arguments = None, {}
        if kind:
            config = model_config(settings, data, kind=kind)
        else:
            constructor = Constructor(code)
            stated = constructor.among(arguments_saved_with(settings.pretrained or ""))
            if record:
                stated |= record.exact_arguments()
            elif settings.config:
                stated |= config_file_of(settings.config)
            stated |= {name: getattr(settings, name) for name in _SHARED_NAMES if getattr(settings, name) is not None}
            stated |= settings.model_extra or {}
            arguments = constructor.arguments(stated, data.vocab_size, may_grow=is_chat)
        builder = cls(settings, code, config, arguments, seed, vocabulary_grows=is_chat or bool(described_by))

        if settings.init_method is not None:
            return dataclasses.replace(builder, init_method=settings.init_method or None)
        if record and not settings.module:
            return dataclasses.replace(builder, init_method=record.init_method)
        return builder._with_uncalled_initializer()

    def _with_uncalled_initializer(self) -> "OwnBuilder":
        """Some classes leave their weights to a method, which their own training script calls.

        A function takes that script's place, and so does a constructor that loads its weights.
        """
        if not inspect.isclass(self.code.factory):
            return self
        with imports_being_run(), _functions_being_run() as run:
            model = self.build()
        return dataclasses.replace(self, init_method=_uncalled_initializer(model, run))

    def build(self) -> Model:
        with _seeded(self.seed), users_traceback(f"building {self.code.reference}"):
            model = self._call_factory()
            if self.init_method and isinstance(model, nn.Module):
                self._initialize(model, self.init_method)
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.code.reference} gave a {type(model).__name__}. It must give a torch.nn.Module.")
        if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
            raise UserError(f"{self.code.reference} has lazy layers. State their sizes.")
        _to_fp32(model)
        if not trained_parameters(model):
            raise UserError(f"{self.code.reference} has no parameters that can be trained.")
        if model.train() is not model:
            raise UserError(f"the train method of {type(model).__name__} must return self, as nn.Module's does.")
        tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        if others := [name for name in model.state_dict() if name not in tensors]:
            raise UserError(f"{others[0]} is in the state dict, but is no parameter or buffer. Keep it in a buffer.")
        return model

    def _call_factory(self) -> Any:
        if self.config is not None:
            return self.code.factory(copy.deepcopy(self.config))
        return Constructor(self.code)(self.arguments)

    @torch.no_grad()
    def _initialize(self, model: nn.Module, name: str) -> None:
        if not callable(getattr(model, name, None)):
            own = [each for each in dir(type(model)) if not hasattr(nn.Module, each)]
            raise UserError(
                f"model.init_method names {name}, which {type(model).__name__} lacks.{did_you_mean(name, own)}"
            )
        getattr(model, name)()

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
        grows_to = getattr(model.head, "out_features", model.config.vocab_size) if self.vocabulary_grows else None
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
            literals=literals_among(self.arguments),
            init_method=self.init_method,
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


@contextlib.contextmanager
def _functions_being_run() -> Iterator[set[CodeType]]:
    run: set[CodeType] = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: run.add(frame.f_code))
    try:
        yield run
    finally:
        sys.setprofile(before)


def _uncalled_initializer(model: nn.Module, run: set[CodeType]) -> str | None:
    """A method that sets the model's first weights, if it has one that building it has not called."""
    if nn.Module.load_state_dict.__code__ in run:
        return None
    for name in filter(_INITIALIZER.fullmatch, dir(type(model))):
        method = getattr(model, name)
        if not inspect.ismethod(method) or method.__module__.startswith(("torch.", "transformers.")):
            continue
        named, _ = by_keyword(inspect.signature(method).parameters.values())
        needs_arguments = any(each.default is each.empty for each in named.values())
        if not needs_arguments and inspect.unwrap(method).__code__ not in run:
            return name
    return None


def _to_fp32(model: nn.Module) -> None:
    """Weights are trained in fp32. Buffers follow, but for one in 16 bits that the model has set apart from those."""
    is_all_in_16_bits = all(parameter.dtype.itemsize == 2 for parameter in trained_parameters(model).values())
    apart = [
        (module, name, buffer)
        for module in model.to("cpu").modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.dtype.itemsize == 2 and not is_all_in_16_bits
    ]
    model.float()
    for module, name, buffer in apart:
        setattr(module, name, buffer)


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
