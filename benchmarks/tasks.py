"""GPT-2 on tasks, from the files to the scores, beside lm-eval on the same items."""

import argparse
import contextlib
import importlib.util
import io
import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tinyds
from benchmarks.contest import DEVICE, Clock, Contestant, Turn, median_seconds, speed_ups, spread, take_turns
from tinyds.core.console import say, show_table
from tinyds.data.tasks import TaskForm, read_tasks

# How lm-eval reads each form of task file.
LM_EVAL_FORMS = {
    TaskForm.CHOICES: {
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    TaskForm.LAST_WORD: {
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "{{' ' + continuation}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    TaskForm.PAIRS: {
        "output_type": "multiple_choice",
        "doc_to_text": "",
        "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
}
LM_EVAL_NAMES = {
    "accuracy": "acc,none",
    "accuracy_stderr": "acc_stderr,none",
    "accuracy_norm": "acc_norm,none",
    "accuracy_norm_stderr": "acc_norm_stderr,none",
    "perplexity": "perplexity,none",
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks tasks", description=__doc__)
    parser.add_argument("--tasks", nargs="+", type=Path, help="task files (default: items made from Python's manual)")
    parser.add_argument("--items", type=int, default=100, help="the most items of each task")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--batch-size", type=int, default=16, help="lm-eval's")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args(arguments)
    if args.tasks:
        lines = {path.stem: path.read_bytes().splitlines() for path in args.tasks}
    else:
        lines = {name: [json.dumps(row).encode() for row in rows] for name, rows in made_up_tasks(args.items).items()}

    with tempfile.TemporaryDirectory(prefix="tinyds-bench-") as scratch:
        # The first turn, on two items of each task, only imports the libraries and fetches the model.
        turns = [written(Path(scratch, "warmup"), lines, 2), *[written(Path(scratch), lines, args.items)] * args.rounds]
        contestants = [Contestant(with_tinyds, args.model, turns)]
        if importlib.util.find_spec("lm_eval"):
            contestants.append(Contestant(with_lm_eval, args.model, turns, args.batch_size))
        else:
            say('lm-eval is not installed, so tinyds is timed alone. To compare: pip install "lm-eval[hf]"')
        timed = take_turns(contestants, 1, args.rounds)
    rows = [
        (name, f"{median_seconds(turns):.1f}", f"{turns[-1].peak_bytes / 1e6:,.0f}")
        for name, turns in zip(("tinyds", "lm-eval"), timed, strict=False)
    ]
    show_table(("fp32", "seconds", "peak MB"), rows)
    if len(timed) == 2:
        compare(*timed)


def compare(ours: list[Turn], theirs: list[Turn]) -> None:
    rows, differences = [], 0
    for task, figures in ours[-1].result[0].items():
        for name in filter(figures.__contains__, LM_EVAL_NAMES):
            reference = theirs[-1].result[0][task][LM_EVAL_NAMES[name]]
            differences += abs(figures[name] - reference) > 1e-4 * abs(reference)
            rows.append((task, name, f"{figures[name]:.4f}", f"{reference:.4f}"))
    show_table(("task", "figure", "tinyds", "lm-eval"), rows)
    say(f"tinyds is {spread(speed_ups(ours, theirs))} times as fast; {differences} of {len(rows)} figures differ")


def made_up_tasks(items: int) -> dict[str, list[dict[str, Any]]]:
    """Items of about the lengths of HellaSwag's, ARC-Easy's, LAMBADA's and BLiMP's, which need no download."""
    words = [word for topic in sorted(topics) for word in topics[topic].split() if word.rstrip(".,").isalpha()]
    draw = random.Random(0)

    def excerpt(length: int) -> list[str]:
        length = draw.randint(length // 2, length * 3 // 2)
        start = draw.randrange(len(words) - length)
        return words[start : start + length]

    def choice(query_words: int, answer_words: int) -> dict[str, Any]:
        text, gold = excerpt(query_words + answer_words), draw.randrange(4)
        choices = [" ".join(excerpt(answer_words)) for _ in range(3)]
        choices.insert(gold, " ".join(text[-answer_words:]))
        return {"query": " ".join(text[:-answer_words]), "choices": choices, "gold": gold}

    def last_word() -> dict[str, Any]:
        *context, word = excerpt(70)
        return {"context": " ".join(context), "continuation": word}

    def pair() -> dict[str, Any]:
        good = excerpt(8)
        bad = [*good[:-2], good[-1], good[-2]]
        return {"sentence_good": " ".join(good), "sentence_bad": " ".join(bad)}

    return {
        "endings": [choice(45, 22) for _ in range(items // 4 or 1)],  # a quarter as many, since each is so long
        "questions": [choice(24, 4) for _ in range(items)],
        "last_words": [last_word() for _ in range(items)],
        "pairs": [pair() for _ in range(items)],
    }


def written(folder: Path, lines: dict[str, list[bytes]], items: int) -> list[str]:
    folder.mkdir(exist_ok=True)
    for name, task_lines in lines.items():
        (folder / f"{name}.jsonl").write_bytes(b"\n".join(task_lines[:items]))
    return [str(folder / f"{name}.jsonl") for name in lines]


def with_tinyds(clock: Clock, model: str, turns: list[list[str]]) -> None:
    for files in turns:
        clock.end_turn(tinyds.evaluate(model, tasks=files)["tasks"])


def with_lm_eval(clock: Clock, model: str, turns: list[list[str]], batch_size: int) -> None:
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    progress_bars = io.StringIO()
    for files in turns:
        configs = [
            LM_EVAL_FORMS[task.form]
            | {"task": task.name, "dataset_path": "json", "test_split": "test"}
            | {"dataset_kwargs": {"data_files": {"test": file}, "cache_dir": str(Path(file).parent / "cache")}}
            for file, task in zip(files, read_tasks(files), strict=True)
        ]
        clock.restart()
        # It is spared indexing its thousands of own tasks, and most of its bootstrap for perplexity's error.
        with contextlib.redirect_stderr(progress_bars):
            results = lm_eval.simple_evaluate(
                HFLM(model, device=DEVICE.type, dtype="float32", batch_size=batch_size),
                tasks=configs,
                task_manager=TaskManager(include_defaults=False),
                bootstrap_iters=2,
                log_samples=False,
            )
        clock.end_turn(results["results"])
