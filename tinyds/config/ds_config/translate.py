"""Turns a ds_config's batch, precision, optimizer and schedule into our settings."""

from typing import Any, NamedTuple

from tinyds.config.ds_config.file import DsConfig, refuse_unknown_keys, without_autos
from tinyds.config.layer import Layer
from tinyds.config.reading import unquoted
from tinyds.core.errors import UserError
from tinyds.core.formatting import shown

LARGEST_SCALE_POWER = 127  # of two, in an fp32 loss

# DeepSpeed's keys, and our training settings.
_TOP_LEVEL = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "sequence_parallel_size": "sequence_parallel_size",
    "gradient_clipping": "max_grad_norm",
}
_FP16 = {
    "loss_scale_window": "loss_scale_window",
    "hysteresis": "loss_scale_hysteresis",
    "min_loss_scale": "min_loss_scale",
}

# For each parameter of a block: our setting, and DeepSpeed's value for it when the block leaves it out.
ParameterTable = dict[str, tuple[str, Any]]
_ADAM: ParameterTable = {
    "lr": ("learning_rate", 1e-3),
    "beta1": ("adam_beta1", 0.9),
    "beta2": ("adam_beta2", 0.999),
    "eps": ("adam_epsilon", 1e-8),
    "weight_decay": ("weight_decay", 0.0),
}
_WARMUP: ParameterTable = {"warmup_num_steps": ("warmup_steps", 1000), "warmup_type": ("warmup_type", "log")}
_TOTAL: ParameterTable = {"total_num_steps": ("max_steps", None)}
_PEAK: ParameterTable = {"warmup_max_lr": ("learning_rate", None)}
_RATIOS: ParameterTable = {"warmup_min_ratio": ("warmup_min_ratio", 0.0), "cos_min_ratio": ("min_lr_ratio", 1e-4)}
_SCHEDULERS = {
    "WarmupLR": ("constant_with_warmup", _WARMUP | _PEAK),
    "WarmupDecayLR": ("linear", _WARMUP | _PEAK | _TOTAL),
    "WarmupCosineLR": ("cosine", _WARMUP | _RATIOS | _TOTAL),
}


class _Translation(NamedTuple):
    implied: dict[str, Any]  # by DeepSpeed's defaults
    stated: dict[str, Any]


def layers_of(file: DsConfig) -> tuple[Layer, Layer]:
    """Two layers of settings: those that the file implies through DeepSpeed's defaults, and those that it states."""
    implied: dict[str, Any] = {}
    stated = {ours: file.content[theirs] for theirs, ours in _TOP_LEVEL.items() if theirs in file.content}
    # The scheduler comes last because, as in DeepSpeed, its peak wins over the optimizer's learning rate.
    for block in (_precision(file), _optimizer(file), _scheduler(file)):
        implied |= block.implied
        stated |= {name: value for name, value in block.stated.items() if value != "auto"}

    def as_settings(values: dict[str, Any]) -> dict[str, Any]:
        return {f"training.{name}": value for name, value in values.items() if value not in ("auto", None)}

    return (
        Layer(implied_origin(file), as_settings(implied), stated=False),
        Layer(file.origin, as_settings(stated)),
    )


def implied_origin(file: DsConfig) -> str:
    return f"DeepSpeed's default for {file.origin}"


def minimum_ratios(file: DsConfig, peak_learning_rate: float) -> dict[str, float]:
    """Translate warmup_min_lr. It is absolute, so it can become a ratio only once the peak is known."""
    minimum = file.block("scheduler", "params").get("warmup_min_lr", 0)
    if minimum in ("auto", 0):
        return {}
    if not isinstance(minimum, int | float) or not 0 < minimum <= peak_learning_rate:
        raise UserError(
            f"{file.origin}: warmup_min_lr must be from 0 to the peak, {peak_learning_rate}, not {minimum}."
        )
    ratio = minimum / peak_learning_rate
    return {"training.warmup_min_ratio": ratio, "training.min_lr_ratio": ratio}


def _precision(file: DsConfig) -> _Translation:
    switches = {name: file.enabled(name) for name in ("bf16", "fp16")}
    asked = {name for name, switch in switches.items() if switch is True}
    if file.enabled("torch_autocast") is True:  # translated, since DeepSpeed's fp16 autocast clips the scaled gradient
        asked.add(_autocast_precision(file))
    if len(asked) > 1:
        raise UserError(f"{file.origin} enables both bf16 and fp16. Keep one.")

    stated = _loss_scale(without_autos(file.block("fp16")))
    if asked:
        stated["precision"] = asked.pop()
    elif len(file.disabled_precisions) == 2:
        stated["precision"] = "fp32"
    implies_fp32 = file.disabled_precisions and "auto" not in switches.values()
    return _Translation({"precision": "fp32"} if implies_fp32 else {}, stated)


def _autocast_precision(file: DsConfig) -> str:
    dtype = file.block("torch_autocast").get("dtype", "auto")
    name = str(dtype).lower().removeprefix("torch.")
    if name in ("bf16", "bfloat16", "auto"):
        return "bf16"
    if name in ("fp16", "float16", "half"):
        return "fp16"
    raise UserError(f"{file.origin}: torch_autocast.dtype must be bfloat16 or float16, not {shown(dtype)}.")


def _loss_scale(fp16: dict[str, Any]) -> dict[str, Any]:
    stated = {ours: fp16[theirs] for theirs, ours in _FP16.items() if fp16.get(theirs)}
    power = fp16.get("initial_scale_power")
    if fp16.get("loss_scale"):  # any but 0 is a static scale
        stated |= {"loss_scale": fp16["loss_scale"], "loss_scale_window": 0}
    elif isinstance(power, int) and power <= LARGEST_SCALE_POWER:
        stated["loss_scale"] = 2.0**power
    return stated


def _optimizer(file: DsConfig) -> _Translation:
    kind = _type_of(file, "optimizer")
    if not kind:
        return _Translation({}, {})
    if kind.lower() not in ("adam", "adamw"):
        raise UserError(
            f"{file.origin}: optimizer {kind} is not supported. Use Adam or AdamW; for Muon, remove the block "
            "and set training.optim=muon."
        )
    params = dict(file.block("optimizer", "params"))
    if "betas" in params:
        betas = params.pop("betas")
        if betas == "auto":
            betas = ["auto", "auto"]
        if not isinstance(betas, list) or len(betas) != 2:
            raise UserError(f"{file.origin}: optimizer.params.betas must be two numbers, not {shown(betas)}.")
        params["beta1"], params["beta2"] = map(unquoted, betas)

    is_decoupled = params.pop("adam_w_mode", True) or kind.lower() == "adamw"
    has_coupled_decay = not is_decoupled and params.get("weight_decay")
    if has_coupled_decay or params.pop("amsgrad", False) or not params.pop("bias_correction", True):
        raise UserError(
            f"{file.origin}: only standard AdamW is supported. Remove adam_w_mode, amsgrad and bias_correction."
        )
    for choice_of_kernel in ("torch_adam", "fused"):
        params.pop(choice_of_kernel, None)
    refuse_unknown_keys(file.origin, "optimizer.params.", params, [*_ADAM, "betas"])
    implied, stated = _translate(params, _ADAM)
    return _Translation(implied, stated | {"optim": "adamw"})


def _scheduler(file: DsConfig) -> _Translation:
    kind = _type_of(file, "scheduler")
    if not kind:
        # DeepSpeed keeps the rate constant. A file with an "auto" is a Trainer's, which brings a schedule of its own.
        is_constant = file.block("optimizer") and without_autos(file.content) == file.content
        return _Translation({"lr_scheduler_type": "constant"} if is_constant else {}, {})
    if kind not in _SCHEDULERS:
        raise UserError(f"{file.origin}: scheduler {kind} is not supported. Use {', '.join(_SCHEDULERS)}.")
    curve, table = _SCHEDULERS[kind]
    params = dict(file.block("scheduler", "params"))
    if params.get("last_batch_iteration") == -1:
        del params["last_batch_iteration"]
    known = [*table] if curve == "cosine" else [*table, "warmup_min_lr"]
    refuse_unknown_keys(file.origin, "scheduler.params.", params, known)
    implied, stated = _translate(params, table)
    return _Translation({"min_lr_ratio": 0.0} | implied, stated | {"lr_scheduler_type": curve})


def _type_of(file: DsConfig, name: str) -> str:
    """The type of the optimizer or scheduler block, or an empty string if there is no such block."""
    block = file.block(name)
    refuse_unknown_keys(file.origin, f"{name}.", block, ["type", "params", "legacy_fusion"])
    if block and not block.get("type"):
        raise UserError(f"{file.origin}: the {name} block has no type. Add one, or remove the block.")
    return str(block.get("type", ""))


def _translate(params: dict[str, Any], table: ParameterTable) -> _Translation:
    translation = _Translation({}, {})
    for theirs, (ours, default) in table.items():
        if theirs in params:
            translation.stated[ours] = params[theirs]
        elif default is not None:
            translation.implied[ours] = default
    return translation
