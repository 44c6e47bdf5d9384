"""Attention over texts that share their beginnings, so that a shared beginning is run only once.

A sequence holds trees of tokens in depth-first order, and a token's position is its depth. The positions 0 1 2 3 2 3
are two texts of four tokens, with the first two in common. Each token sees its ancestors and itself, as it would in
its own text.

Shapes: B sequences, T tokens in each, R queries in a band, S keys that the band sees.
"""

import functools

import numpy as np
import torch

from tinyds.kernels.visibility import AttentionSegment, Band, Visibility
from tinyds.runtime.hardware import to_device


class TreeVisibility(Visibility):
    def __init__(self, positions_BT: np.ndarray, window: int | None, device: torch.device, band_rows: int) -> None:
        super().__init__(positions_BT, window, device, band_rows)
        self._positions_BT = positions_BT
        self._window = window

    @functools.cached_property
    def segments(self) -> list[AttentionSegment]:
        return [AttentionSegment(len(positions_T), self._tree_bands(positions_T)) for positions_T in self._positions_BT]

    def _tree_bands(self, positions_T: np.ndarray) -> list[Band]:
        """Bands whose keys are their own tokens and the ancestors of the first, which are all that any can see."""
        ends_T = _subtree_ends(positions_T)
        bands = []
        for start in range(0, len(positions_T), self._band_rows):
            end = min(len(positions_T), start + self._band_rows)
            queries_R1 = np.arange(start, end)[:, None]
            keys_S = np.flatnonzero(ends_T[:end] > start)
            mask_RS = (keys_S <= queries_R1) & (queries_R1 < ends_T[keys_S])
            if self._window:
                mask_RS &= positions_T[queries_R1] - positions_T[keys_S] < self._window
            bands.append(Band(slice(start, end), to_device(keys_S, self.device), to_device(mask_RS, self.device)))
        return bands


def _subtree_ends(positions_T: np.ndarray) -> np.ndarray:
    """For each token, the index of the first later one that does not descend from it."""
    ends_T = np.full(len(positions_T), len(positions_T))
    ancestors: list[int] = []
    for index, depth in enumerate(positions_T.tolist()):
        while len(ancestors) > depth:
            ends_T[ancestors.pop()] = index
        ancestors.append(index)
    return ends_T
