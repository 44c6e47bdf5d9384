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

    def balance(self, sequences: int, part: SequencePart | None = None) -> tuple[Tensor, Tensor]:
        """The last forward pass's balancing loss, and how many tokens went to each expert of each layer.

        It is the Switch Transformer's, on transformers' scale: K when the load is even. It is taken for each sequence
        and layer, and then averaged. Over a whole micro-batch, it would depend on how the batch is split.
        A `part` takes the whole sequence's load, so that the parts' losses, weighted by their tokens, give its loss.
        """
        losses, loads = [], []
        for router in self._routers:
            probabilities_BTE = router.last_logits.float().softmax(-1).view(sequences, -1, router.last_logits.size(-1))
            router.last_logits = None
            _, tokens, experts = probabilities_BTE.shape
            chosen_BTK = probabilities_BTE.topk(router.top_k).indices
            load_BE = torch.zeros_like(probabilities_BTE).scatter_(2, chosen_BTK, 1.0).sum(1)
            share_BE = part.mean_over_tokens(load_BE) if part else load_BE / tokens
            losses.append(experts * (share_BE * probabilities_BTE.mean(1)).sum(1).mean())
            loads.append(load_BE.sum(0))
        return torch.stack(losses).mean(), torch.stack(loads)


def _keep_logits(router: Any, _: Any, output: Any) -> None:
    # An attribute, because appending to a list would have torch.compile make a graph for each layer.
    router.last_logits = output[0] if isinstance(output, tuple) else output


class AuxiliaryTally:
    """Adds up a step's auxiliary losses and expert loads on the device, to be read along with the step's loss."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None
        self._experts = 0

    def add(self, loss: Tensor, tokens: int, loads_LE: Tensor | None) -> None:
        parts = [loss.detach().view(1) * tokens, loss.new_full((1,), tokens)]
        if loads_LE is not None:
            self._experts = loads_LE.size(1)
            parts.append(loads_LE.flatten())
        sums = torch.cat(parts).double()
        self._sums = sums if self._sums is None else self._sums + sums

    def take(self) -> Tensor | None:
        sums, self._sums = self._sums, None
        return sums

    def scalars(self, totals: list[float]) -> dict[str, float]:
        """The figures by tag, from what `take` gave on all ranks, added together. An even load is 1."""
        summed_loss, tokens, *loads = totals
        scalars = {"train/balance_loss": summed_loss / tokens}
        if not loads:
            return scalars
        loads_LE = torch.tensor(loads).view(-1, self._experts)
        relative_LE = loads_LE / loads_LE.mean(1, keepdim=True)
        scalars["experts/max_load"] = relative_LE.max().item()
        scalars["experts/min_load"] = relative_LE.min().item()
        for layer, busiest in enumerate(relative_LE.amax(1).tolist()):
            scalars[f"experts/max_load/layer_{layer:02}"] = busiest
        return scalars
