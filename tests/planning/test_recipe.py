"""The fast preset scales from seconds of training to nanochat's published settings."""

import json

import pytest
from support.runs import as_the_first_release_saved, checkpoint, curve, words
from transformers import GPT2Config, GPT2LMHeadModel

import tinyds
from tinyds.config.layer import parse_overrides
from tinyds.config.resolve import PRESETS, load_config
from tinyds.planning import recipe


@pytest.fixture
def planned(data, tmp_path, cli):
    def plan(*overrides):
        output = cli(
            "plan", "--json", "--config", "fast", f"data.path={data}", f"training.output_dir={tmp_path}", *overrides
        )
        values = {key: setting["value"] for key, setting in json.loads(output[1])["settings"].items()}
        values = {key.removeprefix("training."): value for key, value in values.items()}
        return values | {"batch_tokens": values["global_batch_size"] * values["data.seq_len"]}

    return plan


def test_at_depth_12_the_recipe_is_nanochats_and_past_it_follows_its_rules(planned):
    published = planned("model.depth=12", "training.max_tokens=1.32e9", "data.seq_len=1024")
    expected = {"batch_tokens": 524_288, "weight_decay": 0.28, "muon_momentum": 0.95, "adam_beta1": 0.8}
    assert {name: published[name] for name in expected} == expected and published["embedding_weight_decay"] == 0
    # Ours multiplies Muon's update by a fifth of the root of the width.
    muon_rate = published["learning_rate"] * published["matrix_lr_multiplier"] * 0.2 * 768**0.5
    assert muon_rate == pytest.approx(0.02, rel=0.02)

    growth = 4 ** (1 / 0.383)  # which makes the batch four times as large
    longer = planned("model.depth=12", f"training.max_tokens={round(1.32e9 * growth)}", "data.seq_len=1024")
    assert longer["batch_tokens"] == 4 * 524_288
    assert longer["learning_rate"] == pytest.approx(2 * published["learning_rate"], rel=0.01)
    assert longer["weight_decay"] == pytest.approx(0.28 * 2 / growth, rel=0.01)


def shape_of(plan):
    return plan["data.seq_len"], plan["model.rope_theta"], plan["model.num_attention_heads"], plan["warmup_steps"]


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        (["model.depth=2"], (256, 1_000, 2, 0)),
        (["model.depth=4"], (512, 5_000, 4, 10)),
        (["model.depth=12"], (2048, 100_000, 6, 40)),  # nanochat's
        (["model.depth=13"], (2048, 100_000, 13, 40)),  # whose width heads of 128 do not divide
        (["model.depth=12", "training.max_steps=10"], (2048, 100_000, 6, 5)),
        (["model.depth=12", "model.max_position_embeddings=512"], (512, 100_000, 6, 40)),
        (["model.depth=12", "data.seq_len=64", "model.rope_theta=7", "training.warmup_steps=1"], (64, 7, 6, 1)),
        (["model.depth=12", "model.num_attention_heads=3"], (2048, 100_000, 3, 40)),
    ],
)
def test_the_context_the_rope_base_the_heads_and_the_warm_up_follow_the_depth(overrides, shape, planned):
    assert shape_of(planned("training.max_steps=1000", *overrides)) == shape


def test_a_deep_run_keeps_the_shape_that_it_began_with(planned, data, tmp_path, monkeypatch):
    command = ["model.depth=8", "model.num_hidden_layers=1", "training.max_steps=100", "training.global_batch_size=1"]
    with monkeypatch.context() as before_the_rule:
        before_the_rule.setattr(recipe, "_SCALES", ())
        paused = {"data.path": data, "training.output_dir": tmp_path, "training.stop_at_step": 1}
        tinyds.train(paused | parse_overrides(command), config="fast")
    assert shape_of(planned(*command)) == (256, 1_000, 8, 0)
    assert shape_of(planned(*command, f"training.output_dir={tmp_path}/new")) == (1024, 20_000, 4, 20)


def test_a_short_run_has_the_presets_own_values_and_stated_ones_are_left_alone(planned):
    short = planned("training.max_tokens=2e5")
    assert (short["batch_tokens"], short["weight_decay"], short["muon_momentum"]) == (1024, 0, 0.8)
    assert planned("model.depth=6", "training.max_steps=10")["batch_tokens"] == 1024  # which the data can fill
    stated = {"global_batch_size": 6, "learning_rate": 0.5, "weight_decay": 0.1}
    mine = planned("training.max_tokens=1e9", *(f"training.{word}" for word in words(stated)))
    assert {name: mine[name] for name in stated} == stated and mine["embedding_weight_decay"] is None


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_keeps_the_values_that_the_recipe_gave_it(is_released, data, tmp_path):
    command = {"data.path": data, "data.seq_len": 32, "training.output_dir": tmp_path, "training.sample_prompts": []}
    command |= {"model.depth": 1, "training.max_tokens": 3e7, "training.logging_steps": 1}
    then = {
        "learning_rate": 0.0141,
        "global_batch_size": 2,
        "muon_momentum": 0.8,
        "weight_decay": 0,
        "adam_epsilon": 1e-8,
    }
    tinyds.train(command | {"training": then if is_released else {}, "training.stop_at_step": 1}, config="fast")
    folder = checkpoint(tmp_path, 1)
    state = json.loads((folder / "trainer_state.json").read_text())
    if is_released:
        as_the_first_release_saved(folder)

    tinyds.train(command | {"training.max_tokens": 3e9, "training.stop_at_step": 2}, config="fast")
    now = json.loads((checkpoint(tmp_path, 2) / "trainer_state.json").read_text())["settings"]
    assert all(now[f"training.{name}"] == state["settings"][f"training.{name}"] for name in then)
    assert len(set(curve(tmp_path, "train/learning_rate"))) == 1


def settings_of(cli, *arguments):
    return {
        key: setting["value"] for key, setting in json.loads(cli("plan", "--json", *arguments)[1])["settings"].items()
    }


def test_a_copy_of_the_preset_trains_as_the_preset_does_but_for_its_edits(data, tmp_path, cli):
    (tmp_path / "mine.yaml").write_text((PRESETS / "fast.yaml").read_text().replace("depth: 2", "depth: 4"))
    common = [f"data.path={data}", "training.max_tokens=1e8"]
    copied = settings_of(cli, "--config", tmp_path / "mine.yaml", *common)
    assert copied == settings_of(cli, "--config", "fast", "model.depth=4", *common)
    assert copied["training.global_batch_size"] > 4 and copied["model.max_position_embeddings"] == 512


def test_a_copy_of_a_preset_with_another_architecture_keeps_the_fields_that_it_lists(tmp_path):
    (tmp_path / "mine.yaml").write_text((PRESETS / "llama-15m.yaml").read_text().replace("type: llama", "type: qwen3"))
    ours, theirs = (load_config([name]).settings.model for name in (tmp_path / "mine.yaml", "llama-15m"))
    assert ours.model_type == "qwen3" and ours.model_extra == theirs.model_extra


def test_the_record_of_a_run_from_scratch_does_not_set_the_rate_for_tuning_it(undisturbed, tmp_path, cli):
    arguments = ["--config", undisturbed / "config.yaml", f"training.output_dir={tmp_path}"]
    assert settings_of(cli, *arguments, f"model.pretrained={undisturbed}")["training.learning_rate"] == 6e-4


def test_any_spelling_of_the_rope_base_wins_over_the_presets(planned):
    assert "model.rope_theta" not in planned("model.depth=4", "model.rope_parameters.rope_theta=77")


@pytest.mark.parametrize("preset", [[], ["--config", "fast"], ["--config", "archai"]])
def test_a_pretrained_model_gets_a_rate_for_tuning_under_any_preset(preset, data, tmp_path, cli):
    shape = {"n_embd": 768, "n_layer": 1, "n_head": 1, "n_inner": 8, "n_positions": 256, "vocab_size": 301}
    GPT2LMHeadModel(GPT2Config(**shape)).save_pretrained(tmp_path)
    arguments = [*preset, f"data.path={data}", f"model.pretrained={tmp_path}"]
    chosen = settings_of(cli, *arguments)
    assert (chosen["training.learning_rate"], chosen["training.embedding_lr_multiplier"]) == (1e-4, 1)
    assert settings_of(cli, *arguments, "training.learning_rate=0.01")["training.learning_rate"] == 0.01
