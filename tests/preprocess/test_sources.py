"""Folders, globs, `datasets`, encoded ids and recipes."""

import bz2
import gzip
import itertools
import lzma
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
import zstandard

from tinyds.core.errors import UserError
from tinyds.preprocess.readers import ids as id_reader
from tinyds.preprocess.settings import resolve_settings

EOS = 256


def test_a_folder_is_read_in_order_and_the_rest_reported(pack, write, capsys):
    for name in ("b.txt", "a/z.md", "the-acid-test.txt", "README.md", "photo.png", ".git/HEAD.txt"):
        folder = write(name, name).parent
    assert pack(folder.parent).texts() == ["a/z.md", "b.txt", "the-acid-test.txt"]
    assert ".git, README.md, photo.png" in capsys.readouterr().out


def test_a_glob_and_a_limit(pack, write):
    write("1.jsonl", ["a", "", "b"])
    folder = write("2.jsonl", ["c", "d"]).parent
    assert pack(f"{folder}/*.jsonl", limit=3).texts() == ["a", "b", "c"]


def test_a_held_out_file_is_not_also_trained_on(pack, write):
    held = write("held.txt", "held")
    packed = pack(write("other.txt", "other").parent, validation=held)
    assert (packed.texts(), packed.texts("validation")) == (["other"], ["held"])


@pytest.mark.parametrize("form", ["folder", "glob", "list"])
@pytest.mark.parametrize(
    "files",
    [
        {"train.jsonl": "train", "validation.jsonl": "validation", "test.jsonl": "test", "CHANGELOG.md": None},
        {"stories-a.txt": "train", "stories-dev.txt": "validation", "test.txt": "test"},
        {"web.jsonl": "train", "c4-eval.00001-of-00008.jsonl": "validation"},
        {"train/a.txt": "train", "extra/a.txt": "train", "valid/a.txt": "validation"},
        {"a.txt": "train", "val/b.txt": "validation"},
        {"Train.txt": "train", "Test cricket.txt": "train", "Val Kilmer.txt": "train", "Otter.txt": "train"},
        {"train.py": "train", "test.py": "train", "model.py": "train", "dev/test_model.py": "train"},
    ],
)
def test_files_that_are_named_for_a_split_are_held_out(files, form, pack, write, tmp_path):
    paths = {name: write(name, [name] if name.endswith(".jsonl") else name) for name in files}
    listed = [path for name, path in paths.items() if files[name]]
    sources = {"folder": [tmp_path / "in"], "glob": [f"{tmp_path}/in/**/*.*"], "list": listed}[form]
    packed = pack(*sources, validation=None if "validation" in files.values() else 0)
    found = {name: split for split in packed.splits for name in packed.texts(split)}
    assert found == {name: split for name, split in files.items() if split}


def test_a_held_out_file_is_in_one_split_and_is_trained_on_only_by_name(pack, write):
    folder = write("train/a.txt", "one").parent.parent
    test = write("test/a.txt", "two")
    assert pack(folder / "train", folder / "test").texts("test") == ["two"]
    assert list(pack(folder, validation=test).splits) == ["train", "validation"]
    assert pack(folder, allow="held-out-names").texts() == ["two", "one"]


def write_megatron(write, documents, dtype):
    """Each document is two sequences, as when Megatron splits sentences."""
    lengths = np.array([n for ids in documents for n in (1, len(ids) - 1)], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    edges = np.arange(0, len(lengths) + 1, 2, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(edges))
    write("c_text_document.idx", header + lengths.tobytes() + offsets.tobytes() + edges.tobytes())
    return write("c_text_document.bin", np.concatenate(documents).astype(dtype).tobytes())


@pytest.mark.parametrize("end", [[], [EOS]])
@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_megatrons_index_gives_the_documents_and_its_maps_are_ignored(dtype, end, pack, write, monkeypatch):
    monkeypatch.setattr(id_reader, "PART_LENGTH", 4)
    texts = ["four", "a longer one", "end"]
    path = write_megatron(write, [[*text.encode(), *end] for text in texts], dtype)
    np.save(path.with_name("c_text_document_train_indexmap_9ns_16sl_1s_doc_idx.npy"), np.arange(9))
    np.save(path.with_name(f"{'0f' * 16}-GPTDataset-train-shuffle_index.npy"), np.arange(9))
    write(f"{'0f' * 16}-GPTDataset-train-description.txt", "{}")
    for source in (path.parent, f"{path.parent}/*"):
        packed = pack(source)
        assert (packed.texts(), packed.splits["train"]["documents"]) == (texts, 3)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match="truncated or damaged"):
        pack(path)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("at", [0, 1, 9, 20])
def test_damage_to_a_later_stream_of_an_archive_is_an_error(suffix, at, pack, write):
    compress = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}[suffix]
    first, second = (compress(f'{{"text": "{word}"}}\n'.encode() * 3) for word in ("one", "two"))
    path = write(f"joined.jsonl.{suffix}", first + second)
    assert pack(path).texts() == ["one"] * 3 + ["two"] * 3
    path.write_bytes(first + second[:at] + b"\xff" * 4 + second[at + 4 :])
    with pytest.raises(UserError, match=r"truncated or damaged|not valid utf-8"):
        pack(path)


@pytest.mark.parametrize(
    ("index", "shard", "layout"),
    [
        ('{"shards": [{"raw_data": {"basename": "shard.00000.mds"}}]}', "shard.00000.mds", "MDS"),
        ('{"chunks": [{"chunk_bytes": 8, "filename": "chunk-0-0.bin"}]}', "chunk-0-0.bin", "LitData"),
    ],
)
def test_other_tools_shards_are_refused_by_name(index, shard, layout, pack, write):
    write("index.json", index)
    path = write(shard, bytes(8))
    for source in (path.parent, path):
        with pytest.raises(UserError, match=layout):
            pack(source)


def test_a_mistyped_file_gets_a_suggestion(pack, write):
    with pytest.raises(UserError, match=r"Did you mean stories\.txt"):
        pack(write("stories.txt", "a").with_name("storys.txt"))


def test_a_streamed_dataset_keeps_its_config_and_splits_without_torch(pack, write, tmp_path, byte_tokenizer):
    write("small/a.jsonl", ["one", "two", "three"])
    write("small/b.jsonl", ["held"])
    files = "[{split: train, path: small/a.jsonl}, {split: dev, path: small/b.jsonl}]"
    card = write("README.md", f"---\nconfigs:\n- {{config_name: small, data_files: {files}}}\n---\n")
    source, out = f"hf:{card.parent}:small", tmp_path / "streamed"
    script = (
        "import sys; from tinyds import prep;"
        f"prep({source!r}, out={str(out)!r}, tokenizer={str(byte_tokenizer)!r}, limit=2);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.load(out / "train-00000.npy").tolist() == [*b"one", EOS, *b"two", EOS]
    assert np.load(out / "validation-00000.npy").tolist() == [*b"held", EOS]
    assert pack(f"{source}@dev").texts() == ["held"]
    with pytest.raises(UserError, match="has no split nope"):
        pack(f"{source}@nope")


def test_padded_rows_lose_their_padding_and_get_one_eos(pack, tmp_path):
    def rows(ids, masks):
        return datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": masks})

    splits = {
        "train": rows([[1, 2, 0], [0, 0, 3], [4, EOS, EOS]], [[1, 1, 0], [0, 0, 1], [1, 1, 0]]),
        "validation": rows([[5, 6, 7]], [[1, 1, 1]]),
        "test": rows([[8, 0, 0]], [[1, 0, 0]]),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    packed = pack(tmp_path / "saved", validation=None)
    assert [packed.documents(split) for split in splits] == [[[1, 2], [3], [4]], [[5, 6, 7]], [[8]]]
    assert (packed.splits["train"]["documents"], packed.splits["train"]["bytes"]) == (3, 4)


def test_packed_rows_are_kept_as_they_are(pack, tmp_path):
    datasets.Dataset.from_dict({"input_ids": [[1, EOS, 2], [3, 4, 5]]}).save_to_disk(tmp_path / "saved")
    assert pack(tmp_path / "saved").ids() == [1, EOS, 2, 3, 4, 5]


def test_a_limit_counts_the_documents_inside_packed_ids(pack, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[1, EOS, 2], [3, EOS, 4], [EOS, 5, 6]]))
    assert pack(tmp_path / "ids.npy", limit=2).documents() == [[1], [2, 3]]


def test_a_nanogpt_folder_is_kept_as_it_is(pack, write):
    train, held = np.random.default_rng(0).integers(32, 127, (2, 500), dtype=np.uint16)
    write("input.txt", "the text that the ids came from")
    write("val.bin", held.tobytes())
    packed = pack(write("train.bin", train.tobytes()).parent, validation=None)
    assert (packed.ids(), packed.ids("validation")) == (train.tolist(), held.tolist())


def test_a_packed_folder_can_be_packed_again(pack, write, random_documents):
    first = pack(write("a.jsonl", random_documents(0, 50)), tokenizer="bpe:400", validation=0.2)
    again = pack(first.path, tokenizer=first.path / "tokenizer", validation=None)
    assert again.manifest == first.manifest


@pytest.mark.parametrize(
    ("ids", "tokenizer", "message"),
    [([1, 257], {}, "id 257 at position 1"), ([-100], {}, "id -100"), ([1], {"tokenizer": "bpe:300"}, "Name the tok")],
)
def test_ids_must_fit_a_named_tokenizer(ids, tokenizer, message, pack, tmp_path):
    np.save(tmp_path / "ids.npy", np.array(ids))
    with pytest.raises(UserError, match=message):
        pack(tmp_path / "ids.npy", **tokenizer)


def test_flags_override_a_recipe_whose_paths_start_beside_it(pack, write):
    write("a.txt", "one\ntwo\nthree")
    recipe = write("recipe.yaml", "sources: a.txt\r\nseparator: line\r\nlimit: 1\r\n".encode("utf-16"))
    assert pack(recipe=recipe, limit=2).texts() == ["one", "two"]
    with pytest.raises(UserError, match="Did you mean separator"):
        pack(recipe=write("typo.yaml", "seperator: line"))


@pytest.mark.parametrize("name", ["tinystories", "fineweb-edu", "pile"])
def test_the_bundled_recipes_are_valid(name):
    (source,) = resolve_settings({}, name).sources
    assert name in source.lower()


@pytest.mark.parametrize(
    "flag", [{"block_size": 0}, {"validation": 1.5}, {"limit": -1}, {"encoding": "klingon"}, {"tokenizer": "spm:10"}]
)
def test_an_impossible_flag_is_named(flag, pack, write):
    with pytest.raises(UserError, match="--" + next(iter(flag)).replace("_", "-")):
        pack(write("a.txt", "a"), **flag)


@pytest.mark.parametrize("url", ["memory://bucket/a", Path("s3://bucket/a"), "hf://datasets/a/b", "zip://*::gs://a"])
@pytest.mark.parametrize("setting", ["sources", "out", "validation", "tokenizer", "recipe"])
def test_a_url_is_never_taken_for_a_path(setting, url, pack, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write("a.txt", "one")
    with pytest.raises(UserError, match="is a URL"):
        pack(url) if setting == "sources" else pack(source, **{setting: url})
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def as_dataset(documents):
    return datasets.Dataset.from_dict({"id": list(range(len(documents))), "text": documents})


OBJECTS = {
    "list": list,
    "generator": lambda documents: (document for document in documents),
    "dicts": lambda documents: ({"text": document, "when": object()} for document in documents),
    "dataset": as_dataset,
    "selection": lambda documents: as_dataset(["other", *documents[::-1]]).select(range(len(documents), 0, -1)),
    "transformed": lambda documents: as_dataset([f"x{document}" for document in documents]).with_transform(
        lambda batch: {"text": [text[1:] for text in batch["text"]]}
    ),
    "column": lambda documents: as_dataset(documents)["text"],
    "stream": lambda documents: as_dataset(documents).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_a_python_object_packs_as_a_file_of_its_documents_does(kind, pack, write, random_documents, capsys):
    documents = random_documents(0, 100)
    flags = {"tokenizer": "bpe:300", "validation": 0.2}
    packed = pack(OBJECTS[kind](documents), **flags)
    assert packed.manifest == pack(write("a.jsonl", documents), **flags).manifest
    pack(OBJECTS[kind](documents), out=packed.path, **flags)
    assert "is up to date" in capsys.readouterr().out
    with pytest.raises(UserError, match="the input changed"):
        pack(OBJECTS[kind]([*documents[:-1], "another end"]), out=packed.path, **flags)


def test_python_objects_can_be_splits(pack):
    splits = datasets.DatasetDict(train=as_dataset(["one"]), dev=as_dataset(["two"]))
    packed = pack(splits, ["three"], validation=None, test=iter(["four"]))
    assert [packed.texts(split) for split in packed.splits] == [["one", "three"], ["two"], ["four"]]


def test_an_endless_generator_stops_at_the_limit(pack):
    assert pack(itertools.cycle(["one", "", "two"]), limit=3).texts() == ["one", "two", "one"]


def test_a_generator_is_never_held_whole(pack):
    tracemalloc.start()
    try:
        packed = pack({"text": str(n), "meta": "x" * 10_000} for n in range(4000))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert packed.splits["train"]["documents"] == 4000
    assert peak_bytes < 4000 * 10_000 / 2


def test_a_list_of_paths_means_those_files(pack, write):
    paths = [write("a b.txt", "one"), write("c.txt", "two")]
    assert pack(paths).texts() == pack(map(str, paths)).texts() == ["one", "two"]
    with pytest.raises(UserError, match=r"no file or folder matches typo\.txt"):
        pack([str(paths[0]), "typo.txt"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"text": ["one"]}, "a dict cannot be a source"),
        (["one", 2], "item 2 is of type int"),
        ([], "no documents in <list"),
    ],
)
def test_an_object_that_does_not_give_documents_is_refused(source, message, pack):
    with pytest.raises(UserError, match=message):
        pack(source)
