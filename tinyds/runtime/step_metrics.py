"""Named figures of one step. They add up on the device, and ride on the all-reduce that the step makes anyway."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tinyds.runtime.distributed import World

Summary = Callable[[Tensor], dict[str, float]]  # from the sums of all ranks to scalars, by tag


class StepMetrics:
    """Every rank must add the same names in a step."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self._summaries: dict[str, Summary] = {}

    def add(self, name: str, values: Tensor, summary: Summary) -> None:
        """Add to the sums of this name, which may have any shape."""
        values = values.detach().double()
        self.sums[name] = self.sums[name] + values if name in self.sums else values
        self._summaries[name] = summary

    def add_mean(self, tag: str, total: Tensor, count: Tensor | float) -> None:
        """Add to a figure that is logged as its total over its count, on all ranks and micro-batches."""
        count = (
            count.to(total.device, torch.float64)
            if isinstance(count, Tensor)
            else total.new_full((), count, dtype=torch.float64)
        )
        self.add(tag, torch.stack([total.double(), count]), lambda sums: {tag: float(sums[0] / sums[1])})

    def scalars(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """The figures by tag, given the `sums` of all ranks added together."""
        scalars: dict[str, float] = {}
        for name, summary in self._summaries.items():
            scalars |= summary(totals[name])
        return scalars


def sum_over_ranks(tensors: Mapping[str, Tensor], world: World) -> dict[str, Tensor]:
    """Add up named tensors with one all-reduce, and bring them to the host with one wait for the device."""
    names = sorted(tensors)
    flat = world.sum(torch.cat([tensors[name].double().flatten() for name in names])).cpu()
    parts = flat.split([tensors[name].numel() for name in names])
    return {name: part.view(tensors[name].shape) for name, part in zip(names, parts, strict=True)}
