"""Each form of tokenizer gives its own library's ids, and AutoTokenizer gives the same from the packed folder."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, GPT2Config, LlamaConfig

from tinyds.core.errors import UserError
from tinyds.preprocess.encoders import fast
from tinyds.preprocess.encoders import text as text_encoder
from tinyds.preprocess.encoders.text import TextEncoder
from tinyds.tokenization import training
from tinyds.tokenization.loading import load_vocabulary
from tinyds.tokenization.tokenizer import open_tokenizer

SENTENCEPIECE_OPTIONS = {
    "llama": {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    },
    "bpe": {"model_type": "bpe"},
    "symbols": {"model_type": "bpe", "user_defined_symbols": ["cat", "007"], "split_by_whitespace": False},
    "unigram": {"model_type": "unigram", "byte_fallback": True},
}


@pytest.fixture
def documents(random_documents):
    return [*random_documents(1, 200), "</s>", " <s> <unk>  a", "<|endoftext|>", "a\r\nb\0c"]


def reference(path, texts):
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.encode_special_tokens = True
    return [encoding.ids for encoding in tokenizer.encode_batch(texts)]


def train_sentencepiece(name, texts):
    model = io.BytesIO()
    options = {"vocab_size": 450, "hard_vocab_limit": False, "minloglevel": 2, **SENTENCEPIECE_OPTIONS[name]}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **options)
    return model.getvalue()


def assert_autotokenizer_agrees(packed, documents):
    """From the packed folder, and again once saved beside a model whose own tokenizer class is another."""
    tokenizer = AutoTokenizer.from_pretrained(packed.path / "tokenizer")
    assert tokenizer(documents, split_special_tokens=True)["input_ids"] == packed.documents()
    assert tokenizer.encode(tokenizer.eos_token) == [packed.manifest["eos_id"]]
    assert (tokenizer.eos_token_id, len(tokenizer)) == (packed.manifest["eos_id"], packed.manifest["vocab_size"])
    for config in (LlamaConfig(), GPT2Config()):
        model = packed.path.with_name(config.model_type)
        config.save_pretrained(model)
        tokenizer.save_pretrained(model)
        beside_a_model = AutoTokenizer.from_pretrained(model)
        assert beside_a_model(documents, split_special_tokens=True)["input_ids"] == packed.documents()
    return tokenizer


@pytest.mark.parametrize("name", ["spm:400", "bpe:400", "spm:260", "bpe:257"])
def test_a_trained_tokenizer_has_its_size_and_returns_any_text(name, pack, write, documents):
    documents.append("▁ a▁b ▅ 한국어 हिन्दी \U0001f9ea\ufeff")
    packed = pack(write("a.jsonl", documents), tokenizer=name)
    assert packed.manifest["vocab_size"] == int(name[4:])
    assert assert_autotokenizer_agrees(packed, documents).batch_decode(packed.documents()) == documents


def test_too_little_text_names_a_size_that_works(pack, write):
    source = write("a.txt", "a few words and a few more")
    with pytest.raises(UserError, match=r"Use --tokenizer spm:\d+") as error:
        pack(source, tokenizer="spm:4096")
    offered = str(error.value).split("--tokenizer ")[1].split(",")[0]
    assert pack(source, tokenizer=offered).manifest["vocab_size"] == int(offered[4:])


def test_the_training_sample_is_bounded_and_spans_the_corpus(monkeypatch):
    monkeypatch.setattr(training, "SAMPLE_BYTES", 5000)
    sample = training.sample_passages(f"{index:050}" for index in range(10_000))
    assert len(sample) == 100
    assert {int(passage) // 2000 for passage in sample} == set(range(5))


@pytest.mark.parametrize("name", SENTENCEPIECE_OPTIONS)
def test_a_sentencepiece_model_gives_sentencepieces_ids(name, pack, write, documents):
    model = train_sentencepiece(name, documents)
    packed = pack(write("a.jsonl", documents), tokenizer=write("sp.model", model))
    assert packed.documents() == sentencepiece.SentencePieceProcessor(model_proto=model).encode(documents)
    assert_autotokenizer_agrees(packed, documents)


@pytest.mark.parametrize("name", ["byte-level", "llama", "unigram"])
def test_special_tokens_text_becomes_their_ids_only_when_asked(name, write, bpe_file, documents):
    path = bpe_file if name == "byte-level" else write("sp.model", train_sentencepiece(name, documents))
    vocabulary = load_vocabulary(str(path), print)
    text = f"the cat{vocabulary.eos_token}sat"
    as_text, before, after = vocabulary.encode([text, "the cat", "sat"])
    assert vocabulary.eos_id not in as_text
    vocabulary.parse_special_tokens()
    (parsed,) = vocabulary.encode([text])
    assert parsed.tolist() == [*before, vocabulary.eos_id, *after]
    assert vocabulary.decode(parsed).startswith(f"the cat{vocabulary.eos_token}")


def test_a_minbpe_model_keeps_its_ids(pack, write):
    model = write(
        "m.model", "minbpe v1\r\n ?\\p{L}++|\\p{N}{1,2}+|\\s\r\n1\r\n<|endoftext|> 300\r\n97 98\r\n32 256\r\n49 49\r\n"
    )
    packed = pack(write("a.jsonl", ["ab abé 2211 2112"]), tokenizer=model)
    assert packed.ids() == [256, 257, 195, 169, 32, 50, 50, 258, 32, 50, 49, 49, 50, 300]
    assert_autotokenizer_agrees(packed, ["ab abé 2211 2112"])


def test_a_folder_keeps_its_bos_and_is_neither_padded_nor_truncated(pack, write, bpe_file, documents):
    tokenizer = Tokenizer.from_file(str(bpe_file))
    tokenizer.add_special_tokens(["<go>", "<stop>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<go> $A <stop>", special_tokens=[("<go>", 600), ("<stop>", 601)]
    )
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding()
    write("model/tokenizer.json", tokenizer.to_str())
    folder = write("model/tokenizer_config.json", json.dumps({"eos_token": {"content": "<stop>"}})).parent
    packed = pack(write("a.jsonl", documents), tokenizer=folder)
    assert (packed.manifest["bos_id"], packed.manifest["eos_id"]) == (600, 601)
    assert packed.documents() == [[600, *ids] for ids in reference(bpe_file, documents)]
    saved = AutoTokenizer.from_pretrained(packed.path / "tokenizer")
    assert saved(documents, split_special_tokens=True)["input_ids"] == [[*ids, 601] for ids in packed.documents()]


@pytest.mark.parametrize("stale_id", [128_000, 5])
def test_a_bos_id_that_is_not_its_tokens_is_refused(stale_id, pack, write, bpe_file):
    tokenizer = Tokenizer.from_file(str(bpe_file))
    tokenizer.add_special_tokens(["<go>"])
    tokenizer.post_processor = processors.TemplateProcessing("<go> $A", special_tokens=[("<go>", stale_id)])
    with pytest.raises(UserError, match=f"BOS <go> as id {stale_id}, but .* id 600"):
        pack(write("a.txt", "a"), tokenizer=write("t.json", tokenizer.to_str()))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("AA== 0\nAQ== 1\n", "is a tiktoken file"),
        ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("some notes", "neither JSON nor a whole SentencePiece"),
    ],
)
def test_a_model_file_of_another_kind_is_named_as_what_it_is(content, named, pack, write):
    path = write("model/tokenizer.model", content)
    for tokenizer in (path, path.parent):
        with pytest.raises(UserError, match=named):
            pack(write("a.txt", "a"), tokenizer=tokenizer)


def test_a_partly_cached_hub_tokenizer_gets_its_other_files(pack, write, bpe_file, monkeypatch):
    commit = "0" * 40
    cache = write("cache/models--me--chat/refs/main", commit).parents[2]
    snapshot = write(f"cache/models--me--chat/snapshots/{commit}/tokenizer.json", bpe_file.read_bytes()).parent
    (snapshot / "tokenizer_config.json").write_text("{}")

    def download(repository, revision, allow_patterns):
        assert revision == commit and {"chat_template.jinja", "config.json"} <= set(allow_patterns)
        (snapshot / "chat_template.jinja").write_text("hello")
        return snapshot

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    packed = pack(write("a.txt", "a"), tokenizer="me/chat")
    assert AutoTokenizer.from_pretrained(packed.path / "tokenizer").chat_template == "hello"


def test_prep_and_training_find_a_cached_hub_tokenizer_and_prep_needs_no_torch(
    pack, write, bpe_file, documents, tmp_path, monkeypatch
):
    commit = "0" * 40
    cache = write("cache/models--me--words/refs/main", commit).parents[2]
    write(f"cache/models--me--words/snapshots/{commit}/tokenizer.json", bpe_file.read_bytes())
    write(f"cache/models--me--words/snapshots/{commit}/tokenizer_config.json", "{}")
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    source = write("a.jsonl", documents)
    out = tmp_path / "out"
    script = (
        "import sys; from tinyds import prep;"
        f"prep({str(source)!r}, out={str(out)!r}, tokenizer='me/words', validation=0);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    packed = pack(source, out=out, tokenizer="me/words")
    assert packed.documents() == reference(bpe_file, documents)
    assert open_tokenizer("me/words")(documents, split_special_tokens=True)["input_ids"] == packed.documents()


def test_a_large_vocabulary_with_no_eos_gets_one_and_does_not_wrap(pack, write, capsys):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    packed = pack(write("a.txt", "w1 w69999"), tokenizer=write("words.json", tokenizer.to_str()))
    assert (packed.ids(), packed.manifest["dtype"]) == ([1, 69_999, 70_000], "uint32")
    assert "appended as id 70000" in capsys.readouterr().out


@pytest.mark.parametrize("content", [b"", b"{}", b"\x80\x04 a pickle", b"minbpe v1\n\n0\n1 999\n"])
def test_an_unreadable_tokenizer_is_refused(content, pack, write):
    with pytest.raises(UserError, match="cannot read the tokenizer"):
        pack(write("a.txt", "a"), tokenizer=write("t.model", content))


@pytest.mark.parametrize("name", ["byte-level", "llama", "bpe", "symbols"])
def test_a_long_document_gets_the_ids_of_the_whole(name, pack, write, bpe_file, documents, monkeypatch):
    monkeypatch.setattr(text_encoder, "SEGMENT_CHARACTERS", 1000)
    monkeypatch.setattr(text_encoder, "SENTENCEPIECE_CHARACTERS", 1000)
    text = " ".join(documents)
    if name == "byte-level":
        tokenizer, (expected,) = bpe_file, reference(bpe_file, [text])
    else:
        tokenizer = write("sp.model", train_sentencepiece(name, documents))
        expected = sentencepiece.SentencePieceProcessor(model_file=str(tokenizer)).encode(text)
    packed = pack(write("a.jsonl", [text]), tokenizer=tokenizer)
    assert packed.documents() == [expected]
    assert packed.splits["train"]["bytes"] == len(text.encode())


def test_a_cut_inside_an_endless_word_is_reported_and_loses_nothing(pack, write, capsys):
    assert pack(write("a.txt", "ab" * 200_000)).texts() == ["ab" * 200_000]
    assert "no word break" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "note"), [(None, ""), ("absent", "not usable"), ("raises", "failed"), ("differs", "differ")]
)
def test_the_fast_encoder_never_changes_the_ids(fault, note, pack, write, bpe_file, documents, monkeypatch, capsys):
    pytest.importorskip("fastokens")
    monkeypatch.setattr(fast, "FAST_FROM_CHARACTERS", 0)
    monkeypatch.setattr(TextEncoder, "batch_characters", 2000)
    if fault == "absent":
        monkeypatch.setitem(sys.modules, "fastokens", None)
    encode_fast = fast.BatchTokenizer._encode_fast
    reached_last_document = False

    def faulty(self, texts):
        """Goes wrong only on the batch with the last document, when the earlier ones have been written."""
        nonlocal reached_last_document
        ids = encode_fast(self, texts)
        if documents[-1] not in texts:
            return ids
        reached_last_document = True
        if fault == "raises":
            raise RuntimeError("too much whitespace")
        return [np.flip(each) for each in ids] if fault == "differs" else ids

    monkeypatch.setattr(fast.BatchTokenizer, "_encode_fast", faulty)
    assert pack(write("a.jsonl", documents), tokenizer=bpe_file).documents() == reference(bpe_file, documents)
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("note:") and "fastokens" in line]
    assert [note in line for line in notes] == ([True] if fault else [])
    assert reached_last_document == (fault != "absent")


def test_token_names_stay_text_under_the_fast_encoder(pack, write, monkeypatch):
    tokenizer = pack(write("a.txt", "a few words and a few more"), tokenizer="spm:270").path / "tokenizer"
    documents = ["a few words"] * 5000 + ["a <unk> </s> <0x41>"]
    expected = pack(write("a.jsonl", documents), tokenizer=tokenizer).documents()
    monkeypatch.setattr(fast, "FAST_FROM_CHARACTERS", 0)
    assert pack(write("a.jsonl", documents), tokenizer=tokenizer).documents() == expected
    assert len(expected) == len(documents)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
def test_hub_tokenizers_give_the_ids_of_their_tokenizer_json(name, pack, write, documents):
    documents += [path.read_text("utf-8") for path in sorted(Path(io.__file__).parent.glob("[a-p]*.py"))]
    packed = pack(write("a.jsonl", documents), tokenizer=name)
    assert packed.documents() == reference(hf_hub_download(name, "tokenizer.json"), documents)
    saved, original = (AutoTokenizer.from_pretrained(source) for source in (packed.path / "tokenizer", name))
    assert saved(documents)["input_ids"] == original(documents)["input_ids"]
