"""Layers, Trainer's keys, files as people save them, and batch arithmetic."""

import dataclasses
import json

import pytest
from support import runs

import tinyds
from tinyds import UserError
from tinyds.config import trainer_keys
from tinyds.config.batch import Batch, count_steps, split_batch, token_budget
from tinyds.config.layer import parse_overrides
from tinyds.config.resolve import load_config
from tinyds.config.schema import TrainingSettings

YAML = "model:\n  hidden_size: 64\ntraining:\n  learning_rate: 6e-4\n  output_dir: runs/é\n"


def loaded(*typed, configs=(), ds_config=None):
    return load_config(configs, ds_config, parse_overrides(typed))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def test_each_layer_overrides_those_below(write):
    ds = write("ds.json", {"gradient_clipping": 0.3, "train_batch_size": 6, "fp16": {"enabled": True}})
    mine = write("mine.yaml", "training: {warmup_steps: 7, seed: 1}")
    config = loaded("training.seed=2", "training.precision=auto", configs=[mine, "archai"], ds_config=ds)
    expected = {
        "adam_epsilon": (1e-8, "default"),
        "learning_rate": (6e-4, "preset archai"),
        "global_batch_size": (6, str(ds)),
        "warmup_steps": (7, str(mine)),
        "seed": (2, "the command line"),
        "precision": ("auto", "the command line"),
    }
    training = config.settings.training
    assert {key: (getattr(training, key), config.origin(f"training.{key}")) for key in expected} == expected
    assert config.warnings == [f"{ds} overrides training.global_batch_size (64 in preset archai)."]


def test_alternatives_replace_each_other():
    settings = loaded("training.max_tokens=1e6", "training.gradient_accumulation_steps=2", configs=["archai"]).settings
    assert (settings.training.max_steps, settings.training.max_tokens) == (None, 10**6)
    assert settings.training.global_batch_size is None
    assert loaded("model.model_type=gpt2").settings.model.model_extra == {}
    assert loaded("model.pretrained=x", configs=["fast"]).settings.model.init_overrides == {}
    assert loaded("model.model_type=llama").settings.model.model_extra["hidden_size"] == 128
    assert loaded("model.activation_function=relu", configs=["gpt2-124m"]).settings.model.activation is None


def test_the_depth_sets_the_shape_that_the_user_left_alone():
    small, large = (loaded(f"model.depth={depth}", configs=["fast"]).settings for depth in (2, 8))
    assert large.model.model_extra["hidden_size"] == 4 * small.model.model_extra["hidden_size"]
    mine = loaded("model.depth=8", "model.hidden_size=8", configs=["fast"]).settings
    assert mine.model.model_extra["hidden_size"] == 8


def test_a_scaling_rule_belongs_to_its_preset():
    deeper = loaded("model.depth=32", configs=["tinyllama-1.1b"]).settings
    assert (deeper.training.global_batch_size, deeper.training.learning_rate) == (1024, 4e-4)
    assert deeper.model.model_extra["num_hidden_layers"] == 32
    assert loaded("model.depth=8").settings.training.global_batch_size == 4


def test_a_run_whose_preset_was_scaled_resumes_with_its_rate_and_batch(data, tmp_path):
    left_to_the_preset = {"global_batch_size": ..., "learning_rate": ...}
    command = runs.settings(data, tmp_path, model={"model.depth": 1}, max_steps=3, **left_to_the_preset)
    command |= {"model.num_attention_heads": 2, "training.lr_scheduler_type": "constant"}
    as_first_scaled = {"training.learning_rate": 0.00141, "training.global_batch_size": 16}  # from 0.001 and 32
    tinyds.train(command | as_first_scaled | {"training.stop_at_step": 1}, config="llama-15m")
    runs.as_the_first_release_saved(runs.checkpoint(tmp_path, 1))
    tinyds.train(command | {"training.stop_at_step": 2}, config="llama-15m")
    assert tinyds.train(command, config="llama-15m").finished
    assert runs.curve(tmp_path, "train/learning_rate") == [0.00141] * 3
    assert runs.curve(tmp_path, "train/tokens_seen")[-1] == 3 * 16 * 32


def test_another_depth_replaces_the_shape_in_a_file(write):
    saved = write("config.yaml", "model: {depth: 2, hidden_size: 96}")
    for depth, width in ((2, 96), (4, 256)):
        assert loaded(f"model.depth={depth}", configs=[saved]).settings.model.model_extra["hidden_size"] == width


@pytest.mark.parametrize(
    "saved",
    [
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.encode("utf-16-le"),
        YAML.replace("\n", "\r\n\r\n"),
        '// mine\n{"model": {"hidden_size": 64,}, "training": {"learning_rate": 6e-4, "output_dir": "runs/é"}}',
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(saved, write):
    name = "My config [1].JSON" if isinstance(saved, str) and "{" in saved else "My config [1].YAML"
    settings = loaded(configs=[write(name, saved)]).settings
    assert settings == loaded(configs=[write("clean.yaml", YAML)]).settings
    assert settings.training.learning_rate == 6e-4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("training:\n\tseed: 1", "line 2.*spaces, not tabs"),
        ("training: {seed: 1}\ntraining: {optim: muon}", "training is given twice"),
        (YAML.encode("latin-1"), "line 5.*UTF-8"),
        ("- a list", "holds a list"),
        ("trainig: {seed: 1}", "Did you mean training"),
        ("training: 3", "is a section"),
        ("a: &a [*a]", "expands to more than"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("#" * 1_000_001, "too large"),
        ("\n", "is empty"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_named_with_its_cause(content, message, write):
    with pytest.raises(UserError, match=rf"mine\.yaml.*{message}"):
        loaded(configs=[write("mine.yaml", content)])


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("training.lerning_rate=1", "Did you mean training.learning_rate"),
        ("training.lr=1", "Did you mean training.learning_rate"),
        ("max_steps=1", "Did you mean training.max_steps"),
        ("training.seq_len=1", "Did you mean data.seq_len"),
        ("training.max_steps=many", "training.max_steps cannot be many"),
        ("training.max_steps=true", "should be a number"),
        ("training.learning_rate=.nan", "finite"),
        ("training.save_steps=2.5", "whole number"),
        ("training.optim=sgd", "'adamw' or 'muon'"),
        ("training.label_smoothing_factor=0.1", "TrainingArguments key that tinyds does not implement"),
        ("mine.yaml", "--config FILE"),
    ],
)
def test_a_wrong_setting_is_named(typed, message):
    with pytest.raises(UserError, match=message):
        loaded(typed)


def test_typed_text_stays_text():
    training = loaded("training.output_dir=007", "training.sample_prompts=Q: #1, 'why'").settings.training
    assert (training.output_dir, training.sample_prompts) == ("007", ("Q: #1, 'why'",))


def test_a_file_written_for_trainer_runs_as_it_is(write):
    content = """
        training: {bf16: true, fp16: false, warmup_ratio: 0.1, evaluation_strategy: no, optim: adamw_torch_fused,
                   max_steps: -1, num_train_epochs: 3, report_to: none, label_smoothing_factor: 0.0}
    """
    config = loaded(configs=[write("trainer.yaml", content)])
    expected = TrainingSettings(
        precision="bf16", warmup_steps=0.1, eval_steps=0, num_train_epochs=3, global_batch_size=4
    )
    assert config.settings.training == expected
    assert len(config.warnings) == 1 and "TrainingArguments" in config.warnings[0] and "smoothing" in config.warnings[0]


def test_every_key_of_training_arguments_is_accounted_for():
    from transformers import TrainingArguments

    for field in dataclasses.fields(TrainingArguments):
        translated, _ = trainer_keys.translate_trainer_keys({f"training.{field.name}": field.name == "do_train"}, "")
        assert {key.removeprefix("training.") for key in translated} <= TrainingSettings.model_fields.keys()


@pytest.mark.parametrize(
    ("typed", "ranks", "expected"),
    [
        ([], 1, Batch(4, 1, 1)),
        ([], 3, Batch(2, 1, 3)),
        (["global_batch_size=60"], 2, Batch(6, 5, 2)),
        (["global_batch_size=60", "gradient_accumulation_steps=3"], 2, Batch(10, 3, 2)),
        (["per_device_train_batch_size=5"], 3, Batch(5, 1, 3)),
        (["global_batch_size=16"], 3, "cannot be split over 3 ranks. Use 15 or 18, or run on 2 or 4 ranks"),
        (["global_batch_size=16", "per_device_train_batch_size=3"], 2, "Set it to 2 or 4"),
        (["global_batch_size=16", "per_device_train_batch_size=2", "gradient_accumulation_steps=2"], 2, "which is 8"),
    ],
)
def test_what_is_not_given_of_the_batch_is_derived(typed, ranks, expected):
    config = loaded(*(f"training.{each}" for each in typed))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            split_batch(config, ranks, 1024)
    else:
        assert split_batch(config, ranks, 1024) == expected


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({"max_tokens": 81}, 3),
        ({"num_train_epochs": 0.57}, 57),
        ({}, 100),
        ({"tokens_per_parameter": 1.1}, 11),
        ({"tokens_per_parameter": 1.11}, 12),
        ({"max_flops": 4e5}, 5),
        ({"max_flops": 3.99e5}, 4),
    ],
)
def test_a_length_becomes_whole_steps(length, steps):
    training = TrainingSettings(**length)
    budget = token_budget(training, data_tokens=4000, parameters=400, flops_per_token=2000)
    assert count_steps(training, budget, tokens_per_step=40) == steps
