"""Losses other than plain cross-entropy, each beside its plain PyTorch version."""

import torch.nn.functional as F

from support import probes

Z_WEIGHT = 0.01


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


def trains_on(loss):
    return probes.Sets("tinyds.losses.cross_entropy", "cross_entropy", loss)
