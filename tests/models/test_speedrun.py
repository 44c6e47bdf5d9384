"""The speedrun preset's class is an ordinary module of one's own, and its export needs nothing from tinyds."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from pytest import approx
from support import reference
from support.cases import slow
from support.jobs import Job
from support.runs import checkpoint, curve, words

import tinyds
from tinyds.presets import modeling_speedrun
from tinyds.presets.modeling_speedrun import Speedrun, SpeedrunConfig

TINY = {"model.depth": 1, "model.num_hidden_layers": 2, "model.num_bigrams": 97, "data.seq_len": 32}
TRAINING = {"max_steps": 8, "global_batch_size": 4, "precision": "fp32", "logging_steps": 1, "sample_tokens": 3}


def chosen(data, out, **changes):
    training = TRAINING | {"output_dir": str(out)} | changes
    return TINY | {"data.path": str(data)} | {f"training.{key}": value for key, value in training.items()}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return tinyds.train(chosen(data, tmp_path_factory.mktemp("speedrun")), config="speedrun").run


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Speedrun(SpeedrunConfig(vocab_size=50, hidden_size=16, intermediate_size=8, num_bigrams=31)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def test_packed_documents_and_padded_rows_give_the_logits_of_each_alone(model):
    first, second = torch.randint(1, 50, (1, 5)), torch.randint(1, 50, (1, 7))
    both, alone = torch.cat([first, second], 1), model(second).logits
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None]
    torch.testing.assert_close(model(both, position_ids=positions).logits[:, 5:], alone)
    torch.testing.assert_close(model(both, attention_mask=(torch.arange(12) >= 5)[None].long()).logits[:, 5:], alone)


def test_attention_knows_only_the_distance_between_tokens(model):
    ids = torch.randint(50, (1, 9))
    moved = model(ids, position_ids=100 + torch.arange(9)[None]).logits
    torch.testing.assert_close(moved, model(ids).logits, atol=1e-4, rtol=1e-4)


def test_trainer_can_accumulate_its_loss_and_add_tokens(model):
    ids = torch.randint(50, (4, 9))
    halves = [model(half, labels=half, num_items_in_batch=32).loss.item() for half in ids.split(2)]
    assert sum(halves) == approx(model(ids, labels=ids).loss.item())
    before = model(ids).logits
    model.resize_token_embeddings(60)
    assert model(torch.tensor([[59]])).logits.shape == (1, 1, 60)
    torch.testing.assert_close(model(ids).logits[..., :50], before)


@pytest.mark.parametrize("field", [{"num_attention_heads": 3}, {"hidden_size": 66}, {"num_bigrams": 0}])
def test_an_impossible_shape_is_named(field):
    with pytest.raises(ValueError, match=r"hidden_size|num_bigrams"):
        Speedrun(SpeedrunConfig(**field))


def test_its_context_is_its_sequences_and_a_branch_lengthens_it(run, data, tmp_path):
    longer = chosen(data, tmp_path, resume_from_checkpoint=str(checkpoint(run, 8)), max_steps=9) | {"data.seq_len": 48}
    branch = tinyds.train(longer, config="speedrun").run
    configs = [json.loads((each / "final/config.json").read_text()) for each in (run, branch)]
    assert [config["max_position_embeddings"] for config in configs] == [32, 48]


@pytest.mark.parametrize("engine", ["z3", *slow("z2")])
def test_it_keeps_its_curve_across_engines(engine, run, data, tmp_path):
    for launch, stop in ((["training.engine=fsdp"], 4), (["--ds_config", engine], None)):
        Job("train", "--config=speedrun", *launch, *words(chosen(data, tmp_path, stop_at_step=stop)), ranks=2).succeed()
    assert curve(tmp_path) == approx(curve(run), abs=1e-3)
    assert curve(run)[-1] < curve(run)[0] - 1


def test_its_export_scores_and_generates_in_transformers_alone(run, data, tmp_path):
    tinyds.export(run, tmp_path / "out")
    assert "trust_remote_code=True" in (tmp_path / "out/README.md").read_text()
    tokens = reference.tokens_of(data, "validation")
    torch.save([tokens[None, start : start + 33] for start in range(0, len(tokens) - 1, 32)], tmp_path / "windows.pt")
    script = """if True:
        import json, sys, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True)
        inputs = tokenizer("the cat", return_tensors="pt")
        assert model.generation_config.use_cache is False
        text = tokenizer.decode(model.generate(**inputs, max_new_tokens=6, do_sample=False, use_cache=True)[0])
        windows = torch.load("windows.pt")
        nats = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
        json.dump([text, nats], open("result.json", "w"))
        assert "tinyds" not in sys.modules
    """
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, check=True, env=os.environ | {"HF_HOME": str(tmp_path)}
    )
    text, nats = json.loads((tmp_path / "result.json").read_text())
    assert text == tinyds.generate(run, "the cat", max_new_tokens=6, temperature=0, trust_remote_code=True)
    assert nats / (len(tokens) - 1) == approx(curve(run, "eval/loss")[-1], abs=1e-4)


def test_it_scales_with_the_depth_and_gives_way_to_a_stated_architecture(data, tmp_path, cli):
    def planned(*overrides):
        output = cli("plan", "--json", "--config=speedrun", f"data.path={data}", "training.max_steps=9", *overrides)[1]
        return {key: setting["value"] for key, setting in json.loads(output)["settings"].items()}

    keys = ("model.hidden_size", "model.intermediate_size", "model.rope_theta", "data.seq_len")
    assert [planned()[key] for key in keys] == [128, 256, 1_000, 256]
    deep = planned("model.depth=8", "model.num_hidden_layers=1")
    assert [deep[key] for key in keys] == [512, 2048, 20_000, 1024]
    copy = shutil.copy(modeling_speedrun.__file__, tmp_path / "mine.py")
    of_a_copy = planned("model.depth=4", f"model.module={copy}:Speedrun")
    assert [of_a_copy[key] for key in keys] == [256, 768, 5_000, 512]
    stock = planned("--config=fast")
    assert (stock["model.module"], stock["training.lr_multipliers"]) == (None, {})


def test_its_record_repeats_it_and_its_weights_can_be_tuned(run, data, tmp_path):
    again = {"training.output_dir": str(tmp_path / "again"), "model.trust_remote_code": True}
    assert curve(tinyds.train(again, config=run / "config.yaml").run) == approx(curve(run), abs=1e-5)
    tuning = {"model.pretrained": str(run), "model.trust_remote_code": True, "data.path": str(data)}
    tuning |= {"data.seq_len": 32}
    tuning |= {"training.output_dir": str(tmp_path / "tuned"), "training.max_steps": 2, "training.precision": "fp32"}
    tuned = tinyds.train(tuning, config="speedrun")
    assert curve(tuned.run, "eval/loss")[0] == approx(curve(run, "eval/loss")[-1], abs=1e-4)
