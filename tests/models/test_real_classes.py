"""Classes as people write them train unchanged, on the loss that their own loop would, from their own files."""

import argparse
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from safetensors.torch import save_file
from support import habits, reference
from support.cases import slow
from support.chats import conversations, write_chats
from support.habits import HABITS, Sizes
from support.jobs import Job
from support.pretend_cuda import PretendCuda
from support.runs import TINY_MODEL, curve, settings, start, words
from support.tuning import RELAY, tensors_in
from transformers import LlamaConfig

import tinyds
from tinyds.tokenization.chat import marks


def named(name, **arguments):
    return {"model.module": f"{HABITS}:{name}"} | {f"model.{key}": value for key, value in arguments.items()}


def seeded(build):
    torch.manual_seed(42)
    model = build()
    if isinstance(model, habits.Lazy):
        model.init_weights()
    if isinstance(model, habits.Keyed):
        model.reset_parameters()
    return model


def cross_entropy(logits, windows):
    return F.cross_entropy(logits.mT, windows[:, 1:])


def scorers_loss(model, windows):
    """As the class's own training script would take it."""
    output, how = model(windows[:, :-1], windows[:, 1:].contiguous()), model.config.how
    if how.startswith("kept"):
        return model.last_loss
    if how == "nested":
        return output[1][0]
    if how == "later apart":
        return cross_entropy(output[0], windows) + output[1]
    return output if torch.is_tensor(output) else output[{"parts": "loss", "loss first": 0}.get(how, 1)]


def penalized_loss(model, windows):
    logits = model(windows[:, :-1]).logits
    return cross_entropy(logits, windows) + 0.01 * logits.logsumexp(-1).square().mean()


def guided_loss(model, windows):
    logits, second = model(windows[:, :-1])
    return cross_entropy(logits, windows) + second - second.detach()


def balanced_loss(model, windows):
    output = model(windows[:, :-1])
    return cross_entropy(output["logits"], windows) + output["aux_loss"] - output["aux_loss"].detach()


def logits_loss(model, windows):
    output = model(windows[:, :-1])
    return cross_entropy(output if torch.is_tensor(output) else output[0], windows)


LLAMA = {key.removeprefix("model."): value for key, value in TINY_MODEL.items()}
# Each has its settings, its own construction, its own loss, and whether that can be fused.
CLASSES = {
    "scorer": (named("Scorer"), lambda: habits.Scorer(Sizes(301)), scorers_loss, True),
    "later": (named("Scorer", how="later"), lambda: habits.Scorer(Sizes(301, how="later")), scorers_loss, False),
    "lazy": (named("Lazy"), lambda: habits.Lazy(Sizes(301)), logits_loss, True),
    "placed": (
        named("Placed", tied={1: 0}),
        lambda: habits.Placed(301, "cpu", habits.Tying(tied={1: 0})),
        logits_loss,
        True,
    ),
    "guided": (named("Guided"), lambda: habits.Guided(301), guided_loss, True),
    "penalized": (
        named("Penalized", **LLAMA),
        lambda: habits.Penalized(LlamaConfig(vocab_size=301, **LLAMA)),
        penalized_loss,
        False,
    ),
    "balanced": (named("balanced"), lambda: habits.balanced(301), balanced_loss, False),
    "keyed": (named("Keyed", width=6), lambda: habits.Keyed({"vocab_size": 301, "width": 6}), logits_loss, True),
    "self-scoring": (named("SelfScorer"), lambda: habits.SelfScorer(Sizes(301)), logits_loss, False),
}


@pytest.mark.parametrize(
    ("name", "relay"),
    [
        *((name, RELAY) for name in ("scorer", "lazy")),
        *((name, [("single", 4), ("z3", None)]) for name in ("later", "guided")),
        *((name, [("single", None)]) for name in ("placed", "penalized", "self-scoring", "balanced", "keyed")),
        *slow(*((name, [("ddp", 1), *RELAY[1:]]) for name in CLASSES)),
    ],
)
def test_a_class_follows_its_own_loop_and_its_export_loads_back(name, relay, data, tmp_path):
    chosen, build, loss_of, is_fused = CLASSES[name]
    for engine, pause in relay:
        job = start(data, tmp_path / "run", engine, model=chosen, stop_at_step=pause).succeed()
        assert (
            ("fused loss" in job.output) == is_fused and "warning" not in job.output and "later_head" not in job.output
        )
    figures, model = reference.plain_loop(seeded(build), data, loss_of=loss_of)
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(tmp_path / "run", tag) == approx(figures[tag], abs=2e-5)

    out = tinyds.export(tmp_path / "run", tmp_path / "out", pth=True, allow="stock-class")
    loaded = seeded(build)
    loaded.load_state_dict(torch.load(out / "model.pth"), strict=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=2e-3, rtol=0)
    scored = tinyds.evaluate(out, data=data, trust_remote_code=True)
    assert scored["loss"] == approx(curve(tmp_path / "run", "eval/loss")[-1], abs=1e-5)
    assert tinyds.generate(out, max_new_tokens=2, trust_remote_code=True, seed=0) is not None


@pytest.mark.parametrize(
    "how",
    [
        "flat",
        "alone",
        "kept",
        "kept z",
        "loss first",
        "z",
        "z alone",
        "parts",
        "smoothed",
        "later apart",
        "dormant",
        "skips the first",
        "flat and scaled",
        "nested",
        "z only",
        "by hand",
    ],
)
def test_a_returned_loss_is_trained_on_exactly_once(how, data, tmp_path, cli):
    status, output, _ = cli(
        "train", *words(settings(data, tmp_path, model=named("Scorer", how=how), sample_prompts=[]))
    )
    assert status == 0 and ("fused loss" in output) == (how in ("flat", "alone", "kept"))
    figures, _ = reference.plain_loop(seeded(lambda: habits.Scorer(Sizes(301, how=how))), data, loss_of=scorers_loss)
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(tmp_path, tag) == approx(figures[tag], abs=2e-5)


@pytest.mark.parametrize(
    ("chosen", "phrase"),
    [
        (named("Scorer", how="summed"), "not a mean over the sequences"),
        (named("Scorer", how="stray"), "returns output[2] with a gradient"),
        (named("Scorer", how="listed"), "returns output[2][0], output[2][1] with a gradient"),
        (named("Scorer", how="by token"), "returns output[1] with a gradient"),
        (named("Scorer", how="logged"), "returns aux_loss with a gradient"),
        (named("Scorer", how="weighted"), "not a mean over the sequences"),
        (named("Keyed", width=6, sideways=True, init_method=False), "batch_first=True"),
        (named("Scorer", how="leaks"), "depend on its argument targets"),
        (named("Scorer", widht=3), "Did you mean width"),
        (named("Lazy", init_method="init_weight"), "Did you mean init_weights"),
        (named("Lazy", init_method=False), "self.table.dtype == torch.bfloat16"),
    ],
)
def test_what_cannot_be_trained_as_it_means_is_refused(chosen, phrase, data, tmp_path, cli):
    status, _, errors = cli("plan", *words(settings(data, tmp_path, model=chosen)))
    assert status == 2 and phrase in errors


def test_plain_attributes_reach_a_gpu_and_numbers_stay_keys_in_the_record(data, tmp_path):
    chosen, build, loss_of, _ = CLASSES["placed"]
    start(data, tmp_path, model=chosen, faults=[PretendCuda()], torch_compile=False, stop_at_step=4).succeed()
    tinyds.train({"model.trust_remote_code": True}, config=tmp_path / "config.yaml")
    assert curve(tmp_path) == approx(
        reference.plain_loop(seeded(build), data, loss_of=loss_of)[0]["train/loss"], abs=2e-5
    )
    Job("eval", tmp_path, "--trust-remote-code", faults=[PretendCuda()]).succeed()


def test_a_functions_model_keeps_the_weights_that_it_is_given(data, tmp_path):
    result = tinyds.train(settings(data, tmp_path, model=named("keyed_as_it_is"), max_steps=1, learning_rate=0))
    assert tensors_in(result.model)["head.weight"].all()


def test_a_file_may_import_the_package_that_it_is_in(data, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/parts.py").write_text((tmp_path / HABITS).read_text())
    (tmp_path / "project/net.py").write_text("from project.parts import Lazy\n")
    result = tinyds.train(
        settings(data, tmp_path / "run", model={"model.module": f"{tmp_path}/project/net.py:Lazy"}, max_steps=1)
    )
    (tmp_path / "project").rename(tmp_path / "gone")
    scored = json.loads(Job("eval", result.model, "--trust-remote-code", "--json").succeed().output)
    assert scored["loss"] == approx(result.results["eval"]["loss"])


@pytest.mark.parametrize(
    "form",
    ["model.pth", "ckpt.pt", "ddp.ckpt", "lightning.pt", "legacy.bin", "model_000010.pt", "bare.safetensors", "folder"],
)
def test_weights_are_taken_as_training_scripts_save_them(form, data, tmp_path):
    torch.manual_seed(7)
    model, path = habits.Scorer(Sizes(320, width=10)), tmp_path / form
    state, sizes = model.state_dict(), {"vocab_size": 320, "width": 10}
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in state.items()}
    (tmp_path / "meta_000010.json").write_text(json.dumps({"model_config": sizes}))
    (tmp_path / "config.json").write_text('{"learning_rate": 1}')
    (tmp_path / "folder").mkdir()
    {
        "ckpt.pt": lambda: torch.save({"model": compiled, "model_args": sizes | {"other": 1}, "iter_num": 5}, path),
        "ddp.ckpt": lambda: torch.save({"state_dict": {f"module.{name}": each for name, each in state.items()}}, path),
        "lightning.pt": lambda: torch.save(
            {
                "state_dict": {f"model.{name}": each for name, each in state.items()},
                "args": argparse.Namespace(**sizes),
            },
            path,
        ),
        "legacy.bin": lambda: torch.save(state, path, _use_new_zipfile_serialization=False),
        "bare.safetensors": lambda: save_file(compiled, path),
        "folder": lambda: save_file(state, path / "model.safetensors"),
    }.get(form, lambda: torch.save(state, path))()
    chosen = named("Scorer", pretrained=path, **({} if form.endswith(".pt") else sizes))
    for pause in (1, None):
        tinyds.train(settings(data, tmp_path / "run", model=chosen, max_steps=2, learning_rate=0, stop_at_step=pause))
    torch.testing.assert_close(tensors_in(tmp_path / "run/final"), dict(state), atol=0, rtol=0)


def test_a_stock_model_starts_from_our_own_pth_with_or_without_its_config(undisturbed, data, tmp_path):
    out = tinyds.export(undisturbed, tmp_path / "out", pth=True)
    (out / "model.safetensors").unlink()
    alone = tmp_path / "alone.pth"
    alone.write_bytes((out / "model.pth").read_bytes())
    for name, chosen in {
        "beside": {"model.pretrained": out / "model.pth"},
        "alone": TINY_MODEL | {"model.pretrained": alone},
    }.items():
        tinyds.train(settings(data, tmp_path / name, model=chosen, max_steps=1))
        assert curve(tmp_path / name, "eval/loss")[0] == approx(curve(undisturbed, "eval/loss")[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ({"model": {"a": torch.ones(1)}, "parser": argparse.ArgumentError}, "loading that could run code"),
        ({"step": 3}, "holds no state dict"),
        ({"a": torch.ones(1)}, "lacks the weights"),
        (habits.Scorer(Sizes(200)).state_dict(), "has the shape [301, 12], but [200, 12]"),
        (b"<html>", "is damaged, or is not a file that torch.save wrote"),
        (b"", "is damaged"),
        (None, "does not exist"),
    ],
)
def test_a_file_that_is_not_this_models_weights_is_refused(content, phrase, data, tmp_path, cli):
    path = tmp_path / "weights.pt"
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    status, _, errors = cli("plan", *words(settings(data, tmp_path / "run", model=named("Scorer", pretrained=path))))
    assert status == 2 and phrase in errors


@pytest.fixture(scope="module")
def chats(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    source = write_chats(folder / "chats.jsonl", conversations(80, 0))
    return tinyds.prep(
        source, out=folder / "packed", chat=True, tokenizer=data / "tokenizer", block_size=256, validation=0.2
    )


def test_a_class_with_no_position_ids_sees_each_conversation_alone(chats, data, tmp_path):
    result = tinyds.train(settings(chats, tmp_path, model=named("Scorer"), global_batch_size=4, max_steps=2))
    state = tensors_in(result.model)
    model = habits.Scorer(Sizes(len(state["head.bias"])))
    model.load_state_dict(state)
    total = count = 0
    for conversation in marks.conversations_in(np.load(chats / "validation-00000.npy")):
        ids = torch.from_numpy(marks.ids_of(conversation).astype(np.int64))[None]
        targets = ids.masked_fill(torch.from_numpy(marks.has(marks.UNSCORED, conversation)), -1)[:, 1:]
        total += model(ids[:, :-1], targets)[1].item() * (targets >= 0).sum().item()
        count += (targets >= 0).sum().item()
    assert result.results["eval"]["loss"] == approx(total / count, abs=1e-5)
    assert tinyds.evaluate(tmp_path, trust_remote_code=True)["loss"] == approx(total / count, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "engine"),
    [("later", "z3"), ("penalized", "fsdp"), *slow(("scorer", "fsdp"), ("lazy", "z3"), ("guided", "z2"))],
)
def test_chats_mixed_with_text_give_one_curve_on_any_ranks(name, engine, chats, data, tmp_path):
    text = tinyds.prep(data.parent / "0.jsonl", out=tmp_path / "text", tokenizer=chats / "tokenizer", block_size=256)
    mixture, changes = (
        {str(chats): 1, str(text): 1},
        {"model": CLASSES[name][0], "global_batch_size": 4, "max_steps": 4},
    )
    tinyds.train(settings(mixture, tmp_path / "one", per_device_train_batch_size=1, **changes))
    start(mixture, tmp_path / "two", engine, fsdp_reshard_after_forward=True, **changes).succeed()
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(tmp_path / "two", tag) == approx(curve(tmp_path / "one", tag), abs=2e-5)


def test_what_chats_would_make_wrong_is_refused(chats, tmp_path, cli):
    by_hand = words(settings(chats, tmp_path, model=named("Scorer", how="by hand")))
    assert "would score the users' turns too" in cli("plan", *by_hand)[2]
    stepwise = words(settings(chats, tmp_path, model=named("Stepwise")))
    assert (
        "ZeRO-3 needs all ranks to make the same calls"
        in cli("plan", "--world-size", 2, "--ds_config", "z3", *stepwise)[2]
    )
