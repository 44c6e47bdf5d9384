"""Finds the conversation in a record, in any of the usual layouts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tinyds.tokenization.chat.cells import (
    BrokenConversation,
    first_of,
    list_in,
    parsed,
    truth_of,
    without_blanks,
)
from tinyds.tokenization.chat.labelled import TOKEN_COLUMNS
from tinyds.tokenization.chat.turns import (
    TRAINING_FLAGS,
    Message,
    drop_undeclared_nulls,
    holds_turns,
    is_answer,
    messages_in,
    text_in,
    tools_in,
    unscored,
)

TURN_COLUMNS = ("messages", "conversations", "conversation")
QUESTION_COLUMNS = ("instruction", "prompt", "question", "query", "input")
_ANSWER_COLUMNS = ("output", "completion", "response", "answer")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "functions")
_OPTION_COLUMNS = ("enable_thinking", "reasoning_effort", "documents")  # which are options of the template
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")

LEADING_COLUMNS = (*TURN_COLUMNS, *QUESTION_COLUMNS, "input_ids")  # each layout has one of these
# These go with any layout of messages.
SHARED_COLUMNS = (
    *(*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, *_OPTION_COLUMNS, *_MEDIA_COLUMNS, *TRAINING_FLAGS),
    "chat_template_kwargs",
)
COLUMNS = (*LEADING_COLUMNS, *_ANSWER_COLUMNS, *TOKEN_COLUMNS, *SHARED_COLUMNS, "context", "history")
LAYOUTS = "messages, conversations, instruction and output, prompt and completion, or input_ids and labels"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}  # the template's own, such as enable_thinking


def conversation_in(record: Mapping[str, Any]) -> Conversation:
    """Read a record whose keys are from COLUMNS."""
    filled = without_blanks(record)
    if first_of(TURN_COLUMNS, filled):
        messages = prompt_in(filled)
        if messages and messages[-1]["role"] != "assistant":
            messages += _answer_in(filled)
    elif first_of(_ANSWER_COLUMNS, record) and first_of(QUESTION_COLUMNS, record):
        messages = prompt_in(filled) + _answer_in(filled)
    else:
        raise BrokenConversation(f"no conversation in it. It needs {LAYOUTS}")
    return with_shared_columns(messages, filled)


def has_answer(messages: list[Message]) -> bool:
    return any(is_answer(message) and (message["content"].strip() or "tool_calls" in message) for message in messages)


def prompt_in(filled: Mapping[str, Any]) -> list[Message]:
    """The messages that come before any column with an answer."""
    if turns := first_of(TURN_COLUMNS, filled):
        return messages_in(turns, filled[turns])
    if holds_turns(filled.get("prompt")):  # as in trl, the answers in a prompt are only read
        return _history_in(filled) + unscored(messages_in("prompt", filled["prompt"]))
    parts = [name for name in (*QUESTION_COLUMNS, "context") if name in filled]
    if "instruction" in parts and "prompt" in parts:  # which is then the same exchange, formatted for some model
        parts.remove("prompt")
    if not parts:
        raise BrokenConversation("its instruction or prompt is empty")
    question = "\n\n".join(text_in(name, filled[name]) for name in parts)
    return [*_history_in(filled), {"role": "user", "content": question}]


def with_shared_columns(messages: list[Message], filled: Mapping[str, Any]) -> Conversation:
    """Add a record's system message, tools and options."""
    for column in _MEDIA_COLUMNS:
        if column in filled and parsed(filled[column]) not in ([], {}):
            raise BrokenConversation(f'it has "{column}", and only text can be trained on')
    system = first_of(_SYSTEM_COLUMNS, filled)
    if system and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": text_in(system, filled[system])}, *messages]

    options = _options_in(filled)
    among_the_options = options.pop("tools", [])
    tools = tools_in(next((filled[name] for name in _TOOL_COLUMNS if name in filled), among_the_options))
    drop_undeclared_nulls(messages, tools or [])
    return Conversation(messages, tools, options)


def _options_in(filled: Mapping[str, Any]) -> dict[str, Any]:
    stated = parsed(filled.get("chat_template_kwargs", {}))
    if not isinstance(stated, dict):
        raise BrokenConversation('"chat_template_kwargs" is not an object, or the JSON of one')
    options = {name: parsed(filled[name]) for name in _OPTION_COLUMNS if name in filled} | without_blanks(stated)
    if (thinks := truth_of(options.get("enable_thinking"))) is not None:  # templates ask whether it `is false`
        options["enable_thinking"] = thinks
    return {str(name): value for name, value in options.items() if value != []}


def _history_in(filled: Mapping[str, Any]) -> list[Message]:
    messages: list[Message] = []
    for pair in list_in("history", filled.get("history", [])):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BrokenConversation('"history" is not a list of [question, answer] pairs')
        messages.append({"role": "user", "content": text_in("history", pair[0])})
        messages.append({"role": "assistant", "content": text_in("history", pair[1])})
    return messages


def _answer_in(filled: Mapping[str, Any]) -> list[Message]:
    column = first_of(_ANSWER_COLUMNS, filled)
    if column is None:
        return []
    follows_turns = bool(first_of(TURN_COLUMNS, filled)) or holds_turns(filled.get("prompt"))
    return answer_in(column, filled[column], follows_turns)


def answer_in(column: str, value: Any, follows_turns: bool) -> list[Message]:
    """An answer, as text or as turns. After a prompt of text, JSON in a text is what the model is to write."""
    if (follows_turns or not isinstance(value, str)) and holds_turns(value):
        return messages_in(column, value)
    return [{"role": "assistant", "content": text_in(column, value)}]
