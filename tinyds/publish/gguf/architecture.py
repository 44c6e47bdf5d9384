"""Maps a model to one of llama.cpp's architectures: the settings that it cannot follow, and the weights for it."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tinyds.models.adapter import Model
from tinyds.models.config import ModelConfig, activation_of

# llama.cpp has no nanochat, and its arcee has one activation only. Their weights are rewritten to suit these.
_ARCHITECTURES = {
    "llama": "llama",
    "arcee": "llama",
    "mistral": "llama",
    "qwen2": "llama",
    "qwen3": "qwen3",
    "nanochat": "qwen3",
    "gpt2": "gpt2",
}
# The activations that are silu(slope * x) / slope, with their slopes.
SILU_SLOPES = {"silu": 1.0, "swish": 1.0, "quick_gelu": 1.702}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
_GELUS = (*_TANH_GELUS, "gelu", "gelu_python")
# `dynamic` changes nothing until a sequence is longer than the model's context.
UNSCALED_ROPES = ("default", "dynamic")
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}

Weights = dict[str, Tensor]

# relu(x)^2 is the limit of silu(kx) * x / k. At this k they differ by under 3e-5, and only where x is near 0.
_SHARPNESS = 128
# The norm before such an MLP is divided by this, and both matrices are multiplied. Otherwise the one that holds 1 / k
# would be too small for float16, in which quantized formats store their scales.
_HEADROOM = 16


class Approximation(NamedTuple):
    """A field of the config that llama.cpp will run with another value."""

    field: str
    value: Any
    reason: str
    setting: str  # with which a model trains that needs no approximation

    @property
    def advice(self) -> str:
        return f"For an exact export, train with {self.setting}"


def architecture_of(config: ModelConfig) -> str:
    has_biases = getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False)
    if config.model_type == "arcee" and config.hidden_act == "relu2" and not has_biases:
        return "arcee"
    return _ARCHITECTURES[config.model_type]


def head_size_of(config: ModelConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def approximations_of(config: ModelConfig) -> list[Approximation]:
    found = []
    if config.model_type == "nanochat" and (cap := config.final_logit_softcapping) is not None:
        reason = f"llama.cpp leaves out the soft cap of {cap:g} on the logits"
        found.append(Approximation("final_logit_softcapping", None, reason, "model.final_logit_softcapping=null"))
    activation = activation_of(config)
    if config.model_type == "gpt2" and activation in _GELUS and activation not in _TANH_GELUS:
        reason = f"llama.cpp computes {activation} by its tanh approximation"
        found.append(Approximation("activation_function", "gelu_new", reason, "model.activation=gelu_new"))
    if config.model_type not in ("gpt2", "nanochat") and activation in _GELUS:
        reason = f"llama.cpp computes {activation} by its sigmoid approximation in this architecture"
        found.append(Approximation("hidden_act", "quick_gelu", reason, "model.activation=silu"))
    return found


def rounding_in(config: ModelConfig) -> str | None:
    if config.model_type == "gpt2":
        return "llama.cpp rounds GELU to 16 bits on a CPU, which can move a log-probability by about 0.01"
    return None


def as_llama_cpp_runs(config: ModelConfig) -> ModelConfig:
    """A copy of the config, with its approximations made."""
    changed = copy.deepcopy(config)
    changed.update({each.field: each.value for each in approximations_of(config)})
    return changed


def obstacles_in(config: ModelConfig) -> list[str]:
    """Name each setting that changes what the model computes, and that llama.cpp has nothing close to."""
    kind = config.model_type
    if kind not in _ARCHITECTURES:
        return [f"model_type is {kind}, and tinyds converts only {', '.join(_ARCHITECTURES)}"]
    found = []
    activations = _exact_activations(kind)
    if activation_of(as_llama_cpp_runs(config)) not in activations:
        found.append(
            f"llama.cpp cannot run this {kind} model with the activation {activation_of(config)}. "
            f"Train with model.activation={activations[0]}"
        )
    if _ARCHITECTURES[kind] == "qwen3" and config.attention_bias:
        found.append(f"llama.cpp has no attention_bias for a {kind} model. Train with model.attention_bias=false")
    if window := _window_of(config):
        setting = "sliding_window=null" if kind == "mistral" else "use_sliding_window=false"
        found.append(f"llama.cpp would ignore the sliding_window of {window:,} tokens. Train with model.{setting}")
    if getattr(config, "add_cross_attention", False):
        found.append("llama.cpp has no add_cross_attention. Train with model.add_cross_attention=false")
    if not getattr(config, "is_causal", True):
        found.append("is_causal is false, and the file would be run as a causal model")
    if kind != "gpt2" and (rope := _unsupported_rope(config)):
        found.append(f"llama.cpp cannot run this {kind} model with {rope}. Train with the rope_type default or linear")
    return found


def _exact_activations(model_type: str) -> tuple[str, ...]:
    special = {"gpt2": _TANH_GELUS, "nanochat": ("relu2",), "arcee": (*SILU_SLOPES, "relu2")}
    return special.get(model_type, tuple(SILU_SLOPES))


def _window_of(config: ModelConfig) -> int | None:
    """The sliding window, if any layer has one that is shorter than the context."""
    slides = config.model_type == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None)
    return window if slides and window and window < config.max_position_embeddings else None


def _unsupported_rope(config: ModelConfig) -> str | None:
    rope = config.rope_parameters
    rope_type = rope["rope_type"]
    if rope_type != "default" and rope.get("partial_rotary_factor", 1) != 1:
        return "a partial_rotary_factor"
    if rope_type in (*UNSCALED_ROPES, "linear"):
        return None
    # Only this architecture takes no table of frequencies, and so is held to llama.cpp's own formula for YaRN.
    if _ARCHITECTURES[config.model_type] != "qwen3":
        return None if rope_type in ("yarn", "llama3") else f"the rope_type {rope_type}"
    if rope_type != "yarn":
        return f"the rope_type {rope_type}"
    changed = [name for name, default in _YARN_DEFAULTS.items() if rope.get(name) not in (None, default)]
    return f"yarn's {' and '.join(changed)} changed" if changed else None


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
