"""Continues a prompt with a saved model."""

import secrets
from collections.abc import Callable
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.formatting import is_unicode
from tinyds.models.sampling import fit_in_context, generate
from tinyds.models.saved import open_model
from tinyds.runs.model_tokenizer import open_models_tokenizer
from tinyds.runtime.device import choose_device
from tinyds.runtime.hardware import seed_generators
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
