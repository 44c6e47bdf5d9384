"""Continues a prompt with a saved model, or talks with it through its chat template."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.formatting import is_unicode
from tinyds.core.options import option
from tinyds.models.folder import open_model
from tinyds.models.sampling import fit_in_context, generate
from tinyds.runs.model_tokenizer import open_models_tokenizer
from tinyds.runtime.device import choose_device
from tinyds.runtime.hardware import seed_generators
from tinyds.tokenization.chat.cells import BrokenConversation
from tinyds.tokenization.chat.encoding import ChatEncoder
from tinyds.tokenization.chat.turns import Message, messages_in
from tinyds.tokenization.tokenizer import Tokenizer, prompt_ids


class _TextStreamer:
    """Receives tokens from transformers' `generate`, and passes their text on as soon as it is whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], on_text: Callable[[str], None]) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._on_text = on_text
        self._stream = DecodeStream(prompt, skip_special_tokens=True)  # a token's text can depend on those before it
        self._ids: list[int] = []
        self.text = ""

    def put(self, ids: torch.Tensor) -> None:
        is_prompt = not self._ids
        self._ids += ids.flatten().tolist()
        if is_prompt:
            return
        try:
            text = self._stream.step(self._tokenizer.backend_tokenizer, self._ids[-1])
        except Exception:  # a stray byte after a byte token breaks the stream, and a few tokenizers have no backend
            return
        self._show(text)

    def end(self) -> None:
        """Pass on whatever the stream has held back."""
        prompt, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self._prompt, self._ids)
        )
        self._show(whole[len(prompt) + len(self.text) :])

    def _show(self, text: str | None) -> None:
        if text:
            self.text += text
            self._on_text(text)


def require_unicode(prompt: str) -> None:
    if not is_unicode(prompt):
        raise UserError("the prompt has bytes that are not UTF-8. Set your terminal to that, or save the text in it.")


class TextWriter:
    """A saved model, ready to write. `sampling` holds arguments of `generate`, and is empty for greedy decoding."""

    def __init__(
        self,
        source: str,
        trust_remote_code: bool,
        guard: Guard,
        max_new_tokens: int,
        sampling: dict[str, Any],
        seed: int | None,
    ) -> None:
        self.source = source
        self._device = choose_device()
        self._saved = open_model(source, trust_remote_code, guard)
        self._saved.model.module.to(self._device)
        self._saved.model.move_attributes(self._device)
        self.tokenizer, self._eos_ids = open_models_tokenizer(source)
        self._max_new_tokens = max_new_tokens
        self._sampling = sampling
        self._seed = seed

    def continue_prompt(self, prompt: str, on_text: Callable[[str], None]) -> str:
        """The prompt and its continuation."""
        require_unicode(prompt)
        return prompt + self.write(prompt_ids(self.tokenizer, prompt), on_text, echo=prompt)

    def has_room_after(self, prompt: list[int]) -> bool:
        """Whether the whole of a prompt would be kept."""
        return fit_in_context(prompt, self._max_new_tokens, self._saved.context)[0] == prompt

    def write(self, prompt: list[int], on_text: Callable[[str], None], echo: str = "") -> str:
        """The text that follows the ids of a prompt. `on_text` is given `echo`, and then each part as it is written."""
        ids, length = fit_in_context(prompt, self._max_new_tokens, self._saved.context)
        if len(ids) < len(prompt):
            console.warn(
                f"the prompt's {len(prompt):,} tokens do not fit in the context; the last {len(ids):,} are used."
            )
        on_text(echo)
        streamer = _TextStreamer(self.tokenizer, ids, on_text)
        with torch.random.fork_rng():
            seed_generators(self._device, secrets.randbits(63) if self._seed is None else self._seed % 2**63)
            written_BT = generate(
                self._saved.model,
                torch.tensor([ids], device=self._device),
                max_new_tokens=length,
                do_sample=bool(self._sampling),
                eos_token_id=self._eos_ids or None,
                pad_token_id=self.tokenizer.eos_token_id,
                suppress_tokens=list(range(len(self.tokenizer), self._saved.model.config.vocab_size)) or None,
                streamer=streamer,
                **self._sampling,
            )
        if length < self._max_new_tokens and int(written_BT[0, -1]) not in self._eos_ids:
            console.warn(f"stopped after {length:,} tokens, at the end of the model's context.")
        return streamer.text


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
                f"{writer.source} has no chat template, so it cannot chat. Leave out {option('chat')} to continue a "
                "prompt, or tune it on data from `tinyds prep --chat`."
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
