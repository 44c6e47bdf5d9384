"""Finds the conversation in a record, in any of the usual layouts."""

import ast
import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Message = dict[str, Any]

TURN_COLUMNS = ("messages", "conversations", "conversation")
_QUESTION_COLUMNS = ("instruction", "prompt", "question", "input")
_ANSWER_COLUMNS = ("output", "completion", "response", "answer")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask")
LEADING_COLUMNS = (*TURN_COLUMNS, *_QUESTION_COLUMNS, "input_ids")  # each layout has one of these
SHARED_COLUMNS = (*_SYSTEM_COLUMNS, "tools")  # which go with any layout of messages
COLUMNS = (*LEADING_COLUMNS, *_ANSWER_COLUMNS, *_TOKEN_COLUMNS, *SHARED_COLUMNS, "context", "history")
LAYOUTS = "messages, conversations, instruction and output, prompt and completion, or input_ids and labels"

CALL_KEYS = ("tool_calls", "function_call")  # of a message in which the assistant calls a tool
_CONTENT_KEYS = ("content", "value", "text")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"], "assistant"),
    "observation": "tool",
}
_IGNORED_LABEL = -100
MAX_LITERAL_CHARACTERS = 500_000  # Python's parser needs several hundred bytes for each
MAX_CELL_CHARACTERS = 16_000_000


class BrokenConversation(Exception):
    """What is wrong with one conversation. Whoever catches it knows the file and the line."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class LabelledIds(NamedTuple):
    """A conversation that was tokenized elsewhere."""

    ids: np.ndarray
    is_scored: np.ndarray


def conversation_in(record: Mapping[str, Any]) -> Conversation | LabelledIds:
    """Read a record whose keys are from COLUMNS. A table gives a null for each column of another row's layout."""
    filled = {name: value for name, value in record.items() if not _is_blank(value)}
    if turns := _first_of(TURN_COLUMNS, filled):
        messages = messages_in(turns, filled[turns])
        if messages and messages[-1]["role"] != "assistant":
            messages += _answer_in(filled)
    elif "input_ids" in filled and "labels" in filled:
        return _labelled_ids(filled)
    elif _first_of(_ANSWER_COLUMNS, record) and _first_of(_QUESTION_COLUMNS, record):
        messages = _history_in(filled) + _exchange_in(filled)
    else:
        raise BrokenConversation(f"no conversation in it. It needs {LAYOUTS}")
    system = _first_of(_SYSTEM_COLUMNS, filled)
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": _text(system, filled[system])})
    return Conversation(messages, _listed("tools", filled["tools"]) if "tools" in filled else None)


def has_answer(messages: list[Message]) -> bool:
    return any(is_answer(message) and (message["content"].strip() or calls_a_tool(message)) for message in messages)


def calls_a_tool(message: Message) -> bool:
    return any(message.get(key) for key in CALL_KEYS)


def is_answer(message: Message) -> bool:
    """Whether a message is trained on. A weight of 0 leaves one of the assistant's out."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _history_in(filled: Mapping[str, Any]) -> list[Message]:
    messages: list[Message] = []
    for pair in _listed("history", filled.get("history", [])):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BrokenConversation('"history" is not a list of [question, answer] pairs')
        messages.append({"role": "user", "content": _text("history", pair[0])})
        messages.append({"role": "assistant", "content": _text("history", pair[1])})
    return messages


def _exchange_in(filled: Mapping[str, Any]) -> list[Message]:
    """One question and its answer. A prompt may also be a list of turns, and then so may its completion."""
    if _holds_turns(filled.get("prompt")):
        messages = messages_in("prompt", filled["prompt"])
        answer = _first_of(_ANSWER_COLUMNS, filled)
        if answer and _holds_turns(filled[answer]):
            return messages + messages_in(answer, filled[answer])
        return messages + _answer_in(filled)
    parts = [name for name in (*_QUESTION_COLUMNS, "context") if name in filled]
    if "instruction" in parts and "prompt" in parts:  # which is then the same exchange, formatted for some model
        parts.remove("prompt")
    if not parts:
        raise BrokenConversation("its instruction or prompt is empty")
    question = "\n\n".join(_text(name, filled[name]) for name in parts)
    return [{"role": "user", "content": question}, *_answer_in(filled)]


def _answer_in(filled: Mapping[str, Any]) -> list[Message]:
    column = _first_of(_ANSWER_COLUMNS, filled)
    if column is None:
        return []
    if isinstance(filled[column], list) and _holds_turns(filled[column]):
        return messages_in(column, filled[column])
    return [{"role": "assistant", "content": _text(column, filled[column])}]


def _holds_turns(value: Any) -> bool:
    """Whether a value is a list of turns, or the text that a CSV file makes of one."""
    if isinstance(value, str) and value.startswith("[{"):
        value = _parsed(value)
    return _holds_objects(value) and bool(value) and all("role" in item or "from" in item for item in value)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def messages_in(column: str, value: Any) -> list[Message]:
    turns = _listed(column, value)
    return [_message(f'turn {number} of "{column}"', turn) for number, turn in enumerate(turns, 1)]


def _message(place: str, turn: Any) -> Message:
    """Read one turn. Its other keys, such as tool_calls, are kept for the template."""
    if not isinstance(turn, dict):
        raise BrokenConversation(f"{place} is a {type(turn).__name__}, not an object with a role and a content")
    message = {key: value for key, value in turn.items() if not _is_missing(value) and value != []}
    role_key = _first_of(("role", "from"), message)
    if role_key is None:
        raise BrokenConversation(f'{place} has no "role" or "from"')
    spelt = str(message.pop(role_key))
    role = _ROLES.get(spelt.strip().lower())
    if role is None:
        raise BrokenConversation(f'{place} has the role "{spelt[:60]}", which is not system, user, assistant or tool')
    if not (_first_of(_CONTENT_KEYS, turn) or calls_a_tool(message)):
        raise BrokenConversation(f'{place} has no "content" or "value"')
    content_key = _first_of(_CONTENT_KEYS, message)
    content = message.pop(content_key) if content_key else ""
    return message | {"role": role, "content": _text(place, content)}


def _text(place: str, value: Any) -> str:
    """A message's text. It may come as a number, or in parts such as [{"type": "text", "text": "Hi"}]."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if _holds_objects(value) and all(isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    raise BrokenConversation(f"{place} holds something other than text")


def _labelled_ids(filled: Mapping[str, Any]) -> LabelledIds:
    rows = {name: _integers(name, filled[name]) for name in _TOKEN_COLUMNS if name in filled}
    if len({len(row) for row in rows.values()}) > 1:
        raise BrokenConversation(f"its {' and '.join(rows)} differ in length")
    ids, labels = rows["input_ids"], rows["labels"]
    if "attention_mask" in rows:
        is_kept = rows["attention_mask"] != 0
        ids, labels = ids[is_kept], labels[is_kept]
    is_scored = labels != _IGNORED_LABEL
    if np.any(labels[is_scored] != ids[is_scored]):
        raise BrokenConversation(f"each label must be the id at its own place, not shifted, or {_IGNORED_LABEL}")
    return LabelledIds(ids, is_scored)


def _integers(column: str, value: Any) -> np.ndarray:
    items = _listed(column, value)
    if not all(isinstance(item, int) and abs(item) < 2**63 for item in items):
        raise BrokenConversation(f'"{column}" is not a list of integers')
    return np.array(items, np.int64)


def _listed(column: str, value: Any) -> list[Any]:
    """A list, however a table stored it: as JSON or Python text, or as one list for each key of its items."""
    if isinstance(value, str):
        value = _parsed(value)
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        keys, rows = list(value), zip(*value.values(), strict=False)
        value = [dict(zip(keys, row, strict=True)) for row in rows]
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list):
        raise BrokenConversation(f'"{column}" is not a list, or the JSON of one')
    return value


def _parsed(text: str) -> Any:
    """Read JSON, or a list as pandas writes it. For an array, that puts line breaks in place of the commas."""
    if len(text) > MAX_CELL_CHARACTERS:
        raise BrokenConversation(f"a cell has {len(text):,} characters, and the limit is {MAX_CELL_CHARACTERS:,}")
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > MAX_LITERAL_CHARACTERS:
        raise BrokenConversation(f"a cell of over {MAX_LITERAL_CHARACTERS:,} characters must be valid JSON, and is not")
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.replace("}\n {", "}, {"))
    return None


def _first_of(names: tuple[str, ...], fields: Mapping[str, Any]) -> str | None:
    return next((name for name in names if name in fields), None)


def _is_blank(value: Any) -> bool:
    return _is_missing(value) or (isinstance(value, str) and not value.strip())


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas marks a gap with NaN
