"""eval, generate, export and push."""

import json
import math
import subprocess
import sys

import markdown
import pytest
import torch
from pytest import approx
from support import reference
from support.jobs import Job
from support.runs import checkpoint, curve, flip_a_byte, settings, stories, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinyds
from tinyds.inference.generate import _TextStreamer


def test_eval_equals_an_independent_calculation_on_one_rank_or_several(stock_model, data, cli):
    tokens = reference.tokens_of(data, "validation")
    loss = reference.split_loss(AutoModelForCausalLM.from_pretrained(stock_model), tokens, 20)
    n_bytes = sum(len(story.encode()) for story in stories(13, 1))
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": len(tokens) - 1}
    expected["bits_per_byte"] = loss * (len(tokens) - 1) / math.log(2) / n_bytes
    arguments = ("eval", stock_model, "--data", data, "--seq-len", 20, "--json")
    for output in (cli(*arguments)[1], Job(*arguments, ranks=3).succeed().output):
        assert {name: json.loads(output)[name] for name in expected} == approx(expected, rel=1e-5)


def test_eval_of_a_run_or_checkpoint_repeats_what_training_logged(undisturbed):
    evaluated = [tinyds.evaluate(model)["loss"] for model in (checkpoint(undisturbed, 4), undisturbed)]
    assert evaluated == approx(curve(undisturbed, "eval/loss"))


def test_data_from_another_tokenizer_is_refused_with_the_prep_command(stock_model, data, foreign_data, tmp_path):
    attempts = [
        lambda: tinyds.evaluate(stock_model, data=foreign_data),
        lambda: tinyds.train(settings(foreign_data, tmp_path, model={"model.pretrained": stock_model})),
        lambda: tinyds.train(settings(foreign_data, tmp_path, **{"model.tokenizer_name": stock_model})),
        lambda: tinyds.train(settings({str(data): 1, str(foreign_data): 1}, tmp_path)),
    ]
    for attempt in attempts:
        with pytest.raises(tinyds.UserError, match="tinyds prep YOUR_TEXT --tokenizer"):
            attempt()


@pytest.mark.slow
def test_the_real_gpt2_scores_as_transformers_says_and_trains_on(tmp_path):
    name, text = "openai-community/gpt2", write_jsonl(tmp_path / "text.jsonl", stories(60, 0))
    data = tinyds.prep(text, out=tmp_path / "data", validation=0.3, block_size=64)
    expected = reference.split_loss(
        AutoModelForCausalLM.from_pretrained(name), reference.tokens_of(data, "validation"), 64
    )
    assert tinyds.evaluate(name, data=data)["loss"] == approx(expected, abs=1e-4)
    short = {"max_steps": 3, "global_batch_size": 2, "learning_rate": 1e-4, "save_steps": 0}
    result = tinyds.train(settings(data, tmp_path / "run", model={"model.pretrained": name}, **short), ds_config="z3")
    assert result.results["eval"]["loss"] < expected


@pytest.fixture(scope="module")
def storyteller(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("storyteller")
    longer = {"max_steps": 60, "save_steps": 0, "eval_steps": 0, "per_device_train_batch_size": 12}
    model = {"model.max_position_embeddings": 200, "model.rope_theta": 500.0, "model.vocab_size": 320}
    return tinyds.train(settings(data, run, sample_prompts=["```\n<b>*bold*</b>"], **longer, **model)).run


def test_generate_streams_what_transformers_would_write(storyteller):
    model, tokenizer = (kind.from_pretrained(storyteller / "final") for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = model.generate(**tokenizer("Zoë found", return_tensors="pt"), max_new_tokens=12, do_sample=False)[0]
    parts = []
    text = tinyds.generate(storyteller, "Zoë found", max_new_tokens=12, temperature=0, on_text=parts.append)
    assert text == "".join(parts) == tokenizer.decode(ids, skip_special_tokens=True) and len(parts) > 3
    assert tinyds.generate(storyteller, "Zoë found", max_new_tokens=12, top_k=1) == text


def test_generate_repeats_by_seed_and_stops_at_eos(storyteller):
    parts = []
    texts = [tinyds.generate(storyteller, max_new_tokens=190, seed=seed, on_text=parts.append) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2] and len(parts) < 3 * 150


def test_a_stray_byte_after_a_byte_token_loses_no_text(tmp_path):
    data = tinyds.prep(write_jsonl(tmp_path / "a.jsonl", stories(50, 0)), out=tmp_path / "data", tokenizer="spm:300")
    tokenizer = AutoTokenizer.from_pretrained(data / "tokenizer")
    prompt, ending = tokenizer.encode("the cat"), tokenizer.encode(" hid the moon")
    streamer = _TextStreamer(tokenizer, prompt, lambda text: None)
    streamer.put(torch.tensor([prompt]))
    for token in [*tokenizer.convert_tokens_to_ids(["<0x0A>", "<0xE2>"]), *ending]:
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert streamer.text == "\n\ufffd hid the moon"


def test_generate_copes_with_a_prompt_longer_than_the_context(storyteller, cli):
    prompt = "the cat hid the moon. " * 100
    status, output, errors = cli("generate", storyteller, "--prompt", prompt, "--max-new-tokens", 5, "--seed", 0)
    assert status == 0 and output.startswith(prompt) and "the last 195 are used" in errors


def test_a_run_stands_for_its_newest_intact_model(finished, cli):
    (finished / "train_results.json").unlink()
    flip_a_byte(checkpoint(finished, 8) / "model.safetensors")
    assert tinyds.evaluate(finished)["model"] == str(checkpoint(finished, 6))
    assert cli("generate", checkpoint(finished, 8))[0] == 1
    assert cli("generate", finished / "nothing")[0] == 2


def test_an_export_gives_the_same_logits_without_tinyds(storyteller, tmp_path, cli):
    export = [sys.executable, "-m", "tinyds", "export", storyteller, "--out", tmp_path / "out", "--pth"]
    output = subprocess.run(export, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert output.startswith("Exported to") and output.count("\n") == 1  # and no library speaks
    script = """if True:
        import sys, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("out")
        ids = transformers.AutoTokenizer.from_pretrained("out")("the cat", return_tensors="pt").input_ids
        torch.save((ids, model(ids).logits), "logits.pt")
        assert "tinyds" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    ids, logits = torch.load(tmp_path / "logits.pt")
    model = AutoModelForCausalLM.from_pretrained(storyteller / "final")
    torch.testing.assert_close(model(ids).logits, logits)
    torch.testing.assert_close(torch.load(tmp_path / "out/model.pth"), model.state_dict())
    for folder in (tmp_path / "out", storyteller / "final"):
        assert json.loads((folder / "config.json").read_text())["rope_theta"] == 500  # where transformers 4 looks
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == model.config.eos_token_id


def test_an_export_has_its_dtype_and_a_card_in_which_text_stays_text(storyteller, tmp_path, cli):
    assert cli("export", storyteller, "--out", tmp_path, "--dtype", "bf16")[0] == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16
    page = markdown.markdown((tmp_path / "README.md").read_text(), extensions=["fenced_code", "tables"])
    assert f"<td>{curve(storyteller, 'eval/loss')[-1]:.4f}</td>" in page and "training.learning_rate: 0.01" in page
    assert "&lt;b&gt;*bold*&lt;/b&gt;" in page and "<b>" not in page
    status, _, errors = cli("export", storyteller, "--out", tmp_path)
    assert status == 2 and "not empty" in errors
