"""Builds a skeleton, which is a stock model with shapes but no weights, and finds its parts."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tinyds.core.errors import UserError, first_line
from tinyds.models.adapter import Model, ModelAdapter, Structure
from tinyds.models.config import ModelConfig
from tinyds.models.experts import experts_implementation


def skeleton(config: ModelConfig, tied_layers: Mapping[int, int], attention: str | None = None) -> Model:
    """Build a model with its parameters on the meta device. Buffers, such as RoPE's, are real and stay in fp32."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config),
                dtype=torch.float32,
                attn_implementation=attention,
                trust_remote_code=False,
                **experts_implementation(config),
            )
    except Exception as error:  # each architecture validates in its own way
        raise UserError(f"these settings do not make a {config.model_type} model: {first_line(error)}.") from error
    _tie_layers(adapt_stock(model).blocks, tied_layers)
    return model


def adapt_stock(module: Model, config: ModelConfig | None = None) -> ModelAdapter:
    """A stock model's blocks are the members of its ModuleList with the most parameters, and it names its head."""
    paths = {each: path for path, each in module.named_modules()}
    stacks = [each for each in paths if isinstance(each, nn.ModuleList)]
    stack: Any = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()), default=[])
    structure = Structure(tuple(paths[block] for block in stack), paths.get(module.get_output_embeddings()))
    return ModelAdapter(module, config or module.config, structure, is_stock=True)


def _tie_layers(blocks: list[nn.Module], tied_layers: Mapping[int, int]) -> None:
    for user, source in tied_layers.items():
        if max(user, source) >= len(blocks):
            raise UserError(f"model.tied_layers names block {max(user, source)}, but they are 0 to {len(blocks) - 1}.")
        if source in tied_layers:
            raise UserError(
                f"model.tied_layers ties block {user} to {source}, which is itself tied. Name a free block."
            )
        if _matrix_shapes(blocks[user]) != _matrix_shapes(blocks[source]):
            raise UserError(f"model.tied_layers ties blocks {user} and {source}, which are of different kinds.")
        for name in _matrix_shapes(blocks[source]):
            path, _, attribute = name.rpartition(".")
            setattr(blocks[user].get_submodule(path), attribute, blocks[source].get_parameter(name))


def _matrix_shapes(block: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in block.named_parameters() if parameter.ndim >= 2}
