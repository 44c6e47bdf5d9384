"""Finds a text in a stream of tokens. It searches the bytes that they spell, so their boundaries do not matter."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from tinyds.core.errors import UserError
from tinyds.core.formatting import is_unicode
from tinyds.core.observer import Observer
from tinyds.data.packed import TokenStream
from tinyds.tokenization.byte_level import byte_of_fallback, bytes_of_token
from tinyds.tokenization.chat import marks

CHUNK_TOKENS = 1 << 20


class TextSearch:
    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        if not is_unicode(text):
            raise UserError("the text to find has bytes that are not UTF-8. Copy it from what --step shows.")
        # The text goes through the tokenizer too, which may lower its case or normalize it as it did the data.
        # A special token's name may have been packed as that token, or as plain text.
        tokenizer.encode_special_tokens = True
        as_plain_text = tokenizer.encode(text, add_special_tokens=False).ids
        tokenizer.encode_special_tokens = False
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        if (unknown := _unknown_token(tokenizer)) and unknown not in text and tokenizer.token_to_id(unknown) in ids:
            raise UserError(
                f"this tokenizer turns part of that text into {unknown}, as it does other texts, so it cannot be "
                f"found. Search for another part of it, or for {unknown}."
            )
        self._spellings = pa.array(_spellings(tokenizer), pa.large_binary())
        self._needles = {self._needle(text, each) for each in (ids, as_plain_text)} - {b""}
        if not self._needles:
            raise UserError("there is nothing to find: the text is empty, or the tokenizer makes nothing of it.")

    def _needle(self, text: str, ids: list[int]) -> bytes:
        spelt, _ = self._spell(np.array(ids, np.int64))
        has_gained_a_space = len(spelt) - len(spelt.lstrip(b" ")) > len(text) - len(text.lstrip(" "))
        return spelt[1:] if has_gained_a_space else spelt

    def windows_in(self, stream: TokenStream, seq_len: int, observer: Observer) -> Iterator[int]:
        """Yield the samples that hold the text. Where it is cut between samples, that is each one with a part of it.

        The last may be the stream's tail, which is too short to be a sample.
        """
        width = np.dtype(stream.folder.manifest.dtype).itemsize
        observer.stage(f"Searching {stream.folder.path}", width * len(stream))
        overlap = max(map(len, self._needles))  # a token spells a byte at least
        for start in range(0, len(stream), CHUNK_TOKENS):
            tokens = stream.read(start, start + CHUNK_TOKENS + overlap)
            spelt, ends = self._spell(marks.ids_of(tokens), is_left_out=marks.has(marks.PADDING, tokens))
            matches = np.fromiter(_matches(self._needles, spelt), np.dtype((np.int64, 2)))
            first = start + np.searchsorted(ends, matches[:, 0], side="right")
            last = start + np.searchsorted(ends, matches[:, 1])

            # A sample also has the first token of the next, as its last target. A conversation's is never scored.
            first_window = first // seq_len
            last_window = last // seq_len if stream.folder.is_chat else (last - 1) // seq_len
            if not stream.folder.is_chat:  # so a text that is only that token is trained on by the earlier sample
                first_window = np.maximum(0, np.minimum(first_window, last_window))
            windows: set[int] = set()
            for low, high in set(zip(first_window.tolist(), last_window.tolist(), strict=True)):
                windows.update(range(low, max(low, high) + 1))
            yield from windows
            observer.advance(width * min(CHUNK_TOKENS, len(stream) - start))

    def _spell(self, ids: np.ndarray, is_left_out: np.ndarray | None = None) -> tuple[bytes, np.ndarray]:
        """The tokens' bytes, and where in those each token ends."""
        spelt = self._spellings.take(pa.array(ids, mask=is_left_out))
        _, offsets, content = spelt.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(ids) + 1)
        return content[: bounds[-1]].to_pybytes(), bounds[1:]


def _matches(needles: set[bytes], text: bytes) -> Iterator[tuple[int, int]]:
    for needle in needles:
        offset = text.find(needle)
        while offset >= 0:
            yield offset, offset + len(needle)
            offset = text.find(needle, offset + 1)


def _unknown_token(tokenizer: Tokenizer) -> str | None:
    model = json.loads(tokenizer.to_str())["model"]
    return model.get("unk_token") if model.get("unk_id") is None else tokenizer.id_to_token(model["unk_id"])


def _spellings(tokenizer: Tokenizer) -> list[bytes]:
    """The bytes that each id adds to a text. Decoding it alone would lose a leading space, or half a character."""
    names = {index: name for name, index in tokenizer.get_vocab().items()}
    added = tokenizer.get_added_tokens_decoder()
    is_byte_level = "ByteLevel" in str(tokenizer.decoder)
    before = tokenizer.encode("a", add_special_tokens=False).ids[-1:]
    prefix = tokenizer.decode(before * 2, skip_special_tokens=False)

    def spelling(index: int) -> bytes:
        name = names.get(index, "")
        if index in added:
            return name.encode()
        if is_byte_level:
            return bytes_of_token(name)
        if byte := byte_of_fallback(name):
            return byte
        return tokenizer.decode([*before, *before, index], skip_special_tokens=False).removeprefix(prefix).encode()

    return [spelling(index) for index in range(max(names) + 1)]
