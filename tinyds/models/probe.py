"""Runs a model on a few tokens, to refuse one that is wrong and to learn what the others allow.

Every model has its head, its causality, its attention and its memory looked at. A stock model gets few passes for
that, because its code is known to be regular and it may have billions of parameters. The user's own gets more, and is
also checked for what no stock model does.

Shapes: B sequences, T tokens in each, V vocabulary, D hidden width or vocabulary.
"""

import contextlib
import dataclasses
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import PreTrainedModel

from tinyds.core.errors import UserError
from tinyds.kernels.attention import Attention
from tinyds.models.adapter import ModelAdapter
from tinyds.models.calling import ForwardResult
from tinyds.models.config import context_of
from tinyds.models.experts import routers_of
from tinyds.models.parameters import trained_parameters
from tinyds.models.tracing import (
    depends_on,
    is_one_product,
    modules_called,
    nodes_behind,
    operations_behind,
    random_tokens,
)

TOKENS = 16
_FEW_TOKENS = 6
_LONGEST_TRIED = 1024  # tokens, for which all the logits are held at once
_SEEDS = 24  # forward passes in which to see a model skip a module at random
_TOLERANCE = 1e-4  # of the outputs' spread. Rounding alone stays far below it


@dataclass(frozen=True)
class Head:
    """An output head that the fused loss can replace: one linear layer, and then perhaps a soft cap."""

    soft_cap: float | None
    ids: int | None = None  # how many of its outputs are logits, if the model cuts the rest off


@dataclass(frozen=True)
class Traits:
    head: Head | None  # None where the fused loss would not be the model's own
    separates_documents: bool  # whether restarting the positions keeps attention inside each document
    sparse_attention: bool  # whether our kernels can take the place of its attention masks
    saved_values_per_token: int  # activations kept for the backward pass, apart from the head's
    has_auxiliary_loss: bool = False  # which may be a term of its own loss
    # The rest are looked for only in the user's own code.
    auxiliary_loss_is_per_sequence: bool = True  # if not, it depends on how the batch is split
    idle_parameters: frozenset[str] = frozenset()  # those that get no gradient
    sometimes_skipped: frozenset[str] = frozenset()  # the modules that some forward passes call and others do not
    calls_follow_the_length: bool = False  # as those of a cell that runs once for each token do
    updated_buffers: tuple[str, ...] = ()  # those that each forward pass changes anew
    multiplied: int | None = None  # weights that each token is multiplied by, where the shapes cannot tell
    behaviour: tuple[float, ...] = ()  # figures that tell the model's function from another


def probe(model: ModelAdapter, vocabulary: int, seq_len: int) -> Traits:
    """Find a model's traits, on the first `vocabulary` ids. It must have weights, and its buffers may change."""
    longest = context_of(model.config) or seq_len
    if model.is_stock:  # the first two ids are often padding, which some architectures treat apart
        tokens_BT = torch.arange(2, 2 + 2 * _FEW_TOKENS).view(2, -1) % vocabulary
    else:
        tokens_BT = random_tokens(vocabulary, min(TOKENS, longest))
    head = _fusable_head(model, tokens_BT)
    _check_causal(model, tokens_BT, vocabulary)
    separates_documents = _separates_documents(model, tokens_BT)
    traits = Traits(
        head=head,
        separates_documents=separates_documents,
        sparse_attention=_takes_sparse_attention(model, tokens_BT, separates_documents),
        saved_values_per_token=_saved_values(model, tokens_BT[:1].clone()) // tokens_BT.size(1),
        has_auxiliary_loss=bool(routers_of(model.module)),
    )
    if model.is_stock:
        return traits
    return _with_traits_of_own_code(traits, model, tokens_BT, vocabulary, min(seq_len, longest, _LONGEST_TRIED))


def observe(model: ModelAdapter, tokens_BT: Tensor, positions_BT: Tensor | None = None) -> Tensor:
    """The first sequence's logits or, for a stock model, the far fewer hidden states that reach its head."""
    if not model.is_stock:
        return model.run(tokens_BT, positions_BT).logits[0]
    vocabulary = model.config.vocab_size
    with model.head_replaced(lambda hidden: hidden.new_zeros(*hidden.shape[:-1], vocabulary)) as inputs:
        model.run(tokens_BT, positions_BT)
    return inputs[0][0]


def _modes(model: ModelAdapter) -> Iterator[bool]:
    """Put the model in training mode, and then in eval mode. Only dropout tells them apart in a stock model."""
    for training in (False,) if model.is_stock else (True, False):
        model.module.train(training)
        yield training


@contextlib.contextmanager
def _fixed_noise(model: ModelAdapter, seed: int = 0) -> Iterator[None]:
    """Give a forward pass the same dropout every time. Without gradients, put back any buffer that it updates."""
    buffers = [] if torch.is_grad_enabled() else [(buffer, buffer.clone()) for buffer in model.module.buffers()]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
    for buffer, before in buffers:
        if buffer.shape == before.shape:
            buffer.copy_(before)


# The head


def _fusable_head(model: ModelAdapter, tokens_BT: Tensor) -> Head | None:
    """Find what the model does to its head's output, by planting large logits there and reading what comes out."""
    outputs = model.config.vocab_size if model.is_stock else getattr(model.head, "out_features", 1)
    planted_BTV = 50 * torch.randn(*tokens_BT.shape, outputs, generator=torch.Generator().manual_seed(1))
    if model.is_stock:
        _check_loss_is_plain(model, tokens_BT[:1], planted_BTV[:1])
    if not is_one_product(model.head) or model.structure.calling.own_loss:  # for which it needs the logits itself
        return None
    planted_BTV[0, 0, 0] = 1e6  # which any soft cap turns into itself
    try:
        heads = {_head_around(model, tokens_BT, planted_BTV) for _ in _modes(model)}
    except Exception:  # the model does something else with its head
        return None
    return heads.pop() if len(heads) == 1 else None


def _head_around(model: ModelAdapter, tokens_BT: Tensor, planted_BTV: Tensor) -> Head | None:
    answer_BTV = planted_BTV.clone().requires_grad_()
    with model.head_replaced(lambda hidden: answer_BTV.clone()) as inputs:
        logits_BTV, auxiliary_loss, _ = model.run(tokens_BT)
    if len(inputs) != 1 or inputs[0].shape[:-1] != tokens_BT.shape or logits_BTV.shape[:-1] != tokens_BT.shape:
        return None
    if auxiliary_loss is not None and depends_on(auxiliary_loss, answer_BTV):
        return None
    if model.structure.calling.needs_targets and (auxiliary_loss is not None or _is_inside_a_call(model, tokens_BT)):
        return None  # its forward pass cannot be ended at the head
    model.run_to_the_head(tokens_BT[:1])  # as the fused loss will run it, which may raise

    ids = logits_BTV.size(2)
    planted_BTV, cap = planted_BTV[..., :ids], logits_BTV[0, 0, 0].item()
    spare = {} if ids == answer_BTV.size(2) else {"ids": ids}
    # Equal values could be a clamp that they have not yet reached, so in the user's code the operations count too.
    graph = [] if model.is_stock else operations_behind(logits_BTV)
    operations = [name for name in graph if name != "Leaf"]
    is_from_the_head_alone = model.is_stock or graph.count("Leaf") == 1
    if torch.equal(logits_BTV, planted_BTV) and not operations:
        return Head(None, **spare)
    is_a_cap = is_from_the_head_alone and set(operations) <= {"Div", "Mul", "Tanh"} and 0 < cap < 1e4
    if is_a_cap and torch.allclose(logits_BTV, cap * torch.tanh(planted_BTV / cap), atol=1e-5):
        return Head(cap, **spare)
    return None


@torch.no_grad()
def _is_inside_a_call(model: ModelAdapter, tokens_BT: Tensor) -> bool:
    """Whether the head is called by a part of the model, and not by the model itself."""
    with modules_called(model.module) as calls:
        model.run(tokens_BT)
    return any(f"{model.structure.head}".startswith(f"{path}.") for path in calls)


@torch.no_grad()
def _check_loss_is_plain(model: ModelAdapter, tokens_BT: Tensor, planted_BTV: Tensor) -> None:
    """Refuse a stock model whose own loss is more than the cross-entropy and a balancing loss that tinyds knows."""
    arguments = {"output_router_logits": False} if routers_of(model.module) else {}
    with model.head_replaced(lambda hidden: planted_BTV.clone()):
        output = model.module.eval()(input_ids=tokens_BT, labels=tokens_BT, use_cache=False, **arguments)
    logits_TV = output.logits[0].float()
    # Most architectures shift the labels; those descended from a sequence-to-sequence decoder expect them shifted.
    plain = F.cross_entropy(logits_TV[:-1], tokens_BT[0, 1:]), F.cross_entropy(logits_TV, tokens_BT[0])
    if not any(torch.isclose(output.loss, loss, rtol=1e-5) for loss in plain):
        raise UserError(f"{model.name} adds an auxiliary loss, which tinyds does not compute.")


# Which tokens see which


@torch.no_grad()
def _check_causal(model: ModelAdapter, tokens_BT: Tensor, vocabulary: int) -> None:
    """Refuse a model whose prediction changes with another sequence in the batch, or with a later token."""

    def outputs_for(ids_BT: Tensor, row: int = 0) -> Tensor:
        with _fixed_noise(model):
            return model.run(ids_BT).logits[row] if row else observe(model, ids_BT)

    others_BT = (tokens_BT + 1) % vocabulary
    length = tokens_BT.size(1)
    for training in _modes(model):
        original_TD = outputs_for(tokens_BT)
        if original_TD.isnan().any():
            raise UserError(f"{model.name} returned logits that are not numbers. Check its masks and initial weights.")
        tolerance = _TOLERANCE * original_TD[original_TD.isfinite()].std()

        moved = (outputs_for(torch.cat([tokens_BT[:1], others_BT[1:]])) - original_TD).nan_to_num().abs().max()
        if not model.is_stock:  # a causal mask that lies along the batch lets only the later sequence see the other
            seconds = [
                outputs_for(torch.cat([first_BT[:1], tokens_BT[1:]]), row=1) for first_BT in (tokens_BT, others_BT)
            ]
            moved = max(moved, (seconds[0] - seconds[1]).nan_to_num().abs().max())
        if moved > tolerance:
            raise UserError(
                f"{model.name} mixes the sequences of a batch, and so can see future tokens: changing one sequence "
                f"moved another's logits by {moved:.2g}. Look for a missing batch_first=True, or a BatchNorm."
            )
        for first in [length // 2] if model.is_stock else range(length - 1, 0, -1):
            changed_BT = tokens_BT.clone()
            changed_BT[0, first:] = others_BT[0, first:]
            moved_T = (outputs_for(changed_BT) - original_TD)[:first].nan_to_num().abs().amax(1)
            if moved_T.max() <= tolerance:
                continue
            if model.is_stock:
                raise UserError(
                    f"{model.name} attends to later tokens. If it can be a decoder, set model.is_decoder=true."
                )
            raise UserError(
                f"{model.name} can see future tokens: changing the ids from position {first} on moved the logits at "
                f"position {int(moved_T.argmax())} by {moved_T.max():.2g}{'' if training else ', in eval mode'}. Give "
                "it a causal mask."
            )


@torch.no_grad()
def _separates_documents(model: ModelAdapter, tokens_BT: Tensor) -> bool:
    """Whether restarting the positions keeps attention inside each document."""
    if tokens_BT.size(1) < _FEW_TOKENS:
        return False
    model.module.eval()
    half = _FEW_TOKENS // 2
    first, second = tokens_BT[:1, :_FEW_TOKENS].split(half, dim=1)
    positions_BT = torch.arange(_FEW_TOKENS)[None] % half
    try:
        packed = [observe(model, torch.cat([start, second], 1), positions_BT)[half:] for start in (first, second)]
    except (TypeError, ValueError):
        return False
    rounding = 1e-5 if routers_of(model.module) else 0  # an expert's products depend on how many tokens it is given
    is_independent = torch.allclose(packed[0], packed[1], atol=rounding, rtol=0)
    return is_independent and torch.allclose(packed[0], observe(model, second), atol=1e-3)


@torch.no_grad()
def _takes_sparse_attention(model: ModelAdapter, tokens_BT: Tensor, separates_documents: bool) -> bool:
    """Whether the model gives the same result when a Visibility stands in for its mask."""
    module = model.module.eval()
    uses_sdpa = isinstance(module, PreTrainedModel) and module.config._attn_implementation == "sdpa"
    if not uses_sdpa or tokens_BT.size(1) < _FEW_TOKENS:
        return False
    tokens_BT = tokens_BT[:1, :_FEW_TOKENS]
    positions_BT = torch.arange(_FEW_TOKENS)[None] % (_FEW_TOKENS // 2 if separates_documents else _FEW_TOKENS)
    given_BT = positions_BT if separates_documents else None
    attention = Attention(torch.device("cpu"), "fp32", compiled=False, sparse=True)
    try:
        with attention.kernels(), attention.masks(positions_BT.numpy()):
            ours = observe(model, tokens_BT, given_BT)
    except Exception:  # an architecture that reads its mask as a tensor can fail in any way
        return False
    return torch.allclose(ours, observe(model, tokens_BT, given_BT), atol=1e-3)


# Memory


def _saved_values(model: ModelAdapter, tokens_BT: Tensor) -> int:
    """How many values the forward pass keeps for the backward pass, the weights aside."""
    module = model.module.train()
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*module.parameters(), *module.buffers())}
    saved = {}

    def keep(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing)
    with torch.enable_grad(), _fixed_noise(model), hooks:
        observe(model, tokens_BT)
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights) // 4


# What only the user's own code does


def _beside_the_cross_entropy(result: ForwardResult) -> Tensor | None:
    terms = [term for term in (result.auxiliary_loss, result.own_term) if term is not None]
    return torch.stack(terms).sum() if terms else None


def _with_traits_of_own_code(
    traits: Traits, model: ModelAdapter, tokens_BT: Tensor, vocabulary: int, longest: int
) -> Traits:
    behaviour = _behaviour(model, vocabulary, longest)
    model.module.train()
    with FlopCounterMode(display=False) as flops, _fixed_noise(model):
        result = model.run(tokens_BT, None, tokens_BT)
    logits_BTV, auxiliary_loss = result.logits, _beside_the_cross_entropy(result)
    multiplied = flops.get_total_flops() // (2 * tokens_BT.numel())  # it may skip weights, or use them twice
    return dataclasses.replace(
        traits,
        has_auxiliary_loss=traits.has_auxiliary_loss or auxiliary_loss is not None,
        auxiliary_loss_is_per_sequence=auxiliary_loss is None or _auxiliary_loss_is_per_sequence(model, tokens_BT),
        idle_parameters=_idle_parameters(model, logits_BTV, auxiliary_loss),
        sometimes_skipped=_sometimes_skipped(model, tokens_BT.size(1), vocabulary),
        calls_follow_the_length=_calls_at(model, tokens_BT) != _calls_at(model, tokens_BT[:, 1:].contiguous()),
        updated_buffers=_updated_buffers(model, tokens_BT, vocabulary),
        multiplied=None if isinstance(model.module, PreTrainedModel) else multiplied,
        behaviour=behaviour,
    )


@torch.no_grad()
def _behaviour(model: ModelAdapter, vocabulary: int, length: int) -> tuple[float, ...]:
    """A few figures of the model's output on fixed tokens. They change if its code computes anything else."""
    model.module.train()
    with _fixed_noise(model):
        tokens_BT = random_tokens(vocabulary, length, rows=1)
        result = model.run(tokens_BT, None, tokens_BT)
    logits_TV = result.logits[0].nan_to_num(neginf=0)
    return (*logits_TV[-1, :8].tolist(), logits_TV.std().item(), float(_beside_the_cross_entropy(result) or 0))


@torch.no_grad()
def _auxiliary_loss_is_per_sequence(model: ModelAdapter, tokens_BT: Tensor) -> bool:
    def loss_of(ids_BT: Tensor, seed: int = 0) -> float:
        with _fixed_noise(model, seed):
            return float(_beside_the_cross_entropy(model.run(ids_BT, None, ids_BT)) or 0)

    own_loss = model.structure.calling.own_loss
    if own_loss and own_loss.has_class_weights:
        return False
    # A model may have that loss only in training. It can be tried there unless it has other noise than Dropout layers.
    for module in model.module.train().modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    if loss_of(tokens_BT) != loss_of(tokens_BT, seed=1):
        model.module.eval()
    by_row = statistics.mean(loss_of(row_BT) for row_BT in tokens_BT.split(1))
    rounding = 1e-4 if own_loss else 1e-8  # its term is a difference of two losses
    return math.isclose(loss_of(tokens_BT), by_row, rel_tol=1e-4, abs_tol=rounding)


def _idle_parameters(model: ModelAdapter, logits_BTV: Tensor, auxiliary_loss: Tensor | None) -> frozenset[str]:
    """The parameters that the loss does not depend on. One of several alike, such as an expert, may be used later."""
    if not logits_BTV.requires_grad:
        raise UserError(f"the logits of {model.name} have no gradient. Look for a detach or a no_grad.")
    outputs = [output for output in (logits_BTV, auxiliary_loss) if output is not None]
    nodes = [node for output in outputs for node in nodes_behind(output.grad_fn)]
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise UserError(
            f"{model.name} calls checkpoint with use_reentrant=True, which hides its gradients from the "
            "engines. Pass use_reentrant=False, or remove the call and set training.gradient_checkpointing=true."
        )
    used = {node.variable for node in nodes if hasattr(node, "variable")}
    names = {parameter: name for name, parameter in trained_parameters(model.module).items()}
    kinds_used = {re.sub(r"\d+", "", name) for parameter, name in names.items() if parameter in used}
    return frozenset(name for name in names.values() if re.sub(r"\d+", "", name) not in kinds_used)


@torch.no_grad()
def _calls_at(model: ModelAdapter, tokens_BT: Tensor) -> Counter[str]:
    """How often each module is called, but for those inside a block."""
    with modules_called(model.module.eval()) as calls:
        model.run(tokens_BT)
    inside = tuple(f"{block}." for block in model.structure.blocks)
    return Counter(path for path in calls if not path.startswith(inside))


@torch.no_grad()
def _sometimes_skipped(model: ModelAdapter, length: int, vocabulary: int) -> frozenset[str]:
    counts = []
    for seed in range(_SEEDS):
        with modules_called(model.module.train()) as calls, _fixed_noise(model, seed):
            model.run(random_tokens(vocabulary, min(length, 2), rows=1, seed=seed))
        counts.append(Counter(calls))
    return frozenset(path for count in counts for path in count if any(other[path] != count[path] for other in counts))


@torch.no_grad()
def _updated_buffers(model: ModelAdapter, tokens_BT: Tensor, vocabulary: int) -> tuple[str, ...]:
    """The buffers that each training pass changes anew, if they are saved or bear on the logits.

    A cache or a flag, which is the same after a second pass as after the first, is none of them.
    """
    module = model.module.train()

    def logits_after_a_pass_over(ids_BT: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            model.run(ids_BT)
        with _fixed_noise(model):
            return model.run(tokens_BT).logits

    first_logits = logits_after_a_pass_over(tokens_BT)
    first = {name: buffer.clone() for name, buffer in module.named_buffers()}
    second_logits = logits_after_a_pass_over((tokens_BT + 1) % vocabulary)
    changed = [name for name, buffer in module.named_buffers() if not _same_values(buffer, first.get(name))]
    if _same_values(first_logits, second_logits):
        changed = [name for name in changed if name in module.state_dict()]
    return tuple(changed)


def _same_values(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and torch.equal(tensor.nan_to_num(), other.nan_to_num())
