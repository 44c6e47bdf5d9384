"""Finds out how an architecture behaves by running it on a few tokens, with stand-in weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel

from tinyds.core.errors import UserError, first_line
from tinyds.kernels.attention import Attention
from tinyds.models.experts import has_experts, routers_of
from tinyds.models.forward import run
from tinyds.models.head import Head, head_replaced, is_one_product, soft_cap_between
from tinyds.models.own.trial import TrialResult
from tinyds.models.skeleton import Model, anatomy_of, blocks_of, head_of, replace_storage

_TOKENS = 6


@dataclass(frozen=True)
class Traits:
    head: Head | None  # None where the fused loss would not be the model's own
    separates_documents: bool  # whether restarting the positions keeps attention inside each document
    sparse_attention: bool  # whether our kernels can take the place of its attention masks
    saved_values_per_token: int  # activations kept for the backward pass, apart from the head's
    has_auxiliary_loss: bool = False
    auxiliary_loss_is_per_sequence: bool = True  # if not, it depends on how the batch is split
    sometimes_skipped: frozenset[str] = frozenset()  # the modules that not every forward pass calls


def probe(model: Model) -> Traits:
    """Find a stock skeleton's traits, and refuse a model that cannot be trained. This replaces its parameters."""
    kind, is_balanced = model.config.model_type, bool(routers_of(model))
    if has_experts(model.config) and not is_balanced:
        raise UserError(
            f"{kind} is a mixture of experts that is balanced in a way that tinyds does not know. Choose one whose "
            "router has a softmax and an auxiliary loss, such as qwen3_moe, mixtral or olmoe."
        )
    fill_with_stand_ins(model.eval())
    tokens_BT = torch.arange(2, 2 + _TOKENS)[None] % model.config.vocab_size
    try:
        with torch.no_grad():
            head = _head(model, tokens_BT, {"output_router_logits": False} if is_balanced else {})
            causal = _is_causal(model, tokens_BT)
            separates = _separates_documents(model, tokens_BT)
            sparse = _takes_sparse_attention(model, tokens_BT, separates)
        saved = _saved_values(model, lambda: observed(model, tokens_BT))
    except UserError:
        raise
    except Exception as error:  # a bad shape may surface as anything
        raise UserError(f"a {kind} model with these settings cannot run: {first_line(error)}.") from error
    if not causal:
        raise UserError(
            f"this {kind} model attends to later tokens. If it can be a decoder, set model.is_decoder=true."
        )
    return Traits(head, separates, sparse, saved // _TOKENS, has_auxiliary_loss=is_balanced)


def own_traits(model: Model, tokens_BT: torch.Tensor, findings: TrialResult) -> Traits:
    """The traits of a user's model, with its own weights, given what its trial has found."""
    is_long_enough = tokens_BT.size(1) >= _TOKENS
    with torch.no_grad():
        separates = is_long_enough and _separates_documents(model.eval(), tokens_BT[:, :_TOKENS])
        is_transformer = is_long_enough and isinstance(model, PreTrainedModel)
        sparse = is_transformer and _takes_sparse_attention(model, tokens_BT[:, :_TOKENS], separates)
    return Traits(
        head=findings.head,
        separates_documents=separates,
        sparse_attention=sparse,
        saved_values_per_token=_saved_values(model, lambda: run(model, tokens_BT)) // tokens_BT.numel(),
        has_auxiliary_loss=findings.has_auxiliary_loss or bool(routers_of(model)),
        auxiliary_loss_is_per_sequence=findings.auxiliary_loss_is_per_sequence,
        sometimes_skipped=findings.sometimes_skipped,
    )


def fill_with_stand_ins(model: Model) -> None:
    """Give the model random weights that take almost no memory.

    All are views of one buffer, as large as the largest matrix in a block. The rows of an embedding overlap in it.
    """
    in_blocks = [parameter.numel() for block in blocks_of(model) for parameter in block.parameters()]
    size = max(in_blocks + [sum(parameter.shape) for parameter in model.parameters()])
    pool = torch.randn(size, generator=torch.Generator().manual_seed(0)) / math.sqrt(model.config.hidden_size)

    def stand_in(parameter: nn.Parameter) -> torch.Tensor:
        if parameter.ndim < 2:
            return 1 + pool[: parameter.numel()].view(parameter.shape)
        if parameter.numel() <= size:
            return pool[: parameter.numel()].view(parameter.shape)
        return pool.as_strided(parameter.shape, [1] * parameter.ndim)

    replace_storage(model.parameters(), stand_in)


def _head(model: Model, tokens_BT: torch.Tensor, arguments: dict[str, bool]) -> Head | None:
    """Find what the model does to its head's output, by planting large logits there and reading what comes out."""
    planted = 50 * torch.randn(1, _TOKENS, model.config.vocab_size, generator=torch.Generator().manual_seed(1))
    with head_replaced(model, lambda hidden: planted.clone()) as inputs:
        output = model(input_ids=tokens_BT, labels=tokens_BT, use_cache=False, **arguments)
    logits = output.logits[0].float()
    # Most architectures shift the labels; those descended from a sequence-to-sequence decoder expect them shifted.
    plain = F.cross_entropy(logits[:-1], tokens_BT[0, 1:]), F.cross_entropy(logits, tokens_BT[0])
    if not any(torch.isclose(output.loss, loss, rtol=1e-5) for loss in plain):
        raise UserError(f"a {model.config.model_type} model adds an auxiliary loss, which tinyds does not compute.")

    if not is_one_product(head_of(model)) or len(inputs) != 1:
        return None
    if torch.equal(logits, planted[0]):
        return Head(soft_cap=None)
    cap = soft_cap_between(model, planted[0], logits)
    return Head(cap) if cap else None


def observed(model: Model, tokens_BT: torch.Tensor, positions_BT: torch.Tensor | None = None) -> torch.Tensor:
    """The first sequence's logits or, for a stock model, the hidden states that reach its head."""
    if anatomy_of(model):
        return run(model, tokens_BT, positions_BT).logits[0]
    vocabulary = model.config.vocab_size
    with head_replaced(model, lambda hidden: hidden.new_zeros(*hidden.shape[:-1], vocabulary)) as inputs:
        run(model, tokens_BT, positions_BT)
    return inputs[0][0]


def _is_causal(model: Model, tokens_BT: torch.Tensor) -> bool:
    half = _TOKENS // 2
    with_another_ending = observed(model, tokens_BT[:, :half].repeat(1, 2))
    return torch.allclose(observed(model, tokens_BT)[:half], with_another_ending[:half], atol=1e-5)


def _separates_documents(model: Model, tokens_BT: torch.Tensor) -> bool:
    """Whether restarting the positions keeps attention inside each document."""
    half = _TOKENS // 2
    first, second = tokens_BT.split(half, dim=1)
    positions_BT = torch.arange(_TOKENS)[None] % half
    try:
        packed = [observed(model, torch.cat([start, second], 1), positions_BT)[half:] for start in (first, second)]
    except (TypeError, ValueError):
        return False
    rounding = 1e-5 if routers_of(model) else 0  # an expert's products depend on how many tokens it is given
    is_independent = torch.allclose(packed[0], packed[1], atol=rounding, rtol=0)
    return is_independent and torch.allclose(packed[0], observed(model, second), atol=1e-3)


def _takes_sparse_attention(model: Model, tokens_BT: torch.Tensor, separates_documents: bool) -> bool:
    """Whether the model gives the same result when a Visibility stands in for its mask."""
    if model.config._attn_implementation != "sdpa":
        return False
    positions_BT = torch.arange(_TOKENS)[None] % (_TOKENS // 2 if separates_documents else _TOKENS)
    given_BT = positions_BT if separates_documents else None
    attention = Attention(torch.device("cpu"), "fp32", compiled=False, sparse=True)
    try:
        with attention.kernels(), attention.masks(positions_BT.numpy()):
            ours = observed(model, tokens_BT, given_BT)
    except Exception:  # an architecture that reads its mask as a tensor can fail in any way
        return False
    return torch.allclose(ours, observed(model, tokens_BT, given_BT), atol=1e-3)


def _saved_values(model: Model, forward: Callable[[], object]) -> int:
    """How many values the forward pass keeps for the backward pass, the weights aside."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    saved = {}

    def keep(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing)
    with torch.enable_grad(), torch.random.fork_rng(devices=[]), hooks:
        model.train()
        forward()
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights) // 4
