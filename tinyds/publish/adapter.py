"""Writes a run's LoRA matrices as a folder that peft opens."""

import json
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from tinyds.core.errors import UserError
from tinyds.core.files import write_files
from tinyds.core.options import option
from tinyds.models.base import trained_weights
from tinyds.models.own.saved import record_in
from tinyds.models.pretrained import listed
from tinyds.runs.checkpoint import STATE, Checkpoint
from tinyds.runs.locate import base_of, locate_model, run_of


class PeftAdapter:
    def __init__(self, source: str) -> None:
        """`source` is a checkpoint, or a final model, which is merged and so stands for its checkpoint."""
        run = run_of(source)
        if run and not (Path(source) / STATE).is_file() and (step := run.finished_at()) in run.checkpoints.steps():
            assert step
            source = locate_model(run.checkpoints.at(step).path)
        base = base_of(source)
        if base is None or base.lora is None:
            raise UserError(
                f"{source} has no LoRA matrices. {option('adapter')} takes a run that has lora.rank, or one of its "
                "checkpoints."
            )
        self._source, self._base, self._lora = source, base, base.lora
        self._trained = trained_weights(source)
        self._names = [f"{layer}.lora_{part}" for layer in base.lora.layers for part in "AB"]
        if others := Checkpoint(Path(source)).trained_parameters().difference(self._names):
            raise UserError(
                f"the run also trained {listed(others)}, which an adapter cannot hold. Export the merged model, "
                f"without {option('adapter')}."
            )

    def tensors(self) -> dict[str, Tensor]:
        return {f"base_model.model.{name}.weight": self._trained.tensor(name) for name in self._names}

    def write(self, tensors: dict[str, Tensor], folder: Path, is_for_the_hub: bool) -> None:
        lora, base = self._lora, self._base.source
        is_private_place = is_for_the_hub and ("://" in base or Path(base).is_absolute())
        config = {
            "peft_type": "LORA",
            "task_type": None if record_in(self._source) else "CAUSAL_LM",
            "base_model_name_or_path": None if is_private_place else base,
            "r": lora.rank,
            "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
            "lora_dropout": lora.dropout,
            "target_modules": lora.target_modules,
            "fan_in_fan_out": bool(lora.transposed),
            "bias": "none",
            "inference_mode": True,
        }
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        write_files(folder, {"adapter_config.json": json.dumps(config, indent=2).encode()})
