"""The real `deepspeed` and `torchrun`, on loopback. Each launch takes a while, so each test shows several things."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from pytest import approx
from support.cases import slow
from support.jobs import ROOT, TIMEOUT, Job, free_port, wait_until
from support.runs import assert_each_step_once, curve, saved_steps, settings, words

import tinyds
from tinyds.runtime.launcher import Launch, adopt_other_launchers_ranks

BIN = Path(sys.executable).parent
TRAIN = ROOT / "launch/train.py"
LOOPBACK = ("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1")


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(launcher, *arguments):
        log = tmp_path / f"launcher-{len(started)}.log"
        with log.open("w") as file:
            command = [BIN / launcher, *map(str, arguments)]
            started.append(subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True))
        started[-1].log = log
        return started[-1]

    yield launch
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
        process.wait()


def succeed(*processes):
    for process in processes:
        assert process.wait(TIMEOUT) == 0, process.log.read_text()
    return processes[0].log.read_text()


def test_deepspeed_trains_on_the_curve_of_one_process(launch, data, undisturbed, tmp_path):
    train = (TRAIN, "--ds_config", ROOT / "ds_configs/z2.json", *words(settings(data, tmp_path / "run")))
    assert "ZeRO-2" in succeed(launch("deepspeed", "--master_port", free_port(), *train))
    assert curve(tmp_path / "run") == approx(curve(undisturbed), abs=1e-4)


@pytest.mark.slow
def test_two_nodes_train_save_and_resume_under_both_launchers(launch, data, undisturbed, tmp_path):
    run, hostfile, port = tmp_path / "run", tmp_path / "hostfile", free_port()
    hostfile.write_text("localhost slots=1\n127.0.0.1 slots=1\n")
    nodes = ("--hostfile", hostfile, "--no_ssh", "--master_addr", "127.0.0.1", "--master_port", port)
    train = ("--module", "tinyds", "train", "--deepspeed", "z2", *words(settings(data, run, stop_at_step=3)))
    output = succeed(*(launch("deepspeed", *nodes, "--node_rank", node, *train) for node in (0, 1)))
    in_workers = output.partition("spawned with command")[2].splitlines()[1:]
    assert "ZeRO-2 on 2 x CPU" in output and all("launch.py" in line for line in in_workers if line.startswith("["))

    nodes = ("--nnodes", 2, *LOOPBACK, "--master-port", free_port())
    train = ("-m", "tinyds", "train", *words(settings(data, run, fsdp_shard_size="node")))
    assert "FSDP2 on 2 x CPU" in succeed(*(launch("torchrun", *nodes, "--node-rank", node, *train) for node in (0, 1)))
    assert curve(run) == approx(curve(undisturbed), abs=1e-4)


@pytest.mark.slow
def test_a_program_under_torchrun_may_train_many_times_and_catch_its_mistakes(launch, data, undisturbed, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(f"""if True:
        import tinyds
        chosen = {settings(data, tmp_path / "run")!r}
        tinyds.train(chosen | {{"training.stop_at_step": 3}})
        try:
            tinyds.train(chosen | {{"training.seed": 1}})
        except tinyds.UserError:
            tinyds.evaluate(tinyds.train(chosen, ds_config="z2").model)
    """)
    succeed(launch("torchrun", "--nproc-per-node", 2, *LOOPBACK, "--master-port", free_port(), program))
    assert curve(tmp_path / "run") == approx(curve(undisturbed), abs=1e-4)


def has_logged(run, step):
    return (run / "metrics.jsonl").exists() and f'"step": {step},' in (run / "metrics.jsonl").read_text()


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_and_see_the_ranks_save(process, run):
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    try:
        wait_until(lambda: all(map(is_gone, descendants)), "the ranks to leave")
    finally:
        for orphan in (each for each in descendants if not is_gone(each)):
            orphan.kill()
    assert "the launcher died" in process.log.read_text()
    assert_each_step_once(run, saved_steps(run)[-1])


@pytest.mark.slow
def test_when_the_top_deepspeed_process_dies_the_ranks_save_and_leave(launch, data, tmp_path):
    endless = words(settings(data, tmp_path / "run", max_steps=10**6, save_steps=0, eval_steps=0))
    process = launch("deepspeed", "--num_gpus", 2, "--master_port", free_port(), TRAIN, *endless)
    wait_until(lambda: has_logged(tmp_path / "run", 2), "two steps")
    kill_and_see_the_ranks_save(process, tmp_path / "run")


@pytest.mark.slow
def test_torchrun_restarts_after_a_kill_and_its_own_death_leaves_no_orphans(launch, data, tmp_path):
    run, endless = tmp_path / "run", {"max_steps": 10**6, "eval_steps": 0, "lr_scheduler_type": "constant"}
    restarting = ("--nproc-per-node", 2, "--max-restarts", 1, *LOOPBACK, "--master-port", free_port())
    process = launch("torchrun", *restarting, TRAIN, "--ds_config", "z1", *words(settings(data, run, **endless)))
    wait_until(lambda: saved_steps(run), "a checkpoint")
    psutil.Process(process.pid).children()[-1].kill()
    wait_until(lambda: "resuming" in process.log.read_text(), "the restart")
    later = saved_steps(run)[-1] + 3
    wait_until(lambda: has_logged(run, later), "more steps")
    kill_and_see_the_ranks_save(process, run)
    tinyds.train(settings(data, tmp_path / "calm", stop_at_step=later, **endless))
    assert curve(run)[:later] == approx(curve(tmp_path / "calm"), abs=1e-4)


def freeze_a_rank(process, run, rank):
    """Returns all the launcher's processes."""
    wait_until(lambda: saved_steps(run), "a checkpoint")
    descendants = psutil.Process(process.pid).children(recursive=True)
    next(each for each in descendants if each.environ().get("RANK") == str(rank)).suspend()
    return descendants


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_torchrun_restarts_a_job_in_which_a_rank_froze(rank, launch, data, tmp_path):
    run, chosen = tmp_path / "run", {"max_steps": 60, "eval_steps": 0, "stall_minutes": 0.05}
    restarting = ("--nproc-per-node", 2, "--max-restarts", 1, *LOOPBACK, "--master-port", free_port())
    process = launch("torchrun", *restarting, TRAIN, *words(settings(data, run, **chosen)))
    first_life = freeze_a_rank(process, run, rank)
    output = succeed(process)
    assert f"error: rank {rank} (pid" in output and "resuming" in output and all(map(is_gone, first_life))
    assert_each_step_once(run, 60)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_rank_ends_deepspeed_on_both_nodes(rank, launch, data, tmp_path):
    run, hostfile = tmp_path / "run", tmp_path / "hostfile"
    hostfile.write_text("localhost slots=1\n127.0.0.1 slots=1\n")
    nodes = ("--hostfile", hostfile, "--no_ssh", "--master_addr", "127.0.0.1", "--master_port", free_port())
    train = (TRAIN, "--ds_config", "z2", *words(settings(data, run, max_steps=10**6, stall_minutes=0.05)))
    launchers = [launch("deepspeed", *nodes, "--node_rank", node, *train) for node in (0, 1)]
    frozen = freeze_a_rank(launchers[rank], run, rank)
    for process in launchers:
        assert process.wait(TIMEOUT) != 0 and f"error: rank {rank} (pid" in process.log.read_text()
    wait_until(lambda: all(map(is_gone, frozen)), "the frozen node's processes to end")


@pytest.mark.parametrize(
    ("status", "ending", "requeued"),
    [
        (0, "signal", True),
        (0, "time", True),
        (0, "finished", False),
        (0, "step", False),
        (0, "", False),
        (1, "", False),
        (137, "stall", True),
    ],
)
def test_the_slurm_script_requeues_an_interrupted_run_only(status, ending, requeued, tmp_path):
    """With stand-ins for Slurm's commands, which record how they were called."""
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.tinyds-ended").write_text("signal")  # from the job's last life
    for name, body in (
        ("srun", f'echo "$@" > srun.args; printf "{ending}" >> run/.tinyds-ended; exit {status}'),
        ("scontrol", 'echo "$@" | tee -a scontrol.args'),
    ):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n", "SLURM_NTASKS": "2", "PATH": f"{tmp_path}:{os.defpath}"}
    script = subprocess.run(["bash", ROOT / "launch/slurm.sbatch", "run", "--config", "fast"], cwd=tmp_path, env=slurm)
    assert script.returncode == status
    assert "--config fast training.output_dir=run" in (tmp_path / "srun.args").read_text()
    assert ("requeue 7" in (tmp_path / "scontrol.args").read_text()) == requeued


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_preps_and_trains_under_zero(source, tmp_path):
    def run(*command, **environment):
        subprocess.run(list(map(str, command)), cwd=tmp_path, env=os.environ | environment, check=True)

    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package)
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"tinyds", "bin"}
    installed = {"PYTHONPATH": str(tmp_path / "site"), "CXX": "/no/compiler"}
    run(sys.executable, "-c", "import tinyds; assert '/site/' in tinyds.__file__", **installed)
    run(sys.executable, "-m", "tinyds", "prep", **installed)
    train = ("--module", "tinyds", "train", "--ds_config", "z2", "--config", "fast", "training.max_steps=3")
    run(BIN / "deepspeed", "--master_port", free_port(), *train, **installed)
    assert (tmp_path / "runs/default/final/model.safetensors").exists()


@dataclass
class StartedBy:
    """Gives a rank the variables of another launcher, in place of torchrun's."""

    names: tuple
    has_address: bool = True

    def install(self, rank):
        values = [os.environ.pop(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        os.environ.update(zip(self.names, values, strict=True))
        if not self.has_address:
            del os.environ["MASTER_ADDR"]


SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
MPIRUN = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))


@pytest.mark.parametrize("names", [SRUN, *slow((MPIRUN,))])
def test_the_processes_of_srun_and_mpirun_join_or_are_refused(names, data, tmp_path):
    arguments = ["train", *words(settings(data, tmp_path, max_steps=1))]
    alone = Job(*arguments, ranks=2, faults=[StartedBy(names, has_address=False)]).wait()
    assert alone.statuses == [2, 2] and "export MASTER_ADDR" in alone.output
    assert "FSDP2 on 2" in Job(*arguments, ranks=2, faults=[StartedBy(names)]).succeed().output


def test_a_batch_script_is_one_process(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"})
    adopt_other_launchers_ranks()
    assert Launch.from_environment().size == 1
