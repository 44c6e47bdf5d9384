"""trainer_state.json: everything but tensors that a run needs in order to go on."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from tinyds.config.kept import KeptDefaults
from tinyds.core.formatting import shown
from tinyds.data.order import DataPosition
from tinyds.runs.divergence import LossWatch
from tinyds.runs.spikes import SpikeWatch

FORMAT_VERSION = 2


class Progress(BaseModel):
    step: int = 0
    train_seconds: float = 0.0
    data_wait_seconds: float = 0.0
    save_wait_seconds: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    unlogged_losses: list[float] = []
    loss: float | None = None  # as last logged
    eval_losses: dict[int, float] = {}  # of the steps that were both evaluated and saved
    eval_tokens: dict[int, int] = {}  # how many tokens each of those is over
    saved_for_best: list[int] = []  # steps that were saved only because they had the best validation loss so far
    finished_steps: list[int] = []  # at which the run finished, before it was extended
    kept_steps: list[int] = []  # that keep_steps has asked for
    left_out_steps: list[int] = []  # that skip_steps has asked for, in this run or one that it is a branch of
    loss_watch: LossWatch = LossWatch()
    spike_watch: SpikeWatch = SpikeWatch()

    def add_validation(self, step: int, results: Mapping[str, Any]) -> None:
        """Note the validation loss of a step that has a checkpoint."""
        loss = results.get("loss")
        if loss is not None and math.isfinite(loss):
            self.eval_losses[step] = loss
            self.eval_tokens[step] = results["tokens"]


class Ancestor(BaseModel, frozen=True):
    """A checkpoint that was branched from, and how its run was training."""

    checkpoint: str
    step: int
    tokens: int
    data: str | dict[str, float]
    seq_len: int
    global_batch_size: int
    learning_rate: float  # at that step


class LoraRecord(BaseModel, frozen=True):
    """What it takes to merge LoRA's matrices into their layers, or to write them as an adapter."""

    rank: int
    alpha: float
    dropout: float
    layers: tuple[str, ...]  # by path
    transposed: tuple[str, ...]  # those of them whose weight is stored as (inputs, outputs), as in GPT-2
    target_modules: tuple[str, ...]  # the shortest names by which peft finds those layers and no others


class Base(BaseModel, frozen=True):
    """The pretrained weights that a checkpoint leaves out, because they are frozen."""

    source: str  # an absolute path, a URL or a Hub name
    names: dict[str, str]  # each tensor's name in the model, and in the base
    is_converted: bool  # whether those are its names once transformers has loaded it, and not in its files
    sha256: str  # of those tensors
    lora: LoraRecord | None
    frozen: tuple[str, ...]  # the parameters that the settings freeze, with any that are saved all the same


class TrainerState(BaseModel):
    format_version: int = FORMAT_VERSION
    progress: Progress
    optimizer_updates: int
    loss_scale: dict[str, float] | None
    settings: dict[str, Any]  # as resolved, by `section.key`
    model: dict[str, Any]
    data: list[tuple[str, float]]  # each source's fingerprint and share
    defaults: KeptDefaults  # that a resume keeps
    position: DataPosition = DataPosition()  # at which the run started
    lineage: list[Ancestor] = []  # oldest first
    source: dict[str, str] = {}  # for the user's own model: the SHA-256 of each source file
    behaviour: list[float] = []  # likewise: figures of what the untrained model computes
    shapes: dict[str, list[int]] = {}  # likewise: of each parameter that is trained

    code: dict[str, str] = {}  # for the user's own loss, optimizer and schedule: a digest of the source, by setting
    learning_rate: float | None = None  # of this step, for a schedule that only the user's code knows

    base: Base | None = None  # if the checkpoint holds only what trains
    teacher_sha256: str | None = None  # of the weights of the teacher or the reference

    def model_changes(self, model: dict[str, Any]) -> list[str]:
        """Describe how `model` differs from the saved one. Of another architecture, only the type is named."""
        now = json.loads(json.dumps(model))  # as it would be stored, with text for keys and lists for tuples
        for key in ("module", "model_type"):
            if difference := changes({key: self.model.get(key)}, now):
                return difference
        return changes(self.model, now)


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describe each value that differs. A key that only one side has is from another release, and is passed over."""
    shared = [key for key in before if key in now and before[key] != now[key]]
    return [f"{key} was {shown(before[key])}, and is now {shown(now[key])}" for key in shared]
