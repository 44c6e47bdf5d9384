"""A run that has begun keeps its defaults, whatever has happened to them since."""

import json
import shutil

import pytest
from support.runs import checkpoint, curve, words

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
        "decay_steps: 0.3": "decay_steps: 0.9",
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
    settings = json.loads((checkpoint(run, 2) / "trainer_state.json").read_text())["settings"]
    assert [settings[f"training.{name}"] for name in ("learning_rate", "max_steps", "decay_steps")] == [0.003, 10, 3]
