"""The plan: one frozen copy of the settings, and its figures."""

import dataclasses

import pytest
import torch
from pytest import approx
from support.runs import curve, settings
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import tinyds
from tinyds.config.resolve import load_config
from tinyds.config.schema import described
from tinyds.planning.make import make_plan
from tinyds.runtime.hardware import Machine
from tinyds.trainer import meter

CPUS = Machine.of(torch.device("cpu"), ranks=2, ranks_per_node=2)


@pytest.fixture
def plan(data, tmp_path):
    return make_plan(load_config(ds_config="z2", overrides=settings(data, tmp_path, warmup_steps=0.3)), CPUS)


def test_a_plan_cannot_be_changed(plan):
    for part in (plan, plan.model, plan.data, plan.batch, plan.zero):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, dataclasses.fields(part)[0].name, None)
    with pytest.raises(ValueError, match="frozen"):
        plan.model.settings.depth = 3
    with pytest.raises(ValueError, match="frozen"):
        plan.training.seed = 3
    plan.zero.content(plan.batch)["zero_optimization"]["stage"] = 3
    assert plan.zero.stage == 2


def test_a_plan_holds_every_setting_resolved(plan):
    assert {setting.key for setting in described()} <= plan.as_settings().keys()
    assert "auto" not in plan.as_settings().values() and plan.schedule.warmup_steps == 3


def test_the_settings_that_a_plan_records_give_the_same_plan(plan):
    again = make_plan(load_config(ds_config="z2", overrides=plan.as_settings()), CPUS)
    assert again.as_settings() == plan.as_settings() and again.zero == plan.zero


def test_flops_and_mfu_follow_their_closed_form(plan, data, tmp_path, monkeypatch):
    width, mlp, layers, vocabulary, tokens = 20, 35, 2, 301, 32
    matrices = layers * (4 * width**2 + 3 * width * mlp) + vocabulary * width
    per_token = 6 * matrices + 12 * layers * width * tokens
    assert plan.model.size.flops_per_token(tokens) == per_token

    model = AutoModelForCausalLM.from_config(plan.model.config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, tokens, dtype=torch.long)).logits.sum().backward()
    assert counter.get_total_flops() == approx(per_token * tokens, rel=1e-3)

    monkeypatch.setattr(meter, "peak_flops", lambda name, precision: 1e12)
    tinyds.train(settings(data, tmp_path))
    speeds = curve(tmp_path, "perf/tokens_per_second")
    assert curve(tmp_path, "perf/mfu") == approx([speed * per_token / 1e12 for speed in speeds])
