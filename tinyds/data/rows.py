"""One row of a micro-batch as a batch of its own, for a model that cannot be given packed conversations together.

Shapes: T tokens in the row, D documents in it, L tokens in the longest.
"""

import numpy as np
from torch import Tensor

from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.runtime.hardware import to_device


class BatchRow:
    def __init__(self, whole: MicroBatch, number: int, stays_packed: bool) -> None:
        """Unless it `stays_packed`, each of its documents gets a row, with padding after it that no token sees."""
        assert whole.positions_BT is not None
        inputs_T, targets_T, positions_T = whole.inputs_BT[number], whole.targets_BT[number], whole.positions_BT[number]
        self._places_T: Tensor | slice = slice(None)  # of each token, in `batch` when that is flattened
        if stays_packed:
            self.batch = MicroBatch(inputs_T[None], targets_T[None], positions_T[None])
            return
        documents_T = np.cumsum(positions_T == 0) - 1
        shape = (int(documents_T[-1]) + 1, int(positions_T.max()) + 1)
        self._places_T = to_device(documents_T * shape[1] + positions_T, inputs_T.device)
        inputs_DL, targets_DL = inputs_T.new_zeros(shape), targets_T.new_full(shape, IGNORED)
        inputs_DL.view(-1)[self._places_T] = inputs_T
        targets_DL.view(-1)[self._places_T] = targets_T
        self.batch = MicroBatch(inputs_DL, targets_DL, None)

    def in_place(self, values: Tensor) -> Tensor:
        """Put values for each token of `batch` back in the order of the row."""
        return values.flatten(0, 1)[self._places_T]
