"""The marks that chat data stores in the top bits of each 32-bit id, and decoding that shows them.

Plain text has none, so all of it is scored.
"""

import itertools
from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from tokenizers import Tokenizer

UNSCORED = 1 << 31  # the model reads this token, and is not trained to write it
START = 1 << 30  # a conversation starts here, so later tokens see nothing before it
PADDING = 1 << 29  # fills what whole conversations leave of a block. It is also UNSCORED
ID_BITS = PADDING - 1

SCORED_MARKS = ("⟦", "⟧")
SIDES = ("chosen", "rejected")  # of a pair, in the order in which they are stored


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return tokens & ID_BITS


def has(mark: int, tokens: np.ndarray) -> np.ndarray:
    return tokens & mark != 0


def count_scored(tokens: np.ndarray) -> int:
    return len(tokens) - int(np.count_nonzero(has(UNSCORED, tokens)))


def ids_in_answers(tokens: np.ndarray) -> tuple[set[int], set[int]]:
    """The ids that end a run of scored tokens, and those that stand earlier in one."""
    is_scored = ~has(UNSCORED, tokens)
    is_last = is_scored & ~np.append(is_scored[1:], False)
    ids = ids_of(tokens)
    return set(ids[is_last].tolist()), set(ids[is_scored & ~is_last].tolist())


def conversations_in(tokens: np.ndarray) -> list[np.ndarray]:
    """Cut tokens that begin with a conversation into conversations, without the padding."""
    tokens = tokens[~has(PADDING, tokens)]
    return np.split(tokens, np.flatnonzero(has(START, tokens))[1:])


def stretches_of(tokens: np.ndarray) -> Iterator[tuple[bool, list[int]]]:
    """Yield the ids of each run of tokens that are all scored or all unscored, after whether they are scored."""
    for is_scored, run in itertools.groupby(tokens.tolist(), lambda token: not token & UNSCORED):
        yield is_scored, [token & ID_BITS for token in run]


class Stretch(TypedDict):
    text: str
    tokens: int
    scored: bool


def decoded_conversations(tokens: np.ndarray, tokenizer: Tokenizer) -> list[list[Stretch]]:
    return [
        [
            Stretch(text=tokenizer.decode(ids, skip_special_tokens=False), tokens=len(ids), scored=is_scored)
            for is_scored, ids in stretches_of(conversation)
        ]
        for conversation in conversations_in(tokens)
    ]


def with_scored_text_marked(conversation: list[Stretch]) -> str:
    opening, closing = SCORED_MARKS
    return "".join(f"{opening}{each['text']}{closing}" if each["scored"] else each["text"] for each in conversation)
