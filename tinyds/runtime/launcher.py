"""What the launcher (torchrun, deepspeed or srun, if any) tells this process. Quick to import: no torch."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tinyds.core.errors import UserError

# The variables in which other launchers give a process its rank, their number, and both of those within its node.
_OTHER_LAUNCHERS = {
    "mpirun": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "mpirun_rsh": (
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
    ),
}
_OUR_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def adopt_other_launchers_ranks() -> None:
    """If srun or mpirun started several processes, give this one the variables that torchrun would have."""
    found = None if "WORLD_SIZE" in os.environ and "RANK" in os.environ else _place_by_another_launcher()
    if found is None or os.environ.get("WORLD_SIZE") == "1":
        return
    launcher, place = found
    if None in place or "MASTER_ADDR" not in os.environ:
        raise UserError(
            f"{launcher} started {place[1]} processes, and each would train alone. To join them, start as many on "
            "each node and export MASTER_ADDR as the first node's name, or use launch/slurm.sbatch or torchrun. If "
            "they are separate runs, export WORLD_SIZE=1."
        )
    os.environ.update(zip(_OUR_VARIABLES, map(str, place), strict=True))
    os.environ.setdefault("MASTER_PORT", "29500")


def _place_by_another_launcher() -> tuple[str, list[str | None]] | None:
    """The launcher, and its values for `_OUR_VARIABLES`. None for a process that it started alone."""
    places = {launcher: [os.environ.get(name) for name in names] for launcher, names in _OTHER_LAUNCHERS.items()}
    places["srun"] = _place_in_a_slurm_step()
    several = [(launcher, place) for launcher, place in places.items() if place[0] and place[1] not in (None, "1")]
    return min(several, key=lambda found: found[1].count(None), default=None)


def _place_in_a_slurm_step() -> list[str | None]:
    variables = os.environ
    rank = variables.get("SLURM_PROCID")
    # A batch script and an interactive shell have most of these variables too, as task 0.
    step = variables.get("SLURM_STEP_ID") or variables.get("SLURM_STEPID") or ""
    is_in_a_step = "SLURM_STEP_NUM_TASKS" in variables or (step.isdigit() and int(step) < 2**31) or rank != "0"
    if not is_in_a_step or "SLURM_PTY_PORT" in variables:
        return [None] * len(_OUR_VARIABLES)
    size = variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS")
    on_each_node = re.fullmatch(r"(\d+)(\(x\d+\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 8(x2)
    return [rank, size, variables.get("SLURM_LOCALID"), on_each_node[1] if on_each_node else None]


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def ranks_see_the_same_devices() -> bool:
    """torchrun and deepspeed show every rank all of a node's GPUs and cores. srun can give each its own."""
    return under_torchrun() or "CROSS_RANK" in os.environ  # which only deepspeed sets


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "Launch":
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            size=int(os.environ.get("WORLD_SIZE", 1)),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1),
        )

    def thread_share(self) -> int | None:
        """This rank's share of the cores, unless the user chose a number or the rank has the machine to itself.

        torchrun sets OMP_NUM_THREADS to 1, which wastes cores; deepspeed leaves it unset, which oversubscribes them.
        """
        threads = os.environ.get("OMP_NUM_THREADS")
        set_by_torchrun = threads == "1" and under_torchrun()
        own_cpus = self._cpus_from_slurm()
        if (threads and not set_by_torchrun) or (self.local_size == 1 and not own_cpus):
            return None
        cores = psutil.cpu_count(logical=False) or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        if own_cpus:  # the rank may be pinned to them, and then `allowed` is already its share
            return max(1, min(own_cpus, allowed, cores // self.local_size))
        return max(1, min(cores, allowed) // self.local_size)

    def _cpus_from_slurm(self) -> int | None:
        """The CPUs that Slurm has given this rank, if it is a task of its own."""
        if ranks_see_the_same_devices():
            return None
        per_task = int(os.environ.get("SLURM_CPUS_PER_TASK") or 0)
        return per_task or int(os.environ.get("SLURM_CPUS_ON_NODE") or 0) // self.local_size or None


class Launchers:
    """The launcher processes above this one. deepspeed has two, and the top one dies without telling anybody."""

    def __init__(self) -> None:
        self._processes: list[psutil.Process] = []
        if "LOCAL_RANK" not in os.environ:
            return
        for parent in psutil.Process().parents():
            try:
                words = [Path(word).name for word in parent.cmdline()[:4]]
            except psutil.Error:
                break
            modules = ("deepspeed.launcher.", "torch.distributed.")
            if not any(word in ("deepspeed", "ds", "torchrun") or word.startswith(modules) for word in words):
                break
            self._processes.append(parent)

    def any_died(self) -> bool:
        try:
            return any(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in self._processes)
        except psutil.NoSuchProcess:
            return True


class _Failure:
    """Picks the one rank that reports a job's failure."""

    store: Any = None  # the ranks' key-value store, while they are joined
    is_reported = False  # by the watchdog, after a stall

    def is_ours_to_report(self) -> bool:
        if self.is_reported:
            first = False
        elif self.store is None:  # before the ranks meet, they all make the same mistake
            first = Launch.from_environment().rank == 0
        else:
            try:
                first = self.store.add("failures", 1) == 1
            except RuntimeError:  # the store went down with rank 0, or with the launcher
                first = False
        if not first:
            time.sleep(1)  # a launcher kills all ranks when one exits, the reporting one included
        return first


failure = _Failure()
