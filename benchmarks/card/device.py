"""The first stage: what the device is, and data for the others to train on."""

import platform
from collections.abc import Iterator

import torch
import transformers

import tinyds
from benchmarks.card.stage import Context, Figures
from tinyds.core.formatting import size
from tinyds.runtime.device import choose_device
from tinyds.runtime.hardware import Machine, device_name


def prepare(context: Context) -> Iterator[Figures]:
    device = choose_device()
    machine = Machine.of(device, ranks=1, ranks_per_node=1)
    yield {
        "device": device_name(device),
        "gpus": torch.cuda.device_count() if machine.on_gpu else 0,
        "capability": torch.cuda.get_device_capability(device) if machine.on_gpu else None,
        "memory_bytes": machine.memory_bytes,
        "precision": machine.native_precision,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "summary": f"{device_name(device)}, {size(machine.memory_bytes)}, torch {torch.__version__}",
    }
    validation = context.scratch / "validation.txt"
    validation.write_text("A few windows of text, of which the last is not full. " * 25)
    tinyds.prep(out=context.data, tokenizer="bpe:1024", validation=validation, limit=None if machine.on_gpu else 10)
