"""Shards, reruns, interruptions, and other people's files."""

import errno
import hashlib
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from tinyds.core.errors import TinydsError, UserError
from tinyds.preprocess import job as prep_job
from tinyds.preprocess import writer
from tinyds.preprocess.encoders import fast
from tinyds.preprocess.encoders.text import TextEncoder
from tinyds.preprocess.settings import PrepSettings


@pytest.fixture
def documents(random_documents):
    return random_documents(0, 300)


@pytest.fixture
def source(write, documents, monkeypatch):
    """A corpus of many small batches and shards."""
    monkeypatch.setattr(writer, "SHARD_TOKENS", 3000)
    monkeypatch.setattr(TextEncoder, "batch_characters", 1000)
    return write("a.jsonl", documents)


@contextmanager
def failing_after_shard(shard_name, error):
    """Raise `error` at the first write of ids after the named shard is finished."""
    write = writer.ShardWriter.write

    def failing_write(shards, ids):
        if any(shard.file == shard_name for shard in shards.state.shards):
            write(shards, ids)  # ids that the saved state does not count, which a resume has to drop
            raise error
        return write(shards, ids)

    with mock.patch.object(writer.ShardWriter, "write", failing_write):
        yield


@contextmanager
def interrupted_while_moving_to(target):
    """Press Ctrl-C just before a file is renamed to `target`."""
    replace = Path.replace

    def failing_replace(path, destination):
        if destination == target:
            raise KeyboardInterrupt
        return replace(path, destination)

    with mock.patch.object(Path, "replace", failing_replace):
        yield


def counting_batches():
    return mock.patch.object(fast.BatchTokenizer, "encode", autospec=True, side_effect=fast.BatchTokenizer.encode)


def test_shards_hold_whole_blocks_and_the_tail(pack, source, documents):
    packed = pack(source, block_size=128)
    listed = packed.splits["train"]["shards"]
    assert len(listed) > 3 and all(shard["tokens"] % 128 == 0 for shard in listed[:-1])
    assert all(hashlib.sha256(packed.files()[shard["file"]]).hexdigest() == shard["sha256"] for shard in listed)
    assert packed.texts() == documents


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_prep_resumes_to_the_same_bytes(error, pack, source, tmp_path):
    flags = {"validation": 0.2, "block_size": 64, "out": tmp_path / "out"}
    with counting_batches() as uninterrupted:
        whole = pack(source, **{**flags, "out": tmp_path / "whole"})
    late_shard = whole.splits["train"]["shards"][-3]["file"]
    raised = TinydsError if isinstance(error, OSError) else KeyboardInterrupt
    with failing_after_shard(late_shard, error), pytest.raises(raised):
        pack(source, **flags)
    assert not (tmp_path / "out/manifest.json").exists()
    with counting_batches() as resumed:
        assert pack(source, **flags).files() == whole.files()
    assert resumed.call_count < uninterrupted.call_count / 2


def test_changed_input_is_not_resumed(pack, source, write, documents, tmp_path):
    with failing_after_shard("train-00000.npy", KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        pack(source, out=tmp_path / "out")
    assert (tmp_path / "out/.prep-partial/checkpoint.json").exists()
    assert pack(write("a.jsonl", documents[::-1]), out=tmp_path / "out").texts() == documents[::-1]


@pytest.mark.parametrize(
    "target",
    [
        ".prep-partial/tokenizer/tokenizer.json",
        ".prep-partial/tokenizer/tokenizer_config.json",
        ".prep-partial/prep.json",
        ".prep-partial/manifest.json",
        "tokenizer/tokenizer.json",
        "tokenizer/tokenizer_config.json",
        "train-00000.npy",
        "test-00000.npy",
        "prep.json",
        "manifest.json",
    ],
)
def test_a_replacement_stopped_at_any_rename_is_finished_by_the_next_run(target, pack, write, tmp_path):
    flags = {"out": tmp_path / "out", "overwrite": True}
    pack(write("a.txt", "the old text"), validation=0.3, **flags)
    source = write("a.txt", "the new text")
    expected = pack(source, test=0.3).files()
    with interrupted_while_moving_to(tmp_path / "out" / target), pytest.raises(KeyboardInterrupt):
        pack(source, test=0.3, **flags)
    assert pack(source, test=0.3, **flags).files() == expected


@pytest.mark.parametrize("hashed_up_to", [0, 10**9])
def test_a_rerun_does_nothing_until_the_input_changes(hashed_up_to, pack, write, tmp_path, monkeypatch):
    monkeypatch.setattr(prep_job, "HASHED_UP_TO_BYTES", hashed_up_to)
    source, out = write("a.txt", "one"), tmp_path / "out"
    os.utime(source, (1, 1))
    written = (pack(source, out=out).path / "train-00000.npy").stat()
    assert (pack(source, out=out).path / "train-00000.npy").stat().st_ino == written.st_ino
    write("a.txt", "two")
    with pytest.raises(UserError, match=r"the input changed.* --overwrite"):
        pack(source, out=out)
    assert pack(source, out=out, overwrite=True).texts() == ["two"]


def test_a_new_setting_outdates_stored_folders_only_when_it_is_used():
    class LaterSettings(PrepSettings):
        shuffle: bool = False

    def digest(**flags):
        return prep_job.describe_job(LaterSettings(block_size=16, **flags), {}, None)["settings"]

    as_first_stored = {"block_size": 16, "skip_bad_records": False}
    as_first_stored |= dict.fromkeys(["validation", "test", "text_column", "separator", "encoding", "limit"])
    assert digest() == hashlib.sha256(json.dumps([1, as_first_stored], sort_keys=True).encode()).hexdigest()
    assert digest(shuffle=True) != digest()


def test_overwrite_repairs_a_damaged_shard(pack, write):
    source = write("a.txt", "one")
    first = pack(source)
    shard = first.path / "train-00000.npy"
    shard.write_bytes(shard.read_bytes()[:-2] + b"\0\0")
    assert pack(source, out=first.path, overwrite=True).texts() == ["one"]


def test_a_failed_overwrite_leaves_the_old_data(pack, write):
    old = pack(write("a.txt", "one"))
    before = old.files()
    with pytest.raises(UserError):
        pack(write("b.jsonl", '{"text": "two"}\n{oops'), out=old.path, overwrite=True)
    assert old.files() == before


def test_other_peoples_files_are_never_touched(pack, write):
    notes = write("out/notes.txt", "mine")
    with pytest.raises(UserError, match=r"did not write, such as notes\.txt"):
        pack(write("a.txt", "one"), out=notes.parent)
    pack(write("a.txt", "one"), out=notes.parent, overwrite=True)
    pack(write("a.txt", "two"), out=notes.parent, overwrite=True)
    shard = write("out/test-00000.npy", "also mine")
    with pytest.raises(UserError, match="will not replace it"):
        pack(write("a.txt", "three"), out=notes.parent, overwrite=True)
    assert (notes.read_text(), shard.read_text()) == ("mine", "also mine")


def test_a_second_prep_on_one_folder_is_turned_away(pack, write):
    lock = write("out/.prep-lock", "")
    with FileLock(lock), pytest.raises(UserError, match="another prep"):
        pack(write("a.txt", "one"), out=lock.parent)


def test_the_built_in_corpus_gives_the_same_bytes_with_any_workers_in_any_locale(pack, tmp_path):
    packed = pack(tokenizer=None, validation=None)
    train, held = packed.splits["train"], packed.splits["validation"]
    assert packed.manifest["vocab_size"] == 4096
    assert 0.9e6 < train["tokens"] < 1.4e6 and 0.01 < held["tokens"] / train["tokens"] < 0.05

    ascii_locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "tinyds", "prep", "--workers", "1", "--out", tmp_path / "other"]
    subprocess.run(command, env=ascii_locale, check=True)
    assert type(packed)(tmp_path / "other").files() == packed.files()
