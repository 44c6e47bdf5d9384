"""The GGUF export, read back. test_llama_cpp.py runs such files in llama.cpp itself."""

import errno
import json
import os
import re

import pytest
import torch
from pytest import approx
from support import faults
from support.cases import slow
from support.gguf_models import (
    CHATML,
    EXACT_MODELS,
    LLAMA3,
    YARN,
    GgufFile,
    config_for,
    log_probabilities,
    save_chat_model,
    save_model,
)
from support.jobs import ROOT, Job
from support.runs import settings, stories, words, write_jsonl
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import tinyds

IDS = list(range(100, 300, 3))


@pytest.fixture
def bpe(data):
    return AutoTokenizer.from_pretrained(data / "tokenizer")


@pytest.fixture(scope="module")
def spm_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spm")
    return tinyds.prep(write_jsonl(folder / "text.jsonl", stories(100, 0)), out=folder / "data", tokenizer="spm:340")


@pytest.fixture
def spm(spm_data):
    return AutoTokenizer.from_pretrained(spm_data / "tokenizer")


def exported(folder, **options):
    return GgufFile(tinyds.export(folder / "model", folder / "out", gguf=True, **options) / "model.gguf")


def refusal(cli, folder):
    status, _, errors = cli("export", folder / "model", "--out", folder / "deeper/out", "--gguf")
    assert status == 2 and "cannot be converted" in errors and not (folder / "deeper").exists()
    return errors


@pytest.mark.parametrize("case", EXACT_MODELS)
def test_the_file_computes_what_the_model_does(case, bpe, tmp_path):
    model_type, fields = EXACT_MODELS[case]
    model = save_model(tmp_path / "model", bpe, model_type, **fields)
    file = exported(tmp_path)
    assert (file.log_probabilities(IDS) - log_probabilities(model, IDS)).abs().max() < 2e-4
    assert len(set(file.fields["tokens"])) == model.config.vocab_size and set(file.types.values()) == {"F32"}


@pytest.mark.parametrize(
    ("flags", "kind", "tolerance"),
    [("--gguf --dtype fp16", "F16", 0.01), ("--gguf --dtype bf16", "BF16", 0.1), ("--gguf-type q8_0", "Q8_0", 0.2)],
)
def test_matrices_take_the_chosen_type(flags, kind, tolerance, bpe, tmp_path, cli):
    model = save_model(tmp_path / "model", bpe, "nanochat", final_logit_softcapping=None, intermediate_size=100)
    status, output, errors = cli("export", tmp_path / "model", "--out", tmp_path / "out", *flags.split())
    file = GgufFile(tmp_path / "out/model.gguf")
    assert status == 0 and "model.gguf" in output
    assert file.types["blk.0.ffn_up.weight"] == kind and file.types["blk.0.ffn_norm.weight"] == "F32"
    assert file.types["blk.0.ffn_down.weight"] == kind.replace("Q8_0", "F16")
    assert ("2 of 16 matrices are stored as f16" in errors) == (kind == "Q8_0")
    assert (file.log_probabilities(IDS) - log_probabilities(model, IDS)).abs().max() < tolerance


def test_a_matrix_too_large_for_f16_stays_in_f32(bpe, tmp_path):
    model = save_model(tmp_path / "model", bpe)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 1e5
    model.save_pretrained(tmp_path / "model")
    file = exported(tmp_path, gguf_type="f16")
    assert file.tensors["blk.0.ffn_up.weight"][0, 0] == 1e5 and file.types["blk.1.ffn_up.weight"] == "F16"


@pytest.mark.parametrize(
    "model",
    [
        {"model.model_type": "nanochat", "model.final_logit_softcapping": 1.0, "model.intermediate_size": 40},
        *slow(
            {"model.mlp_type": "plain", "model.activation": "gelu", "model.intermediate_size": 40},
            {"model.model_type": "gpt2", "model.activation": "gelu", "model.initializer_range": 0.3},  # above rounding
        ),
    ],
    ids=["soft cap", "gelu in llama", "gelu in gpt2"],
)
def test_an_inexact_export_is_foretold_and_measured_and_its_advice_works(model, data, tmp_path, cli):
    model = model | {"model.hidden_size": 16, "model.num_hidden_layers": 1, "model.num_attention_heads": 2}
    model["model.max_position_embeddings"] = 128
    chosen = settings(data, tmp_path / "model", model, save_steps=0, eval_steps=0)
    planned = json.loads(cli("plan", *words(chosen), "--json")[1])["gguf"]
    trained = AutoModelForCausalLM.from_pretrained(tinyds.train(chosen).model)
    export = ["export", tmp_path / "model", "--out", tmp_path / "inexact", "--gguf"]
    status, _, errors = cli(*export)
    advice = re.search(r"train with (\S+)\. ", errors)[1]
    assert status == 2 and not (tmp_path / "inexact").exists()
    status, _, errors = cli(*export, "--allow", "inexact-gguf")
    assert status == 0 and planned["conversion"] == "inexact" and advice in planned["reasons"][0]

    torch.manual_seed(1)
    starts = torch.full((16, 1), trained.config.eos_token_id)
    texts = trained.generate(starts, do_sample=True, top_k=0, max_length=100, eos_token_id=None)
    file = GgufFile(tmp_path / "inexact/model.gguf")
    changes = [
        (file.log_probabilities(ids) - log_probabilities(trained, ids))[:-1].gather(1, ids[1:, None]) for ids in texts
    ]
    printed = float(re.search(r"is (\S+) on average", errors)[1])
    assert printed == approx(torch.cat(changes).abs().mean().item(), rel=0.3)

    continued = settings(data, tmp_path / "again", {"model.pretrained": tmp_path / "model"}, max_steps=2, save_steps=0)
    assert "inexact-gguf" not in cli("plan", *words(continued), advice)[1]
    assert cli("train", *words(continued), advice)[0] == 0
    status, _, errors = cli("export", tmp_path / "again", "--out", tmp_path / "exact", "--gguf")
    expected = log_probabilities(AutoModelForCausalLM.from_pretrained(tmp_path / "exact"), IDS)
    assert (status, errors) == (0, "")
    assert (GgufFile(tmp_path / "exact/model.gguf").log_probabilities(IDS) - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("opt", {}, "model_type is opt"),
        ("llama", {"hidden_act": "relu2"}, "activation relu2"),
        ("nanochat", {"hidden_act": "silu"}, "activation silu"),
        ("gpt2", {"activation_function": "relu"}, "activation relu"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("nanochat", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding_window"),
        ("mistral", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen3", {"rope_parameters": LLAMA3}, "llama3"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4.0}}, "beta_fast"),
        ("llama", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"vocab_size": 300}, "301 ids"),
    ],
)
def test_a_model_that_llama_cpp_would_get_wrong_is_refused_by_name(model_type, fields, named, bpe, tmp_path, cli):
    config_for(bpe, model_type, **fields).save_pretrained(tmp_path / "model")  # with no weights, as none are read
    bpe.save_pretrained(tmp_path / "model")
    assert named in refusal(cli, tmp_path)


def without_a_merge(pipeline):
    """Add a piece that two pairs spell, and a merge for only one of them."""
    fields = json.loads(pipeline.to_str())
    fields["model"]["vocab"] |= {piece: 340 + index for index, piece in enumerate(["yy", "yyy"])}
    fields["model"]["merges"] += [["y", "y"], ["yy", "y"]]
    pipeline.model = Tokenizer.from_str(json.dumps(fields)).model


def setting(name, value):
    return lambda pipeline: setattr(pipeline.model if hasattr(pipeline.model, name) else pipeline, name, value)


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("bpe", setting("normalizer", normalizers.Lowercase()), "Lowercase normalizer"),
        ("bpe", setting("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)), "add_prefix_space"),
        ("bpe", setting("pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)), "pre-tokenizer"),
        ("bpe", setting("ignore_merges", True), "ignore_merges"),
        ("bpe", setting("end_of_word_suffix", "</w>"), "end_of_word_suffix"),
        ("bpe", setting("model", models.Unigram([(letter, -1.0) for letter in "abc"], 0, False)), "Unigram"),
        (
            "bpe",
            lambda pipeline: pipeline.add_tokens([AddedToken("<mask>", lstrip=True)]),
            "lstrip on the token <mask>",
        ),
        ("spm", setting("normalizer", normalizers.NFKC()), "NFKC normalizer"),
        ("spm", setting("pre_tokenizer", pre_tokenizers.Whitespace()), "Whitespace pre-tokenizer"),
        ("spm", setting("byte_fallback", False), "byte_fallback"),
        ("spm", without_a_merge, "merges"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused_by_name(kind, change, named, request, tmp_path, cli):
    original = request.getfixturevalue(kind)
    pipeline = Tokenizer.from_str(original.backend_tokenizer.to_str())
    change(pipeline)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pipeline, eos_token=original.eos_token)
    tokenizer.save_pretrained(tmp_path / "model")
    config_for(tokenizer, "llama").save_pretrained(tmp_path / "model")
    assert named in refusal(cli, tmp_path)


def test_a_space_that_llama_cpp_would_add_to_every_turn_of_a_chat_is_refused(spm, tmp_path, cli):
    pipeline = json.loads(spm.backend_tokenizer.to_str())
    pipeline["model"] = json.loads(json.dumps(pipeline["model"], separators=(",", ":")).replace(" ", "▁"))
    marked = Tokenizer.from_str(json.dumps(pipeline | {"normalizer": None}))
    marked.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=marked, eos_token=spm.eos_token)
    save_model(tmp_path / "base", tokenizer)
    save_chat_model(tmp_path / "model", tokenizer)
    assert cli("export", tmp_path / "base", "--out", tmp_path / "base-out", "--gguf")[0] == 0
    status, _, errors = cli("export", tmp_path / "model", "--out", tmp_path / "out", "--gguf")
    assert status == 2 and "--allow inexact-gguf" in errors


def test_a_normalizer_that_leaves_ordinary_text_alone_is_a_warning(bpe, tmp_path, capsys):
    bpe.backend_tokenizer.normalizer = normalizers.NFC()
    save_model(tmp_path / "model", bpe)
    exported(tmp_path)
    assert re.search("warning: model.gguf is not exact: .*NFC", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("model", "conversion", "said"),
    [
        (["--config", "llama-15m"], "exact", "converts exactly"),
        (["--config", "fast"], "exact", "converts exactly"),
        (["--config", "fast", "model.final_logit_softcapping=15"], "inexact", "only with --allow inexact-gguf"),
        (["--config", "archai"], "inexact", "rounds GELU"),
        (["--config", "stories-alibi"], "refused", "model_type is mpt"),
        ([f"model.module={ROOT}/examples/gated_llama.py:GatedLlama"], "refused", "code is your own"),
    ],
)
def test_plan_says_whether_the_model_will_convert(model, conversion, said, data, tmp_path, cli):
    arguments = [*model, f"data.path={data}", "data.seq_len=32", f"training.output_dir={tmp_path}"]
    assert said in cli("plan", *arguments)[1]
    assert json.loads(cli("plan", *arguments, "--json")[1])["gguf"]["conversion"] == conversion


def test_sentencepiece_pieces_are_marked_and_ranked(spm, tmp_path):
    save_model(tmp_path / "model", spm)
    fields = exported(tmp_path).fields
    pieces = spm.convert_ids_to_tokens(range(len(spm)))
    assert fields["tokens"] == [piece.replace(" ", "▁") for piece in pieces] and "▁the" in fields["tokens"]
    merged = [score for piece, score in zip(pieces[258:], fields["scores"][258:], strict=True) if len(piece) > 1]
    assert merged == sorted(set(merged), reverse=True)
    assert (fields["model"], fields["add_space_prefix"], fields["add_bos_token"]) == ("llama", False, False)
    assert fields["bos_token_id"] == fields["eos_token_id"] == spm.eos_token_id


@pytest.mark.parametrize("kind", ["spm", "bpe"])
def test_a_chat_model_keeps_its_template_and_its_end_of_turn(kind, request, tmp_path):
    _, tokenizer = save_chat_model(tmp_path / "model", request.getfixturevalue(kind))
    fields = exported(tmp_path).fields
    assert fields["chat_template"] == CHATML and fields["eos_token_id"] == tokenizer.eos_token_id
    assert fields["tokens"][fields["eot_token_id"]] == "<|im_end|>" and fields["token_type"][-2:] == [3, 3]


@pytest.mark.parametrize(("template", "is_added"), [(None, True), ("{{ bos_token }}" + CHATML, True), (CHATML, False)])
def test_a_bos_is_added_unless_conversations_have_none(template, is_added, bpe, tmp_path):
    bpe.add_special_tokens({"bos_token": "<s>"})
    bpe.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 301)])
    bpe.chat_template = template
    save_model(tmp_path / "model", bpe)
    fields = exported(tmp_path).fields
    assert (fields["bos_token_id"], fields["add_bos_token"]) == (301, is_added)


def test_a_wrong_type_is_named(stock_model, tmp_path):
    for options in ({"gguf_type": "q4"}, {"gguf": "q8_0"}):
        with pytest.raises(tinyds.UserError, match="`gguf_type`"):
            tinyds.export(stock_model, tmp_path / "out", **options)


def test_a_full_disk_says_so_and_leaves_nothing(undisturbed, tmp_path):
    job = Job("export", undisturbed, "--out", tmp_path / "out", "--gguf", faults=[faults.FileSizeLimit(20_000)])
    job.fail(1, os.strerror(errno.EFBIG))
    assert not list(tmp_path.iterdir())
