"""A run folder keeps what it holds, and a command never passes old results off as new."""

import fcntl
import os
import shlex
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import faults
from support.jobs import Job, wait_until
from support.runs import saved_steps, settings, start, words

import tinyds


def test_a_refused_command_gives_no_right_to_overwrite_a_folders_files(data, undisturbed, tmp_path, cli):
    branch = {"resume_from_checkpoint": undisturbed / "checkpoints/step-00000002", "seed": 1}
    assert cli("train", *words(settings(data, tmp_path, **branch)))[0] == 2
    (tmp_path / "config.yaml").write_text("training: {seed: 3}")
    status, _, errors = cli("train", *words(settings(data, tmp_path)))
    assert status == 2 and "would overwrite its config.yaml" in errors
    assert (tmp_path / "config.yaml").read_text() == "training: {seed: 3}"


def test_a_resume_keeps_the_settings_files_that_the_user_wrote(data, tmp_path):
    tinyds.train(settings(data, tmp_path, stop_at_step=1))
    edited = "\ufeff" + (tmp_path / "config.yaml").read_text() + "# my notes\n"
    (tmp_path / "config.yaml").write_text(edited)
    (tmp_path / "ds_config.json").write_text("{}")
    for step in (2, 3):
        tinyds.train(settings(data, tmp_path, stop_at_step=step))
    assert [path.read_text() for path in tmp_path.glob("config.edited*")] == [edited]
    assert (tmp_path / "ds_config.json").read_text() == "{}"


def test_a_run_whose_checkpoints_are_out_of_reach_does_not_start_again(data, tmp_path, cli):
    run, disk = tmp_path / "run", tmp_path / "disk"
    tinyds.train(settings(data, run, stop_at_step=2))
    log, command = (run / "metrics.jsonl").read_text(), ["train", *words(settings(data, run, stop_at_step=1))]
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").symlink_to(disk)
    assert cli(*command)[0] == 2
    disk.mkdir()  # as the place where a disk is mounted stays
    status, _, errors = cli(*command)
    assert status == 2 and "--allow lost-checkpoints" in errors and (run / "metrics.jsonl").read_text() == log
    assert cli(*command, "--allow", "lost-checkpoints")[0] == 0 and saved_steps(run) == [1]


def test_a_hangup_saves(data, tmp_path):
    start(data, tmp_path, faults=[faults.Fault("after loading a batch", [3], faults.sends(signal.SIGHUP))]).succeed()
    assert saved_steps(tmp_path) == [2, 3]


@dataclass
class WritesTo:
    pipe: Path

    def install(self, rank):
        os.dup2(os.open(self.pipe, os.O_WRONLY), 1)


@pytest.fixture
def pipe(tmp_path):
    """A named pipe that holds one page, and its reading end."""
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
        os.set_blocking(reader.fileno(), True)
        yield tmp_path / "pipe", reader


def test_training_goes_on_while_nobody_reads_its_output(data, pipe, tmp_path):
    path, reader = pipe
    job = start(data, tmp_path / "run", faults=[WritesTo(path)], max_steps=50, global_batch_size=2, save_steps=0)
    wait_until((tmp_path / "run/.tinyds-ended").exists, "the end of the run")
    assert b"Finished 50 steps" in reader.read() and job.succeed()


def test_a_reader_that_has_seen_enough_is_no_error(data, pipe, tmp_path):
    path, reader = pipe
    job = Job("plan", "--json", *words(settings(data, tmp_path / "run")), faults=[WritesTo(path)])
    wait_until(lambda: reader.peek(1), "some output")
    reader.close()
    assert job.succeed().output == ""


def test_a_finished_run_refuses_what_would_have_trained_otherwise(data, finished, cli):
    for change in ({"learning_rate": 0.02}, {"weight_decay": 0}, {"data.mask_documents": True}):
        with pytest.raises(tinyds.UserError, match=rf"{next(iter(change))} was .*--allow unapplied-changes"):
            tinyds.train(settings(data, finished, **change))
    assert not tinyds.train(settings(data, finished, logging_steps=2, per_device_train_batch_size=4)).trained
    shutil.rmtree(finished / "checkpoints")
    assert not tinyds.train(settings(data, finished)).trained
    assert cli("train", *words(settings(data, finished, learning_rate=0.02)))[0] == 2


def test_a_finished_run_refuses_a_redefined_class(data, tmp_path):
    def train(activation):
        def build(vocab_size):
            return torch.nn.Sequential(torch.nn.Embedding(vocab_size, 4), activation(), torch.nn.Linear(4, vocab_size))

        return tinyds.train(settings(data, tmp_path, model={}, max_steps=1), model=build)

    assert train(torch.nn.Tanh).trained and not train(torch.nn.Tanh).trained
    with pytest.raises(tinyds.UserError, match="the code of Sequential has changed"):
        train(torch.nn.ReLU)


def test_the_advice_to_stop_a_job_works_as_printed(data, tmp_path, cli):
    run = tmp_path / "my run; x"
    job = start(data, run, max_steps=10**6, save_steps=0, eval_steps=0)
    wait_until(lambda: "tokens/s" in job.output, "a step")
    advice = cli("train", *words(settings(data, run)))[2].partition("Stop it (")[2].partition(")")[0]
    (run / "STOP").touch()
    assert shlex.split(advice) == ["touch", str(run / "STOP")] and job.succeed()
