"""A plain PyTorch loop over the stock model: what every engine must reproduce."""

import json
import math

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tinyds.data.order import SampleOrder


def tokens_of(data, split="train"):
    shards = json.loads((data / "manifest.json").read_text())["splits"][split]["shards"]
    return torch.from_numpy(np.concatenate([np.load(data / shard["file"]) for shard in shards]).astype(np.int64))


def stock_loss(model, windows, reduction="mean"):
    logits = model(input_ids=windows[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction=reduction)


@torch.no_grad()
def split_loss(model, tokens, seq_len):
    windows = [tokens[None, start : start + seq_len + 1] for start in range(0, len(tokens) - 1, seq_len)]
    return sum(stock_loss(model.eval(), window, "sum").item() for window in windows) / (len(tokens) - 1)


def plain_loop(start, data, optim="adamw", tied_layers=None, steps=8, batch=12, seq_len=32):
    """With the settings of `TINY_TRAINING`. Returns each step's figures by tag, and the model."""
    model = AutoModelForCausalLM.from_pretrained(start).train()
    for user, source in (tied_layers or {}).items():
        for name, module in model.model.layers[source].named_modules():
            if isinstance(module, torch.nn.Linear):
                model.model.layers[user].get_submodule(name).weight = module.weight
    named = dict(model.named_parameters())
    for_muon = [name for name, p in named.items() if optim == "muon" and p.ndim == 2 and ".layers." in name]
    rest = [p for name, p in named.items() if name not in for_muon]
    groups = [
        {"params": [p for p in rest if p.ndim > 1]},
        {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0},
    ]
    optimizers = [torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1)]
    if for_muon:
        optimizers.append(torch.optim.Muon([named[name] for name in for_muon], adjust_lr_fn="match_rms_adamw"))

    tokens = tokens_of(data)
    order = SampleOrder([(len(tokens) - 1) // seq_len], [1], seed=42)
    figures = {"train/loss": [], "train/grad_norm": [], "train/zero_grad_fraction": [], "grad_norm/block_01": []}
    for step in range(1, steps + 1):
        starts = [order[number][1] * seq_len for number in range((step - 1) * batch, step * batch)]
        loss = stock_loss(model, torch.stack([tokens[start : start + seq_len + 1] for start in starts]))
        loss.backward()
        gradient = torch.cat([p.grad.flatten() for p in named.values()])
        in_block = torch.cat([p.grad.flatten() for name, p in named.items() if ".1." in name])
        figures["train/zero_grad_fraction"].append((gradient.abs() < 1e-5).float().mean().item())
        figures["grad_norm/block_01"].append(in_block.norm().item())
        figures["train/loss"].append(loss.item())
        figures["train/grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        rate = 0.01 * (step / 2 if step <= 2 else (1 + math.cos(math.pi * (step - 2) / (steps - 2))) / 2)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
    return figures, model
