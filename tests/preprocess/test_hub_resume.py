"""An interrupted prep of a streamed dataset goes on from the file that it had reached."""

import json
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tinyds.preprocess import writer
from tinyds.preprocess.encoders.text import TextEncoder
from tinyds.preprocess.readers import hub
from tinyds.preprocess.stages import holdout

FILES = 8


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 3000)
    monkeypatch.setattr(TextEncoder, "batch_characters", 700)
    monkeypatch.setattr(holdout, "SURVEYED_DOCUMENTS", 10)
    monkeypatch.setattr(holdout, "DEFAULT_FRACTION", 0.3)
    monkeypatch.setattr(holdout, "THINNING_LENGTH", 5000)  # so that a document's split depends on all before it


@pytest.fixture
def rows(random_documents):
    documents = random_documents(0, 300)
    return [*documents[:100], "", *documents[100:], *documents[:99]]  # an empty one is counted; copies stay together


def dataset(folder, column, split_rows, n_files=FILES):
    (folder / "data").mkdir(parents=True)
    for split, rows in split_rows.items():
        size = len(rows) // n_files
        for file in range(n_files):
            table = pa.table({column: rows[file * size : (file + 1) * size]})
            pq.write_table(table, folder / f"data/{split}-{file:05}-of-{n_files:05}.parquet")
    return f"hf:{folder}"


def interrupt(pack, source, flags, shard):
    write = writer.ShardWriter.write

    def failing_write(shards, ids):
        if any(finished.file == shard for finished in shards.state.shards):
            raise KeyboardInterrupt
        return write(shards, ids)

    with mock.patch.object(writer.ShardWriter, "write", failing_write), pytest.raises(KeyboardInterrupt):
        pack(source, **flags)


@pytest.mark.parametrize("case", ["held out", "limited", "own splits", "ids"])
def test_a_resumed_prep_gives_the_same_bytes_and_opens_no_finished_file(case, pack, rows, tmp_path):
    by_split = (
        {"train": rows, "validation": [*rows[:9], *(f"{row}!" for row in rows[9:])]}
        if case == "own splits"
        else {"train": rows}
    )
    if case == "ids":
        by_split = {"train": [list(text.encode()) for text in rows]}
    source = dataset(tmp_path / "hub", "input_ids" if case == "ids" else "text", by_split)
    flags = {"validation": None, "block_size": 64, "limit": 380 if case == "limited" else None}
    whole = pack(source, **flags)
    last_split = list(by_split)[-1]
    flags["out"] = tmp_path / "out"
    for shard in (whole.splits["train"]["shards"][2], whole.splits[last_split]["shards"][-3]):
        interrupt(pack, source, flags, shard["file"])
    with mock.patch.object(hub, "_batches", side_effect=hub._batches) as opened:
        assert pack(source, **flags).files() == whole.files()
    files = [call.args[3] for call in opened.call_args_list]
    if case == "own splits":  # after one look at the training text, the held-out files are read for their hashes
        files = files[1 + FILES :]
    assert len(files) <= 4 and not {1, 2, 3, 4} & set(files)


def test_a_dataset_of_many_files_packs_as_its_rows_do(pack, rows, write, tmp_path):
    streamed = pack(dataset(tmp_path / "hub", "text", {"train": rows}), validation=None)
    local = pack(write("rows.jsonl", rows), validation=None)
    assert all(streamed.ids(split) == local.ids(split) for split in ("train", "validation"))


def test_a_prep_that_the_first_release_left_unfinished_still_resumes(pack, rows, tmp_path):
    source = dataset(tmp_path / "hub", "text", {"train": rows})
    flags = {"block_size": 64, "out": tmp_path / "out"}
    interrupt(pack, source, flags, "train-00002.npy")
    path = tmp_path / "out/.prep-partial/checkpoint.json"
    state = json.loads(path.read_text())
    path.write_text(json.dumps({key: state[key] for key in ("job", "batches", "try_fast", "splits")}))
    interrupt(pack, source, flags, "train-00005.npy")
    assert pack(source, **flags).texts() == [text for text in rows if text]
