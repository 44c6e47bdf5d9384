"""Compute-optimal sizes, by the IsoFLOP method of Hoffmann et al. (2022).

At each budget, a parabola in log(parameters) is fitted to the losses, and its lowest point is that budget's best size.
A straight line through those points, on logarithmic axes, is the power law.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinyds.sweeps.rows import SeedGroup

_NEAR = 4.01  # the parabola is fitted to sizes within this factor of the best, since the true curve is lopsided


class SizeResult(NamedTuple):
    parameters: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class BestSize:
    flops: float
    parameters: float
    tokens: float
    loss: float
    edge: str | None  # smallest, largest or only, if that is the size with the lowest loss. Nothing is then fitted
    sizes: list[SizeResult]  # what was measured, smallest first
    parabola: list[float] | None = None  # loss in powers of log(parameters), highest first
    fitted_between: list[int] | None = None


@dataclass(frozen=True)
class PowerLaw:
    """coefficient x FLOPs^exponent."""

    coefficient: float
    exponent: float
    exponent_error: float | None  # the standard error, which needs three points

    @classmethod
    def through(cls, flops: Sequence[float], values: Sequence[float]) -> "PowerLaw":
        x, y = np.log(flops), np.log(values)
        exponent, intercept = np.polyfit(x, y, 1)
        residuals = y - (exponent * x + intercept)
        error = math.sqrt((residuals**2).sum() / (len(x) - 2) / ((x - x.mean()) ** 2).sum()) if len(x) > 2 else None
        return cls(float(np.exp(intercept)), float(exponent), error)

    def at(self, flops: float) -> float:
        return self.coefficient * flops**self.exponent


@dataclass(frozen=True)
class ScalingFit:
    budgets: list[BestSize]
    parameters: PowerLaw | None  # None with fewer than two budgets whose best size is inside the grid
    tokens: PowerLaw | None

    def as_dict(self) -> dict[str, Any]:
        """The fit as scaling.json has it."""
        fit = dataclasses.asdict(self)
        for best in fit["budgets"]:
            best["sizes"] = [size._asdict() for size in best["sizes"]]
        return fit


def fit_scaling(groups: Sequence[SeedGroup]) -> ScalingFit | None:
    """Fit runs of several sizes that have a budget. Where other keys are swept too, each size counts at its best."""
    results: dict[float, dict[int, SizeResult]] = {}
    for group in groups:
        row = group.counted[0] if group.has_final_loss else None
        if row and row.parameters and group.mean is not None and row.budget:
            sizes = results.setdefault(row.budget, {})
            if row.parameters not in sizes or group.mean < sizes[row.parameters].loss:
                sizes[row.parameters] = SizeResult(row.parameters, row.tokens, group.mean)
    if not any(len(sizes) > 1 for sizes in results.values()):
        return None
    budgets = [best_size(flops, sorted(results[flops].values())) for flops in sorted(results)]
    inside = [best for best in budgets if not best.edge]
    if len(inside) < 2:
        return ScalingFit(budgets, None, None)
    flops = [best.flops for best in inside]
    parameters = PowerLaw.through(flops, [best.parameters for best in inside])
    return ScalingFit(budgets, parameters, PowerLaw.through(flops, [best.tokens for best in inside]))


def best_size(flops: float, sizes: list[SizeResult]) -> BestSize:
    """Find one budget's best size, from results that are in order of size. It is never outside those measured."""
    at = int(np.argmin([size.loss for size in sizes]))
    lowest = sizes[at]
    if at in (0, len(sizes) - 1):
        edge = "smallest" if at == 0 else "largest"
        return BestSize(flops, *lowest, edge if len(sizes) > 1 else "only", sizes)

    neighbours = sizes[at - 1 : at + 2]
    near = [size for size in sizes if size in neighbours or 1 / _NEAR < size.parameters / lowest.parameters < _NEAR]
    # Noise can bend the wider fit the wrong way. The lowest point and its neighbours always give a minimum.
    for fitted in (near, neighbours):
        log_sizes = np.log([size.parameters for size in fitted])
        parabola = np.polyfit(log_sizes, [size.loss for size in fitted], 2)
        log_best = -parabola[1] / (2 * parabola[0])
        if parabola[0] > 0 and log_sizes[0] < log_best < log_sizes[-1]:
            break
    tokens = math.exp(np.interp(log_best, log_sizes, np.log([size.tokens for size in fitted])))
    loss = float(np.polyval(parabola, log_best))
    between = [fitted[0].parameters, fitted[-1].parameters]
    return BestSize(flops, math.exp(log_best), tokens, loss, None, sizes, parabola.tolist(), between)
