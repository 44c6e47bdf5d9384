"""A loss is one function of the model and a batch, and is the same on every engine."""

import functools
import shutil

import pytest
import torch
import torch.nn.functional as F
import yaml
from pytest import approx
from support import reference
from support.cases import slow
from support.jobs import Job
from support.losses import LOSSES, Z_WEIGHT, PlainFocalWithZLoss, focal_with_z_loss, plain_z_loss
from support.runs import curve, settings, start
from transformers import AutoConfig, AutoModelForCausalLM

import tinyds
from tinyds import UserError
from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.kernels import loss_cpu, loss_cuda
from tinyds.kernels.attention import Attention
from tinyds.kernels.loss import FusedHead, token_losses
from tinyds.losses.base import Loss
from tinyds.losses.cross_entropy import cross_entropy
from tinyds.models import language_model
from tinyds.models.language_model import LanguageModel
from tinyds.models.probe import Head, Traits
from tinyds.models.skeleton import adapt_stock

SIZES = {"vocab_size": 77, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
HEADS = {
    "plain": ("llama", {}, Head(None)),
    "bias": ("phi", {}, Head(None)),
    "soft cap": ("nanochat", {"final_logit_softcapping": 2.0, "num_key_value_heads": 2}, Head(2.0)),
    "unfused": ("granite", {"logits_scaling": 4.0}, None),
}


def built(name):
    kind, fields, head = HEADS[name]
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **fields)).eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    traits = Traits(head, separates_documents=True, sparse_attention=False, saved_values_per_token=0)
    return module, LanguageModel(adapt_stock(module), traits, Attention(torch.device("cpu"), "fp32", False, False))


@pytest.fixture
def batch():
    torch.manual_seed(0)
    inputs, targets = torch.randint(77, (2, 3, 7))
    return MicroBatch(inputs, targets.masked_fill(torch.rand(3, 7) < 0.3, IGNORED), None)


@pytest.mark.parametrize("name", HEADS)
def test_logprobs_and_logits_beside_a_teachers_have_autograds_gradients(name, batch, monkeypatch):
    monkeypatch.setattr(language_model, "chunk_tokens", lambda *_: 5)
    (student, model), (teacher, teacher_model) = built(name), built("plain")
    scored, weights = batch.targets_BT != IGNORED, torch.randn(3, 7)

    def divergence(logits, teachers):
        return F.kl_div(logits.log_softmax(-1), teachers.softmax(-1), reduction="none").sum(-1)

    def loss(model, batch):
        with torch.no_grad():
            teachers = teacher_model(batch)
        own = model(batch)
        distance = own.map_logits(divergence, teachers)
        return weights * own.logprobs() + distance, {"distance": distance}

    logits = student(batch.inputs_BT).logits
    distance = divergence(logits, teacher(batch.inputs_BT).logits.detach())
    logprobs = -F.cross_entropy(logits.mT, batch.targets_BT, reduction="none")
    expected, actual = (weights * logprobs + distance)[scored].sum(), Loss(loss).total(model, batch)
    assert actual.item() == approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(each, list(student.parameters())) for each in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)
    assert model.metrics.scalars(model.metrics.sums) == {"train/distance": approx(distance[scored].mean().item())}


@pytest.mark.parametrize("name", HEADS)
def test_an_output_that_was_made_without_gradients_never_gets_any(name, batch):
    _, model = built(name)
    with torch.no_grad():
        teachers = model(batch)
    assert not teachers.map_logits(lambda logits: logits.sum(-1)).requires_grad
    assert not teachers.logprobs().requires_grad


def test_a_loss_keeps_no_logits_for_the_backward_pass(batch):
    _, model = built("plain")
    widths = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: widths.extend(tensor.shape[-1:]), lambda _: None):
        Loss(focal_with_z_loss).total(model, batch)
    assert widths and SIZES["vocab_size"] not in widths


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("scale", [0, 1e-9, 1e6])
def test_the_gpus_kernel_takes_token_weights_of_any_size(dtype, scale, monkeypatch):
    monkeypatch.setattr(loss_cpu, "losses_and_gradients", lambda *_: None)
    monkeypatch.setattr(loss_cuda, "chunk_tokens", lambda *_: 4)
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 4, requires_grad=True), torch.randn(30, 4, requires_grad=True)
    targets, weights = torch.randint(30, (9,)), scale * torch.randn(9)
    with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
        actual = token_losses(hidden, FusedHead.of(weight), targets)
    expected = F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    gradients = (torch.autograd.grad(losses, (hidden, weight), weights) for losses in (actual, expected))
    torch.testing.assert_close(*gradients, atol=scale * (1e-5 if dtype == torch.float32 else 1e-2), rtol=0)


@pytest.fixture(scope="module")
def plain(stock_model, data):
    loss = PlainFocalWithZLoss()
    figures, _ = reference.plain_loop(stock_model, data, loss_of=loss)
    return figures | {"train/z": loss.z}


@pytest.fixture
def train(stock_model, data, tmp_path):
    model = {"model.pretrained": stock_model, "loss.type": f"{LOSSES}:focal_with_z_loss"}
    return functools.partial(start, data, tmp_path, model=model)


def test_a_loss_follows_its_plain_loop_across_engines_and_split_sequences(train, plain, tmp_path):
    train("single", stop_at_step=2).succeed()
    train("fsdp", stop_at_step=4, sequence_parallel_size=2, fsdp_reshard_after_forward=True).succeed()
    train("z2", stop_at_step=6).succeed()
    train("z3", gradient_checkpointing=True).succeed()
    for tag in ("train/loss", "train/grad_norm", "train/z"):
        assert curve(tmp_path, tag) == approx(plain[tag], rel=2e-5, abs=1e-4)


@pytest.mark.parametrize(
    ("engine", "precision"), slow(("ddp", "fp16"), ("fsdp", "bf16"), ("z1", "bf16"), ("z3_offload", "bf16"))
)
def test_a_loss_follows_its_plain_loop_in_16_bits(engine, precision, train, plain, tmp_path):
    train(engine, precision=precision, **({"loss_scale": 128} if precision == "fp16" else {})).succeed()
    assert curve(tmp_path) == approx(plain["train/loss"], abs=0.05)


def test_z_loss_is_a_setting_that_the_run_records_and_holds_to(stock_model, data, tmp_path):
    figures, _ = reference.plain_loop(stock_model, data, loss_of=plain_z_loss)
    train = functools.partial(start, data, tmp_path, model={"model.pretrained": stock_model})
    train("single", stop_at_step=4, **{"loss.z_loss": Z_WEIGHT}).succeed()
    Job("train", "--config", str(tmp_path / "config.yaml"), "--ds_config", "z3", ranks=2).succeed()
    assert curve(tmp_path) == approx(figures["train/loss"], rel=2e-5)
    terms = zip(curve(tmp_path, "train/cross_entropy"), curve(tmp_path, "train/z"), strict=True)
    assert [cross_entropy + Z_WEIGHT * z for cross_entropy, z in terms] == approx(figures["train/loss"], rel=2e-5)
    with pytest.raises(UserError, match=r"no effect: loss.z_loss was 0.01, and is now 0.5"):
        tinyds.train({"loss.z_loss": 0.5}, config=tmp_path / "config.yaml")


@pytest.mark.parametrize("name", HEADS)
def test_z_loss_has_autograds_value_and_gradients(name, batch):
    module, model = built(name)
    logits = module(batch.inputs_BT).logits
    losses = F.cross_entropy(logits.mT, batch.targets_BT, reduction="none") + 0.3 * logits.logsumexp(-1).square()
    expected = losses[batch.targets_BT != IGNORED].sum()
    actual = Loss(functools.partial(cross_entropy, z_loss=0.3)).total(model, batch)
    assert actual.item() == approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(each, list(module.parameters())) for each in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_loss_that_is_far_from_the_cross_entropy_is_no_divergence(data, tmp_path):
    assert not tinyds.train(settings(data, tmp_path / "changed", stop_at_step=4)).diverged
    assert not tinyds.train(settings(data, tmp_path / "changed", **{"loss.z_loss": 0.5})).diverged
    scaled = tinyds.train(settings(data, tmp_path / "scaled"), loss=lambda model, batch: -model(batch).logprobs() / 9)
    assert not scaled.diverged


def test_a_run_from_before_the_loss_settings_is_held_to_the_cross_entropy(finished, data):
    shutil.rmtree(finished / "checkpoints")
    record = yaml.safe_load((finished / "config.yaml").read_text())
    del record["loss"]
    (finished / "config.yaml").write_text(yaml.safe_dump(record))
    with pytest.raises(UserError, match=r"loss.z_loss was 0.0, and is now 0.1"):
        tinyds.train(settings(data, finished, **{"loss.z_loss": 0.1}))
