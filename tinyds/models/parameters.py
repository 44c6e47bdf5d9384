"""What a model's parameters are: their roles for the optimizer, their other names, and their count."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tinyds.models.adapter import Model, ModelAdapter
from tinyds.models.experts import routers_of


def replace_storage(parameters: Iterable[nn.Parameter], make: Callable[[nn.Parameter], torch.Tensor]) -> None:
    """Give each parameter new storage in place, so that modules that share it still do."""
    for parameter in list(parameters):
        storage = make(parameter)
        if parameter.is_meta or storage.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(storage, parameter.requires_grad))
        else:  # swapping refuses a parameter that has weak references, as a recurrent layer's do
            parameter.data = storage


def trained_parameters(model: Model) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def turn_into_buffers(model: Model, names: Iterable[str]) -> None:
    """As buffers, parameters keep their names and are saved, but no engine shards them or lowers their precision."""
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if attribute in module._parameters:  # a shared module has done this under its other name
            module._buffers[attribute] = module._parameters.pop(attribute).detach()


def saved_buffers(model: Model) -> tuple[str, ...]:
    """The names of the buffers that belong in a checkpoint."""
    saved = model.state_dict().keys()
    return tuple(name for name, _ in model.named_buffers(remove_duplicate=False) if name in saved)


def roles_of(model: ModelAdapter) -> dict[str, str]:
    """Each parameter's role for the optimizer: vector, embedding, matrix (in a block) or other.

    A stack of experts' matrices is a matrix too, and a router is not.
    """
    routers = _routers_parameters(model.module)
    embeddings = _embeddings(model.module)
    in_blocks = {parameter for block in model.blocks for parameter in block.parameters()}

    def role(name: str, parameter: nn.Parameter) -> str:
        if parameter.ndim < 2 or re.search(r"norm\.weight$|bias$", name):  # a per-head norm has two dimensions
            return "vector"
        if parameter in embeddings:
            return "embedding"
        is_matrix = parameter.ndim == 2 or _is_stack_of_experts(name, parameter)
        return "matrix" if is_matrix and parameter in in_blocks and parameter not in routers else "other"

    return {name: role(name, parameter) for name, parameter in model.module.named_parameters()}


def _is_stack_of_experts(name: str, parameter: torch.Tensor) -> bool:
    return parameter.ndim == 3 and "expert" in name


def _routers_parameters(model: Model) -> set[nn.Parameter]:
    """A router is known by its name, which is `router`, or beside some experts `gate`."""
    routers = routers_of(model)
    for module in model.modules():
        children = dict(module.named_children())
        has_experts = any("expert" in name for name in (*children, *module._parameters))
        routers += [child for name, child in children.items() if name == "router" or (has_experts and name == "gate")]
    return {parameter for router in routers for parameter in router.parameters()}


def first_names_of(model: Model) -> dict[str, str]:
    """For each name of each parameter, the one that tinyds knows it by. Those differ only for a shared parameter."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}


def copies_of(model: ModelAdapter) -> dict[str, list[str]]:
    """The other names of each shared parameter, under which a checkpoint stores copies of it.

    `load_state_dict` wants a tensor under every name. transformers does too, but for a tied output head.
    """
    tied_on_loading = model.module.all_tied_weights_keys if model.is_stock else ()
    copies: dict[str, list[str]] = {}
    for name, first in first_names_of(model.module).items():
        if name != first and name not in tied_on_loading:
            copies.setdefault(first, []).append(name)
    return copies


def mlp_type_of(model: ModelAdapter) -> str | None:
    """Whether a stock model's MLP is gated or plain, judged by the first block's matrices. None if that is unclear."""
    if not (model.is_stock and model.blocks):
        return None
    matrices = [name for name, parameter in model.blocks[0].named_parameters() if parameter.ndim == 2]
    in_mlp = [name for name in matrices if re.search(r"mlp|ffn|feed_forward|^fc\d", name)]
    if len(in_mlp) == 3 or any("gate" in name for name in in_mlp):
        return "gated"
    return "plain" if len(in_mlp) == 2 else None


def _embeddings(model: Model) -> set[torch.Tensor]:
    return {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}


def _in_inactive_experts(model: Model) -> int:
    """How many parameters are in the experts that one token is not sent to."""
    routers: list[Any] = routers_of(model)
    if not routers:
        return 0
    stacks = [parameter for name, parameter in model.named_parameters() if _is_stack_of_experts(name, parameter)]
    return sum(stack[0].numel() * max(0, len(stack) - routers[0].top_k) for stack in stacks)


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    trained_parameters: int  # without the frozen ones
    active_parameters: int  # without the experts that a token is not sent to
    non_embedding_parameters: int
    in_largest_block: int
    outside_blocks: int
    multiplied: int  # weights that each token is multiplied by, counting a shared one for each use
    multiplied_frozen: int  # those of them that need no gradient
    attention_width: int  # summed over the blocks

    @classmethod
    def of(cls, model: ModelAdapter, multiplied: int | None = None) -> "ModelSize":
        """`multiplied` is given if it has been counted in a forward pass."""

        def count(parameters: Iterable[torch.Tensor]) -> int:
            return sum(parameter.numel() for parameter in parameters)

        config, blocks = model.config, model.blocks
        everything = set(model.module.parameters())
        head = set(model.head.parameters()) if model.head else set()
        embeddings = _embeddings(model.module)
        inactive = _in_inactive_experts(model.module)
        in_blocks = [parameter for block in blocks for parameter in block.parameters()]
        if multiplied is None:
            multiplied = count(parameter for parameter in (*in_blocks, *head) if parameter.ndim >= 2) - inactive
        frozen = {parameter for parameter in everything if not parameter.requires_grad}
        frozen_matrices = {parameter for parameter in frozen if parameter.ndim >= 2} - (embeddings - head)
        constants = count(map(model.module.get_buffer, model.structure.constants))
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads) if heads else 0
        return cls(
            parameters=count(everything) + constants,
            trained_parameters=count(everything - frozen),
            active_parameters=count(everything) + constants - inactive,
            non_embedding_parameters=count(everything - embeddings - head) + constants,
            in_largest_block=max((count(block.parameters()) for block in blocks), default=0),
            outside_blocks=count(everything - set(in_blocks)),
            multiplied=multiplied,
            multiplied_frozen=min(multiplied, count(frozen_matrices)),
            attention_width=width * len(blocks),
        )

    def flops_per_token(self, seq_len: int) -> int:
        """FLOPs to train on one token, counted as in the PaLM paper: attention in full, and no recomputation."""
        return 6 * self.multiplied - 2 * self.multiplied_frozen + 12 * self.attention_width * seq_len
