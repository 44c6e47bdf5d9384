"""Fixtures for prep. Most tests use a tokenizer with one id for each byte, so the right ids need no tokenizer."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tinyds import UserError, prep
from tinyds.core.options import naming_flags

FRAGMENTS = (
    *["the", "cat", "sat", "on", "a", "mat", "NA", "007", "null", "1e5", "it's", "12345", "def f(x):", "text"],
    *["naïve", "cafe\u0301", "Ελλάδα", "吾輩は猫である。", "مرحبا", "👩\u200d🔬", "\u2028", "\x85", "\u00a0"],
    *[" ", "  ", "    ", "\t", "\n", "\n\n", ",", ";", "|", '"', '""', "\\", "{", "]", "</s>", "<0x41>"],
    "x<|endoftext|>y",
)


class PackedFolder:
    """A packed folder, read with nothing but NumPy and json."""

    def __init__(self, path: Path):
        self.path = path
        self.manifest = json.loads((path / "manifest.json").read_text())
        self.splits = self.manifest["splits"]

    def ids(self, split="train") -> list[int]:
        return np.concatenate([np.load(self.path / shard["file"]) for shard in self.splits[split]["shards"]]).tolist()

    def documents(self, split="train") -> list[list[int]]:
        ids, eos = self.ids(split), self.manifest["eos_id"]
        assert ids[-1] == eos
        ends = [index for index, token in enumerate(ids) if token == eos]
        return [ids[start + 1 : end] for start, end in itertools.pairwise([-1, *ends])]

    def texts(self, split="train") -> list[str]:
        """For the byte tokenizer alone."""
        return [bytes(ids).decode() for ids in self.documents(split)]

    def files(self) -> dict[str, bytes]:
        return {str(path.relative_to(self.path)): path.read_bytes() for path in self.path.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def random_documents():
    def make(seed: int, count: int, length: int = 40) -> list[str]:
        rng = random.Random(seed)
        bodies = ("".join(rng.choices(FRAGMENTS, k=rng.randint(0, length))) for _ in range(count))
        return [f"{rng.choice(['', ' ', '  '])}{index}:{body}." for index, body in enumerate(bodies)]

    return make


@pytest.fixture(scope="session")
def byte_tokenizer(tmp_path_factory) -> Path:
    path = tmp_path_factory.mktemp("tokenizer") / "bytes.model"
    path.write_text("minbpe v1\n\n1\n<|endoftext|> 256\n")
    return path


@pytest.fixture(scope="session")
def bpe_file(tmp_path_factory, random_documents) -> Path:
    """A small tokenizer of GPT-2's kind, made without tinyds."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(random_documents(0, 300), trainer)
    path = tmp_path_factory.mktemp("tokenizer") / "bpe.json"
    tokenizer.save(str(path))
    return path


@pytest.fixture
def pack(tmp_path, byte_tokenizer):
    """Runs prep into a new folder, with the byte tokenizer and no validation split unless told otherwise."""
    numbers = itertools.count()

    def run(*sources, **flags) -> PackedFolder:
        defaults = {"out": tmp_path / f"out-{next(numbers)}", "tokenizer": byte_tokenizer, "validation": 0}
        with naming_flags():
            return PackedFolder(prep(*sources, **{**defaults, **flags}))

    return run


@pytest.fixture
def refused(pack, tmp_path):
    """Checks that prep refuses under a name, and that the name lifts it and is recorded. Returns the message."""
    numbers = itertools.count()

    def run(name: str, *sources, **flags) -> str:
        out = tmp_path / f"refused-{next(numbers)}"
        with pytest.raises(UserError, match=f"add --allow {name}") as refusal:
            pack(*sources, out=out, **flags)
        assert not (out / "manifest.json").exists()
        assert pack(*sources, out=out, allow=[name], **flags).manifest["allowed"] == [name]
        return str(refusal.value)

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a file under `in/`: bytes, text, or a list of documents as JSON lines."""

    def run(name: str, content: bytes | str | list[str]) -> Path:
        if isinstance(content, list):
            content = "".join(json.dumps({"text": text}) + "\n" for text in content)
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return run
