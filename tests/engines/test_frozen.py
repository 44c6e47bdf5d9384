"""Frozen parameters get no gradient and no optimizer state, are sharded, and are counted."""

import json

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from safetensors.torch import load_file
from support import own_models, probes, reference
from support.cases import slow
from support.pretend_cuda import PretendCuda
from support.runs import checkpoint, curve, settings, start, words

import tinyds

MODEL = {"model.module": f"{own_models.__file__}:LowRank"}
TRAINED = 4 * 3 * 22


def built():
    torch.manual_seed(42)
    return own_models.LowRank(301)


def saved(folder, kind):
    return {name: each for path in folder.glob(f"{kind}*.safetensors") for name, each in load_file(path).items()}


def assert_only_the_trained_have_changed(folder):
    weights, initial = saved(folder, "model"), dict(built().named_parameters())
    trained = {name for name, parameter in initial.items() if parameter.requires_grad}
    assert {name for name in initial if not torch.equal(weights[name], initial[name])} == trained
    assert {name.rpartition(".")[0] for name in saved(folder, "optimizer")} == trained


@pytest.fixture(scope="module")
def plain(data):
    def loss_of(model, windows):
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    return reference.plain_loop(built(), data, loss_of=loss_of)[0]


def test_a_mostly_frozen_model_follows_its_plain_loop_and_is_sharded(plain, data, tmp_path):
    total = sum(parameter.numel() for parameter in built().parameters())
    for engine, pause in (("fsdp", 2), ("z3", 4), ("z2", 6), ("ddp", None)):
        changes = {"stop_at_step": pause, "gradient_checkpointing": engine != "z2", "fsdp_reshard_after_forward": True}
        job = start(data, tmp_path, engine, model=MODEL, faults=[probes.Holdings(pause)], **changes).succeed()
        assert "fused loss" in job.output and f"{total:,} parameters" in job.output
        holdings = probes.reported(job, "holdings")
        assert len(holdings) == (2 if pause else 0)
        assert sum(held["moments"] for held in holdings) == (2 * TRAINED if pause else 0)
        assert engine == "z2" or all(held["weights"] < 0.5 * total for held in holdings)
    for tag in ("train/loss", "train/grad_norm", "train/zero_grad_fraction"):
        assert curve(tmp_path, tag) == approx(plain[tag], abs=1e-4)
    assert_only_the_trained_have_changed(checkpoint(tmp_path, 8))


@pytest.mark.parametrize(
    ("engine", "ranks", "on_gpu"),
    [("z3", 2, True), *slow(("z1", 3, False), ("z2_offload", 2, True), ("z3_offload", 3, True), ("fsdp", 3, True))],
)
def test_in_bf16_frozen_weights_are_saved_exactly(engine, ranks, on_gpu, plain, data, tmp_path):
    changes = {"precision": "bf16", "torch_compile": False, "faults": [PretendCuda()] if on_gpu else []}
    start(data, tmp_path, engine, ranks, model=MODEL, **changes).succeed()
    assert curve(tmp_path) == approx(plain["train/loss"], abs=0.01)
    assert_only_the_trained_have_changed(checkpoint(tmp_path, 8))


def test_plan_counts_the_frozen_weights_and_gives_them_no_moments(data, tmp_path, cli):
    chosen = settings(data, tmp_path, model=MODEL, max_steps=1)
    plan = json.loads(cli("plan", "--json", "--world-size", 2, *words(chosen))[1])
    tinyds.train(chosen)
    written = sum(tensor.nbytes for tensor in saved(checkpoint(tmp_path, 1), "").values())
    assert plan["parameters"] == sum(parameter.numel() for parameter in built().parameters())
    assert plan["trained_parameters"] == TRAINED and plan["checkpoint_bytes"] == approx(written, rel=0.01)
    assert plan["bytes_exchanged_per_step"]["ddp"] == 4 * TRAINED


def test_a_frozen_weight_of_another_shape_is_refused_on_a_resume(data, tmp_path, cli):
    source = tmp_path / "net.py"
    source.write_text(text := (tmp_path / own_models.__file__).read_text())
    chosen = words(settings(data, tmp_path / "run", model={"model.module": f"{source}:LowRank"}))
    assert cli("train", *chosen, "training.stop_at_step=1")[0] == 0
    source.write_text(text.replace("(vocab_size, width).requires", "(vocab_size + 1, width).requires"))
    status, _, errors = cli("train", *chosen)
    assert status == 2 and "tokens.weight has the shape [302, 22], but [301, 22] in the checkpoint" in errors


def test_only_trained_layers_are_blocks_so_muon_gets_them(data, tmp_path):
    model = {"model.module": f"{own_models.__file__}:Adapters"}
    job = start(data, tmp_path, "fsdp", model=model, optim="muon", max_steps=2).succeed()
    assert "2 blocks (adapters.0 to adapters.1)" in job.output
    assert "adapters.0.weight.momentum" in saved(checkpoint(tmp_path, 2), "optimizer")


def test_a_stock_models_fixed_table_does_not_decay(data, tmp_path):
    model = {"model.model_type": "roformer", "model.is_decoder": True, "model.hidden_size": 16}
    model |= {"model.intermediate_size": 8, "model.num_hidden_layers": 1, "model.num_attention_heads": 2}
    tinyds.train(settings(data, tmp_path, model=model, max_steps=4))
    name = "roformer.encoder.embed_positions.weight"
    assert torch.equal(*(saved(checkpoint(tmp_path, step), "model")[name] for step in (2, 4)))
