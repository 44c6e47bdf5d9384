"""Talks with a saved model, through its chat template."""

from collections.abc import Callable, Iterable, Sequence

from tinyds.core import console
from tinyds.core.errors import UserError
from tinyds.inference.generate import TextWriter, require_unicode
from tinyds.tokenization.chat.conversation import BrokenConversation, Message, messages_in
from tinyds.tokenization.chat.encoding import ChatEncoder


def messages_of(prompt: str | Sequence[Message], system: str | None) -> list[Message]:
    """The conversation to answer. `prompt` is a user's message, or a list of messages."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    try:
        messages = _opening(system) + messages_in("prompt", turns)
    except BrokenConversation as problem:
        raise UserError(f"{problem}.") from None
    if not any(message["role"] != "system" for message in messages):
        raise UserError("the prompt has no message to answer.")
    return messages


def _opening(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


class Chatter:
    def __init__(self, writer: TextWriter) -> None:
        if not writer.tokenizer.chat_template:
            raise UserError(
                f"{writer.source} has no chat template, so it cannot chat. Leave out --chat to continue a prompt, or "
                "tune it on data from `tinyds prep --chat`."
            )
        self._writer = writer
        self._encoder = ChatEncoder(writer.tokenizer)

    def answer(self, messages: list[Message], on_text: Callable[[str], None]) -> str:
        """The assistant's next message. The oldest turns are left out while the conversation is too long."""
        system = [message for message in messages[:1] if message["role"] == "system"]
        turns = messages[len(system) :]
        starts = [index for index, message in enumerate(turns) if index == 0 or message["role"] == "user"]
        for start in starts:
            ids = self._prompt_ids([*system, *turns[start:]])
            if self._writer.has_room_after(ids):
                break
        if start:
            console.warn(f"the conversation is too long for the context, so its first {start} messages are left out.")
        return self._writer.write(ids, on_text)

    def converse(self, system: str | None, questions: Iterable[str], on_text: Callable[[str], None]) -> None:
        """Answer each question in turn, with the conversation so far."""
        messages = _opening(system)
        for question in questions:
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": self.answer(messages, on_text)})
            on_text("\n")

    def _prompt_ids(self, messages: list[Message]) -> list[int]:
        for message in messages:
            require_unicode(message["content"])
        try:
            return self._encoder.prompt_ids(messages)
        except BrokenConversation as problem:
            raise UserError(f"{self._writer.source} cannot take this conversation: {problem}.") from None
