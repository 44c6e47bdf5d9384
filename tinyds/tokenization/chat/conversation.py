"""Finds the conversation in a record, in any of the usual layouts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tinyds.tokenization.chat.cells import (
    BrokenConversation,
    first_of,
    holds_objects,
    list_in,
    parsed,
    truth_of,
    without_blanks,
)
from tinyds.tokenization.chat.labelled import TOKEN_COLUMNS
from tinyds.tokenization.chat.turns import (
    REASONING_KEYS,
    TRAINING_FLAGS,
    Message,
    drop_undeclared_nulls,
    holds_turns,
    is_answer,
    messages_in,
    reasoning_key_of,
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
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")

CHAT_ONLY_COLUMNS = (*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, "chat_template_kwargs", "enable_thinking")
LEADING_COLUMNS = (*TURN_COLUMNS, *QUESTION_COLUMNS, "input_ids")  # each layout has one of these
# These go with any layout of messages.
SHARED_COLUMNS = (
    *(*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, *_OPTION_COLUMNS, *MEDIA_COLUMNS, *TRAINING_FLAGS, *REASONING_KEYS),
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
    if messages and (column := first_of(REASONING_KEYS, filled)):
        messages[-1] = _with_reasoning(messages[-1], filled[column])
    return with_shared_columns(messages, filled)


def _with_reasoning(answer: Message, reasoning: Any) -> Message:
    """Give an answer its record's reasoning, unless it has that. A word such as "on" is a setting."""
    is_reasoning = isinstance(reasoning, str) and (" " in reasoning.strip() or not reasoning.isascii())
    if not is_reasoning or reasoning_key_of(answer) or reasoning.strip() in answer["content"]:
        return answer
    return answer | {REASONING_KEYS[0]: reasoning}


def without_a_class_label(record: dict[str, Any]) -> dict[str, Any]:
    """In a set for classification, "label" is the answer again, and does not say whether that is good."""
    label, answer = (
        str(record.get(name)).strip(" .").lower() for name in ("label", first_of(_ANSWER_COLUMNS, record) or "")
    )
    is_the_answer = label == answer or truth_of(label) is truth_of(answer) is False
    return {name: value for name, value in record.items() if name != "label"} if is_the_answer else record


def has_answer(messages: list[Message]) -> bool:
    return any(is_answer(message) and (message["content"].strip() or "tool_calls" in message) for message in messages)


def prompt_in(filled: Mapping[str, Any]) -> list[Message]:
    """The messages that come before any column with an answer."""
    if turns := first_of(TURN_COLUMNS, filled):
        return messages_in(turns, filled[turns])
    if column := _column_of_prompting_turns(filled):  # as in trl, the answers in a prompt are only read
        return _history_in(filled) + unscored(messages_in(column, filled[column]))
    parts = [name for name in (*QUESTION_COLUMNS, "context") if name in filled]
    if "instruction" in parts and "prompt" in parts:  # which is then the same exchange, formatted for some model
        parts.remove("prompt")
    if "query" in parts and parts[0] != "query":  # beside a question, that may well be the answer, in SQL
        parts.remove("query")
    if not parts:
        raise BrokenConversation("its instruction or prompt is empty")
    question = "\n\n".join(dict.fromkeys(text_in(name, filled[name]) for name in parts))
    return [*_history_in(filled), {"role": "user", "content": question}]


def _column_of_prompting_turns(filled: Mapping[str, Any]) -> str | None:
    column = "prompt" if "prompt" in filled else first_of(QUESTION_COLUMNS, filled)
    return column if column and holds_turns(filled[column]) else None


def with_shared_columns(messages: list[Message], filled: Mapping[str, Any]) -> Conversation:
    """Add a record's system message, tools and options."""
    system = first_of(_SYSTEM_COLUMNS, filled)
    if system and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": text_in(system, filled[system])}, *messages]

    options = _options_in(filled)
    described = options.pop("tools", [])
    if holds_objects(parsed(filled.get("functions"))):  # OpenAI's earlier name, and not some other column of that name
        described = filled["functions"]
    tools = tools_in(filled.get("tools", described))
    drop_undeclared_nulls(messages, tools or [])
    return Conversation(messages, tools, options)


def _options_in(filled: Mapping[str, Any]) -> dict[str, Any]:
    stated = parsed(filled.get("chat_template_kwargs", {}))
    if not isinstance(stated, dict):
        raise BrokenConversation('"chat_template_kwargs" is not an object, or the JSON of one')
    options = {name: parsed(filled[name]) for name in _OPTION_COLUMNS if name in filled} | without_blanks(stated)
    if not holds_objects(options.get("documents", [])):  # so it is some other column of that name
        del options["documents"]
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
    follows_turns = bool(first_of(TURN_COLUMNS, filled) or _column_of_prompting_turns(filled))
    return answer_in(column, filled[column], follows_turns)


def answer_in(column: str, value: Any, follows_turns: bool) -> list[Message]:
    """An answer, as text or as turns. After a prompt of text, JSON in a text is what the model is to write."""
    if (follows_turns or not isinstance(value, str)) and holds_turns(value):
        return messages_in(column, value)
    return [{"role": "assistant", "content": text_in(column, value)}]
