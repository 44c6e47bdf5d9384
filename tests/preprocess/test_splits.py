"""Holding documents out."""

import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tinyds import UserError
from tinyds.preprocess import writer
from tinyds.preprocess.documents import SavedCursors
from tinyds.preprocess.encoders.text import TextEncoder
from tinyds.preprocess.listing import splits_of
from tinyds.preprocess.stages import holdout, overlap

EOS = 256
TEXTS = [f"This is document {index}." for index in range(100)]


@pytest.mark.parametrize("count", [2, 3, 30, 3000])
def test_the_default_split_loses_nothing_and_keeps_duplicates_together(count, pack, write, random_documents):
    documents = random_documents(count, count) * 2
    random.Random(0).shuffle(documents)
    source = write("a.jsonl", documents)
    packed = pack(source, validation=None)
    held = set(packed.texts("validation"))
    assert packed.texts("validation") == [document for document in documents if document in held]
    assert packed.texts() == [document for document in documents if document not in held]
    assert packed.manifest == pack(source, validation=None).manifest


@pytest.mark.parametrize("count", [200, 5000])
def test_fractions_are_met(count, pack, write, random_documents):
    documents = random_documents(0, count)
    packed = pack(write("a.jsonl", documents), validation=0.1, test="20%")
    shares = {name: split["bytes"] / len("".join(documents).encode()) for name, split in packed.splits.items()}
    assert shares == pytest.approx({"train": 0.7, "validation": 0.1, "test": 0.2}, abs=0.02)


def test_the_default_split_of_a_large_corpus_is_capped(pack, write, monkeypatch):
    monkeypatch.setattr(holdout, "THINNING_LENGTH", 10_000)
    monkeypatch.setattr(holdout, "CAP_LENGTH", 1000)
    documents = [f"line {index:05}" for index in range(20_000)]
    packed = pack(write("a.jsonl", documents + documents), validation=None)
    held = set(packed.texts("validation"))
    assert 50 < len(held) <= 100
    assert held.isdisjoint(packed.texts())
    assert max(held) > "line 03000"  # not only from the start of the corpus


def test_a_single_document_is_cut_at_line_ends(pack, write):
    novel = "".join(f"Line {index} of the novel.\n" for index in range(2000))
    packed = pack(write("novel.txt", novel), validation=None, test=0.1)
    (train,), (held,), (test,) = (packed.texts(split) for split in ("train", "validation", "test"))
    assert train + held + test == novel
    assert held.startswith("Line") and test.startswith("Line")
    assert len(held) / len(novel) == pytest.approx(0.03, abs=0.002)


def test_one_huge_document_does_not_swell_the_split(pack, write):
    packed = pack(write("a.jsonl", ["word " * 20_000, *TEXTS]), validation=None)
    assert len(packed.texts("validation")) == 3


@pytest.fixture
def source_of(write, monkeypatch):
    monkeypatch.setattr(overlap, "PART_LENGTH", 100)  # so that documents lie across the cuts in a stream

    def make(form, name, texts):
        rows = [list(text.encode()) for text in texts]
        stream = [token for row in rows for token in (*row, EOS)]
        if form == "blocks":
            rows = [stream[start : start + 16] for start in range(0, len(stream), 16)]
        if form in ("rows", "blocks"):
            return [{"input_ids": row} for row in rows]
        if form == "stream":
            return write(f"{name}.bin", np.array(stream, "<u2").tobytes())
        if form == "folder":
            files = [write(f"{name}/{index:03}.txt", f"{text}\n") for index, text in enumerate(texts)]
            return files[0].parent
        return write(f"{name}.jsonl", texts) if form == "file" else iter(texts)

    return make


@pytest.mark.parametrize(
    ("train", "held"),
    [
        *[(form, form) for form in ("file", "object", "rows", "stream", "blocks")],
        *[("file", "folder"), ("file", "stream"), ("rows", "file"), ("stream", "rows")],
    ],
)
def test_documents_that_are_held_out_are_removed_and_counted(train, held, pack, source_of, capsys):
    validation, test = ["Another.", *TEXTS[5:15]], [*TEXTS[12:20], "The last, and the longest."]
    packed = pack(
        source_of(train, "a", [*TEXTS, TEXTS[5]]),
        validation=source_of(held, "b", validation),
        test=source_of(held, "c", test),
    )
    found = [[text.strip() for text in packed.texts(split)] for split in packed.splits]
    assert found == [TEXTS[:5] + TEXTS[20:], validation[:-3], test]
    assert packed.manifest["removed"] == {"held_out": 16, "in_test": 3}
    assert "16 documents from train, as also held out" in capsys.readouterr().out


def test_splits_that_are_the_same_are_refused(pack, refused, write):
    source, copy = write("a.jsonl", TEXTS), write("b.jsonl", TEXTS[::-1])
    with pytest.raises(UserError, match="nothing is left to train on"):
        pack(source, validation=copy)
    refused("same-held-out", write("c.txt", "Another."), validation=source, test=copy)


@pytest.mark.parametrize("shared", [0, 5])
def test_an_earlier_releases_prep_goes_on_only_if_no_document_is_removed(
    shared, pack, write, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 256)
    monkeypatch.setattr(TextEncoder, "batch_characters", 300)
    source = write("a.jsonl", TEXTS)
    flags = {"validation": write("b.jsonl", ["Another.", *TEXTS[:shared]]), "block_size": 16, "out": tmp_path / "out"}
    with (
        mock.patch.object(overlap.HeldOutDocuments, "holds", return_value=False),
        mock.patch.object(SavedCursors, "last_within", side_effect=[None, None, KeyboardInterrupt]),
        pytest.raises(KeyboardInterrupt),
    ):
        pack(source, **flags)
    path = tmp_path / "out/.prep-partial/checkpoint.json"
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "format_version"})
    )
    assert pack(source, **flags).texts() == TEXTS[shared:]
    output = capsys.readouterr().out
    assert "resuming after" in output and ("starting again" in output) == bool(shared)


def test_a_tokenizer_is_trained_on_the_training_split_alone(pack, write, random_documents):
    documents = random_documents(0, 200)
    packed = pack(write("a.jsonl", documents), tokenizer="bpe:500", validation=0.3)
    kept = pack(write("a.jsonl", documents), validation=0.3).texts()
    alone = pack(write("kept.jsonl", kept), tokenizer="bpe:500")
    assert packed.files()["tokenizer/tokenizer.json"] == alone.files()["tokenizer/tokenizer.json"]


@pytest.mark.parametrize(
    "expected",
    [
        {"training_data/train.jsonl": "train", "training_data/val.jsonl": "validation"},
        {"train-set/train.jsonl": "train", "train-set/validation.jsonl": "validation", "more/a.jsonl": None},
        {"wiki.train.raw": "train", "wiki.valid.raw": "validation", "extra.raw": None},
        {"trainData.jsonl": "train", "valData.jsonl": "validation", "testData.jsonl": "test"},
        {"test_utils/train.jsonl": "train", "en/train.jsonl": "train", "en/test.jsonl": "test"},
    ],
)
def test_a_files_own_name_decides_its_split_before_its_folder_does(expected):
    assert splits_of(list(map(Path, expected))) == list(expected.values())
