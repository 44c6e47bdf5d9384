"""Finds the sizes, the blocks and the output head of a user's model, by running it."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tinyds.config.schema import ModelSettings
from tinyds.core.errors import UserError, did_you_mean
from tinyds.models.adapter import Model, ModelAdapter, Structure
from tinyds.models.calling import ForwardResult, run_module
from tinyds.models.config import context_of
from tinyds.models.own.habits import calling_of
from tinyds.models.parameters import trained_parameters, turn_into_buffers
from tinyds.models.probe import TOKENS
from tinyds.models.tracing import ParameterUses, depends_on, modules_called, operations_behind, random_tokens

Run = Callable[..., ForwardResult]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def adapt_own(
    module: Model, settings: ModelSettings, arguments: Mapping[str, Any], vocabulary: int, seq_len: int
) -> ModelAdapter:
    """Run a module on the first `vocabulary` ids. `seq_len` is the length that is wanted of it."""
    sums_before = _sums_of_frozen(module)
    calling = calling_of(module, vocabulary, seq_len)
    run = functools.partial(run_module, module, calling)
    context = context_of(module.config) if isinstance(module, PreTrainedModel) else None
    if context is None:
        longest = _longest_sequence(module, run, seq_len, arguments)
        context = longest if longest < seq_len else None
    tokens_BT = random_tokens(vocabulary, min(TOKENS, context or seq_len))
    scored_ids = _check_shape(module, run, tokens_BT, vocabulary)
    blocks, head = _find_structure(module, run, tokens_BT, settings.blocks_module, settings.head_module)
    uses = ParameterUses(module, blocks)
    with uses.watching():
        module.train()
        run(tokens_BT, None, tokens_BT)
    constants = _constants(module, uses, sums_before)
    read_outside = tuple(name for name in uses.outside_their_blocks if name not in constants)
    turn_into_buffers(module, constants)
    structure = Structure(blocks, head, constants, read_outside, calling)
    return ModelAdapter(module, _config_of(module, structure, scored_ids, context), structure, is_stock=False)


def _longest_sequence(model: Model, run: Run, wanted: int, arguments: Mapping[str, Any]) -> int:
    """`wanted`, or if the model fails on that many tokens, the longest of its own sizes that it takes."""
    tensors = (*model.parameters(), *model.buffers())
    numbers = [*arguments.values(), *(size for tensor in tensors for size in tensor.shape)]
    numbers += [value for module in model.modules() for value in vars(module).values()]
    shorter = sorted({number for number in numbers if type(number) is int and 1 < number < wanted}, reverse=True)
    errors = []
    model.eval()
    for length in (wanted, *shorter):
        try:
            with torch.no_grad():
                run(torch.zeros(1, length, dtype=torch.long))
        except UserError:
            raise
        except Exception as error:  # a failed assertion, a bad index or a mismatch of shapes
            errors.append(error)
        else:
            return length
    raise errors[0]


@torch.no_grad()
def _check_shape(model: Model, run: Run, tokens_BT: torch.Tensor, vocabulary: int) -> int:
    """Refuse logits that are not a score for every id at every position. Returns how many ids they score."""
    for training in (True, False):
        model.train(training)
        logits = run(tokens_BT).logits
        if logits.ndim != 3 or logits.shape[:2] != tokens_BT.shape or not logits.is_floating_point():
            only_last = (
                " Return every position's, not only the last." if logits.shape[:2] == (len(tokens_BT), 1) else ""
            )
            raise UserError(
                f"given ids of shape {list(tokens_BT.shape)}, {type(model).__name__} returned {logits.dtype} of shape "
                f"{list(logits.shape)}. It must return logits of shape {[*tokens_BT.shape, vocabulary]}: sequences, "
                f"tokens and vocabulary.{only_last}"
            )
        if logits.size(2) < vocabulary:
            raise UserError(
                f"{type(model).__name__} returned the shape {list(logits.shape)}, which scores {logits.size(2):,} ids, "
                f"but the data's vocabulary has {vocabulary:,}. Have it take a vocab_size argument, which tinyds gives."
            )
    return logits.size(2)


def _constants(module: Model, uses: ParameterUses, sums_before: Mapping[str, float]) -> tuple[str, ...]:
    """The frozen parameters that a sharded engine would spoil, because they are not a layer's weights.

    Those are integers, anything that a forward pass writes to, and tables such as RoPE's angles, which 16 bits would
    blur. A weight is known by its name, or by being a matrix that the model multiplies by.
    """
    constants = []
    for name, total in _sums_of_frozen(module).items():
        parameter = module.get_parameter(name)
        has_a_weights_name = re.search(r"(weight|bias)[^.]*$", name)
        is_a_weight = has_a_weights_name or (parameter.ndim >= 2 and parameter in uses.multiplied)
        if not (is_a_weight and parameter.is_floating_point()) or total != sums_before.get(name):
            constants.append(name)
    return tuple(constants)


def _sums_of_frozen(module: Model) -> dict[str, float]:
    """A figure for each frozen parameter that changes when it is written to, even through `.data`."""
    sums = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            sums[name] = parameter.nan_to_num(posinf=0, neginf=0).sum(dtype=torch.float64).item()
    return sums


def _config_of(model: Model, structure: Structure, scored_ids: int, context: int | None) -> Any:
    """The model's config. A plain module is given one, with what tinyds needs to know of its size."""
    config = model.config if isinstance(model, PreTrainedModel) else PreTrainedConfig()
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    head = model.get_submodule(structure.head) if structure.head else None
    width = getattr(head, "in_features", None) or (embeddings[0].embedding_dim if embeddings else 1)
    known = {"hidden_size": width, "num_hidden_layers": max(1, len(structure.blocks))}
    if not isinstance(model, PreTrainedModel):
        known["num_attention_heads"] = 1  # for the estimate of attention's FLOPs, which depends only on the width
    if context and context_of(config) is None:
        known["max_position_embeddings"] = context
    for name, value in known.items():
        if not hasattr(config, name):
            setattr(config, name, value)
    config.vocab_size = scored_ids
    return config


def _find_structure(
    model: Model, run: Run, tokens_BT: torch.Tensor, blocks_module: str | None, head_module: str | None
) -> tuple[tuple[str, ...], str | None]:
    """The blocks and the head. The settings `blocks_module` and `head_module` name them where this would go wrong.

    Only trained weights make a block, because the blocks decide which of those Muon gets.
    """
    with modules_called(model) as calls, torch.no_grad():
        for training in (False, True):  # in the first, no layer is dropped at random
            model.train(training)
            vocabulary = run(tokens_BT).logits.size(-1)
    modules = dict(model.named_modules())
    for setting, path in (("blocks_module", blocks_module), ("head_module", head_module)):
        if path and path not in modules:
            raise UserError(f"model.{setting} names {path}, which the model lacks.{did_you_mean(path, modules)}")
    if head_module and head_module not in calls:
        raise UserError(f"model.head_module names {head_module}, which the model's forward pass never calls.")

    head = head_module or _find_head(model, run, tokens_BT, calls, vocabulary)
    heads = {path for path in calls if getattr(modules[path], "out_features", None) == vocabulary and "." not in path}
    members = functools.partial(_members, modules, set(calls) - heads, head)
    if blocks_module:
        if not members(blocks_module):
            raise UserError(f"model.blocks_module names {blocks_module}, but the model calls no module inside that.")
        return members(blocks_module), head

    def size(paths: tuple[str, ...]) -> int:
        return sum(_size(modules[path]) for path in paths)

    stacks = [path for path, module in modules.items() if isinstance(module, _CONTAINERS) and "expert" not in path]
    largest = max(map(members, stacks), key=size, default=())
    # A model with one layer, or with an attribute for each, has no stack that holds most of it.
    blocks = largest if 2 * size(largest) > size(members("")) else members("")
    return blocks, head


def _find_head(model: Model, run: Run, tokens_BT: torch.Tensor, calls: list[str], vocabulary: int) -> str | None:
    """The last layer with an output for each id that the logits are made from. A second head's output goes elsewhere.

    It may have spare outputs, if the model only cuts those off, and so is no hidden layer that happens to be as wide.
    """
    outputs: dict[str, torch.Tensor] = {}

    def cut_off(path: str, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if not torch.is_tensor(output):
            return output
        outputs[path] = output.detach().requires_grad_()
        return outputs[path].clone()

    with contextlib.ExitStack() as hooks:
        for path in dict.fromkeys(calls):
            if (getattr(module := model.get_submodule(path), "out_features", None) or 0) >= vocabulary:
                hooks.enter_context(module.register_forward_hook(functools.partial(cut_off, path)))
        logits = run(tokens_BT).logits
    is_only_cut = not {"Mm", "Addmm", "Bmm"}.intersection(operations_behind(logits))
    for path, output in reversed(outputs.items()):
        if depends_on(logits, output) and (output.size(-1) == vocabulary or is_only_cut):
            return path
    return None


def _members(modules: dict[str, nn.Module], called: set[str], head: str | None, parent: str) -> tuple[str, ...]:
    """The outermost modules inside `parent` that are called and hold a matrix, apart from embeddings and the head."""
    found: list[str] = []
    for name, module in modules[parent].named_children():
        path = f"{parent}.{name}".lstrip(".")
        # That is a second name for a module, or modules that not every token visits.
        if path not in modules or "expert" in name:
            continue
        holds_an_end = f"{head}.".startswith(f"{path}.") or _is_mostly_embedding(module)
        if path not in called or holds_an_end:
            found += _members(modules, called, head, path)
        elif any(parameter.ndim >= 2 for parameter in trained_parameters(module).values()):
            found.append(path)
    return tuple(found)


def _is_mostly_embedding(module: nn.Module) -> bool:
    """A block may have a small one, for relative positions."""
    embeddings = [each for each in module.modules() if isinstance(each, nn.Embedding)]
    return 2 * sum(map(_size, embeddings)) > _size(module)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in trained_parameters(module).values())
