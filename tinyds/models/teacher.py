"""A frozen model that a loss consults. It has no gradient and no optimizer state, and is never saved."""

import functools
from dataclasses import dataclass

from tinyds.models.adapter import ModelAdapter
from tinyds.models.parameters import ModelSize
from tinyds.models.pretrained import converted_weights, open_weights
from tinyds.models.spec import ModelSpec
from tinyds.models.weights import NamedTensors


def weights_sha256(source: str) -> str:
    stored = open_weights(source)
    if not stored.names:
        stored = converted_weights(source)
    return stored.sha256(stored.names)


@dataclass(frozen=True)
class Teacher:
    spec: ModelSpec

    @property
    def size(self) -> ModelSize:
        return self.spec.size

    @functools.cached_property
    def sha256(self) -> str:
        assert self.spec.settings.pretrained
        return weights_sha256(self.spec.settings.pretrained)

    def build(self) -> ModelAdapter:
        model = self.spec.build()
        model.module.requires_grad_(False).eval()
        return model

    def weights(self) -> NamedTensors:
        _ = self.sha256  # now, so that it is of the weights that are loaded
        return self.spec.initial_weights(seed=0)

    def flops_per_token(self, seq_len: int) -> int:
        """Of a forward pass, counted as the student's are."""
        return 2 * self.size.multiplied + 4 * self.size.attention_width * seq_len
