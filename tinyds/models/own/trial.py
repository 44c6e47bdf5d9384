"""Runs a user's model on a few tokens, to refuse one that is wrong and to learn what the others allow."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tinyds.core.errors import UserError
from tinyds.models.forward import Outputs, run
from tinyds.models.head import Head, head_replaced, is_one_product, no_logits, soft_cap_between
from tinyds.models.own.anatomy import modules_called
from tinyds.models.skeleton import Model, head_of

TOKENS = 16
_SEEDS = 24  # forward passes in which to see a model skip a module at random
_TOLERANCE = 1e-4  # of the logits' spread. Rounding alone stays far below it


@dataclass(frozen=True)
class TrialResult:
    head: Head | None
    has_auxiliary_loss: bool
    auxiliary_loss_is_per_sequence: bool
    idle: frozenset[str]  # the parameters that get no gradient
    sometimes_skipped: frozenset[str]  # the modules that some forward passes call and others do not
    multiplied: int  # weights that each token is multiplied by


def some_tokens(vocabulary: int, length: int, rows: int = 2, seed: int = 0) -> torch.Tensor:
    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def disturb(model: Model) -> None:
    """Move every weight off its initial value. A zero or a one there can hide what the trained model will do."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        scale = 0.5 / math.sqrt(parameter.size(-1)) if parameter.ndim >= 2 and parameter.numel() else 0.1
        parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=scale)


@torch.no_grad()
def check_shape(model: Model, tokens_BT: torch.Tensor, vocabulary: int) -> int:
    """Refuse logits that are not a score for every id at every position. Returns how many ids they score."""
    for training in (True, False):
        logits = run(model.train(training), tokens_BT).logits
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


@torch.no_grad()
def check_causal(model: Model, tokens_BT: torch.Tensor, vocabulary: int) -> None:
    """Refuse a model whose prediction changes with a later token, or with another sequence in the batch."""
    name = type(model).__name__
    others_BT = (tokens_BT + 1) % vocabulary
    for training in (True, False):
        original_TV = _with_fixed_noise(model.train(training), tokens_BT).logits[0]
        if original_TV.isnan().any():
            raise UserError(f"{name} returned logits that are not numbers. Check its masks and its initial weights.")
        tolerance = _TOLERANCE * original_TV[original_TV.isfinite()].std()
        for first in range(tokens_BT.size(1), 0, -1):  # in the first round, only the other sequences change
            changed_BT = others_BT.clone() if first == tokens_BT.size(1) else tokens_BT.clone()
            changed_BT[0] = torch.cat([tokens_BT[0, :first], others_BT[0, first:]])
            moved_T = (_with_fixed_noise(model, changed_BT).logits[0] - original_TV)[:first].nan_to_num().abs().amax(1)
            if moved_T.max() <= tolerance:
                continue
            if first == tokens_BT.size(1):
                raise UserError(
                    f"{name} mixes the sequences of a batch, and so can see future tokens: changing one sequence moved "
                    f"another's logits by {moved_T.max():.2g}. Look for a missing batch_first=True, or a BatchNorm."
                )
            raise UserError(
                f"{name} can see future tokens: changing the ids from position {first} on moved the logits at position "
                f"{int(moved_T.argmax())} by {moved_T.max():.2g}{'' if training else ', in eval mode'}. Give it a "
                "causal mask."
            )


def longest_sequence(model: Model, wanted: int, arguments: Mapping[str, Any]) -> int:
    """`wanted`, or if the model fails on that many tokens, the longest of its own sizes that it takes."""
    tensors = (*model.parameters(), *model.buffers())
    numbers = [*arguments.values(), *(size for tensor in tensors for size in tensor.shape)]
    numbers += [value for module in model.modules() for value in vars(module).values()]
    shorter = sorted({number for number in numbers if type(number) is int and 1 < number < wanted}, reverse=True)
    errors = []
    for length in (wanted, *shorter):
        try:
            with torch.no_grad():
                run(model.eval(), torch.zeros(1, length, dtype=torch.long))
        except UserError:
            raise
        except Exception as error:  # a failed assertion, a bad index or a mismatch of shapes
            errors.append(error)
        else:
            return length
    raise errors[0]


def findings_of(model: Model, tokens_BT: torch.Tensor, vocabulary: int) -> TrialResult:
    model.train()
    with FlopCounterMode(display=False) as flops:
        outputs = _with_fixed_noise(model, tokens_BT)
    is_per_sequence = True
    if outputs.auxiliary_loss is not None:
        with torch.no_grad():
            whole, *rows = (run(model.eval(), each).auxiliary_loss for each in (tokens_BT, *tokens_BT.split(1)))
        if whole is not None:  # which a model may skip in eval mode
            is_per_sequence = bool(torch.isclose(whole, sum(rows) / len(rows), rtol=1e-4))  # type: ignore[arg-type]
    return TrialResult(
        head=_fusable_head(model, tokens_BT, outputs.logits.size(2)),
        has_auxiliary_loss=outputs.auxiliary_loss is not None,
        auxiliary_loss_is_per_sequence=is_per_sequence,
        idle=_idle_parameters(model, outputs),
        sometimes_skipped=_sometimes_skipped(model.train(), tokens_BT.size(1), vocabulary),
        multiplied=flops.get_total_flops() // (2 * tokens_BT.numel()),
    )


@torch.no_grad()
def updated_buffers(model: Model, tokens_BT: torch.Tensor, vocabulary: int) -> tuple[str, ...]:
    """The buffers that each training pass changes anew, if they are saved or bear on the logits.

    A cache or a flag, which is the same after a second pass as after the first, is none of them.
    """

    def logits_after_a_pass_over(ids_BT: torch.Tensor) -> torch.Tensor:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            run(model.train(), ids_BT)
        return _with_fixed_noise(model, tokens_BT).logits

    first_logits = logits_after_a_pass_over(tokens_BT)
    first = {name: buffer.clone() for name, buffer in model.named_buffers()}
    second_logits = logits_after_a_pass_over((tokens_BT + 1) % vocabulary)
    changed = [name for name, buffer in model.named_buffers() if not _same_values(buffer, first.get(name))]
    if _same_values(first_logits, second_logits):
        changed = [name for name in changed if name in model.state_dict()]
    return tuple(changed)


def _same_values(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and torch.equal(tensor.nan_to_num(), other.nan_to_num())


@torch.no_grad()
def behaviour_of(model: Model, vocabulary: int, length: int) -> tuple[float, ...]:
    """A few figures of the model's output on fixed tokens. They change if its code computes anything else."""
    outputs = _with_fixed_noise(model.train(), some_tokens(vocabulary, length, rows=1))
    logits_TV = outputs.logits[0].nan_to_num(neginf=0)
    auxiliary_loss = 0.0 if outputs.auxiliary_loss is None else outputs.auxiliary_loss.sum().item()
    return (*logits_TV[-1, :8].tolist(), logits_TV.std().item(), auxiliary_loss)


def _with_fixed_noise(model: Model, tokens_BT: torch.Tensor, seed: int = 0) -> Outputs:
    """Run the model with the same dropout every time, and put back any buffer that it updates."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if not torch.is_grad_enabled() else []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        outputs = run(model, tokens_BT)
    for buffer, before in buffers:
        if buffer.shape == before.shape:
            buffer.copy_(before)
    return outputs


def _fusable_head(model: Model, tokens_BT: torch.Tensor, vocabulary: int) -> Head | None:
    """The head, if the logits are provably its output: the model returns the very tensor that is planted there."""
    head = head_of(model)
    if not is_one_product(head):
        return None
    planted = 50 * torch.randn(*tokens_BT.shape, vocabulary, generator=torch.Generator().manual_seed(1))
    caps = set()
    try:
        for training in (True, False):
            answer = planted.clone().requires_grad_().clone()
            version = answer._version
            with head_replaced(model.train(training), lambda hidden, answer=answer: answer) as inputs:  # type: ignore[misc]
                logits, auxiliary_loss = run(model, tokens_BT)
            if len(inputs) != 1 or inputs[0].shape[:-1] != tokens_BT.shape or answer._version != version:
                return None
            if auxiliary_loss is not None and _depends_on(auxiliary_loss, answer):
                return None
            caps.add(None if logits is answer else soft_cap_between(model, planted, logits) or math.nan)
            with head_replaced(model, no_logits):  # as the fused loss will run it
                run(model, tokens_BT)
    except Exception:  # the model does something else with its head
        return None
    cap = caps.pop()
    return None if caps or (cap is not None and math.isnan(cap)) else Head(cap)


def _depends_on(result: torch.Tensor, source: torch.Tensor) -> bool:
    return result.requires_grad and torch.autograd.grad(result, source, allow_unused=True)[0] is not None


def _idle_parameters(model: Model, outputs: Outputs) -> frozenset[str]:
    """The parameters that the loss does not depend on. One of several alike, such as an expert, may be used later."""
    if not outputs.logits.requires_grad:
        raise UserError(f"the logits of {type(model).__name__} have no gradient. Look for a detach or a no_grad.")
    nodes = [node for output in outputs if output is not None for node in _nodes_behind(output.grad_fn)]
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise UserError(
            f"{type(model).__name__} calls checkpoint with use_reentrant=True, which hides its gradients from the "
            "engines. Pass use_reentrant=False, or remove the call and set training.gradient_checkpointing=true."
        )
    used = {node.variable for node in nodes if hasattr(node, "variable")}
    names: dict[nn.Parameter, str] = {parameter: name for name, parameter in model.named_parameters()}
    kinds_used = {re.sub(r"\d+", "", name) for parameter, name in names.items() if parameter in used}
    return frozenset(name for name in names.values() if re.sub(r"\d+", "", name) not in kinds_used)


def _nodes_behind(last: Any) -> Iterator[Any]:
    """Every node of the autograd graph that ends in `last`."""
    seen, unseen = set(), [last]
    while unseen:
        node = unseen.pop()
        if node is not None and node not in seen:
            seen.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
            yield node


@torch.no_grad()
def _sometimes_skipped(model: Model, length: int, vocabulary: int) -> frozenset[str]:
    counts = []
    for seed in range(_SEEDS):
        with modules_called(model) as calls:
            _with_fixed_noise(model, some_tokens(vocabulary, min(length, 2), rows=1, seed=seed), seed)
        counts.append(Counter(calls))
    return frozenset(path for count in counts for path in count if any(other[path] != count[path] for other in counts))
