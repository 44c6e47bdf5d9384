"""What the operating system refuses is one message with the true cause, and a log's failure costs no checkpoint."""

import errno
import json
import os
import shutil
import signal
import tracemalloc

import pytest
from support import faults
from support.faults import Fault
from support.jobs import Job
from support.runs import curve, rows, saved_steps, settings, start, words

import tinyds
from tinyds.runs import writer
from tinyds.runs.metrics import MetricsFile
from tinyds.trainer.loop import Loop


@pytest.mark.parametrize("number", [errno.EROFS, errno.EIO, errno.EACCES, errno.EDQUOT])
def test_a_failed_save_gives_its_own_cause(number, data, tmp_path, monkeypatch, cli):
    def refuse(*_, **__):
        raise writer.SafetensorError(f"Error while serializing: I/O error: whatever (os error {number})")

    monkeypatch.setattr(writer, "save_file", refuse)
    status, _, errors = cli("train", *words(settings(data, tmp_path)))
    assert status == 1 and os.strerror(number) in errors and ("free some" in errors) == (number == errno.EDQUOT)


@pytest.mark.parametrize("extra", [[], ["--pth", "--dtype", "bf16"]])
def test_an_export_to_a_full_disk_says_so_and_leaves_nothing(extra, undisturbed, tmp_path):
    limit = faults.FileSizeLimit(30_000)  # which the 16-bit safetensors file is under, and the .pth is not
    Job("export", undisturbed, "--out", tmp_path / "out", *extra, faults=[limit]).fail(1, os.strerror(errno.EFBIG))
    assert not list(tmp_path.iterdir())


def test_a_killed_export_leaves_nothing_hidden_and_the_next_clears_it(undisturbed, tmp_path, cli):
    export = ("export", undisturbed, "--out", tmp_path / "out")
    for number, left in ((signal.SIGTERM, []), (signal.SIGKILL, ["out.tinyds-partial"])):
        Job(*export, faults=[Fault("while exporting", [None], faults.sends(number))]).wait()
        assert [path.name for path in tmp_path.iterdir()] == left
    assert cli(*export)[0] == 0 and [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("deleted", ["tensorboard", "metrics.jsonl", "."])
def test_deleting_logs_or_the_folder_under_a_run_costs_no_checkpoint(deleted, data, tmp_path, monkeypatch, cli):
    run, evaluate = tmp_path / "run", Loop.evaluate

    def deleting(loop, step):
        loop.checkpoints.wait()
        loop.report.flush()
        shutil.rmtree(run / deleted) if (run / deleted).is_dir() else (run / deleted).unlink()
        return evaluate(loop, step)

    monkeypatch.setattr(Loop, "evaluate", deleting)
    status, _, errors = cli("train", *words(settings(data, run)))
    assert status == 0 and saved_steps(run)[-3:] == [4, 6, 8] and "Traceback" not in errors
    assert rows(run)[-1]["step"] == 8 and list((run / "tensorboard").iterdir())
    assert cli("eval", run)[0] == 0


def test_a_log_that_cannot_be_written_is_one_warning(data, undisturbed, tmp_path):
    tinyds.train(settings(data, tmp_path, stop_at_step=2))
    shutil.rmtree(tmp_path / "tensorboard")
    (tmp_path / "tensorboard").write_text("in the way")
    job = start(data, tmp_path, "fsdp", faults=[Fault("after logging metrics", [3], faults.full_disk)]).succeed()
    assert job.output.count("warning: cannot log") == 2 and "No space left" in job.output
    assert saved_steps(tmp_path) == [2, 4, 6, 8]


def test_stray_files_among_the_event_files_are_left_alone(data, finished):
    strays = [finished / "tensorboard" / name for name in ("notes", "events.out.tfevents.x", "events.out.tfevents.9")]
    for stray in strays:
        stray.write_text("mine")
    tinyds.train(settings(data, finished, max_steps=9))
    assert len(curve(finished)) == 9 and all(stray.read_text() == "mine" for stray in strays)


@pytest.mark.parametrize("text", ["training: 3", "[1, 2", "data: {path: [1]}", "training: {max_steps: many}"])
def test_an_edited_config_is_named_and_the_checkpoint_stands_in(text, finished, tmp_path, cli):
    (finished / "config.yaml").write_text(text)
    for command in (["inspect"], ["eval"], ["export", "--out", tmp_path / "out"]):
        status, _, errors = cli(*command, finished)
        assert status == 0 and "config.yaml" in errors


def test_a_path_through_a_file_is_the_users_mistake(data, undisturbed, tmp_path, cli):
    (tmp_path / "file").touch()
    for command in (
        ["train", *words(settings(data, tmp_path / "file/run"))],
        ["export", undisturbed, "--out", tmp_path / "file/deeper/out"],
    ):
        status, _, errors = cli(*command)
        assert status == 2 and "Not a directory" in errors


def test_resuming_reads_only_the_end_of_the_metrics(tmp_path):
    path = tmp_path / "metrics.jsonl"
    lines = [json.dumps({"step": step, "train/loss": 1.5}) + "\n" for step in range(1, 50_001)]
    path.write_text("".join(lines) + '{"step": 500')
    tracemalloc.start()
    MetricsFile(path, resumed_at=49_990).append(49_991, {"train/loss": 1.5})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert path.read_text() == "".join(lines[:49_991]) and peak < path.stat().st_size / 10
