"""Exports run in the real llama.cpp, and compared with transformers."""

import functools
import json
from pathlib import Path

import pytest
import sentencepiece
import torch
from support.gguf_models import CHATML, EXACT_MODELS, TEXTS, GgufFile, log_probabilities, save_chat_model, save_model
from support.llama_cpp import ON_ONE_CORE, LlamaCpp, find_or_install
from support.runs import settings, stories, write_jsonl
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinyds
from tinyds.publish.gguf.pipeline import _PRE_TOKENIZERS

pytestmark = pytest.mark.slow

SOURCE_CODE = Path(json.__file__).read_text()
PROMPT = TEXTS["prose"] + " ".join(stories(2, 5))
CHAT = [{"role": "user", "content": "Who hid the moon?"}, {"role": "assistant", "content": "The old fox hid it."}]


@pytest.fixture(scope="module")
def llama_cpp(pytestconfig):
    return LlamaCpp(find_or_install(pytestconfig.cache.mkdir("llama.cpp") / "environment"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("text") / "text.jsonl", [*stories(300, 0), *TEXTS.values(), SOURCE_CODE])


@pytest.fixture(scope="module")
def packed(text, tmp_path_factory):
    @functools.cache
    def pack(tokenizer):
        out = tmp_path_factory.mktemp("packed") / "data"
        return tinyds.prep(text, out=out, tokenizer=tokenizer, block_size=64, validation=0.05)

    return pack


@pytest.fixture
def tokenizer_named(packed):
    return lambda name: AutoTokenizer.from_pretrained(packed(name) / "tokenizer")


def exported(folder, **options):
    return tinyds.export(folder / "model", folder / "out", gguf=True, **options) / "model.gguf"


def largest_difference(llama_cpp, file, model):
    ids, found = llama_cpp.log_probabilities(file, PROMPT)
    assert len(ids) > 30
    difference = (found - log_probabilities(model, ids)).abs().max().item()
    print(f"largest difference in a log-probability: {difference:.1e}")
    return difference


def assert_same_ids(llama_cpp, file, tokenizer):
    for text in (*TEXTS.values(), SOURCE_CODE, f"a{tokenizer.eos_token} b{tokenizer.eos_token}c"):
        assert llama_cpp.ids(file, text) == tokenizer.encode(text)


@pytest.mark.parametrize("case", EXACT_MODELS)
def test_log_probabilities_are_those_of_transformers(case, llama_cpp, tokenizer_named, tmp_path):
    model_type, fields = EXACT_MODELS[case]
    model = save_model(tmp_path / "model", tokenizer_named("bpe:400"), model_type, **fields)
    assert largest_difference(llama_cpp, exported(tmp_path), model) < 1e-3


@pytest.mark.parametrize("case", ["llama", "plain", "qwen3", "gpt2, untied", "nanochat"])
@pytest.mark.parametrize(("kind", "tolerance"), [("f16", 0.02), ("bf16", 0.2), ("q8_0", 0.3)])
def test_smaller_types_stay_close(case, kind, tolerance, llama_cpp, tokenizer_named, tmp_path):
    model_type, fields = EXACT_MODELS[case]
    model = save_model(tmp_path / "model", tokenizer_named("bpe:400"), model_type, **fields)
    assert largest_difference(llama_cpp, exported(tmp_path, gguf_type=kind), model) < tolerance


@pytest.mark.parametrize(
    ("preset", "tokenizer", "model"),
    [
        ("fast", "spm:1000", {"model.final_logit_softcapping": None}),
        ("llama-15m", "bpe:1000", {"model.num_hidden_layers": 3, "model.tied_layers": {2: 0}}),
        ("llama-15m", "spm:1000", {"model.num_hidden_layers": 2, "model.mlp_type": "plain"}),
    ],
)
def test_a_trained_preset_runs_as_it_was_trained(preset, tokenizer, model, llama_cpp, packed, tmp_path):
    run = {"data.path": str(packed(tokenizer)), "data.seq_len": 64, "training.output_dir": str(tmp_path / "model")}
    run["model.max_position_embeddings"] = 1024  # llama.cpp takes no prompt that is longer than the context
    short = {"training.max_steps": 60, "training.global_batch_size": 4, "training.precision": "fp32"}
    trained = AutoModelForCausalLM.from_pretrained(tinyds.train(run | short | model, config=preset).model)
    assert largest_difference(llama_cpp, exported(tmp_path), trained) < 1e-3


@pytest.mark.parametrize("name", ["spm:260", "spm:1000", "bpe:257", "bpe:1000", "gpt2"])
def test_ids_are_the_tokenizers(name, llama_cpp, tokenizer_named, tmp_path):
    tokenizer = tokenizer_named(name)
    tokenizer.add_tokens(["old fox"])
    save_model(tmp_path / "model", tokenizer, vocab_size=len(tokenizer) + 5)
    assert_same_ids(llama_cpp, exported(tmp_path), tokenizer)


@pytest.mark.parametrize(("patterns", "ignore_merges"), _PRE_TOKENIZERS, ids=_PRE_TOKENIZERS.values())
def test_each_named_pre_tokenizer_splits_as_its_patterns_do(
    patterns, ignore_merges, llama_cpp, tokenizer_named, tmp_path
):
    tokenizer = tokenizer_named("gpt2")
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.backend_tokenizer.model.ignore_merges = ignore_merges
    save_model(tmp_path / "model", tokenizer)
    assert_same_ids(llama_cpp, exported(tmp_path), tokenizer)


def test_a_sentencepiece_model_like_llama_2s_keeps_its_ids(llama_cpp, tokenizer_named, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*stories(100, 0), *SOURCE_CODE.splitlines()]),
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    tokenizer = tokenizer_named(tmp_path / "pieces.model")
    save_model(tmp_path / "model", tokenizer)
    assert_same_ids(llama_cpp, exported(tmp_path), tokenizer)


@pytest.mark.parametrize(
    ("name", "end_of_turn", "template"),
    [
        ("spm:1000", "<|im_end|>", CHATML),
        ("bpe:1000", "<|im_end|>", CHATML),
        ("gpt2", "<|im_end|>", CHATML),
        # llama.cpp knows <|im_end|> by its name, but not this one. It also has no unk_token, and always a BOS.
        ("spm:1000", "<over>", "{{ bos_token }}{{ unk_token }}{{ eos_token }}" + CHATML),
    ],
    ids=["spm", "bpe", "gpt2", "own template"],
)
def test_a_chat_model_answers_and_stops(name, end_of_turn, template, llama_cpp, tokenizer_named, tmp_path):
    model, tokenizer = save_chat_model(tmp_path / "model", tokenizer_named(name), end_of_turn, template)
    ids = tokenizer.apply_chat_template([*CHAT, *CHAT], return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(60):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "model")
    file, (question, answer) = exported(tmp_path), CHAT

    with llama_cpp.server(file) as post:
        for messages in ([question], [*CHAT, question]):
            prompt = post("/apply-template", messages=messages)["prompt"]
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert post("/tokenize", content=prompt, add_special=True)["tokens"] == expected
            (choice,) = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=50)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer["content"], "stop")
    one_turn = ("--single-turn", "--prompt", question["content"], "--temp", "0", "--predict", "50")
    assert llama_cpp.run("llama-cli", file, *one_turn, *ON_ONE_CORE).count(answer["content"]) == 1


def test_the_real_gpt2_is_off_only_by_llama_cpps_16_bit_gelu(llama_cpp, tmp_path):
    file = tinyds.export("openai-community/gpt2", tmp_path / "out", gguf=True) / "model.gguf"
    model = AutoModelForCausalLM.from_pretrained(file.parent)
    ids = AutoTokenizer.from_pretrained(file.parent).encode(PROMPT)
    exact = log_probabilities(model, ids)
    assert (GgufFile(file).log_probabilities(ids) - exact).abs().max() < 1e-3
    found = largest_difference(llama_cpp, file, model)
    for block in model.transformer.h:
        block.mlp.act.forward = lambda x: torch.nn.functional.gelu(x.half().float(), approximate="tanh").half().float()
    by_rounding = (log_probabilities(model, ids) - exact).abs().max()
    print(f"and with only the GELU rounded: {by_rounding:.1e}")
    assert found < 3 * by_rounding


def test_a_model_continued_from_smollm2_chats(llama_cpp, packed, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    short = {"max_steps": 1, "global_batch_size": 2, "learning_rate": 1e-5, "save_steps": 0, "max_eval_tokens": 64}
    tinyds.train(settings(packed(name), tmp_path / "model", {"model.pretrained": name}, warmup_steps=0, **short))
    file = exported(tmp_path)
    assert_same_ids(llama_cpp, file, AutoTokenizer.from_pretrained(file.parent))
    assert largest_difference(llama_cpp, file, AutoModelForCausalLM.from_pretrained(file.parent)) < 1e-3
    with llama_cpp.server(file) as post:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=200)["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"
