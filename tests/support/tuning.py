"""What the tests of LoRA, freezing and distillation share."""

from safetensors.torch import load_file

# One process, FSDP2, ZeRO-2 and ZeRO-3, each for two of the tiny run's steps.
RELAY = (("single", 2), ("fsdp", 4), ("z2", 6), ("z3", None))


def tensors_in(folder, kind="model"):
    return {name: each for path in folder.glob(f"{kind}*.safetensors") for name, each in load_file(path).items()}
