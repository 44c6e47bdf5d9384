"""LoRA (Hu et al., 2021): a frozen layer adds to its output that of two thin matrices, which are trained.

They are the layer's own parameters `lora_A` and `lora_B`, so every other weight keeps its name. The arithmetic, the
initial weights and the way to name layers are peft's.

Shapes: N tokens, I inputs, O outputs, R the rank.
"""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tinyds.config.schema import LoraSettings
from tinyds.core.errors import UserError, did_you_mean
from tinyds.data.order import keyed_number
from tinyds.models.adapter import ModelAdapter
from tinyds.models.config import context_of
from tinyds.models.tracing import ParameterUses, is_one_product, random_tokens
from tinyds.models.weights import NamedTensors
from tinyds.runs.state import LoraRecord

_ALL_LINEAR = "all-linear"


class LowRankAdapted(nn.Module):
    """Is mixed into a linear layer's own class."""

    lora_A: nn.Parameter  # (R, I)
    lora_B: nn.Parameter  # (O, R)
    lora_scale: float
    lora_dropout: float
    lora_is_on = True

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled(inputs.device.type):  # once, for both products and for the backward pass
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        inputs_NI = inputs.reshape(-1, inputs.size(-1))
        outputs_NO = super().forward(inputs_NI)
        if not self.lora_is_on:
            return outputs_NO.view(*inputs.shape[:-1], outputs_NO.size(1))
        if self.lora_dropout:
            inputs_NI = F.dropout(inputs_NI, self.lora_dropout, self.training)
        low_NR = inputs_NI @ self.lora_A.T.to(inputs_NI.dtype)
        outputs_NO = torch.addmm(outputs_NO, low_NR, self.lora_B.T.to(low_NR.dtype), alpha=self.lora_scale)
        return outputs_NO.view(*inputs.shape[:-1], outputs_NO.size(1))


@functools.cache
def _adapted(kind: type) -> type:
    return type(f"LowRank{kind.__name__}", (LowRankAdapted, kind), {})


def add_to(model: nn.Module, record: LoraRecord) -> None:
    """Give the layers their matrices. Those are zeros, or have no storage if the layer's weight has none."""
    for path in record.layers:
        layer: Any = model.get_submodule(path)
        outputs, inputs = layer.weight.T.shape if path in record.transposed else layer.weight.shape
        layer.__class__ = _adapted(layer.__class__)
        layer.lora_A = nn.Parameter(torch.zeros(record.rank, inputs, device=layer.weight.device))
        layer.lora_B = nn.Parameter(torch.zeros(outputs, record.rank, device=layer.weight.device))
        layer.lora_scale, layer.lora_dropout = record.alpha / record.rank, record.dropout


def layers_of(model: nn.Module) -> list[LowRankAdapted]:
    return [module for module in model.modules() if isinstance(module, LowRankAdapted)]


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    layers = layers_of(model)
    for layer in layers:
        layer.lora_is_on = False
    try:
        yield
    finally:
        for layer in layers:
            layer.lora_is_on = True


def is_lora_matrix(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def initial_weights(record: LoraRecord, shapes: Mapping[str, torch.Size], seed: int) -> NamedTensors:
    """A starts as a linear layer does, and B at zero, so that training starts from the pretrained model."""
    for path in record.layers:
        a_RI = torch.empty(shapes[f"{path}.lora_A"])
        generator = torch.Generator().manual_seed(keyed_number(seed, "lora", path))
        yield f"{path}.lora_A", nn.init.kaiming_uniform_(a_RI, a=math.sqrt(5), generator=generator)
        yield f"{path}.lora_B", torch.zeros(shapes[f"{path}.lora_B"])


def merged(weight: Tensor, a_RI: Tensor, b_OR: Tensor, scale: float, is_transposed: bool) -> Tensor:
    """The weight with which the layer alone computes the same."""
    change_OI = scale * (b_OR @ a_RI)
    return weight + (change_OI.T if is_transposed else change_OI)


def choose_layers(model: ModelAdapter, settings: LoraSettings, vocabulary: int) -> LoraRecord:
    """Find the layers that the settings name, in a model that has weights."""
    assert settings.rank
    modules: dict[str, Any] = dict(model.module.named_modules())
    linear = [path for path, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    obstacles = _obstacles(model, linear, vocabulary)
    chosen: set[str] = set()
    for name in settings.target_modules or (_ALL_LINEAR,):
        if name == _ALL_LINEAR:
            blocks = tuple(f"{block}." for block in model.structure.blocks)
            chosen.update(path for path in linear if f"{path}.".startswith(blocks) and path not in obstacles)
            continue
        named = [path for path in linear if _is_named(path, name)]
        if not named:
            known = sorted({path.rpartition(".")[2] for path in linear})
            hint = did_you_mean(name, known) or f" It has {', '.join(known)}."
            raise UserError(f"{name}, in lora.target_modules, names no linear layer of {model.name}.{hint}")
        for path in filter(obstacles.__contains__, named):
            raise UserError(
                f"LoRA could not be merged into {path}, as {obstacles[path]}. Leave it out of lora.target_modules."
            )
        chosen.update(named)
    if not chosen and obstacles:
        path, obstacle = next(iter(obstacles.items()))
        raise UserError(f"LoRA could be merged into no layer of the blocks of {model.name}. In {path}, {obstacle}.")
    if not chosen:
        raise UserError(
            f"the blocks of {model.name} have no layer that LoRA can adapt. Name some in lora.target_modules."
        )

    layers = tuple(path for path in linear if path in chosen)
    return LoraRecord(
        rank=settings.rank,
        alpha=settings.alpha,
        dropout=settings.dropout,
        layers=layers,
        transposed=tuple(path for path in layers if isinstance(modules[path], Conv1D)),
        target_modules=_shortest_names(layers, modules),
    )


def _is_named(path: str, name: str) -> bool:
    """By the end of its path, or by a regular expression for all of it."""
    try:
        return f".{path}".endswith(f".{name}") or re.fullmatch(name, path) is not None
    except re.error:
        return False


def _obstacles(model: ModelAdapter, linear: list[str], vocabulary: int) -> dict[str, str]:
    """The layers whose merged weight would compute something else than they did in training, each with the reason."""
    uses = ParameterUses(model.module, tuple(linear))
    tokens_BT = random_tokens(vocabulary, min(8, context_of(model.config) or 8))
    with torch.no_grad(), torch.random.fork_rng(devices=[]), uses.watching():
        model.module.train()
        model.run(tokens_BT, None, tokens_BT)
    holders = Counter(parameter for module in model.module.modules() for parameter in module.parameters(recurse=False))
    obstacles = {}
    for path in linear:
        layer: Any = model.module.get_submodule(path)
        if not (type(layer) is Conv1D or is_one_product(layer)):
            obstacles[path] = "it does more than multiply by its weight"
        elif holders[layer.weight] > 1:
            obstacles[path] = "its weight is tied to another"
        elif f"{path}.weight" in uses.outside_their_blocks:
            obstacles[path] = "the model reads its weight without calling it"
    return obstacles


def _shortest_names(layers: Collection[str], paths: Iterable[str]) -> tuple[str, ...]:
    """Each layer's own name, or its whole path where a module that is left alone has that name too."""
    others = {path.rpartition(".")[2] for path in paths if path not in layers}
    names = {path if path.rpartition(".")[2] in others else path.rpartition(".")[2] for path in layers}
    return tuple(sorted(names))
