"""The tokenizer that comes out of prep, training and export behaves as the one that went in, to `transformers`."""

import io
import json
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
from support import runs
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    GPT2Config,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

import tinyds
from tinyds.core.files import sha256_of
from tinyds.runs.checkpoint import Checkpoint
from tinyds.tokenization.tokenizer import open_tokenizer, prompt_ids

STORIES = runs.stories(150, 0)
CHAT = [{"role": "user", "content": "the cat lost 12 boats"}, {"role": "assistant", "content": " a dog hid"}]
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
OTHER_TEMPLATE = "{% for m in messages %}<tool>{{ m.content }}{{ pad_token }}{% endfor %}"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def byte_level_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(STORIES, trainer)
    return tokenizer


def templates_in_files(folder):
    tokenizer = byte_level_bpe()
    tokenizer.add_special_tokens(["<start>", AddedToken("<end>", rstrip=True, normalized=False), "<pad>", "<tool>"])
    saved = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<start>",
        eos_token="<end>",
        pad_token="<pad>",
        extra_special_tokens=["<tool>"],
        padding_side="left",
    )
    saved.chat_template = {"default": TEMPLATE, "tools": OTHER_TEMPLATE}
    saved.save_pretrained(folder)
    assert (folder / "additional_chat_templates/tools.jinja").is_file()


def adds_bos_and_eos(folder):
    tokenizer = byte_level_bpe()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    special = [("<s>", 300), ("</s>", 301)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tools", "template": OTHER_TEMPLATE}]
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": named}
    write_files(folder, {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config})


def gpt2_by_its_models_type(folder):
    GPT2Config().save_pretrained(folder)
    byte_level_bpe().save(str(folder / "tokenizer.json"))


def vocab_and_merges(folder):
    byte_level_bpe().model.save(str(folder))
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<end>", "add_bos_token": True, "add_prefix_space": True}
    write_files(folder, {"tokenizer_config.json": config, "added_tokens.json": {"<end>": 300, "<tool>": 301}})


def sentencepiece_model(folder):
    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "vocab_size": 330, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(STORIES), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True}
    write_files(folder, {"tokenizer_config.json": config, "chat_template.jinja": TEMPLATE})


def sentencepiece_with_added_tokens(folder):
    sentencepiece_model(folder)
    special = {"eos_token": "<end>", "additional_special_tokens": ["<tool>"]}
    write_files(folder, {"added_tokens.json": {"<end>": 330, "<tool>": 331}, "special_tokens_map.json": special})


def llama_class(folder):
    sentencepiece_model(folder)
    LlamaTokenizer.from_pretrained(folder, add_eos_token=False).save_pretrained(folder)


def wordpiece_list(folder):
    words = sorted({word.lower() for story in STORIES for word in story.replace(".", " .").split()})
    config = {"tokenizer_class": "BertTokenizer", "eos_token": "[SEP]"}
    lines = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    write_files(folder, {"vocab.txt": lines, "tokenizer_config.json": config})


def behaviour(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    markers = [*sorted(tokenizer.all_special_tokens)[:12], "<|endoftext|>", "<tool>"]
    texts = [*STORIES[:5], " the  moon 1234", *(f"{marker}the cat {marker} a dog{marker}\n" for marker in markers)]
    ids = tokenizer(texts)["input_ids"]
    names = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else [None]
    return {
        "ids": ids,
        "decoded": [tokenizer.batch_decode(ids, skip_special_tokens=skip) for skip in (False, True)],
        "chats": tokenizer.chat_template and [tokenizer.apply_chat_template(CHAT, chat_template=n) for n in names],
        "special": (tokenizer.special_tokens_map, sorted(tokenizer.all_special_ids)),
        "size": len(tokenizer),
        "padding side": tokenizer.padding_side,
    }


def pack(tokenizer, folder):
    source = runs.write_jsonl(folder / "text.jsonl", STORIES)
    return tinyds.prep(source, out=folder / "data", tokenizer=tokenizer, block_size=16, validation=0.05)


def train(cli, data, out, **changes):
    """Train for two steps, and return the warnings."""
    changes = {"max_steps": 2, "save_steps": 1, "warmup_steps": 0, "global_batch_size": 2, **changes}
    status, _, errors = cli("train", *runs.words(runs.settings(data, out, **changes)))
    assert status == 0, errors
    return errors


def as_the_first_release_wrote(folder):
    """Give a folder's tokenizer the config of the first release, and put its checksums right."""
    config = json.loads((folder / "tokenizer_config.json").read_text())
    stored = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}
    stored |= {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    stored |= {role: config[role] for role in ("bos_token", "eos_token", "pad_token")}
    write_files(folder, {"tokenizer_config.json": stored, "generation_config.json": {"eos_token_id": 301}})
    if (listing := folder / "checksums.sha256").exists():
        names = [line.split()[1] for line in listing.read_text().splitlines()]
        listing.write_text("".join(f"{sha256_of(folder / name)}  {name}\n" for name in names))


@pytest.fixture
def chat_model(tmp_path):
    folder = tmp_path / "chat"
    templates_in_files(folder)
    fields = {key.removeprefix("model."): value for key, value in runs.TINY_MODEL.items()}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=304, initializer_range=0.5, **fields)).save_pretrained(folder)
    # transformers loads a temperature with no do_sample, but refuses to save one.
    write_files(folder, {"generation_config.json": {"eos_token_id": [0, 301], "temperature": 0.6}})
    return folder


def assert_is_like(folder, expected):
    assert behaviour(folder) == expected, folder
    generation = GenerationConfig.from_pretrained(folder)
    assert (generation.eos_token_id, generation.temperature) == ([0, 301], 0.6), folder


@pytest.mark.parametrize(
    "build",
    [
        templates_in_files,
        adds_bos_and_eos,
        gpt2_by_its_models_type,
        vocab_and_merges,
        sentencepiece_model,
        sentencepiece_with_added_tokens,
        llama_class,
        wordpiece_list,
    ],
)
def test_each_kind_of_tokenizer_packs_its_own_ids_and_survives_to_the_export(build, cli, tmp_path, capsys):
    original = tmp_path / "original"
    original.mkdir()
    build(original)
    data = pack(original, tmp_path)
    assert "note:" not in capsys.readouterr().out

    tokenizer = AutoTokenizer.from_pretrained(original)
    first = tokenizer.encode(STORIES[0])
    first += [] if first[-1] == tokenizer.eos_token_id else [tokenizer.eos_token_id]
    assert np.load(data / "train-00000.npy")[: len(first)].tolist() == first

    assert "warning" not in train(cli, data, tmp_path / "run", max_steps=1)
    tinyds.export(tmp_path / "run", tmp_path / "export")
    expected = behaviour(original)
    for folder in (data / "tokenizer", tmp_path / "run/final", tmp_path / "export"):
        assert behaviour(folder) == expected, folder


def test_a_pretrained_models_own_files_are_shipped_even_after_it_has_gone(chat_model, cli, tmp_path):
    expected = behaviour(chat_model)
    bare = shutil.copy(chat_model / "tokenizer.json", tmp_path / "bare.json")  # with no template, and another EOS
    data, run = pack(bare, tmp_path), tmp_path / "run"
    train(cli, data, run, model={"model.pretrained": chat_model}, stop_at_step=1)
    shutil.rmtree(chat_model)
    assert "warning" not in train(cli, data, run, model={"model.pretrained": chat_model})
    tinyds.export(run, tmp_path / "export")
    for folder in (runs.checkpoint(run, 1), runs.checkpoint(run, 2), run / "final", tmp_path / "export"):
        assert_is_like(folder, expected)


def test_what_the_first_release_lost_is_restored_from_the_pretrained_model(chat_model, cli, tmp_path):
    expected = behaviour(chat_model)
    data, run, model = pack(chat_model, tmp_path), tmp_path / "run", {"model.pretrained": chat_model}
    train(cli, data, run, model=model, stop_at_step=1)
    prompt = "<start>user\nthe cat<end>"
    written = tinyds.generate(run, prompt, max_new_tokens=8, temperature=0)
    as_the_first_release_wrote(runs.checkpoint(run, 1))
    assert behaviour(runs.checkpoint(run, 1))["ids"] != expected["ids"]

    assert tinyds.generate(run, prompt, max_new_tokens=8, temperature=0) == written
    tinyds.export(run, tmp_path / "of-checkpoint")
    train(cli, data, run, model=model)
    assert_is_like(run / "final", expected)
    assert Checkpoint(runs.checkpoint(run, 1)).damage() == []
    as_the_first_release_wrote(run / "final")
    tinyds.export(run, tmp_path / "of-final")
    assert_is_like(tmp_path / "of-checkpoint", expected)
    assert_is_like(tmp_path / "of-final", expected)

    shutil.rmtree(chat_model)
    status, _, errors = cli("export", run, "--out", tmp_path / "orphan")
    assert status == 0 and "warning:" in errors and "chat template" in errors
    assert AutoTokenizer.from_pretrained(tmp_path / "orphan").encode("<start><end>") == [300, 301]


def test_stored_data_and_runs_are_repaired_without_being_changed(cli, tmp_path, request):
    stored = shutil.copytree(request.path.parents[1] / "stored/format-1", tmp_path / "stored")
    before = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    assert AutoTokenizer.from_pretrained(stored / "data/tokenizer").encode("<|endoftext|>") != [0]
    assert "warning" not in train(cli, stored / "data", tmp_path / "run", max_steps=1)
    tinyds.export(stored / "run", tmp_path / "export")
    for folder in (
        tmp_path / "run/final",
        tmp_path / "export",
        pack(stored / "data/tokenizer", tmp_path) / "tokenizer",
    ):
        assert AutoTokenizer.from_pretrained(folder).encode("<|endoftext|>") == [0]
    assert {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()} == before


def test_a_prompt_gets_one_bos_and_no_eos(tmp_path):
    adds_bos_and_eos(tmp_path)
    tokenizer = open_tokenizer(tmp_path)
    words = byte_level_bpe().encode("the cat").ids
    assert prompt_ids(tokenizer, "the cat") == prompt_ids(tokenizer, "<s>the cat") == [300, *words]
    assert prompt_ids(tokenizer, "") == [300]


def test_a_model_type_that_overrules_the_tokenizer_is_refused(cli, tmp_path):
    data, qwen2 = pack("spm:300", tmp_path), {"model.model_type": "qwen2"}
    status, _, errors = cli("train", *runs.words(runs.settings(data, tmp_path / "run", **qwen2)))
    assert status == 2 and "beside a qwen2 model, AutoTokenizer" in errors
    train(cli, data, tmp_path / "run", max_steps=1, allow="other-tokenizer-class", **qwen2)
    as_packed = Tokenizer.from_file(str(data / "tokenizer/tokenizer.json")).encode(STORIES[0]).ids
    assert AutoTokenizer.from_pretrained(tmp_path / "run/final").encode(STORIES[0]) != as_packed
    assert open_tokenizer(tmp_path / "run/final").encode(STORIES[0]) == as_packed


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "EleutherAI/pythia-70m",
        "google-t5/t5-small",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_hub_tokenizers_survive_to_the_export(name, cli, tmp_path):
    data = pack(name, tmp_path)
    train(cli, data, tmp_path / "run", max_steps=1)
    tinyds.export(tmp_path / "run", tmp_path / "export")
    expected = behaviour(name)
    for folder in (data / "tokenizer", runs.checkpoint(tmp_path / "run", 1), tmp_path / "export"):
        assert behaviour(folder) == expected, folder
