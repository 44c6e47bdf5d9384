"""Builds a skeleton, which is a model with shapes but no weights, and reads its structure and size."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tinyds.core.errors import UserError, first_line
from tinyds.models.config import ModelConfig
from tinyds.models.experts import experts_implementation, routers_of

Model = Any  # a transformers.PreTrainedModel, or any module of the user's


class Anatomy(NamedTuple):
    """Where the parts of a user's own model are, as paths of modules."""

    blocks: tuple[str, ...]
    head: str | None


def set_anatomy(model: Model, anatomy: Anatomy) -> None:
    model._tinyds_anatomy = anatomy


def anatomy_of(model: Model) -> Anatomy | None:
    """None for a stock model."""
    return vars(model).get("_tinyds_anatomy")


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
    _tie_layers(blocks_of(model), tied_layers)
    return model


def replace_storage(parameters: Iterable[nn.Parameter], make: Callable[[nn.Parameter], torch.Tensor]) -> None:
    """Give each parameter new storage in place, so that modules that share it still do."""
    for parameter in list(parameters):
        storage = make(parameter)
        if parameter.is_meta or storage.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(storage, parameter.requires_grad))
        else:  # swapping refuses a parameter that has weak references, as a recurrent layer's do
            parameter.data = storage


def blocks_of(model: Model) -> list[nn.Module]:
    """The model's blocks. A stock model's are the members of its ModuleList with the most parameters."""
    if anatomy := anatomy_of(model):
        return [model.get_submodule(path) for path in anatomy.blocks]
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))


def head_of(model: Model) -> Any:
    """The module that makes the logits, if there is one."""
    if anatomy := anatomy_of(model):
        return model.get_submodule(anatomy.head) if anatomy.head else None
    return model.get_output_embeddings()


def outside_blocks(model: Model) -> list[nn.Parameter]:
    """The parameters that a module outside the blocks holds, even if a block shares them."""
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    modules = [module for module in model.modules() if module not in in_blocks]
    return list(dict.fromkeys(parameter for module in modules for parameter in module.parameters(recurse=False)))


def saved_buffers(model: Model) -> tuple[str, ...]:
    """The names of the buffers that belong in a checkpoint."""
    saved = model.state_dict().keys()
    return tuple(name for name, _ in model.named_buffers(remove_duplicate=False) if name in saved)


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


def roles_of(model: Model) -> dict[str, str]:
    """Each parameter's role for the optimizer: vector, embedding, matrix (in a block) or other.

    A stack of experts' matrices is a matrix too, and a router is not.
    """
    routers = _routers_parameters(model)
    embeddings = _embeddings(model)
    in_blocks = {parameter for block in blocks_of(model) for parameter in block.parameters()}

    def role(name: str, parameter: nn.Parameter) -> str:
        if parameter.ndim < 2 or re.search(r"norm\.weight$|bias$", name):  # a per-head norm has two dimensions
            return "vector"
        if parameter in embeddings:
            return "embedding"
        is_matrix = parameter.ndim == 2 or _is_stack_of_experts(name, parameter)
        return "matrix" if is_matrix and parameter in in_blocks and parameter not in routers else "other"

    return {name: role(name, parameter) for name, parameter in model.named_parameters()}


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


def copies_of(model: Model) -> dict[str, list[str]]:
    """The other names of each parameter that tied layers share.

    transformers can tie only the output head when it loads a model, so a checkpoint stores a copy under each of them.
    """
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    copies: dict[str, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name != first_names[parameter] and name not in model.all_tied_weights_keys:
            copies.setdefault(first_names[parameter], []).append(name)
    return copies


def mlp_type_of(model: Model) -> str | None:
    """Whether the first block's MLP is gated or plain, judged by its matrices. None if that is unclear."""
    matrices = [name for block in blocks_of(model)[:1] for name, p in block.named_parameters() if p.ndim == 2]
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
    active_parameters: int  # without the experts that a token is not sent to
    non_embedding_parameters: int
    in_largest_block: int
    outside_blocks: int
    multiplied: int  # weights that each token is multiplied by, counting a shared one for each use
    attention_width: int  # summed over the blocks

    @classmethod
    def of(cls, model: Model, config: ModelConfig = None) -> "ModelSize":
        def count(parameters: Iterable[torch.Tensor]) -> int:
            return sum(parameter.numel() for parameter in parameters)

        config, blocks = config or model.config, blocks_of(model)
        everything = set(model.parameters())
        head = set(head_of(model).parameters()) if head_of(model) else set()
        inactive = _in_inactive_experts(model)
        in_blocks = [parameter for block in blocks for parameter in block.parameters()]
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads) if heads else 0
        return cls(
            parameters=count(everything),
            active_parameters=count(everything) - inactive,
            non_embedding_parameters=count(everything - _embeddings(model) - head),
            in_largest_block=max((count(block.parameters()) for block in blocks), default=0),
            outside_blocks=count(everything - set(in_blocks)),
            multiplied=count(parameter for parameter in (*in_blocks, *head) if parameter.ndim >= 2) - inactive,
            attention_width=width * len(blocks),
        )

    def flops_per_token(self, seq_len: int) -> int:
        """FLOPs to train on one token, counted as in the PaLM paper: attention in full, and no recomputation."""
        return 6 * self.multiplied + 12 * self.attention_width * seq_len
