"""Shows what `tinyds inspect` found."""

import itertools
from pathlib import Path
from typing import Any

from tinyds.core import console, formatting
from tinyds.core.formatting import shown
from tinyds.preprocess.display import removed_and_allowed, why_removed
from tinyds.tokenization.chat.marks import SCORED_MARKS, SIDES, Stretch, with_scored_text_marked

Facts = dict[str, Any]
_MOST_SIDE_BY_SIDE = 3
END_OF_DOCUMENT = "\n<< end of document >>\n"
END_OF_CONVERSATION = "\n<< end of conversation >>\n"


def show(found: list[Facts]) -> None:
    """Print each thing's facts. A few runs go side by side, and more are left to the table that the caller adds."""
    runs = [each for each in found if each["kind"] == "run"]
    are_compared = len(runs) > 1
    singly = [each for each in found if not (are_compared and each["kind"] == "run")]
    printers = {"data": _data, "checkpoint": _checkpoint, "model": _checkpoint, "run": _run}
    for number, each in enumerate(singly):
        printers[each["kind"]](each)
        if are_compared or number < len(singly) - 1:
            console.say()
    if are_compared and len(runs) <= _MOST_SIDE_BY_SIDE:
        _compare(runs)
        console.say()


def _data(data: Facts) -> None:
    console.show_facts(
        [
            ("data", f"{data['path']}, in blocks of {data['block_size']:,} {data['dtype']} tokens"),
            ("vocabulary", f"{data['vocab_size']:,}, with EOS {data['eos_id']} and BOS {shown(data['bos_id'])}"),
            *removed_and_allowed(data["removed"], data["allowed"]),
            ("checksums", _verdict(data)),
        ]
    )
    console.say()
    counts = ["documents", "tokens", "blocks", "bytes", "shards"]
    if data["chat"]:
        counts += ["scored_tokens", "padding"]
    rows = [(name, *(f"{split[count]:,}" for count in counts)) for name, split in data["splits"].items()]
    headings = ["pairs" if data["pairs"] else "documents", *(count.replace("_", " ") for count in counts[1:])]
    console.show_table(("split", *headings), rows)
    for reason, examples in data["removed_examples"].items():
        console.say(f"\nthe first documents that were removed {why_removed(reason)}", style="bold")
        for example in examples:
            console.say(f"{example['place']} {example['detail']}".rstrip())
            console.say("  | " + example["text"].replace("\n", "\\n"))
    for number, parts in enumerate(data["decoded_blocks"]):
        if data["chat"]:
            console.say(f"\nblock {number}, with its scored tokens between {' and '.join(SCORED_MARKS)}", style="bold")
            console.say(shown_conversations(parts, data["pairs"]))
        else:
            console.say(f"\nblock {number}", style="bold")
            console.say(END_OF_DOCUMENT.join(parts))


def shown_conversations(conversations: list[list[Stretch]], are_pairs: bool) -> str:
    texts = [with_scored_text_marked(each).rstrip("\n") for each in conversations]
    if are_pairs:
        return "\n".join(f"<< {side} >>\n{text}" for side, text in zip(itertools.cycle(SIDES), texts))
    return END_OF_CONVERSATION.join(texts)


def _checkpoint(checkpoint: Facts) -> None:
    progress = _results(checkpoint) if "step" in checkpoint else []
    console.show_facts([(checkpoint["kind"], checkpoint["path"]), *progress, ("checksums", _verdict(checkpoint))])


def _run(run: Facts) -> None:
    spikes = ", ".join(f"{spike['loss']:.2f} at step {spike['steps'][0]}" for spike in run["spikes"])
    console.show_facts([("run", run["path"]), *_results(run), *([("loss spikes", spikes)] if spikes else [])])
    rows = [(Path(each["path"]).name, _loss(each.get("eval_loss")), _verdict(each)) for each in run["checkpoints"]]
    if run["final"]:
        rows.append(("final", "-", _verdict(run["final"])))
    rows += [(Path(path).name, "-", "set aside") for path in run["set_aside"]]
    console.say()
    console.show_table(("checkpoint", "validation loss", "state"), rows)


def _compare(runs: list[Facts]) -> None:
    """Print one table, with a column for each run: the settings that differ, and then the results."""
    keys = dict.fromkeys(key for run in runs for key in run["settings"] if key != "training.output_dir")
    settings = [(key, *(shown(run["settings"].get(key)) for run in runs)) for key in keys]
    differing = [row for row in settings if len(set(row[1:])) > 1]
    results_by_run = [dict(_results(run)) for run in runs]
    results = [(label, *(each[label] for each in results_by_run)) for label in results_by_run[0]]
    header = ("", *(run["path"] for run in runs))
    blank_row = [""] * len(header)
    console.show_table(header, [*differing, blank_row, *results])


def _results(facts: Facts) -> list[tuple[str, str]]:
    progress = f"step {facts['step']:,} of {facts['steps'] or 0:,}"
    if facts.get("finished"):
        progress += ", finished"
    if facts.get("diverged_at"):
        progress += f", DIVERGED at step {facts['diverged_at']:,}"
    results = [
        ("progress", progress),
        ("training time", formatting.duration(facts["train_seconds"] or 0)),
        ("training loss", _loss(facts["train_loss"])),
        ("validation loss", _loss(facts["eval_loss"])),
    ]
    if facts["kind"] == "run":
        best = f"{_loss(facts['best_eval_loss'])} at step {facts['best_step']:,}" if facts["best_step"] else "-"
        results += [("best validation", best), ("tokens/s", f"{facts['tokens_per_second'] or 0:,.0f}")]
    return results


def _loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


def _verdict(facts: Facts) -> str:
    return f"DAMAGED: {'; '.join(facts['damage'])}" if facts["damage"] else "verified"
