"""Counts exact copies when none are being removed."""

import array

import numpy as np

DISTINCT_HASHES = 1 << 20  # up to so many documents, the count of copies is exact. Past that, its share is within 0.3%


class CopyCounter:
    """Counts documents and distinct ones, in flat memory: n distinct hashes lie 1/n apart, so the lowest tell n."""

    def __init__(self) -> None:
        self.documents = 0
        self._lowest = np.empty(0, np.uint64)
        self._new = array.array("Q")

    def add(self, key: int) -> None:
        self.documents += 1
        self._new.append(key)
        if len(self._new) >= DISTINCT_HASHES:
            self.lowest_hashes()

    def add_counted(self, documents: int, lowest_hashes: np.ndarray) -> None:
        """Add what another counter has seen."""
        self.documents += documents
        self._new.frombytes(lowest_hashes.tobytes())
        if len(self._new) >= DISTINCT_HASHES:
            self.lowest_hashes()

    def lowest_hashes(self) -> np.ndarray:
        hashes = np.sort(np.append(self._lowest, np.frombuffer(self._new, np.uint64)))
        is_new = np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]
        self._lowest = hashes[is_new][:DISTINCT_HASHES].copy()
        self._new = array.array("Q")
        return self._lowest

    @property
    def is_exact(self) -> bool:
        return len(self.lowest_hashes()) < DISTINCT_HASHES

    @property
    def copies(self) -> int:
        if self.is_exact:
            return self.documents - len(self._lowest)
        return max(0, self.documents - DISTINCT_HASHES * 2**64 // int(self._lowest[-1]))
