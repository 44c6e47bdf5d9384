"""Makes whole weights of what a run has trained and its base, the pretrained weights that it keeps frozen."""

import functools
from pathlib import Path

from torch import Tensor

from tinyds.models import lora
from tinyds.models.weights import Reader, StoredWeights
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.state import Base


def trained_weights(checkpoint: str) -> StoredWeights:
    """The weights in a checkpoint that holds only what trains."""
    files = [StoredWeights.in_files(str(path)) for path in Checkpoint(Path(checkpoint)).trained_files()]
    return StoredWeights(
        checkpoint, {name: functools.partial(file.tensor, name) for file in files for name in file.names}
    )


def joined(source: str, trained: StoredWeights, frozen: StoredWeights, base: Base) -> StoredWeights:
    """The weights under the pretrained model's own names, in fp32, with any LoRA matrices merged into their layers."""

    def from_the_base(name: str) -> Tensor:
        return frozen.tensor(base.names[name]).float()

    readers: dict[str, Reader] = {name: functools.partial(from_the_base, name) for name in base.names}
    readers |= {name: functools.partial(trained.tensor, name) for name in trained.names}
    for layer in base.lora.layers if base.lora else ():
        assert base.lora
        parts = readers[f"{layer}.weight"], readers.pop(f"{layer}.lora_A"), readers.pop(f"{layer}.lora_B")
        readers[f"{layer}.weight"] = functools.partial(_merged, base.lora, layer, *parts)
    return StoredWeights(source, dict(sorted(readers.items())))


def _merged(record: lora.LoraRecord, layer: str, weight: Reader, a: Reader, b: Reader) -> Tensor:
    return lora.merged(weight(), a(), b(), record.alpha / record.rank, is_transposed=layer in record.transposed)
