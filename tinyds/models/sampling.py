"""Continues a prompt with any model."""

from collections.abc import Sequence
from typing import Any

import torch

from tinyds.core.heartbeat import heartbeat
from tinyds.kernels.attention_cuda import without_cudnn
from tinyds.models.adapter import ModelAdapter


def generate(model: ModelAdapter, prompt_BT: torch.Tensor, **options: Any) -> torch.Tensor:
    """One prompt and its continuation. `options` are arguments of transformers' `generate`.

    A user's own model is run on the whole text for each token, because a changed block need not work with a cache.
    """
    each_token_is_progress = model.module.register_forward_pre_hook(lambda *_: heartbeat.beat())
    with each_token_is_progress, without_cudnn():
        if model.is_stock:
            return model.module.generate(prompt_BT, attention_mask=torch.ones_like(prompt_BT), **options)
        return _without_a_cache(model, prompt_BT, **options)


@torch.no_grad()
def _without_a_cache(
    model: ModelAdapter,
    ids_BT: torch.Tensor,
    max_new_tokens: int,
    do_sample: bool,
    eos_token_id: Sequence[int] | None,
    suppress_tokens: list[int] | None,
    temperature: float = 1.0,
    top_k: int = 50,
    top_p: float = 1.0,
    streamer: Any = None,
    **_: Any,
) -> torch.Tensor:
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper  # slow to import

    warpers: list[Any] = [TemperatureLogitsWarper(temperature), TopPLogitsWarper(top_p)]
    if top_k:
        warpers.insert(1, TopKLogitsWarper(top_k))
    if streamer:
        streamer.put(ids_BT)
    for _step in range(max_new_tokens):
        scores_BV = model.run(ids_BT).logits[:, -1].float().nan_to_num()
        scores_BV[:, suppress_tokens or []] = -torch.inf
        for warp in warpers if do_sample else []:
            scores_BV = warp(ids_BT, scores_BV)
        next_B1 = (
            scores_BV.softmax(-1).nan_to_num(1).multinomial(1) if do_sample else scores_BV.argmax(-1, keepdim=True)
        )
        ids_BT = torch.cat([ids_BT, next_B1], dim=1)
        if streamer:
            streamer.put(next_B1)
        if eos_token_id and int(next_B1) in eos_token_id:
            break
    if streamer:
        streamer.end()
    return ids_BT


def fit_in_context(prompt: list[int], new_tokens: int, context: int | None) -> tuple[list[int], int]:
    """Cut a prompt and its continuation to fit the context. When both cannot fit, each is sure of half of it.

    Returns the end of the prompt, and how many tokens may follow.
    """
    if context is None:
        return prompt, new_tokens
    room_for_prompt = max(1, context - min(new_tokens, context // 2))
    kept = prompt[-room_for_prompt:]
    return kept, max(1, min(new_tokens, context - len(kept)))
