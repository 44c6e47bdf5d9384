"""Mixtures of experts train the same on every engine, and their balancing loss balances them."""

import json

import pytest
import torch
from pytest import approx
from support import reference
from support.cases import slow
from support.runs import ENGINES, checkpoint, curve, settings, start, words
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import tinyds

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
COMMON = SHAPE | {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1, "initializer_range": 0.2}
KINDS = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 8, "head_dim": 8},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 11},  # too odd a width for the grouped product
    "olmoe": {"num_experts": 8, "intermediate_size": 24},
}


def model_settings(kind):
    return {f"model.{name}": value for name, value in (COMMON | KINDS[kind] | {"model_type": kind}).items()}


def saved_by_transformers(kind, data, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=301, eos_token_id=None, pad_token_id=None, **COMMON, **KINDS[kind])
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.save_pretrained(folder)
    reference.tokenizer_of(data / "tokenizer").save_pretrained(folder)
    return model


def balanced_loss(balances):
    """The cross-entropy, with the gradient of transformers' balancing loss for each sequence and layer."""

    def loss_of(model, windows):
        routed = model(windows[:, :-1], output_router_logits=True).router_logits
        parts = [part for layer in routed for part in layer.chunk(len(windows))]
        balance = sum(load_balancing_loss_func((part,), part.size(1), 2) for part in parts) / len(parts)
        balances.append(balance.item())
        return reference.stock_loss(model, windows) + 0.1 * (balance - balance.detach())

    return loss_of


@pytest.mark.parametrize(
    ("kind", "optim", "engines"),
    [
        ("qwen3_moe", "muon", list(ENGINES)),
        *slow(("mixtral", "adamw", ["z3", "fsdp", "z2", "ddp"]), ("olmoe", "adamw", ["fsdp", "z1", "ddp", "z3"])),
    ],
)
def test_experts_follow_a_plain_loop_on_any_engine_and_micro_batch(kind, optim, engines, data, tmp_path):
    model, run, balances = saved_by_transformers(kind, data, tmp_path / "start"), tmp_path / "run", []
    figures, model = reference.plain_loop(model, data, optim=optim, loss_of=balanced_loss(balances))
    for leg, engine in enumerate(engines, 1):
        changes = {"stop_at_step": leg * 8 // len(engines), "per_device_train_batch_size": 1 + leg % 3}
        changes |= {"optim": optim, "gradient_checkpointing": leg % 2 == 0}
        job = start(data, run, engine, model={"model.pretrained": tmp_path / "start"}, **changes).succeed()
        assert "does not use" not in job.output
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(run, tag) == approx(figures[tag], abs=1e-4)
    assert curve(run, "train/balance_loss") == approx(balances, abs=1e-4)

    ids = reference.tokens_of(data)[None, :32]
    for folder in (checkpoint(run, 8), tinyds.export(run, tmp_path / "out")):
        loaded = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits, atol=1e-3, rtol=0)
    assert tinyds.evaluate(run)["loss"] == approx(curve(run, "eval/loss")[-1], abs=1e-5)


@pytest.mark.parametrize("engine", ["z2", *slow("ddp")])
def test_experts_train_in_bf16_with_document_masks(engine, data, tmp_path):
    chosen = {"model": model_settings("qwen3_moe"), "data.mask_documents": True}
    tinyds.train(settings(data, tmp_path / "fp32", **chosen))
    start(data, tmp_path / "bf16", engine, precision="bf16", **chosen).succeed()
    assert curve(tmp_path / "bf16") == approx(curve(tmp_path / "fp32"), abs=0.03)


@pytest.mark.slow
def test_the_balancing_loss_evens_the_load(data, tmp_path):
    def busiest(weight):
        model = model_settings("olmoe") | {"model.router_aux_loss_coef": weight}
        longer = {"max_steps": 40, "per_device_train_batch_size": 12, "save_steps": 0, "eval_steps": 0}
        result = tinyds.train(settings(data, tmp_path / str(weight), model=model, **longer))
        return sum(row["experts/max_load"] for row in result.history[-10:]) / 10

    assert busiest(0.3) < 1.5 < 2 < busiest(0)


def test_plan_counts_only_the_active_experts(data, tmp_path, cli):
    figures = json.loads(cli("plan", "--json", *words(settings(data, tmp_path, model=model_settings("olmoe"))))[1])
    in_an_expert = 3 * 16 * 24
    assert figures["parameters"] - figures["active_parameters"] == 2 * (8 - 2) * in_an_expert
    multiplied = 2 * (4 * 16 * 16 + 8 * 16 + 2 * in_an_expert) + 301 * 16
    assert figures["flops"] == figures["tokens"] * (6 * multiplied + 12 * 2 * 16 * 32)
