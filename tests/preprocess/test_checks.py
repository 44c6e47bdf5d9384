"""Prep refuses when its result would not be what was meant, and says nothing of ordinary input."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from tinyds.core.errors import UserError
from tinyds.preprocess.encoders import fast
from tinyds.preprocess.stages import check_repeats

EOS = 256
PROSE = "The heron painted the fence, and the otter mended the basket by the old mill. " * 3


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def warnings(capsys):
    """Returns the warnings since it was last called."""

    def read() -> str:
        lines = capsys.readouterr().err.splitlines()
        assert all(line.startswith("warning: ") for line in lines)
        return "\n".join(lines)

    return read


@pytest.fixture(params=["jsonl", "parquet", "arrow"])
def write_records(request, write):
    def run(records):
        path = write(f"records.{request.param}", json_lines(records))
        table = pa.Table.from_pylist(records)
        if request.param == "parquet":
            pq.write_table(table, path)
        elif request.param == "arrow":
            with pa.ipc.new_stream(path, table.schema) as file:
                file.write_table(table)
        return path

    return run


@pytest.fixture(scope="module")
def encoded(bpe_file, random_documents):
    """Documents as `tokenizers` encodes them. Each ends with the EOS, which is id 0."""
    tokenizer = Tokenizer.from_file(str(bpe_file))
    tokenizer.encode_special_tokens = True
    return [[*encoding.ids, 0] for encoding in tokenizer.encode_batch(random_documents(1, 60))]


@pytest.mark.parametrize(
    ("record", "path", "text"),
    [
        (
            {"id": "chat_0", "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]},
            "messages.content",
            "Hi\nYes",
        ),
        ({"system": "Be kind.", "turns": [{"from": "human", "value": PROSE}]}, "turns.value", PROSE),
        ({"url": "example.org/a", "page": {"lang": "en", "body": PROSE}}, "page.body", PROSE),
        ({"title": "The mill", "paragraphs": [PROSE, "The end."]}, "paragraphs", f"{PROSE}\nThe end."),
        ({"name": "a", "meta": {"text": PROSE}}, "meta.text", PROSE),
        ({"text": {"en": PROSE}}, "text.en", PROSE),
    ],
)
def test_nested_text_is_refused_with_a_way_in_that_works(record, path, text, pack, write_records, warnings):
    source = write_records([record] * 3)
    with pytest.raises(UserError, match=f"--text-column {path} "):
        pack(source)
    assert pack(source, text_column=path).texts() == [text] * 3
    assert not warnings()


def test_a_column_of_identifiers_is_never_taken_for_the_text(pack, write_records):
    with pytest.raises(UserError, match="found: doc_id, tokens"):
        pack(write_records([{"doc_id": "a1", "tokens": [1, 2, 3]}] * 2))


@pytest.mark.parametrize(("name", "flags"), [("code", {}), ("text", {}), ("slug", {"text_column": "slug"})])
def test_a_column_with_little_of_the_text_is_refused(name, flags, refused, write_records):
    source = write_records([{name: "A-12", "full story": PROSE}] * 3)
    assert "--text-column 'full story'" in refused("suspect-column", source, **flags)


def test_a_guessed_column_with_little_of_the_text_is_refused(refused, write_records):
    source = write_records([{"summary": PROSE, "sections": [{"heading": "One", "words": PROSE * 9}]}] * 3)
    assert "--text-column sections.words" in refused("suspect-column", source)


@pytest.mark.parametrize(
    "record",
    [
        {"text": "A short one.", "meta": {"notes": PROSE * 20}, "embedding": [0.5] * 900, "image": "QUJD" * 900},
        {"text": PROSE, "html": f"<p>{PROSE}</p>" * 20},
        {"prose": PROSE, "tags": ["mill", "heron"], "metadata": {"abstract": PROSE * 5}},
        {"text": "吾輩は猫である。名前はまだ無い。", "id": "1"},
        {"smiles": "CC(=O)OC1=CC=CC=C1", "meta": {"source": "chembl-33-filtered-and-deduplicated"}},
    ],
)
def test_ordinary_records_get_no_warning(record, pack, write_records, warnings):
    assert pack(write_records([record] * 3)).texts() == [next(iter(record.values()))] * 3
    assert not warnings()


def test_ordinary_code_gets_no_warning_as_text_or_as_ids(pack, write, warnings):
    for index, source in enumerate(sorted(Path(json.__file__).parent.glob("*.py"))):
        write(f"{index}/module.py", source.read_bytes())
        folder = write(f"{index}/__init__.py", "# The same in each package.\n").parent.parent
    write("logo.png", b"\x89PNG\0" * 200_000)
    packed = pack(folder)
    assert pack(packed.path).ids() == packed.ids()
    assert not warnings()


SKIP = {"skip_bad_records": True}


@pytest.mark.parametrize(
    ("name", "files", "flags", "message"),
    [
        ("much-skipped", {"a.jsonl": '{"text": "one"}\n' + "{oops\n" * 3}, SKIP, "% of the input was skipped"),
        (
            "much-skipped",
            {"big.txt": b"\xff" + b"a" * 5000} | {f"{index}.txt": str(index) for index in range(20)},
            SKIP,
            "99% of the input was skipped",
        ),
        ("much-skipped", {"a.jsonl": ["one", *[""] * 30]}, {}, "30 of 31 documents are empty"),
        ("ignored-files", {"notes.txt": "one", "src/a.py": "print(1)\n" * 50}, {}, "/**/*.py'"),
        ("ignored-files", {"notes.txt": "one", "corpus.zip": b"PK\x03\x04" * 50}, {}, "corpus.zip"),
        ("json-as-text", {"a.txt": json_lines([{"text": "one"}] * 2)}, {}, "looks like JSON lines"),
        ("unused-flag", {"a.txt": "one two"}, {"separator": "==="}, "--separator === had no effect"),
        ("unused-flag", {"a.txt": "text\none"}, {"text_column": "text"}, "--text-column text had no effect"),
        ("stray-quote", {"a.csv": 'id,text\n1,"Stop\n2,two\n3,he is 6"\n4,four\n'}, {}, "line 2: one cell runs on"),
        ("unsplit-documents", {"a.txt": "The end.<|endoftext|>" * 3}, {}, "--separator '<|endoftext|>'"),
        ("held-out-names", {"val.jsonl": ["one"], "test.jsonl": ["two"]}, {}, "test.jsonl, val.jsonl"),
    ],
)
def test_packing_the_wrong_part_of_the_input_is_refused(name, files, flags, message, refused, write, tmp_path):
    for file, content in files.items():
        write(file, content)
    assert message in refused(name, tmp_path / "in", **flags)


def test_what_was_allowed_is_shown_again_and_is_no_change_of_the_job(cli, write, byte_tokenizer, tmp_path):
    write("corpus/notes.txt", "one")
    write("corpus/a.py", "print(1)\n" * 50)
    recipe = write("recipe.yaml", "sources: corpus\nallow: [ignored-files, padded-ids]\nseparator: '==='")
    command = ["prep", "--tokenizer", byte_tokenizer, "--out", tmp_path / "out"]
    assert cli(*command, "--recipe", recipe)[0] == 2
    assert "Did you mean unused-flag?" in cli(*command, "--recipe", recipe, "--allow", "unused-flags")[2]
    assert cli(*command, "--recipe", recipe, "--allow", "unused-flag")[0] == 0
    rerun = cli(*command, tmp_path / "in/corpus", "--separator", "===")[1]
    assert "is up to date" in rerun and "ignored-files, unused-flag\n" in rerun
    assert "ignored-files, unused-flag\n" in cli("inspect", tmp_path / "out")[1]


@pytest.mark.parametrize("remembered", [100_000, 40])
def test_an_input_that_repeats_another_is_refused(remembered, pack, refused, write, random_documents, monkeypatch):
    monkeypatch.setattr(check_repeats, "REMEMBERED_DOCUMENTS", remembered)
    original = write("a.jsonl", random_documents(0, 200))
    write("b.jsonl", random_documents(1, 200))
    pack(original.parent)
    twin = write("a.jsonl.gz", gzip.compress(original.read_bytes()))
    assert f"{twin} repeats the documents of {original}" in refused("repeated-input", original.parent)


@pytest.mark.parametrize("name", ["ids.bin", "ids.npy"])
@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
def test_bare_ids_of_any_width_are_read_with_no_warning(dtype, name, pack, write, warnings, encoded, bpe_file):
    ids = np.concatenate(encoded)
    assert pack(write(name, ids.astype(dtype).tobytes()), tokenizer=bpe_file).ids() == ids.tolist()
    assert not warnings()


def test_an_array_is_known_by_its_header_whatever_its_name(pack, write):
    with write("ids.bin", b"").open("wb") as file:
        np.save(file, np.array([97, 98, EOS]))
    assert pack(file.name).texts() == ["ab"]
    with write("ids.bin", b"").open("wb") as file:
        np.savez(file, np.array([97, 98, EOS]))
    with pytest.raises(UserError, match="is an archive"):
        pack(file.name)


SPOILED = {
    "long runs of one id, mostly id 0": lambda rows: [row + [0] * (200 - len(row)) for row in rows],
    "long runs of one id, mostly id 7": lambda rows: [*rows, [7] * 500],
    "long runs of one id, mostly id 2": lambda rows: [[2] * 20 + row for row in rows],
    "are id 0": lambda rows: [[token, 0] for row in rows for token in row],
    "none above 60": lambda rows: [[token % 61 for token in row] for row in rows],
    "only 3 distinct": lambda rows: [[300, 301, 599] * 100, [0]],
}


@pytest.mark.parametrize("message", SPOILED)
def test_ids_that_are_not_this_tokenizers_documents_are_refused(message, pack, encoded, bpe_file, tmp_path):
    np.save(tmp_path / "ids.npy", np.concatenate(SPOILED[message](encoded)))
    with pytest.raises(UserError, match=rf"{message}.* --allow (padded|foreign)-ids"):
        pack(tmp_path / "ids.npy", tokenizer=bpe_file)


@pytest.mark.parametrize("chat", [False, True])
def test_ids_that_this_tokenizer_would_not_give_are_refused(chat, refused, write, bpe_file):
    tokenizer = Tokenizer.from_file(str(bpe_file))
    ids = [*(tokenizer.token_to_id(letter) for letter in "thecatsatonamat"), 599, 0]
    source = write("a.jsonl", json_lines([{"input_ids": ids, "labels": ids}] * 30))
    assert "not how this tokenizer encodes" in refused("foreign-ids", source, tokenizer=bpe_file, chat=chat)


def test_ids_whose_documents_end_with_another_token_are_refused(refused, write):
    tokenizer = write("two.model", "minbpe v1\n\n2\n<|endoftext|> 256\n<|end|> 257\n")
    source = write("ids.bin", np.array([*PROSE.encode(), 257] * 3, "<u2").tobytes())
    assert "separated by id 257 (<|end|>) alone" in refused("other-eos", source, tokenizer=tokenizer)


def test_a_bare_stream_of_ids_is_one_document(pack, write, warnings):
    packed = pack(write("ids.bin", np.array([*PROSE.encode()], "<u2").tobytes()))
    assert (packed.ids(), packed.splits["train"]["documents"]) == ([*PROSE.encode()], 1)
    assert not warnings()


def test_labels_that_mask_more_than_the_padding_are_refused(pack, refused, write_records):
    row = {"input_ids": [*b"its query", 0, 0], "attention_mask": [1] * 9 + [0, 0]}
    rows = [row | {"labels": [*b"its query", -100, -100]}] * 1001
    pack(write_records(rows[:2]))
    masked = row | {"labels": [-100] * 4 + [*b"query", -100, -100]}
    assert "1,002: the labels column" in refused("masked-labels", write_records([*rows, masked]))


@pytest.mark.parametrize(("marker", "typed"), [("<|endoftext|>", "<|endoftext|>"), ("\0", r"\0"), ("\x1e", r"\x1e")])
def test_a_marker_between_documents_gets_a_note_whose_flag_works(marker, typed, pack, write, capsys):
    source = write("a.txt", f"first one{marker}\nsecond one{marker}\n")
    pack(source)
    assert f"--separator '{typed}'" in capsys.readouterr().out
    assert pack(source, separator=typed).texts() == ["first one", "second one"]
    assert "note:" not in capsys.readouterr().out


@pytest.mark.parametrize("fast_from", [0, 10**9])
def test_special_tokens_text_becomes_their_ids_on_request(fast_from, pack, write, capsys, monkeypatch):
    monkeypatch.setattr(fast, "FAST_FROM_CHARACTERS", fast_from)
    tokenizer = write("chat.model", "minbpe v1\n\n2\n<|endoftext|> 256\n<|im_start|> 257\n")
    texts = ["<|im_start|>a", "b<|endoftext|>c<|endoftext|>"]
    source = write("a.jsonl", texts)
    assert pack(source, tokenizer=tokenizer).texts() == texts
    assert "pass --parse-special-tokens" in capsys.readouterr().out
    parsed = pack(source, tokenizer=tokenizer, parse_special_tokens=True)
    assert parsed.ids() == [257, *b"a", EOS, *b"b", EOS, *b"c", EOS]
    assert (parsed.splits["train"]["documents"], parsed.splits["train"]["bytes"]) == (3, 3)
    assert "note:" not in capsys.readouterr().out
    with pytest.raises(UserError, match="settings changed"):
        pack(source, tokenizer=tokenizer, out=parsed.path)
    pack(source, parse_special_tokens=True)
    assert "(<|im_start|>) that are not special tokens of this tokenizer" in capsys.readouterr().out


def test_the_summary_shows_what_was_packed_even_on_a_rerun(pack, write, capsys):
    source = write("a.jsonl", ["one\n[bold]\x1b", "two"])
    out = pack(source).path
    pack(source, out=out)
    assert capsys.readouterr().out.count(r"one\n[bold]\x1b<|endoftext|>two<|endoftext|>") == 2
