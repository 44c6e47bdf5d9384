"""Time and memory to start and to resume, with a million samples and with a billion."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import tinyds
from benchmarks.contest import Clock, Contestant, workspace
from tinyds.data.manifest import MANIFEST, TOKENIZER, Shard, Split, read_manifest
from tinyds.report.console import show_table

SEQ_LEN, SHARD_TOKENS = 32, 1 << 28


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("python -m benchmarks startup", description=__doc__).parse_args(arguments)
    rows = []
    with workspace() as scratch:
        for samples in (10**6, 10**9):
            folder, row = sparse_corpus(scratch, samples), [f"{samples:,}"]
            for step in (1, 2):
                with Contestant(train_until, folder, step) as contestant:
                    turn = contestant.take_turn()
                row += [f"{turn.seconds:.1f}", f"{turn.peak_bytes / 1e6:.0f}"]
            rows.append(row)
    show_table(("samples", "start, step and save: s", "MB", "resume, step and save: s", "MB"), rows)


def sparse_corpus(scratch: Path, samples: int) -> Path:
    """Shards of zeros, which take no room on disk."""
    folder, tokens, shards = scratch / str(samples), samples * SEQ_LEN + 1, []
    shutil.copytree(scratch / "data" / TOKENIZER, folder / TOKENIZER)
    for start in range(0, tokens, SHARD_TOKENS):
        shards.append(Shard(file=f"train-{len(shards):05}.npy", tokens=min(SHARD_TOKENS, tokens - start), sha256=""))
        np.lib.format.open_memmap(folder / shards[-1].file, "w+", np.uint16, (shards[-1].tokens,))
    splits = {"train": Split(documents=1, tokens=tokens, bytes=tokens, shards=shards)}
    (folder / MANIFEST).write_text(
        read_manifest(scratch / "data").model_copy(update={"splits": splits}).model_dump_json()
    )
    return folder


def train_until(clock: Clock, folder: Path, step: int) -> None:
    training = {"stop_at_step": step, "output_dir": str(folder / "run")}
    tinyds.train({"data": {"path": str(folder), "seq_len": SEQ_LEN}, "training": training})
    clock.end_turn()
