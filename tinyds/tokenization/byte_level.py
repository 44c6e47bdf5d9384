"""Byte-level BPE pipelines, and minbpe's .model files, which are one of them."""

import codecs
import functools
import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

MINBPE_HEADER = "minbpe v1"
_MAX_ID = 1 << 22
_MAX_TOKEN_BYTES = 1 << 16  # each merge can double a token, so a short file could otherwise fill memory


def byte_level(model: Any, pattern: str | None = None) -> Tokenizer:
    """Build a byte-level tokenizer. `pattern` splits words: None means GPT-2's, and an empty one no splitting."""
    tokenizer = Tokenizer(model)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    if pattern:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    else:
        tokenizer.pre_tokenizer = to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def read_minbpe(text: str) -> Tokenizer:
    """Parse a minbpe model: a header, a pattern, a count, that many special tokens, and then a merge a line."""
    _, pattern, count, *lines = re.split(r"\r?\n", text)
    special = {}
    for line in lines[: int(count)]:
        name, special_id = line.rsplit(maxsplit=1)
        special[name] = int(special_id)
    tokens = _byte_characters()
    merges = []
    for line in filter(str.strip, lines[int(count) :]):
        left, right = (tokens[int(index)] for index in line.split())
        if len(left + right) > _MAX_TOKEN_BYTES:
            raise ValueError(f"token {len(tokens)} is over {_MAX_TOKEN_BYTES:,} bytes long")
        merges.append((left, right))
        tokens.append(left + right)
    if not all(len(tokens) <= index < _MAX_ID for index in special.values()):
        raise ValueError(f"the ids of special tokens must lie between {len(tokens):,} and {_MAX_ID:,}")
    # Special ids may leave gaps, which tokenizer.json cannot have.
    by_id = {index: name for name, index in special.items()}
    tokens += [by_id.get(index, f"<|unused {index}|>") for index in range(len(tokens), max(by_id, default=0) + 1)]
    if len(set(tokens)) < len(tokens):
        raise ValueError("two ids spell the same bytes")
    # Oniguruma reads {1,3}+ as a repeat of the repeat, where Python's regex reads it as possessive.
    pattern = re.sub(r"(\{\d+,\d*\})\+", r"\1", pattern)
    tokenizer = byte_level(models.BPE({token: index for index, token in enumerate(tokens)}, merges), pattern)
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in special])
    return tokenizer


def _byte_characters() -> list[str]:
    """List ByteLevel's character for each byte: the byte's own if printable, else the next one past U+00FF."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(character for character in alphabet if ord(character) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


def bytes_of_token(name: str) -> bytes:
    """The bytes that a byte-level token stands for."""
    return name.translate(_bytes_by_character()).encode("latin-1", errors="replace")


@functools.cache
def _bytes_by_character() -> dict[int, int]:
    return {ord(character): byte for byte, character in enumerate(_byte_characters())}


def byte_of_fallback(name: str) -> bytes:
    """The byte that a token such as <0xE3> stands for. Any other token gives none."""
    return bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else b""


def without_cut_characters(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Drop the bytes of a character that is cut at either end. Decoding would lose their whole run of bytes."""

    def bytes_of(some: list[int]) -> bytes:
        return b"".join(byte_of_fallback(tokenizer.id_to_token(each) or "") or b" " for each in some)

    cut_at_start = len(ids[:3]) - len(bytes_of(ids[:3]).lstrip(bytes(range(0x80, 0xC0))))
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(bytes_of(ids[-3:]))
    cut_at_end, _ = decoder.getstate()
    return ids[cut_at_start : len(ids) - len(cut_at_end)]
