"""What is done to a model for the compiler's sake leaves its results as they are."""

import pytest
import torch
from support import faults
from support.runs import settings, start
from transformers import AutoConfig, AutoModelForCausalLM

import tinyds
from tinyds.models import transforms
from tinyds.models.skeleton import adapt_stock
from tinyds.presets import modeling_speedrun

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "flips"),
    [("llama", True), ("nanochat", True), ("gpt_neox", True), ("cohere", False), ("gpt2", False), ("bloom", False)],
)
def test_compiled_blocks_give_the_stock_logits_and_gradients(kind, flips, monkeypatch):
    """Cohere pairs neighbouring values, and GPT-NeoX rotates only a part of each head."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, num_key_value_heads=2, initializer_range=0.5)
    module, ids = AutoModelForCausalLM.from_config(config).eval(), torch.randint(50, (2, 9))

    def results():
        logits = module(ids, use_cache=False).logits
        return logits, torch.autograd.grad(logits.square().mean(), list(module.parameters()))

    expected = results()
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    transforms.compile_blocks(adapt_stock(module))
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(results(), expected)
    assert any(event.name == "aten::flip" for event in profile.events()) == flips


def test_a_users_own_rotate_half_is_not_called_to_see_what_it_does(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(modeling_speedrun, "rotate_half", lambda heads: 1 / 0, raising=False)
    block = modeling_speedrun.Block(modeling_speedrun.SpeedrunConfig())
    assert transforms._compiled(block, block.forward) == block.forward


def test_gpt2s_blocks_share_a_graph_but_for_the_first_under_lora(data, tmp_path):
    sizes = {"model.model_type": "gpt2", "model.n_embd": 8, "model.n_layer": 4, "model.n_head": 2}
    base = tinyds.train(settings(data, tmp_path / "base", model=sizes, max_steps=1)).model
    tuning = {"model.pretrained": base, "lora.rank": 2}
    job = start(data, tmp_path / "run", model=tuning, max_steps=1, torch_compile=True, faults=[faults.CountsGraphs()])
    assert job.succeed().output.count("graph of forward") == 2  # the first block's input has no gradient
