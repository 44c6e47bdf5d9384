"""Finds the blocks and the output head of a user's model, from which of its modules a forward pass calls."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tinyds.core.errors import UserError, did_you_mean
from tinyds.models.forward import run
from tinyds.models.skeleton import Anatomy, Model

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@contextlib.contextmanager
def modules_called(model: Model) -> Iterator[list[str]]:
    """Yield a list that collects the path of each module with parameters, as it is called."""
    calls: list[str] = []

    def record(path: str, *_: Any) -> None:
        calls.append(path)

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if path and _size(module):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(record, path)))
        yield calls


def find_anatomy(model: Model, tokens_BT: torch.Tensor, blocks_module: str | None, head_module: str | None) -> Anatomy:
    """`blocks_module` and `head_module` are the settings, which name these parts where inspection would go wrong."""
    with modules_called(model) as calls, torch.no_grad():
        run(model.eval(), tokens_BT)  # in which no layer is dropped at random
        vocabulary = run(model.train(), tokens_BT).logits.size(-1)
    modules = dict(model.named_modules())
    for setting, path in (("blocks_module", blocks_module), ("head_module", head_module)):
        if path and path not in modules:
            raise UserError(f"model.{setting} names {path}, which the model lacks.{did_you_mean(path, modules)}")
    if head_module and head_module not in calls:
        raise UserError(f"model.head_module names {head_module}, which the model's forward pass never calls.")

    heads = [path for path in calls if getattr(modules[path], "out_features", None) == vocabulary]
    head = head_module or next(reversed(heads), None)
    members = functools.partial(_members, modules, set(calls), head)
    if blocks_module:
        if not members(blocks_module):
            raise UserError(f"model.blocks_module names {blocks_module}, but the model calls no module inside that.")
        return Anatomy(members(blocks_module), head)

    def size(paths: tuple[str, ...]) -> int:
        return sum(_size(modules[path]) for path in paths)

    stacks = [path for path, module in modules.items() if isinstance(module, _CONTAINERS) and "expert" not in path]
    largest = max(map(members, stacks), key=size, default=())
    # A model with one layer, or with an attribute for each, has no stack that holds most of it.
    return Anatomy(largest if 2 * size(largest) > size(members("")) else members(""), head)


def _members(modules: dict[str, nn.Module], called: set[str], head: str | None, parent: str) -> tuple[str, ...]:
    """The outermost modules inside `parent` that are called and hold a matrix, apart from embeddings and the head."""
    found: list[str] = []
    for name, module in modules[parent].named_children():
        path = f"{parent}.{name}".lstrip(".")
        if (
            path not in modules or "expert" in name
        ):  # a second name for a module, or modules that not every token visits
            continue
        holds_an_end = f"{head}.".startswith(f"{path}.") or _is_mostly_embedding(module)
        if path not in called or holds_an_end:
            found += _members(modules, called, head, path)
        elif any(parameter.ndim >= 2 for parameter in module.parameters()):
            found.append(path)
    return tuple(found)


def _is_mostly_embedding(module: nn.Module) -> bool:
    """A block may have a small one, for relative positions."""
    embeddings = [each for each in module.modules() if isinstance(each, nn.Embedding)]
    return 2 * sum(map(_size, embeddings)) > _size(module)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
