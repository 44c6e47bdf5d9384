"""Models as researchers write them, some of them wrong."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM


class Mixer(nn.Module):
    """A causal block whose experts are chosen by the data, so that a micro-batch may leave some unused."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, width)
        self.router = nn.Linear(width, 3, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, hidden, ids):
        means = self.norm(hidden).cumsum(1) / torch.arange(1, ids.size(1) + 1, device=ids.device)[:, None]
        hidden = hidden + self.gain * self.mix(means)
        weights = self.router(hidden).softmax(-1)
        choices = (ids[:, :1] % 3).expand_as(ids)
        update = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            if (chosen := choices == number).any():
                update[chosen] = (weights[chosen][:, number, None] * expert(hidden[chosen]).tanh()).to(update.dtype)
        return hidden + update, weights.mean(1).square().sum(-1).mean()


class Quirky(nn.Module):
    """Tied, scalar, frozen and unused parameters, three kinds of buffer, a block run twice, and a second loss."""

    def __init__(self, vocab_size, width=12, depth=2):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.layers = nn.ModuleList(Mixer(width) for _ in range(depth))
        self.unused = nn.Linear(width, 5)
        self.places = nn.Parameter(0.1 * torch.randn(1, 32, width))
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.head = nn.Linear(width, vocab_size)
        self.head.weight = self.tokens.weight
        self.register_buffer("positions", torch.randn(32, width))
        self.register_buffer("offset", torch.randn(width), persistent=False)
        self.register_buffer("has_trained", torch.zeros((), dtype=torch.bool))

    def forward(self, ids):
        self.has_trained |= self.training
        hidden = self.frozen(self.tokens(ids)) + self.positions[: ids.size(1)] + self.offset
        hidden = hidden + self.places[:, : ids.size(1)]
        balance = 0
        for layer in (*self.layers, self.layers[0]):
            hidden, loss = layer(hidden, ids)
            balance = balance + loss
        return self.head(self.scale * hidden), 0.1 * balance


@dataclass
class RecurrentConfig:
    vocab_size: int
    width: int = 8


class Recurrent(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.lstm = nn.LSTM(config.width, config.width, batch_first=True)

    def forward(self, ids):
        return {"logits": F.linear(self.lstm(self.tokens(ids))[0], self.tokens.weight)}


def llama_with_tanh(vocab_size):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes))
    model.model.layers[0].mlp.act_fn = nn.Tanh()
    return model


class Simple(nn.Module):
    """One of several small variations, chosen by `how`."""

    def __init__(self, vocab_size, how=""):
        super().__init__()
        self.how = how
        self.tokens = nn.Embedding(vocab_size - 9 * (how == "few ids"), 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.leak = nn.Parameter(torch.zeros(()))
        self.temperature = nn.Parameter(torch.ones(()))
        self.norm = nn.BatchNorm1d(8) if how == "batch norm" else nn.Identity()
        self.head = nn.Linear(8, len(self.tokens.weight))
        if how == "frozen running mean":
            self.mean = nn.Parameter(torch.zeros(1, 8), requires_grad=False)
        if how == "running mean":
            self.register_buffer("mean", torch.zeros(8))

    def forward(self, ids):
        hidden = self.norm(self.tokens(ids % len(self.tokens.weight)).mT).mT
        for layer in self.layers:
            if not (self.how == "skips" and self.training and torch.rand(()) < 0.3):
                hidden = hidden + layer(hidden)
        if hasattr(self, "mean") and self.training and torch.is_grad_enabled():
            self.mean.data.lerp_(hidden.detach().mean((0, 1)), 0.1)
        if self.how == "reentrant":
            hidden = checkpoint(self.layers[0], hidden, use_reentrant=True)
        if self.how == "peeks":  # which shows only once `leak` has been trained
            hidden = hidden + self.leak * F.pad(hidden[:, 1:], (0, 0, 0, 1))
        logits = self.head(hidden)
        return {
            "last only": lambda: logits[:, -1:],
            "flat": lambda: logits.flatten(0, 1),
            "nothing": lambda: None,
            "raises": lambda: 1 / 0,
            "scaled": lambda: logits / self.temperature,
            "clamped": lambda: logits.clamp(max=1e4),
            "clamped in place": lambda: logits.clamp_(max=1e4),
            "z loss": lambda: (logits, 1e-4 * logits.logsumexp(-1).square().mean()),
            "batch loss": lambda: (logits, hidden.mean((0, 1)).square().sum()),
        }.get(self.how, lambda: logits)()


class LowRankLayer(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.norm = nn.LayerNorm(width).requires_grad_(False)
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down = nn.Linear(width, rank, bias=False) if rank else None
        self.up = nn.Linear(rank, width, bias=False) if rank else None

    def forward(self, hidden):
        normed = self.norm(hidden)
        update = self.base(normed)
        return hidden + (update + self.up(self.down(normed)) if self.up else update).tanh()


class LowRank(nn.Module):
    """A hand-written LoRA. Its embedding, its head and its first and third layers are wholly frozen."""

    def __init__(self, vocab_size, width=22, places=32):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width).requires_grad_(False)
        self.layers = nn.ModuleList(LowRankLayer(width, rank) for rank in (0, 3, 0, 3))
        self.head = nn.Linear(width, vocab_size, bias=False).requires_grad_(False)
        self.mask = nn.Parameter(torch.full((places, places), -torch.inf).triu(1), requires_grad=False)
        self.order = nn.Parameter(torch.randperm(width), requires_grad=False)
        self.frequencies = nn.Parameter(100 * torch.rand(width), requires_grad=False)
        self.angles = nn.Parameter(1000 * torch.rand(places, width), requires_grad=False)
        self.rotation = nn.Parameter(torch.randn(width, width) / width**0.5, requires_grad=False)

    def forward(self, ids):
        length = ids.size(1)
        hidden = self.tokens(ids)[..., self.order]
        hidden = hidden + (torch.arange(length, device=ids.device)[:, None] * self.frequencies).sin()
        hidden = hidden + self.mask[:length, :length].softmax(-1) @ hidden
        hidden = (hidden + self.angles[:length].sin()) @ self.rotation.T
        hidden = F.linear(hidden, self.layers[1].base.weight)  # a block's weight, outside that block
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


class Adapters(nn.Module):
    """A large frozen stack, which drops layers at random, beside a small trained one."""

    def __init__(self, vocab_size):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)).requires_grad_(False)
        self.adapters = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.head = nn.Linear(8, vocab_size)

    def forward(self, ids):
        hidden = self.tokens(ids)
        for layer in self.layers:
            hidden = hidden if self.training and torch.rand(()) < 0.3 else hidden + layer(hidden)
        return self.head(self.adapters[1](self.adapters[0](hidden)))
