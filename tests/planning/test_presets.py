"""Each preset is what it says, and the recipes train end to end at reduced size."""

import json

import pytest
import torch
from pytest import approx
from support import faults, reference
from support.cases import slow
from support.runs import curve, start
from transformers import AutoModelForCausalLM

from tinyds.config.batch import split_batch
from tinyds.config.resolve import load_config, preset_names
from tinyds.data.manifest import Manifest
from tinyds.models.config import model_config
from tinyds.models.parameters import ModelSize
from tinyds.models.skeleton import adapt_stock, skeleton

SMALL = {"model.hidden_size": 16, "model.num_attention_heads": 2}
LLAMA_VARIANT = """
model: {tokenizer_name: %s, mlp_type: plain, activation: gelu, max_position_embeddings: 64, intermediate_size: 24}
training: {seed: 1, push_to_hub: false, bf16: true, warmup_ratio: 0.25, evaluation_strategy: steps, report_to: none}
"""
ARCHAI = {"arch_type": "gpt2", "d_model": 16, "d_inner": 24, "n_head": 2, "n_layer": 2, "max_sequence_length": 32}


@pytest.mark.parametrize(
    ("preset", "vocabulary", "parameters"),
    [("gpt2-124m", 50257, 124_439_808), ("tinyllama-1.1b", 32000, 1_100_048_384), ("llama-15m", 32000, 15_191_712)],
)
def test_a_preset_has_the_size_of_the_model_it_is_named_for(preset, vocabulary, parameters):
    data = Manifest(
        block_size=8, dtype="uint16", vocab_size=vocabulary, bos_id=None, eos_id=0, fingerprint="", splits={}
    )
    config = model_config(load_config([preset]).settings.model, data)
    assert ModelSize.of(adapt_stock(skeleton(config, {}))).parameters == parameters


def test_the_archai_presets_batch_is_global_unless_it_is_stated_for_each_device():
    per_device = {"training": {"per_device_train_batch_size": 64, "gradient_accumulation_steps": 1}}
    assert split_batch(load_config(["archai"]), ranks=8, seq_len=1024).size == 64
    assert split_batch(load_config(["archai"], overrides=per_device), ranks=8, seq_len=1024).size == 512


@pytest.mark.parametrize("ds_config", ["z1", "z2", "z3", "z2_offload", "z3_offload"])
def test_the_bundled_ds_configs_go_with_every_preset(ds_config):
    for preset in preset_names():
        assert load_config([preset], ds_config).settings == load_config([preset]).settings
        assert load_config([preset], ds_config).warnings == []


@pytest.mark.parametrize("recipe", ["fast", *slow("tinystories-t4", "llama-variant", "archai", "stories-alibi")])
def test_a_recipe_trains_alike_on_zero_and_fsdp(recipe, data, tmp_path):
    (tmp_path / "pareto").write_text(json.dumps(ARCHAI))
    (tmp_path / "llama-variant").write_text(LLAMA_VARIANT % (data / "tokenizer"))
    config = tmp_path / recipe if recipe == "llama-variant" else recipe
    model = {"model.config": tmp_path / "pareto"} if recipe == "archai" else SMALL
    changes = {"data.seq_len": 32, "precision": ..., "torch_compile": False, "loss_scale": 256, "max_steps": 4}
    for engine in ("z2", "fsdp"):
        planted = [faults.DeepSpeedAcceptsFp16()]
        start(
            data, tmp_path / engine, engine, extra=["--config", config], model=model, faults=planted, **changes
        ).succeed()
        final = AutoModelForCausalLM.from_pretrained(tmp_path / engine / "final", dtype=torch.float32)
        results = json.loads((tmp_path / engine / "test_results.json").read_text())
        assert results["loss"] == approx(reference.split_loss(final, reference.tokens_of(data, "test"), 32), abs=1e-2)
    losses = curve(tmp_path / "z2")
    assert losses == approx(curve(tmp_path / "fsdp"), abs=1e-2) and losses[-1] < losses[0]
