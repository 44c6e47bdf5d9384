"""A DeepSpeed and FSDP trainer for small and mid-sized language models.

The names in `__all__` are the public API. Everything else is internal, and may change in any release.
"""

from tinyds.commands.eval import evaluate
from tinyds.commands.generate import generate
from tinyds.commands.prep import prep
from tinyds.commands.train import train
from tinyds.errors import TinydsError, UserError
from tinyds.run.result import TrainResult

__all__ = ["TinydsError", "TrainResult", "UserError", "evaluate", "generate", "prep", "train"]
