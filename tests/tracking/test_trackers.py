"""Weights & Biases and MLflow, through their real clients, and what the other logs say of a run's settings."""

import json
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from pytest import approx
from support import faults
from support.jobs import Job, wait_until
from support.runs import ENGINES, checkpoint, curve, rows, settings, words
from support.trackers import broken_server, wandb_records, wandb_values
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import tinyds
from tinyds.config.resolve import load_config
from tinyds.tracking.trackers import process
from tinyds.tracking.trackers.base import Deadlines

BOTH = ["wandb", "mlflow"]
SECRET = "0123456789abcdef0123456789abcdef01234567"
PROMPT = "<b>the cat"


def cursor(run, tracker):
    return json.loads((run / "trackers" / f"{tracker}.json").read_text())


def logged(run):
    """Each figure of metrics.jsonl as (tag, step, value), sorted."""
    return sorted((tag, row["step"], value) for row in rows(run) for tag, value in row.items() if tag != "step")


def in_wandb(run):
    history = [wandb_values(record.item) for record in wandb_records(run, "history")]
    return sorted((tag, row["step"], value) for row in history for tag, value in row.items() if "/" in tag)


def in_mlflow(client, run):
    run_id = cursor(run, "mlflow")["id"]
    history = [point for tag in client.get_run(run_id).data.metrics for point in client.get_metric_history(run_id, tag)]
    return sorted((point.key, point.step, point.value) for point in history)


def mlflow_client(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


@pytest.fixture
def file_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    return mlflow_client((tmp_path / "store").as_uri())


@pytest.fixture(scope="module")
def tracked(data, tmp_path_factory):
    """A run that is killed in step 6, and goes on from step 4 under ZeRO-2. Also MLflow's default store, beside it."""
    folder = tmp_path_factory.mktemp("tracked")
    run = folder / "seven"
    environment = {"MLFLOW_TRACKING_URI": "", "MLFLOW_TRACKING_PASSWORD": SECRET, "WANDB_API_KEY": SECRET}
    chosen = words(settings(data, run, report_to=BOTH, save_steps=4, sample_prompts=PROMPT))
    kill = faults.Fault("after a step", [6], faults.kill)
    saved = faults.Fault("after loading a batch", [6], faults.waits_for(checkpoint(run, 4)))
    names = {"WANDB_PROJECT": "cats", "MLFLOW_EXPERIMENT_NAME": "cats", "MLFLOW_TAGS": '{"team": "a"}'}
    Job("train", *chosen, faults=[saved, kill], environment=environment | names, folders=[folder]).wait()
    assert rows(run)[-1]["step"] == 5
    wait_until(lambda: all((run / "trackers" / f"{name}.json").exists() for name in BOTH), "the trackers")
    resumed = Job("train", *ENGINES["z2"], *chosen, ranks=2, environment=environment, folders=[folder] * 2).succeed()
    assert "warning" not in resumed.output and "wandb:" not in resumed.output
    return run, mlflow_client(f"sqlite:///{folder}/mlflow.db")


def assert_same_figures(found, run):
    """Step 5 was run twice, so its timings differ, and its other figures do by rounding."""
    assert [(tag, step) for tag, step, _ in found] == [(tag, step) for tag, step, _ in logged(run)]
    for (tag, step, value), (_, _, expected) in zip(found, logged(run), strict=True):
        if step != 5:
            assert value == expected
        elif not tag.startswith("perf/"):
            assert value == approx(expected, rel=1e-4)


def check_wandb(run):
    starts = [(start.run_id, start.project) for start in wandb_records(run, "run")]
    assert set(starts) == {(cursor(run, "wandb")["id"], "cats")}
    assert wandb_records(run, "run")[0].display_name == "seven"
    assert [ending.exit_code for ending in wandb_records(run, "exit")] == [1, 0]
    assert_same_figures(in_wandb(run), run)
    history = [wandb_values(record.item) for record in wandb_records(run, "history")]
    assert [row["_step"] for row in history] == list(range(1, 9))
    assert [row["step"] for row in history if "samples.path" in row] == [4, 8]
    pages = [path.read_text() for path in run.glob("trackers/wandb/offline-run-*/files/media/html/*")]
    assert len(pages) == 2 and all("&lt;b&gt;the cat" in page for page in pages)
    config = {
        key: value for record in wandb_records(run, "config") for key, value in wandb_values(record.update).items()
    }
    assert config["settings"] == yaml.safe_load((run / "config.yaml").read_text())
    assert (config["learning_rate"], config["engine"]) == (0.01, "ZeRO-2")


def check_mlflow(run, client):
    (only,) = client.search_runs([client.get_experiment_by_name("cats").experiment_id])
    assert client.get_experiment_by_name("tinyds") is None
    assert (only.info.run_name, only.info.status, only.data.tags["team"]) == ("seven", "FINISHED", "a")
    assert_same_figures(in_mlflow(client, run), run)
    parameters = only.data.params
    assert (parameters["engine"], parameters["engine.from_step_5"]) == ("one process", "ZeRO-2")
    assert parameters["learning_rate"] == "0.01" and "learning_rate.from_step_5" not in parameters
    files = Path(only.info.artifact_uri.removeprefix("file://"))
    assert (files / "config.yaml").read_text() == (run / "config.yaml").read_text()
    samples = {path.name: path.read_text()[: len(PROMPT)] for path in (files / "samples").iterdir()}
    assert samples == {"step-00000004.txt": PROMPT, "step-00000008.txt": PROMPT}


def test_a_killed_run_goes_on_in_the_same_tracked_run_on_another_engine_and_stores_no_credential(tracked):
    run, client = tracked
    check_wandb(run)
    check_mlflow(run, client)
    assert [path for path in run.parent.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


def test_a_tracker_that_is_added_later_gets_the_earlier_steps_and_a_branch_is_a_new_run(
    data, other_data, tmp_path, file_store
):
    mixture = {"data.path": {str(data): 1, str(other_data): 1}}
    run, branch = tmp_path / "run", tmp_path / "branch"
    tinyds.train(settings(data, run, stop_at_step=4, **mixture))
    tinyds.train(settings(data, run, report_to="mlflow", stop_at_step=6, **mixture))
    start = {"training.resume_from_checkpoint": str(checkpoint(run, 6)), "training.output_dir": str(branch)}
    tinyds.train(start | {"training.run_name": "007"}, config=run / "config.yaml")

    for folder in (run, branch):
        expected = sorted((re.sub(r"(?<=.)(loss|tokens)/", r"\1.", tag), *rest) for tag, *rest in logged(folder))
        assert in_mlflow(file_store, folder) == expected
    found = file_store.search_runs([file_store.get_experiment_by_name("tinyds").experiment_id])
    assert {each.info.run_name: each.info.status for each in found} == {"run": "KILLED", "007": "FINISHED"}


def test_a_finished_run_sends_what_its_tracker_missed(data, finished, file_store):
    assert not tinyds.train(settings(data, finished, report_to="mlflow")).trained
    assert in_mlflow(file_store, finished) == logged(finished)
    assert file_store.get_run(cursor(finished, "mlflow")["id"]).info.status == "FINISHED"


@pytest.mark.slow
def test_steps_that_are_run_again_with_other_settings_are_not_left_as_they_were(data, tmp_path, file_store):
    run = tmp_path / "run"
    tinyds.train(settings(data, run, report_to="mlflow", stop_at_step=4))
    first_id, old = cursor(run, "mlflow")["id"], curve(run, "train/learning_rate")
    shutil.rmtree(checkpoint(run, 4))
    tinyds.train(settings(data, run, report_to="mlflow", stop_at_step=4, learning_rate=0.001))
    rates = [point.value for point in file_store.get_metric_history(first_id, "train/learning_rate")]
    assert sorted(rates) == sorted(old + curve(run, "train/learning_rate")[2:])

    shutil.rmtree(run / "checkpoints")
    tinyds.train(settings(data, run, report_to="mlflow", stop_at_step=4, seed=1, allow="lost-checkpoints"))
    assert cursor(run, "mlflow")["id"] != first_id and in_mlflow(file_store, run) == logged(run)


@pytest.mark.slow
def test_a_store_that_comes_back_gets_the_steps_that_it_missed(data, tmp_path, monkeypatch, capsys):
    obstacle = tmp_path / "disk"
    obstacle.touch()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(obstacle / "store"))

    class Repair(tinyds.Callback):
        def on_evaluation(self, event):
            if event.step == 4:
                wait_until(lambda: "cannot log to mlflow" in capsys.readouterr().err, "the warning")
                obstacle.unlink()

    tinyds.train(settings(data, tmp_path / "run", report_to="mlflow"), callbacks=[Repair()])
    assert in_mlflow(mlflow_client(str(obstacle / "store")), tmp_path / "run") == logged(tmp_path / "run")
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_runs_that_start_together_share_a_new_database(data, tmp_path):
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    folders = [tmp_path / name for name in "abc"]
    jobs = [
        Job("train", *words(settings(data, run, report_to="mlflow")), environment=store, folders=[tmp_path])
        for run in folders
    ]
    assert "warning" not in "".join(job.succeed().output for job in jobs)
    for run in folders:
        assert in_mlflow(mlflow_client(store["MLFLOW_TRACKING_URI"]), run) == logged(run)


def train_with_warnings(cli, data, run, undisturbed):
    """Train with both trackers, which must not change the run. Returns the warnings about MLflow and W&B."""
    status, _, errors = cli("train", *words(settings(data, run, report_to=BOTH)))
    assert status == 0 and curve(run) == approx(curve(undisturbed), rel=1e-5)
    for_mlflow, for_wandb = sorted(errors.splitlines())
    assert for_mlflow.startswith("warning: cannot log to mlflow: ")
    assert for_wandb.startswith("warning: cannot log to wandb: ")
    return for_mlflow, for_wandb


@pytest.fixture
def online(tmp_path, monkeypatch):
    """W&B is online, with a server on loopback, and nobody has logged in."""
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)


def test_a_missing_tracker_is_a_warning_that_names_its_extra(cli, data, tmp_path, undisturbed, monkeypatch):
    for name in BOTH:
        monkeypatch.setitem(sys.modules, name, None)
    for_mlflow, for_wandb = train_with_warnings(cli, data, tmp_path, undisturbed)
    assert "pip install 'tinyds[mlflow]'" in for_mlflow and "pip install 'tinyds[wandb]'" in for_wandb
    assert load_config(overrides={"training.report_to": "all"}).settings.training.report_to == ()


def test_a_refusal_or_no_login_is_one_warning_without_the_password(
    cli, data, tmp_path, undisturbed, monkeypatch, online
):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", SECRET)
    with broken_server((401, f"{SECRET} is unknown to http://me:hunter2@here")) as address:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{address}")
        for_mlflow, for_wandb = train_with_warnings(cli, data, tmp_path / "run", undisturbed)
    assert "401" in for_mlflow and "*** is unknown to http://***@here" in for_mlflow
    assert "wandb login" in for_wandb


def test_a_server_that_never_answers_holds_up_neither_training_nor_its_exit(
    cli, data, tmp_path, undisturbed, monkeypatch, online
):
    monkeypatch.setattr(process, "DEADLINES", Deadlines(call_seconds=1.5))
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    before = set(psutil.Process().children())
    with broken_server() as address:
        for name in ("WANDB_BASE_URL", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, f"http://{address}")
        warnings = train_with_warnings(cli, data, tmp_path / "run", undisturbed)
        assert set(psutil.Process().children()) <= before
    assert all("has not answered for 1.5 seconds" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("wandb", ["wandb"]),
        (["tensorboard", "mlflow", "mlflow"], ["mlflow"]),
        ("mlflow,wandb", BOTH),
        ("all", BOTH),
        *((nothing, []) for nothing in ("none", ["none"], "tensorboard", None, False, [], "")),
    ],
)
def test_report_to_takes_what_trainer_takes(given, meant):
    config = load_config(overrides={"training.report_to": given})
    assert (list(config.settings.training.report_to), config.warnings) == (meant, [])


def test_other_trackers_and_deepspeeds_keys_are_warnings_that_point_to_ours():
    config = load_config(overrides={"training.report_to": ["comet_ml", "wanb", "mlflow"]})
    assert config.settings.training.report_to == ("mlflow",)
    assert "ignoring comet_ml" in config.warnings[0] and "Did you mean wandb?" in config.warnings[1]
    switched_on = {name: {"enabled": True} for name in ("wandb", "tensorboard")}
    warnings = load_config(overrides={"ds_config": {"zero_optimization": {"stage": 2}, **switched_on}}).warnings
    assert len(warnings) == 2 and all("training.report_to" in warning for warning in warnings)


def test_step_lines_and_hparams_show_what_the_run_did_and_all_that_was_set(cli, data, tmp_path):
    chosen = settings(data, tmp_path, max_steps=..., max_tokens=1000, adam_epsilon=1e-6, warmup_steps=0.5)
    chosen |= {"data.mask_documents": True, "model.rms_norm_eps": 1e-4, "model.init_overrides.o_proj": 0}
    _, output, _ = cli("train", *words(chosen))
    shown = re.findall(r"^step \d/3  loss \S+  lr (\S+)  grad norm (\S+)  ", output, re.MULTILINE)
    assert [float(rate) for rate, _ in shown] == approx(curve(tmp_path, "train/learning_rate"), rel=5e-3)
    assert [float(norm) for _, norm in shown] == approx(curve(tmp_path, "train/grad_norm"), abs=1e-3)

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    session = parse_session_start_info_plugin_data(board.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    row = {name: getattr(value, value.WhichOneof("kind")) for name, value in session.hparams.items()}
    expected = {"data.path": str(data), "data.mask_documents": True, "model.rms_norm_eps": 1e-4, "max_tokens": 1000}
    expected |= {"model.init_overrides": '{"o_proj": 0.0}', "adam_epsilon": 1e-6, "warmup_steps": 2, "max_steps": 3}
    assert {name: row[name] for name in expected} == expected and "muon_momentum" not in row
