"""The one description of which tokens see which, from which every attention kernel works.

A token sees a run of keys that ends with itself, so the run's first key says everything. That is the sequence's start
for causal attention, the document's start when documents are masked, and no further back than a sliding window allows.

Shapes: B sequences, T tokens in each, N = B x T, R queries in a band, S keys that the band sees.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinyds.runtime.hardware import to_device


class Band(NamedTuple):
    """Consecutive queries of a segment, with the keys that any of them sees."""

    queries: slice
    keys: slice | Tensor
    mask_RS: Tensor | None  # None for plain causal attention


class AttentionSegment(NamedTuple):
    """Consecutive tokens that see none outside their own run: a document, or several short ones."""

    length: int
    bands: list[Band]


class Visibility:
    """It is known on the host, so that no kernel has to wait for the device to learn what work there is."""

    def __init__(self, positions_BT: np.ndarray, window: int | None, device: torch.device, band_rows: int) -> None:
        """`positions_BT` counts from each document's start, and `window` is the most keys that a token sees."""
        earlier_keys_BT = np.minimum(positions_BT, window - 1) if window else positions_BT
        self.first_key_BT = np.arange(positions_BT.shape[1]) - earlier_keys_BT
        self.device = device
        self.block_mask: Any = None  # the same, in FlexAttention's form, when that kernel is used
        self._band_rows = band_rows

    @functools.cached_property
    def segments(self) -> list[AttentionSegment]:
        """The sequences, laid end to end and cut into segments. All layers share them."""
        sequences, tokens = self.first_key_BT.shape
        first_key_N = (self.first_key_BT + tokens * np.arange(sequences)[:, None]).ravel()
        document_starts = np.flatnonzero(first_key_N == np.arange(len(first_key_N))).tolist()
        cuts = [0]
        for start, end in itertools.pairwise([*document_starts, len(first_key_N)]):
            # A call for each short document would cost more than masking them within one band.
            if start > cuts[-1] and end - cuts[-1] > self._band_rows:
                cuts.append(start)
        cuts.append(len(first_key_N))
        return [
            AttentionSegment(end - start, self._bands(first_key_N[start:end] - start))
            for start, end in itertools.pairwise(cuts)
        ]

    def _bands(self, first_key: np.ndarray) -> list[Band]:
        if not first_key.any():
            return [Band(slice(None), slice(None), None)]
        bands = []
        for start in range(0, len(first_key), self._band_rows):
            end = min(len(first_key), start + self._band_rows)
            first_key_R1 = to_device(first_key[start:end, None], self.device)
            queries_R1 = torch.arange(start, end, device=self.device)[:, None]
            keys_S = torch.arange(int(first_key[start]), end, device=self.device)
            mask_RS = (first_key_R1 <= keys_S) & (keys_S <= queries_R1)
            bands.append(Band(slice(start, end), slice(int(first_key[start]), end), mask_RS))
        return bands


def attend_by_segment(
    query_BHTD: Tensor,
    key_BHTD: Tensor,
    value_BHTD: Tensor,
    visibility: Visibility,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Variable-length attention on any device, by calling SDPA on each band. Returns shape (B, T, H, D).

    H is the number of heads, and D their width.
    """
    lengths = [segment.length for segment in visibility.segments]
    by_segment = (tensor.transpose(1, 2).flatten(0, 1).split(lengths) for tensor in (query_BHTD, key_BHTD, value_BHTD))
    outputs = []
    for segment, *inputs in zip(visibility.segments, *by_segment, strict=True):
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs)
        for queries, keys, mask_RS in segment.bands:
            output = torch.nn.functional.scaled_dot_product_attention(
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                attn_mask=mask_RS,
                dropout_p=dropout,
                is_causal=mask_RS is None,
                scale=scale,
            )
            outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs).unflatten(0, visibility.first_key_BT.shape)
