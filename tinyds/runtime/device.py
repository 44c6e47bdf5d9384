"""Chooses between the GPU and the CPU, and refuses to fall back on the CPU unasked when there is a GPU."""

import os
import re
import subprocess
import warnings

import torch

from tinyds.core.errors import UserError, first_line
from tinyds.runtime.launcher import ranks_see_the_same_devices

_FOR_OLDER_GPUS = "cu126"  # the build for drivers from R525 on, and for every card from Maxwell to Hopper
_FOR_NEWER_GPUS = "cu130"
_FIRST_NEWER_CAPABILITY = (10, 0)
_SIGNS_OF_OWN_GPU = ("SLURM_LOCALID", "SLURM_GPUS_PER_TASK", "CUDA_VISIBLE_DEVICES")


def choose_device(local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    if _user_chose_the_cpu():
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as caught:  # torch only warns of a driver that is too old
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        _refuse_a_hidden_gpu([str(warning.message) for warning in caught])
        return torch.device("cpu")

    gpus = torch.cuda.device_count()
    if gpus == 1 and _may_have_its_own_gpu():
        local_rank = 0
    elif local_ranks > gpus:
        raise UserError(f"{local_ranks} ranks were started on a machine with {gpus} GPU(s). Start {gpus}.")
    device = torch.device("cuda", local_rank)
    capability = torch.cuda.get_device_capability(device)
    if not _has_kernels_for(capability):
        cause = f"it has no kernels for the {torch.cuda.get_device_name(device)} (sm_{capability[0]}{capability[1]})"
        raise _unusable_gpu(cause, capability)
    return device


def _may_have_its_own_gpu() -> bool:
    """Whether the one GPU in sight may be this rank's alone, as with `srun --gpus-per-task=1`. NCCL checks that."""
    return not ranks_see_the_same_devices() and any(name in os.environ for name in _SIGNS_OF_OWN_GPU)


def _user_chose_the_cpu() -> bool:
    # The deepspeed launcher overwrites CUDA_VISIBLE_DEVICES, so its own variable counts too.
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.environ.get("DS_ACCELERATOR") == "cpu"


def _refuse_a_hidden_gpu(torchs_warnings: list[str]) -> None:
    """Raise if the machine has a GPU, though torch reports none."""
    driver_warnings = [text for text in torchs_warnings if "driver" in text]
    if any("too old" in text for text in driver_warnings):
        raise _unusable_gpu(driver_warnings[0].partition(". ")[0])
    if not _nvidia_smi_lists_a_gpu():
        return
    if torch.version.cuda is None:
        raise _unusable_gpu("it is a build for CPUs only")
    try:
        torch.cuda.init()
    except RuntimeError as error:  # the warning is given only once, but this gives its cause every time
        raise _unusable_gpu(first_line(error).partition(". ")[0]) from error


def _nvidia_smi_lists_a_gpu() -> bool:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.returncode == 0 and bool(listing.stdout.strip())


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """A binary (sm) serves later cards of its own generation, and PTX (compute) serves all later cards."""
    built_for = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in built_for:
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return not built_for  # as in a build for AMD's GPUs


def _unusable_gpu(cause: str, capability: tuple[int, int] = (0, 0)) -> UserError:
    build = _FOR_NEWER_GPUS if capability >= _FIRST_NEWER_CAPABILITY else _FOR_OLDER_GPUS
    release = torch.__version__.partition("+")[0]
    return UserError(
        f"this machine has a GPU that torch {torch.__version__} cannot use: {cause}. Install another build with "
        f"`make setup CUDA={build}`, or with `pip install torch=={release}+{build} --index-url "
        f"https://download.pytorch.org/whl/{build}`. To run on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing, "
        "or under the deepspeed launcher set DS_ACCELERATOR=cpu."
    )
