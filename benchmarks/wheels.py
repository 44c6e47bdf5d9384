"""The wheels that a GPU machine with no network lacks: gathering them, and using them with no install step.

Such a machine is taken to have torch, transformers and the usual scientific packages. Nothing here imports tinyds,
which cannot be imported without these.
"""

import argparse
import atexit
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "wheels"
# By the names of their wheels. tests/benchmarks/test_card.py keeps the list current.
PACKAGES = (
    *("annotated_types", "deepspeed", "hjson", "pydantic", "pydantic_core", "typing_inspection"),
    *("backports_zstd", "ijson", "isal", "ruamel_yaml", "xopen", "zlib_ng"),
)
_SOURCE_ONLY = "deepspeed"  # whose wheel is built here, and is pure Python


def gather(python_version: str, platform: str) -> None:
    """Fill FOLDER with the releases in constraints.txt. What was there is replaced only once all have arrived."""
    with tempfile.TemporaryDirectory() as gathered:
        pip = [sys.executable, "-m", "pip", "--quiet"]
        pinned = ["--no-deps", "--constraint", str(ROOT / "constraints.txt")]
        target = ["--only-binary=:all:", "--python-version", python_version, "--platform", platform]
        published = [name for name in PACKAGES if name != _SOURCE_ONLY]
        subprocess.run([*pip, "download", *pinned, *target, "--dest", gathered, *published], check=True)
        subprocess.run([*pip, "wheel", *pinned, "--wheel-dir", gathered, _SOURCE_ONLY], check=True)
        for old in (wheel for name in PACKAGES for wheel in _wheels_of(name)):
            old.unlink()
        FOLDER.mkdir(exist_ok=True)
        for wheel in Path(gathered).iterdir():
            shutil.move(wheel, FOLDER)
    print(f"{FOLDER} holds {len(PACKAGES)} wheels for Python {python_version}. Copy it along with this checkout.")


def use_where_not_installed() -> None:
    """Let this process, and those that it starts, import from their wheels any of PACKAGES that are missing."""
    missing = [name for name in PACKAGES if not _is_installed(name)]
    if not missing:
        return
    unpacked = tempfile.mkdtemp(prefix="tinyds-wheels-")
    atexit.register(shutil.rmtree, unpacked)
    for name in missing:
        shutil.unpack_archive(_usable_wheel(name), unpacked, "zip")
    sys.path.insert(0, unpacked)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [unpacked, os.environ.get("PYTHONPATH")]))


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def _wheels_of(name: str) -> list[Path]:
    return sorted(FOLDER.glob(f"{name}-*.whl"))


def _usable_wheel(name: str) -> Path:
    major, minor = sys.version_info[:2]
    for wheel in _wheels_of(name):
        suits_this_python = wheel.name.endswith("-none-any.whl") or f"-cp{major}{minor}-" in wheel.name
        if suits_this_python and zipfile.is_zipfile(wheel):
            return wheel
    print(
        f"error: {name} is not installed, and {FOLDER} has no whole wheel of it for Python {major}.{minor}. Run `make "
        f'setup`. If this machine has no network, run `make wheels ARGS="--python {major}.{minor}"` on one that has, '
        "and copy that folder here.",
        file=sys.stderr,
    )
    raise SystemExit(2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make wheels ARGS=", description="Gather wheels for a machine with no network.")
    parser.add_argument("--python", default="3.12", help="that machine's version of Python (default: %(default)s)")
    parser.add_argument("--platform", default="manylinux2014_x86_64", help="as pip names it (default: %(default)s)")
    args = parser.parse_args()
    try:
        gather(args.python, args.platform)
    except subprocess.CalledProcessError as error:  # pip has said why
        sys.exit(error.returncode)
