"""A run's whole weights, under the model's own names: for a callback, and for the final model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor

from tinyds.core.files import sha256_of
from tinyds.engines.base import Engine
from tinyds.models.base import joined, trained_weights
from tinyds.models.pretrained import find_base
from tinyds.models.weights import StoredWeights, write_weights
from tinyds.planning.plan import Plan
from tinyds.runs.checkpoint import Checkpoint, WeightsWriter
from tinyds.runs.state import Base
from tinyds.runtime.hardware import release_freed_memory


@contextlib.contextmanager
def standing_by(plan: Plan, engine: Engine, base: Base | None) -> Iterator[Callable[[], dict[str, Tensor]] | None]:
    """Give the first rank a function that gathers the weights. The others get None, once it has left the block."""
    world = engine.world
    if not world.leads:
        while world.max(0):
            engine.weights()
        yield None
        return

    def whole_weights() -> dict[str, Tensor]:
        world.max(1)
        tensors = engine.weights()
        if base:
            tensors = dict(_joined(plan, StoredWeights.in_memory("the run", tensors), base).items())
        return tensors | {copy: tensors[name] for copy, name in plan.model.first_names.items()}

    yield whole_weights
    world.max(0)


def final_weights(plan: Plan, checkpoint: Checkpoint, base: Base | None) -> WeightsWriter:
    return functools.partial(_write_joined, plan, checkpoint, base) if base else checkpoint.copy_weights


def _write_joined(plan: Plan, checkpoint: Checkpoint, base: Base, folder: Path) -> dict[str, str]:
    release_freed_memory()  # or these weights would come on top of the steps' peak
    whole = _joined(plan, trained_weights(str(checkpoint.path)), base)
    return {name: sha256_of(folder / name) for name in write_weights(whole.items(), folder)}


def _joined(plan: Plan, trained: StoredWeights, base: Base) -> StoredWeights:
    """The base is read and verified again, since the engine may hold it in 16 bits."""
    assert plan.model.settings.pretrained
    _, frozen = find_base(base, [plan.model.settings.pretrained], needed_by=plan.training.output_dir)
    return joined(trained.source, trained, frozen, base)
