"""Ways to see what a model does in a forward pass: what it calls, which weights it uses, and what autograd records."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tinyds.models.adapter import Model

# The functions that take a weight. The last three transpose one, for a product to follow; `get` is for `.T`.
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "embedding", "t", "transpose", "get"}
# Autograd's names for the operations that move or cast values, and change none.
_MOVES = {"Alias", "Clone", "ReshapeAlias", "Slice", "ToCopy", "UnsafeView", "View"}
_IN_A_PRODUCT = {"Leaf", "T", "Permute", "Transpose", "Mm", "Addmm", "Add"}


def random_tokens(vocabulary: int, length: int, rows: int = 2, seed: int = 0) -> Tensor:
    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def modules_called(model: Model) -> Iterator[list[str]]:
    """Yield a list that collects the path of each module with parameters, as it is called."""
    calls: list[str] = []

    def record(path: str, *_: Any) -> None:
        calls.append(path)

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if path and any(parameter.numel() for parameter in module.parameters()):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(record, path)))
        yield calls


def nodes_behind(last: Any) -> Iterator[Any]:
    """Every node of the autograd graph that ends in `last`."""
    seen, unseen = set(), [last]
    while unseen:
        node = unseen.pop()
        if node is not None and node not in seen:
            seen.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
            yield node


def depends_on(result: Tensor, source: Tensor) -> bool:
    return (
        result.requires_grad
        and torch.autograd.grad(result.sum(), source, retain_graph=True, allow_unused=True)[0] is not None
    )


class ParameterUses(TorchFunctionMode):
    """Watches what a forward pass does with the parameters."""

    def __init__(self, module: Model, blocks: tuple[str, ...]) -> None:
        super().__init__()
        self._blocks = [module.get_submodule(path) for path in blocks]
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        self._in_blocks = {parameter for block in self._blocks for parameter in block.parameters()}
        self._running: list[set[nn.Parameter]] = []  # the parameters of each block that has started and not ended
        self.multiplied: set[nn.Parameter] = set()
        self.outside_their_blocks: dict[str, None] = {}  # by name, in order

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks, self:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._enter))
                hooks.enter_context(block.register_forward_hook(self._leave))
            yield

    def _enter(self, block: nn.Module, *_: Any) -> None:
        self._running.append(set(block.parameters()))

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not any(map(torch.is_tensor, tree_leaves(result))):  # such as a parameter's device or its size
            return result
        for parameter in (each for each in tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter)):
            if function.__name__.strip("_") in _PRODUCTS:
                self.multiplied.add(parameter)
            if parameter in self._in_blocks and not any(parameter in running for running in self._running):
                self.outside_their_blocks[self._names[parameter]] = None
        return result


def is_made_from(result: Tensor, part: Tensor) -> bool:
    """Whether `result` was computed from `part`, or from a tensor that `part` is only a view or a cast of."""
    node: Any = part.grad_fn
    while node is not None and node.name().partition("Backward")[0] in (*_MOVES, "Permute"):
        node = node.next_functions[0][0]
    return any(each is node for each in nodes_behind(result.grad_fn))


def operations_behind(result: Tensor) -> list[str]:
    """The operations that made a tensor, such as Mm and Tanh, apart from moves and casts. Each source is a Leaf."""
    names = [
        "Leaf" if hasattr(node, "variable") else node.name().partition("Backward")[0]
        for node in nodes_behind(result.grad_fn)
    ]
    return sorted(name for name in names if name not in _MOVES)


def is_one_product(layer: Any) -> bool:
    """Whether a module is a linear layer and no more. A subclass may cast its weight, and a hook could do anything."""
    if not isinstance(layer, nn.Linear) or layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return False
    if type(layer) is nn.Linear:
        return True
    if not layer.state_dict().keys() <= {"weight", "bias"}:
        return False
    # Equal values could be a clamp that they have not yet reached, so the operations are compared too.
    inputs = torch.randn(4, layer.in_features, generator=torch.Generator().manual_seed(0), requires_grad=True)
    was_training = layer.training
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        try:
            actual, expected = layer.train()(inputs), F.linear(inputs, layer.weight, layer.bias)
        except Exception:  # it takes other arguments
            return False
        finally:
            layer.train(was_training)
    is_a_product = _IN_A_PRODUCT.issuperset(operations_behind(actual))
    return (
        is_a_product
        and actual.shape == expected.shape
        and torch.allclose(actual.float(), expected, rtol=1e-5, atol=1e-5)
    )
