"""A new stage needs its class, and its name in the list."""

import json
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tinyds import UserError
from tinyds.preprocess import job
from tinyds.preprocess.pipeline import Filter
from tinyds.preprocess.readers import text

ROWS = [{"text": f"story {n}", "score": n % 3} for n in range(30)]


class GoodScore(Filter):
    reason = "low_score"
    reads_fields = True

    def keeps(self, document):
        return document.fields["score"] > 0


def with_stage(stage):
    return mock.patch.object(job, "STAGES", [stage, *job.STAGES])


def test_a_filter_sees_every_field_of_a_record_in_any_format(pack, write, tmp_path, capsys):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    lines = write("a.jsonl", "".join(f"{json.dumps(row)}\n" for row in ROWS))
    for source in (tmp_path / "a.parquet", lines, write("a.json", json.dumps({"data": ROWS})), ROWS):
        with with_stage(GoodScore):
            packed = pack(source, validation=0.2)
        kept = packed.texts() + packed.texts("validation")
        assert sorted(kept) == sorted(row["text"] for row in ROWS if row["score"])
        assert packed.manifest["removed"] == {"low_score": 10}
    assert "10 documents as low_score" in capsys.readouterr().out


def test_a_filter_sees_the_fields_of_a_conversation(pack):
    with with_stage(GoodScore):
        packed = pack([{"prompt": "a", "completion": row["text"], "score": row["score"]} for row in ROWS], chat=True)
    assert packed.splits["train"]["documents"] == 20


def test_a_long_document_is_removed_whole_and_knows_its_place(pack, write, monkeypatch):
    class NotTheSecond(Filter):
        reason = "second"

        def keeps(self, document):
            return not str(document.place).endswith("a.txt, line 3")

    monkeypatch.setattr(text, "PART_LENGTH", 10)
    with with_stage(NotTheSecond):
        packed = pack(write("a.txt", "one\n<|endoftext|>\n" + "two " * 50))
    assert packed.texts() == ["one"] and packed.manifest["removed"] == {"second": 1}


class FirstCopies(Filter):
    reason = "duplicate"

    def __init__(self, context, prepared):
        super().__init__(context, prepared)
        self.seen = set()

    def keeps(self, document):
        is_new = document.content not in self.seen
        self.seen.add(document.content)
        return is_new


def test_a_stage_remembers_nothing_of_an_earlier_pass(pack):
    with with_stage(FirstCopies):
        packed = pack(ROWS + ROWS[:7], tokenizer="bpe:270", validation=0.2)
    assert sum(split["documents"] for split in packed.splits.values()) == 30
    assert packed.manifest["removed"] == {"duplicate": 7}


def test_data_that_was_packed_without_a_stage_is_not_up_to_date(pack):
    packed = pack(ROWS)
    with with_stage(GoodScore), pytest.raises(UserError, match="settings changed"):
        pack(ROWS, out=packed.path)


def test_a_filter_that_leaves_nothing_is_an_error(pack):
    with with_stage(GoodScore), pytest.raises(UserError, match=r"every document was removed \(1 as low_score\)"):
        pack(ROWS[:1])
