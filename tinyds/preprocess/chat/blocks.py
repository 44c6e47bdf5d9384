"""Packs whole conversations into blocks, with as little padding as it can."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from tinyds.tokenization.chat import marks

_CANDIDATES = 512  # how many conversations are considered for the rest of a block


def in_blocks(conversations: list[np.ndarray], block_size: int, written: int, pad_id: int) -> Iterator[np.ndarray]:
    """Yield conversations and padding, to follow `written` tokens. The last block is left open for more.

    Each block starts with the longest conversation left, since those are the hardest to place.
    """
    waiting = list(conversations)
    room = -written % block_size
    while waiting:
        if not room:
            longest = waiting.pop(max(range(len(waiting)), key=lambda index: len(waiting[index])))
            room = block_size - len(longest)
            yield longest
        fitting = ((index, len(each)) for index, each in enumerate(waiting) if len(each) <= room)
        for index in _fullest_choice(itertools.islice(fitting, _CANDIDATES if room else 0), room):
            room -= len(waiting[index])
            yield waiting.pop(index)
        if waiting:
            yield np.full(room, pad_id | marks.PADDING | marks.UNSCORED, np.uint32)
            room = 0


def _fullest_choice(candidates: Iterable[tuple[int, int]], room: int) -> list[int]:
    """Of some (index, length) pairs, the indexes whose lengths come nearest to filling `room`, the last first.

    This is the subset-sum problem. Bit n of `totals` says that some of the candidates so far add up to n.
    """
    totals = 1
    steps = []
    for index, length in candidates:
        steps.append((index, length, totals))
        totals = (totals | totals << length) & ((2 << room) - 1)
        if totals >> room:
            break
    total = totals.bit_length() - 1
    chosen = []
    for index, length, totals_without_it in reversed(steps):
        if not totals_without_it >> total & 1:
            chosen.append(index)
            total -= length
    return chosen
