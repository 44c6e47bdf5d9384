"""A stand-in for a rented GPU machine with no network: a checkout, and a Python in which tinyds is not installed.

That Python has links to this one's copies of IMAGE and of what they require. It has none of the wheels' packages.
"""

import importlib.metadata
import os
import subprocess
import sysconfig
import venv
import zipfile

from packaging.requirements import Requirement

from benchmarks import wheels
from support.jobs import ROOT

# What such a machine's image is taken to have. docs/how-to/first-gpu-run.md lists the same.
IMAGE = (
    *("torch", "transformers", "sentencepiece", "tensorboard"),
    *("einops", "msgpack", "ninja", "psutil", "py-cpuinfo", "pyarrow", "rich", "xxhash", "pytest"),
)


def with_requirements(names, but=()):
    """The installed distributions of these names, and all that they require, by the names that wheels have."""
    found, waiting = {}, list(names)
    while waiting:
        name = waiting.pop().lower().replace("-", "_").replace(".", "_")
        if name not in found and name not in but:
            found[name] = importlib.metadata.distribution(name)
            requirements = map(Requirement, found[name].requires or ())
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def _files_in_site_packages(distribution):
    return [file for file in distribution.files if file.parts[0] not in ("..", "__pycache__")]


class RentedMachine:
    def __init__(self, folder):
        self.checkout, self._python = folder / "checkout", folder / "python"
        self.checkout.mkdir()
        for name in ("benchmarks", "ds_configs", "tests", "tinyds", "Makefile", "pyproject.toml"):
            (self.checkout / name).symlink_to(ROOT / name)

        venv.create(self._python, symlinks=True)
        site = self._python / sysconfig.get_path("purelib", "venv", {"base": "."})
        for distribution in with_requirements(IMAGE, but=wheels.PACKAGES).values():
            for entry in {file.parts[0] for file in _files_in_site_packages(distribution)}:
                if not (site / entry).exists():
                    (site / entry).symlink_to(distribution.locate_file(entry))

    def bring_wheels(self):
        """In place of `make wheels`, which needs the network, zip this Python's copies."""
        (self.checkout / "wheels").mkdir()
        for name in wheels.PACKAGES:
            distribution = importlib.metadata.distribution(name)
            with zipfile.ZipFile(self.checkout / "wheels" / f"{name}-0-py3-none-any.whl", "w") as wheel:
                for file in _files_in_site_packages(distribution):
                    if file.locate().exists():
                        wheel.write(file.locate(), file)

    def run(self, *command):
        inherited = ("PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS", "PYTEST_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
        environment["PATH"] = f"{self._python / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(command, cwd=self.checkout, env=environment, capture_output=True, text=True)
