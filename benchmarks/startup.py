"""Time and memory to start, to resume and to show a step, with a million samples and with a billion.

Then `inspect --find` searches random tokens.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import tinyds
from benchmarks.contest import Clock, Contestant, quiet, workspace
from benchmarks.prep import measure
from tinyds.core.console import show_table
from tinyds.core.files import sha256_of
from tinyds.data.manifest import MANIFEST, TOKENIZER, Shard, Split, fingerprint_of, read_manifest
from tinyds.data.shard_file import PAGE_CHECKSUMS, page_checksums
from tinyds.preprocess.folder import SHARDS_HASHED_WHOLE
from tinyds.preprocess.writer import SHARD_TOKENS

SEQ_LEN = 32


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("python -m benchmarks startup", description=__doc__).parse_args(arguments)
    rows = []
    with workspace() as scratch:
        for samples in (10**6, 10**9):
            folder = sparse_corpus(scratch, samples)
            for step, work in ((1, "start, step and save"), (2, "resume, step and save")):
                with Contestant(train_until, folder, step) as contestant:
                    turn = contestant.take_turn()
                rows.append(row_of(work, f"{samples:,} samples", turn.seconds, turn.peak_bytes))
            rows.append(inspected(folder, "--step", str(samples // 100), f"{samples:,} samples"))
        for tokens in (10**8, 10**9):
            folder = random_corpus(scratch, tokens)
            with Contestant(train_until, folder, 1) as contestant:
                contestant.take_turn()
            rows.append(inspected(folder, "--find", "Once upon a time", f"{tokens:,} tokens"))
    show_table(("work", "corpus", "seconds", "peak MB"), rows)


def row_of(work: str, size: str, seconds: float, peak_bytes: int) -> tuple[str, ...]:
    return work, size, f"{seconds:.1f}", f"{peak_bytes / 1e6:.0f}"


def inspected(folder: Path, flag: str, value: str, size: str) -> tuple[str, ...]:
    command = [sys.executable, "-m", "tinyds", "inspect", str(folder / "run"), flag, value]
    return row_of(f"inspect {flag}", size, *measure(command, folder / "no-output"))


def random_corpus(scratch: Path, tokens: int) -> Path:
    vocab_size = read_manifest(scratch / "data").vocab_size
    ids = scratch / "ids.npy"
    np.save(ids, np.random.default_rng(0).integers(vocab_size, size=tokens, dtype=np.uint16))
    with quiet():
        options = {"tokenizer": scratch / "data" / TOKENIZER, "allow": ["foreign-ids"], "validation": 0}
        return Path(tinyds.prep(ids, out=scratch / f"random-{tokens}", **options))


def sparse_corpus(scratch: Path, samples: int) -> Path:
    """Shards of zeros, which take no room on disk, with the sizes and checksums that prep would give them."""
    folder, tokens, shards = scratch / str(samples), samples * SEQ_LEN + 1, []
    shutil.copytree(scratch / "data" / TOKENIZER, folder / TOKENIZER)
    checksums = {}  # by length, since shards of one length are alike
    left = tokens
    while left:
        length = min(left, SHARD_TOKENS << min(len(shards) // 8, 4))
        path = folder / f"train-{len(shards):05}.npy"
        np.lib.format.open_memmap(path, "w+", np.uint16, (length,))
        if length not in checksums:
            sha256 = sha256_of(path)
            checksums[length] = sha256, page_checksums(path, sha256)
        sha256, pages = checksums[length]
        if len(shards) >= SHARDS_HASHED_WHOLE:
            path.with_suffix(PAGE_CHECKSUMS).write_bytes(pages)
        shards.append(Shard(file=path.name, tokens=length, sha256=sha256))
        left -= length
    manifest = read_manifest(scratch / "data")
    manifest.splits = {"train": Split(documents=1, tokens=tokens, bytes=tokens, shards=shards)}
    manifest.fingerprint = fingerprint_of(manifest.splits, manifest.vocab_size, manifest.bos_id, manifest.eos_id)
    (folder / MANIFEST).write_text(manifest.with_checksums(manifest.tokenizer_sha256).model_dump_json())
    return folder


def train_until(clock: Clock, folder: Path, step: int) -> None:
    training = {"stop_at_step": step, "max_steps": 10**7, "output_dir": str(folder / "run")}
    tinyds.train({"data": {"path": str(folder), "seq_len": SEQ_LEN}, "training": training})
    clock.end_turn()
