"""--filter gives each record to the user's functions, once."""

import functools
import itertools
import json
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.corpora import lines_of, pieces, prose
from support.jobs import ROOT

from tinyds import UserError
from tinyds.preprocess.readers import text

ROWS = [{"body": f"story {n}", "score": n % 3} for n in range(30)]
GOOD = [row["body"] for row in ROWS if row["score"]]


def has_a_score(record):
    return int(record["score"]) > 0


def test_a_filter_sees_every_field_of_a_record_in_any_format(pack, write, tmp_path, capsys):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    table = write("a.csv", "body,score\n" + "".join(f"{row['body']},{row['score']}\n" for row in ROWS))
    others = (write("a.jsonl", lines_of(ROWS)), write("a.json", json.dumps({"data": ROWS})), ROWS)
    for source in (tmp_path / "a.parquet", table, *others):
        packed = pack(source, validation=0.2, filter=has_a_score)
        assert sorted(packed.texts() + packed.texts("validation")) == sorted(GOOD)
        assert packed.manifest["removed"] == {"has_a_score": 10}
    assert "10 documents by the filter has_a_score" in capsys.readouterr().out


def test_a_filter_sees_the_fields_and_the_text_of_a_conversation(pack):
    rows = [{"prompt": "a", "completion": row["body"], "score": row["score"]} for row in ROWS]
    packed = pack(rows, chat=True, filter=[has_a_score, lambda record: record["text"] != "a\nstory 1"])
    assert packed.splits["train"]["documents"] == 19
    assert packed.manifest["removed"] == {"has_a_score": 10, "lambda": 1}


def test_a_long_document_is_judged_and_removed_whole(pack, write, monkeypatch):
    monkeypatch.setattr(text, "PART_LENGTH", 10)
    source = write("a.txt", "one\n<|endoftext|>\n" + "two " * 50 + "spam")
    assert pack(source, filter=lambda record: not record["text"].endswith("two spam")).texts() == ["one"]


def test_a_filter_is_called_once_for_each_record_and_before_copies_are_removed(pack):
    calls = itertools.count()
    packed = pack(ROWS + ROWS, filter=lambda _: next(calls) >= 10, dedup="exact", tokenizer="bpe:262", validation=0.2)
    assert next(calls) == 60 and sum(split["documents"] for split in packed.splits.values()) == 30
    assert packed.manifest["removed"] == {"lambda": 10, "duplicate": 20}


def test_a_recipe_names_all_three_stages_beside_itself(pack, write):
    rng = random.Random(0)
    kept, item = prose(rng), prose(rng)
    write("a.jsonl", [kept, "one", kept, "two", item])
    write("task.jsonl", lines_of([{"context": item, "continuation": "so"}]))
    write("first.py", "def keep(record):\n    return record['text'] != 'one'")
    write("second.py", "def keep(record):\n    return record['text'] != 'two'")
    recipe = "sources: a.jsonl\ndedup: near\ndecontaminate: task.jsonl\nfilter: [first.py:keep, second.py:keep]"
    packed = pack(recipe=write("recipe.yaml", recipe))
    assert packed.texts() == [kept]
    assert packed.manifest["removed"] == {"keep": 1, "keep_2": 1, "duplicate": 1, "contaminated": 1}


def test_no_change_to_a_stage_or_to_a_filters_source_is_up_to_date(pack, write, capsys):
    write("limits.py", "LEAST = 1")
    code = write("mine.py", "import limits\ndef keep(record):\n    return record['score'] >= limits.LEAST")
    flags = {"filter": f"{code}:keep", "dedup": "exact"}
    flags["out"] = pack(ROWS, **flags).path
    pack(ROWS, **flags)
    assert "up to date" in capsys.readouterr().out
    for change in ({"dedup": "near"}, {"dedup": None}, {"filter": None}, {"filter": None, "dedup": None}):
        with pytest.raises(UserError, match="changed since"):
            pack(ROWS, **flags | change)
    only_filtered = pack(ROWS, filter=flags["filter"]).path
    with pytest.raises(UserError, match="the curation changed since"):
        pack(ROWS, out=only_filtered)
    write("limits.py", "LEAST = 2")
    with pytest.raises(UserError, match="the curation changed since"):
        pack(ROWS, **flags)
    assert len(pack(ROWS, **flags, overwrite=True).texts()) == 10


def test_a_filter_that_is_an_object_is_up_to_date_only_while_it_judges_alike(pack, capsys):
    def at_least(least, record):
        return record["score"] >= least

    out = pack(ROWS, filter=functools.partial(at_least, 1)).path
    pack(ROWS, filter=functools.partial(at_least, 1), out=out)
    assert "up to date" in capsys.readouterr().out
    with pytest.raises(UserError, match="the curation changed since"):
        pack(ROWS, filter=functools.partial(at_least, 2), out=out)


def test_leaving_nothing_is_an_error_and_leaving_little_is_said(pack, capsys):
    with pytest.raises(UserError, match=r"every document was removed \(1 as has_a_score\)"):
        pack(ROWS[:1], filter=has_a_score)
    pack(ROWS, filter=lambda record: record["score"] == 2)
    assert "most of the input is removed: 20 of 30 documents" in capsys.readouterr().err


def test_a_filters_mistake_is_shown_with_its_record(pack, write):
    source = write("a.jsonl", lines_of([*ROWS[:2], {"body": "unscored"}]))
    with pytest.raises(UserError, match=r"(?s)a.jsonl, line 3: the filter has_a_score failed.*KeyError: 'score'"):
        pack(source, filter=has_a_score)
    mistakes = {"a dict": lambda record: record, "a tuple": lambda _: (False, "short"), "exit": lambda _: sys.exit(0)}
    for cause, mistaken in mistakes.items():
        with pytest.raises(UserError, match=cause):
            pack(source, filter=mistaken)


def test_each_filter_gets_its_own_helper_as_it_is_now(pack, write):
    code = "import limits\ndef keep(record):\n    return record['score'] >= limits.LEAST"
    first, second = (f"{write(name, code)}:keep" for name in ("a/mine.py", "b/mine.py"))
    everything = f"{write('c/mine.py', 'keep = len')}:keep"
    write("a/limits.py", "LEAST = 1")
    assert len(pack(ROWS, filter=[everything, first]).texts()) == 20
    write("a/limits.py", "LEAST = 2")
    assert len(pack(ROWS, filter=first).texts()) == 10
    write("b/limits.py", "LEAST = 1")
    with pytest.raises(UserError, match=r"imports .*a/limits.py, and another .*b/limits.py"):
        pack(ROWS, filter=[first, second])


def test_a_filter_that_left_nothing_is_run_again_once_its_own_data_is_mended(pack, write, tmp_path):
    wanted = write("wanted.txt", "")
    code = write("mine.py", f"def keep(record):\n    return record['text'] in open({str(wanted)!r}).read()")
    flags = {"filter": f"{code}:keep", "out": tmp_path / "out"}
    source = write("a.jsonl", ["one", "two"])
    with pytest.raises(UserError, match="nothing is left"):
        pack(source, **flags)
    wanted.write_text("two")
    assert pack(source, **flags).texts() == ["two"]


def test_an_interrupted_scan_goes_on_from_its_finished_files(pack, write, tmp_path):
    sources = [write(f"{name}.jsonl", [f"{name} {n % 5}" for n in range(9)]) for name in "abc"]
    log, trap = tmp_path / "log", write("trap", "")
    code = write(
        "mine.py",
        f"import os\ndef keep(record):\n    if record['text'] == 'c 0' and os.path.exists({str(trap)!r}):\n"
        f"        raise KeyboardInterrupt\n    open({str(log)!r}, 'a').write(record['text'][0])\n    return True",
    )
    flags = {"filter": f"{code}:keep", "dedup": "near"}
    with pytest.raises(KeyboardInterrupt):
        pack(*sources, **flags, out=tmp_path / "out")
    trap.unlink()
    resumed = pack(*sources, **flags, out=tmp_path / "out")
    assert log.read_text() == "a" * 9 + "b" * 9 + "c" * 9
    assert resumed.files() == pack(*sources, **flags).files()


@pytest.mark.parametrize("lines_after", [2, 4])
def test_input_that_changes_after_the_scan_is_refused(lines_after, pack, write):
    def rewrite(record):
        if record["text"] == "last":
            write("a.jsonl", list("wxyz"[:lines_after]))
        return True

    with pytest.raises(UserError, match="the input changed"):
        pack(write("a.jsonl", list("abc")), write("b.jsonl", ["last"]), filter=rewrite)


def test_the_example_drops_repetition_and_keeps_prose_in_any_script_and_code(pack):
    rng = random.Random(1)
    kept = ["".join(pieces(kind, rng, count)) for kind in ("english", "japanese", "code") for count in (20, 5000)]
    junk = ["Buy now! " * 60, "今すぐ購入。" * 60, "".join(f"Click here for page {n % 3}\n" for n in range(900))]
    assert pack(kept + junk, filter=f"{ROOT}/examples/repetition_filter.py:is_varied").texts() == kept
