"""Optimizers and schedules as researchers write them, some of them wrong."""

import itertools

import torch

OPTIMIZERS = __file__


class Odd(torch.optim.Optimizer):
    """It needs whole tensors, and keeps state of every shape and type, in three places."""

    def __init__(self, parameters, lr, pull=0.0, weight_decay=0.0):
        super().__init__(parameters, {"lr": lr, "pull": pull, "weight_decay": weight_decay, "turn": 0})
        self.steps = 0
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["start"] = parameter.detach().bfloat16()

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["turn"] += 1
            for parameter in group["params"]:
                state, gradient = self.state[parameter], parameter.grad
                rows = gradient.square().mean(-1, keepdim=True)
                state["recent"] = [*state.get("recent", [])[-1:], rows]
                state["counts"] = {0: state.get("counts", {0: 0})[0] + 1, "seen": torch.tensor(self.steps)}
                scale = (sum(state["recent"]) / len(state["recent"]) + 1e-6).sqrt()
                rate = group["lr"] * (1 + 1 / self.steps + 0.1 * group["turn"] + 0.1 * state["counts"][0])
                drift = group["pull"] * (parameter - state["start"].float()).norm()
                parameter -= rate * (gradient / scale + (drift + group["weight_decay"]) * parameter)


class Variant(torch.optim.Optimizer):
    def __init__(self, parameters, lr, how):
        super().__init__(parameters, {"lr": lr})
        self.how, self.counter = how, itertools.count(1)
        self.slow = {each: each.detach().clone() for each in self.param_groups[0]["params"] if how == "slow copy"}

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        step = next(self.counter)
        for parameter in parameters:
            factor = {
                "global norm": lambda: 1 / sum(each.grad.norm() for each in parameters),
                "hidden state": lambda: 1 / step,
                "slow copy": lambda: 1,
                "closure": lambda: closure(),
                "raises": lambda: 1 / 0,
                "noisy": lambda: 1 + torch.rand(parameter.shape),  # noqa: B023
            }[self.how]()
            parameter -= self.param_groups[0]["lr"] * factor * parameter.grad


def halving(step, steps):
    return 0.5 ** (4 * step // steps)


def negative(step, steps):
    return 1 - 2 * step / steps


def counting(step, steps, calls=itertools.count(1)):  # noqa: B008
    return 1 / next(calls)
