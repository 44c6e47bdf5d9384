"""Nothing is trained on that differs from what prep wrote: shards, tokenizer or manifest."""

import collections
import contextlib
import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import torch
from support import reference, runs
from support.jobs import Job, wait_until

import tinyds
from tinyds import UserError
from tinyds.data import packed, shard_file
from tinyds.data.loader import Batcher, Loader
from tinyds.data.packed import Corpus
from tinyds.preprocess import folder as prep_folder
from tinyds.preprocess import writer
from tinyds.runtime.distributed import World

CPU = torch.device("cpu")
STORED = Path(__file__).parents[1] / "stored/format-1"


@pytest.fixture
def sharded(data, tmp_path, monkeypatch):
    """A corpus that stands for a large one: many shards, page checksums on all but two, and none hashed on opening."""
    monkeypatch.setattr(writer, "SHARD_TOKENS", 512)
    monkeypatch.setattr(shard_file, "PAGE_BYTES", 128)
    monkeypatch.setattr(prep_folder, "SHARDS_HASHED_WHOLE", 2)
    monkeypatch.setattr(packed, "CHECKED_TOKENS", 0)
    source = runs.write_jsonl(tmp_path / "text.jsonl", runs.stories(150, 0))
    return tinyds.prep(source, out=tmp_path / "sharded", tokenizer=data / "tokenizer", block_size=8, validation=0.2)


@pytest.fixture
def hashed(monkeypatch):
    """Counts how often each shard is hashed whole."""
    counts = collections.Counter()
    file_digest = hashlib.file_digest

    def counting(file, kind):
        if file.name.endswith(".npy"):
            counts.update([Path(file.name).name])
        return file_digest(file, kind)

    monkeypatch.setattr(hashlib, "file_digest", counting)
    return counts


def zero_some(path):
    with path.open("r+b") as file:
        file.seek(600)
        file.write(bytes(20))


def read_all(corpus, split="train"):
    (stream,) = corpus.streams(split).values()
    return stream.read(0, len(stream)).tolist()


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("name", ["train-00001.npy", "train-00003.npy", "validation-00000.npy"])
def test_damage_that_opening_does_not_find_is_found_by_the_read(name, sharded):
    zero_some(sharded / name)
    corpus = Corpus(str(sharded))
    with pytest.raises(UserError, match=f"{name} has changed since it was packed"):
        read_all(corpus, name.partition("-")[0])


def test_only_the_first_shards_are_hashed_whole_and_only_once(sharded, hashed):
    corpus = Corpus(str(sharded))
    assert not hashed
    assert read_all(corpus) == read_all(corpus) == reference.tokens_of(sharded).tolist()
    assert len(corpus.train[0].shards) > 6 and hashed == {"train-00000.npy": 1, "train-00001.npy": 1}


def test_lost_or_damaged_page_checksums_cost_only_time(sharded, hashed):
    (sharded / "train-00002.xxh3").unlink()
    runs.flip_a_byte(sharded / "train-00003.xxh3")
    assert read_all(Corpus(str(sharded))) == reference.tokens_of(sharded).tolist()
    assert hashed == {f"train-0000{number}.npy": 1 for number in range(4)}


def swap_for_the_next(path):
    """Put a sound shard of the same length in its place, with its page checksums."""
    other = path.with_name("train-00004.npy")
    for suffix in (".npy", ".xxh3"):
        Path(shutil.copy(other.with_suffix(suffix), path.with_suffix(".new"))).replace(path.with_suffix(suffix))


@pytest.mark.parametrize("name", ["train-00001.npy", "train-00003.npy"])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (zero_some, "has changed"),
        (swap_for_the_next, "has changed"),
        (lambda path: os.truncate(path, 200), "is cut short"),
        (Path.unlink, "is missing"),
    ],
)
def test_a_shard_that_changes_while_it_is_in_use_is_named(name, harm, message, sharded):
    corpus = Corpus(str(sharded))
    os.utime(sharded / name, (1, 1))  # or the harm could fall in the same tick of the clock as prep
    read_all(corpus)
    harm(sharded / name)
    with pytest.raises(UserError, match=f"{name} {message}"):
        read_all(corpus)


def test_a_shard_that_is_only_copied_again_does_not_stop_a_reader(sharded):
    corpus = Corpus(str(sharded))
    tokens = read_all(corpus)
    Path(shutil.copy(sharded / "train-00000.npy", sharded / "copy")).replace(sharded / "train-00000.npy")
    assert read_all(corpus) == tokens


def test_the_ranks_hash_each_shard_once_between_them(sharded, hashed):
    for path in sharded.glob("*.xxh3"):
        path.unlink()
    ranks = 3
    barrier, values = Barrier(ranks, timeout=30), [None] * ranks

    class WorldOfThreads(World):
        def gather(self, value):
            values[self.rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

    def read_steps(rank):
        batcher = Batcher(4, 8, None, CPU, rank, ranks)
        with contextlib.closing(Loader(Corpus(str(sharded)), batcher, 12, 0, WorldOfThreads(rank, ranks))) as loader:
            for step in range(1, 30):
                loader.batch(step)

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(read_steps, range(ranks)))
    assert hashed == {path.name: 1 for path in sharded.glob("train-*.npy")}


def test_a_shard_cut_short_under_one_rank_ends_the_job_with_one_message(data, tmp_path):
    folders = [tmp_path / "node-0", tmp_path / "node-1"]
    for folder in folders:
        shutil.copytree(data, folder / "data")
    settings = runs.settings("data", tmp_path / "run", max_steps=100_000, save_steps=50_000, eval_steps=50_000)
    job = Job("train", *runs.words(settings), ranks=2, folders=folders)
    metrics = tmp_path / "run/metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size, "the first step")
    os.truncate(folders[1] / "data/train-00000.npy", 200)
    job.wait()
    assert job.statuses[1] == 2 and job.statuses[0] > 0, job.output
    assert job.output.count("error:") == 1 and "Traceback" not in job.output, job.output
    assert "train-00000.npy is cut short, though it was sound when this job first read it" in job.output


def test_prep_does_not_replace_a_folder_that_a_run_is_reading(data, tmp_path):
    out = shutil.copytree(data, tmp_path / "data")
    source = runs.write_jsonl(tmp_path / "new.jsonl", runs.stories(20, 5))
    flags = {"out": out, "tokenizer": data / "tokenizer", "overwrite": True}
    with contextlib.closing(Loader(Corpus(str(out)), Batcher(1, 8, None, CPU), 1, 0)):
        with pytest.raises(UserError, match="a run is training on"):
            tinyds.prep(source, **flags)
        assert read_all(Corpus(str(out))) == reference.tokens_of(data).tolist()
    assert read_all(Corpus(str(tinyds.prep(source, **flags)))) != reference.tokens_of(data).tolist()


@pytest.mark.parametrize("written_by", ["this version", "the first release", "the first release, less prep.json"])
@pytest.mark.parametrize("harm", ["tokenizer", "eos_id=9999", "eos_id=5", "vocab_size=400"])
def test_a_swapped_tokenizer_or_edited_manifest_is_named_by_each_command(harm, written_by, data, cli, tmp_path):
    folder = shutil.copytree(data if written_by == "this version" else STORED / "data", tmp_path / "data")
    if written_by.endswith("prep.json"):
        (folder / "prep.json").unlink()
    named, _, value = harm.partition("=")
    if value:
        edit_json(folder / "manifest.json", **{named: int(value)})
    else:
        shutil.rmtree(folder / "tokenizer")
        shutil.copytree((STORED / "data" if written_by == "this version" else data) / "tokenizer", folder / "tokenizer")
        named = str(folder / "tokenizer")
    for command in (
        ["train", f"data.path={folder}", f"training.output_dir={tmp_path / 'run'}"],
        ["eval", STORED / "run", "--data", folder],
        ["inspect", folder],
    ):
        status, _, errors = cli(*command)
        assert status and named in errors, errors


def test_a_tokenizer_of_the_same_size_and_eos_is_still_another(data, foreign_data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    shutil.copytree(foreign_data / "tokenizer", folder / "tokenizer", dirs_exist_ok=True)
    shutil.copy(foreign_data / "prep.json", folder)
    with pytest.raises(UserError, match=r"tokenizer\.json has changed"):
        Corpus(str(folder))


def test_any_edit_to_the_manifest_is_named_and_prep_repairs_it(data, tmp_path):
    source = runs.write_jsonl(tmp_path / "text.jsonl", runs.stories(20, 5))
    flags = {"out": tmp_path / "data", "tokenizer": data / "tokenizer", "block_size": 8}
    edit_json(tinyds.prep(source, **flags) / "manifest.json", block_size=9)
    with pytest.raises(UserError, match=r"manifest\.json has changed"):
        Corpus(str(tmp_path / "data"))
    assert Corpus(str(tinyds.prep(source, overwrite=True, **flags))).primary.manifest.block_size == 8


def test_harmless_edits_to_a_stored_tokenizer_are_named_but_allowed(cli, tmp_path):
    folder = shutil.copytree(STORED / "data", tmp_path / "data")
    assert cli("inspect", folder)[::2] == (0, "")
    edit_json(folder / "tokenizer/tokenizer_config.json", split_special_tokens=False)
    (folder / "tokenizer/chat_template.jinja").write_text("hello")
    status, _, errors = cli("inspect", folder)
    assert status == 0 and errors.count("warning:") == 2
    assert "tokenizer_config.json has been edited" in errors and "chat_template.jinja was not written" in errors


@pytest.mark.parametrize("url", ["s3:/bucket/data", "memory://data", "file:///data"])
def test_a_url_is_never_taken_for_a_path(url, data, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, Path(url))
    for command in (["train", f"data.path={url}"], ["eval", STORED / "run", "--data", url]):
        status, _, errors = cli(*command)
        assert status == 2 and "is a URL" in errors


def packed_ids(ids, tmp_path, data):
    """Pack ready-made ids, with a tokenizer that has the BOS 301 and does not add it."""
    tokenizer = shutil.copytree(data / "tokenizer", tmp_path / "tokenizer")
    added = {"301": {"content": "<s>", "special": True, "normalized": False}}
    edit_json(tokenizer / "tokenizer_config.json", bos_token="<s>", added_tokens_decoder=added)
    np.save(tmp_path / "ids.npy", np.array(ids, np.uint16))
    flags = {"tokenizer": tokenizer, "block_size": 16, "validation": 0, "allow": "foreign-ids"}
    return tinyds.prep(tmp_path / "ids.npy", out=tmp_path / "data", **flags)


def test_documents_that_only_a_bos_separates_are_masked_there(data, cli, tmp_path):
    """With nothing seen across a BOS, the loss is that of the documents scored one at a time."""
    from transformers import AutoModelForCausalLM

    documents = [[301, *range(start, start + length)] for start, length in ((40, 4), (70, 6), (90, 3))]
    ids = [token for document in documents for token in document]
    folder = packed_ids([*ids, *ids, 301], tmp_path, data)
    changes = {"max_steps": 1, "warmup_steps": 0, "global_batch_size": 2, "learning_rate": 1e-12}
    changes |= {"data.mask_documents": True, "model.initializer_range": 0.5}
    status, _, errors = cli("train", *runs.words(runs.settings(folder, tmp_path / "run", **changes)))
    assert status == 0 and "warning" not in errors

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    alone = [torch.tensor([[*document, 301]]) for document in documents]
    expected = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in alone) / len(ids)
    assert runs.curve(tmp_path / "run") == pytest.approx([expected], rel=1e-5)
    assert tinyds.evaluate(tmp_path / "run", split="train")["loss"] == pytest.approx(expected, rel=1e-5)


def test_masking_ids_that_nothing_separates_gets_a_warning(data, cli, tmp_path):
    folder = packed_ids(range(1, 300), tmp_path, data)
    settings = runs.settings(folder, tmp_path / "run", **{"data.mask_documents": True})
    status, _, errors = cli("plan", *runs.words(settings))
    assert status == 2 and "data.mask_documents has no effect" in errors
