"""Evaluation tasks (multiple choice, schemas, last words and minimal pairs), from files or the Hub to tokens.

Task files are in llm-foundry's format, and as there, one space stands between a context and its answer. The prompts
of the tasks that have a name are lm-eval's, and passages are split into tokens as it splits them.
"""

import enum
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tinyds.core.errors import UserError, did_you_mean, first_line
from tinyds.storage.urls import local_path
from tinyds.tokenization.tokenizer import Tokenizer, prompt_ids

Row = dict[str, Any]

LARGEST_ITEM = 1_000_000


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
    return {"context": context, "continuation": word}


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


class TaskForm(enum.Enum):
    """The forms of task, each with the fields of its items."""

    CHOICES = ("query", "choices", "gold")
    LAST_WORD = ("context", "continuation")
    SCHEMA = ("context_options", "continuation", "gold")
    PAIRS = ("sentence_good", "sentence_bad")


@dataclass(frozen=True)
class TaskItem:
    contexts: tuple[str, ...]  # one for each answer. Only a schema's differ
    answers: tuple[str, ...]  # each follows its context after a space
    gold: int  # which of them is right
    place: str  # its file and line, for messages

    def stripped(self) -> "TaskItem":
        contexts, answers = (tuple(text.strip(" \t") for text in texts) for texts in (self.contexts, self.answers))
        return TaskItem(contexts, answers, self.gold, self.place)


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
        item = _item(form, place, row)
        if sum(map(len, item.contexts + item.answers)) > LARGEST_ITEM:
            raise _too_large(place)
        if not is_from_hub:  # a published task is scored as it stands
            item = item.stripped()
            if not all(item.answers):
                raise UserError(f"{place}: an answer is empty. Fill it in, or remove the item.")
        items.append(item)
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

    def text(field: str) -> str:
        return _text(place, f'"{field}"', row[field])

    if form is TaskForm.PAIRS:
        return TaskItem(("", ""), tuple(map(text, form.value)), 0, place)
    if form is TaskForm.LAST_WORD:
        return TaskItem((text("context"),), (text("continuation"),), 0, place)
    if form is TaskForm.SCHEMA:
        contexts = _options(place, "context_options", row)
        answers = (text("continuation"),) * len(contexts)
    else:
        answers = _options(place, "choices", row)
        contexts = (text("query"),) * len(answers)
    return TaskItem(contexts, answers, _gold(place, row["gold"], len(answers)), place)


def _options(place: str, field: str, row: Row) -> tuple[str, ...]:
    if not isinstance(row[field], list) or len(row[field]) < 2:
        raise UserError(f'{place}: "{field}" must be a list of two or more strings.')
    return tuple(_text(place, f"choice {number}", option) for number, option in enumerate(row[field]))


def _gold(place: str, gold: Any, options: int) -> int:
    """A file that has been through a table may have the number as "1" or 1.0."""
    spelt = str(gold).strip().removesuffix(".0")
    if spelt not in map(str, range(options)):
        raise UserError(
            f'{place}: "gold" is {json.dumps(gold)}, but must be the number of the right choice, from 0 to '
            f"{options - 1}."
        )
    return int(spelt)


def _text(place: str, what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"{place}: {what} must be a string, not {json.dumps(value)[:40]}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place}: {what} holds half of a surrogate pair, which is not text. Remove it.") from error
    return value


class Passage(NamedTuple):
    """An answer after its context. An answer that is longer than the model's context takes several passages."""

    ids: tuple[int, ...]
    scored: int  # how many ids, at the end, are the answer's
    answer: int  # its number among all the answers of the task


@dataclass(frozen=True)
class EncodedTask:
    task: Task
    passages: tuple[Passage, ...]
    answer_tokens: tuple[int, ...]  # the length of each answer, item after item
    cut_items: int  # how many items lost the start of their text, to fit the model's context


def encode_task(task: Task, tokenizer: Tokenizer, context: int | None, vocabulary: int) -> EncodedTask:
    """Encode a task for a model that takes `context` tokens at most, and knows `vocabulary` ids."""

    def encode(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    bos = prompt_ids(tokenizer, "a")[: -len(encode(["a"])[0])]
    # With no context, lm-eval starts from the BOS even if the tokenizer would not add it.
    document_start = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
    # White space at a context's end goes with the answer, since tokenizers join a space to the word after it.
    texts = list(dict.fromkeys(text.rstrip() for item in task.items for text in item.contexts))
    ids_of_contexts = dict(zip(texts, encode(texts), strict=True))
    cases = [(item, *each) for item in task.items for each in zip(item.contexts, item.answers, strict=True)]
    wholes = encode([f"{text} {answer}" for _, text, answer in cases])

    passages: list[Passage] = []
    answer_tokens: list[int] = []
    cut_items = set()
    for (item, text, answer), whole in zip(cases, wholes, strict=True):
        context_ids = ids_of_contexts[text.rstrip()]
        start = bos + context_ids if context_ids else document_start
        answer_ids = whole[len(context_ids) :]
        if whole[: len(context_ids)] != context_ids:  # a token spans the two, so the answer is encoded alone
            [answer_ids] = encode([f"{text} {answer}".removeprefix(text.rstrip())])
        ids = (*start, *answer_ids)
        if not answer_ids:
            raise UserError(f"{item.place}: the tokenizer makes no tokens of {answer!r}. Remove the item.")
        if None in start:
            raise UserError(f"{item.place}: the tokenizer has no BOS or EOS to start from. Give it an eos_token.")
        if max(ids) >= vocabulary:
            raise UserError(
                f"{item.place}: the tokenizer gives the id {max(ids):,}, and the model has only {vocabulary:,}. "
                "Put the model's own tokenizer beside it."
            )
        if context and len(ids) - 1 > context:
            cut_items.add(item.place)
        passages += _fitted(ids, len(answer_ids), len(answer_tokens), context or len(ids))
        answer_tokens.append(len(answer_ids))
    return EncodedTask(task, tuple(passages), tuple(answer_tokens), len(cut_items))


def _fitted(ids: tuple[int, ...], scored: int, answer: int, context: int) -> list[Passage]:
    """Passages of at most `context` inputs that score each of the answer's tokens once, after as much text as fits."""
    passages, end = [], len(ids)
    while scored:
        part = scored if scored <= context else max(1, context // 2)
        passages.append(Passage(ids[max(0, end - context - 1) : end], part, answer))
        end -= part
        scored -= part
    return passages
