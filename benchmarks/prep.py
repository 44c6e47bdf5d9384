"""Time `tinyds prep` beside datasets.map plus grouping, and measure its peak memory as the input grows.

Both sides are whole commands in fresh processes, on every core, with the GPT-2 tokenizer already downloaded. The
text is the distinct Python source of the installed packages; the larger inputs repeat it. A size of 0 skips its row.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tinyds.core.console import say, show_table

TOKENIZER = "openai-community/gpt2"
BLOCK_SIZE = 1024


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks prep", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100, help="size of the timed corpus")
    parser.add_argument("--rounds", type=int, default=1, help="runs of the baseline, each between two of prep")
    parser.add_argument("--large-megabytes", type=int, default=1000, help="size of the larger corpus")
    parser.add_argument("--line-megabytes", type=int, default=200, help="size of the text file of one line")
    parser.add_argument("--baseline", nargs=2, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    if args.baseline:
        map_and_group(*args.baseline)
        return

    with tempfile.TemporaryDirectory(prefix="tinyds-bench-") as scratch:
        corpus = Path(scratch, "corpus.jsonl")
        line = Path(scratch, "line.txt")
        out = Path(scratch, "out")
        texts = list(up_to(args.megabytes, installed_source()))
        distinct = sum(len(text.encode()) for text in texts) / 1e6
        say(f"{distinct:.0f} MB of distinct Python source in {len(texts):,} documents, on {cores()} cores")

        write_jsonl(corpus, texts[:1])
        measure(prep_command(corpus, out), out)  # downloads the tokenizer, outside the timing
        write_jsonl(corpus, texts)
        baseline_command = [sys.executable, "-m", "benchmarks.prep", "--baseline", str(corpus), str(out)]
        ours = [measure(prep_command(corpus, out), out)]
        theirs = []
        for _ in range(args.rounds):
            theirs.append(measure(baseline_command, out))
            ours.append(measure(prep_command(corpus, out), out))
        rows = [row("datasets.map + grouping", distinct, theirs)] if theirs else []
        rows.append(row("tinyds prep", distinct, ours))
        if args.large_megabytes:
            write_jsonl(corpus, up_to(args.large_megabytes, itertools.cycle(texts)))
            rows.append(row("tinyds prep", args.large_megabytes, [measure(prep_command(corpus, out), out)]))
        if args.line_megabytes:
            with line.open("w", encoding="utf-8") as file:
                file.writelines(text.replace("\n", " ") for text in up_to(args.line_megabytes, itertools.cycle(texts)))
            rows.append(row("tinyds prep, one line", args.line_megabytes, [measure(prep_command(line, out), out)]))

    show_table(("command", "input MB", "seconds (range)", "MB/s", "peak MB"), rows)
    ratios = []
    for index, baseline in enumerate(theirs):
        for neighbour in ours[index : index + 2]:
            ratios.append(baseline.seconds / neighbour.seconds)
    if ratios:
        say(f"speed-up over the neighbouring run of the baseline: {spread(ratios)}")


def map_and_group(corpus: Path, out: Path) -> None:
    """The usual recipe: tokenize with a batched map on every core, then concatenate and cut into blocks."""
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def tokenize(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        rows = tokenizer(batch["text"], return_attention_mask=False)["input_ids"]
        return {"input_ids": [[*ids, tokenizer.eos_token_id] for ids in rows]}

    def group(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        ids = list(itertools.chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[i : i + BLOCK_SIZE] for i in range(0, len(ids) - BLOCK_SIZE + 1, BLOCK_SIZE)]}

    def records() -> Iterator[dict[str, str]]:
        with corpus.open("rb") as file:
            yield from map(json.loads, file)

    texts = Dataset.from_generator(records, cache_dir=str(out))  # Arrow's JSON reader fails on the longest documents
    encoded = texts.map(tokenize, batched=True, num_proc=cores(), remove_columns=["text"])
    encoded.map(group, batched=True, num_proc=cores())


def prep_command(source: Path, out: Path) -> list[str]:
    return [sys.executable, "-m", "tinyds", "prep", str(source), "--tokenizer", TOKENIZER, "--out", str(out)]


def measure(command: list[str], out: Path) -> Measurement:
    """Run a command, and return its wall time and the peak resident memory of it and its children together."""
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        peak = 0
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
    return Measurement(time.perf_counter() - started, peak)


def installed_source() -> Iterator[str]:
    seen = set()
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        with suppress(UnicodeDecodeError):  # some packages ship badly encoded files as test cases
            text = path.read_text(encoding="utf-8")
            if text.strip() and text not in seen:
                seen.add(text)
                yield text


def up_to(megabytes: int, texts: Iterable[str]) -> Iterator[str]:
    total = 0
    for text in texts:
        yield text
        total += len(text.encode())
        if total >= megabytes * 1e6:
            return


def write_jsonl(path: Path, texts: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def row(label: str, megabytes: float, runs: list[Measurement]) -> tuple[str, ...]:
    seconds = [run.seconds for run in runs]
    rate = megabytes / statistics.median(seconds)
    peak = max(run.peak_bytes for run in runs) / 1e6
    return label, f"{megabytes:.0f}", spread(seconds), f"{rate:.1f}", f"{peak:.0f}"


def spread(values: list[float]) -> str:
    """Format the median, with the range if there is more than one value."""
    median = f"{statistics.median(values):.1f}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):.1f} to {max(values):.1f})"


if __name__ == "__main__":
    main()
