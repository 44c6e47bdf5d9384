"""Reads evaluation tasks: multiple choice, last-word prediction and minimal pairs."""

import enum
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.core.errors import UserError, did_you_mean, first_line
from tinyds.data.hub_tasks import HUB_TASKS, hub_rows
from tinyds.storage.urls import local_path

LARGEST_ITEM = 1_000_000


class TaskForm(enum.Enum):
    """The forms of task, each with the fields of its items."""

    CHOICES = ("query", "choices", "gold")
    LAST_WORD = ("context", "continuation")
    PAIRS = ("sentence_good", "sentence_bad")


@dataclass(frozen=True)
class TaskItem:
    context: str
    answers: tuple[str, ...]  # each follows the context after a space
    gold: int  # which of them is right
    place: str  # its file and line, for messages


@dataclass(frozen=True)
class Task:
    name: str
    form: TaskForm
    items: tuple[TaskItem, ...]


def read_tasks(sources: Sequence[str]) -> list[Task]:
    """Read each file or Hub task. Raises UserError for the first mistake, with its file and line."""
    tasks: dict[str, Task] = {}
    for source in dict.fromkeys(sources):
        task = _read_task(source)
        if task.name in tasks:
            raise UserError(f"two tasks would be reported as {task.name}, the second from {source}. Rename one file.")
        tasks[task.name] = task
    return list(tasks.values())


def _read_task(source: str) -> Task:
    path = local_path(source)
    is_from_hub = source in HUB_TASKS and not path.is_file()
    if is_from_hub:
        rows = [(f"{source}, row {number:,}", row) for number, row in enumerate(hub_rows(source), 1)]
    elif path.is_dir():
        raise UserError(f"{source} is a folder, and a task is one file. Give the files in it.")
    elif path.exists():
        rows = list(_file_rows(path))
    else:
        hint = " Write several as [A, B]." if "," in source else did_you_mean(source, HUB_TASKS)
        raise UserError(f"{source} is neither a task file nor a task's name ({', '.join(HUB_TASKS)}).{hint}")
    if not rows:
        raise UserError(f"{source} holds no items. A task file has one JSON object on each line.")
    form = _form_of(*rows[0])
    items = []
    for place, row in rows:
        items.append(_item(form, place, row))
        if sum(len(items[-1].context) + len(answer) for answer in items[-1].answers) > LARGEST_ITEM:
            raise _too_large(place)
        if not is_from_hub and not all(items[-1].answers):  # a published task is scored as it stands
            raise UserError(f"{place}: an answer is empty. Fill it in, or remove the item.")
    return Task(path.stem, form, tuple(items))


def _file_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its place there."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(LARGEST_ITEM + 1), b""), 1):
            place = f"{path}, line {number:,}"
            if len(line) > LARGEST_ITEM:
                raise _too_large(place)
            try:
                text = line.decode("utf-8-sig")
                if not text.strip():
                    continue
                row = json.loads(text)
            except UnicodeDecodeError as error:
                raise UserError(f"{place}: not UTF-8 text. Save the file as plain JSON Lines, in UTF-8.") from error
            except (ValueError, RecursionError) as error:
                reason = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
                raise UserError(f"{place}: not valid JSON ({reason}). Write one JSON object on each line.") from error
            if not isinstance(row, dict):
                raise UserError(f"{place}: not a JSON object. Write one object on each line.")
            yield place, row


def _too_large(place: str) -> UserError:
    return UserError(
        f"{place}: an item may have 1 MB of text, with its context counted once for each answer. Shorten it, and write "
        "one item on each line."
    )


def _form_of(place: str, row: dict[str, Any]) -> TaskForm:
    """The form whose fields the row has, or else has the largest part of."""
    form = max(TaskForm, key=lambda form: len(row.keys() & set(form.value)) / len(form.value))
    if row.keys().isdisjoint(form.value):
        forms = "; or ".join(", ".join(form.value) for form in TaskForm)
        raise UserError(f"{place}: not a task's item (found: {', '.join(row) or 'no fields'}). It needs {forms}.")
    return form


def _item(form: TaskForm, place: str, row: dict[str, Any]) -> TaskItem:
    for field in form.value:
        if field not in row:
            raise UserError(
                f'{place}: no "{field}" field (found: {", ".join(row) or "none"}). Each item of this task needs '
                f"{', '.join(form.value)}."
            )
    if form is TaskForm.PAIRS:
        return TaskItem("", tuple(_text(place, f'"{field}"', row[field]) for field in form.value), 0, place)
    if form is TaskForm.LAST_WORD:
        context = _text(place, '"context"', row["context"])
        word = _text(place, '"continuation"', row["continuation"])
        # The space between the two may already be written on either side.
        if word.startswith(" "):
            return TaskItem(context, (word[1:],), 0, place)
        return TaskItem(context.removesuffix(" "), (word,), 0, place)

    choices, gold = row["choices"], row["gold"]
    if not isinstance(choices, list) or len(choices) < 2:
        raise UserError(f'{place}: "choices" must be a list of two or more strings.')
    if type(gold) is not int or not 0 <= gold < len(choices):
        raise UserError(
            f'{place}: "gold" is {json.dumps(gold)}, but must be the number of the right choice, from 0 to '
            f"{len(choices) - 1}."
        )
    answers = tuple(_text(place, f"choice {number}", choice) for number, choice in enumerate(choices))
    return TaskItem(_text(place, '"query"', row["query"]), answers, gold, place)


def _text(place: str, what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"{place}: {what} must be a string, not {json.dumps(value)[:40]}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place}: {what} holds half of a surrogate pair, which is not text. Remove it.") from error
    return value
