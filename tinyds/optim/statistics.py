"""Statistics of one step's gradient, before clipping, summed over the ranks' pieces."""

import re
from collections.abc import Collection, Mapping

import torch

from tinyds.runtime.sharding import Sharding

NEAR_ZERO = 1e-5
_CPU_SLICE = 1 << 20  # an embedding's gradient is counted in slices, to keep the temporaries small


class GradientStatistics:
    def __init__(self, sharding: Sharding, trained: Collection[str], per_layer: bool) -> None:
        self._sharding = sharding
        self._per_layer = per_layer
        layers = dict.fromkeys(map(_layer_of, trained))
        self._parameters = sum(sharding.pieces[name].shape.numel() for name in trained)
        self._rows = {layer: row for row, layer in enumerate(layers)}
        # For each layer: the count of near-zero gradients, the squared gradient, and the squared weights.
        self.sums = torch.zeros(len(layers), 3, dtype=torch.float64, device=sharding.world.device)

    def observe(self, gradients: Mapping[str, torch.Tensor], factor: float | torch.Tensor) -> None:
        """Add this rank's pieces of some gradients, which a loss scale or clipping has multiplied by `factor`."""
        for name, gradient in gradients.items():
            if name not in self._sharding.counted:
                continue
            near_zero, squared_gradient, squared_weights = self.sums[self._rows[_layer_of(name)]]
            for part in gradient.split(_CPU_SLICE) if gradient.is_cpu else [gradient]:
                near_zero += torch.count_nonzero(part.abs() < NEAR_ZERO * factor)
            if self._per_layer:
                weight = self._sharding.pieces[name].weight
                squared_gradient += gradient.dot(gradient) / factor**2
                squared_weights += weight.dot(weight)

    def scalars(self, totals: torch.Tensor) -> dict[str, float]:
        """The statistics by tag, from the `sums` of all ranks added together."""
        near_zero, squared_gradients, squared_weights = totals.T.tolist()
        scalars = {"train/zero_grad_fraction": sum(near_zero) / self._parameters}
        if self._per_layer:
            for layer, row in self._rows.items():
                scalars[f"grad_norm/{layer}"] = squared_gradients[row] ** 0.5
                scalars[f"weight_norm/{layer}"] = squared_weights[row] ** 0.5
        return scalars


def _layer_of(parameter: str) -> str:
    """The layer under which a parameter is logged: block_03 for model.layers.3.mlp.up_proj.weight."""
    if block := re.search(r"\.(\d+)\.", parameter):
        return f"block_{int(block[1]):02}"
    module = parameter.rsplit(".", 1)[0]
    return module.rpartition(".")[2]
