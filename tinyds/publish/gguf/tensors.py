"""Rewrites a model's weights so that llama.cpp's architecture computes the same function with them."""

import torch
from torch import Tensor

from tinyds.models.adapter import Model
from tinyds.models.config import ModelConfig
from tinyds.publish.gguf.architecture import SILU_SLOPES, architecture_of, head_size_of

Weights = dict[str, Tensor]

# relu(x)^2 is the limit of silu(kx) * x / k. At this k they differ by under 3e-5, and only where x is near 0.
_SHARPNESS = 128
# The norm before such an MLP is divided by this, and both matrices are multiplied. Otherwise the one that holds 1 / k
# would be too small for float16, in which quantized formats store their scales.
_HEADROOM = 16


@torch.no_grad()
def weights_for_llama_cpp(model: Model, config: ModelConfig) -> Weights:
    """The weights, under the names that transformers has for that architecture. `config` is what llama.cpp runs."""
    weights = dict(model.state_dict())
    if config.model_type == "nanochat":
        _as_qwen3(weights, model)
    elif model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        del weights["lm_head.weight"]  # llama.cpp then uses the embedding

    architecture = architecture_of(config)
    if architecture == "gpt2":
        _convert_gpt2(weights, model)
    if architecture in ("llama", "arcee"):
        _interleave_halves(weights, head_size_of(config))
    if architecture in ("llama", "qwen3"):
        for layer in range(config.num_hidden_layers):
            _as_swiglu(weights, f"model.layers.{layer}", config.hidden_act)
    return weights


def _convert_gpt2(weights: Weights, model: Model) -> None:
    for layer, block in enumerate(model.transformer.h):
        prefix = f"transformer.h.{layer}"
        for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):  # Conv1D stores the transpose
            weights[f"{prefix}.{name}.weight"] = weights[f"{prefix}.{name}.weight"].T
        # llama.cpp always divides attention's scores by the root of the head's size, so the queries take the rest.
        query_scale = block.attn.head_dim**0.5 if not model.config.scale_attn_weights else 1.0
        if model.config.scale_attn_by_inverse_layer_idx:
            query_scale /= layer + 1
        for name in (f"{prefix}.attn.c_attn.weight", f"{prefix}.attn.c_attn.bias"):
            queries, keys, values = weights[name].chunk(3)
            weights[name] = torch.cat([queries * query_scale, keys, values])


def _as_qwen3(weights: Weights, model: Model) -> None:
    """Turn a nanochat into a Qwen3 with a plain MLP."""
    width, head_size = model.config.hidden_size, head_size_of(model.config)
    # nanochat normalizes each embedding before the first block, and its norms have no weights.
    weights["model.embed_tokens.weight"] = model.model.norm(weights["model.embed_tokens.weight"])
    weights["model.norm.weight"] = torch.ones(width)
    for layer in range(model.config.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{prefix}.{name}.weight"] = torch.ones(width)
        for name in ("q_norm", "k_norm"):
            weights[f"{prefix}.self_attn.{name}.weight"] = torch.ones(head_size)
        weights[f"{prefix}.mlp.up_proj.weight"] = weights.pop(f"{prefix}.mlp.fc1.weight")
        weights[f"{prefix}.mlp.down_proj.weight"] = weights.pop(f"{prefix}.mlp.fc2.weight")
    # Its RoPE turns the other way, which is the same as exchanging the halves of each head.
    for name in _rotated(weights):
        weights[name] = _by_half(weights[name], head_size).flip(1).flatten(0, 2)


def _interleave_halves(weights: Weights, head_size: int) -> None:
    """RoPE pairs the two halves of a head in transformers, but neighbouring rows in llama.cpp's Llama."""
    for name in _rotated(weights):
        weights[name] = _by_half(weights[name], head_size).transpose(1, 2).flatten(0, 2)


def _rotated(weights: Weights) -> list[str]:
    return [name for name in weights if ".q_proj." in name or ".k_proj." in name]


def _by_half(rows: Tensor, head_size: int) -> Tensor:
    """Index a weight or a bias by head, half of the head, and row."""
    return rows.unflatten(0, (-1, 2, head_size // 2))


def _as_swiglu(weights: Weights, block: str, activation: str) -> None:
    """Express a block's MLP as down(silu(gate(x)) * up(x)), the only one that llama.cpp's Llama and Qwen3 have."""
    gate, up = f"{block}.mlp.gate_proj", f"{block}.mlp.up_proj"
    if f"{gate}.weight" not in weights:
        weights |= {
            f"{gate}.{part}": weights[f"{up}.{part}"] for part in ("weight", "bias") if f"{up}.{part}" in weights
        }
        if activation != "relu2":  # the gate is the whole activation, so it is multiplied by a constant 1
            weights[f"{up}.weight"] = torch.zeros_like(weights[f"{gate}.weight"])
            weights[f"{up}.bias"] = torch.ones(len(weights[f"{gate}.weight"]))

    slope = _SHARPNESS if activation == "relu2" else SILU_SLOPES[activation]
    headroom = _HEADROOM if activation == "relu2" else 1
    factors = {
        f"{block}.post_attention_layernorm.weight": 1 / headroom,
        f"{gate}.weight": slope * headroom,
        f"{gate}.bias": slope,
        f"{up}.weight": headroom / slope,
        f"{up}.bias": 1 / slope,
    }
    for name, factor in factors.items():
        if name in weights and factor != 1:
            weights[name] = weights[name] * factor
