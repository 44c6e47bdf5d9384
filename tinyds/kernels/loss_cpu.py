"""The fused loss on a CPU, where a pass over the logits in memory costs as much as a matrix product.

So the vocabulary is walked in tiles, and all that a tile's logits are needed for is done while they are in cache. That
leaves no pass in which to find a row's largest logit or to normalize. Instead each logit becomes its *odds* against the
target, exp(logit - target's logit), and the sum of the odds divides the hidden states, which are far fewer.

The products do the subtracting and the summing too. The weight gets a column of ones, and the hidden states a column
with minus the target's logit. That spares two of the three passes over a tile.

Shapes: N tokens, C tokens in a chunk, D hidden width, E = D + 1, V vocabulary, S ids in a tile.
"""

import math

import torch
from torch import Tensor

from tinyds.kernels.loss_cuda import Gradients, add_product

CHUNK_TOKENS = 512
_TILE_IDS = 1024
_LOG2_E = math.log2(math.e)  # exp2 is nearly twice as fast as exp on AMD's cores, and no slower on others
_LARGEST_ODDS = 1e30  # past this, which is a loss of 69, their products could overflow


def losses_and_gradients(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    targets_N: Tensor,
    weights_N: Tensor,
    soft_cap: float | None,
    with_gradients: bool,
    is_frozen: bool,
) -> tuple[Tensor, Gradients] | None:
    """Each token's loss, and the gradients of their sum by `weights_N`. None if the odds would overflow."""
    losses_N = torch.empty_like(targets_N, dtype=torch.float32)
    grad_hidden_ND = torch.empty_like(hidden_ND, dtype=torch.float32)
    grad_weight_VD = torch.empty(weight_VD.shape if with_gradients and not is_frozen else 0)
    buffer = weight_VD.new_empty(len(weight_VD) * min(CHUNK_TOKENS, len(hidden_ND)))

    for start in range(0, len(hidden_ND), CHUNK_TOKENS):
        chunk = slice(start, start + CHUNK_TOKENS)
        hidden_CD, targets_C = hidden_ND[chunk], targets_N[chunk]
        target_weight_CD = weight_VD[targets_C].float()
        target_logit_C, target_slope_C = _capped((hidden_CD * target_weight_CD).sum(1), soft_cap)

        # The shift is rounded to the working precision, so the target's own odds are only near 1.
        shift_C = -target_logit_C.to(weight_VD.dtype)
        target_odds_C = torch.exp(target_logit_C + shift_C)
        odds_VC = buffer[: len(weight_VD) * len(hidden_CD)].view(len(weight_VD), -1)
        others_C, pull_DC = _walk_tiles(odds_VC, hidden_CD, weight_VD, targets_C, shift_C, soft_cap, with_gradients)
        if not others_C.max() < _LARGEST_ODDS:
            return None
        losses_N[chunk] = torch.log1p(others_C / target_odds_C)
        if not with_gradients:
            continue

        normalizer_C1 = (weights_N[chunk] / (others_C + target_odds_C))[:, None]
        grad_target_C1 = -(others_C * target_slope_C)[:, None] * normalizer_C1  # the target's probability, less 1
        grad_hidden_ND[chunk] = pull_DC.T * normalizer_C1 + grad_target_C1 * target_weight_CD
        if is_frozen:
            continue
        normalized_CD = (hidden_CD * normalizer_C1).to(weight_VD.dtype)
        for grad_SD, odds_SC in zip(grad_weight_VD.split(_TILE_IDS), odds_VC.split(_TILE_IDS), strict=True):
            add_product(grad_SD, odds_SC, normalized_CD, overwrite=start == 0)
        grad_weight_VD.index_add_(0, targets_C, grad_target_C1 * hidden_CD)
    return losses_N, (grad_hidden_ND, None if is_frozen else grad_weight_VD) if with_gradients else None


def _walk_tiles(
    odds_VC: Tensor,
    hidden_CD: Tensor,
    weight_VD: Tensor,
    targets_C: Tensor,
    shift_C: Tensor,
    soft_cap: float | None,
    with_gradients: bool,
) -> tuple[Tensor, Tensor]:
    """Fill `odds_VC` with the odds of every id but the target, times the soft cap's slope.

    Returns each token's sum of those odds, and the sum of the weight's rows that they weight.
    """
    others_C = torch.zeros(len(hidden_CD))
    hidden_EC = torch.cat([hidden_CD.T, shift_C[None]])
    pull_EC = torch.zeros(hidden_EC.shape)
    buffer_SE = weight_VD.new_ones(_TILE_IDS, len(hidden_EC))
    product_sums_the_odds = with_gradients and not soft_cap
    # Leaving the target out of the sums keeps the digits of a confident prediction, which bf16 would round to 1.
    targets_by_tile = _targets_by_tile(targets_C, tiles=math.ceil(len(weight_VD) / _TILE_IDS))
    tiles = zip(odds_VC.split(_TILE_IDS), weight_VD.split(_TILE_IDS), targets_by_tile, strict=True)
    for odds_SC, weight_SD, at_targets in tiles:
        weight_SE = buffer_SE[: len(weight_SD)]
        weight_SE[:, :-1] = weight_SD
        if soft_cap:
            tanh_SC = torch.mm(weight_SD, hidden_CD.T).div_(soft_cap).tanh_()
            torch.add(shift_C.float() * _LOG2_E, tanh_SC, alpha=soft_cap * _LOG2_E, out=odds_SC)
        else:
            odds_SC.addmm_(weight_SE, hidden_EC, beta=0, alpha=_LOG2_E)
        odds_SC.exp2_()
        odds_SC.view(-1).index_fill_(0, at_targets, 0)
        if not product_sums_the_odds:
            others_C += odds_SC.sum(0)
        if not with_gradients:
            continue
        if soft_cap:
            torch.ops.aten.tanh_backward(odds_SC, tanh_SC, grad_input=odds_SC)
        add_product(pull_EC, weight_SE.T, odds_SC)
    return pull_EC[-1] if product_sums_the_odds else others_C, pull_EC[:-1]


def _targets_by_tile(targets_C: Tensor, tiles: int) -> tuple[Tensor, ...]:
    """For each tile, the flat indices of the targets that lie in it."""
    ids_C, tokens_C = targets_C.sort()
    counts = torch.bincount(ids_C // _TILE_IDS, minlength=tiles)
    return (ids_C % _TILE_IDS * len(targets_C) + tokens_C).split(counts.tolist())


def _capped(logits: Tensor, soft_cap: float | None) -> tuple[Tensor, Tensor | float]:
    """Logits after the soft cap, and the cap's slope there."""
    if not soft_cap:
        return logits, 1.0
    tanh = torch.tanh(logits / soft_cap)
    return soft_cap * tanh, 1 - tanh.square()
