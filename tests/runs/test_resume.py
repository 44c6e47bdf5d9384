"""Any checkpoint resumes anywhere, and only into the run that it belongs to."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx
from support import reference
from support.cases import slow
from support.runs import TINY_MODEL, assert_each_step_once, checkpoint, curve, saved_steps, settings, start
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinyds

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("optim", "relay"),
    [
        (
            "adamw",
            [
                ("z2", 2),
                ("fsdp", 3),
                ("z3", 2),
                ("single", 1),
                ("z1", 3),
                ("z3_offload", 3),
                ("ddp", 2),
                ("z2_offload", 1),
            ],
        ),
        *slow(("muon", [("z3", 2), ("z2", 3), ("fsdp", 2), ("single", 1)])),
    ],
)
def test_resume_on_another_engine_continues_the_curve(optim, relay, data, tmp_path):
    alone, run = tmp_path / "alone", tmp_path / "relay"
    start(data, alone, optim=optim).succeed()
    for leg, (engine, ranks) in enumerate(relay, 1):
        pause = leg * 8 // len(relay)
        start(
            data, run, engine, ranks, optim=optim, stop_at_step=pause, per_device_train_batch_size=1 + leg % 2
        ).succeed()
        assert saved_steps(run)[-1] == pause
    for tag in ("train/loss", "train/grad_norm", "eval/loss"):
        assert curve(run, tag) == approx(curve(alone, tag), abs=1e-4)
    assert_each_step_once(run, 8)
    seconds = curve(run, "perf/train_seconds")
    assert seconds == sorted(seconds)


@pytest.mark.parametrize("engine", ["fsdp", "z2", *slow("single", "ddp", "z1", "z3")])
def test_resume_is_bit_identical_with_dropout_in_bf16_across_an_epoch(engine, data, tmp_path):
    gpt2 = {"model.model_type": "gpt2", "model.n_embd": 16, "model.n_layer": 1, "model.n_head": 2}
    common = {"model": gpt2, "precision": "bf16", "max_steps": ..., "num_train_epochs": 1.5, "save_steps": 0}
    common |= {"global_batch_size": 48, "per_device_train_batch_size": 12}
    whole = start(data, tmp_path / "whole", engine, **common).succeed()
    start(data, tmp_path / "paused", engine, stop_at_step=3, **common).succeed()
    start(data, tmp_path / "paused", engine, **common).succeed()
    assert json.loads((tmp_path / "whole/train_results.json").read_text())["epochs"] > 1.2, whole.output
    for tag in ("train/loss", "train/grad_norm", "eval/loss"):
        assert curve(tmp_path / "paused", tag) == curve(tmp_path / "whole", tag)


def test_a_derived_global_batch_is_kept(data, undisturbed, tmp_path):
    derived = {"global_batch_size": ..., "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    start(data, tmp_path, "fsdp", 2, stop_at_step=3, **derived).succeed()
    start(data, tmp_path, "ddp", 5, **derived).fail(2, "global batch of 12", "4 or 6 ranks")
    start(data, tmp_path, **derived).succeed()
    assert curve(tmp_path) == approx(curve(undisturbed), abs=1e-4)


def test_every_checkpoint_opens_in_transformers(data, tmp_path):
    start(data, tmp_path, "z3", stop_at_step=4).succeed()
    model = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, 4))
    assert curve(tmp_path, "eval/loss") == approx(
        [reference.split_loss(model, reference.tokens_of(data, "validation"), 32)]
    )
    assert len(AutoTokenizer.from_pretrained(checkpoint(tmp_path, 4))) == model.config.vocab_size
    shares = [path.stat().st_size for path in checkpoint(tmp_path, 4).glob("optimizer-*")]
    assert len(shares) == 2 and max(shares) < 1.1 * min(shares)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.num_hidden_layers": 3}, "model.num_hidden_layers was 2, and is now 3"),
        ({"model.rope_theta": 500}, "model.rope_parameters"),
        ({"model.model_type": "olmo2"}, r": model.model_type was llama, and is now olmo2\. .*--config .*config\.yaml"),
        ({"model.tied_layers": {1: 0}}, "model.tied_layers"),
        ({"data.seq_len": 16}, "data.seq_len was 32"),
        ({"seed": 1}, "training.seed was 42"),
        ({"optim": "muon"}, "training.optim was adamw"),
        ({"global_batch_size": 8}, "training.global_batch_size was 12"),
    ],
)
def test_another_model_or_order_is_refused(change, named, data, finished):
    with pytest.raises(tinyds.UserError, match=named):
        tinyds.train(settings(data, finished, max_steps=10, **change))


def test_data_is_known_by_its_content(data, other_data, finished, tmp_path):
    with pytest.raises(tinyds.UserError, match="the data has other content"):
        tinyds.train(settings(other_data, finished, max_steps=10))
    assert tinyds.train(settings(shutil.copytree(data, tmp_path / "moved"), finished, max_steps=10)).step == 10


def test_a_new_rate_and_a_longer_run_are_honoured_and_reported(data, finished):
    (finished / "final/notes.txt").write_text("mine")
    job = start(data, finished, "fsdp", max_steps=10, learning_rate=0.02, lr_scheduler_type="constant").succeed()
    assert "training.max_steps was 8, and is now 10" in job.output
    assert "training.learning_rate was 0.01, and is now 0.02" in job.output
    assert curve(finished, "train/learning_rate")[8:] == [0.02, 0.02]
    final = AutoModelForCausalLM.from_pretrained(finished / "final")
    assert reference.split_loss(final, reference.tokens_of(data, "validation"), 32) == approx(
        curve(finished, "eval/loss")[-1]
    )
    assert (finished / "final/notes.txt").read_text() == "mine"


def test_a_run_resumes_after_its_pretrained_model_is_gone(data, stock_model, tmp_path):
    model = {"model.pretrained": shutil.copytree(stock_model, tmp_path / "parent")}
    tinyds.train(settings(data, tmp_path / "calm", model=model))
    tinyds.train(settings(data, tmp_path / "run", model=model, stop_at_step=3))
    shutil.rmtree(tmp_path / "parent")
    tinyds.train(settings(data, tmp_path / "run", model=model))
    assert curve(tmp_path / "run") == curve(tmp_path / "calm")
    assert (tmp_path / "run/final/config.json").read_text() == (tmp_path / "calm/final/config.json").read_text()


def test_rerunning_a_finished_run_changes_nothing(data, finished):
    def contents():
        return {path: path.read_bytes() for path in finished.rglob("*") if path.is_file() and path.name[0] != "."}

    before = contents()
    job = start(data, finished, "z2").succeed()
    assert job.output.count("already finished") == 1 and "training.output_dir=" in job.output
    assert "had no effect" in job.output and "training.engine was single, and is now zero" in job.output
    assert contents() == before
    shutil.rmtree(finished / "checkpoints")
    assert tinyds.train(settings(data, finished)).finished
    with pytest.raises(tinyds.UserError, match="no checkpoint to go on from"):
        tinyds.train(settings(data, finished, max_steps=9))


def test_a_paused_run_stays_paused_until_stop_at_step_is_lifted(data, tmp_path):
    for _ in range(2):
        result = tinyds.train(settings(data, tmp_path, stop_at_step=3))
        assert (result.step, result.finished, result.model) == (3, False, checkpoint(tmp_path, 3))
    assert tinyds.train(config=tmp_path / "config.yaml").finished


def test_an_earlier_checkpoint_branches_into_a_new_folder(data, finished, tmp_path):
    branch = {"resume_from_checkpoint": checkpoint(finished, 4)}
    with pytest.raises(tinyds.UserError, match=r"choose a new training\.output_dir"):
        tinyds.train(settings(data, finished, **branch))
    tinyds.train(settings(data, tmp_path / "branch", stop_at_step=6, **branch))
    tinyds.train(settings(data, tmp_path / "branch", **branch))
    assert curve(tmp_path / "branch") == approx(curve(finished)[4:], abs=1e-5)


def test_a_mixture_resumes_exactly_and_reports_each_source(data, other_data, tmp_path):
    mixture = {str(data): 3, str(other_data): 1}
    tinyds.train(settings(mixture, tmp_path / "whole"))
    tinyds.train(settings(mixture, tmp_path / "paused", stop_at_step=3))
    with pytest.raises(tinyds.UserError, match="other weights"):
        tinyds.train(settings(mixture | {str(data): 1}, tmp_path / "paused"))
    model = AutoModelForCausalLM.from_pretrained(tinyds.train(settings(mixture, tmp_path / "paused")).model)
    assert curve(tmp_path / "paused") == curve(tmp_path / "whole")
    for folder in (data, other_data):
        expected = reference.split_loss(model, reference.tokens_of(folder, "validation"), 32)
        assert curve(tmp_path / "paused", f"eval/loss/{folder.name}")[-1] == approx(expected)


@pytest.mark.parametrize("version", [1])
def test_what_an_earlier_release_stored_still_resumes(version, tmp_path, monkeypatch):
    """The example was paused on two ranks; expected.json is the curve of the same run, left to finish."""
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{version}", tmp_path / "example"))
    tinyds.train({"training.engine": "single", "training.per_device_train_batch_size": 4}, config="run/config.yaml")
    assert curve(Path("run")) == approx(json.loads(Path("expected.json").read_text()), abs=1e-4)


def test_a_newer_format_is_refused_and_left_alone(data, finished, tmp_path):
    newer_data = shutil.copytree(data, tmp_path / "data")
    for path in (newer_data / "manifest.json", checkpoint(finished, 8) / "trainer_state.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    for chosen in (settings(newer_data, tmp_path / "run"), settings(data, finished, model=TINY_MODEL)):
        with pytest.raises(tinyds.UserError, match=r"format 99.*Upgrade tinyds"):
            tinyds.train(chosen)
    assert saved_steps(finished) == [2, 4, 6, 8]
