"""A plain PyTorch loop over the stock model: what every engine must reproduce.

The one thing that it takes from tinyds is the order of the samples, which test_data.py holds to stored values.
"""

import itertools
import json
import math

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from tinyds.data.order import SampleOrder


def tokens_of(data, split="train"):
    shards = json.loads((data / "manifest.json").read_text())["splits"][split]["shards"]
    return torch.from_numpy(np.concatenate([np.load(data / shard["file"]) for shard in shards]).astype(np.int64))


def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def stock_loss(model, windows, reduction="mean"):
    logits = model(input_ids=windows[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction=reduction)


@torch.no_grad()
def split_loss(model, tokens, seq_len):
    windows = [tokens[None, start : start + seq_len + 1] for start in range(0, len(tokens) - 1, seq_len)]
    return sum(stock_loss(model.eval(), window, "sum").item() for window in windows) / (len(tokens) - 1)


def document_by_document(eos_id):
    """The loss of windows whose documents are each run alone."""

    def loss_of(model, windows):
        total = 0
        for window in windows:
            ends = [at + 1 for at in range(len(window) - 1) if window[at] == eos_id]
            for start, end in itertools.pairwise(sorted({0, *ends, len(window) - 1})):
                total += stock_loss(model, window[None, start : end + 1], "sum")
        return total / windows[:, 1:].numel()

    return loss_of


class Muon(torch.optim.Optimizer):
    """Muon as it is published, in fp64, where torch's own rounds to bf16."""

    def __init__(self, groups, momentum):
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta = group["momentum"]
            for matrix in group["params"]:
                velocity = beta * self.state[matrix].get("velocity", 0) + matrix.grad.double()
                self.state[matrix]["velocity"] = velocity
                left, values, right = torch.linalg.svd(matrix.grad + beta * velocity, full_matrices=False)
                values = values / values.norm(dim=-1, keepdim=True).clamp(min=1e-7)
                for _ in range(5):
                    values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
                matrix *= 1 - 0.1 * group["lr"]
                matrix -= group["lr"] * 0.2 * max(matrix.shape[-2:]) ** 0.5 * (left * values[..., None, :]) @ right


def plain_loop(
    start,
    data,
    optim="adamw",
    tied_layers=None,
    loss_of=stock_loss,
    matrix_lr_multiplier=1,
    embedding_lr_multiplier=1,
    muon_momentum=0.95,
    schedule=None,
    skip_steps=(),
):
    """Train with the settings of `TINY_TRAINING`. Returns each step's figures by tag, and the model."""
    steps, batch, seq_len = 8, 12, 32
    model = (start if isinstance(start, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(start)).train()
    for user, source in (tied_layers or {}).items():
        for name, module in model.model.layers[source].named_modules():
            if isinstance(module, torch.nn.Linear):
                model.model.layers[user].get_submodule(name).weight = module.weight
    named = {name: p for name, p in model.named_parameters() if p.requires_grad and "unused" not in name}
    in_blocks = {name for name, p in named.items() if p.ndim >= 2 and "layers." in name and "gate.weight" not in name}
    matrices = {"params": [p for name, p in named.items() if name in in_blocks]}
    embeddings = {"params": [p for name, p in named.items() if "embed_tokens" in name]}
    others = {name for name, p in named.items() if p.ndim >= 2 and name not in in_blocks and "embed_tokens" not in name}
    head = {"params": [p for name, p in named.items() if name in others]}
    vectors = {"params": [p for p in named.values() if p.ndim < 2], "weight_decay": 0}
    matrices["multiplier"], embeddings["multiplier"] = matrix_lr_multiplier, embedding_lr_multiplier
    optimizers = [torch.optim.AdamW(map(dict, (embeddings, head, vectors)), betas=(0.9, 0.95), weight_decay=0.1)]
    if callable(optim):
        optimizers = [optim([group for group in (matrices, embeddings, head, vectors) if group["params"]])]
    elif optim == "adamw":
        optimizers[0].add_param_group(matrices)
    elif optim == "torch's muon":
        optimizers.append(torch.optim.Muon([matrices], adjust_lr_fn="match_rms_adamw"))
    else:
        optimizers.append(Muon([matrices], muon_momentum))

    tokens = tokens_of(data)
    order = SampleOrder([(len(tokens) - 1) // seq_len], [1], seed=42)
    figures = {"train/loss": [], "train/grad_norm": [], "train/zero_grad_fraction": [], "grad_norm/block_01": []}
    for step in sorted(set(range(1, steps + 1)).difference(skip_steps)):
        starts = [order[number][1] * seq_len for number in range((step - 1) * batch, step * batch)]
        loss = loss_of(model, torch.stack([tokens[start : start + seq_len + 1] for start in starts]))
        loss.backward()
        for parameter in named.values():  # such as an expert that no token went to
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradient = torch.cat([p.grad.flatten() for p in named.values()])
        in_block = torch.cat([torch.zeros(1), *(p.grad.flatten() for name, p in named.items() if ".1." in name)])
        figures["train/zero_grad_fraction"].append((gradient.abs() < 1e-5).float().mean().item())
        figures["grad_norm/block_01"].append(in_block.norm().item())
        figures["train/loss"].append(loss.item())
        figures["train/grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        rate = 0.01 * (step / 2 if step <= 2 else (1 + math.cos(math.pi * (step - 2) / (steps - 2))) / 2)
        rate = 0.01 * schedule(step, steps) if schedule else rate
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("multiplier", 1)
            optimizer.step()
            optimizer.zero_grad()
    return figures, model
