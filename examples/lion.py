"""An optimizer of your own: Lion (Chen et al., 2023), which moves each weight by the sign of its momentum.

tinyds train training.optim=examples/lion.py:Lion training.learning_rate=3e-4 training.optim_args.beta2=0.98
"""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    def __init__(
        self, parameters: Any, lr: float, beta1: float = 0.9, beta2: float = 0.99, weight_decay: float = 0.0
    ) -> None:
        super().__init__(parameters, {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                direction = state["momentum"].lerp(parameter.grad, 1 - group["beta1"]).sign()
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["momentum"].lerp_(parameter.grad, 1 - group["beta2"])
