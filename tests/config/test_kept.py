"""A run that has begun keeps its defaults, whatever has happened to them since."""

import json
import shutil

import pytest
from support.runs import as_the_first_release_saved, checkpoint, curve, settings, words

import tinyds
from tinyds.config import resolve
from tinyds.planning import recipe


@pytest.fixture
def presets(tmp_path, monkeypatch):
    monkeypatch.setattr(resolve, "PRESETS", shutil.copytree(resolve.PRESETS, tmp_path / "presets"))
    with (resolve.PRESETS / "fast.yaml").open("a") as file:
        file.write("  max_steps: 6\n  logging_steps: 1\n  sample_prompts: []\n")
    return resolve.PRESETS


def command(data, out, **more):
    return {"data.path": data, "data.seq_len": 16, "training.output_dir": out} | more


def change_everything(presets, monkeypatch):
    text = (presets / "fast.yaml").read_text()
    for old, new in {
        "depth: 2": "depth: 3",
        "rope_theta: 1000": "rope_theta: 77",
        "global_batch_size: 4": "global_batch_size: 8",
        "learning_rate: 0.01": "learning_rate: 0.1",
        "decay_steps: 0.5": "decay_steps: 0.9",
        "  min_lr_ratio: 0.05": "  warmup_type: log\n  seed: 1",
        "max_steps: 6": "max_tokens: 100",
    }.items():
        assert old in text
        text = text.replace(old, new)
    (presets / "fast.yaml").write_text(text)
    monkeypatch.setattr(recipe, "_SMALL_WIDTH", 8)
    monkeypatch.setitem(resolve._DEFAULTS, "data.mask_documents", True)


def test_the_same_command_goes_on_along_the_same_curve(presets, data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    tinyds.train(command(data, tmp_path / "calm"), config="fast")
    tinyds.train(command(data, run, **{"training.stop_at_step": 2}), config="fast")
    change_everything(presets, monkeypatch)
    tinyds.train(command(data, run, **{"training.stop_at_step": 3}), config="fast")
    tinyds.train({"training.stop_at_step": 4}, config=run / "config.yaml")
    assert tinyds.train(command(data, run), config="fast").finished
    for tag in ("train/loss", "train/learning_rate"):
        assert curve(run, tag) == curve(tmp_path / "calm", tag)


def test_what_the_command_states_wins_and_another_model_is_still_refused(presets, data, tmp_path, cli):
    run = tmp_path / "run"
    tinyds.train(command(data, run, **{"training.stop_at_step": 1}), config="fast")
    typed = words(command(str(data), str(run)))
    for other in (["--config", "fast", "model.depth=1"], ["--config", "llama-15m"], []):
        status, _, errors = cli("train", *other, *typed)
        assert status == 2 and "cannot resume" in errors
    stated = {"training.learning_rate": 0.003, "training.max_tokens": 10 * 64, "training.stop_at_step": 2}
    tinyds.train(command(data, run, **stated), config="fast")
    recorded = json.loads((checkpoint(run, 2) / "trainer_state.json").read_text())["settings"]
    assert [recorded[f"training.{name}"] for name in ("learning_rate", "max_steps", "decay_steps")] == [0.003, 10, 5]


def planned(cli, *arguments):
    status, output, errors = cli("plan", "--json", *arguments)
    assert status == 0 and "would stop" not in errors, errors
    return {key.partition(".")[2]: setting["value"] for key, setting in json.loads(output)["settings"].items()}


def test_a_ds_config_that_is_added_or_dropped_brings_and_takes_deepspeeds_defaults(data, tmp_path, cli):
    adam = tmp_path / "adam.json"
    adam.write_text(json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}))
    for begun_with, now, expected in ((None, ["--ds_config", adam], (0, 0.999)), (adam, [], (0.1, 0.95))):
        chosen = settings(data, tmp_path / str(expected), stop_at_step=1, engine="single")
        tinyds.train(chosen, ds_config=begun_with)
        values = planned(cli, *now, *words(chosen))
        assert (values["weight_decay"], values["adam_beta2"], values["lr_scheduler_type"]) == (*expected, "cosine")


def test_a_resume_without_the_preset_does_not_cost_the_run_the_presets_values(data, stock_model, tmp_path, cli):
    chosen = settings(data, tmp_path, {"model.pretrained": stock_model}, learning_rate=...)
    tinyds.train(chosen | {"training.stop_at_step": 1}, config="chat")
    tinyds.train(chosen | {"training.stop_at_step": 2})
    values = planned(cli, "--config", "chat", *words(chosen))
    assert (values["learning_rate"], values["weight_decay"], values["min_lr_ratio"]) == (4e-3, 0, 0.1)


@pytest.mark.parametrize("more", [["training.optim=adamw"], ["--config", "chat"], ["model.depth=4"]])
def test_a_released_fast_run_keeps_its_values_whatever_else_its_command_has(more, data, tmp_path, cli):
    typed = ["--config", "fast", *more, *words(command(str(data), str(tmp_path))), "training.sample_prompts=[]"]
    then = ["model.final_logit_softcapping=15", "model.rope_theta=1000", "training.adam_epsilon=1e-8"]
    assert cli("train", *typed, *then, "training.stop_at_step=1")[0] == 0
    as_the_first_release_saved(checkpoint(tmp_path, 1))
    values = planned(cli, *typed)
    assert (values["final_logit_softcapping"], values["rope_theta"], values["adam_epsilon"]) == (15, 1000, 1e-8)


@pytest.mark.slow
def test_a_sweep_goes_on_with_the_decay_that_its_preset_had(presets, data, tmp_path, cli):
    shared = {key: value for key, value in command(str(data), "").items() if key != "training.output_dir"}
    sweep = ["sweep", "--config=fast", "--jobs=1", f"--out={tmp_path}/sweep", *words(shared), "--grid"]
    assert cli(*sweep, "training.max_steps=4,10")[0] == 0
    longer = tmp_path / "sweep/max_steps=10"
    rates = curve(longer, "train/learning_rate")
    shutil.rmtree(longer)
    (presets / "fast.yaml").write_text((presets / "fast.yaml").read_text().replace("steps: 0.5", "steps: 0.9"))
    assert cli(*sweep, "training.max_steps=4,10")[0] == 0
    assert curve(longer, "train/learning_rate") == rates
    assert "Nothing to train" in cli(*sweep, "training.max_steps=4,10")[1]
    status, _, errors = cli(*sweep, "training.max_steps=4,10,12")
    assert status == 2 and "decay_steps" in errors and "incomparable-trials" in errors
