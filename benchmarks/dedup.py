"""Time `tinyds prep --dedup near` beside plain prep and datatrove's MinHash, and measure memory at 10M documents.

Each side is a whole command in a fresh process, and may use every core. The text is the distinct Python source of the
installed packages, or --text, in one file for each core. Past its end it comes again with its words exchanged, so
that it is new to MinHash, and every hundredth document is followed by a near copy.

datatrove is run only if --datatrove names a Python that has it, with spacy, regex, orjson and xxhash<4.
"""

import argparse
import itertools
import json
import random
import re
import resource
import string
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.prep import cores, installed_source, measure, prep_command, up_to, write_jsonl
from tinyds.core.console import say, show_table

_DATATROVE = """
import sys
from datatrove.executor.local import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

if __name__ == "__main__":
    corpus, out, cores = sys.argv[1], sys.argv[2], int(sys.argv[3])
    writer = JsonlWriter(f"{out}/kept", compression=None)
    stages = [
        ([JsonlReader(corpus), minhash.MinhashDedupSignature(f"{out}/signatures")], cores),
        ([minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
        ([JsonlReader(corpus), minhash.MinhashDedupFilter(f"{out}/remove"), writer], cores),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        workers = min(tasks, cores)
        LocalPipelineExecutor(pipeline, tasks, workers, logging_dir=f"{out}/log-{number}", start_method="fork").run()
"""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks dedup", description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000], help="sizes of the timed corpora")
    parser.add_argument("--text", type=Path, help="a text file, with <|endoftext|> between documents")
    parser.add_argument("--datatrove", metavar="PYTHON", help="run datatrove too, at the first size")
    parser.add_argument("--documents", type=int, nargs="*", default=[1_000_000, 10_000_000], help="for memory")
    args = parser.parse_args(arguments)
    texts = args.text.read_text("utf-8").split("<|endoftext|>") if args.text else list(up_to(100, installed_source()))

    with tempfile.TemporaryDirectory(prefix="tinyds-bench-") as scratch:
        corpus, out = Path(scratch, "corpus"), Path(scratch, "out")
        write_parts(corpus, texts[:1], 1)
        measure(prep_command(corpus, out), out)  # downloads the tokenizer, outside the timing
        commands = {"prep": prep_command(corpus, out), "--dedup near": [*prep_command(corpus, out), "--dedup=near"]}
        rows = []
        for megabytes in args.megabytes:
            write_parts(corpus, up_to(megabytes, with_near_copies(endless(texts))), cores())
            rows += [timed(name, f"{megabytes:,} MB", command, out) for name, command in commands.items()]
            if args.datatrove and megabytes == args.megabytes[0]:
                script = Path(scratch, "with_datatrove.py")
                script.write_text(_DATATROVE)
                command = [args.datatrove, str(script), str(corpus), str(out), str(cores())]
                rows.append(timed("datatrove", f"{megabytes:,} MB", command, out))
        for documents in args.documents:
            write_parts(corpus, itertools.islice(with_near_copies(short_documents(texts)), documents), 1)
            rows += [timed(name, f"{documents:,} documents", command, out) for name, command in commands.items()]
    say(f"on {cores()} cores")
    show_table(("command", "input", "seconds", "CPU seconds", "peak MB", "removed"), rows)


def timed(name: str, size: str, command: list[str], out: Path) -> tuple[str, ...]:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = cpu_seconds()
    seconds, peak_bytes = measure(command, out)
    if name == "datatrove":
        removed = sum(file.stat().st_size // 4 for file in out.glob("remove/*.remove"))
    else:
        removed = sum(json.loads((out / "manifest.json").read_bytes())["removed"].values())
    return name, size, f"{seconds:.1f}", f"{cpu_seconds() - before:.1f}", f"{peak_bytes / 1e6:.0f}", f"{removed:,}"


def endless(texts: list[str]) -> Iterator[str]:
    """The texts, and then again and again with most of their words exchanged for others."""
    yield from texts
    words = sorted({word for text in texts for word in re.findall(r"\b[a-z]{4,8}\b", text)})
    rng = random.Random(0)
    while True:
        exchanged = dict(zip(words, rng.sample(words, len(words)), strict=True))
        for text in texts:
            parts = re.split(r"(\w+)", text)
            yield "".join(map(exchanged.get, parts, parts))


def short_documents(texts: list[str]) -> Iterator[str]:
    words = [word for word in " ".join(texts[:300]).split() if set(word) <= set(string.ascii_letters)]
    rng = random.Random(0)
    while True:
        yield " ".join(rng.choices(words, k=30))


def with_near_copies(texts: Iterable[str]) -> Iterator[str]:
    for number, text in enumerate(texts):
        yield text
        if number % 100 == 99:
            yield f"{text} again"


def write_parts(folder: Path, texts: Iterable[str], files: int) -> None:
    folder.mkdir(exist_ok=True)
    for old in folder.iterdir():
        old.unlink()
    if files == 1:
        write_jsonl(folder / "part-0.jsonl", texts)
        return
    listed = list(texts)
    for number in range(files):
        write_jsonl(folder / f"part-{number}.jsonl", listed[number::files])
