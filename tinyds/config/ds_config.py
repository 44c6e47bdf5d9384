"""Turns a ds_config's batch, precision, optimizer and schedule into our settings, and fills in its "auto" values."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.config.layer import Layer, shown
from tinyds.config.reading import read_mapping
from tinyds.config.schema import TrainingSettings
from tinyds.errors import UserError, did_you_mean

_TOP_LEVEL = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
_FP16 = {
    "loss_scale_window": "loss_scale_window",
    "hysteresis": "loss_scale_hysteresis",
    "min_loss_scale": "min_loss_scale",
}

# For each parameter of a block: our setting, and DeepSpeed's value for it when the block leaves it out.
_ADAM = {
    "lr": ("learning_rate", 1e-3),
    "beta1": ("adam_beta1", 0.9),
    "beta2": ("adam_beta2", 0.999),
    "eps": ("adam_epsilon", 1e-8),
    "weight_decay": ("weight_decay", 0.0),
}
_WARMUP: dict[str, tuple[str, Any]] = {
    "warmup_num_steps": ("warmup_steps", 1000),
    "warmup_type": ("warmup_type", "log"),
}
_TOTAL = {"total_num_steps": ("max_steps", None)}
_PEAK = {"warmup_max_lr": ("learning_rate", None)}
_RATIOS = {"warmup_min_ratio": ("warmup_min_ratio", 0.0), "cos_min_ratio": ("min_lr_ratio", 1e-4)}
_SCHEDULERS: dict[str, tuple[str, dict[str, tuple[str, Any]]]] = {
    "WarmupLR": ("constant_with_warmup", _WARMUP | _PEAK),
    "WarmupDecayLR": ("linear", _WARMUP | _PEAK | _TOTAL),
    "WarmupCosineLR": ("cosine", _WARMUP | _RATIOS | _TOTAL),
}


@dataclass
class DsConfig:
    origin: str
    content: dict[str, Any]

    @classmethod
    def read(cls, path: Path, origin: str) -> "DsConfig":
        content = read_mapping(path)
        if "bfloat16" in content:  # the older spelling
            content.setdefault("bf16", content.pop("bfloat16"))
        if isinstance(content.get("zero_optimization"), bool):  # likewise
            content["zero_optimization"] = {"stage": int(content["zero_optimization"])}
        return cls(origin, content)

    def block(self, *path: str) -> dict[str, Any]:
        block = self.content
        for name in path:
            if not isinstance(block := block.get(name) or {}, dict):
                raise UserError(f"{self.origin}: {'.'.join(path)} must be a block in braces, not {shown(block)}.")
        return block

    @property
    def stage(self) -> int:
        stage = self.block("zero_optimization").get("stage", 0)
        if str(stage) not in ("0", "1", "2", "3"):
            raise UserError(f"{self.origin}: zero_optimization.stage must be 0, 1, 2 or 3, not {shown(stage)}.")
        return int(stage)

    @property
    def switched_off(self) -> list[str]:
        return [name for name in ("bf16", "fp16") if self._switch(name) is False]

    def layers(self) -> tuple[Layer, Layer]:
        """What the file implies through DeepSpeed's defaults, and what it states."""
        implied: dict[str, Any] = {}
        stated = {ours: self.content[theirs] for theirs, ours in _TOP_LEVEL.items() if theirs in self.content}
        for more_implied, more_stated in (self._precision(), self._optimizer(), self._scheduler()):
            implied |= more_implied
            # As in DeepSpeed, a scheduler's peak wins over the optimizer's rate.
            stated |= {name: value for name, value in more_stated.items() if value != "auto"}

        def keyed(values: dict[str, Any]) -> dict[str, Any]:
            return {f"training.{name}": value for name, value in values.items() if value not in ("auto", None)}

        return (
            Layer(f"DeepSpeed's default for {self.origin}", keyed(implied), stated=False),
            Layer(self.origin, keyed(stated)),
        )

    def floor(self, learning_rate: float) -> dict[str, float]:
        """warmup_min_lr is absolute, so it becomes a ratio only once the peak is known."""
        rate = self.block("scheduler", "params").get("warmup_min_lr", 0)
        if rate in ("auto", 0):
            return {}
        if not isinstance(rate, int | float) or not 0 < rate <= learning_rate:
            raise UserError(f"{self.origin}: warmup_min_lr must be from 0 to the peak, {learning_rate}, not {rate}.")
        return dict.fromkeys(("training.warmup_min_ratio", "training.min_lr_ratio"), rate / learning_rate)

    def resolved(self, training: TrainingSettings, hidden_size: int) -> dict[str, Any]:
        """The file with final values in it, less the blocks that became our settings."""
        ours = ("optimizer", "scheduler", "torch_autocast")
        content = copy.deepcopy({name: value for name, value in self.content.items() if name not in ours})
        content |= {theirs: getattr(training, name) for theirs, name in _TOP_LEVEL.items()}
        for name in ("bf16", "fp16"):
            content[name] = self.block(name) | {"enabled": training.precision == name}
        zero = content["zero_optimization"] = copy.deepcopy(self.block("zero_optimization")) | {"stage": self.stage}
        as_trainer_fills_them = {
            "reduce_bucket_size": hidden_size**2,
            "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
            "stage3_param_persistence_threshold": 10 * hidden_size,
        }
        zero |= {name: value for name, value in as_trainer_fills_them.items() if zero.get(name) == "auto"}
        return _without_autos(content)

    def _switch(self, name: str) -> bool | str | None:
        value = self.block(name).get("enabled")
        if value not in (True, False, "auto", None):
            raise UserError(f'{self.origin}: {name}.enabled takes true, false or "auto", not {shown(value)}.')
        return value if value in ("auto", None) else bool(value)

    def _precision(self) -> tuple[dict[str, Any], dict[str, Any]]:
        switches = {name: self._switch(name) for name in ("bf16", "fp16")}
        asked = {name for name, on in switches.items() if on is True}
        if self._switch("torch_autocast") is True:  # DeepSpeed's own fp16 autocast clips the scaled gradient
            asked.add("bf16" if "bf" in str(self.block("torch_autocast").get("dtype", "bf16")) else "fp16")
        if len(asked) > 1:
            raise UserError(f"{self.origin} enables both bf16 and fp16. Keep one.")
        fp16 = _without_autos(self.block("fp16"))
        stated = {ours: fp16[theirs] for theirs, ours in _FP16.items() if fp16.get(theirs)}
        if fp16.get("loss_scale"):
            stated |= {"loss_scale": fp16["loss_scale"], "loss_scale_window": 0}
        elif isinstance(power := fp16.get("initial_scale_power"), int) and power < 128:
            stated["loss_scale"] = 2.0**power
        if asked or len(self.switched_off) == 2:
            stated["precision"] = asked.pop() if asked else "fp32"
        all_off = self.switched_off and "auto" not in switches.values()
        return {"precision": "fp32"} if all_off else {}, stated

    def _optimizer(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if not (kind := self._type_of("optimizer")):
            return {}, {}
        if kind.lower() not in ("adam", "adamw"):
            raise UserError(
                f"{self.origin}: optimizer {kind} is not supported. Use Adam or AdamW; for Muon, remove the block "
                "and set training.optim=muon."
            )
        params = dict(self.block("optimizer", "params"))
        if "betas" in params:
            betas = params.pop("betas")
            if betas != "auto" and not (isinstance(betas, list) and len(betas) == 2):
                raise UserError(f"{self.origin}: optimizer.params.betas must be two numbers, not {shown(betas)}.")
            params["beta1"], params["beta2"] = ("auto", "auto") if betas == "auto" else betas
        coupled = not params.pop("adam_w_mode", True) and kind.lower() == "adam" and params.get("weight_decay")
        if coupled or params.pop("amsgrad", False) or not params.pop("bias_correction", True):
            raise UserError(
                f"{self.origin}: only standard AdamW is supported. Remove adam_w_mode, amsgrad and bias_correction."
            )
        for choice_of_kernel in ("torch_adam", "fused"):
            params.pop(choice_of_kernel, None)
        implied, stated = self._translate("optimizer", params, _ADAM, also_known=["betas"])
        return implied, stated | {"optim": "adamw"}

    def _scheduler(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if not (kind := self._type_of("scheduler")):
            return {}, {}
        if kind not in _SCHEDULERS:
            raise UserError(f"{self.origin}: scheduler {kind} is not supported. Use {', '.join(_SCHEDULERS)}.")
        curve, table = _SCHEDULERS[kind]
        params = dict(self.block("scheduler", "params"))
        if params.get("last_batch_iteration") == -1:
            del params["last_batch_iteration"]
        absolute_floor = [] if curve == "cosine" else ["warmup_min_lr"]
        implied, stated = self._translate("scheduler", params, table, also_known=absolute_floor)
        return {"min_lr_ratio": 0.0} | implied, stated | {"lr_scheduler_type": curve}

    def _type_of(self, name: str) -> str:
        block = self.block(name)
        self._refuse_unknown(name, block, ["type", "params", "legacy_fusion"])
        if block and not block.get("type"):
            raise UserError(f"{self.origin}: the {name} block has no type. Add one, or remove the block.")
        return str(block.get("type", ""))

    def _translate(
        self, name: str, params: dict[str, Any], table: dict[str, tuple[str, Any]], also_known: list[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        self._refuse_unknown(f"{name}.params", params, [*table, *also_known])
        implied = {ours: default for theirs, (ours, default) in table.items() if theirs not in params}
        stated = {ours: params[theirs] for theirs, (ours, _) in table.items() if theirs in params}
        return {ours: value for ours, value in implied.items() if value is not None}, stated

    def _refuse_unknown(self, where: str, block: dict[str, Any], known: list[str]) -> None:
        for key in block:
            if key not in known:
                raise UserError(f"{self.origin}: unknown key {where}.{key}.{did_you_mean(key, known) or ' Remove it.'}")


def _without_autos(block: dict[str, Any]) -> dict[str, Any]:
    """Any other "auto" is left to DeepSpeed's default."""
    return {
        name: _without_autos(value) if isinstance(value, dict) else value
        for name, value in block.items()
        if value != "auto"
    }
