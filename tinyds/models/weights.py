"""The weights that a run starts from, one tensor at a time, so that no rank holds them all."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from tinyds.core.errors import UserError, did_you_mean
from tinyds.data.order import keyed_number
from tinyds.models.skeleton import Model, blocks_of, replace_storage

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def random_weights(model: Model, seed: int, overrides: Mapping[str, float]) -> NamedTensors:
    """Run the architecture's own initialization on a skeleton, a block at a time. Every rank draws the same."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    blocks = blocks_of(model)
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    outside_blocks = [parameter for parameter in names if parameter not in in_blocks]
    parts = [outside_blocks, *(list(block.parameters()) for block in blocks)]
    for number, part in enumerate(parts):
        part = [parameter for parameter in part if parameter in names]  # a tied block's matrices are already done
        replace_storage(part, lambda parameter: torch.full(parameter.shape, math.nan))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(keyed_number(seed, "weights", number))
            _initialize(model, model, set(part))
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


def check_overrides(model: Model, overrides: Mapping[str, float]) -> None:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for module in overrides:
        if not any(_is_weight_of(module, name) for name in names):
            known = {name.split(".")[-2] for name in names if name.endswith(".weight")}
            raise UserError(f"model.init_overrides names {module}, which the model lacks.{did_you_mean(module, known)}")
