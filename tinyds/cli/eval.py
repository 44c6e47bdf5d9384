"""Measure a model's loss on a packed split, or its accuracy on tasks. Under torchrun, the ranks share the work."""

import argparse

from tinyds import api
from tinyds.cli import options
from tinyds.core import console, formatting
from tinyds.tracking.evaluation import reward_figures, show_tasks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_flags_of(api.evaluate, parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> None:
    flags = vars(args)
    as_json = flags.pop("json")
    results = api.evaluate(**flags)
    if as_json:
        options.print_json(results)
        return
    facts = [("model", results["model"])]
    if "loss" in results:
        facts += [
            ("data", f"{results['tokens']:,} {results['split']} tokens, in sequences of {results['seq_len']:,}"),
            ("loss", f"{results['loss']:.4f}"),
        ]
    if "pairs" in results:
        facts += [("rewards", "  ".join(reward_figures(results, ""))), ("reference", results["reference"])]
    elif "loss" in results:
        facts += [
            ("perplexity", formatting.perplexity(results["perplexity"])),
            ("bits per byte", f"{results['bits_per_byte']:.4f}"),
        ]
    console.show_facts(facts)
    if "tasks" in results:
        console.say()
        show_tasks(results["tasks"])
