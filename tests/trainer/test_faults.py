"""Kills, signals, damage and full disks, dealt to real processes."""

import json
import os
import random
import shutil
import signal
import threading
import time

import psutil
import pytest
from pytest import approx
from support import faults
from support.cases import slow
from support.faults import Fault
from support.jobs import Job, wait_until
from support.runs import assert_each_step_once, checkpoint, curve, flip_a_byte, saved_steps, settings, start, words

import tinyds
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.writer import CheckpointWriter
from tinyds.trainer.evaluator import Evaluator


def assert_ends_on_the_curve(run, undisturbed):
    assert curve(run) == approx(curve(undisturbed), abs=1e-4)
    assert_each_step_once(run, 8)
    assert (run / "final/config.json").exists()


@pytest.mark.parametrize(
    ("engine", "fault", "resumes_from"),
    [
        ("z2", Fault("after a step", [6], faults.kill, rank=1), (2, 4)),
        ("single", Fault("while copying the state", [4], faults.kill), (2,)),
        ("fsdp", Fault("after writing the weights", [4], faults.kill, rank=1), (2,)),
        ("single", Fault("while committing", [4], faults.kill), (2,)),
        ("single", Fault("while pruning", [6], faults.kill), (4,)),
        ("fsdp", Fault("after the validation", [8], faults.kill), (8,)),
        ("single", Fault("while writing the final model", [8], faults.kill), (8,)),
        *slow(
            ("z3", Fault("after writing all tensors", [4], faults.kill), (2,)),
            ("single", Fault("before pruning", [4], faults.kill), (4,)),
            ("single", Fault("between the results files", [8], faults.kill), (8,)),
        ),
    ],
)
def test_a_kill_loses_only_the_steps_since_the_last_checkpoint(
    engine, fault, resumes_from, data, undisturbed, tmp_path
):
    killed = start(data, tmp_path, engine, faults=[fault], save_total_limit=1).wait()
    assert -signal.SIGKILL in killed.statuses and 0 not in killed.statuses, killed.output
    assert saved_steps(tmp_path)[-1] in resumes_from
    job = start(data, tmp_path, save_total_limit=1).succeed()
    assert "warning" not in job.output
    assert_ends_on_the_curve(tmp_path, undisturbed)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000008"]


@pytest.mark.slow
def test_soak_a_hundred_random_kills_end_on_the_undisturbed_curve(data, tmp_path):
    draw, run, long = random.Random(0), tmp_path / "run", {"max_steps": 1200, "eval_steps": 50, "save_total_limit": 2}
    # At a higher rate, rounding alone parts the curves of one rank and of two.
    long |= {"learning_rate": 3e-4, "per_device_train_batch_size": ...}
    # No launcher ends a rank whose partner was killed before they met, so it must give up waiting by itself.
    soon = faults.Constant("tinyds.runtime.distributed", "_LEAST_JOINING_MINUTES", 0)
    for _ in range(100):
        engine, ranks = draw.choice([("single", 1), ("ddp", 2), ("fsdp", 2), ("z1", 2), ("z2", 2), ("z3", 2)])
        before = saved_steps(run)[-1:]
        job = start(data, run, engine, ranks, faults=[soon], stall_minutes=0.5, **long)
        # Most kills land among the steps and saves; the rest land in start-up and resume.
        if draw.random() < 0.8:
            wait_until(lambda job=job: " loss " in job.output, "a step")
        time.sleep(draw.uniform(0, 0.3 if " loss " in job.output else 1.5))
        draw.choice(job.processes).kill()
        assert 0 not in job.wait().statuses and "set aside" not in job.output, job.output
        assert saved_steps(run)[-1:] >= before
    assert saved_steps(run)[-1] > 100
    start(data, run, **long).succeed()
    start(data, tmp_path / "calm", **long).succeed()
    assert curve(run) == approx(curve(tmp_path / "calm"), abs=1e-5)
    assert_each_step_once(run, 1200)


def test_damage_to_any_file_is_named(finished):
    path = checkpoint(finished, 8)
    for file in sorted(path.iterdir()):
        intact = file.read_bytes()
        for harm in (flip_a_byte, lambda file: file.write_bytes(file.read_bytes()[:-1]), lambda file: file.unlink()):
            harm(file)
            assert file.name in Checkpoint(path).damage()[0]
            file.write_bytes(intact)
    checksums = path / "checksums.sha256"
    intact = checksums.read_bytes()
    for at in range(len(intact)):
        for harmed in (intact[:at], intact[:at] + bytes([intact[at] ^ 4]) + intact[at + 1 :]):
            checksums.write_bytes(harmed)
            assert Checkpoint(path).damage()
    checksums.write_bytes(intact)
    assert Checkpoint(path).damage() == []


def test_all_ranks_fall_back_past_damaged_checkpoints(data, undisturbed, finished):
    flip_a_byte(checkpoint(finished, 8) / "optimizer.safetensors")
    (checkpoint(finished, 6) / "model.safetensors").unlink()
    job = start(data, finished, "z2").succeed()
    assert job.output.count("step-00000008/optimizer.safetensors") == 1
    assert (
        "step-00000006/model.safetensors is missing" in job.output and f"from {checkpoint(finished, 4)}" in job.output
    )
    assert checkpoint(finished, 8).with_suffix(".damaged").is_dir()
    assert_ends_on_the_curve(finished, undisturbed)


def test_with_no_usable_checkpoint_the_run_stops_rather_than_starting_over(data, tmp_path):
    tinyds.train(settings(data, tmp_path, stop_at_step=2))
    flip_a_byte(checkpoint(tmp_path, 2) / "model.safetensors")
    for _ in range(2):
        with pytest.raises(tinyds.TinydsError, match=r"no checkpoint .* is usable"):
            tinyds.train(settings(data, tmp_path))
    assert len(curve(tmp_path)) == 2


@pytest.mark.parametrize(
    ("engine", "rank", "number"),
    [("z2", 1, signal.SIGTERM), ("fsdp", 0, signal.SIGINT), *slow(("z3", 1, signal.SIGUSR1))],
)
def test_a_signal_to_one_rank_makes_all_save_and_exit(engine, rank, number, data, undisturbed, tmp_path):
    repeats = [signal.SIGTERM] * 2  # as from a launcher, which must not be taken for a second Ctrl-C
    job = start(
        data, tmp_path, engine, faults=[Fault("after loading a batch", [3], faults.sends(number, *repeats), rank)]
    ).succeed()
    assert saved_steps(tmp_path) == [2, 3] and job.output.count("Paused at step 3") == 1
    assert (tmp_path / ".tinyds-ended").read_text() == "signal"  # the Slurm script reads this
    tinyds.train(settings(data, tmp_path))
    assert_ends_on_the_curve(tmp_path, undisturbed)


def test_a_second_ctrl_c_quits_at_once(data, tmp_path):
    job = start(
        data, tmp_path, "ddp", faults=[Fault("after a step", [1], faults.sends(signal.SIGINT, signal.SIGINT))]
    ).wait()
    assert job.statuses == [1, 1] and saved_steps(tmp_path) == [] and "Traceback" not in job.output


@pytest.mark.parametrize(("torchrun", "status", "saved"), [(True, 1, []), (False, 0, [1])])
def test_sigterm_after_ctrl_c_is_a_second_press_only_under_torchrun(torchrun, status, saved, data, tmp_path):
    presses = [Fault("after loading a batch", [1], faults.sends(signal.SIGINT, signal.SIGTERM))]
    environment = {"TORCHELASTIC_RUN_ID": "a"} if torchrun else {}
    job = Job("train", *words(settings(data, tmp_path)), ranks=2, faults=presses, environment=environment)
    assert job.wait().statuses == [status] * 2 and saved_steps(tmp_path) == saved


def test_a_signal_during_an_evaluation_pauses_the_run_with_no_further_step(data, tmp_path):
    start(data, tmp_path, "ddp", faults=[Fault("after a step", [4], faults.sends(signal.SIGTERM), rank=1)]).succeed()
    assert saved_steps(tmp_path)[-1] == 4


def test_a_slow_shared_disk_holds_up_no_step(data, tmp_path, monkeypatch):
    """The search for a STOP file is held until the last step is over."""
    is_over, waits = threading.Event(), []
    monkeypatch.setattr(RunFolder, "take_stop_file", lambda folder: waits.append(is_over.wait(60)))
    monkeypatch.setattr(Evaluator, "samples", lambda evaluator: is_over.set())
    assert tinyds.train(settings(data, tmp_path, eval_steps=0)).finished and all(waits) and waits


def test_a_stop_file_and_max_minutes_pause_a_run(data, undisturbed, tmp_path):
    job = start(
        data, tmp_path, "fsdp", faults=[Fault("after loading a batch", [2], faults.touches(tmp_path / "STOP"))]
    ).succeed()
    paused_at = saved_steps(tmp_path)[-1]
    assert 2 <= paused_at <= 5 and "the STOP file" in job.output  # it is looked for in the background
    job = start(data, tmp_path, "z1", max_minutes=1e-6).succeed()
    assert saved_steps(tmp_path)[-1] == paused_at + 1 and "max_minutes" in job.output
    assert (tmp_path / ".tinyds-ended").read_text() == "time"
    tinyds.train(settings(data, tmp_path))
    assert_ends_on_the_curve(tmp_path, undisturbed)


@pytest.mark.parametrize(
    ("engine", "fault", "phrase"),
    [
        ("single", faults.FileSizeLimit(), "Earlier checkpoints are intact"),
        ("z2", Fault("after writing the weights", [4], faults.full_disk, rank=1), "No space left on device"),
    ],
)
def test_a_full_disk_is_a_clear_error_that_costs_no_checkpoint(engine, fault, phrase, data, undisturbed, tmp_path):
    tinyds.train(settings(data, tmp_path, stop_at_step=2))
    start(data, tmp_path, engine, faults=[fault], save_total_limit=1).fail(1, phrase)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]
    tinyds.train(settings(data, tmp_path))
    assert_ends_on_the_curve(tmp_path, undisturbed)


def test_a_run_of_bad_steps_stops_the_job(data, tmp_path):
    spoilt = [faults.poisoned_steps(*range(3, 9), rank=1)]
    start(data, tmp_path, "z2", faults=spoilt, max_skipped_steps=3, eval_steps=0).fail(3, "3 steps in a row")
    assert Checkpoint(checkpoint(tmp_path, 2)).damage() == []


def test_weights_that_are_not_finite_are_never_saved(data, tmp_path):
    tinyds.train(settings(data, tmp_path, stop_at_step=2))
    start(data, tmp_path, "fsdp", learning_rate=1e300, stop_at_step=3).fail(3, "is not finite at step 3")
    assert saved_steps(tmp_path) == [2]


def test_writing_a_checkpoint_starts_no_team_of_threads(data, tmp_path, monkeypatch):
    write, started = CheckpointWriter._write_share, []

    def counting(*arguments):
        before = {thread.id for thread in psutil.Process().threads()}
        written = write(*arguments)
        started.append({thread.id for thread in psutil.Process().threads()} - before)
        return written

    monkeypatch.setattr(CheckpointWriter, "_write_share", counting)
    tinyds.train(settings(data, tmp_path, max_steps=1, **{"model.hidden_size": 256}))
    assert started == [set()]


def test_a_live_run_refuses_a_second_job_and_a_dead_one_does_not(data, tmp_path):
    first = start(data, tmp_path, faults=[Fault("after a step", [1], faults.sends(signal.SIGSTOP))])
    wait_until((tmp_path / "metrics.jsonl").exists, "the first job")
    start(data, tmp_path, "ddp").fail(2, "another job is training")
    first.processes[0].kill()
    first.wait()
    assert tinyds.train(settings(data, tmp_path)).finished


def test_somebody_elses_files_are_never_touched(data, tmp_path):
    (tmp_path / "train.log").write_text("mine")
    (tmp_path / "config.yaml").write_text("mine too")
    with pytest.raises(tinyds.UserError, match=r"would overwrite its config\.yaml"):
        tinyds.train(settings(data, tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "train.log"]
    (tmp_path / "config.yaml").unlink()
    tinyds.train(settings(data, tmp_path))
    assert (tmp_path / "train.log").read_text() == "mine"


def test_a_crash_on_one_rank_ends_the_job_with_that_ranks_error(data, tmp_path):
    job = start(data, tmp_path, "z3", 3, faults=[Fault("after a step", [3], faults.crash, rank=2)]).wait()
    assert job.statuses == [1, 1, 1] and job.output.count("Traceback") == 1
    assert "rank 2 failed" in job.output and "the fault that was planted" in job.output


def test_a_rank_that_is_stuck_leaves_when_another_dies(data, tmp_path):
    """As it would be inside NCCL, which does not notice."""
    planted = [Fault("after a step", [1], faults.hang, rank=0), Fault("after a step", [1], faults.kill, rank=1)]
    job = start(data, tmp_path, "ddp", faults=planted).wait()
    assert job.statuses == [1, -signal.SIGKILL] and "rank 1 died" in job.output


def test_running_out_of_memory_names_the_settings_to_change(data, tmp_path):
    job = start(data, tmp_path, "fsdp", faults=[faults.poisoned_steps(2, rank=1, effect=faults.exhaust_memory)])
    job.fail(1, "rank 1 ran out of memory", "gradient_checkpointing")
    assert "per_device_train_batch_size=1 training.gradient_accumulation_steps=6" in job.output  # 12 over 2 ranks


def test_a_run_folder_that_the_ranks_do_not_share_is_noticed_at_start_up(data, tmp_path):
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    for node in nodes:
        node.mkdir()
    soon = faults.Constant("tinyds.runs.run_folder", "PATIENCE_SECONDS", 0)
    Job("train", *words(settings(data, "run")), ranks=2, folders=nodes, faults=[soon]).fail(2, "all nodes share")


def test_opening_files_runs_no_code_and_follows_no_path_out(data, finished, tmp_path, cli):
    escaping = shutil.copytree(data, tmp_path / "data")
    manifest = json.loads((escaping / "manifest.json").read_text())
    manifest["splits"]["train"]["shards"][0]["file"] = os.path.relpath(data / "train-00000.npy", escaping)
    (escaping / "manifest.json").write_text(json.dumps(manifest))
    assert "leads out of it" in cli("inspect", escaping)[2]

    weights = checkpoint(finished, 8) / "model.safetensors"
    weights.symlink_to(weights.rename(tmp_path / "elsewhere"))
    assert "leads out of it" in cli("generate", checkpoint(finished, 8))[2]

    finished = shutil.copytree(finished / "final", tmp_path / "plain/final").parent
    (finished / "final/checksums.sha256").unlink()
    (finished / "final/model.safetensors").unlink()
    (finished / "final/model.safetensors.index.json").write_text('{"weight_map": {"a": "../../elsewhere"}}')
    assert "is not in it" in cli("generate", finished / "final")[2]

    witness = tmp_path / "ran"
    (tmp_path / "config.yaml").write_text(f"training: !!python/object/apply:os.mkdir [{witness}]")
    assert cli("plan", "--config", tmp_path / "config.yaml")[0] == 2
    (custom := tmp_path / "custom").mkdir()
    (custom / "code.py").write_text(f"import os; os.mkdir({str(witness)!r})")
    (custom / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}')
    assert cli("eval", custom, "--data", data)[0] == 2 and not witness.exists()
