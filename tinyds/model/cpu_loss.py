"""The fused loss for fp32 on a CPU, where a pass over the logits costs as much as a product does.

The logits are made a cache-sized tile at a time, and exponentiated while they are still in the cache. Softmax's other
passes are avoided: the shift is the target's logit, which is known beforehand, in place of the maximum; and the
division by each token's sum is applied to the small matrices on either side.

Shapes: N tokens, C tokens in a chunk, D hidden width, V vocabulary, S vocabulary in a tile.
"""

import torch

_TILE_ELEMENTS = 1 << 20
_LARGEST_SUM = 1e30  # a loss of 69; near fp32's limit, the gradient's sums could overflow


def tiled_loss(
    hidden_ND: torch.Tensor,
    weight_VD: torch.Tensor,
    targets_N: torch.Tensor,
    scored_N: torch.Tensor,
    soft_cap: float | None,
    training: bool,
    rows: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """Each token's loss and, in training, the gradients. None if some target is too unlikely for this method."""
    scaled_ND = hidden_ND / soft_cap if soft_cap else hidden_ND
    target_weights_ND = weight_VD[targets_N]
    shift_N, target_slope_N = (scaled_ND * target_weights_ND).sum(1), scored_N.float()
    if soft_cap:
        shift_N, target_slope_N = soft_cap * shift_N.tanh(), target_slope_N * (1 - shift_N.tanh().square())

    sums_N, grad_hidden_ND = torch.zeros_like(shift_N), torch.empty_like(hidden_ND)
    grad_weight_VD = torch.empty_like(weight_VD) if training else weight_VD.new_empty(0)
    buffer, tile = weight_VD.new_empty(len(weight_VD) * rows), max(1, _TILE_ELEMENTS // rows)
    for start in range(0, len(hidden_ND), rows):
        chunk = slice(start, start + rows)
        scaled_DC, sums_C = scaled_ND[chunk].T.contiguous(), sums_N[chunk]
        exp_VC, grad_DC = buffer[: len(weight_VD) * len(sums_C)].view(-1, len(sums_C)), torch.zeros_like(scaled_DC)
        for weight_SD, exp_SC in zip(weight_VD.split(tile), exp_VC.split(tile), strict=True):
            if soft_cap:
                tanh_SC = (weight_SD @ scaled_DC).tanh_()
                sums_C += torch.add(-shift_N[chunk], tanh_SC, alpha=soft_cap, out=exp_SC).exp_().sum(0)
                torch.ops.aten.tanh_backward(exp_SC, tanh_SC, grad_input=exp_SC)
            else:
                sums_C += torch.mm(weight_SD, scaled_DC, out=exp_SC).sub_(shift_N[chunk]).exp_().sum(0)
            if training:
                grad_DC.addmm_(weight_SD.T, exp_SC)
        if not sums_C.max() < _LARGEST_SUM:
            return None
        if training:
            share_C1 = (scored_N[chunk] / sums_C)[:, None]
            torch.mul(grad_DC.T, share_C1, out=grad_hidden_ND[chunk])
            grad_weight_VD.addmm_(exp_VC, hidden_ND[chunk] * share_C1, beta=int(start > 0))
    if training:  # the one-hot part of softmax's gradient
        grad_hidden_ND -= target_weights_ND * target_slope_N[:, None]
        grad_weight_VD.index_add_(0, targets_N, hidden_ND * target_slope_N[:, None], alpha=-1)
    return sums_N.log(), grad_hidden_ND, grad_weight_VD
