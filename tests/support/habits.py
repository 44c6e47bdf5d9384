"""Small classes with the habits of well-known ones. None knows of tinyds, and none takes position_ids."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

HABITS = __file__


class Layer(nn.Module):
    def __init__(self, width, linear=nn.Linear):
        super().__init__()
        self.mix = linear(width, width)

    def forward(self, hidden):
        means = hidden.cumsum(1) / torch.arange(1, hidden.size(1) + 1, device=hidden.device)[:, None]
        return hidden + self.mix(means.to(hidden.dtype)).tanh()


@dataclass
class Schedule:
    """Not the model's."""

    steps: int = 1


@dataclass
class Sizes:
    vocab_size: int = 512
    width: int = 12
    how: str = ""


class Scorer(nn.Module):
    """Without targets it scores only the last position. `how` chooses what it makes of its loss."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.places = nn.Parameter(0.1 * torch.randn(256, config.width))
        self.layers = nn.ModuleList(Layer(config.width) for _ in range(2))
        self.head = nn.Linear(config.width, config.vocab_size)
        if "later" in config.how:
            self.later_head = nn.Linear(config.width, config.vocab_size)

    def forward(self, idx, targets=None):
        how, hidden = self.config.how, self.tokens(idx) + self.places[: idx.size(1)]
        for layer in self.layers:
            hidden = layer(hidden)
        if targets is None and how != "z alone":
            return self.head(hidden[:, -1:]), None
        logits = self.head(hidden)
        if targets is None:
            return logits
        flat = logits.view(-1, self.config.vocab_size)
        if how == "by hand":
            return logits, -flat.log_softmax(1)[torch.arange(len(flat)), targets.view(-1)].mean()
        loss = F.cross_entropy(flat, targets.view(-1), ignore_index=-1, label_smoothing=0.2 * (how == "smoothed"))
        z = 0.01 * logits.logsumexp(-1).square().mean()
        if "later" in how:
            later = 0.3 * F.cross_entropy(self.later_head(hidden)[:, :-1].mT, targets[:, 1:], ignore_index=-1)
        if how.startswith("kept"):
            self.last_loss = loss + z if how == "kept z" else loss
            return logits
        return {
            "flat": lambda: (flat, loss),
            "alone": lambda: loss,
            "loss first": lambda: (loss + z, logits),
            "z": lambda: (logits, loss + z),
            "z alone": lambda: loss + z,
            "parts": lambda: {"logits": logits, "parts": {"ce": loss, "z": z}, "loss": loss + z},
            "later": lambda: (logits, loss + later),
            "later apart": lambda: (logits, later),
            "dormant": lambda: (logits, loss + F.relu(logits.mean() - 100)),
            "skips the first": lambda: (logits, F.cross_entropy(logits[:, 1:].mT, targets[:, 1:])),
            "flat and scaled": lambda: (flat, loss / 3),
            "nested": lambda: (logits, (loss + z, loss)),
            "z only": lambda: loss + z,
            "listed": lambda: (logits, loss, [z, z]),
            "by token": lambda: (logits, F.cross_entropy(flat, targets.view(-1), reduction="none") + z),
            "logged": lambda: {"logits": logits, "loss": loss + z, "aux_loss": z / 2},
            "weighted": lambda: (
                logits,
                F.cross_entropy(flat, targets.view(-1), torch.ones(301).cumsum(0).clamp(max=2)),
            ),
            "summed": lambda: (logits, loss * targets.numel()),
            "stray": lambda: (logits, loss, z),
            "leaks": lambda: (logits + F.one_hot(targets.clamp(min=0), logits.size(-1)), loss),
        }.get(how, lambda: (logits, loss))()


class SelfScorer(Scorer):
    """It always returns a loss, against its own inputs."""

    def __init__(self, config: Sizes):
        super().__init__(config)

    def forward(self, ids):
        logits, _ = super().forward(ids, ids.contiguous())
        return logits, F.cross_entropy(logits[:, :-1].mT, ids[:, 1:])


class CastingLinear(nn.Linear):
    def forward(self, inputs):
        return F.linear(inputs, self.weight.to(inputs.dtype), self.bias.to(inputs.dtype))


class Lazy(nn.Module):
    """Its weights are set by a method. It has a table in bf16, a padded and capped head, and needs two tokens."""

    def __init__(self, options, pad_to=64):
        super().__init__()
        self.ids, rows = options.vocab_size, -(-options.vocab_size // pad_to) * pad_to
        self.tokens = nn.Embedding(rows, options.width)
        self.gains = nn.Parameter(torch.full((2,), torch.nan))
        self.layers = nn.ModuleList(Layer(options.width, CastingLinear) for _ in range(2))
        self.head = CastingLinear(options.width, rows)
        self.register_buffer("table", torch.empty(256, options.width), persistent=False)

    def init_weights(self):
        nn.init.ones_(self.gains)
        self.table = torch.randn(self.table.shape).bfloat16()

    def forward(self, idx):
        assert idx.size(1) > 1 and self.table.dtype == torch.bfloat16
        hidden = self.tokens(idx) + self.table[: idx.size(1)]
        for gain, layer in zip(self.gains, self.layers, strict=True):
            hidden = layer(gain * hidden)
        return 3 * torch.tanh(self.head(hidden)[..., : self.ids].float() / 3)


@dataclass
class Tying:
    width: int = 12
    tied: dict = field(default_factory=dict)


class Placed(nn.Module):
    """It takes a device, has a dataclass as a later argument, and keeps a mask as a plain attribute."""

    def __init__(self, token_count, device, params: Tying):
        super().__init__()
        self.device = device
        self.tokens = nn.Embedding(token_count, params.width)
        layers = [Layer(params.width) for _ in range(2)]
        for user, source in params.tied.items():
            layers[user].mix.weight = layers[source].mix.weight
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(params.width, token_count)
        self.mask = torch.ones(256, 256).tril().to(device) / 32

    def forward(self, ids):
        length = ids.size(1)
        hidden = self.tokens(ids) + torch.arange(length, device=self.device)[:, None].sin()
        for layer in self.layers:
            hidden = layer(hidden + self.mask[:length, :length] @ hidden)
        return self.head(hidden)


class Guided(nn.Module):
    """It has a frozen transformers model inside, whose head is called after its own."""

    def __init__(self, vocab_size):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, 8)
        self.layers = nn.ModuleList(Layer(8) for _ in range(2))
        self.head = nn.Linear(8, vocab_size)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.guide = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes)).requires_grad_(False)

    def forward(self, ids):
        hidden = self.layers[1](self.layers[0](self.tokens(ids)))
        logits = self.head(hidden)
        with torch.no_grad():
            guides = self.guide(ids).logits
        return logits, F.mse_loss(hidden, guides[..., :8])


class Penalized(LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **arguments):
        output = super().forward(input_ids=input_ids, labels=labels, **arguments)
        if labels is not None:
            output.loss = output.loss + 0.01 * output.logits.logsumexp(-1).square().mean()
        return output


class Balanced(LlamaForCausalLM):
    """It weights its auxiliary loss itself."""

    def forward(self, input_ids, **arguments):
        logits = super().forward(input_ids).logits
        return {"logits": logits, "aux_loss": self.config.router_aux_loss_coef * logits.square().mean()}


def balanced(vocab_size):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return Balanced(LlamaConfig(vocab_size=vocab_size, router_aux_loss_coef=0.5, initializer_range=0.3, **sizes))


class Keyed(nn.Module):
    """Its config is a dict. With `sideways`, its layers take the sequences of a batch for the tokens."""

    def __init__(self, cfg):
        super().__init__()
        self.sideways = cfg.get("sideways")
        self.tokens = nn.Embedding(cfg["vocab_size"], cfg["width"])
        self.layers = nn.ModuleList(Layer(cfg["width"]) for _ in range(2))
        self.head = nn.Linear(cfg["width"], cfg["vocab_size"])

    def reset_parameters(self):
        nn.init.zeros_(self.head.weight)

    def forward(self, ids, target_layer=None):
        hidden = self.tokens(ids)
        for layer in self.layers[:target_layer]:
            hidden = layer(hidden.transpose(0, 1)).transpose(0, 1) if self.sideways else layer(hidden)
        return self.head(hidden)


def keyed_as_it_is(vocab_size):
    return Keyed({"vocab_size": vocab_size, "width": 6})


class Stepwise(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.tokens, self.cell, self.head = nn.Embedding(vocab_size, 6), nn.GRUCell(6, 6), nn.Linear(6, vocab_size)

    def forward(self, ids):
        states = [None]
        for token in self.tokens(ids).unbind(1):
            states.append(self.cell(token, states[-1]))
        return self.head(torch.stack(states[1:], 1))
