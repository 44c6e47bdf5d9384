"""Any documents, in any supported form, come back as the same ids."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import random
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from tinyds.core.errors import UserError
from tinyds.preprocess.readers import json_file, streams, text


def delimited(documents, delimiter=",", above=()):
    file = io.StringIO()
    rows = [*above, ["id", " Text "], *enumerate(documents)]
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def columnar(documents, writer):
    table, file = pa.table({"id": range(len(documents)), "prose": documents}), io.BytesIO()
    with writer(file, table.schema) as sink:
        sink.write_table(table)
    return file.getvalue()


def records(documents):
    return [{"id": str(index), "text": document, "meta": {"tags": []}} for index, document in enumerate(documents)]


def json_lines(documents):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n\n" for record in records(documents))


FORMS = {
    "stories.txt": lambda documents: "\n<|endoftext|>\n".join(documents) + "\n",
    "spaced.TXT": lambda documents: "".join(f"<|endoftext|>\n\n{document}\n\n" for document in documents),
    "lines [v2].jsonl": json_lines,
    "c4.json": json_lines,
    "array.json": lambda documents: json.dumps(records(documents), indent=2),
    "strings.json": json.dumps,
    "wrapped.json": lambda documents: json.dumps({"version": "1", "data": records(documents)}),
    "wrapped-strings.json": lambda documents: json.dumps({"tags": ["a"], "data": documents, "n": 1.5e3}, indent=1),
    "columns.json": lambda documents: json.dumps({"id": list(range(len(documents))), "text": documents}),
    "comma.csv": delimited,
    "semicolon.CSV": lambda documents: delimited(documents, ";", above=[["My export", ""], []]),
    "tab.tsv": lambda documents: delimited(documents, "\t", above=[["Text"]]),
    "table.parquet": lambda documents: columnar(documents, pq.ParquetWriter),
    "stream.arrow": lambda documents: columnar(documents, pa.ipc.new_stream),
    "file.arrow": lambda documents: columnar(documents, pa.ipc.new_file),
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", FORMS)
def test_documents_come_back_from_every_form(name, seed, pack, write, random_documents, monkeypatch):
    rng = random.Random(f"{name} {seed}")
    monkeypatch.setattr(streams, "CHUNK_BYTES", rng.randint(2000, 3000))
    monkeypatch.setattr(json_file, "CHUNK_BYTES", rng.randint(400, 3000))
    documents = random_documents(seed, rng.randint(1, 150))
    content = FORMS[name](documents)
    if isinstance(content, str):
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        content = content.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding)
    suffix, compress = list(COMPRESSORS.items())[seed]
    packed = pack(write(name + suffix, compress(content)))
    assert packed.texts() == documents
    assert packed.splits["train"]["documents"] == len(documents)
    assert packed.splits["train"]["bytes"] == len("".join(documents).encode())


@pytest.mark.parametrize("seed", range(12))
def test_text_is_split_alike_wherever_chunks_and_parts_end(seed, pack, write, random_documents, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 30 + seed)
    monkeypatch.setattr(text, "PART_LENGTH", 25)
    documents = random_documents(seed, 1 + seed % 4 * 20)
    content = "\n\n<|endoftext|>\n".join(documents).replace("\n", "\r\n")
    assert pack(write("a.txt", b"\xef\xbb\xbf" + content.encode())).texts() == documents


@pytest.mark.parametrize(
    ("content", "separator", "expected"),
    [
        ("\none\n\ntwo <|endoftext|>\n", None, ["\none\n\ntwo <|endoftext|>\n"]),
        ("a\rb\nc", None, ["a\rb\nc"]),
        ("a\r\r\nb\r\r\n", None, ["a\nb\n"]),
        ("one\r<|endoftext|>\rtwo", None, ["one", "two"]),
        ("one\n\n two\nthree\n", "line", ["one", " two", "three"]),
        ("one\ntwo\n \n\n  three\n", "blank-line", ["one\ntwo", "  three"]),
        ("one§two", "\udcc2\udca7", ["one", "two"]),
        ("one\n.*\ntwo.*three", ".*", ["one", "two", "three"]),
        ("one\n--\ntwo -- too", r"\n--\n", ["one", "two -- too"]),
    ],
)
def test_separators(content, separator, expected, pack, write):
    assert pack(write("a.txt", content), separator=separator).texts() == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "text\nNA\n007\n\nnull\n", ["NA", "007", "null"]),
        ("a.csv", "My stories\n\ntext\none\ntwo\n", ["one", "two"]),
        ("a.csv", "n,tale\n1,one\n2,text\n", ["one", "text"]),
        ("a.csv", "sep=;\nn;tale\n1;one, two\n2;three\n", ["one, two", "three"]),
        ("a.csv", 'id, text\n1, "one, two"\n2, three\n', ["one, two", "three"]),
        ("a.csv", 'id,text\r1,"one\ntwo"\r2,three\r', ["one\ntwo", "three"]),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\tBye\n', ['"Hi," she said', "Bye"]),
        ("a.jsonl", '{"text": null}\n{"text": ""}\n{"TEXT": "one"}\n', ["one"]),
        ("a.json", '[{"text": "one", "score": NaN}]', ["one"]),
        ("a.json", json.dumps([{"text": '": NaN 😀 \\ud800', "n": -math.inf}]), ['": NaN 😀 \\ud800']),
        ("a.json", '[": NaN", {"text": ": NaN"}]', [": NaN", ": NaN"]),
        ("a.json", '{\n"text": "one"\n}\n{\n"text": "two"\n}', ["one", "two"]),
        ("a.csv", 'Export, March\n\n"a, b";text;n\n1;one, two;3\n', ["one, two"]),
        ("a.csv", 'text\none, two\n"def f(\na, text, b"\n', ["one, two", "def f(\na, text, b"]),
        ("a.csv", '"row\nnumber",text\n1,one\n', ["one"]),
        ("a.json", '[{"text": "a"}]\n{"text": "b"}\n[{"text": "c"}]', ["a", "b", "c"]),
        ("a.json", '[{"text": "a", "id": 18446744073709551615, "s (%):" : NaN}]', ["a"]),
        ("a.json", '{"a": {"b": ["x"]}, "a.b": [{"text": "one"}]}', ["one"]),
        ("a.csv", "review,Order no.\ngood one,1\nbad one,2\n", ["good one", "bad one"]),
        ("a.csv", "tweet\nhello\nin 2019, 5\nbye\nnow\nstory\n", ["hello", "in 2019, 5", "bye", "now", "story"]),
        ("a.csv", "By Bob, March 3, 2024\nid,text,tags (a;b),n\n1,one,a,2\n2,two,b,3\n", ["one", "two"]),
        ("a.csv", ",tale\n0,one\n1,two\n", ["one", "two"]),
        ("a.json", '{"tags": ["x"], "prose": "one and two"}', ["one and two"]),
        ("a.json", '{"authors": [{"name": "x"}], "prose": "one, and two, and three"}', ["one, and two, and three"]),
        ("a.json", '{"refs": [{"title": "a long one"}], "text": "one"}', ["one"]),
        ("no-extension", '{"text": "one"}\n{"text": "two"}\n', ["one", "two"]),
    ],
)
def test_the_text_column_is_found(name, content, expected, pack, write):
    assert pack(write(name, content)).texts() == expected


@pytest.mark.parametrize(("saved_as", "named"), [("cp1252", "cp1252"), ("utf-16-be", "UTF-16BE"), ("utf-16", "cp1252")])
def test_a_named_encoding_is_used_where_there_is_no_mark(saved_as, named, pack, write):
    assert pack(write("a.txt", "café".encode(saved_as)), encoding=named).texts() == ["café"]


@pytest.mark.parametrize(
    ("name", "compress"), [("a.txt.gz", bytes), ("a.txt", gzip.compress), ("a.txt.zst", bz2.compress)]
)
def test_a_misnamed_download_is_read(name, compress, pack, write):
    assert pack(write(name, compress(b"one"))).texts() == ["one"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo\ncaf\xe9\n", r"a.txt, line 3: byte 0xe9 .* --encoding"),
        ("a.jsonl", '{"text": "one"}\n{"text": "tw\n', r"a.jsonl, line 2: broken JSON .* --skip-bad-records"),
        ("a.jsonl", '{"text": "one"}\n{"id": 1}\n', r'line 2: no "text" field \(found: id\)'),
        ("a.jsonl", '{"text": "one"}\n{"text": 7}\n', r"line 2: .* holds int"),
        ("a.jsonl", '{"text": "\\ud800"}\n', r"line 1: .* surrogate"),
        ("a.jsonl", '{"title": "a", "abstract": "b"}\n', r"found: title, abstract.* --text-column"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "nested over 100"),
        ("a.json", "[" * 100_000, "nested over 100"),
        ("a.json", '[\n{"text": "one"},\n{"text": "two"}\n', r"a.json, after 2 items: .*premature EOF"),
        ("a.csv", "id,text\n1,one\n2,two\n3,three, four\n", "line 4: the header has 2 cells, and this row 3"),
        ("a.csv", 'id,text\n1,one\n2,"two\n', "line 3: a broken row"),
        ("a.parquet", FORMS["table.parquet"](["one"])[:-10], "a.parquet is truncated"),
        ("a.zip", b"PK\x03\x04...", "is not text"),
        ("a.txt", " \n", "no documents in .*a.txt"),
        ("a.txt", gzip.compress(b"one\r\n" * 300_000 + b"caf\xe9\n"), "a.txt, line 300,001: byte 0xe9"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "a.txt, line 2: .* not valid utf-16"),
        ("a.txt", "“Hello,” she said.".encode("utf-16-le"), "a.txt .* full of zero bytes.* --encoding"),
        ("a.json", '[\n"one",\n"\\ud800"]', "a.json, .* surrogate"),
        ("a.json", '["one", "\\udc00"]', "a.json, .* surrogate"),
        ("a.json", '["a \\\\\\ud83d b"]', "a.json, .* surrogate"),
        ("a.json", '{"columns": ["id", "text"], "data": [[1, "one and two"]]}', "cannot tell which column"),
        ("a.json", '{"a": ' + "[" * 100_000, "nested over 100"),
        ("a.txt", "café".encode("utf-16-le"), "a.txt .* full of zero bytes.* --encoding utf-16-le"),
        ("font", b"\0\1\0\0\0\x0e", "is not text"),
    ],
    ids=range(24),
)
def test_bad_input_is_refused_with_its_place(name, content, message, pack, write):
    with pytest.raises(UserError, match=message):
        pack(write(name, content))


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst"])
def test_a_truncated_archive_is_refused(suffix, pack, write, random_documents):
    whole = COMPRESSORS[suffix]("\n".join(random_documents(0, 200)).encode())
    with pytest.raises(UserError, match="truncated"):
        pack(write(f"a.txt{suffix}", whole[:-20]), skip_bad_records=True)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", b'{"text": "'), ("a.json.gz", b'[{"text": "')])
def test_an_endless_record_is_refused(name, start, pack, write):
    with pytest.raises(UserError, match="a record of over 32,000,000 characters"):
        pack(write(name, gzip.compress(start + b"a" * 34_000_000, 1)))


def test_reading_goes_on_after_an_overlong_line_that_is_skipped(pack, write, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD_CHARACTERS", 50)
    assert pack(write("a.jsonl", ["one", "a" * 500, "two"]), skip_bad_records=True).texts() == ["one", "two"]


def test_bad_records_are_skipped_and_counted_on_request(pack, write, capsys):
    source = write("a.jsonl", b'{"text": "one"}\n{oops\n{"text": "\xff"}\n{"text": null}\n{"text": "two"}\n')
    assert pack(source, skip_bad_records=True).texts() == ["one", "two"]
    assert "2 bad records, 1 empty document" in capsys.readouterr().out


@pytest.mark.parametrize("later_cell", ["story", '"a, story"'])
def test_a_stray_quotation_mark_costs_only_its_own_row(later_cell, pack, write, capsys):
    rows = ["id,text", "1,first", '2,"Stop! she said', *(f"{n},story" for n in range(3, 50)), f"50,{later_cell}", "51"]
    source = write("a.csv", "\n".join(rows))
    assert pack(source, skip_bad_records=True).texts() == ["first", *["story"] * 47, later_cell.strip('"')]
    out = capsys.readouterr().out
    assert "a.csv, line 3" in out and "2 bad records" in out


def test_a_wrapper_with_two_lists_of_documents_needs_one_named(pack, write):
    source = write("a.json", json.dumps({"train": records(["one", "two"]), "test": records(["three"])}))
    with pytest.raises(UserError, match=r"--text-column train\.text"):
        pack(source)
    assert pack(source, text_column="train.text").texts() == ["one", "two"]
    assert pack(source, text_column="test.text").texts() == ["three"]
    strings = write("b.json", json.dumps({"data": ["the first one", "the second"]}))
    assert pack(strings, text_column="data").texts() == ["the first one", "the second"]
    with pytest.raises(UserError, match=r'no "text" column \(found: data\)'):
        pack(strings, text_column="text")


def test_a_wrapper_is_never_held_whole(pack, write):
    padding = "x" * 10_000
    source = write("a.json", json.dumps({"data": [{"text": str(n), "meta": padding} for n in range(4000)]}))
    tracemalloc.start()
    try:
        packed = pack(source)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert packed.texts() == [str(n) for n in range(4000)]
    assert peak_bytes < source.stat().st_size / 2


def test_a_text_that_is_stored_once_for_many_rows_is_not_copied_for_each(tmp_path, byte_tokenizer):
    long_text = "All work and no play. " * 40_000
    short = [f"row {n}" for n in range(30)]
    column = pa.DictionaryArray.from_arrays([*range(30), *[30] * 1024], [*short, long_text])
    pq.write_table(pa.table({"text": column}), tmp_path / "plain.parquet", store_schema=False)
    pq.write_table(pa.table({"text": column}), tmp_path / "dictionary.parquet")
    with pa.ipc.new_stream(tmp_path / "dictionary.arrow", pa.schema({"text": column.type})) as file:
        file.write_table(pa.table({"text": column}))
    script = f"""
import pathlib, tracemalloc, pyarrow, tinyds
tracemalloc.start()
for path in list(pathlib.Path({str(tmp_path)!r}).iterdir()):
    tinyds.prep(path, out=f"{{path}}.out", tokenizer={str(byte_tokenizer)!r}, validation=0, limit=31)
print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert output.count("Packed ") == 3
    assert int(output.split()[-1]) < 1024 * len(long_text) / 5
