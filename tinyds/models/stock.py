"""Builds a stock `transformers` model, and gives it weights one tensor at a time, so that no rank holds them all."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tinyds.config.schema import ModelSettings
from tinyds.core.errors import UserError, did_you_mean, first_line
from tinyds.data.order import keyed_number
from tinyds.models.adapter import Model, ModelAdapter
from tinyds.models.config import ModelConfig, fields_of
from tinyds.models.experts import has_experts, routers_of
from tinyds.models.parameters import mlp_type_of, replace_storage
from tinyds.models.pretrained import pretrained_weights
from tinyds.models.skeleton import adapt_stock, skeleton
from tinyds.models.spec import Builder
from tinyds.models.weights import NamedTensors


@dataclass(frozen=True)
class StockBuilder(Builder):
    settings: ModelSettings
    config: ModelConfig
    is_stock = True

    def build(self) -> Model:
        return skeleton(self.config, self.settings.tied_layers, self.settings.attn_implementation)

    @contextlib.contextmanager
    def probing(self, vocabulary: int, seq_len: int) -> Iterator[ModelAdapter]:
        model = adapt_stock(self.build(), self.config)
        self._check(model)
        _fill_with_stand_ins(model)
        try:
            yield model
        except UserError:
            raise
        except Exception as error:  # a bad shape may surface as anything
            kind = self.config.model_type
            raise UserError(f"a {kind} model with these settings cannot run: {first_line(error)}.") from error

    def _check(self, model: ModelAdapter) -> None:
        """Refuse an architecture that tinyds cannot train, or that the settings do not fit."""
        kind, mlp_type = self.config.model_type, self.settings.mlp_type
        if model.head is None:
            raise UserError(f"a {kind} model has no output head that tinyds can find. Choose another.")
        if mlp_type not in (None, mlp_type_of(model)):
            raise UserError(f"a {kind} model cannot have a {mlp_type} MLP. Remove model.mlp_type.")
        _check_overrides(model.module, self.settings.init_overrides)
        if has_experts(self.config) and not routers_of(model.module):
            raise UserError(
                f"{kind} is a mixture of experts that is balanced in a way that tinyds does not know. Choose one whose "
                "router has a softmax and an auxiliary loss, such as qwen3_moe, mixtral or olmoe."
            )

    def initial_weights(self, model: ModelAdapter, seed: int) -> NamedTensors:
        if self.settings.pretrained:
            return pretrained_weights(model.module, self.settings.pretrained)
        return _random_weights(model, seed, self.settings.init_overrides)

    def identity(self, class_name: str) -> dict[str, Any]:
        return fields_of(self.config) | {"tied_layers": self.settings.tied_layers, "module": None}


def _fill_with_stand_ins(model: ModelAdapter) -> None:
    """Give the model random weights that take almost no memory.

    All are views of one buffer, as large as the largest matrix in a block. The rows of an embedding overlap in it.
    """
    in_blocks = [parameter.numel() for block in model.blocks for parameter in block.parameters()]
    size = max(in_blocks + [sum(parameter.shape) for parameter in model.module.parameters()])
    pool = torch.randn(size, generator=torch.Generator().manual_seed(0)) / math.sqrt(model.config.hidden_size)

    def stand_in(parameter: nn.Parameter) -> torch.Tensor:
        if parameter.ndim < 2:
            return 1 + pool[: parameter.numel()].view(parameter.shape)
        if parameter.numel() <= size:
            return pool[: parameter.numel()].view(parameter.shape)
        return pool.as_strided(parameter.shape, [1] * parameter.ndim)

    replace_storage(model.module.parameters(), stand_in)


def _random_weights(model: ModelAdapter, seed: int, overrides: Mapping[str, float]) -> NamedTensors:
    """Run the architecture's own initialization on a skeleton, a block at a time. Every rank draws the same."""
    names = {parameter: name for name, parameter in model.module.named_parameters()}
    blocks = model.blocks
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    outside_blocks = [parameter for parameter in names if parameter not in in_blocks]
    parts = [outside_blocks, *(list(block.parameters()) for block in blocks)]
    for number, part in enumerate(parts):
        part = [parameter for parameter in part if parameter in names]  # a tied block's matrices are already done
        replace_storage(part, lambda parameter: torch.full(parameter.shape, math.nan))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(keyed_number(seed, "weights", number))
            _initialize(model.module, model.module, set(part))
            for parameter in part:
                for module, deviation in overrides.items():
                    if _is_weight_of(module, names[parameter]):
                        parameter.normal_(0, deviation)
        for parameter in part:
            if parameter.isnan().any():
                raise UserError(f"transformers does not initialize {names[parameter]}. Start from model.pretrained.")
            yield names.pop(parameter), parameter.detach()
        replace_storage(part, lambda parameter: torch.empty(parameter.shape, device="meta"))


def _initialize(module: nn.Module, owner: Model, part: set[nn.Parameter]) -> None:
    """Initialize the modules that hold `part`. Children go first, as in transformers: a parent may rescale them."""
    if part.isdisjoint(module.parameters()):
        return
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        _initialize(child, owner, part)
    owner._init_weights(module)


def _is_weight_of(module: str, parameter: str) -> bool:
    return f".{parameter}".endswith(f".{module}.weight")


def _check_overrides(model: Model, overrides: Mapping[str, float]) -> None:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for module in overrides:
        if not any(_is_weight_of(module, name) for name in names):
            known = {name.split(".")[-2] for name in names if name.endswith(".weight")}
            raise UserError(f"model.init_overrides names {module}, which the model lacks.{did_you_mean(module, known)}")
