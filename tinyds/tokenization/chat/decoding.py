"""Decodes packed conversations, so that the user can see which tokens are scored."""

from typing import TypedDict

import numpy as np
from tokenizers import Tokenizer

from tinyds.tokenization.chat import marks

SCORED_MARKS = ("⟦", "⟧")


class Stretch(TypedDict):
    text: str
    tokens: int
    scored: bool


def decoded_conversations(tokens: np.ndarray, tokenizer: Tokenizer) -> list[list[Stretch]]:
    return [
        [
            Stretch(text=tokenizer.decode(ids, skip_special_tokens=False), tokens=len(ids), scored=is_scored)
            for is_scored, ids in marks.stretches_of(conversation)
        ]
        for conversation in marks.conversations_in(tokens)
    ]


def with_scored_text_marked(conversation: list[Stretch]) -> str:
    opening, closing = SCORED_MARKS
    return "".join(f"{opening}{each['text']}{closing}" if each["scored"] else each["text"] for each in conversation)
