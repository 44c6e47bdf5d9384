"""From a ds_config and the final settings to the config that ZeRO runs with."""

import json
from dataclasses import dataclass
from typing import Any

from tinyds.config.batch import Batch
from tinyds.config.ds_config.file import DsConfig, value_at, without_autos
from tinyds.config.ds_config.keys import FP32_NAMES, KeyReview

_TRANSLATED = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "sequence_parallel_size",
    "optimizer",
    "scheduler",
    "torch_autocast",
)


@dataclass(frozen=True)
class ZeroConfig:
    """A ds_config with every value final, less the batch, which the plan holds. As text, nothing can change it."""

    text: str

    @property
    def stage(self) -> int:
        return self._value("zero_optimization.stage")

    @property
    def offloads_optimizer(self) -> bool:
        in_old_spelling = self._value("zero_optimization.cpu_offload")
        return bool(in_old_spelling) or self._value("zero_optimization.offload_optimizer.device") == "cpu"

    @property
    def accumulation_precision(self) -> str:
        """What micro-batches are added up in."""
        stated = str(self._value("data_types.grad_accum_dtype"))
        if "bf" in stated:
            return "bf16"
        return "fp16" if "16" in stated or "half" in stated else "fp32"

    def _value(self, path: str) -> Any:
        return value_at(json.loads(self.text), path)

    def content(self, batch: Batch) -> dict[str, Any]:
        """The whole config, as the run folder records it."""
        content = {
            "train_batch_size": batch.size,
            "train_micro_batch_size_per_gpu": batch.micro,
            "gradient_accumulation_steps": batch.accumulation,
            **json.loads(self.text),
        }
        if batch.sequence_parallel_size > 1:
            content["sequence_parallel_size"] = batch.sequence_parallel_size
        if self.stage > 1 and batch.accumulation > 1:  # adding in 16 bits would round the late micro-batches away
            content["data_types"] = {"grad_accum_dtype": "fp32"} | (content.get("data_types") or {})
        return content

    def for_deepspeed(self, batch: Batch) -> dict[str, Any]:
        """The config, with what DeepSpeed needs in order to drive our optimizer."""
        # To DeepSpeed every rank is data-parallel. Told of a split, it would rescale gradients that are already right.
        config = self.content(Batch(batch.micro, batch.accumulation, batch.ranks))
        config["zero_allow_untested_optimizer"] = True
        config["zero_force_ds_cpu_optimizer"] = False
        config["fp16"]["loss_scale"] = 1.0  # static to DeepSpeed; the engine sets it before each step
        config["bf16"]["check_grad_overflow"] = True
        # One compiled block serves all blocks, and its kernels assume that their weights are aligned alike.
        config["zero_optimization"].setdefault("parameter_alignment", self.stage < 3)
        config.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the GPU twice a micro-batch
        return config


def resolve_zero_config(
    file: DsConfig, max_grad_norm: float, precision: str, hidden_size: int
) -> tuple[ZeroConfig, list[str]]:
    """Fill in the file from the final settings, and check it. Also returns a warning for each change to its stage."""
    from tinyds.config.ds_config.validate import validate  # DeepSpeed takes seconds to import

    file = DsConfig(file.origin, KeyReview(file).kept)
    content = {name: value for name, value in file.content.items() if name not in _TRANSLATED}
    content["gradient_clipping"] = max_grad_norm
    for name in ("bf16", "fp16"):
        content[name] = file.block(name) | {"enabled": precision == name}
    content["zero_optimization"] = _zero_block(file, hidden_size)
    content = without_autos(content)

    warnings = _raise_stage_to_skip_bad_steps(content, file.origin)
    zero = ZeroConfig(json.dumps(content))
    any_batch = Batch(micro=1, accumulation=1, ranks=1)
    validate(zero.for_deepspeed(any_batch), file.origin)
    return zero, warnings


def _zero_block(file: DsConfig, hidden_size: int) -> dict[str, Any]:
    block = file.block("zero_optimization") | {"stage": file.stage}
    as_trainer_fills_them = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    return block | {name: value for name, value in as_trainer_fills_them.items() if block.get(name) == "auto"}


def _raise_stage_to_skip_bad_steps(content: dict[str, Any], origin: str) -> list[str]:
    """Replace the two set-ups in which DeepSpeed would apply a gradient that is not finite."""
    zero, warnings = content["zero_optimization"], []
    if zero["stage"] == 0:
        zero["stage"] = 1
        warnings.append(f"{origin}: stage 0 runs as stage 1, which does the same arithmetic and can skip a bad step.")
    accumulates_in_fp32 = value_at(content, "data_types.grad_accum_dtype") in FP32_NAMES
    if zero["stage"] == 1 and content["bf16"]["enabled"] and accumulates_in_fp32:
        zero["stage"] = 2
        warnings.append(
            f"{origin}: bf16 with fp32 accumulation runs as stage 2, because stage 1 would not skip a bad step."
        )
    return warnings
