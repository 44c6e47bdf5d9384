"""What a stage is, and what it is given. The command's own process imports this, so it imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

Figures = dict[str, Any]


class Stage(NamedTuple):
    name: str
    function: str  # MODULE:NAME in this package, which is called with a Context and the arguments
    arguments: tuple[Any, ...] = ()
    ranks: int = 1
    is_timed: bool = False  # and so runs alone


class Context(NamedTuple):
    scratch: Path  # shared by all the stages
    stated: Mapping[str, Any]  # the user's settings for every run

    @property
    def data(self) -> Path:
        return self.scratch / "data"

    def settings(self, run: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of a run in the scratch folder, which logs each step and neither evaluates nor samples."""
        defaults = {
            "data.path": str(self.data),
            "training.output_dir": str(self.scratch / run),
            "training.logging_steps": 1,
            "training.eval_steps": 0,
            "training.eval_on_start": False,
            "training.save_steps": 0,
            "training.sample_prompts": [],
            "training.loss_scale": 256,  # so that fp16 skips no step while it searches for one
        }
        return {**defaults, **self.stated, **chosen}


def require_compiled_on_a_gpu(context: Context, on_gpu: bool, compiled: bool) -> None:
    """A run goes on uncompiled if torch.compile does not work, and a check must not."""
    was_left_to_tinyds = context.stated.get("training.torch_compile", "auto") == "auto"
    require(compiled or not (on_gpu and was_left_to_tinyds), "torch.compile does not work here; the output says why")


class CheckFailed(Exception):
    """A stage ran, and its result is wrong."""


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise CheckFailed(complaint)
