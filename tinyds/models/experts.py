"""Mixtures of experts: their routers, and the loss that keeps the experts equally busy.

Shapes: L layers with experts, B sequences, T tokens, N = B x T, E experts, K experts chosen for each token.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tinyds.kernels.sequence_parallel import SequencePart

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ALIGNMENT = 8


def has_experts(config: Any) -> bool:
    counts = [getattr(config, name, None) for name in EXPERT_COUNTS]
    return any(isinstance(count, list) or (count or 0) > 1 for count in counts)


def experts_implementation(config: Any) -> dict[str, str]:
    """The argument that has transformers loop over the experts, at widths that its grouped product cannot take."""
    names = (
        "hidden_size",
        "moe_intermediate_size" if hasattr(config, "moe_intermediate_size") else "intermediate_size",
    )
    is_odd = has_experts(config) and any(getattr(config, name, 0) % _ALIGNMENT for name in names)
    return {"experts_implementation": "eager"} if is_odd else {}


def routers_of(model: nn.Module) -> list[nn.Module]:
    """The routers of an architecture that transformers balances as Mixtral is, by a loss on their softmax."""
    classes = []
    for module in model.modules():
        is_balanced_so = hasattr(sys.modules.get(type(module).__module__), "load_balancing_loss_func")
        if isinstance(module, PreTrainedModel) and is_balanced_so:
            recorder = (module._can_record_outputs or {}).get("router_logits")
            if recorder and getattr(recorder, "index", None) == 0:
                classes.append(recorder.target_class)
    routers = [module for module in model.modules() if isinstance(module, tuple(classes))]
    return [router for router in routers if hasattr(router, "top_k")]


class Routing:
    """Listens to a model's routers."""

    def __init__(self, routers: list[Any]) -> None:
        self._routers = routers
        for router in routers:
            router.register_forward_hook(_keep_logits)

    def balance(self, weights_BT: Tensor, part: SequencePart | None = None) -> tuple[Tensor, Tensor]:
        """The last forward pass's balancing loss, and how many tokens went to each expert of each layer.

        It is the Switch Transformer's, on transformers' scale: K when the load is even. It is taken for each sequence
        and layer, averaged over the layers, and summed over the tokens with their weights. Over a whole micro-batch, it
        would depend on how the batch is split. A `part` takes the whole sequence's load, so that the parts add up.
        """
        losses, loads = [], []
        counts_BT1 = (weights_BT > 0)[..., None]
        for router in self._routers:
            probabilities_BTE = router.last_logits.float().softmax(-1).view(*weights_BT.shape, -1)
            router.last_logits = None
            chosen_BTK = probabilities_BTE.topk(router.top_k).indices
            load_BE = (torch.zeros_like(probabilities_BTE).scatter_(2, chosen_BTK, 1.0) * counts_BT1).sum(1)
            whole_load_BE = part.group.sum(load_BE) if part else load_BE
            share_BE = router.top_k * whole_load_BE / whole_load_BE.sum(1, keepdim=True).clamp(min=1)
            weighted_BE = (probabilities_BTE * weights_BT[..., None]).sum(1)
            losses.append(share_BE.size(1) * (share_BE * weighted_BE).sum())
            loads.append(load_BE.sum(0))
        return torch.stack(losses).mean(), torch.stack(loads)


def balancing_weights(scored_BT: Tensor, positions_BT: Tensor | None) -> Tensor:
    """Each token's weight in the balancing loss. A sequence's add up to its count of scored tokens.

    A token after the last scored one of its document bears on nothing, and so weighs nothing. Padding is such.
    """
    tokens = scored_BT.size(1)
    columns_T = torch.arange(tokens, device=scored_BT.device)
    next_scored_BT = columns_T.where(scored_BT, tokens).flip(1).cummin(1).values.flip(1)
    counts_BT = next_scored_BT < tokens
    if positions_BT is not None:
        its_documents_start_BT = (columns_T - positions_BT).gather(1, next_scored_BT.clamp(max=tokens - 1))
        counts_BT &= its_documents_start_BT <= columns_T
    return counts_BT * scored_BT.sum(1, keepdim=True) / counts_BT.sum(1, keepdim=True).clamp(min=1)


def _keep_logits(router: Any, _: Any, output: Any) -> None:
    # An attribute, because appending to a list would have torch.compile make a graph for each layer.
    router.last_logits = output[0] if isinstance(output, tuple) else output


def load_scalars(loads_LE: Tensor) -> dict[str, float]:
    """The figures by tag, from the tokens that went to each expert on all ranks. An even load is 1."""
    relative_LE = loads_LE / loads_LE.mean(1, keepdim=True)
    scalars = {"experts/max_load": relative_LE.max().item(), "experts/min_load": relative_LE.min().item()}
    for layer, busiest in enumerate(relative_LE.amax(1).tolist()):
        scalars[f"experts/max_load/layer_{layer:02}"] = busiest
    return scalars
