"""The losses of a task's answers. Few of a batch's tokens are scored, so the output head runs on those alone.

Shapes: B sequences, T tokens in each, N scored tokens, S ids in a tile.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from tinyds.data.loader import MicroBatch
from tinyds.models.language_model import LanguageModel

_CPU_TILE_IDS = 1024  # so that a tile's logits stay in cache
_GPU_TILE_IDS = 4096


def score_answers(model: LanguageModel, batch: MicroBatch) -> Tensor:
    """Each target's loss, and that of its runner-up: the likeliest other token. Returns shape (B, T, 2), in fp32.

    The batch's positions may describe trees, as in kernels/tree.py.
    """
    output = model(batch, as_trees=True)
    scored_BT, device = output.scored_BT, batch.inputs_BT.device
    tiles = output.scored_logits(_CPU_TILE_IDS if device.type == "cpu" else _GPU_TILE_IDS)
    losses_BT2 = torch.zeros(*scored_BT.shape, 2, device=device)
    with torch.autocast(device.type, enabled=False):
        losses_BT2[scored_BT] = _losses(tiles, batch.targets_BT[scored_BT])
    return losses_BT2


def _losses(tiles: Iterable[Tensor], targets_N: Tensor) -> Tensor:
    """Walk the vocabulary's logits, which are overwritten, and return the losses of the targets and runners-up."""
    log_total_N = torch.full(targets_N.shape, -torch.inf, device=targets_N.device)
    target_logit_N = runner_up_logit_N = log_total_N
    first_id = 0
    for logits_NS in tiles:
        log_total_N = torch.logaddexp(log_total_N, logits_NS.logsumexp(1))
        column_N = (targets_N - first_id).clamp(0, logits_NS.size(1) - 1)
        is_target_N = first_id + column_N == targets_N
        in_column_N = logits_NS.gather(1, column_N[:, None])[:, 0]
        target_logit_N = torch.where(is_target_N, in_column_N, target_logit_N)
        logits_NS.scatter_(1, column_N[:, None], in_column_N.masked_fill(is_target_N, -torch.inf)[:, None])
        runner_up_logit_N = torch.maximum(runner_up_logit_N, logits_NS.amax(1))
        first_id += logits_NS.size(1)
    return torch.stack([log_total_N - target_logit_N, log_total_N - runner_up_logit_N], dim=1)
