"""Our loss is the stock model's, on any dense architecture."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from support import reference
from transformers import AutoModelForCausalLM

from tinyds import UserError
from tinyds.config.schema import ModelSettings
from tinyds.data.loader import IGNORED, Batcher, MicroBatch
from tinyds.data.manifest import Manifest
from tinyds.engines.runner import Runner
from tinyds.kernels import attention_cpu, loss_cpu, loss_cuda
from tinyds.kernels.attention import Attention
from tinyds.kernels.loss import FusedHead, summed_loss, token_losses
from tinyds.models.config import model_config
from tinyds.models.language_model import LanguageModel
from tinyds.models.skeleton import adapt_stock
from tinyds.models.spec import ModelSpec
from tinyds.models.stock import StockBuilder
from tinyds.runtime import hardware

DATA = Manifest(block_size=16, dtype="uint16", vocab_size=101, bos_id=None, eos_id=100, fingerprint="", splits={})
CPU = torch.device("cpu")
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
MLP = {"intermediate_size": 48}
FUSED = {
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gpt_neox": MLP,
    "opt": {"ffn_dim": 48, "do_layer_norm_before": False, "word_embed_proj_dim": 24},
    "llama": MLP | {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "arcee": MLP,
    "mistral": MLP | {"sliding_window": 5},
    "qwen3": MLP | {"head_dim": 16},
    "gemma2": MLP | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "olmo2": MLP,
    "nanochat": MLP | {"final_logit_softcapping": 2.0},
    "bloom": {},
    "mpt": {},
    "falcon": {"alibi": True},
    "phi": MLP,  # whose head has a bias
}
STOCK = {"cohere": MLP | {"use_qk_norm": True}, "granite": MLP | {"logits_scaling": 4.0}}


def spec_of(data=DATA, **fields):
    settings = ModelSettings(**fields)
    return ModelSpec.of(
        settings, StockBuilder(settings, model_config(settings, data)), data.vocab_size, data.block_size
    )


def run(function, spec, model, batch, precision="fp32"):
    attention = Attention(CPU, precision, False, spec.traits.sparse_attention)
    return Runner(LanguageModel(adapt_stock(model), spec.traits, attention))(function, *batch)


def summed(model, batch):
    return model(batch).cross_entropy()


def batch_of(windows):
    return MicroBatch(windows[:, :-1], windows[:, 1:], None)


def built(kind):
    spec = spec_of(model_type=kind, **SHAPE, **(FUSED | STOCK)[kind])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(spec.config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # large enough for a cap or a scale to matter
            parameter.add_(0.2 * torch.randn_like(parameter))
    return spec, model


@pytest.mark.parametrize("kind", FUSED | STOCK)
def test_the_loss_and_its_gradients_are_the_stock_models(kind):
    spec, model = built(kind)
    assert (spec.traits.head is not None) == (kind in FUSED)
    windows = torch.randint(101, (3, 13))
    stock = reference.stock_loss(model, windows)
    ours = run(summed, spec, model, batch_of(windows)) / 36
    assert ours.item() == approx(stock.item(), abs=1e-5)
    each = run(lambda model, batch: -model(batch).logprobs(), spec, model, batch_of(windows))
    torch.testing.assert_close(each.flatten(), reference.stock_loss(model, windows, "none"), atol=1e-5, rtol=1e-5)
    parameters = list(model.parameters())
    expected = torch.autograd.grad(stock, parameters)
    for loss in (ours, each.mean()):
        torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected)


@pytest.mark.parametrize("kind", FUSED | STOCK)
def test_initial_weights_are_drawn_as_transformers_draws_them(kind):
    spec = spec_of(model_type=kind, **SHAPE, **(FUSED | STOCK)[kind])
    torch.manual_seed(0)
    stock = dict(AutoModelForCausalLM.from_config(spec.config).named_parameters())
    ours, again, other = (dict(spec.initial_weights(seed)) for seed in (1, 1, 2))
    assert ours.keys() == stock.keys()
    for name, tensor in ours.items():
        assert tensor.std().item() == approx(stock[name].std().item(), rel=0.2), name
        assert tensor.mean().item() == approx(stock[name].mean().item(), abs=0.01), name
        assert torch.equal(tensor, again[name]) and (tensor.std() == 0 or not torch.equal(tensor, other[name]))


@pytest.mark.parametrize("seed", range(12))
def test_the_fused_loss_equals_cross_entropy_at_any_shape(seed, monkeypatch):
    """Some seeds have logits so far apart that exp would overflow without care."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(loss_cpu, "CHUNK_TOKENS", draw.choice([1, 7, 512]))
    monkeypatch.setattr(loss_cuda, "chunk_tokens", lambda *_: loss_cpu.CHUNK_TOKENS)
    rows, width, vocabulary = draw.randint(2, 40), draw.randint(1, 9), draw.choice([2, 77, 9001])
    cap, spread = draw.choice([None, None, 3.0]), draw.choice([1, 1, 60])
    hidden = (spread * torch.randn(rows, width)).requires_grad_()
    weight = torch.randn(vocabulary, width, requires_grad=True)
    targets = torch.randint(vocabulary, (rows,)).index_fill(0, torch.tensor([1]), IGNORED)
    logits = hidden.double() @ weight.double().T
    expected = F.cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets, reduction="sum")
    actual = summed_loss(hidden, FusedHead.of(weight, soft_cap=cap), targets)
    assert actual.item() == approx(expected.item(), rel=1e-5)
    with torch.no_grad():
        assert summed_loss(hidden, FusedHead.of(weight, soft_cap=cap), targets).item() == approx(actual.item())
    gradients = (torch.autograd.grad(0.3 * loss, (hidden, weight)) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-5 * spread, rtol=1e-3)


@pytest.mark.parametrize("offset", [-200, 200])
def test_logits_that_are_all_far_from_zero_stay_on_the_cpus_kernel(offset, monkeypatch):
    """GPT-2's own are near -100."""
    monkeypatch.setattr(loss_cuda, "losses_and_gradients", None)
    torch.manual_seed(0)
    hidden, weight = F.pad(torch.randn(9, 4), (0, 1), value=offset), F.pad(torch.randn(2000, 4), (0, 1), value=1)
    targets = torch.randint(2000, (9,))
    expected = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    torch.testing.assert_close(
        token_losses(hidden, FusedHead.of(weight), targets).double(), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("cap", [None, 30.0])
def test_in_bf16_a_confident_prediction_keeps_its_loss_and_gradient(cap):
    weight = (3 * torch.eye(8)).requires_grad_()
    hidden, targets = 3 * torch.eye(8), torch.arange(8)  # each target has a probability of 0.999
    logits = hidden @ weight.T
    expected = F.cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets, reduction="sum")
    with torch.autocast("cpu", torch.bfloat16):
        actual = summed_loss(hidden, FusedHead.of(weight, soft_cap=cap), targets)
    assert actual.item() == approx(expected.item(), rel=0.1)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (actual, expected)), rtol=0.1, atol=0)


def test_in_fp16_the_heads_gradient_may_pass_fp16s_range_before_it_is_scaled():
    hidden, weight = torch.full((512, 1), 400.0), torch.zeros(2, 1, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        summed_loss(hidden, FusedHead.of(weight), torch.zeros(512, dtype=torch.long)).backward()
    assert weight.grad.flatten().tolist() == [-512 * 400 / 2, 512 * 400 / 2]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "mistral", "nanochat"])
def test_the_usual_architectures_give_sdpa_no_dense_mask(kind, monkeypatch):
    monkeypatch.setattr(attention_cpu, "MASKED_BAND_ROWS", 4)
    sdpa, scores = F.scaled_dot_product_attention, []

    def recording(query, key, *args, **options):
        scores.append(query.size(2) * key.size(2))
        return sdpa(query, key, *args, **options)

    spec, model = built(kind)
    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    stream = torch.arange(41) % 8 + 93  # every eighth token is the EOS
    run(summed, spec, model, Batcher(1, 40, 100, CPU).collate([stream.numpy()]))
    assert max(scores) <= 8 * 8


@pytest.mark.parametrize("kind", FUSED | STOCK)
def test_any_architecture_keeps_its_loss_under_the_tuned_attention(kind, monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(hardware, "has_amx", lambda: False)
    spec, model = built(kind)
    windows = torch.randint(101, (3, 13))
    with torch.autocast("cpu", torch.bfloat16):
        ours = run(summed, spec, model, batch_of(windows), "bf16") / 36
    assert ours.item() == approx(reference.stock_loss(model, windows).item(), rel=1e-2)


def test_tuning_keeps_fp32_products_exact_and_is_undone():
    torch.manual_seed(0)
    left, right = torch.randn(2, 300, 300)
    with hardware.fast_matrix_products(torch.device("cpu"), tf32=True):
        torch.testing.assert_close((left @ right).double(), left.double() @ right.double(), atol=2e-4, rtol=0)
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("kind", FUSED | STOCK)
def test_masked_documents_equal_the_documents_run_one_by_one(kind):
    spec, model = built(kind)
    documents = [torch.cat([torch.randint(100, (length,)), torch.tensor([100])]) for length in (3, 0, 6, 2)]
    stream = torch.cat([*documents, torch.tensor([5])])
    batch = Batcher(1, len(stream) - 1, 100, torch.device("cpu")).collate([stream.numpy()])
    with torch.no_grad():
        logits = torch.cat([model(input_ids=document[None]).logits[0] for document in documents])
        packed = run(summed, spec, model, batch).item()
    assert packed == approx(F.cross_entropy(logits, stream[1:], reduction="sum").item(), abs=1e-4)
    assert spec.traits.separates_documents == (kind not in ("bloom", "mpt"))


def test_an_archai_file_gives_its_published_size(tmp_path):
    fields = {"arch_type": "gpt2", "d_inner": 768, "d_model": 128, "dropatt": 0.0, "max_sequence_length": 1024}
    (tmp_path / "gpt2_pareto").write_text(json.dumps(fields | {"n_head": 4, "n_layer": 4, "vocab_size": 50257}))
    spec = spec_of(config=str(tmp_path / "gpt2_pareto"))
    assert round(spec.size.non_embedding_parameters / 1e6, 2) == 1.06
    assert (spec.config.vocab_size, spec.config.attn_pdrop, spec.config.eos_token_id) == (50257, 0, 100)


def test_a_plain_mlp_has_two_matrices_and_the_stated_activation():
    gated, plain = (spec_of(mlp_type=kind, activation="gelu", **SHAPE, **MLP) for kind in ("gated", "plain"))
    assert gated.size.parameters - plain.size.parameters == 2 * 32 * 48
    assert (plain.mlp_type, plain.activation, plain.attention) == ("plain", "gelu", "sdpa")


def test_norms_and_biases_do_not_decay_even_in_two_dimensions():
    for kind in ("gpt2", "cohere"):
        roles = built(kind)[0].roles
        assert {name for name, role in roles.items() if role == "vector"} == {
            name for name in roles if any(part in name for part in ("norm", "ln_", "bias"))
        }


def test_init_overrides_set_the_named_modules():
    weights = dict(spec_of(init_overrides={"o_proj": 0, "embed_tokens": 1}, **SHAPE, **MLP).initial_weights(0))
    assert not weights["model.layers.1.self_attn.o_proj.weight"].any()
    assert weights["model.embed_tokens.weight"].std().item() == approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hiden_size": 8}, "Did you mean hidden_size"),
        ({"n_embd": 8}, "n_embd is not a setting of a llama model"),
        ({"learning_rate": 1}, "Did you mean training.learning_rate"),
        ({"model_type": "lama"}, "Did you mean llama"),
        ({"model_type": "dots1", "n_routed_experts": 4, "n_shared_experts": 1}, "balanced in a way"),
        ({"model_type": "bert"}, "attends to later tokens"),
        ({"activation": "sillu"}, "Did you mean silu"),
        ({"num_attention_heads": 5}, "do not make a llama model"),
        ({"hidden_size": "wide"}, "do not make a llama model"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"tied_layers": {2: 0}}, "they are 0 to 1"),
        ({"tied_layers": {1: 1}}, "itself tied"),
        ({"init_overrides": {"oproj": 0}}, "Did you mean o_proj"),
        ({"model_type": "qwen3", "mlp_type": "plain"}, "cannot have a plain MLP"),
    ],
)
def test_a_wrong_model_setting_is_named(fields, message):
    with pytest.raises(UserError, match=message):
        spec_of(**SHAPE | MLP | fields)
