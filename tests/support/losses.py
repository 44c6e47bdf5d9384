"""Losses other than plain cross-entropy, each beside its plain PyTorch version."""

import itertools
import os

import torch.nn.functional as F

LOSSES = __file__
Z_WEIGHT = 0.01
_calls = itertools.count()


def focal_with_z_loss(model, batch):
    """Each token has a weight of its own in the gradient, so no summed kernel could stand in."""
    output = model(batch)
    logprobs = output.logprobs()
    z = output.map_logits(lambda logits: logits.logsumexp(-1).square())
    return -(1 - logprobs.exp()) * logprobs + Z_WEIGHT * z, {"z": z}


class PlainFocalWithZLoss:
    def __init__(self):
        self.z = []

    def __call__(self, model, windows):
        logits = model(windows[:, :-1]).logits.flatten(0, 1)
        losses = F.cross_entropy(logits, windows[:, 1:].flatten(), reduction="none")
        z = logits.logsumexp(-1).square().mean()
        self.z.append(z.item())
        return ((1 - (-losses).exp()) * losses).mean() + Z_WEIGHT * z


def plain_z_loss(model, windows):
    logits = model(windows[:, :-1]).logits.flatten(0, 1)
    return F.cross_entropy(logits, windows[:, 1:].flatten()) + Z_WEIGHT * logits.logsumexp(-1).square().mean()


class MeanOfSequences:
    """Each sequence counts by its first id, and not by its length."""

    def __init__(self, scale=1.0):
        self.scale = scale

    def count(self, batch):
        return (batch.inputs_BT[:, 0] % 3).sum()

    def __call__(self, model, batch):
        total = -(model(batch).logprobs().mean(1) * (batch.inputs_BT[:, 0] % 3)).sum()
        return self.scale * total, {"unscaled": total}


def plain_mean_of_sequences(model, windows):
    losses = F.cross_entropy(model(windows[:, :-1]).logits.mT, windows[:, 1:], reduction="none").mean(1)
    weights = windows[:, 0] % 3
    return 2 * (losses * weights).sum() / weights.sum()


def by_how(model, batch, how):
    losses = -model(batch).logprobs()
    return {
        "mean": lambda: losses.mean(),
        "nothing": lambda: None,
        "mean term": lambda: (losses, {"spread": losses.std()}),
        "taken name": lambda: (losses, {"loss": losses}),
        "normalized": lambda: losses / losses.mean().detach(),
        "hardest": lambda: losses * (losses > losses.median()),
        "by size": lambda: losses / len(losses),
        "batch term": lambda: (losses, {"centred": losses - losses.mean()}),
        "by sequence": lambda: losses / losses.mean(1, keepdim=True).detach(),
        "counting": lambda: losses * (1 + 1e-6 * next(_calls)),
        "mapped mean": lambda: model(batch).map_logits(lambda logits: logits.mean()),
        "detached": lambda: losses.detach(),
        "raises": lambda: 1 / 0,
    }[how]()


def fails_later_on_the_last_rank(model, batch):
    if batch.inputs_BT.size(1) > 16 and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        raise KeyError("a mistake of mine")
    return -model(batch).logprobs()


def annealed_without_the_head(model, batch):
    size = model(batch).hidden.square().mean(-1)
    return size / model.step, {"size": size}
