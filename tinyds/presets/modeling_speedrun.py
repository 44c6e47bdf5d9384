"""The model of `--config speedrun`. It needs only torch and transformers, and is saved beside its weights.

It is a transformer with RoPE, QK-norm and a squared ReLU, and four things that no stock class has. None adds a matrix
product, and each hands the model something that it would spend its first steps learning:

- Queries and keys start with a common bias, which RoPE turns into a preference for nearby tokens.
- Attention and the MLP each read the token before as well as their own, through a causal convolution of two taps.
- The pair of a token and the one before it has an embedding too, in a table that is indexed by their hash.
- Attention's values get an embedding of their token.

Shapes: B sequences, T tokens in each, D width, H heads, K values in a head.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_HASH_FACTOR = 36_313  # a prime, so that the ids' pairs spread over a table of any size


class SpeedrunConfig(PreTrainedConfig):
    model_type = "speedrun"

    vocab_size: int = 4096
    hidden_size: int = 128
    intermediate_size: int = 256
    num_hidden_layers: int = 2
    num_attention_heads: int = 2
    max_position_embeddings: int = 256
    rope_theta: float = 1000.0
    num_bigrams: int = 8192  # the rows of their table
    use_cache: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


def previous_tokens(values_BT: Tensor) -> Tensor:
    """Move each token's values to the next token, with zeros for the first. There may be further dimensions."""
    return torch.cat([torch.zeros_like(values_BT[:, :1]), values_BT[:, :-1]], dim=1)


class Norm(nn.LayerNorm):
    def __init__(self, width: int, gain: float = 1.0, offset: float | None = None) -> None:
        super().__init__(width, bias=offset is not None)
        self.initial_gain = gain
        self.initial_offset = offset

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden).to(hidden.dtype)  # which autocast would leave in fp32


class ConvolvedNorm(nn.Module):
    """A norm, and then a causal convolution of two taps on each channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = Norm(width)
        self.tap = nn.Parameter(torch.zeros(width))

    def forward(self, hidden_BTD: Tensor, follows_BT1: Tensor | None) -> Tensor:
        hidden_BTD = self.norm(hidden_BTD)
        previous_BTD = previous_tokens(hidden_BTD)
        if follows_BT1 is not None:
            previous_BTD = previous_BTD * follows_BT1
        return hidden_BTD + previous_BTD * self.tap.to(hidden_BTD.dtype)


class SelfAttention(nn.Module):
    is_causal = True

    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.head_width = width // config.num_attention_heads
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.q_norm = Norm(self.head_width, gain=0.6, offset=0.8)
        self.k_norm = Norm(self.head_width, gain=0.6, offset=0.8)

    def forward(self, hidden_BTD: Tensor, values_BTD: Tensor, turns: tuple[Tensor, Tensor], mask: Any) -> Tensor:
        heads = (*hidden_BTD.shape[:2], -1, self.head_width)
        query_BTHK = rotated(self.q_norm(self.q_proj(hidden_BTD).view(heads)), *turns)
        key_BTHK = rotated(self.k_norm(self.k_proj(hidden_BTD).view(heads)), *turns)
        value_BTHK = (self.v_proj(hidden_BTD) + values_BTD).view(heads)
        inputs_BHTK = (each.transpose(1, 2) for each in (query_BTHK, key_BTHK, value_BTHK))
        output_BTHK, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](self, *inputs_BHTK, mask)
        return self.o_proj(output_BTHK.flatten(2))


def rotated(heads_BTHK: Tensor, cos_BT1K: Tensor, sin_BT1K: Tensor) -> Tensor:
    """RoPE. The halves of a head are swapped by a flip, which a compiler fuses with its neighbours."""
    swapped_BTHK = heads_BTHK.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return heads_BTHK * cos_BT1K + swapped_BTHK * sin_BT1K


class Block(nn.Module):
    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__()
        self.before_attention = ConvolvedNorm(config.hidden_size)
        self.attention = SelfAttention(config)
        self.before_mlp = ConvolvedNorm(config.hidden_size)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(
        self,
        hidden_BTD: Tensor,
        values_BTD: Tensor,
        turns: tuple[Tensor, Tensor],
        mask: Any,
        follows_BT1: Tensor | None,
    ) -> Tensor:
        hidden_BTD = hidden_BTD + self.attention(
            self.before_attention(hidden_BTD, follows_BT1), values_BTD, turns, mask
        )
        return hidden_BTD + self.down_proj(F.relu(self.up_proj(self.before_mlp(hidden_BTD, follows_BT1))).square())


class Speedrun(PreTrainedModel, GenerationMixin):
    config: SpeedrunConfig
    _no_split_modules = ("Block",)
    _supports_sdpa = True

    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        if width % (2 * config.num_attention_heads):
            raise ValueError(f"a hidden_size of {width} does not give {config.num_attention_heads} heads an even width")
        if config.num_bigrams < 1:
            raise ValueError("num_bigrams must be at least 1")
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_bigrams = nn.Embedding(config.num_bigrams, width)
        self.embed_values = nn.Embedding(config.vocab_size, width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = Norm(width, offset=0.0)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Each block starts as the identity, and the head gives every token the same chance."""
        if isinstance(module, nn.Linear):
            init.normal_(module.weight, std=0.02)
        elif isinstance(module, Norm):
            init.constant_(module.weight, module.initial_gain)
            if module.initial_offset is not None:
                init.constant_(module.bias, module.initial_offset)
        elif isinstance(module, ConvolvedNorm):
            init.zeros_(module.tap)
        elif isinstance(module, Block):
            init.zeros_(module.attention.o_proj.weight)
            init.zeros_(module.down_proj.weight)
        elif isinstance(module, Speedrun):
            init.normal_(module.embed_tokens.weight)
            init.normal_(module.embed_values.weight)
            init.zeros_(module.embed_bigrams.weight)
            init.zeros_(module.lm_head.weight)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **loss_options: Any,
    ) -> CausalLMOutput:
        """A position of 0 starts a document, which sees nothing of the one before it."""
        if position_ids is None and attention_mask is not None:
            position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)
        previous_BT, follows_BT1 = previous_tokens(input_ids), None
        if position_ids is None:
            position_ids = torch.arange(input_ids.size(1), device=input_ids.device)[None]
        else:
            follows_BT1 = position_ids[..., None] > 0
            previous_BT = previous_BT * follows_BT1[..., 0]

        device = input_ids.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.lm_head.weight.dtype
        bigrams_BT = (_HASH_FACTOR * previous_BT + input_ids) % self.config.num_bigrams
        hidden_BTD = (self.embed_tokens(input_ids) + self.embed_bigrams(bigrams_BT)).to(dtype)
        hidden_BTD = F.layer_norm(hidden_BTD, hidden_BTD.shape[2:]).to(dtype)
        values_BTD = self.embed_values(input_ids).to(dtype)
        turns = self._turns(position_ids, dtype)
        mask = create_causal_mask(self.config, hidden_BTD, attention_mask, None, position_ids)
        for block in self.layers:
            hidden_BTD = block(hidden_BTD, values_BTD, turns, mask, follows_BT1)

        logits = self.lm_head(self.norm(hidden_BTD))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **loss_options)
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        """There is no cache, even if one is asked for, so each new token runs the whole text again."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    def _resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        self.embed_values = self._get_resized_embeddings(self.embed_values, *args, **kwargs)
        return super()._resize_token_embeddings(*args, **kwargs)

    def _turns(self, positions_BT: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """RoPE's cosines, and its sines with the sign that each half of a head takes."""
        pairs = self.config.hidden_size // self.config.num_attention_heads // 2
        frequencies = self.config.rope_theta ** (-torch.arange(pairs, device=positions_BT.device) / pairs)
        angles_BT1K = positions_BT[..., None, None] * torch.cat([-frequencies, frequencies])
        return angles_BT1K.cos().to(dtype), angles_BT1K.sin().to(dtype)
