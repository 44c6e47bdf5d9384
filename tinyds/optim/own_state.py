"""Stores the state of an optimizer of one parameter as named tensors, with nothing pickled.

That state is the parameter's entry in `state`, and whatever its steps have changed in its groups and its attributes.
What they have not changed is left out, so that a resume takes it from the settings. One more tensor, `layout`, holds
JSON that says where each of the others belongs, and has the numbers.
"""

import inspect
import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tinyds.core.errors import UserError

_LAYOUT = "layout"
_CONTAINERS = {"list": list, "tuple": tuple}
_SEQUENCES = (list, tuple, set, deque)
_SCALARS = (bool, int, float, str, type(None))
_NOT_STATE = ("params", "lr", "state", "param_groups", "defaults")

Fields = list[dict[str, Any]]  # the optimizer's attributes, and then each group's entries


def _holders(optimizer: torch.optim.Optimizer) -> Fields:
    return [vars(optimizer), *optimizer.param_groups]


def fields_of(optimizer: torch.optim.Optimizer) -> Fields:
    """The attributes and the groups' entries that are plain data, in their stored form."""
    return [
        {name: _encoded(value, name, {}) for name, value in _plain(holder).items()} for holder in _holders(optimizer)
    ]


def _plain(holder: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in holder.items() if name not in _NOT_STATE and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, _SCALARS) and _is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, (*_SCALARS, Tensor)) and not isinstance(value, nn.Parameter)


def check_storable(optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
    """Refuse state that `saved` would lose: anything but plain data in `state`, and tensors anywhere but in that."""
    lost = [name for name, value in optimizer.state.get(parameter, {}).items() if not _is_plain(value)]
    stored = {id(each) for each in (optimizer, optimizer.state, parameter, *optimizer.param_groups)}
    for holder in _holders(optimizer):
        lost += [name for name, value in holder.items() if not _is_plain(value) and _holds_a_tensor(value, set(stored))]
    if lost:
        raise UserError(
            f"{type(optimizer).__name__} has state that a checkpoint would not hold, in {lost[0]}. Keep all of it in "
            "self.state[parameter], as tensors and numbers, and lists and dicts of them."
        )


def _holds_a_tensor(value: Any, seen: set[int]) -> bool:
    if id(value) in seen or inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
        return False
    seen.add(id(value))
    if isinstance(value, Tensor):
        return True
    inner = value.values() if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
    return any(_holds_a_tensor(each, seen) for each in (value if isinstance(value, _SEQUENCES) else inner))


def saved(optimizer: torch.optim.Optimizer, parameter: Tensor, as_built: Fields) -> dict[str, Tensor]:
    """Copies on the host, by names that have no dots."""
    check_storable(optimizer, parameter)
    tensors: dict[str, Tensor] = {}
    state = optimizer.state.get(parameter, {})
    layout: dict[str, Any] = {"state": _encoded(state, "", tensors), "fields": []}
    for holder, before in zip(_holders(optimizer), as_built, strict=True):
        changed = {}
        for name, value in _plain(holder).items():
            n_tensors = len(tensors)
            encoded = _encoded(value, name, tensors)
            if len(tensors) > n_tensors or name not in before or encoded != before[name]:
                changed[name] = encoded
        layout["fields"].append(changed)

    copies = {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in tensors.items()
    }
    return copies | {_LAYOUT: torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8)}


def restore(optimizer: torch.optim.Optimizer, parameter: Tensor, tensors: Mapping[str, Tensor]) -> None:
    layout = json.loads(tensors[_LAYOUT].numpy().tobytes())
    # torch's own optimizers count their steps on the host, unless they are told otherwise.
    counts_on_the_host = not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
    placed = {
        key: tensor if key == "step" and counts_on_the_host else tensor.to(parameter.device)
        for key, tensor in tensors.items()
    }
    optimizer.state[parameter] = _decoded(layout["state"], placed)
    for holder, changed in zip(_holders(optimizer), layout["fields"], strict=True):
        holder.update({name: _decoded(value, placed) for name, value in changed.items()})


def _encoded(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """The value as JSON. Each tensor in it is added to `tensors`, under `name` if that is free."""
    if isinstance(value, Tensor):
        key = name.replace(".", "_") or "value"
        if key in (*tensors, _LAYOUT):
            key += f"#{len(tensors)}"
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, dict):
        return {"dict": [[key, _encoded(each, str(key), tensors)] for key, each in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encoded(each, name, tensors) for each in value]}
    return value


def _decoded(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _decoded(each, tensors) for key, each in content}
    return _CONTAINERS[kind](_decoded(each, tensors) for each in content)
