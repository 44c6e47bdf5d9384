"""Writes a run's LoRA matrices as a folder that peft opens."""

import json
import re
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from tinyds.config.bare_weights import has_config
from tinyds.core.errors import UserError
from tinyds.core.files import write_files
from tinyds.core.options import option
from tinyds.models.base import trained_weights
from tinyds.models.config import fields_of, pretrained_config
from tinyds.models.own.saved import record_in
from tinyds.models.pretrained import listed
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.locate import base_of, locate_model, locate_weights
from tinyds.runs.run_folder import RunFolder

_ONLY_FOR_TRAINING = re.compile(r"drop|use_cache|aux_loss|output_router_logits|initializer_range|tie_word_embeddings")


class PeftAdapter:
    def __init__(self, source: str) -> None:
        """`source` is a checkpoint, or a final model, which is merged and so stands for its checkpoint."""
        source = _checkpoint_behind(source)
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

        if base_of(base.source):
            raise UserError(
                f"peft cannot open the base, {base.source}, which has a base of its own. Export the merged model."
            )
        if changed := _changed_fields(source, base.source):
            raise UserError(
                f"the run changed {listed(changed)} in its base's config, which an adapter cannot hold. Export the "
                f"merged model, without {option('adapter')}."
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


def _checkpoint_behind(source: str) -> str:
    path = Path(source)
    run = RunFolder(path.parent)
    earlier = re.fullmatch(r"final-step-(\d+)", path.name)
    step = int(earlier[1]) if earlier else run.finished_at() if path.name == "final" else None
    return locate_model(run.checkpoints.at(step).path) if step and step in run.checkpoints.steps() else source


def _changed_fields(source: str, base: str) -> list[str]:
    """The fields in which a stock model computes otherwise than its base would under peft."""
    if record_in(source) or not has_config(base):  # so the user builds the model
        return []
    ours, theirs = (fields_of(pretrained_config(each)) for each in (source, locate_weights(base)))
    return [name for name in ours if ours[name] != theirs.get(name) and not _ONLY_FOR_TRAINING.search(name)]
