"""The losses of a task's answers. Few of a batch's tokens are scored, so the output head runs on those alone.

Shapes: B sequences, T tokens in each, N scored tokens, D hidden width, V vocabulary, S ids in a tile.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tinyds.data.loader import IGNORED
from tinyds.kernels.loss import without_bias
from tinyds.models.adapter import ModelAdapter, no_logits
from tinyds.models.probe import Head

_CPU_TILE_IDS = 1024  # so that a tile's logits stay in cache
_GPU_TILE_IDS = 4096


def losses_with_rivals(
    model: ModelAdapter, head: Head | None, inputs_BT: Tensor, positions_BT: Tensor | None, targets_BT: Tensor
) -> Tensor:
    """Each target's loss, and the loss of its rival: the likeliest other token. Returns shape (B, T, 2), in fp32."""
    scored_BT = targets_BT != IGNORED
    tile_ids = _CPU_TILE_IDS if inputs_BT.is_cpu else _GPU_TILE_IDS
    tiles: Iterable[Tensor]
    if head is None:
        tiles = model.run(inputs_BT, positions_BT).logits[scored_BT].float().split(tile_ids, dim=1)
    else:
        with model.head_replaced(no_logits) as head_inputs:
            model.run(inputs_BT, positions_BT)
        hidden_ND, weight_VD = without_bias(head_inputs[0][scored_BT], model.head)
        tiles = _tiles_of_logits(hidden_ND.float(), weight_VD, head.soft_cap, tile_ids)
    losses_BT2 = torch.zeros(*targets_BT.shape, 2, device=targets_BT.device)
    with torch.autocast(inputs_BT.device.type, enabled=False):
        losses_BT2[scored_BT] = _losses(tiles, targets_BT[scored_BT])
    return losses_BT2


def _tiles_of_logits(hidden_ND: Tensor, weight_VD: Tensor, soft_cap: float | None, tile_ids: int) -> Iterator[Tensor]:
    """The logits, in fp32: 16 bits would often round the two largest to a tie."""
    for weight_SD in weight_VD.split(tile_ids):
        logits_NS = hidden_ND @ weight_SD.float().T
        yield soft_cap * torch.tanh(logits_NS / soft_cap) if soft_cap else logits_NS


def _losses(tiles: Iterable[Tensor], targets_N: Tensor) -> Tensor:
    """Walk the vocabulary's logits, which are overwritten, and return the targets' and the rivals' losses."""
    log_total_N = target_logit_N = rival_logit_N = torch.full(targets_N.shape, -torch.inf, device=targets_N.device)
    first_id = 0
    for logits_NS in tiles:
        log_total_N = torch.logaddexp(log_total_N, logits_NS.logsumexp(1))
        column_N = (targets_N - first_id).clamp(0, logits_NS.size(1) - 1)
        is_target_N = first_id + column_N == targets_N
        in_column_N = logits_NS.gather(1, column_N[:, None])[:, 0]
        target_logit_N = torch.where(is_target_N, in_column_N, target_logit_N)
        logits_NS.scatter_(1, column_N[:, None], in_column_N.masked_fill(is_target_N, -torch.inf)[:, None])
        rival_logit_N = torch.maximum(rival_logit_N, logits_NS.amax(1))
        first_id += logits_NS.size(1)
    return torch.stack([log_total_N - target_logit_N, log_total_N - rival_logit_N], dim=1)
