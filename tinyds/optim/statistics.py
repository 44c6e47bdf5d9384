"""Statistics of one step's gradient, before clipping, summed over the ranks' pieces."""

import re
from collections.abc import Mapping

import torch

from tinyds.sharding import Sharding

NEAR_ZERO = 1e-5
_SLICE = 1 << 20  # a table's gradient is counted in slices, to keep the temporaries small


class GradientStatistics:
    def __init__(self, sharding: Sharding, per_layer: bool) -> None:
        self._sharding, self._per_layer = sharding, per_layer
        layers = dict.fromkeys(map(_layer_of, sharding.pieces))
        self._rows = {layer: row for row, layer in enumerate(layers)}
        # For each layer: near-zero gradients, squared gradient, squared weights.
        self._sums = torch.zeros(len(layers), 3, dtype=torch.float64, device=sharding.world.device)

    def observe(self, gradients: Mapping[str, torch.Tensor], clipped_by: float) -> None:
        for name, gradient in gradients.items():
            if name in self._sharding.counted:
                sums = self._sums[self._rows[_layer_of(name)]]
                for part in gradient.split(_SLICE if gradient.is_cpu else max(1, gradient.numel())):
                    sums[0] += torch.count_nonzero(part.abs() < NEAR_ZERO * clipped_by)
                if self._per_layer:
                    weight = self._sharding.pieces[name].weight
                    sums[1] += gradient.dot(gradient) / clipped_by**2
                    sums[2] += weight.dot(weight)

    def scalars(self) -> dict[str, float]:
        sums = self._sharding.world.sum(self._sums).tolist()
        parameters = sum(piece.shape.numel() for piece in self._sharding.pieces.values())
        scalars = {"train/zero_grad_fraction": sum(row[0] for row in sums) / parameters}
        for layer, row in self._rows.items() if self._per_layer else ():
            scalars[f"grad_norm/{layer}"], scalars[f"weight_norm/{layer}"] = sums[row][1] ** 0.5, sums[row][2] ** 0.5
        return scalars


def _layer_of(parameter: str) -> str:
    """model.layers.3.mlp.up_proj.weight is in block_03; model.norm.weight is in norm."""
    block = re.search(r"\.(\d+)\.", parameter)
    return f"block_{int(block[1]):02}" if block else parameter.rsplit(".", 1)[0].rpartition(".")[2]
