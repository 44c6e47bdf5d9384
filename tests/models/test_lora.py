"""LoRA and `model.freeze` follow peft and a plain loop, and their checkpoints hold only what trains."""

import json
import shutil

import peft
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file
from support import own_models, probes, reference
from support.cases import slow
from support.chats import conversations, write_chats
from support.pretend_cuda import PretendCuda
from support.runs import checkpoint, curve, settings, start, words
from support.tuning import RELAY, tensors_in
from transformers import AutoConfig, AutoModelForCausalLM

import tinyds

LORA = {"lora.rank": 3, "lora.alpha": 6}


def under_peft(base, data, folder, lora=LORA, **config):
    """peft's own model, with the A matrices that tinyds starts from."""
    chosen = settings(data, folder / "start", model={"model.pretrained": base, **lora}, max_steps=1, learning_rate=0)
    adapter = tinyds.export(tinyds.train(chosen).run, folder / "adapter", adapter=True)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 6, "target_modules": "all-linear"} | config)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    initial = load_file(adapter / "adapter_model.safetensors")
    assert initial.keys() == peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    peft.set_peft_model_state_dict(model, initial)
    return model


@pytest.fixture(scope="module")
def plain(stock_model, data, tmp_path_factory):
    return reference.plain_loop(under_peft(stock_model, data, tmp_path_factory.mktemp("peft")), data)


@pytest.fixture(scope="module")
def tuned(stock_model, data, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned") / "run"
    for engine, pause in RELAY:
        changes = {"stop_at_step": pause, "gradient_checkpointing": engine != "z2", "fsdp_reshard_after_forward": True}
        job = start(data, run, engine, model={"model.pretrained": stock_model, **LORA}, **changes).succeed()
        assert "LoRA of rank 3 on 21 layers" in job.output and "warning" not in job.output
    return run


def assert_same_logits(model, other, data):
    ids = reference.tokens_of(data)[None, :32]
    torch.testing.assert_close(model.eval()(ids).logits, other.eval()(ids).logits, atol=2e-5, rtol=0)


def test_lora_follows_peft_across_the_engines(tuned, plain):
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(tuned, tag) == approx(plain[0][tag], abs=1e-5)


def test_the_final_model_is_merged_and_the_adapter_opens_in_peft(tuned, plain, stock_model, data, tmp_path):
    final, report = AutoModelForCausalLM.from_pretrained(tuned / "final", output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(final, plain[1], data)
    adapter = tinyds.export(tuned, tmp_path / "adapter", adapter=True)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), plain[1], data)
    assert "q_proj" in json.loads((adapter / "adapter_config.json").read_text())["target_modules"]


def test_a_checkpoint_holds_only_what_trains_and_every_command_opens_it(tuned, data, tmp_path):
    last = checkpoint(tuned, 8)
    assert {name.rpartition(".")[2] for name in tensors_in(last, "trained")} == {"lora_A", "lora_B"}
    with pytest.raises(OSError):  # and does not make the other weights up
        AutoModelForCausalLM.from_pretrained(last)
    assert tinyds.evaluate(checkpoint(tuned, 4))["loss"] == approx(curve(tuned, "eval/loss")[1], abs=1e-5)
    assert tinyds.generate(last, "the", temperature=0) == tinyds.generate(tuned, "the", temperature=0)
    torch.testing.assert_close(tensors_in(tinyds.export(last, tmp_path / "out")), tensors_in(tuned / "final"))
    on_top = tinyds.train(settings(data, tmp_path / "next", model={"model.pretrained": last, **LORA}, max_steps=1))
    assert curve(on_top.run, "eval/loss")[0] == approx(curve(tuned, "eval/loss")[-1], abs=1e-5)
    assert tinyds.evaluate(checkpoint(on_top.run, 1))["loss"] == approx(on_top.results["eval"]["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        ("ddp", {"faults": [PretendCuda()], "torch_compile": False}),
        *slow(
            ("single", {"torch_compile": True, "gradient_checkpointing": True}),
            ("single", {"precision": "fp16", "loss_scale": 128}),
            ("fsdp", {"torch_compile": True}),
            ("fsdp", {"sequence_parallel_size": 2}),
            ("z1", {}),
            ("z3", {"torch_compile": True}),
            ("z2_offload", {"faults": [PretendCuda()], "torch_compile": False}),
            ("z3_offload", {"faults": [PretendCuda()], "torch_compile": False}),
        ),
    ],
)
def test_in_16_bits_the_base_is_still_merged_exactly(engine, changes, plain, stock_model, data, tmp_path):
    model = {"model.pretrained": stock_model, **LORA}
    start(data, tmp_path, engine, model=model, **{"precision": "bf16"} | changes).succeed()
    assert curve(tmp_path) == approx(plain[0]["train/loss"], abs=0.01)
    base, trained, final = (
        tensors_in(stock_model),
        tensors_in(checkpoint(tmp_path, 8), "trained"),
        tensors_in(tmp_path / "final"),
    )
    layer = "model.layers.1.mlp.up_proj"
    torch.testing.assert_close(
        final[f"{layer}.weight"], base[f"{layer}.weight"] + 2 * trained[f"{layer}.lora_B"] @ trained[f"{layer}.lora_A"]
    )
    assert torch.equal(final["model.embed_tokens.weight"], base["model.embed_tokens.weight"])


def test_in_bf16_one_process_holds_the_base_only_in_that(stock_model, data, tmp_path):
    job = start(
        data, tmp_path, model={"model.pretrained": stock_model, **LORA}, precision="bf16", faults=[probes.Holdings()]
    )
    (held,) = probes.reported(job.succeed(), "holdings")
    base = sum(each.numel() for each in tensors_in(stock_model).values())
    assert held["weights"] == base // 2 + held["masters"] and held["moments"] == 2 * held["masters"]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "fields", "targets"),
    [
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, ["c_attn", "mlp.c_proj"]),
        ("llama", {"intermediate_size": 8}, r".*1\.self_attn\.[qv]_proj|lm_head"),
        ("falcon", {}, "all-linear"),
        ("mixtral", {"intermediate_size": 8, "num_key_value_heads": 2, "router_aux_loss_coef": 0.0}, ["q_proj"]),
    ],
)
def test_layers_are_named_as_in_peft(kind, fields, targets, data, tmp_path):
    sizes = {"vocab_size": 301, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **fields)).save_pretrained(tmp_path / "base")
    lora = LORA | {"lora.target_modules": targets}
    model = under_peft(tmp_path / "base", data, tmp_path, lora, target_modules=targets)
    for pause in (4, None):
        tinyds.train(
            settings(data, tmp_path / "run", model={"model.pretrained": tmp_path / "base", **lora}, stop_at_step=pause)
        )
    assert curve(tmp_path / "run") == approx(reference.plain_loop(model, data)[0]["train/loss"], abs=1e-5)
    assert all("lora_" in name for name in tensors_in(checkpoint(tmp_path / "run", 8), "trained"))
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run/final"), model, data)


def test_dropout_acts_only_in_training(plain, stock_model, data, tmp_path):
    result = tinyds.train(
        settings(data, tmp_path, model={"model.pretrained": stock_model, **LORA, "lora.dropout": 0.5})
    )
    assert curve(tmp_path)[0] == approx(plain[0]["train/loss"][0], abs=1e-5)
    assert curve(tmp_path)[1:] != approx(plain[0]["train/loss"][1:], abs=1e-4)
    assert tinyds.evaluate(result.model)["loss"] == approx(result.results["eval"]["loss"], abs=1e-5)


def test_freezing_follows_a_plain_loop_and_saves_only_the_rest(stock_model, data, tmp_path):
    for engine, pause in RELAY:
        model = {"model.pretrained": stock_model, "model.freeze": "lm_head.*, model.layers.[02].*"}
        start(data, tmp_path, engine, model=model, stop_at_step=pause).succeed()
    plain = AutoModelForCausalLM.from_pretrained(stock_model)
    for frozen in (plain.lm_head, plain.model.layers[0], plain.model.layers[2]):
        frozen.requires_grad_(False)
    assert curve(tmp_path) == approx(reference.plain_loop(plain, data)[0]["train/loss"], abs=1e-5)
    trained = {name for name, parameter in plain.named_parameters() if parameter.requires_grad}
    assert tensors_in(checkpoint(tmp_path, 8), "trained").keys() == trained
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "final"), plain, data)


def test_frozen_weights_that_no_base_has_are_saved(data, tmp_path):
    tinyds.train(settings(data, tmp_path, max_steps=4, **{"model.freeze": ["*embed*"]}))
    first, last = (tensors_in(checkpoint(tmp_path, step)) for step in (2, 4))
    assert {name for name in first if torch.equal(first[name], last[name])} == {"model.embed_tokens.weight"}


def test_a_changed_or_missing_base_is_refused_and_a_moved_one_is_not(stock_model, data, tmp_path, cli):
    base, run = shutil.copytree(stock_model, tmp_path / "base"), tmp_path / "run"

    def train(pretrained, *extra):
        return cli("train", *words(settings(data, run, model={"model.pretrained": pretrained, **LORA})), *extra)

    assert train(base, "training.stop_at_step=2")[0] == 0
    assert "lora.alpha was 6.0, and is now 3.0" in train(base, "lora.alpha=3")[2]
    weights = {name: tensor.clone() for name, tensor in tensors_in(base).items()}
    weights["model.norm.weight"][0] += 1e-3
    save_file(weights, base / "model.safetensors")
    for status, _, errors in (train(base), cli("eval", run), cli("export", run, "--out", tmp_path / "out")):
        assert status == 2 and "are not those that the run began with" in errors
    shutil.rmtree(base)
    for status, _, errors in (train(base), cli("generate", run)):
        assert status == 2 and "needs its base" in errors
    assert train(stock_model)[0] == 0 and cli("eval", checkpoint(run, 2))[0] == 0


def test_a_base_that_its_run_prunes_or_extends_costs_nothing(data, tmp_path):
    def train(name, **changes):
        return tinyds.train(settings(data, tmp_path / name, save_total_limit=1, save_best=False, **changes))

    on_top = {"model": {"model.pretrained": tmp_path / "base", **LORA}, "max_steps": 2}
    train("base", stop_at_step=2)
    train("early", stop_at_step=1, **on_top)
    train("base")
    train("late", stop_at_step=1, **on_top)
    train("base", max_steps=10)
    assert not checkpoint(tmp_path / "base", 2).exists()
    for name, start_step in (("early", 0), ("late", 1)):
        result = train(name, **on_top)
        assert tinyds.evaluate(checkpoint(result.run, 2))["loss"] == approx(result.results["eval"]["loss"], abs=1e-5)
        assert all("lora_" in each for each in tensors_in(checkpoint(result.run, 2), "trained")) == bool(start_step)


def test_a_run_never_takes_its_own_checkpoint_for_a_base(data, tmp_path):
    chosen = settings(data, tmp_path, save_total_limit=1, **{"model.freeze": "model.layers.0.*"})
    tinyds.train(chosen | {"training.stop_at_step": 2, "training.keep_steps": 2})
    tinyds.train(chosen | {"model.pretrained": checkpoint(tmp_path, 2)})
    assert tensors_in(checkpoint(tmp_path, 8)).keys() == tensors_in(checkpoint(tmp_path, 2)).keys()


def test_an_adapter_that_would_give_another_model_is_refused(tuned, stock_model, data, tmp_path, cli):
    bases = {
        "rope_parameters": {"model.pretrained": stock_model, "model.rope_theta": 100},
        "a base of its own": {"model.pretrained": checkpoint(tuned, 8)},
    }
    for phrase, model in bases.items():
        tinyds.train(settings(data, tmp_path / phrase[0], model=model | LORA, max_steps=1))
        status, _, errors = cli("export", tmp_path / phrase[0], "--adapter", "--out", tmp_path / "out")
        assert status == 2 and phrase in errors


def test_a_records_learning_rate_goes_with_its_lora(stock_model, data, tmp_path, cli):
    chosen = settings(
        data, tmp_path / "run", model={"model.pretrained": stock_model, **LORA}, learning_rate=..., max_steps=1
    )
    tinyds.train(chosen)
    for rank, rate in ((4, 6e-3), ("null", 6e-4)):
        words = ["--config", tmp_path / "run/config.yaml", f"training.output_dir={tmp_path}/next", f"lora.rank={rank}"]
        assert json.loads(cli("plan", "--json", *words)[1])["settings"]["training.learning_rate"]["value"] == rate


def test_the_tokens_that_a_chat_template_adds_are_learnt(stock_model, tmp_path, cli):
    source = write_chats(tmp_path / "chats.jsonl", conversations(60, 0))
    chats = tinyds.prep(source, out=tmp_path / "chats", chat=True, tokenizer=stock_model, block_size=256)
    chosen = settings(
        chats, tmp_path / "run", model={"model.pretrained": stock_model, **LORA}, global_batch_size=4, max_steps=2
    )
    assert "so those could not be learnt" in cli("train", *words(chosen), "model.freeze=*embed*")[2]
    status, _, errors = cli("train", *words(chosen))
    assert status == 0 and "model.embed_tokens.weight, so LoRA trains that whole" in errors
    assert tinyds.evaluate(tmp_path / "run")["loss"] == approx(curve(tmp_path / "run", "eval/loss")[-1], abs=1e-5)
    assert "which an adapter cannot hold" in cli("export", tmp_path / "run", "--adapter", "--out", tmp_path / "out")[2]


def test_your_own_class_is_adapted_only_where_that_can_be_merged(data, tmp_path, cli):
    torch.manual_seed(0)
    torch.save(own_models.LowRank(301).state_dict(), tmp_path / "base.pt")
    model = {"model.module": f"{own_models.__file__}:LowRank", "model.pretrained": tmp_path / "base.pt", **LORA}
    for engine, pause in (("z3", 4), ("fsdp", None)):
        start(data, tmp_path / "run", engine, model=model, stop_at_step=pause).succeed()
    scored = tinyds.evaluate(tmp_path / "run", trust_remote_code=True)
    assert scored["loss"] == approx(curve(tmp_path / "run", "eval/loss")[-1], abs=1e-5)
    own_models.LowRank(301).load_state_dict(
        tensors_in(tinyds.export(checkpoint(tmp_path / "run", 4), tmp_path / "out"))
    )
    errors = cli("plan", *words(settings(data, tmp_path / "other", model=model)), "lora.target_modules=base")[2]
    assert "layers.1.base, as the model reads its weight without calling it" in errors


@pytest.mark.parametrize(
    ("extra", "phrase"),
    [
        (["model.freeze=model.layers.0"], "as model.layers.0.* does"),
        (["model.freeze=*"], "leaves no parameter"),
        (["lora.rank=2", "lora.target_modules=qproj"], "Did you mean q_proj"),
        (["lora.rank=2", "lora.target_modules=lm_head"], "its weight is tied to another"),
        (["lora.alpha=2"], "no effect without lora.rank"),
        (["lora.rank=2", "model.pretrained=null"], "Name one with model.pretrained"),
    ],
)
def test_a_mistake_is_refused_by_the_plan(extra, phrase, stock_model, data, tmp_path, cli):
    status, _, errors = cli("plan", *words(settings(data, tmp_path, model={"model.pretrained": stock_model})), *extra)
    assert status == 2 and phrase in errors


def test_plan_counts_a_small_checkpoint(tuned, stock_model, data, tmp_path, cli):
    plan = json.loads(
        cli("plan", "--json", *words(settings(data, tmp_path, model={"model.pretrained": stock_model, **LORA})))[1]
    )
    assert plan["checkpoint_bytes"] == sum(each.nbytes for each in tensors_in(checkpoint(tuned, 8), "").values())
