"""Finds out how a user's `forward` must be called, and what the losses are that it returns.

Shapes: B sequences, T tokens in each, V vocabulary.
"""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Mapping
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from tinyds.core.errors import UserError
from tinyds.data.loader import IGNORED
from tinyds.models.calling import AUXILIARY_KEYS, Calling, OwnLoss, Returned, call, losses_kept_by
from tinyds.models.experts import routers_of
from tinyds.models.probe import TOKENS
from tinyds.models.tracing import (
    is_made_from,
    nodes_behind,
    operations_behind,
    random_tokens,
)

_TARGETS = re.compile(
    r"(lm_)?(targets?|labels?|tgt|y[sb]?|next_(token|id)s?)(_(ids?|idx|seq|tokens?|true|batch|bt))?", re.I
)
_IN_CROSS_ENTROPY = {"LogSoftmax", "NllLoss", "NllLoss2D", "Transpose", "Permute"}
_AUXILIARY_WEIGHT = "router_aux_loss_coef"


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
    calling = _giving_all_logits(trial, calling._replace(shortest=working[0]), targets_BT)
    calling = _with_losses(trial, calling, targets_BT)
    return calling._replace(weights_its_auxiliary_loss=_weights_its_auxiliary_loss(trial, calling))


def _by_signature(module: nn.Module) -> Calling:
    for each in list(inspect.signature(module.forward).parameters.values())[1:]:
        if _TARGETS.fullmatch(each.name):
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
def _giving_all_logits(trial: _Trial, calling: Calling, targets_BT: Tensor) -> Calling:
    """Many classes score only the last position unless they have targets, and some then return only the loss."""
    if calling.targets_argument is None:
        return calling
    if not calling.needs_targets and trial.has_every_position(trial.call(calling, None).logits):
        return calling
    calling = calling._replace(needs_targets=True)
    return calling._replace(keeps_its_logits=trial.call(calling, targets_BT).logits is None)


def _with_losses(trial: _Trial, calling: Calling, labels_BT: Tensor) -> Calling:
    """Sort what it returns: its whole loss, a term to be added, a part of one of those, or something unexplained."""
    returned = trial.call(calling, labels_BT)
    kept = {
        key: loss
        for path, module in trial.module.named_modules()
        for key, loss in losses_kept_by(module, path).items()
        if path
    }
    logits = returned.logits
    if logits is None and not calling.needs_targets:
        logits = trial.call(calling, None).logits
    if logits is None or not trial.has_every_position(logits) or not logits.requires_grad:  # which is refused later
        return calling
    _refuse_logits_that_see_targets(trial, calling, labels_BT)
    if calling.targets_argument is None:  # it may still take a loss, against its own inputs
        labels_BT = trial.inputs_BT
    # That is how it is run whenever no loss of its own is wanted.
    without_targets = trial.call(calling, trial.inputs_BT if calling.needs_targets else None).others
    needing_targets = {key for key, value in returned.others.items() if not _is_equal(value, without_targets.get(key))}

    scalars = {key: value for key, value in returned.scalars.items() if value.requires_grad}
    shifts = {key: _alignment(trial, calling, key, loss, logits) for key, loss in scalars.items()}
    whole = [key for key in scalars if shifts[key] is not None]
    terms = [key for key in scalars if key not in whole and key in needing_targets and key in AUXILIARY_KEYS]
    total = _total_among(whole or terms or list(scalars.keys() & {"loss"}), scalars)
    own_loss = None
    if total and (terms or not whole or not _is_plain(scalars[total], logits, labels_BT, bool(shifts[total]))):
        is_shifted = bool(shifts[total]) if whole else isinstance(trial.module, PreTrainedModel)
        ignored = _ignored_target(trial, calling, total, labels_BT, logits.size(2))
        own_loss = OwnLoss(total, bool(whole), is_shifted, ignored, _has_class_weights(scalars[total]))

    may_be_losses = {
        key: value
        for key, value in (returned.others | kept).items()
        if value.requires_grad and (value.ndim <= 1 or "loss" in key or (key in needing_targets and value.ndim == 2))
    }
    explained = {*whole, *_parts_of([scalars[total]] if total else [], may_be_losses)}
    overlapping = {key for key in scalars if total and _overlap(scalars[key], scalars[total], logits)}
    auxiliary = tuple(key for key in AUXILIARY_KEYS if key not in explained | overlapping)
    explained |= _parts_of([scalars[key] for key in auxiliary if key in scalars][:1], may_be_losses)
    unexplained = [key for key in may_be_losses if key not in explained]
    if not _flagged_loss_is_plain(trial, logits):
        unexplained.append("a loss under return_loss=True")
    if own_loss is None and calling.targets_argument and not calling.needs_targets:
        auxiliary = AUXILIARY_KEYS  # it is run without targets, when the place of its plain loss may hold another
    return calling._replace(own_loss=own_loss, auxiliary_keys=auxiliary, unexplained=tuple(unexplained))


def _is_equal(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and torch.equal(tensor, other)


def _parts_of(totals: list[Tensor], losses: Mapping[str, Tensor]) -> set[str]:
    """The losses that are among the totals, or that those are made from."""
    return {key for key, loss in losses.items() if any(is_made_from(total, loss) for total in totals)}


def _total_among(keys: list[str], losses: Mapping[str, Tensor]) -> str | None:
    return max(keys, key=lambda key: len(_parts_of([losses[key]], losses)), default=None)


def _overlap(loss: Tensor, other: Tensor, logits_BTV: Tensor) -> bool:
    """Whether two losses share work that is not for the logits, as a term and its mean for a log do."""
    first, second, of_the_logits = (set(nodes_behind(each.grad_fn)) for each in (loss, other, logits_BTV))
    return any(not hasattr(node, "variable") for node in (first & second) - of_the_logits)


def _cross_entropy(logits_BTV: Tensor, labels_BT: Tensor, shifts: bool, reduction: str = "mean") -> Tensor:
    if shifts:
        logits_BTV, labels_BT = logits_BTV[:, :-1], labels_BT[:, 1:]
    return F.cross_entropy(logits_BTV.flatten(0, 1).float(), labels_BT.flatten(), reduction=reduction)


def _is_close(loss: Tensor, other: Tensor) -> bool:
    return bool(torch.isclose(loss.float(), other, rtol=1e-5 if loss.dtype == torch.float32 else 1e-2))


def _alignment(trial: _Trial, calling: Calling, key: str, loss: Tensor, logits_BTV: Tensor) -> bool | None:
    """Whether a scalar shifts its labels. None if it does not reward the logits for predicting the next token."""
    if calling.targets_argument is None:
        ids_BT = trial.inputs_BT
        (gradient_BTV,) = torch.autograd.grad(loss, logits_BTV, retain_graph=True, allow_unused=True)
        reward = 0 if gradient_BTV is None else -gradient_BTV[:, :-1].gather(2, ids_BT[:, 1:, None]).sum().item()
        return True if reward > 0.05 or _is_close(loss, _cross_entropy(logits_BTV, ids_BT, shifts=True)) else None

    shares = {}  # of the cross-entropy's change, from the least to the most likely labels, that the scalar shows
    with torch.no_grad():
        for shifts in (False, True):
            extremes = [each.roll(int(shifts), dims=1) for each in (logits_BTV.argmin(2), logits_BTV.argmax(2))]
            worst, best = (trial.call(calling, each).scalars.get(key, loss) for each in extremes)
            plain_worst, plain_best = (_cross_entropy(logits_BTV, each, shifts) for each in extremes)
            shares[shifts] = float((worst - best) / (plain_worst - plain_best))
    shifts = shares[True] > shares[False]
    # A small share may be another head's chance agreement, unless the scalar is made from these very logits.
    return shifts if shares[shifts] > 0.4 or (shares[shifts] > 1e-4 and is_made_from(loss, logits_BTV)) else None


def _adds_only_a_cross_entropy(loss: Tensor, logits_BTV: Tensor) -> bool:
    further = Counter(operations_behind(loss)) - Counter(operations_behind(logits_BTV))
    return further.keys() <= _IN_CROSS_ENTROPY and not _has_class_weights(loss)


def _is_plain(loss: Tensor, logits_BTV: Tensor, labels_BT: Tensor, shifts: bool) -> bool:
    """Equal values could hide a penalty that is still zero, so the operations are compared too."""
    plain = [_cross_entropy(logits_BTV, labels_BT, shifts, reduction) for reduction in ("mean", "sum")]
    return _adds_only_a_cross_entropy(loss, logits_BTV) and any(_is_close(loss, each) for each in plain)


def _has_class_weights(loss: Tensor) -> bool:
    nodes = (node for node in nodes_behind(loss.grad_fn) if node.name().startswith("NllLoss"))
    return any(node._saved_weight is not None for node in nodes)


def _flagged_loss_is_plain(trial: _Trial, logits_BTV: Tensor) -> bool:
    """Some classes take a loss against their own inputs if a flag asks for it."""
    if "return_loss" not in inspect.signature(trial.module.forward).parameters:
        return True
    try:
        output = trial.module(trial.inputs_BT, return_loss=True)
    except Exception:  # it wants targets with that, and those have been tried
        return True
    losses = [each for each in tree_leaves(output) if isinstance(each, Tensor) and not each.ndim]
    return all(_adds_only_a_cross_entropy(loss, logits_BTV) for loss in losses)


@torch.no_grad()
def _ignored_target(trial: _Trial, calling: Calling, key: str, labels_BT: Tensor, ids: int) -> int | None:
    def loss_with_a_row_of(label: int) -> Tensor:
        return trial.call(calling, labels_BT.index_fill(0, torch.tensor(0), label)).scalars[key]

    for ignored in (IGNORED, -1) if calling.targets_argument else ():
        with contextlib.suppress(IndexError, RuntimeError):  # it takes that for an id
            loss = loss_with_a_row_of(ignored)
            # As an index, a negative number counts from the end, and code may also clamp it.
            if loss.isfinite() and all(loss != loss_with_a_row_of(label) for label in (ignored % ids, 0)):
                return ignored
    return None


@torch.no_grad()
def _weights_its_auxiliary_loss(trial: _Trial, calling: Calling) -> bool:
    """Whether the auxiliary loss follows the config's weight for it, which transformers' own classes leave out."""
    holders = [getattr(trial.module, "config", None), *trial.module.modules()]
    holders = [each for each in holders if _AUXILIARY_WEIGHT in getattr(each, "__dict__", ())]
    if not holders or routers_of(trial.module):
        return False
    stand_in_BT = trial.inputs_BT if calling.needs_targets else None
    before = trial.call(calling, stand_in_BT).scalars
    with contextlib.ExitStack() as changes:
        for holder in holders:
            changes.enter_context(
                mock.patch.dict(vars(holder), {_AUXILIARY_WEIGHT: vars(holder)[_AUXILIARY_WEIGHT] + 1})
            )
        after = trial.call(calling, stand_in_BT).scalars
    return any(key in before and not _is_equal(before[key], after.get(key)) for key in calling.auxiliary_keys)


@torch.no_grad()
def _refuse_logits_that_see_targets(trial: _Trial, calling: Calling, labels_BT: Tensor) -> None:
    first, again, other = (trial.call(calling, each).logits for each in (labels_BT, labels_BT, labels_BT.flip(1)))
    if first is not None and torch.equal(first, again) and not torch.equal(first, other):  # type: ignore[arg-type]
        raise UserError(
            f"the logits of {type(trial.module).__name__} depend on its argument {calling.targets_argument}, which "
            "tinyds takes for the targets. Compute them from the inputs alone."
        )
