"""What `tinyds.sweep` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    rows: list[dict[str, Any]]  # those of results.csv, best first
    finished: bool  # whether every trial has finished or diverged
    scaling: dict[str, Any] | None = None  # scaling.json, for a sweep over size and training.max_flops
