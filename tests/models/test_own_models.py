"""A user's own module gets all that a stock model gets, and its code runs only when it is asked for."""

import functools
import json
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from safetensors.torch import load_file
from support import faults, own_models, reference
from support.cases import slow
from support.jobs import ROOT, Job
from support.runs import ENGINES, TINY_MODEL, checkpoint, curve, saved_steps, settings, start, words
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import tinyds

sys.path.insert(0, str(ROOT))
from examples.encoder_lm import EncoderLM
from examples.gated_llama import GatedLlama

OWN = ROOT / "tests/support/own_models.py"
MODELS = {
    "encoder": {
        "model.module": f"{ROOT}/examples/encoder_lm.py:EncoderLM",
        **{"model.width": 20, "model.layers": 2, "model.heads": 2},
    },
    "llama": {"model.module": f"{ROOT}/examples/gated_llama.py:GatedLlama", **TINY_MODEL},
    "quirky": {"model.module": f"{OWN}:Quirky", "model.depth": 2},
}


def built(name):
    torch.manual_seed(42)
    if name == "llama":
        return GatedLlama(LlamaConfig(vocab_size=301, **{key[6:]: value for key, value in TINY_MODEL.items()}))
    return EncoderLM(301, width=20, layers=2, heads=2) if name == "encoder" else own_models.Quirky(301)


def logits_of(model, ids):
    output = model(ids)
    return output if torch.is_tensor(output) else output[0]


def plain_loss(model, windows):
    """The cross-entropy, with the gradient of any second loss added."""
    output = model(windows[:, :-1])
    logits = output if torch.is_tensor(output) else output[0]
    second = output[1] if isinstance(output, tuple) else torch.zeros(())
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()) + second - second.detach()


@pytest.fixture(scope="module")
def plain(data):
    return {name: reference.plain_loop(built(name), data, loss_of=plain_loss) for name in MODELS}


@pytest.fixture
def simple(data, tmp_path, cli):
    def plan(how, *extra):
        model = {"model.module": f"{OWN}:Simple", "model.how": how}
        return cli("plan", *extra, *words(settings(data, tmp_path / "run", model=model)))

    return plan


@pytest.mark.parametrize("name", ["encoder", *slow("llama", "quirky")])
def test_an_own_model_follows_its_plain_loop_on_every_engine_and_across_resumes(name, plain, data, tmp_path, cli):
    for step, engine in enumerate(ENGINES, 1):
        changes = {"stop_at_step": step, "gradient_checkpointing": step % 2 == 0, "save_total_limit": 1}
        job = start(data, tmp_path / "run", engine, model=MODELS[name], **changes).succeed()
        assert "fused loss" in job.output and "2 blocks" in job.output and "warning" not in job.output
    figures, model = plain[name]
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(tmp_path / "run", tag) == approx(figures[tag], abs=1e-4)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000008"]

    out = tinyds.export(tmp_path / "run", tmp_path / "out", pth=True)
    for state in (load_file(out / "model.safetensors"), torch.load(out / "model.pth")):
        loaded = built(name)
        loaded.load_state_dict(state, strict=True)
    ids = reference.tokens_of(data)[None, :32]
    torch.testing.assert_close(logits_of(loaded.eval(), ids), logits_of(model.eval(), ids), atol=1e-3, rtol=0)
    scored = tinyds.evaluate(out, data=data, trust_remote_code=True)
    assert scored["loss"] == approx(curve(tmp_path / "run", "eval/loss")[-1], abs=1e-5)

    tokenizer = reference.tokenizer_of(out)
    ids = torch.tensor([tokenizer.encode("the cat")])
    for _ in range(3):
        ids = torch.cat([ids, logits_of(loaded, ids)[:, -1:].argmax(-1)], 1)
    written = tinyds.generate(out, "the cat", max_new_tokens=3, temperature=0, trust_remote_code=True)
    assert written == tokenizer.decode(ids[0], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("engine", "changes"),
    [
        ("fsdp", {"precision": "bf16", "fsdp_reshard_after_forward": True}),
        *slow(
            ("z3", {"precision": "bf16"}),
            ("ddp", {"precision": "fp16", "loss_scale": 128}),
            ("z2", {"precision": "bf16", "zero_reduce_every_micro_batch": True}),
        ),
    ],
)
def test_in_16_bits_frozen_and_unused_weights_and_buffers_stay_as_they_were(engine, changes, plain, data, tmp_path):
    start(data, tmp_path, engine, model=MODELS["quirky"], **changes).succeed()
    assert curve(tmp_path) == approx(plain["quirky"][0]["train/loss"], abs=0.05)
    saved = {name: each for path in tmp_path.glob("final/*.safetensors") for name, each in load_file(path).items()}
    initial = built("quirky").state_dict()
    assert all(torch.equal(saved[name], initial[name]) for name in ("frozen.weight", "unused.weight", "positions"))
    assert saved["has_trained"] and saved["scale"] != initial["scale"]
    assert not any("frozen" in name for path in checkpoint(tmp_path, 8).glob("optimizer*") for name in load_file(path))


def test_muon_and_compiling_act_on_the_blocks_that_were_found(data, tmp_path):
    changes = {"optim": "muon", "torch_compile": True, "precision": "fp32"}
    job = start(data, tmp_path, "fsdp", faults=[faults.CountsGraphs()], model=MODELS["encoder"], **changes).succeed()
    figures, _ = reference.plain_loop(built("encoder"), data, optim="muon", loss_of=plain_loss)
    assert curve(tmp_path) == approx(figures["train/loss"], abs=1e-4) and "graph of" in job.output


def test_a_recurrent_model_with_a_dataclass_and_no_head_trains(data, tmp_path):
    torch.manual_seed(42)
    model = own_models.Recurrent(own_models.RecurrentConfig(301, width=10))
    figures, _ = reference.plain_loop(
        model, data, loss_of=lambda model, windows: plain_loss(lambda ids: model(ids)["logits"], windows)
    )
    chosen = {"model.module": f"{OWN}:Recurrent", "model.width": "10"}
    for step, engine in ((2, "single"), (4, "fsdp"), (6, "z2"), (8, "z3")):
        assert "plain loss" in start(data, tmp_path, engine, model=chosen, stop_at_step=step).succeed().output
    assert curve(tmp_path) == approx(figures["train/loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("how", "phrase"),
    [
        ("peeks", "can see future tokens: changing the ids from position 15"),
        ("batch norm", "mixes the sequences of a batch"),
        ("last only", "of shape [2, 1, 301]"),
        ("flat", "of shape [32, 301]"),
        ("few ids", "scores 292 ids"),
        ("reentrant", "use_reentrant=False"),
        ("nothing", "returned a NoneType"),
        ("raises", 'own_models.py", line'),
    ],
)
def test_a_wrong_model_is_refused_with_what_was_found(how, phrase, simple):
    status, _, errors = simple(how)
    assert status == 2 and phrase in errors and "tinyds/models" not in errors


@pytest.mark.parametrize("how", ["", "scaled", "clamped", "clamped in place", "z loss"])
def test_the_loss_is_fused_only_where_that_is_provably_the_same(how, simple):
    assert ("fused loss" in simple(how)[1]) == (how == "")


def test_what_would_depend_on_the_ranks_is_refused(simple):
    updates = dict.fromkeys(("running mean", "frozen running mean"), "updates mean")
    for how, phrase in (updates | {"batch loss": "not a mean over the sequences"}).items():
        status, _, errors = simple(how)
        assert status == 2 and phrase in errors and simple(how, "--allow", "rank-dependent")[0] == 0
    assert simple("skips")[0] == 0 and "does not always run its block layers.0" in simple("skips", "--world-size", 2)[2]


@pytest.mark.parametrize(
    ("model", "phrase"),
    [
        ({"module": "nowhere.py:Model"}, "no such file"),
        ({"module": "nowhere.models:Model"}, "No module named 'nowhere'"),
        ({"module": "Model"}, "FILE.py:NAME"),
        ({"module": f"{OWN}:Quirk"}, "Did you mean Quirky"),
        ({"module": f"{OWN}:Mixer"}, "Add model.width=VALUE"),
        ({"module": f"{OWN}:RecurrentConfig"}, "must give a torch.nn.Module"),
        ({"module": f"{OWN}:Quirky", "widht": 8}, "Did you mean width"),
        ({"module": f"{OWN}:Quirky", "blocks_module": "layer"}, "Did you mean layers"),
        ({"module": f"{OWN}:Quirky", "head_module": "unused"}, "never calls"),
        ({"module": f"{OWN}:Quirky", "tied_layers": {1: 0}}, "for stock models"),
    ],
)
def test_a_mistake_in_naming_a_model_is_explained(model, phrase, data, tmp_path, cli):
    status, _, errors = cli("plan", *words(settings(data, tmp_path, model={f"model.{k}": v for k, v in model.items()})))
    assert status == 2 and phrase in errors


def test_a_models_context_is_found_by_running_it(data, tmp_path, cli):
    chosen = settings(data, tmp_path, model=MODELS["encoder"] | {"model.context": 24})
    assert json.loads(cli("plan", "--json", *words(chosen))[1])["seq_len"] == 24
    assert "muon" in cli("plan", "--config", "fast", *words(chosen), "data.seq_len=24")[1]
    assert "context of 24" in cli("plan", *words(chosen), "data.seq_len=30")[2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A model in two files, which leaves a mark whenever it is imported."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    shutil.copy(OWN, tmp_path / "parts/simple.py")
    (tmp_path / "my model.py").write_text(
        f"from parts.simple import Simple\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
    )
    return {"model.module": "my model.py:Simple"}


def test_a_run_keeps_its_source_and_notices_a_change(project, data, tmp_path, cli):
    def train(step):
        return cli("train", *words(settings(data, "run", model=project, stop_at_step=step, save_total_limit=1)))

    part = tmp_path / "parts/simple.py"
    assert train(2)[0] == 0 and "warning" not in train(3)[2]
    assert (checkpoint(tmp_path / "run", 3) / "parts/simple.py").read_text() == part.read_text()
    part.write_text(part.read_text().replace("hidden + layer(hidden)", "hidden + layer(hidden).relu()"))
    status, _, errors = train(4)
    assert status == 0 and "source has changed since step 3: parts/simple.py" in errors
    part.write_text(part.read_text().replace("range(2)", "range(3)"))
    status, _, errors = train(5)
    assert status == 2 and "the parameter layers.2.weight is new" in errors
    assert saved_steps(tmp_path / "run") == [3, 4] and len(list((tmp_path / "run/checkpoints").iterdir())) == 2


def test_opening_a_run_runs_its_code_only_if_that_is_trusted(project, data, tmp_path, cli):
    tinyds.train(settings(data, "run", model=project, max_steps=2))
    shutil.rmtree("parts")
    for name in ("my model.py", "ran"):
        (tmp_path / name).unlink()
    continued = words(settings(data, "next", model={"model.pretrained": "run"}, max_steps=1))
    for command in (["eval", "run"], ["generate", checkpoint(tmp_path / "run", 2)], ["train", *continued]):
        status, _, errors = cli(*command)
        assert status == 2 and "--trust-remote-code" in errors
    assert cli("train", *words(settings(data, "run")))[0] == 2
    assert cli("inspect", "run")[0] == cli("export", "run", "--out", "out")[0] == 0
    assert not (tmp_path / "ran").exists()
    for command in (["eval", "run"], ["generate", "out"], ["train", *continued], ["eval", "next"]):
        assert cli(*command, "--trust-remote-code")[0] == 0
    assert cli("inspect", "run")[0] == 0 and not list(tmp_path.glob("run/**/__pycache__"))


def test_a_subclass_starts_from_stock_weights_and_its_export_opens_in_transformers(stock_model, data, tmp_path, cli):
    model = {"model.module": MODELS["llama"]["model.module"], "model.pretrained": stock_model}
    chosen = settings(
        data, tmp_path / "run", model=model, max_steps=1, learning_rate=0, **{"data.mask_documents": True}
    )
    status, _, errors = cli("train", *words(chosen))
    assert status == 0 and "lacks model.layers.0.attention_gate.bias" in errors
    out = tinyds.export(tmp_path / "run", tmp_path / "out")
    name = "model.layers.2.mlp.up_proj.weight"
    assert torch.equal(load_file(out / "model.safetensors")[name], load_file(stock_model / "model.safetensors")[name])

    config = json.loads((out / "config.json").read_text())
    del config["tinyds_module"]  # which leaves a folder as anybody might publish it
    (out / "config.json").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        loaded = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
        assert loaded.config.model_type == "llama" and AutoTokenizer.from_pretrained(out).eos_token
        for folder in (out, tmp_path / "run/final"):  # and never as a stock Llama
            with pytest.raises(ValueError, match="trust_remote_code"):
                AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    expected = reference.split_loss(loaded, reference.tokens_of(data, "validation"), 32)
    assert cli("eval", out, "--data", data)[0] == 2
    assert tinyds.evaluate(out, data=data, trust_remote_code=True)["loss"] == approx(expected)
    trusting = {"model.pretrained": out, "model.trust_remote_code": True}
    result = tinyds.train(settings(data, tmp_path / "next", model=trusting, max_steps=1, learning_rate=0))
    assert result.results["eval"]["loss"] == approx(expected)


def test_a_class_that_the_program_registered_trains_by_its_model_type(data, tmp_path):
    class HalvedConfig(LlamaConfig):
        model_type = "halved"

    class Halved(LlamaForCausalLM):
        config_class = HalvedConfig

        def forward(self, input_ids, **arguments):
            return (super().forward(input_ids, **arguments).logits / 2,)

    AutoConfig.register("halved", HalvedConfig)
    AutoModelForCausalLM.register(HalvedConfig, Halved)
    result = tinyds.train(settings(data, tmp_path, max_steps=2, **{"model.model_type": "halved"}))
    assert type(AutoModelForCausalLM.from_pretrained(result.model)) is Halved
    assert tinyds.evaluate(tmp_path)["loss"] == approx(result.results["eval"]["loss"])


def test_a_function_may_return_a_changed_stock_model(data, tmp_path, cli):
    result = tinyds.train(
        settings(data, tmp_path / "run", model={"model.module": f"{OWN}:llama_with_tanh"}, max_steps=2)
    )
    with pytest.raises(ValueError, match="changed_llama"):
        AutoModelForCausalLM.from_pretrained(result.model)
    assert tinyds.evaluate(result.run, trust_remote_code=True)["loss"] == approx(result.results["eval"]["loss"])
    status, _, errors = cli("export", result.run, "--out", tmp_path / "out")
    assert status == 2 and "would open this export as a stock llama" in errors
    tinyds.export(result.run, tmp_path / "out", allow="stock-class")
    scored = tinyds.evaluate(tmp_path / "out", data=data, trust_remote_code=True)
    assert scored["loss"] == approx(result.results["eval"]["loss"])


def test_a_partials_keywords_are_recorded(data, tmp_path):
    result = tinyds.train(settings(data, tmp_path, model={}, max_steps=1), model=functools.partial(EncoderLM, heads=8))
    job = Job("eval", tmp_path, "--trust-remote-code", "--json").succeed()
    assert json.loads(job.output)["loss"] == approx(result.results["eval"]["loss"])


def test_importing_a_model_never_starts_its_scripts_training(data, tmp_path, cli):
    (tmp_path / "script.py").write_text("import tinyds\ntinyds.train()\n")
    status, _, errors = cli(
        "plan", *words(settings(data, tmp_path, model={"model.module": f"{tmp_path}/script.py:Net"}))
    )
    assert status == 2 and "__main__" in errors


class Recorder(tinyds.Callback):
    def __init__(self, stop_at=None):
        self.steps, self.evaluations, self.stop_at = {}, {}, stop_at

    def on_step(self, event):
        self.steps[event.step] = event.metrics["train/loss"]
        if event.step == self.stop_at:
            event.stop()

    def on_evaluation(self, event):
        self.evaluations[event.step] = event.metrics["eval/loss"]


def test_python_gives_a_function_and_callbacks_and_gets_the_history(plain, data, tmp_path):
    def train(*callbacks):
        chosen = settings(data, tmp_path, model={})
        return tinyds.train(chosen, model=lambda vocab_size: EncoderLM(vocab_size, 20, 2, 2), callbacks=callbacks)

    first, second = Recorder(stop_at=3), Recorder()
    paused, finished, again = train(first), train(second), train()
    assert [(each.step, each.trained) for each in (paused, finished, again)] == [(3, True), (8, True), (8, False)]
    assert list((first.steps | second.steps).values()) == approx(plain["encoder"][0]["train/loss"], abs=1e-4)
    assert second.evaluations == {row["step"]: row["eval/loss"] for row in finished.history if "eval/loss" in row}
    assert len(paused.history) == 3 and list(second.evaluations) == [4, 8]
    assert tinyds.evaluate(tmp_path, trust_remote_code=True)["loss"] == approx(second.evaluations[8])
    with pytest.raises(tinyds.UserError, match="must be a class or a function"):
        tinyds.train(model=built("encoder"))


def test_a_callback_that_raises_costs_no_step(data, tmp_path):
    class Broken(tinyds.Callback):
        def on_step(self, event):
            return 1 / (3 - event.step)

    with pytest.raises(ZeroDivisionError):
        tinyds.train(settings(data, tmp_path), callbacks=[Broken()])
    assert saved_steps(tmp_path)[-1] == 3


def test_a_callback_stops_all_ranks_after_its_step(data, tmp_path):
    job = Job("train", *words(settings(data, tmp_path)), ranks=2, faults=[faults.WithCallback(Recorder(stop_at=3))])
    assert "Paused at step 3 of 8 (a callback)" in job.succeed().output
