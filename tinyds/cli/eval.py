"""Measure a model's loss on a packed split, or its accuracy on tasks. Under torchrun, the ranks share the work."""

import argparse

from tinyds import api
from tinyds.cli import options
from tinyds.core import console, formatting
from tinyds.tracking.evaluation import show_tasks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--data", metavar="DIR", help="packed data (default: the run's own, or data/packed)")
    parser.add_argument("--split", choices=["train", "validation", "test"], help="default: validation")
    parser.add_argument(
        "--tasks",
        nargs="+",
        action="extend",
        metavar="T",
        help="task files, or hellaswag, piqa, arc_easy and lambada_openai; they need no packed data",
    )
    parser.add_argument(
        "--seq-len",
        type=int,
        metavar="N",
        help="default: the run's own, or the block size; for tasks, the model's context",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> None:
    results = api.evaluate(
        args.model,
        data=args.data,
        split=args.split,
        tasks=args.tasks,
        seq_len=args.seq_len,
        best=args.best,
        trust_remote_code=args.trust_remote_code,
        allow=args.allow,
    )
    if args.json:
        options.print_json(results)
        return
    facts = [("model", results["model"])]
    if "loss" in results:
        facts += [
            ("data", f"{results['tokens']:,} {results['split']} tokens, in sequences of {results['seq_len']:,}"),
            ("loss", f"{results['loss']:.4f}"),
            ("perplexity", formatting.perplexity(results["perplexity"])),
            ("bits per byte", f"{results['bits_per_byte']:.4f}"),
        ]
    console.show_facts(facts)
    if "tasks" in results:
        console.say()
        show_tasks(results["tasks"])
