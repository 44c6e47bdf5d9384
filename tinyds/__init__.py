"""A DeepSpeed and FSDP trainer for small and mid-sized language models.

The names in `__all__` are the public API. Everything else is internal, and may change in any release.
"""

from tinyds.api import evaluate, export, generate, prep, sweep, train
from tinyds.core.errors import TinydsError, UserError
from tinyds.sweeps.folder import SweepResult
from tinyds.tracking.callbacks import Callback, Event
from tinyds.trainer.result import TrainResult

__all__ = [
    "Callback",
    "Event",
    "SweepResult",
    "TinydsError",
    "TrainResult",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "prep",
    "sweep",
    "train",
]
