"""A value means what was typed: on the command line, in a file, from Python, and through make."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.jobs import ROOT

from tinyds import UserError
from tinyds.config.layer import parse_overrides
from tinyds.config.reading import parse_yaml, read_mapping, to_yaml
from tinyds.config.resolve import load_config

PATH_KEYS = [
    "model.config",
    "model.pretrained",
    "model.tokenizer_name",
    "data.path",
    "training.output_dir",
    "training.resume_from_checkpoint",
]
LOOK_LIKE_OTHER_TYPES = ["007", "089", "1.10", "12:30", "1e3", "0x1F", "1_000", "2024-01-31", ".inf"]


@pytest.fixture(params=["command line", "section", "dotted key"])
def typed(request, tmp_path):
    """Gives a setting its text in each of the ways to type it, and returns the value that it gets."""

    def load(key, text):
        section, name = key.split(".")
        if request.param == "command line":
            return load_config(overrides=parse_overrides([f"{key}={text}"])).settings.flat()[key]
        yaml = f"{section}:\n  {name}: {text}" if request.param == "section" else f"{key}: {text}"
        (tmp_path / "mine.yaml").write_text(yaml, encoding="utf-8")
        return load_config([tmp_path / "mine.yaml"]).settings.flat()[key]

    return load


def test_text_stays_as_typed(typed):
    for text in LOOK_LIKE_OTHER_TYPES:
        assert [typed(key, text) for key in PATH_KEYS] == [text] * len(PATH_KEYS)
    prompts = [*LOOK_LIKE_OTHER_TYPES, "yes", "True", "null", "5\N{NO-BREAK SPACE}km"]
    assert typed("training.sample_prompts", f"[{', '.join(prompts)}]") == prompts
    assert typed("training.sample_prompts", "no") == ["no"]
    assert typed("data.path", "{007: 1, 1.10: 010}") == {"007": 1, "1.10": 10}


def test_numbers_are_decimal_and_may_be_in_quotes(typed):
    for text in ("0100", "100", "1e2", "1_00", '"100"', '"0100"', '"1e2"', "'100.0'"):
        assert [typed(f"training.{name}", text) for name in ("max_steps", "max_tokens", "save_steps")] == [100] * 3
    assert typed("training.seed", "089") == 89
    assert typed("training.profile_steps", '["1e1", 012]') == [10, 12]
    with pytest.raises(UserError, match="max_steps cannot be 12:30"):
        typed("training.max_steps", "12:30")


def test_a_field_of_the_models_config_is_handed_over_unharmed(typed):
    values = [typed("model.some_field", text) for text in ("15.0", "15", "0100", '"64"', "50e3")]
    assert json.dumps(values) == '[15.0, 15, 100, "64", 50000.0]'


def test_a_bare_yes_or_no_is_a_switch_and_a_date_is_text(typed):
    values = [typed("model.some_field", text) for text in ("no", "Yes", "off", "'no'", "2024-01-31")]
    assert values == [False, True, False, "no", "2024-01-31"]


def test_a_key_is_given_once_even_beside_a_merge_and_numbers_are_decimal_in_any_version():
    with pytest.raises(ValueError, match="b is given twice"):
        parse_yaml("x:\n  <<: {a: 5}\n  b: 1\n  b: 2")
    assert parse_yaml("%YAML 1.1\n---\n<<: {a: 5, b: 1}\na: 0100\n_note: 1\n_note: 1") == {"a": 100, "b": 1, "_note": 1}


def test_trainers_keys_take_numbers_and_switches_as_strings():
    given = {"warmup_ratio": "0.1", "max_steps": "-1", "bf16": "true", "label_smoothing_factor": "0.0"}
    training = load_config(overrides={"training": given}).settings.training
    assert (training.warmup_steps, training.max_steps, training.precision) == (0.1, None, "bf16")
    for word in ("true", "False", "null", ""):
        overrides = parse_overrides([f"training.resume_from_checkpoint={word}"])
        assert load_config(overrides=overrides).settings.training.resume_from_checkpoint is None


def test_what_is_written_as_yaml_reads_back_the_same():
    values = [*LOOK_LIKE_OTHER_TYPES, "yes", 15.0, 1e-8, 100]
    assert json.dumps(parse_yaml(to_yaml(values))) == json.dumps(values)


@pytest.mark.parametrize("comment", ["", "// with a comment, it is not strict JSON\n"])
def test_json_keeps_its_floats(comment, tmp_path):
    (tmp_path / "config.json").write_text(comment + '{"cap": 15.0, "layers": 2, "rope": {"factors": [1.0, 5e5]}}')
    content = read_mapping(tmp_path / "config.json")
    assert json.dumps(content) == '{"cap": 15.0, "layers": 2, "rope": {"factors": [1.0, 500000.0]}}'
    assert type(content["cap"]) is float


def test_json_that_python_wrote_keeps_its_infinity(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"time_step_limit": [0.0, math.inf]}))
    assert read_mapping(tmp_path / "config.json") == {"time_step_limit": [0.0, math.inf]}


def test_a_path_object_works_for_every_path():
    for key in PATH_KEYS:
        assert load_config(overrides={key: Path("my/folder")}).settings.flat()[key] == "my/folder"
    mixture = {Path("a"): "3", "b": 1}
    assert load_config(overrides={"data": {"path": mixture}}).settings.data.path == {"a": 3, "b": 1}


@pytest.mark.parametrize(
    ("weight", "message"),
    [(0, "the weight of b should be above 0"), (-1, "the weight of b should be above 0"), ("most", "valid number")],
)
def test_a_wrong_weight_in_a_mixture_gets_a_true_message(weight, message):
    with pytest.raises(UserError, match=message):
        load_config(overrides={"data.path": {"a": 1, "b": weight}})


@pytest.mark.parametrize("url", ["memory://bucket/run", Path("s3://bucket/run"), "simplecache::gs://bucket/run"])
def test_a_url_is_never_taken_for_a_path(url):
    for key, value in [*((key, url) for key in PATH_KEYS), ("data.path", {"a": 1, url: 1})]:
        with pytest.raises(UserError, match=f"{key} cannot be .*bucket/run: it is a URL"):
            load_config(overrides={key: value})
    for arguments in ({"configs": [url]}, {"ds_config": url}):
        with pytest.raises(UserError, match="bucket/run: it is a URL"):
            load_config(**arguments)


def test_a_path_may_have_a_colon():
    for path in ("runs/lr:3/a", "12:30/a", "./memory://a"):
        assert load_config(overrides={"training.output_dir": path}).settings.training.output_dir == path


def test_make_takes_paths_as_typed(tmp_path):
    venv = tmp_path / "Zoe's $HOME env"
    (venv / "bin").mkdir(parents=True)
    for program in ("python", "tinyds"):
        (venv / "bin" / program).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (venv / "bin" / program).chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "my $5 text.txt").touch()

    def make(*words):
        environment = {"PATH": os.environ["PATH"], "VIRTUAL_ENV": str(venv)}
        return subprocess.check_output(["make", "-s", *words], cwd=tmp_path, env=environment, text=True).splitlines()

    assert "--editable" in make("setup")
    assert make("prep", "DATA=my $5 text.txt", "OUT=$(x) $y") == ["prep", "my $5 text.txt", "--out", "$(x) $y"]
    assert make("prep", "DATA=a$b.txt c.txt") == ["prep", "a$b.txt", "c.txt"]
    assert str(venv / "bin/deepspeed") in make("demo")
    os.utime(venv / ".tinyds-installed", (0, 0))
    assert "--editable" in make("setup")
