"""`tinyds inspect RUN --step` and `--find`."""

import argparse
import math
from pathlib import Path
from typing import Any

from tinyds.cli import options
from tinyds.cli.inspection import shown_conversations
from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.formatting import counted
from tinyds.inspection.steps import TracedRun, describe_step, find_text, samples_of
from tinyds.preprocess.display import packing_progress

_STEPS_LISTED = 200


def show_step(path: Path, args: argparse.Namespace) -> None:
    traced = TracedRun.at(path)
    era = traced.era_of(args.step)
    samples = samples_of(era, args.step)
    facts = describe_step(traced, era, args.step, samples)
    if args.rank:
        from tinyds.api import ranks_joined

        facts["ranked_by"], facts["ranked_at_step"] = traced.model_for(args.step)
        with ranks_joined() as world:
            from tinyds.evaluation.saved_model import losses_of_samples

            losses = losses_of_samples(
                facts["ranked_by"],
                [sample.tokens for sample in samples],
                era.seq_len,
                [source.stream.folder for source in era.sources] if traced.record.mask_documents else [],
                args.trust_remote_code,
                Guard(args.allow, console.warn),
                world,
            )
        for sample, loss in zip(facts["samples"], losses, strict=True):
            sample["loss"] = loss
        facts["samples"].sort(key=lambda sample: -math.inf if math.isnan(sample["loss"]) else -sample["loss"])
    if args.json:
        options.print_json(facts)
    else:
        _print_step(facts)


def _print_step(facts: dict[str, Any]) -> None:
    console.say(f"Step {facts['step']:,} of {facts['path']} has {counted(len(facts['samples']), 'sample')}.")
    if facts["left_out"]:
        console.say("It makes no update, as it is one of training.skip_steps.")
    elif not facts["reached"]:
        console.say("The run has not logged or saved that step yet.")
    if "ranked_by" in facts:
        console.say(f"The highest loss comes first: the mean cross-entropy, under {facts['ranked_by']}.")
        if facts["ranked_at_step"] >= facts["step"] and not facts["left_out"]:
            console.say("That model has already trained on these samples.")
    for sample in facts["samples"]:
        loss = f", loss {sample['loss']:.3f}" if "loss" in sample else ""
        console.say(f"\nsample {sample['row']}: {sample['source']}, from token {sample['first_token']:,}{loss}", "bold")
        is_chat = "conversations" in sample
        console.say(shown_conversations(sample["conversations"], sample["pairs"]) if is_chat else sample["text"])


def show_steps_with_text(path: Path, args: argparse.Namespace) -> None:
    traced = TracedRun.at(path)
    with packing_progress(allow=(), on_stderr=True) as progress:
        facts = find_text(traced, args.find, progress)
    if args.json:
        options.print_json(facts)
        return
    so_far = f"from step {facts['from_step']:,} to {facts['up_to_step']:,}"
    if steps := facts["steps"]:
        console.say(f"{counted(len(steps), 'step')} trained on that text, {so_far}: {_listed(steps)}")
    elif facts["in_the_data"]:
        console.say(f"That text is in the training data, but no step has trained on it, {so_far}.")
    else:
        console.say("That text is not in the training split, with that very spelling and spacing.")
    if facts["left_out_steps"]:
        console.say(f"These steps had it too, and were left out: {_listed(facts['left_out_steps'])}")


def _listed(steps: list[int]) -> str:
    more = f" and {len(steps) - _STEPS_LISTED:,} more, which --json lists" if len(steps) > _STEPS_LISTED else ""
    return ", ".join(map(str, steps[:_STEPS_LISTED])) + more
