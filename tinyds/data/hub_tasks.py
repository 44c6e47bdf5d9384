"""The tasks that have a name: where each is on the Hub, and how its rows become items. The prompts are lm-eval's."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tinyds.core.errors import UserError, first_line

Row = dict[str, Any]


class HubTask(NamedTuple):
    repository: str
    config: str | None
    split: str  # one whose answers are public
    convert: Callable[[Row], Row]  # to the fields of a task file


def _hellaswag(row: Row) -> Row:
    query = f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"
    choices = [_without_wikihow_markup(ending) for ending in row["endings"]]
    return {"query": _without_wikihow_markup(query), "choices": choices, "gold": int(row["label"])}


def _without_wikihow_markup(text: str) -> str:
    with_sentences = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[.*?\]", "", with_sentences).replace("  ", " ")


def _piqa(row: Row) -> Row:
    return {"query": _question(row["goal"]), "choices": [row["sol1"], row["sol2"]], "gold": row["label"]}


def _arc(row: Row) -> Row:
    gold = row["choices"]["label"].index(row["answerKey"])
    return {"query": _question(row["question"]), "choices": row["choices"]["text"], "gold": gold}


def _question(text: str) -> str:
    return f"Question: {text}\nAnswer:"


def _lambada(row: Row) -> Row:
    context, _, word = row["text"].rpartition(" ")
    return {"context": context, "continuation": f" {word}"}


_LAMBADA = HubTask("EleutherAI/lambada_openai", "default", "test", _lambada)
HUB_TASKS = {
    "hellaswag": HubTask("Rowan/hellaswag", None, "validation", _hellaswag),
    "piqa": HubTask("baber/piqa", None, "validation", _piqa),
    "arc_easy": HubTask("allenai/ai2_arc", "ARC-Easy", "test", _arc),
    "lambada_openai": _LAMBADA,
    "lambada": _LAMBADA,
}


def hub_rows(name: str) -> list[Row]:
    """Fetch a task, and return its items as a task file would hold them. `datasets` caches the download."""
    import datasets

    task = HUB_TASKS[name]
    try:
        rows = datasets.load_dataset(task.repository, task.config, split=task.split)
    except Exception as error:  # `datasets` passes on whatever its file systems and parsers raise
        raise UserError(
            f"cannot fetch the task {name} from {task.repository} on the Hub ({first_line(error)}). Check the "
            "network, or give a task file."
        ) from error
    try:
        return [task.convert(row) for row in rows]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{task.repository} no longer has the layout that tinyds knows ({error!r}). Give {name} as a task file."
        ) from error
