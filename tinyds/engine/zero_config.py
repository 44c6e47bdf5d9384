"""Checks and repairs a ds_config for DeepSpeed before anything is allocated."""

import copy
from typing import Any

import deepspeed
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig
from pydantic import ValidationError

from tinyds.errors import UserError, did_you_mean, first_line

# Only the CPU's shared-memory op consults this table. It takes over a minute to compile, needs a compiler, and leaks
# files in /dev/shm, where gloo does the same job. Setting the table also spares DeepSpeed probing for every other op.
deepspeed.ops.__compatible_ops__ = {}

_BLOCKS = {
    "bf16": DeepSpeedBF16Config,
    "fp16": DeepSpeedFP16Config,
    "zero_optimization": DeepSpeedZeroConfig,
    "zero_optimization.offload_optimizer": DeepSpeedZeroOffloadOptimizerConfig,
    "zero_optimization.offload_param": DeepSpeedZeroOffloadParamConfig,
}
_OWN_OPTIMIZER = "it needs DeepSpeed's own optimizer"
_FP32_STATE = "master weights and optimizer state are always fp32"
_DATA_PARALLEL = "tinyds is data-parallel only"
# A key, the values that are fine, and why any other is not.
_UNSUPPORTED: list[tuple[str, tuple[Any, ...], str]] = [
    ("zero_optimization.offload_optimizer.device", ("none", "cpu"), "offload goes to the CPU only"),
    ("zero_optimization.offload_param.device", ("none", "cpu"), "offload goes to the CPU only"),
    ("zero_optimization.offload_optimizer.ratio", (1,), _OWN_OPTIMIZER),
    ("zero_optimization.offload_optimizer.super_offload", (False,), _OWN_OPTIMIZER),
    ("zero_optimization.zenflow", (), _OWN_OPTIMIZER),
    ("zero_optimization.reflow", (), _OWN_OPTIMIZER),
    ("zero_optimization.compute_grad_norm", (True,), "the norm is how a bad step is found"),
    ("fp16.fp16_master_weights_and_grads", (False,), _FP32_STATE),
    ("bf16.bf16_master_weights_and_grads", (False,), _FP32_STATE),
    ("bf16.bf16_optimizer_states", (False,), _FP32_STATE),
    ("managed_gradient_accumulation", (True,), "DeepSpeed must count the micro-batches"),
    ("gradient_allreduce_op", ("mean", "avg"), "the loss would depend on the number of ranks"),
    ("sequence_parallel_size", (1,), _DATA_PARALLEL),
    ("tensor_parallel.autotp_size", (0, 1), _DATA_PARALLEL),
    ("data_efficiency.enabled", (False,), "tinyds orders the data itself"),
    ("compile.deepcompile", (False,), "training.torch_compile does the compiling"),
]


def set_verbose(verbose: bool) -> None:
    deepspeed.utils.logging.set_log_level_from_string("info" if verbose else "error")


def runs_fp16() -> bool:
    return bool(deepspeed.get_accelerator().is_fp16_supported())


def check(config: dict[str, Any], origin: str) -> list[str]:
    """Refuse what is misspelt or cannot work, repair in place what DeepSpeed would get wrong, and say what changed."""
    _refuse_unknown("", config, _top_level_keys(), origin)
    for path, schema in _BLOCKS.items():
        known = {alias for name, field in schema.model_fields.items() for alias in (name, field.alias) if alias}
        if isinstance(block := _at(config, path), dict):
            _refuse_unknown(f"{path}.", block, known, origin)
    for path, fine, reason in _UNSUPPORTED:
        if (value := _at(config, path)) not in (None, *fine):
            raise UserError(f"{origin}: {path} = {value} is not supported, because {reason}. Remove it.")

    notes, zero = [], config["zero_optimization"]
    if zero["stage"] == 0:
        zero["stage"] = 1
        notes.append(f"{origin}: stage 0 runs as stage 1, which does the same arithmetic and can skip a bad step.")
    if zero["stage"] == 1 and config["bf16"]["enabled"] and _at(config, "data_types.grad_accum_dtype") == "fp32":
        zero["stage"] = 2
        notes.append(
            f"{origin}: bf16 with fp32 accumulation runs as stage 2, because stage 1 would not skip a bad step."
        )
    if zero["stage"] > 1 and config["gradient_accumulation_steps"] > 1:  # 16 bits would round late micro-batches away
        config["data_types"] = {"grad_accum_dtype": "fp32"} | (config.get("data_types") or {})
    try:
        batch_aside = {"train_batch_size": None, "gradient_accumulation_steps": 1}  # `plan` is not on the real ranks
        DeepSpeedConfig(for_deepspeed(config) | batch_aside)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{origin}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    except Exception as error:  # its checks are a mix of assertions and bare exceptions
        raise UserError(f"{origin}: DeepSpeed refuses this file: {first_line(error)}.") from error
    return notes


def for_deepspeed(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config) | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    config["fp16"] |= {"loss_scale": 1.0}  # static to DeepSpeed; the engine sets it before each step
    config["bf16"] |= {"check_grad_overflow": True}
    # A block is compiled once for all, and its kernels assume that the weights of each are aligned as the first's are.
    config["zero_optimization"].setdefault("parameter_alignment", config["zero_optimization"]["stage"] < 3)
    return config


def _top_level_keys() -> set[str]:
    """DeepSpeed ignores a misspelt key and keeps no list of real ones, so see which it asks a config for."""
    asked = {"sequence_parallel_size"}

    class Recorder(dict[str, Any]):
        def get(self, key: str, default: Any = None) -> Any:
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key: Any) -> bool:
            asked.add(key)
            return super().__contains__(key)

        def keys(self) -> Any:
            return self

    DeepSpeedConfig(Recorder(train_micro_batch_size_per_gpu=1))
    return asked


def _refuse_unknown(prefix: str, block: dict[str, Any], known: set[str], origin: str) -> None:
    for key in block:
        if key not in known:
            raise UserError(f"{origin}: unknown key {prefix}{key}.{did_you_mean(key, sorted(known)) or ' Remove it.'}")


def _at(config: dict[str, Any], path: str) -> Any:
    value: Any = config
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
