"""The layout and the micro-batch are chosen to fit the memory, and the global batch stays what it was."""

import dataclasses
import json

import pytest
from pytest import approx
from support import probes
from support.cases import slow
from support.runs import curve, settings, start, words

import tinyds
from tinyds.config.resolve import load_config
from tinyds.models.spec import ModelSpec
from tinyds.planning.make import make_plan
from tinyds.planning.workload import LIBRARIES_BYTES
from tinyds.runtime.hardware import Machine
from tinyds.trainer import dry_run, summary


def gpus(gigabytes, ranks=8):
    return Machine(True, "bf16", gigabytes * 10**9, ranks, ranks_per_node=min(ranks, 8))


_specs = {}


@pytest.fixture
def planned(data, tmp_path, monkeypatch):
    spec_of = ModelSpec.of

    def remembered(settings, builder, *sizes):  # running a large model on a few tokens takes seconds
        kind = builder.config.model_type
        if kind not in _specs:
            _specs[kind] = spec_of(settings, builder, *sizes)
        return _specs[kind]

    monkeypatch.setattr(ModelSpec, "of", remembered)

    def plan(preset, machine, ds_config=None, **training):
        overrides = {"data.path": str(data), "data.seq_len": 1024, "model.vocab_size": 50257}
        overrides["training"] = {"output_dir": str(tmp_path), **training}
        return make_plan(load_config([preset], ds_config, overrides), machine)

    return plan


def said(plan):
    return " ".join(value for _, value in summary.facts(plan, "GPU"))


def test_gpt2_fills_a_large_card_and_still_fits_a_small_one(planned):
    large, small = planned("gpt2-124m", gpus(80)), planned("gpt2-124m", gpus(12))
    assert large.batch.micro >= 32 > small.batch.micro >= 4
    assert large.batch.size == small.batch.size == 512
    assert large.layout.once_per_step and "exchanges once a step, as whole weights and gradients fit" in said(large)


@pytest.mark.parametrize("ds_config", [None, "z2"])
def test_a_model_is_sharded_only_as_far_as_it_must_be_unless_a_setting_says(ds_config, planned):
    setting = "zero_reduce_every_micro_batch" if ds_config else "fsdp_reshard_after_forward"
    assert planned("tinyllama-1.1b", gpus(80), ds_config).layout.once_per_step
    tight = planned("tinyllama-1.1b", gpus(12), ds_config)
    assert not tight.layout.once_per_step and "do not fit" in said(tight)
    for gigabytes, stated in ((80, True), (12, False)):
        plan = planned("tinyllama-1.1b", gpus(gigabytes), ds_config, **{setting: stated})
        assert plan.layout.once_per_step != stated and f"as training.{setting} says" in said(plan)


def test_several_nodes_shard_within_a_node_when_that_fits(planned):
    roomy = planned("tinyllama-1.1b", gpus(80, ranks=64))
    assert roomy.layout.shard_size == 8 and "shards over 8 ranks, as shards within a node fit" in said(roomy)
    assert planned("tinyllama-1.1b", gpus(80, ranks=64), fsdp_shard_size=64).layout.shard_size == 64
    in_a_node = dataclasses.replace(roomy.layout, once_per_step=False)
    too_little = roomy.workload.memory_bytes(in_a_node, roomy.batch.splits(1)[0]) // 10**9
    assert planned("tinyllama-1.1b", gpus(too_little, ranks=64)).layout.shard_size == 64


@pytest.mark.parametrize(
    ("stated", "size", "warns"),
    [
        ({"per_device_train_batch_size": 4}, 512, False),
        ({"per_device_train_batch_size": 12}, 576, True),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}, 64, False),
    ],
)
def test_a_micro_batch_alone_keeps_a_presets_global_batch(stated, size, warns, planned):
    plan = planned("gpt2-124m", gpus(80), **stated)
    assert plan.batch.size == size and plan.batch.micro == stated["per_device_train_batch_size"]
    assert any("does not divide the global batch of 512" in warning for warning in plan.warnings) == warns


def test_a_run_that_started_with_its_micro_batch_as_its_whole_batch_keeps_that(data, tmp_path):
    """As the first release started it, where a micro-batch replaced the preset's batch."""
    chosen = settings(data, tmp_path, model={}, global_batch_size=..., max_steps=2, **{"data.seq_len": 32})
    tinyds.train(chosen | {"training.global_batch_size": 2, "training.stop_at_step": 1}, config="fast")
    assert tinyds.train(chosen, config="fast").results["train"]["tokens"] == 2 * 2 * 32


@pytest.mark.parametrize("engine", ["single", "z2", *slow("ddp", "fsdp", "z3")])
def test_all_ranks_lower_a_derived_micro_batch_when_one_runs_out_of_memory(engine, data, undisturbed, tmp_path):
    short_of_memory = [probes.RunsOutOfMemory(most=2, rank=0 if engine == "single" else 1)]
    job = start(data, tmp_path, engine, faults=short_of_memory, per_device_train_batch_size=..., save_steps=0).succeed()
    assert "ran out of memory, so it is lowered to 1. The global batch stays 12" in job.output
    assert curve(tmp_path) == approx(curve(undisturbed), abs=1e-4)


@pytest.mark.parametrize("compiled", [True, False])
def test_the_uncompiled_trial_of_a_micro_batch_takes_the_memory_of_the_real_step(compiled, planned):
    plan = planned("tinyllama-1.1b", gpus(80, ranks=1), torch_compile=compiled)
    sequences, held_bytes = dry_run.stand_in_for(plan)
    assert (sequences < plan.batch.micro) == compiled
    trial = planned("tinyllama-1.1b", gpus(80, ranks=1), torch_compile=False, per_device_train_batch_size=sequences)
    taken = held_bytes + trial.workload.activation_bytes(trial.layout, trial.batch)
    assert taken + LIBRARIES_BYTES == approx(plan.workload.memory_bytes(plan.layout, plan.batch))


def test_a_stated_micro_batch_is_never_lowered(data, tmp_path):
    start(data, tmp_path, "ddp", faults=[probes.RunsOutOfMemory(most=1, rank=1)]).fail(1, "rank 1 ran out of memory")


def test_plan_gives_the_runs_flops(data, tmp_path, cli):
    plan = json.loads(cli("plan", *words(settings(data, tmp_path)), "--json")[1])
    matrices = 2 * (4 * 20**2 + 3 * 20 * 35) + 301 * 20
    assert plan["flops"] == plan["tokens"] * (6 * matrices + 12 * 2 * 20 * 32)
    assert set(plan["bytes_exchanged_per_step"].values()) == {0}
