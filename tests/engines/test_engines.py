"""One config gives the same curve on every engine, and it is the curve of a plain PyTorch loop."""

import functools
import json

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import faults, probes, reference
from support.cases import slow
from support.jobs import Job
from support.runs import ENGINES, checkpoint, curve, rows, settings, start, words
from transformers import AutoModelForCausalLM

import tinyds
from tinyds.engines.zero.engine import LocalGradients

plain_loop = functools.cache(reference.plain_loop)


@pytest.fixture
def from_stock(data, stock_model, tmp_path):
    def train(engine, **changes):
        model = {"model.pretrained": stock_model}
        start(data, tmp_path / engine, engine, model=model, **{"save_steps": 0} | changes).succeed()
        return tmp_path / engine

    return train


@pytest.mark.parametrize("engine", ENGINES)
def test_fp32_follows_a_plain_loop(engine, from_stock, stock_model, data):
    run = from_stock(engine, log_layer_norms=True)
    expected, model = plain_loop(stock_model, data)
    assert min(expected["train/grad_norm"]) > 0.5, "clipping must be at work"
    assert max(expected["train/zero_grad_fraction"]) > 1e-3
    for tag, values in expected.items():
        assert curve(run, tag) == approx(values, abs=2e-4 if "fraction" in tag else 1e-4), tag

    final = AutoModelForCausalLM.from_pretrained(run / "final")
    assert final.lm_head.weight is final.model.embed_tokens.weight
    torch.testing.assert_close(final.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    for kind, split in (("eval", "validation"), ("test", "test")):
        tokens, results = reference.tokens_of(data, split), json.loads((run / f"{kind}_results.json").read_text())
        assert results["tokens"] == len(tokens) - 1
        assert results["loss"] == approx(reference.split_loss(final, tokens, 32), abs=1e-5)


@pytest.mark.parametrize("engine", ["fsdp", "z2", *slow("z3", "ddp", "z1", "z2_offload")])
def test_bf16_with_tied_layers_and_recomputation_follows_a_plain_loop(engine, from_stock, stock_model, data):
    run = from_stock(engine, precision="bf16", gradient_checkpointing=True, **{"model.tied_layers": "{2: 0}"})
    expected, _ = reference.plain_loop(stock_model, data, tied_layers={2: 0})
    assert curve(run) == approx(expected["train/loss"], abs=1e-2)
    assert curve(run) != approx(expected["train/loss"], abs=1e-5), "bf16 must be at work"
    assert curve(run, "train/grad_norm") == approx(expected["train/grad_norm"], rel=3e-2)
    for path in checkpoint(run, 8).glob("*.safetensors"):
        for tensor in load_file(path).values():
            assert tensor.dtype == torch.float32 and not torch.equal(tensor, tensor.bfloat16().float())


@pytest.mark.parametrize("engine", ["z3", *slow("fsdp", "single", "z2")])
def test_tied_layers_hold_across_a_resume_and_open_in_transformers(engine, data, stock_model, tmp_path):
    model = {"model.pretrained": stock_model, "model.tied_layers": "{2: 0}"}
    start(data, tmp_path, "z1", model=model, stop_at_step=3).succeed()
    start(data, tmp_path, engine, model=model).succeed()
    expected, tied = reference.plain_loop(stock_model, data, tied_layers={2: 0})
    assert curve(tmp_path) == approx(expected["train/loss"], abs=1e-4)
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(final.state_dict(), tied.state_dict(), atol=1e-4, rtol=0)
    first, _, last = final.model.layers
    assert torch.equal(first.mlp.up_proj.weight, last.mlp.up_proj.weight)
    assert not torch.equal(first.input_layernorm.weight, last.input_layernorm.weight)


@pytest.mark.parametrize("engine", ["z2", *slow("z1", "z2_offload")])
def test_zero_that_reduces_every_micro_batch_gives_the_same_curve(engine, data, undisturbed, tmp_path):
    start(data, tmp_path, engine, zero_reduce_every_micro_batch=True, save_steps=0).succeed()
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(tmp_path, tag) == approx(curve(undisturbed, tag), abs=1e-4)


def test_fsdp_groups_of_several_blocks_follow_a_plain_loop(from_stock, stock_model, data):
    run = from_stock("fsdp", faults=[probes.Sets("tinyds.engines.native", "_GROUP_PARAMETERS", 5000)])  # two blocks
    assert curve(run) == approx(plain_loop(stock_model, data)[0]["train/loss"], abs=1e-4)


def test_zero_keeps_the_gradient_of_a_parameter_that_the_last_micro_batch_does_not_use():
    early, always = (torch.ones(2, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    local = LocalGradients([early, always], torch.float32)
    for _ in range(300):  # in bf16, 256 + 1 is 256
        local.add((early + always).sum())
    with local.joined_to(4 * always.sum()) as loss:
        loss.backward()
    assert (early.grad.tolist(), always.grad.tolist()) == ([300, 300], [304, 304])


@pytest.mark.parametrize("engine", ["fsdp", "z3"])
def test_a_save_in_many_rounds_holds_the_same_state(engine, data, undisturbed, tmp_path):
    small_rounds = [probes.Sets("tinyds.engines.base", "_SAVE_ROUND_ELEMENTS", 2000)]
    start(data, tmp_path, engine, 3, faults=small_rounds, stop_at_step=2).succeed()
    actual, expected = (
        {key: tensor for path in checkpoint(run, 2).glob("*.safetensors") for key, tensor in load_file(path).items()}
        for run in (tmp_path, undisturbed)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    sizes = [sum(path.stat().st_size for path in checkpoint(tmp_path, 2).glob(f"*-0000{n}-of-*")) for n in (1, 2, 3)]
    assert max(sizes) < 1.05 * min(sizes), "even though one embedding is nearly half of the model"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["z1", "z2", "z3"])
def test_zero_adds_many_bf16_micro_batches_without_rounding_them_away(engine, from_stock, data):
    many = {"max_steps": 1, "global_batch_size": 64, "per_device_train_batch_size": 1, "data.seq_len": 2, "ranks": 1}
    runs = [from_stock(each, precision="bf16", adam_beta1=0, max_grad_norm=0, **many) for each in ("fsdp", engine)]
    expected, actual = (load_file(checkpoint(run, 1) / "optimizer.safetensors") for run in runs)
    gradient = "model.layers.0.mlp.up_proj.weight.exp_avg"
    assert (actual[gradient] - expected[gradient]).norm() < 3e-3 * expected[gradient].norm()


def test_muon_follows_torchs_own_and_is_the_same_on_every_engine(from_stock, stock_model, data):
    alone = curve(from_stock("single", optim="muon"))
    assert alone == approx(
        plain_loop(stock_model, data, "torch's muon")[0]["train/loss"], abs=5e-3
    )  # torch's is in bf16
    assert alone != approx(plain_loop(stock_model, data)[0]["train/loss"], abs=5e-2)
    for engine, ranks in (("ddp", 2), ("fsdp", 3), ("z1", 2), ("z2_offload", 2), ("z3", 3)):
        assert curve(from_stock(engine, ranks=ranks, optim="muon")) == approx(alone, abs=1e-4), engine


@pytest.mark.parametrize("engine", ["fsdp", *slow("ddp")])
def test_on_two_nodes_muon_and_saves_stay_inside_each_and_give_the_same_curve(engine, data, tmp_path):
    chosen = {"optim": "muon", "per_device_train_batch_size": 3, "eval_steps": 0, "max_steps": 5}
    tinyds.train(settings(data, tmp_path / "alone", **chosen))
    arguments = words(settings(data, tmp_path / "nodes", engine=engine, stop_at_step=3, **chosen))
    job = Job("train", *arguments, ranks=4, nodes=2, faults=[probes.Recipients()])
    pairs = {(sender, receiver) for call in probes.reported(job.succeed(), "recipients") for sender, receiver in call}
    assert pairs == {(0, 1), (1, 0), (2, 3), (3, 2)}
    tinyds.train(settings(data, tmp_path / "nodes", **chosen))
    assert curve(tmp_path / "nodes") == approx(curve(tmp_path / "alone"), abs=1e-4)


@pytest.mark.parametrize(
    ("engine", "optim"), [("z2", "adamw"), ("fsdp", "muon"), *slow(("single", "adamw"), ("single", "muon"))]
)
def test_the_multipliers_and_muons_momentum_follow_a_plain_loop(engine, optim, from_stock, stock_model, data):
    chosen = {"matrix_lr_multiplier": 0.5, "embedding_lr_multiplier": 3}
    if optim == "muon":
        chosen["muon_momentum"] = 0.6
    run = from_stock(engine, optim=optim, **chosen)
    expected, model = plain_loop(stock_model, data, optim, **chosen)
    assert curve(run) == approx(expected["train/loss"], abs=1e-4)
    final = AutoModelForCausalLM.from_pretrained(run / "final")
    torch.testing.assert_close(final.state_dict(), model.state_dict(), atol=2e-4, rtol=0)
    for left_out in chosen:
        others = {name: value for name, value in chosen.items() if name != left_out}
        assert curve(run) != approx(plain_loop(stock_model, data, optim, **others)[0]["train/loss"], abs=1e-3), left_out


@pytest.mark.parametrize(("engine", "optim"), [("single", "muon"), *slow(("z3", "adamw"), ("fsdp", "muon"))])
def test_every_multiplier_that_matches_a_name_applies(engine, optim, from_stock, stock_model, data):
    by_name = {"*_proj.weight": 0.25, "*embed_tokens*": 1.5, "model.embed*": 2}
    run = from_stock(engine, optim=optim, matrix_lr_multiplier=2, lr_multipliers=json.dumps(by_name))
    expected, _ = plain_loop(stock_model, data, optim, matrix_lr_multiplier=0.5, embedding_lr_multiplier=3)
    assert curve(run) == approx(expected["train/loss"], abs=1e-4)


def test_a_multiplier_that_matches_no_name_is_refused(data, tmp_path):
    with pytest.raises(tinyds.UserError, match=r"q_proj in training.lr_multipliers matches no parameter"):
        tinyds.train(settings(data, tmp_path, lr_multipliers={"q_proj": 2}))


@pytest.mark.parametrize("engine", ["fsdp", "z2", *slow("single", "ddp", "z3")])
def test_masked_documents_train_and_evaluate_as_if_each_were_run_alone(engine, from_stock, stock_model, data):
    run = from_stock(engine, gradient_checkpointing=engine == "fsdp", **{"data.mask_documents": True})
    loss_of = reference.document_by_document(json.loads((data / "manifest.json").read_text())["eos_id"])
    expected, model = reference.plain_loop(stock_model, data, loss_of=loss_of)
    assert curve(run) == approx(expected["train/loss"], abs=1e-4)
    assert curve(run) != approx(plain_loop(stock_model, data)[0]["train/loss"], abs=1e-3)

    tokens = reference.tokens_of(data, "validation")
    windows = [tokens[None, start : start + 33] for start in range(0, len(tokens) - 1, 32)]
    nats = sum(loss_of(model, window).item() * (window.numel() - 1) for window in windows)
    assert [curve(run, "eval/loss")[-1], tinyds.evaluate(run)["loss"]] == approx(
        [nats / (len(tokens) - 1)] * 2, abs=1e-4
    )


@pytest.mark.parametrize(
    ("engine", "weights", "optimizer"),
    [("fsdp", 1 / 3, 1 / 3), ("z2", 1, 1 / 3), ("z3", 1 / 3, 1 / 3), *slow(("ddp", 1, 1), ("z1", 1, 1 / 3))],
)
def test_each_rank_holds_only_its_share(engine, weights, optimizer, data, tmp_path):
    """Between steps, by the size of the storage behind the tensors."""
    wide = {"model.hidden_size": 64, "model.intermediate_size": 128, "max_steps": 2, "save_steps": 0}
    job = start(data, tmp_path, engine, 3, faults=[probes.Holdings()], **wide).succeed()
    parameters = json.loads((tmp_path / "train_results.json").read_text())["parameters"]
    held = probes.reported(job, "holdings")
    assert len(held) == 3
    for rank in held:
        shares = {name: elements / parameters for name, elements in rank.items()}
        assert shares == approx({"weights": weights, "masters": optimizer, "moments": 2 * optimizer}, abs=0.03)


@pytest.mark.parametrize("engine", ["fsdp", "z3", *slow("single")])
def test_gradient_checkpointing_runs_each_block_again_in_the_backward_pass(engine, data, tmp_path):
    passes = {}
    for recomputing in (False, True):
        chosen = {"gradient_checkpointing": recomputing, "max_steps": 1, "per_device_train_batch_size": 6}
        job = start(data, tmp_path / str(recomputing), engine, faults=[probes.MlpPasses()], **chosen).succeed()
        passes[recomputing] = probes.reported(job, "mlp passes")[0]
    blocks, micro_batches = 2, 2 if engine == "single" else 1
    assert passes == {False: blocks * micro_batches, True: 2 * blocks * micro_batches}


@pytest.mark.parametrize("engine", ["single", "fsdp", "z2", "z3"])
def test_weights_that_the_library_has_moved_stop_the_run_at_its_first_step(engine, data, tmp_path):
    start(data, tmp_path, engine, faults=[probes.MovesWeights()]).fail(1, "moved the storage")
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (4, {"fsdp_shard_size": 2, "per_device_train_batch_size": 1}),
        (2, {"fsdp_reshard_after_forward": True}),
        (1, {}),
        *slow((4, {"fsdp_shard_size": 2, "per_device_train_batch_size": 1, "fsdp_reshard_after_forward": True})),
    ],
)
def test_other_fsdp_layouts_give_the_same_curve(ranks, changes, data, undisturbed, tmp_path):
    start(data, tmp_path, "fsdp", ranks, stop_at_step=5, **changes).succeed()
    start(data, tmp_path).succeed()
    for tag in ("train/loss", "train/grad_norm", "eval/loss"):
        assert curve(tmp_path, tag) == approx(curve(undisturbed, tag), abs=1e-4)


@pytest.mark.parametrize("engine", ["z2", *slow("fsdp", "single", "ddp", "z3")])
def test_fp16_backs_off_from_an_overflow_and_then_grows_its_scale(engine, data, tmp_path):
    planted = [faults.DeepSpeedAcceptsFp16(), faults.poisoned_steps(1, effect=faults.overflow)]
    scaled = {"precision": "fp16", "loss_scale": 1024, "loss_scale_window": 3}
    start(data, tmp_path, engine, faults=planted, stop_at_step=3, **scaled).succeed()
    start(data, tmp_path, "fsdp", **scaled).succeed()
    assert curve(tmp_path, "train/loss_scale") == [512, 512, 512, 1024, 1024, 1024, 2048, 2048]
    assert curve(tmp_path, "train/skipped_steps") == [1] * 8

    exact = tmp_path / "exact"
    start(data, exact, faults=[faults.poisoned_steps(1)], save_steps=0).succeed()
    assert curve(tmp_path) == approx(curve(exact), abs=5e-3)
    assert curve(tmp_path, "train/grad_norm") == approx(curve(exact, "train/grad_norm"), rel=1e-2)


@pytest.mark.parametrize("precision", ["bf16", *slow("fp32")])
def test_a_step_that_is_not_finite_on_one_rank_is_skipped_by_all(precision, data, tmp_path):
    """The second step is spoilt. All engines must then go on from the weights and moments of the first."""
    curves = {}
    for engine in ("ddp", "fsdp", "z1", "z2", "z3", "z2_offload", "z3_offload")[:: 1 if precision == "fp32" else 2]:
        run, spoilt = tmp_path / engine, [faults.poisoned_steps(2, rank=1)]
        job = start(data, run, engine, faults=spoilt, precision=precision, max_steps=4, save_steps=0).succeed()
        assert "1 step(s) skipped" in job.output
        assert curve(run, "train/skipped_steps") == [0, 1, 1, 1] and "train/loss" not in rows(run)[1]
        assert json.loads((checkpoint(run, 4) / "trainer_state.json").read_text())["optimizer_updates"] == 3
        curves[engine] = curve(run)
        assert curves[engine] == approx(curves["ddp"], abs=1e-4 if precision == "fp32" else 1e-2), engine


def test_the_logged_loss_is_the_mean_since_the_last_line_even_across_a_pause(data, undisturbed, tmp_path):
    start(data, tmp_path, "ddp", logging_steps=3, stop_at_step=5).succeed()
    start(data, tmp_path, logging_steps=3).succeed()
    each = curve(undisturbed)
    assert curve(tmp_path) == approx([sum(each[:3]) / 3, sum(each[3:6]) / 3, sum(each[6:]) / 2], abs=1e-5)


def test_a_rank_with_no_evaluation_window_does_not_hang_the_others(data, tmp_path):
    start(data, tmp_path, "z3", max_eval_tokens=32, eval_steps=1, max_steps=2).succeed()
    model = AutoModelForCausalLM.from_pretrained(checkpoint(tmp_path, 2))
    assert curve(tmp_path, "eval/loss")[-1] == approx(
        reference.split_loss(model, reference.tokens_of(data, "validation"), 32)
    )
    assert len(curve(tmp_path, "eval/loss")) == 2
