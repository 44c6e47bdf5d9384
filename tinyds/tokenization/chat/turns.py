"""Reads one turn of a conversation into the message that `transformers`' templates take."""

import json
from collections.abc import Mapping
from typing import Any

from tinyds.tokenization.chat.cells import (
    BrokenConversation,
    first_of,
    holds_objects,
    is_blank,
    is_missing,
    list_in,
    parsed,
    truth_of,
    without_blanks,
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
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text")


class JsonText(str):
    """The text of a tool's result that was given as an object. Some templates want the object back."""


def is_answer(message: Message) -> bool:
    """Whether a message is trained on."""
    return message["role"] == "assistant" and not is_flagged_out(message)


def is_flagged_out(fields: Mapping[str, Any]) -> bool:
    """Whether a turn or a record says that it is not to be trained on."""
    for flag, meaning_yes in TRAINING_FLAGS.items():
        truth = truth_of(fields.get(flag))
        may_be_a_category = flag == "label" and str(fields.get(flag)).strip().lower() != "false"  # such as 0, or "no"
        if truth is not None and truth != meaning_yes and not may_be_a_category:
            return True
    return False


def reasoning_key_of(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if not is_blank(message.get(key))), None)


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
    messages: list[Message] = []
    for number, turn in enumerate(map(parsed, turns), 1):
        message = _message(f'turn {number} of "{column}"', turn)
        is_only_a_call = str(turn.get("role") or turn.get("from")).strip().lower() in _CALLING_ROLES
        if is_only_a_call and messages and is_answer(messages[-1]) and is_answer(message) and not message["content"]:
            # The model writes its words and all its calls in one turn, and stops only then.
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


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
        calls, content = _call_and_reasoning(place, content)
    if calls:
        message["tool_calls"] = _calls(place, calls)
    elif not first_of(_CONTENT_KEYS, turn):
        raise BrokenConversation(f'{place} has no "content" or "value"')

    if role == "tool" and isinstance(content, dict | list) and not _holds_text_parts(content):
        content = JsonText(json.dumps(content, ensure_ascii=False, default=str))
    if holds_objects(content) and (thoughts := [part for part in content if part.get("type") in REASONING_KEYS]):
        message[REASONING_KEYS[0]] = "".join(_text_of_part(place, part) for part in thoughts)
        content = [part for part in content if part not in thoughts]
    return message | {"role": role, "content": text_in(place, content)}


def text_in(place: str, value: Any) -> str:
    """A message's text. It may come as a number, or in parts such as [{"type": "text", "text": "Hi"}]."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if _holds_text_parts(value):
        return "".join(_text_of_part(place, part) for part in value)
    raise BrokenConversation(f"{place} holds something other than text")


def _holds_text_parts(value: Any) -> bool:
    return holds_objects(value) and all(part.get("type") in _TEXT_PARTS or part.keys() == {"text"} for part in value)


def _text_of_part(place: str, part: dict[str, Any]) -> str:
    if is_flagged_out(part):
        raise BrokenConversation(f"a part of {place} is flagged as not to be trained on, and only a whole turn can be")
    for key in (*_CONTENT_KEYS, *REASONING_KEYS):
        if isinstance(part.get(key), str):
            return part[key]
    raise BrokenConversation(f"{place} holds something other than text")


def _call_and_reasoning(place: str, content: Any) -> tuple[Any, str]:
    """Divide the content of a turn that is only a call. Reasoning may come before that."""
    if is_blank(content):
        raise BrokenConversation(f"the call in {place} is empty")
    if not isinstance(content, str) or not content.lstrip().startswith("<think>"):
        return content, ""
    reasoning, closing, call = content.partition("</think>")
    return call, reasoning + closing


def _calls(place: str, value: Any) -> list[Any]:
    calls = parsed(value)
    if not isinstance(calls, list | dict):
        raise BrokenConversation(f"the call in {place} is not JSON with a name and arguments")
    return [_call(place, parsed(call)) for call in _as_list(calls)]


def _call(place: str, call: Any) -> Any:
    """Give a call the form {"type": "function", "function": {"name": ..., "arguments": ...}}, if it has a name."""
    if not isinstance(call, dict):
        return call
    function = without_blanks(function_of(call) or call)
    if "name" not in function:
        return call
    key = first_of(_ARGUMENT_KEYS, function)
    if key is None and (unread := function.keys() - {"name", "id", "type", "index"}):
        raise BrokenConversation(f'the call in {place} has "{min(map(str, unread))}", and no "arguments"')
    others = {name: value for name, value in without_blanks(call).items() if name not in ("name", key)}
    return others | {
        "type": "function",
        "function": {"name": function["name"], "arguments": function.get(key or "", {})},
    }


def tools_in(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.strip() in ("null", "None"):
        return None
    return [_tool(_without_nulls(parsed(tool))) for tool in list_in("tools", _as_list(parsed(value)))] or None


def _tool(tool: Any) -> Any:
    """Give a bare description the form {"type": "function", "function": ...}."""
    if not isinstance(tool, dict) or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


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
