"""Distillation follows trl's loss in a plain loop, and its teacher is counted, sharded and never saved."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from support import probes, reference
from support.cases import slow
from support.jobs import ROOT
from support.pretend_cuda import PretendCuda
from support.runs import checkpoint, curve, settings, start, words
from support.tuning import RELAY, tensors_in
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tinyds
from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.kernels import distill as kernel
from tinyds.kernels.attention import Attention
from tinyds.losses.base import Loss
from tinyds.losses.distill import distill
from tinyds.models.language_model import LanguageModel
from tinyds.models.probe import Head, Traits
from tinyds.models.skeleton import adapt_stock

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
CHOSEN = {"loss.type": "distill", "loss.temperature": 2, "loss.alpha": 0.75}


def saved_teacher(folder, data, **fields):
    """A GPT-2 of another width, whose dropout must stay off."""
    torch.manual_seed(1)
    config = AutoConfig.for_model(
        "gpt2", **{"vocab_size": 301, "n_embd": 24, "n_layer": 2, "n_head": 2, "initializer_range": 0.3} | fields
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(data / "tokenizer").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def teacher(data, tmp_path_factory):
    return saved_teacher(tmp_path_factory.mktemp("teacher"), data)


@pytest.fixture(scope="module")
def plain(stock_model, teacher, data):
    from trl.experimental.gkd import GKDTrainer

    frozen, divergences = AutoModelForCausalLM.from_pretrained(teacher).eval().requires_grad_(False), []

    def loss_of(model, windows):
        logits, labels = model(windows[:, :-1]).logits, windows[:, 1:]
        divergence = GKDTrainer.generalized_jsd_loss(
            logits, frozen(windows[:, :-1]).logits, labels, beta=0, temperature=2
        )
        divergences.append(divergence.item())
        return 0.75 * 2**2 * divergence + 0.25 * F.cross_entropy(logits.mT, labels)

    return reference.plain_loop(stock_model, data, loss_of=loss_of)[0] | {"train/kl": divergences}


@pytest.fixture
def model(stock_model, teacher):
    return {"model.pretrained": stock_model, "loss.teacher": teacher, **CHOSEN}


def test_distillation_follows_trls_loss_across_the_engines(model, plain, stock_model, teacher, data, tmp_path):
    total = sum(each.numel() for folder in (stock_model, teacher) for each in tensors_in(folder).values())
    for engine, pause in RELAY:
        changes = {"stop_at_step": pause, "fsdp_reshard_after_forward": True, "faults": [probes.Holdings(pause or 8)]}
        job = start(data, tmp_path, engine, model=model, **changes).succeed()
        assert engine in ("single", "z2") or all(
            held["weights"] < 0.7 * total for held in probes.reported(job, "holdings")
        )
    for tag in ("train/loss", "train/grad_norm", "train/kl"):
        assert curve(tmp_path, tag) == approx(plain[tag], abs=1e-5)
    assert tensors_in(checkpoint(tmp_path, 8)).keys() == tensors_in(stock_model).keys()


@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        ("ddp", {"faults": [PretendCuda()], "torch_compile": False}),
        *slow(
            ("single", {"torch_compile": True}),
            ("single", {"precision": "fp16", "loss_scale": 128}),
            ("fsdp", {"sequence_parallel_size": 2}),
            ("fsdp", {"fsdp_reshard_after_forward": False, "gradient_checkpointing": True}),
            ("z1", {}),
            ("z3_offload", {"faults": [PretendCuda()], "torch_compile": False}),
        ),
    ],
)
def test_in_16_bits(engine, changes, model, plain, data, tmp_path):
    start(data, tmp_path, engine, model=model, **{"precision": "bf16"} | changes).succeed()
    assert curve(tmp_path) == approx(plain["train/loss"], abs=0.03)


def built(kind, head, vocabulary, teacher=None, **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    module = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, vocab_size=vocabulary, **sizes, **fields)
    ).eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    attention = Attention(torch.device("cpu"), "fp32", False, False)
    return module, LanguageModel(adapt_stock(module), Traits(head, True, False, 0), attention, teacher=teacher)


@pytest.mark.parametrize(("temperature", "alpha"), [(1, 1), (3, 1), (1, 0.5), (0.5, 0)])
@pytest.mark.parametrize(
    ("students", "teachers", "is_fused"), [(77, 77, True), (80, 77, True), (77, 80, True), (80, 77, False)]
)
def test_any_heads_and_spare_ids_have_autograds_gradients(
    temperature, alpha, students, teachers, is_fused, monkeypatch
):
    monkeypatch.setattr(kernel, "chunk_tokens", lambda *_: 5)
    torch.manual_seed(0)
    frozen, teacher = built("phi", Head(None) if is_fused else None, teachers)
    student, model = built("nanochat", Head(2.0), students, teacher, final_logit_softcapping=2.0, num_key_value_heads=2)
    inputs, targets = torch.randint(77, (2, 3, 7))
    targets = targets.masked_fill(torch.rand(3, 7) < 0.3, IGNORED)

    logits, wanted = student(inputs).logits, (frozen(inputs).logits.detach()[..., :77] / temperature).softmax(-1)
    divergence = F.kl_div((logits / temperature).log_softmax(-1)[..., :77], wanted, reduction="none").sum(-1)
    cross_entropy = F.cross_entropy(logits.mT, targets, reduction="sum")
    expected = alpha * temperature**2 * divergence[targets != IGNORED].sum() + (1 - alpha) * cross_entropy
    loss = Loss(lambda *both, teacher: distill(*both, teacher, temperature, alpha), has_teacher=True)
    actual = loss.total(model, MicroBatch(inputs, targets, None))
    assert actual.item() == approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(each, list(student.parameters())) for each in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_your_own_loss_may_take_the_teacher(model, plain, data, tmp_path):
    def by_hand(model, batch, teacher, temperature, alpha):
        def divergence(logits, teachers):
            return F.kl_div(
                (logits / temperature).log_softmax(-1), (teachers / temperature).softmax(-1), reduction="none"
            ).sum(-1)

        output = model(batch)
        return alpha * temperature**2 * output.map_logits(divergence, teacher(batch)) - (1 - alpha) * output.logprobs()

    class AsAClass:
        def __init__(self, temperature, alpha):
            self.weights = temperature, alpha

        def __call__(self, model, batch, teacher):
            return by_hand(model, batch, teacher, *self.weights)

    for loss in (by_hand, AsAClass):
        tinyds.train(settings(data, tmp_path / loss.__name__, model=model), loss=loss)
        assert curve(tmp_path / loss.__name__) == approx(plain["train/loss"], abs=1e-5)


def test_a_teacher_of_your_own_class_needs_trust_and_teaches_lora(stock_model, data, tmp_path, cli):
    own = {
        "model.module": f"{ROOT}/examples/encoder_lm.py:EncoderLM",
        "model.width": 20,
        "model.layers": 2,
        "model.heads": 2,
    }
    tinyds.train(settings(data, tmp_path / "teacher", model=own, max_steps=2))
    model = {
        "model.pretrained": stock_model,
        "lora.rank": 2,
        "loss.type": "distill",
        "loss.teacher": tmp_path / "teacher",
    }
    assert "--trust-remote-code" in cli("plan", *words(settings(data, tmp_path / "run", model=model)))[2]
    model["model.trust_remote_code"] = True
    tinyds.train(settings(data, tmp_path / "one", model=model, max_steps=2))
    start(data, tmp_path / "two", "z3", model=model, max_steps=2).succeed()
    assert curve(tmp_path / "two") == approx(curve(tmp_path / "one"), abs=1e-5)


def test_plan_counts_the_teacher(model, stock_model, teacher, data, tmp_path, cli):
    alone, taught = (
        json.loads(cli("plan", "--json", "--world-size", 2, *words(settings(data, tmp_path, model=each)))[1])
        for each in ({"model.pretrained": stock_model}, model)
    )
    parameters = sum(each.numel() for each in tensors_in(teacher).values())
    assert taught["teacher_parameters"] == parameters and taught["checkpoint_bytes"] == alone["checkpoint_bytes"]
    assert taught["memory_bytes_per_rank"]["ddp"] >= alone["memory_bytes_per_rank"]["ddp"] + 4 * parameters
    assert taught["flops"] > alone["flops"]


def test_a_teacher_that_does_not_fit_or_has_changed_is_refused(model, teacher, data, foreign_data, tmp_path, cli):
    def train(*extra):
        status, _, errors = cli("train", *words(settings(data, tmp_path / "run", model=model, stop_at_step=1)), *extra)
        return errors if status == 2 else ""

    assert "another tokenizer" in train(f"loss.teacher={saved_teacher(tmp_path / 'foreign', foreign_data)}")
    assert "a context of 16" in train(f"loss.teacher={saved_teacher(tmp_path / 'short', data, n_positions=16)}")
    assert "Add loss.teacher=VALUE" in train("loss.teacher=null")
    assert "cannot be 2" in train("loss.alpha=2")
    assert "loss.teacher has no effect" in train("loss.type=cross_entropy")
    assert not train(f"loss.teacher={shutil.copytree(teacher, tmp_path / 'copy')}")
    assert "have changed since step 1" in train(f"loss.teacher={saved_teacher(tmp_path / 'copy', data, n_layer=1)}")
