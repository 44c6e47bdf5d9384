"""What must be done before torch is imported, for the dry GPU to work."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tinyds.core.errors import UserError

# at::accelerator::isAccelerator(c10::DeviceType), as the linker spells it.
_NOTHING_IS_AN_ACCELERATOR = b"_Bool _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(char type) { return 0; }"


def prepare() -> None:
    if problem := obstacle():
        raise UserError(problem)
    # Kernels must be generated in this process, and no cache may keep them for a real card.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
    # Autograd's C++ asks an accelerator for its streams, where Python cannot answer. The first definition of a symbol
    # to be loaded wins, so this one tells it that CUDA is no accelerator.
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library.name], input=_NOTHING_IS_AN_ACCELERATOR, check=True)
        ctypes.CDLL(library.name, ctypes.RTLD_GLOBAL)


def obstacle() -> str | None:
    """Why this machine cannot have a dry GPU, if it cannot."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return "a trace needs Linux and a C compiler."
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    if (torch_folder / "lib/libtorch_cuda.so").exists():
        return "a trace needs torch's build for CPUs. Make an environment with it: make setup CUDA=cpu VENV=.venv-cpu"
    if not importlib.util.find_spec("triton"):
        return 'a trace needs Triton. Install it with: pip install ".[trace]"'
    return None
