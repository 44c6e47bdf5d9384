"""The model that trains is the one that was described, and each stated field takes effect or is named."""

import dataclasses
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.jobs import Job
from support.runs import checkpoint, settings, words
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tinyds
from tinyds.config.resolve import load_config
from tinyds.config.schema import ModelSettings
from tinyds.data.manifest import read_manifest
from tinyds.models import config as config_module
from tinyds.models.folder import config_json
from tinyds.planning.make import make_plan
from tinyds.runtime.hardware import Machine

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN = SHAPE | {"model_type": "qwen3", "intermediate_size": 8}
NEOX = SHAPE | {"model_type": "gpt_neox", "intermediate_size": 8}
MPT = SHAPE | {"model_type": "mpt"}


@pytest.fixture
def planned(data, tmp_path):
    def plan(allow=(), **fields):
        model = {f"model.{name}": value for name, value in fields.items()}
        config = load_config(overrides=settings(data, tmp_path / "run", model=model, allow=allow))
        return make_plan(config, Machine.of(torch.device("cpu"), 1, 1))

    return plan


def edited_copy(model, folder, tensors=None, **fields):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | fields))
    weights = load_file(model / "model.safetensors") | (tensors or {})
    save_file({name: each for name, each in weights.items() if each is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (QWEN | {"sliding_window": 8}, ["sliding_window"]),
        (QWEN | {"sliding_window": 8, "use_sliding_window": True}, ["sliding_window", "use_sliding_window"]),
        (QWEN | {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}, []),
        (MPT | {"expansion_ratio": 2}, ["expansion_ratio"]),
        (MPT | {"expansion_ratio": 4, "attn_config.attn_pdrop": 0}, []),
        (MPT | {"attn_config.alibi": False}, ["attn_config.alibi"]),
        ({"rope_parameters.factor": 2.0}, ["rope_parameters.factor"]),
        ({"rope_parameters.thetta": 5.0}, ["rope_parameters.thetta"]),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 10000, "head_dim": None}, []),
        ({"vocab_size": 100, "eos_token_id": 3}, ["vocab_size", "eos_token_id"]),
        (QWEN | {"model_type": "gemma3_text", "num_key_value_heads": 1, "rope_theta": 10}, ["rope_theta"]),
        (NEOX | {"partial_rotary_factor": 0.5}, []),
        ({"pretraining_tp": 2}, ["pretraining_tp"]),
        ({"attention_dropout": 0.1, "initializer_range": 0.5, "rms_norm_eps": 1e-3, "hidden_act": "gelu"}, []),
        (SHAPE | {"model_type": "gpt2", "resid_pdrop": 0, "n_positions": 99, "scale_attn_weights": False}, []),
    ],
)
def test_exactly_the_fields_that_have_no_effect_are_named(fields, named, planned):
    warnings = " ".join(planned(allow="ignored-setting", **fields).warnings)
    assert re.findall(r"model\.([\w.]+)=", warnings) == named and bool(warnings) == bool(named)


def test_a_field_with_no_effect_is_refused_until_it_is_allowed_and_the_run_records_that(data, tmp_path, cli):
    command = ["train", *words(settings(data, tmp_path / "run", max_steps=1)), "model.pretraining_tp=2"]
    status, _, errors = cli(*command)
    assert status == 2 and errors.endswith("add --allow ignored-setting.\n") and not (tmp_path / "run").exists()
    assert "Did you mean ignored-setting?" in cli(*command, "--allow", "ignored-settings")[2]
    assert cli(*command, "--allow", "ignored-setting")[0] == 0
    assert "allow:\n  - ignored-setting" in (tmp_path / "run/config.yaml").read_text()


def test_a_field_takes_its_declared_type_and_any_spelling_of_rope_takes_effect(planned):
    for vocab_size in (50e3, "50000", "50e3"):
        config = planned(vocab_size=vocab_size, hidden_size="64", rms_norm_eps=1).model.config
        assert (config.vocab_size, config.hidden_size, config.rms_norm_eps) == (50_000, 64, 1.0)
    plan = planned(**NEOX, rope_theta=500)
    assert plan.model.config.rope_parameters["rope_theta"] == 500 and not plan.warnings


@pytest.mark.parametrize(
    "stated",
    [
        {"rope_parameters.rope_type": "linear", "rope_parameters.factor": 2.0},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
@pytest.mark.parametrize("key", ["pretrained", "config"])
def test_scaling_rope_keeps_the_models_theta(key, stated, stock_model, planned, tmp_path):
    folder = edited_copy(stock_model, tmp_path / "model", rope_parameters=None, rope_theta=500_000.0)
    rope = planned(**{key: folder}, **stated).model.config.rope_parameters
    assert rope == {"rope_type": "linear", "factor": 2.0, "rope_theta": 500_000}


@pytest.mark.slow
def test_every_architectures_default_config_comes_out_as_it_went_in(data, tmp_path, monkeypatch):
    monkeypatch.setattr(config_module, "_check", lambda config, data: None)  # which refuses what cannot be trained
    compared = 0
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            AutoConfig.for_model(model_type).save_pretrained(tmp_path)
            original = AutoConfig.from_pretrained(tmp_path)
        except Exception:
            continue  # transformers cannot open it either
        for key, source in (("config", tmp_path / "config.json"), ("pretrained", tmp_path)):
            ours = config_module.model_config(ModelSettings(**{key: str(source)}), read_manifest(data))
            (tmp_path / "ours.json").write_bytes(config_json(ours, "Model"))
            before, after = original.to_dict(), AutoConfig.from_pretrained(tmp_path / "ours.json").to_dict()
            changed = {name for name in config_module.fields_of(original) if before[name] != after.get(name)}
            from_the_data = {"vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"} if key == "config" else set()
            changed.discard("rescale_prenorm_residual")  # saved as false, or loading would apply it again
            assert changed <= {original.attribute_map.get(name, name) for name in from_the_data}, model_type
        compared += 1
    assert compared > 100


def test_unused_and_missing_weights_are_named(stock_model, data, planned, tmp_path, cli):
    assert not planned(pretrained=stock_model).warnings
    assert "model.layers.2.input_layernorm.weight" in planned(pretrained=stock_model, num_hidden_layers=2).warnings[0]
    assert "model.layers.1.mlp" in planned(pretrained=stock_model, tied_layers={1: 0}).warnings[0]
    with pytest.raises(tinyds.UserError, match="init_overrides has no effect"):
        planned(pretrained=stock_model, init_overrides={"o_proj": 0})
    extra = edited_copy(stock_model, tmp_path / "extra", {"model.gate": torch.ones(3)})
    with pytest.raises(tinyds.UserError, match=r"model\.gate.*--allow unused-weights"):
        planned(pretrained=extra)
    for command in (["export", extra, "--out", tmp_path / "out"], ["generate", extra, "--max-new-tokens", 1]):
        status, _, errors = cli(*command)
        assert status == 2 and "model.gate" in errors and cli(*command, "--allow", "unused-weights")[0] == 0
    lacking = edited_copy(stock_model, tmp_path / "lacking", {"model.norm.weight": None})
    with pytest.raises(tinyds.UserError, match=r"lacks the weights model\.norm\.weight"):
        planned(pretrained=lacking)


def test_a_folders_own_class_is_never_swapped_for_a_stock_one(stock_model, data, planned, tmp_path, cli):
    folder = edited_copy(stock_model, tmp_path / "own", auto_map={"AutoModelForCausalLM": "code.GatedLlama"})
    for fields in ({"pretrained": folder}, {"config": folder / "config.json"}):
        with pytest.raises(tinyds.UserError, match=r"its own class, code\.GatedLlama"):
            planned(**fields)
    assert cli("eval", folder, "--data", data)[0] == cli("export", folder, "--out", tmp_path / "out")[0] == 2


@pytest.mark.parametrize(
    "fields", [{"auto_map": {"AutoModelForCausalLM": "code.LlamaForCausalLM"}}, {"architectures": ["GatedLlama"]}]
)
def test_a_stock_class_that_may_be_another_is_refused(fields, stock_model, data, planned, tmp_path, cli):
    folder = edited_copy(stock_model, tmp_path / "model", **fields)
    with pytest.raises(tinyds.UserError, match="--allow stock-class"):
        planned(pretrained=folder)
    assert cli("eval", folder, "--data", data)[0] == 2


def test_a_distinct_head_is_kept_though_the_config_says_tied(stock_model, data, tmp_path):
    folder = edited_copy(stock_model, tmp_path / "model", {"lm_head.weight": torch.randn(301, 20)})
    result = tinyds.train(settings(data, tmp_path / "run", model={"model.pretrained": folder}, max_steps=1))
    assert result.history[0]["eval/loss"] == pytest.approx(tinyds.evaluate(folder, data=data)["loss"], abs=1e-4)
    for saved in (result.model, tinyds.export(folder, tmp_path / "out")):
        assert not AutoConfig.from_pretrained(saved).tie_word_embeddings
        assert "lm_head.weight" in load_file(saved / "model.safetensors")


def test_a_tokenizer_that_cannot_be_checked_is_refused_unless_bare_weights_fit(stock_model, planned, tmp_path):
    folder = edited_copy(stock_model, tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(tinyds.UserError, match="--allow unchecked-tokenizer"):
        planned(pretrained=folder)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    assert planned(pretrained=folder).model.config.vocab_size == 301
    with pytest.raises(tinyds.UserError, match="32,000 token ids"):
        planned(pretrained=edited_copy(folder, tmp_path / "larger", vocab_size=32_000))


def test_pickled_objects_are_refused_in_a_line(stock_model, data, tmp_path, cli):
    folder = edited_copy(stock_model, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(torch.nn.Linear(2, 2), folder / "pytorch_model.bin")
    for command in (["generate", folder], ["plan", f"data.path={data}", f"model.pretrained={folder}"]):
        status, _, errors = cli(*command)
        assert status == 2 and "pickled objects" in errors and errors.count("\n") == 1


@pytest.mark.parametrize(
    ("fields", "context"),
    [(QWEN, 32), (MPT, 32), (SHAPE | {"model_type": "gpt2"}, 32), ({"max_position_embeddings": 99}, 99)],
)
def test_a_new_models_context_is_what_it_trains_on_unless_it_is_stated(fields, context, planned):
    assert config_module.context_of(planned(**fields).model.config) == context


def test_a_runs_config_hands_on_that_its_context_follows_its_sequences(undisturbed, tmp_path):
    config = load_config([undisturbed / "config.yaml"], overrides={"data.seq_len": 16, "training.output_dir": tmp_path})
    assert make_plan(config, Machine.of(torch.device("cpu"), 1, 1)).context == 16


def test_alibi_that_would_be_rounded_trains_in_fp32(data, tmp_path):
    bloom = {f"model.{name}": value for name, value in SHAPE.items()} | {"model.model_type": "bloom"}
    machine = dataclasses.replace(Machine.of(torch.device("cpu"), 1, 1), native_precision="bf16")
    for asked, chosen in (("auto", "fp32"), ("bf16", "bf16")):
        config = load_config(overrides=settings(data, tmp_path, model=bloom, precision=asked))
        assert make_plan(config, machine).training.precision == chosen


def test_a_resume_with_other_pretrained_weights_is_refused_and_a_copy_is_not(stock_model, data, finished, tmp_path):
    def train(pretrained, run=tmp_path / "run", **changes):
        return tinyds.train(settings(data, run, model={"model.pretrained": pretrained}, **changes))

    train(stock_model, stop_at_step=2)
    other = edited_copy(stock_model, tmp_path / "other", {"model.norm.weight": torch.zeros(20)})
    with pytest.raises(tinyds.UserError, match=r"it started from .*stock"):
        train(other)
    with pytest.raises(tinyds.UserError, match="it started from random weights"):
        train(shutil.copytree(finished / "final", tmp_path / "alike"), finished, max_steps=9)
    assert train(shutil.copytree(stock_model, tmp_path / "copy"), stop_at_step=3).step == 3


def test_a_run_whose_setting_was_ignored_resumes_with_the_model_that_it_has(data, tmp_path, monkeypatch, cli):
    chosen = settings(data, tmp_path, model={f"model.{name}": value for name, value in NEOX.items()})
    chosen["model.rope_theta"] = 500
    with monkeypatch.context() as as_first_released:
        as_first_released.setattr(config_module, "stated_rope", lambda stated: {})
        tinyds.train(chosen | {"training.stop_at_step": 2})
    status, _, errors = cli("train", *words(chosen))
    assert status == 0 and "keeps the model that it started with" in errors
    assert AutoConfig.from_pretrained(tmp_path / "final").rope_parameters["rope_theta"] == 10_000


def test_loading_never_rescales_trained_weights(data, tmp_path, cli):
    mamba = {"model_type": "mamba2", "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 16}
    mamba |= {"state_size": 4, "n_groups": 1, "chunk_size": 8, "rescale_prenorm_residual": True}
    model = {f"model.{name}": value for name, value in mamba.items()}
    run = tinyds.train(settings(data, tmp_path / "run", model=model, max_steps=1, sample_prompts=[])).run
    name = "backbone.layers.0.mixer.out_proj.weight"
    trained = load_file(checkpoint(run, 1) / "model.safetensors")[name]
    as_first_released = edited_copy(run / "final", tmp_path / "old", rescale_prenorm_residual=True)
    (as_first_released / "checksums.sha256").unlink()
    assert cli("export", as_first_released, "--out", tmp_path / "out")[0] == 0
    for folder in (run / "final", tmp_path / "out"):
        assert torch.equal(AutoModelForCausalLM.from_pretrained(folder).get_parameter(name), trained)


def test_layerdrop_is_refused_on_several_ranks(data, planned, tmp_path):
    opt = SHAPE | {"model_type": "opt", "ffn_dim": 8, "layerdrop": 0.3}
    assert not planned(**opt).warnings
    chosen = settings(data, tmp_path, model={f"model.{name}": value for name, value in opt.items()})
    Job("train", *words(chosen), ranks=2).fail(2, "model.layerdrop")
