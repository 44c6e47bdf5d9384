"""launch/slurm.sbatch under real Slurm. Each life of a job starts its ranks afresh, so this takes several minutes."""

import os
import sys
from pathlib import Path

import psutil
import pytest
from support import slurm
from support.jobs import ROOT, wait_until
from support.runs import assert_each_step_once, saved_steps, settings, words

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not slurm.can_start(), reason="needs root, and slurmctld, slurmd, slurm-client and munge"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = slurm.Cluster(tmp_path_factory.mktemp("slurm"))
    cluster.environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


class Submission:
    """The script as it is shipped, less its GPUs. The run is endless, and by default saves only when it is stopped."""

    def __init__(self, cluster, data, folder, *options, extra=(), **changes):
        self.cluster, self.run, self._log = cluster, folder / "run", folder / "log"
        script = folder / "slurm.sbatch"
        script.write_text((ROOT / "launch/slurm.sbatch").read_text().replace("#SBATCH --gpus-per-node=8\n", ""))
        shape = ("--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", f"--output={self._log}", *options)
        chosen = settings(data, ..., **{"max_steps": 10**6, "save_steps": 0, "eval_steps": 0} | changes)
        self.id = cluster.run("sbatch", "--parsable", *shape, script, self.run, *extra, *words(chosen))

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def wait_for(self, state):
        wait_until(lambda: self.cluster.state(self.id) == state, f"{state}; the log so far is {self._log}")

    def wait_until_it_trains(self):
        lines = self.output.count("tokens/s")
        wait_until(lambda: self.output.count("tokens/s") > lines + 2, f"some steps; the log so far is {self._log}")

    def assert_it_paused(self, times):
        assert self.output.count("Paused at step") == times, self.output
        assert_each_step_once(self.run, saved_steps(self.run)[-1])  # so no step was lost

    def processes(self):
        """The ranks, and then their watchdogs."""
        pids = [
            int(line.split()[0]) for line in self.cluster.run("scontrol", "listpids", f"{self.id}.0").splitlines()[1:]
        ]
        ranks = [each for each in map(psutil.Process, pids) if "train" in each.cmdline()]
        return sorted(ranks, key=lambda each: each.environ()["RANK"]), [rank.children()[0] for rank in ranks]


@pytest.fixture
def submit(cluster, data, tmp_path):
    yield lambda *options, **changes: Submission(cluster, data, tmp_path, *options, **changes)
    cluster.cancel_all()


def test_a_job_saves_and_requeues_before_its_time_limit_and_after_scancel_stays_cancelled(submit, cluster):
    job = submit()
    job.wait_until_it_trains()
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")  # and so the warning is due
    job.wait_for("PENDING 1")
    job.assert_it_paused(times=1)

    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.wait_until_it_trains()
    cluster.run("scancel", job.id)
    job.wait_for("CANCELLED 1")
    job.assert_it_paused(times=2)


def test_a_job_that_meets_its_time_limit_unwarned_saves_and_requeues_too(submit, cluster):
    job = submit("--signal=CONT@1")  # which nothing heeds
    job.wait_until_it_trains()
    cluster.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+5")
    job.wait_for("PENDING 1")
    job.assert_it_paused(times=1)
    assert "DUE TO TIME LIMIT" in job.output


@pytest.mark.parametrize("partition", ["ordinary", "graceful"])
def test_a_preempted_job_saves_and_is_requeued_with_or_without_a_grace_time(partition, submit, cluster):
    job = submit(f"--partition={partition}")
    job.wait_until_it_trains()
    cluster.run("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    job.wait_for("PENDING 1")
    job.assert_it_paused(times=1)


def test_a_stalled_job_is_requeued_but_not_for_ever_and_a_suspended_one_goes_on(submit, cluster):
    job = submit("--export=ALL,MAX_STALLS=1", stall_minutes=0.05, save_steps=2)
    job.wait_until_it_trains()
    cluster.run("scontrol", "suspend", job.id)
    cluster.run("sleep", 10)
    cluster.run("scontrol", "resume", job.id)
    for rank, state in ((0, "PENDING 1"), (1, "FAILED 1")):
        job.wait_until_it_trains()
        ranks, watchdogs = job.processes()
        assert "error: rank 1" not in job.output
        ranks[rank].suspend()
        job.wait_for(state)
        assert f"error: rank {rank} (pid {ranks[rank].pid} " in job.output
        assert not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in ranks + watchdogs)
    assert "resuming" in job.output and "keeps stalling" in job.output


def test_a_job_that_is_requeued_by_hand_saves_and_then_finishes(submit, cluster, tmp_path):
    length = tmp_path / "length.yaml"
    length.write_text("training: {max_steps: 1000000}")
    job = submit(extra=["--config", length], max_steps=...)
    job.wait_until_it_trains()
    cluster.run("scontrol", "requeue", job.id)
    job.wait_for("PENDING 1")
    job.assert_it_paused(times=1)
    last_step = saved_steps(job.run)[-1] + 3
    length.write_text(f"training: {{max_steps: {last_step}}}")
    job.wait_for("COMPLETED 1")
    assert_each_step_once(job.run, last_step)
