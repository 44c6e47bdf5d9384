"""The plan: a run worked out in full. It is frozen, and it has the only copy of the settings that training reads.

Nothing in it is still to be decided. None means only that something is absent, such as a time limit.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tinyds.config.batch import Batch
from tinyds.config.ds_config.resolve import ZeroConfig
from tinyds.config.kept import KeptDefaults
from tinyds.config.schema import LoraSettings, LossSettings, ResolvedTraining
from tinyds.core.user_code import UserCode, names_code
from tinyds.data.order import DataPosition
from tinyds.data.packed import Corpus, TokenStream
from tinyds.data.tasks import EncodedTask
from tinyds.engines.base import StepRules
from tinyds.engines.layouts import Layout, layouts_of
from tinyds.kernels.attention import Attention
from tinyds.losses.base import Loss
from tinyds.models.config import context_of
from tinyds.models.spec import ModelSpec
from tinyds.models.teacher import Teacher
from tinyds.optim.own import OwnOptimizer
from tinyds.optim.schedule import Schedule
from tinyds.planning.workload import Workload
from tinyds.runs.state import Ancestor
from tinyds.runtime.hardware import Machine
from tinyds.storage.urls import location_of
from tinyds.tokenization.tokenizer import Tokenizer

DERIVED = "derived"


@dataclass(frozen=True)
class DataPlan:
    corpus: Corpus
    tokenizer: Tokenizer
    seq_len: int
    mask_documents: bool
    mask_before: int | None = None  # the id that starts a document, if documents are masked and one does
    eval_path: tuple[str, ...] = ()
    held_out: Mapping[str, TokenStream] = dataclasses.field(default_factory=dict)  # what is scored there, by name

    @property
    def samples(self) -> int:
        return self.corpus.samples(self.seq_len)

    @property
    def has_documents_apart(self) -> bool:
        """Whether attention stays inside each document or conversation, in any of the training data."""
        return self.mask_documents or any(folder.is_chat for folder in self.corpus.folders)

    @property
    def has_chats(self) -> bool:
        """In training or in evaluation."""
        return any(stream.folder.is_chat for stream in (*self.corpus.train, *self.held_out.values()))

    @property
    def mask_after(self) -> int | None:
        """The id that ends a document, if attention is to stay inside each one."""
        return self.corpus.primary.manifest.eos_id if self.mask_documents else None


@dataclass(frozen=True)
class Start:
    """Where the run began: at nothing, or at the checkpoint that it is a branch of."""

    position: DataPosition
    lineage: tuple[Ancestor, ...]
    is_new_branch: bool  # whether it has no checkpoint of its own yet


@dataclass(frozen=True)
class Plan:
    machine: Machine
    model: ModelSpec
    lora: LoraSettings
    teacher: Teacher | None
    loss: Loss
    loss_settings: LossSettings
    own_optimizer: OwnOptimizer | None
    code: Mapping[str, UserCode]  # the user's own loss, optimizer and schedule, by `section.key`
    data: DataPlan
    start: Start
    training: ResolvedTraining
    zero: ZeroConfig | None  # when the engine is ZeRO
    tasks: tuple[EncodedTask, ...]  # those of training.eval_tasks, read and tokenized
    defaults: KeptDefaults  # for checkpoints to record
    origins: Mapping[str, str]  # where each `section.key` came from: a file, a preset, DERIVED and so on
    stated: frozenset[str]  # the keys that the user wrote
    given: Mapping[str, Any]  # the settings that were set, as they were written. They are only for showing
    warnings: tuple[str, ...]

    def with_training(self, warning: str | None = None, **changes: Any) -> "Plan":
        """A plan like this, with other values of some training settings, and perhaps a warning that says why."""
        warnings = (*self.warnings, warning) if warning else self.warnings
        return dataclasses.replace(self, training=self.training.model_copy(update=changes), warnings=warnings)

    @property
    def batch(self) -> Batch:
        training = self.training
        micro, accumulation = training.per_device_train_batch_size, training.gradient_accumulation_steps
        return Batch(micro, accumulation, self.machine.ranks, training.sequence_parallel_size)

    @property
    def schedule(self) -> Schedule:
        return schedule_for(self.training, self.code)

    @property
    def steps(self) -> int:
        return self.training.max_steps

    @property
    def tokens_per_step(self) -> int:
        return self.batch.size * self.data.seq_len

    @property
    def epochs(self) -> float:
        """Passes over the present data."""
        return self.start.position.first_sample_of(self.steps + 1, self.batch.size) / self.data.samples

    @property
    def tokens(self) -> int:
        return self.tokens_at(self.steps)

    def tokens_at(self, step: int) -> int:
        """The tokens trained on up to a step, those from before a branch included."""
        return self.start.position.at(step, self.batch.size, self.data.seq_len).tokens

    @property
    def context(self) -> int | None:
        return usable_context(self.model, self.data.seq_len)

    @property
    def step_rules(self) -> StepRules:
        return StepRules(
            self.loss,
            self.own_optimizer,
            self.model.trained_roles,
            frozenset(self.model.tuning.in_base),
            self.model.buffers,
            self.training,
        )

    @property
    def flops(self) -> int:
        """Of the whole run."""
        return self.tokens * self.workload.flops_per_token

    @property
    def workload(self) -> Workload:
        return Workload(
            self.model,
            self.teacher,
            self.data.seq_len,
            self.data.has_documents_apart,
            self.training.precision,
            self.own_optimizer or self.training.optim,
            self.training.gradient_checkpointing,
            self.training.torch_compile,
            self.machine,
            self.loss.has_reference and not self.teacher,
        )

    @property
    def layout(self) -> Layout:
        (layout,) = layouts_of(layout_engine(self.training.engine, self.zero), self.training, self.machine)
        return layout

    @property
    def uniform_loss(self) -> float:
        """That of a model that gives every token the same chance. Only the cross-entropy's is known."""
        is_known = self.loss_settings.type == "cross_entropy" and self.model.structure.calling.own_loss is None
        ids = self.data.corpus.primary.manifest.vocab_size
        return math.log(ids) + self.loss_settings.z_loss * math.log(ids) ** 2 if is_known else math.inf

    @property
    def runs_row_by_row(self) -> bool:
        """Whether packed conversations are run a block at a time, by the model or its teacher."""
        specs = [self.model, *([self.teacher.spec] if self.teacher else [])]
        takes_them_packed = all(spec.traits.separates_documents for spec in specs)
        return self.data.has_chats and not (takes_them_packed and self.model.structure.calling.own_loss is None)

    @property
    def saves_best(self) -> bool:
        return self.training.save_best and self.training.save_steps > 0

    def attention_on(self, device: torch.device, model: ModelSpec | None = None) -> Attention:
        is_sparse = (model or self.model).traits.sparse_attention
        return Attention(device, self.training.precision, self.training.torch_compile, is_sparse)

    def leaves_out(self, step: int) -> bool:
        return step in self.training.skip_steps

    def logs_at(self, step: int) -> bool:
        return self._is_due(step, self.training.logging_steps)

    def evaluates_at(self, step: int) -> bool:
        """The last step is left out. Its evaluation is a fuller one, and comes after its checkpoint."""
        return step < self.steps and self._is_due(step, self.training.eval_steps)

    def saves_at(self, step: int) -> bool:
        return self._is_due(step, self.training.save_steps) or self.keeps(step)

    def keeps(self, step: int) -> bool:
        return self.training.keep_steps is not None and step % self.training.keep_steps == 0

    def _is_due(self, step: int, interval: int) -> bool:
        return step == self.steps or (interval > 0 and step % interval == 0)

    def as_settings(self) -> dict[str, Any]:
        """The settings that would give this plan, as JSON values by `section.key`. Checkpoints record them."""
        training = self.training.model_dump(mode="json")
        if self.origins["training.fsdp_shard_size"] == DERIVED and self.training.fsdp_shard_size == self.batch.ranks:
            training["fsdp_shard_size"] = None  # a number would tie the run's config.yaml to this count of ranks
        data, model = self.data, self.model.settings.model_dump(mode="json")
        if model["pretrained"]:  # a path in this machine's cache would mean nothing on the next
            model["pretrained"] = location_of(model["pretrained"])
        sections = {
            "model": model,
            "lora": self.lora.model_dump(mode="json"),
            "data": {
                "path": data.corpus.path,
                "eval_path": list(data.eval_path),
                "seq_len": data.seq_len,
                "mask_documents": data.mask_documents,
            },
            "loss": self.loss_settings.model_dump(mode="json"),
            "training": training,
        }
        return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}


def schedule_for(training: ResolvedTraining, code: Mapping[str, UserCode]) -> Schedule:
    is_own = names_code(training.lr_scheduler_type)  # a cooldown takes the place of the user's
    return Schedule.of(dict(training), own_curve=code["training.lr_scheduler_type"].factory if is_own else None)


def usable_context(model: ModelSpec, seq_len: int) -> int | None:
    """The longest sequence for samples and tasks. A module with no limit of its own is tried only up to `seq_len`."""
    return context_of(model.config) or (None if model.is_stock else seq_len)


def layout_engine(engine: str, zero: ZeroConfig | None) -> str:
    """The name by which `layouts_of` knows an engine, which tells ZeRO's stages apart."""
    if zero:
        return f"z{zero.stage}_offload" if zero.offloads_optimizer else f"z{zero.stage}"
    return engine
