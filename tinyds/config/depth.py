"""`model.depth`: one number that sets a model's shape."""

from typing import Any

HEAD_SIZE = 64


def shape_at(depth: int) -> dict[str, Any]:
    width = HEAD_SIZE * depth
    return {
        "model.num_hidden_layers": depth,
        "model.hidden_size": width,
        "model.num_attention_heads": width // HEAD_SIZE,
        "model.intermediate_size": 4 * width,
    }


SHAPE_KEYS = tuple(shape_at(1))
