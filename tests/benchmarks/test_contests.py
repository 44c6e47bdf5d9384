"""The benchmarks that start from saved weights run at all. Their figures are never asserted."""

import subprocess
import sys

import pytest
from support.jobs import ROOT


@pytest.mark.slow
def test_the_step_benchmark_compares_the_same_losses():
    command = [sys.executable, "-m", "benchmarks", "step", "--shapes", "2", "--rounds", "1", "--no-compile"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert float(output.partition("losses differ by ")[2].split()[0]) < 1e-4
