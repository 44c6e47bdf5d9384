"""Reads one turn of a conversation into the message that `transformers`' templates take."""

import json
from collections.abc import Mapping
from typing import Any

from tinyds.tokenization.chat.cells import (
    BrokenConversation,
    first_of,
    holds_objects,
    is_missing,
    list_in,
    parsed,
    truth_of,
)

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
# The flags that say whether a turn, or a whole record, is trained on. Each has the value that means that it is.
TRAINING_FLAGS = {
    **dict.fromkeys(["weight", "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable"], True),
    **dict.fromkeys(["label", "kto_tag", "desirable", "sample_weight", "loss_weight", "loss_scale"], True),
    "masked": False,
}
_CONTENT_KEYS = ("content", "value", "text")
_CALLING_ROLES = ("function_call", "tool_call")  # whose content is the call
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model", *_CALLING_ROLES], "assistant"),
    **dict.fromkeys(["observation", "function", "tool_response", "function_response"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_answer(message: Message) -> bool:
    """Whether a message is trained on."""
    return message["role"] == "assistant" and not is_flagged_out(message)


def is_flagged_out(fields: Mapping[str, Any]) -> bool:
    """Whether a turn or a record says that it is not to be trained on. A number under "label" may be a category."""
    for flag, meaning_yes in TRAINING_FLAGS.items():
        is_a_flag = flag in fields and (flag != "label" or str(fields[flag]).strip().isalpha())
        if is_a_flag and truth_of(fields[flag]) is (not meaning_yes):
            return True
    return False


def unscored(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if is_answer(message) else message for message in messages]


def holds_turns(value: Any) -> bool:
    """Whether a value is a turn or a list of them, or the text that a CSV file makes of those."""
    turns = _as_list(parsed(value))
    return holds_objects(turns) and bool(turns) and all("role" in turn or "from" in turn for turn in turns)


def messages_in(column: str, value: Any) -> list[Message]:
    turns = parsed(value)
    is_one_turn = isinstance(turns, dict) and isinstance(turns.get("role") or turns.get("from"), str)
    turns = [turns] if is_one_turn else list_in(column, turns)
    return [_message(f'turn {number} of "{column}"', parsed(turn)) for number, turn in enumerate(turns, 1)]


def _message(place: str, turn: Any) -> Message:
    """Read one turn. Its other keys are kept for the template."""
    if not isinstance(turn, dict):
        raise BrokenConversation(f"{place} is a {type(turn).__name__}, not an object with a role and a content")
    message = {key: value for key, value in turn.items() if not is_missing(value) and value != []}
    role_key = first_of(("role", "from"), message)
    if role_key is None:
        raise BrokenConversation(f'{place} has no "role" or "from"')
    spelt = str(message.pop(role_key)).strip()
    role = _ROLES.get(spelt.lower())
    if role is None:
        raise BrokenConversation(f'{place} has the role "{spelt[:60]}", which is not system, user, assistant or tool')

    content_key = first_of(_CONTENT_KEYS, message)
    content: Any = message.pop(content_key) if content_key else ""
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelt.lower() in _CALLING_ROLES and not calls:
        calls, content = content, ""
    if calls:
        message["tool_calls"] = _calls(place, calls)
    elif not first_of(_CONTENT_KEYS, turn):
        raise BrokenConversation(f'{place} has no "content" or "value"')

    if role == "tool" and isinstance(content, dict | list) and not _holds_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if _holds_parts(content) and (thoughts := [part for part in content if part.get("type") in REASONING_KEYS]):
        message[REASONING_KEYS[0]] = "".join(_text_of_part(place, part) for part in thoughts)
        content = [part for part in content if part not in thoughts]
    return message | {"role": role, "content": text_in(place, content)}


def text_in(place: str, value: Any) -> str:
    """A message's text. It may come as a number, or in parts such as [{"type": "text", "text": "Hi"}]."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if _holds_parts(value) and all(part.get("type", "text") in _TEXT_PARTS for part in value):
        return "".join(_text_of_part(place, part) for part in value)
    raise BrokenConversation(f"{place} holds something other than text")


def _holds_parts(value: Any) -> bool:
    return holds_objects(value) and all("type" in part or part.keys() == {"text"} for part in value)


def _text_of_part(place: str, part: dict[str, Any]) -> str:
    for key in (*_CONTENT_KEYS, *REASONING_KEYS):
        if isinstance(part.get(key), str):
            return part[key]
    raise BrokenConversation(f"{place} holds something other than text")


def _calls(place: str, value: Any) -> list[Any]:
    calls = parsed(value)
    if not isinstance(calls, list | dict):
        raise BrokenConversation(f"the call in {place} is not JSON with a name and arguments")
    return [_under_function(parsed(call), ("name", "arguments")) for call in _as_list(calls)]


def tools_in(value: Any) -> list[Any] | None:
    tools = [_without_nulls(parsed(tool)) for tool in list_in("tools", _as_list(parsed(value)))]
    return [_under_function(tool, keys=None) for tool in tools] or None


def _under_function(item: Any, keys: tuple[str, ...] | None) -> Any:
    """Give a bare call or tool the form {"type": "function", "function": ...}. `keys` go inside, or else all do."""
    if not isinstance(item, dict):
        return item
    if "function" in item:
        return item if "type" in item else {"type": "function"} | item
    if "name" not in item:
        return item
    inside = {key: value for key, value in item.items() if key != "type" and key in (keys or item)}
    outside = {key: value for key, value in item.items() if key not in inside}
    return {"type": "function"} | outside | {"function": inside}


def _without_nulls(schema: Any) -> Any:
    """A file that has been through a table has a null for each key of the other rows' tools."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    return {key: _without_nulls(value) for key, value in kept.items()}


def drop_undeclared_nulls(messages: list[Message], tools: list[Any]) -> None:
    """Likewise for the calls' arguments. A null that the tool has a parameter for is meant, and stays."""
    declared = {}
    for tool in map(function_of, tools):
        parameters = tool.get("parameters")
        if isinstance(parameters, dict):
            declared[str(tool.get("name"))] = parameters.get("properties") or parameters
    for message in messages:
        for call in map(function_of, message.get("tool_calls", ())):
            arguments, names = call.get("arguments"), declared.get(str(call.get("name")))
            if isinstance(arguments, dict) and isinstance(names, dict):
                call["arguments"] = {key: each for key, each in arguments.items() if each is not None or key in names}


def function_of(item: Any) -> dict[str, Any]:
    """The part of a call or a tool that has its name. It is empty for one in a form of the template's own."""
    function = item.get("function") if isinstance(item, dict) else None
    return function if isinstance(function, dict) else {}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value
