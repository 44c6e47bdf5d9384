"""Warnings for where tinyds will not do with a ds_config what its author may expect of DeepSpeed."""

from tinyds.config.ds_config.file import DsConfig
from tinyds.config.ds_config.translate import LARGEST_SCALE_POWER
from tinyds.config.schema import TrainingSettings


def differences(file: DsConfig, training: TrainingSettings) -> list[str]:
    """A warning for each difference that applies, given the final settings."""
    found = []
    params = file.block("optimizer", "params")
    if training.weight_decay and params.get("weight_decay") == training.weight_decay:
        found.append(
            "weight_decay applies to matrices and embeddings only, where DeepSpeed would decay norms and biases too. "
            'To accept that, write "auto" and set training.weight_decay.'
        )
    power = file.block("fp16").get("initial_scale_power")
    if isinstance(power, int) and power > LARGEST_SCALE_POWER:
        found.append(f"ignoring fp16.initial_scale_power: a scale of 2 to the power of {power} overflows any loss.")
    if file.stage < 3 and file.block("zero_optimization", "offload_param").get("device") == "cpu":
        found.append(f"zero_optimization.offload_param has no effect at stage {file.stage}. It needs stage 3.")
    return [f"{file.origin}: {difference}" for difference in found]
