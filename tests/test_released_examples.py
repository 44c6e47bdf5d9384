"""What a release stored opens and resumes, with its same command, on the curve that the release went on with.

stored/a46079c was written by that commit. Its expected.json has each example's command, and the losses of the same run
when that release finished it. `muon` was paused on two ranks, and `tracked` has lost the checkpoint of its step 5.
stored/trainer-state-2 is a paused run in that format, on the same text. stored/speedrun is another, whose class comes
with tinyds. If that class is to compute something else, it needs a new name. stored/lora holds only what trains,
with the state of an optimizer that is not built in.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from pytest import approx
from support.jobs import Job
from support.runs import curve
from support.trackers import wandb_records, wandb_values

import tinyds
from tinyds.preprocess import writer
from tinyds.preprocess.encoders.text import TextEncoder

STORED = Path(__file__).parent / "stored/a46079c"
EXAMPLES = json.loads((STORED / "expected.json").read_text())
HALF_PACKED_FINGERPRINT = "088a7735b05f2d7de3ded1bab1edb777fe2f71aa4fb9424760ce5d4438a4c659"


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "examples"))


def resume(name):
    job = Job(*shlex.split(EXAMPLES[name]["command"])).succeed()
    for run, losses in EXAMPLES[name]["losses"].items():
        assert curve(Path(run)) == approx(losses, abs=1e-4)
    return job


@pytest.mark.parametrize("name", ["muon", "branch", "ds-optimizer", "tuned", "chat", "own", "experts"])
def test_a_paused_run_opens_and_resumes(name, examples):
    data = "chats" if name == "chat" else "text"
    assert tinyds.evaluate(name, data=data, trust_remote_code=True)["loss"] < 6
    assert "resuming" in resume(name).output


@pytest.mark.parametrize(("name", "preset"), [("trainer-state-2", "fast"), ("speedrun", "speedrun"), ("lora", ())])
def test_a_run_in_trainer_state_2_opens_and_resumes_with_the_defaults_that_it_recorded(name, preset, examples):
    shutil.copytree(STORED.parent / name, "later")
    expected = json.loads(Path("later/expected.json").read_text())
    assert tinyds.train(expected["settings"], config=preset).steps_trained == 3
    assert curve(Path("later/run")) == approx(expected["losses"], abs=1e-4)


def test_a_sweep_keeps_its_result_and_finishes_its_paused_trial(examples):
    assert "2 trials, of which 1 done" in resume("sweep").output


def test_a_trial_that_the_release_had_not_started_gets_that_releases_defaults(examples):
    shutil.rmtree("sweep/learning_rate=0.02")
    assert "warning" not in resume("sweep").output
    assert json.loads(Path("sweep/learning_rate=0.02/final/config.json").read_text())["max_position_embeddings"] == 1024
    assert "Nothing to train" in resume("sweep").output


def test_a_sweep_takes_no_new_trial_that_todays_defaults_would_make_another_model(examples, cli):
    command = EXAMPLES["sweep"]["command"].replace("0.01,0.02", "0.01,0.02,0.03")
    status, _, errors = cli(*shlex.split(command))
    assert status == 2 and "max_position_embeddings was 1024, and is now 16" in errors


def test_a_tracker_gets_only_the_steps_that_it_lacks(examples):
    before = json.loads(Path("tracked/trackers/wandb.json").read_text())
    resume("tracked")
    history = [wandb_values(record.item) for record in wandb_records(Path("tracked"), "history")]
    assert [row["step"] for row in history if "train/loss" in row] == [6]
    assert {record.run_id for record in wandb_records(Path("tracked"), "run")} == {before["id"]}


def test_a_half_done_prep_goes_on_to_the_same_tokens(examples, cli, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 1024)
    monkeypatch.setattr(TextEncoder, "batch_characters", 500)
    command = "prep stories.jsonl --out half-packed --tokenizer text/tokenizer --block-size 64 --validation 0.2"
    status, output, errors = cli(*command.split())
    assert status == 0 and "resuming after" in output + errors
    assert json.loads(Path("half-packed/manifest.json").read_text())["fingerprint"] == HALF_PACKED_FINGERPRINT


def test_plain_chats_come_out_as_the_release_packed_them(examples, cli):
    before = json.loads(Path("chats/manifest.json").read_text())["fingerprint"]
    command = "prep chats.jsonl --chat --tokenizer text/tokenizer --block-size 128 --validation 0.1 --out chats"
    assert cli(*command.split())[0] == 0
    assert json.loads(Path("chats/manifest.json").read_text())["fingerprint"] == before
    assert "is up to date" in cli(*command.split())[1]
