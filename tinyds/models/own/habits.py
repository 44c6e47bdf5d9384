"""Finds out how a user's `forward` must be called, and what the losses are that it returns.

Shapes: B sequences, T tokens in each, V vocabulary.
"""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinyds.core.errors import UserError
from tinyds.data.loader import IGNORED
from tinyds.models.calling import AUXILIARY_KEYS, Calling, OwnLoss, Returned, call
from tinyds.models.probe import TOKENS
from tinyds.models.tracing import depends_on, modules_called, nodes_behind, operations_behind, random_tokens

_TARGETS = re.compile(r"target|label|^tgt|^ys?(_|$)|^next_(token|id)")
_IN_CROSS_ENTROPY = {"LogSoftmax", "NllLoss", "NllLoss2D", "Transpose", "Permute"}


def calling_of(module: nn.Module, vocabulary: int, seq_len: int) -> Calling:
    """Try the module on the first `vocabulary` ids, with and without targets."""
    calling = _by_signature(module)
    lengths = [length for length in (1, 2, 3, 4, 8, TOKENS) if length <= max(seq_len, 2)]
    errors = {length: _failure(module, calling, length) for length in lengths}
    working = [length for length, error in errors.items() if error is None]
    if not working:
        raise errors[lengths[-1]] or AssertionError
    inputs_BT, targets_BT = (random_tokens(vocabulary, working[-1], seed=seed) for seed in (0, 1))
    trial = _Trial(module.train(), inputs_BT)
    calling = _giving_all_logits(trial, calling._replace(shortest=working[0]), targets_BT, vocabulary)
    return _with_losses(trial, calling, targets_BT)


def _by_signature(module: nn.Module) -> Calling:
    for each in list(inspect.signature(module.forward).parameters.values())[1:]:
        if _TARGETS.search(each.name) and not re.search("mask|smooth|len|weight", each.name):
            return Calling(targets_argument=each.name, needs_targets=each.default is each.empty)
        if each.kind == each.VAR_KEYWORD and isinstance(module, PreTrainedModel):
            return Calling(targets_argument="labels")
    return Calling()


@torch.no_grad()
def _failure(module: nn.Module, calling: Calling, length: int) -> Exception | None:
    zeros_BT = torch.zeros(2, length, dtype=torch.long)
    try:
        call(module.eval(), calling, zeros_BT, None, zeros_BT.clone() if calling.needs_targets else None)
    except Exception as error:  # a failed assertion, a bad index or a mismatch of shapes
        return error
    return None


class _Trial:
    """Calls a module on the same tokens, with the same dropout, each time."""

    def __init__(self, module: nn.Module, inputs_BT: Tensor) -> None:
        self.module = module
        self.inputs_BT = inputs_BT

    def call(self, calling: Calling, labels_BT: Tensor | None) -> Returned:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return call(self.module, calling, self.inputs_BT, None, labels_BT)

    def has_every_position(self, logits: Tensor | None) -> bool:
        return logits is not None and logits.shape[:-1] == self.inputs_BT.shape


@torch.no_grad()
def _giving_all_logits(trial: _Trial, calling: Calling, targets_BT: Tensor, vocabulary: int) -> Calling:
    """Many classes score only the last position unless they have targets, and some then return only the loss."""
    if calling.targets_argument is None:
        return calling
    if not calling.needs_targets and trial.has_every_position(trial.call(calling, None).logits):
        return calling
    calling = calling._replace(needs_targets=True)
    with modules_called(trial.module) as calls:
        logits, scalars, _ = trial.call(calling, targets_BT)
    if logits is not None:
        return calling
    for path in reversed(calls):
        if getattr(trial.module.get_submodule(path), "out_features", 0) >= vocabulary:
            logits = trial.call(calling._replace(logits_from=path), targets_BT).logits
            if logits is not None and trial.has_every_position(logits):
                plain = [_cross_entropy(logits, targets_BT, shifts) for shifts in (False, True)]
                if any(_is_close(loss, each) for loss in scalars.values() for each in plain):
                    return calling._replace(logits_from=path)
    return calling


def _with_losses(trial: _Trial, calling: Calling, labels_BT: Tensor) -> Calling:
    """Sort the scalars that it returns: its whole loss, a term to be added, a part of one of those, or unexplained."""
    logits, scalars, _ = trial.call(calling, labels_BT)
    if logits is None and not calling.needs_targets:
        logits = trial.call(calling, None).logits
    if logits is None or not trial.has_every_position(logits) or not logits.requires_grad:  # which is refused later
        return calling
    _refuse_logits_that_see_targets(trial, calling, labels_BT)
    if calling.targets_argument is None:  # it may still take a loss, against its own inputs
        labels_BT = trial.inputs_BT
    losses = {key: value for key, value in scalars.items() if value.requires_grad}
    shifts = {key: _shifts(trial, calling, key, loss, labels_BT) for key, loss in losses.items()}
    whole = [
        key
        for key, loss in losses.items()
        if _has_cross_entropy(trial, calling, key, loss, logits, labels_BT, shifts[key])
    ]

    # An auxiliary loss is read in a pass that has no real targets, so one that needs those is a term of its own loss.
    without_targets = trial.call(calling, trial.inputs_BT if calling.needs_targets else None).scalars
    needing_targets = [
        key
        for key in AUXILIARY_KEYS
        if key in losses
        and key not in whole
        and not (key in without_targets and torch.equal(without_targets[key], losses[key]))
    ]
    key = _total_among(whole or needing_targets or list(losses.keys() & {"loss"}), losses)
    explained = {*whole, *_parts_of([key] if key else [], losses)}
    own_loss = None
    if key and (needing_targets or not whole or not _is_plain(losses[key], logits, labels_BT, shifts[key])):
        is_shifted = shifts[key] and bool(whole or calling.targets_argument == "labels")
        own_loss = OwnLoss(key, bool(whole), is_shifted, _ignored_target(trial, calling, key, labels_BT))

    auxiliary = tuple(each for each in AUXILIARY_KEYS if each not in explained)
    explained |= _parts_of([each for each in auxiliary if each in losses][:1], losses)
    unexplained = tuple(each for each in losses if each not in explained)
    if own_loss is None and calling.targets_argument and not calling.needs_targets:
        auxiliary = AUXILIARY_KEYS  # it is run without targets, when the place of its plain loss may hold another
    return calling._replace(own_loss=own_loss, auxiliary_keys=auxiliary, unexplained=unexplained)


def _parts_of(totals: list[str], losses: Mapping[str, Tensor]) -> set[str]:
    """The totals themselves, and the losses that they are made from."""
    return {key for key, loss in losses.items() if any(_is_made_from(losses[total], loss) for total in totals)}


def _total_among(keys: list[str], losses: Mapping[str, Tensor]) -> str | None:
    return max(keys, key=lambda key: len(_parts_of([key], losses)), default=None)


def _is_made_from(total: Tensor, part: Tensor) -> bool:
    """`part` may be a view of the tensor that was returned, and a total is made from that tensor."""
    node = part.grad_fn
    while node is not None and node.name().startswith(("View", "Reshape")):
        node = node.next_functions[0][0]
    return any(each is node for each in nodes_behind(total.grad_fn))


def _cross_entropy(logits_BTV: Tensor, labels_BT: Tensor, shifts: bool) -> Tensor:
    if shifts:
        logits_BTV, labels_BT = logits_BTV[:, :-1], labels_BT[:, 1:]
    return F.cross_entropy(logits_BTV.flatten(0, 1).float(), labels_BT.flatten())


def _is_close(loss: Tensor, other: Tensor) -> bool:
    return bool(torch.isclose(loss.float(), other, rtol=1e-5 if loss.dtype == torch.float32 else 1e-2))


@torch.no_grad()
def _shifts(trial: _Trial, calling: Calling, key: str, loss: Tensor, labels_BT: Tensor) -> bool:
    """A loss that moves its labels along never reads the first."""
    changed_BT = labels_BT.clone()
    changed_BT[:, 0] = (labels_BT[:, 0] == 0).long()
    return _is_close(trial.call(calling, changed_BT).scalars.get(key, loss), loss.float())


def _has_cross_entropy(
    trial: _Trial, calling: Calling, key: str, loss: Tensor, logits_BTV: Tensor, labels_BT: Tensor, shifts: bool
) -> bool:
    """Whether a scalar rewards the logits for predicting the next token."""
    if _is_close(loss, _cross_entropy(logits_BTV, labels_BT, shifts)):
        return True
    if calling.targets_argument is None:
        (gradient_BTV,) = torch.autograd.grad(loss, logits_BTV, retain_graph=True, allow_unused=True)
        return gradient_BTV is not None and -gradient_BTV[:, :-1].gather(2, labels_BT[:, 1:, None]).sum().item() > 0.05

    with torch.no_grad():
        extremes = [each.roll(int(shifts), dims=1) for each in (logits_BTV.argmin(2), logits_BTV.argmax(2))]
        worst, best = (trial.call(calling, each).scalars.get(key, loss) for each in extremes)
        plain_worst, plain_best = (_cross_entropy(logits_BTV, each, shifts) for each in extremes)
    share = float((worst - best) / (plain_worst - plain_best))  # 1 for the cross-entropy itself
    return share > 0.4 or (share > 1e-4 and depends_on(loss, logits_BTV))


def _is_plain(loss: Tensor, logits_BTV: Tensor, labels_BT: Tensor, shifts: bool) -> bool:
    """Equal values could hide a penalty that is still zero, so the operations are compared too."""
    further = Counter(operations_behind(loss)) - Counter(operations_behind(logits_BTV))
    return further.keys() <= _IN_CROSS_ENTROPY and _is_close(loss, _cross_entropy(logits_BTV, labels_BT, shifts))


@torch.no_grad()
def _ignored_target(trial: _Trial, calling: Calling, key: str, labels_BT: Tensor) -> int | None:
    for ignored in (IGNORED, -1) if calling.targets_argument else ():
        masked_BT = labels_BT.clone()
        masked_BT[0] = ignored
        with contextlib.suppress(IndexError, RuntimeError):  # it takes that for an id
            if trial.call(calling, masked_BT).scalars[key].isfinite():
                return ignored
    return None


@torch.no_grad()
def _refuse_logits_that_see_targets(trial: _Trial, calling: Calling, labels_BT: Tensor) -> None:
    first, again, other = (trial.call(calling, each).logits for each in (labels_BT, labels_BT, labels_BT.flip(1)))
    if first is not None and torch.equal(first, again) and not torch.equal(first, other):  # type: ignore[arg-type]
        raise UserError(
            f"the logits of {type(trial.module).__name__} depend on its argument {calling.targets_argument}, which "
            "tinyds takes for the targets. Compute them from the inputs alone."
        )
