"""Encodes text with `fastokens`, which is some thirty times as fast as `tokenizers`, and checks it against that."""

import itertools
import random
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tinyds.core.errors import first_line
from tinyds.tokenization.vocabulary import Vocabulary

FAST_FROM_CHARACTERS = 500_000  # a smaller corpus is done before the fast encoder would have loaded
_EXCERPT_CHARACTERS = 1000
_FIRST_EXCERPTS = 64
_LATER_EXCERPTS = 4
_PROBES = (
    "  two  spaces\n\n\tand a tab \r\n",
    "It's 1234567.89; THEY'LL say so...",
    "naïve cafe\u0301 Ελλάδα 吾輩は猫である。 مرحبا 👩\u200d🔬\u00a0x",
)


class FastEncoderDiffers(Exception):
    """The fast encoder gave other ids than the reference, so nothing that it encoded can be trusted."""


class BatchTokenizer:
    """Encodes batches of text, with the fast encoder where it can be used."""

    def __init__(self, vocabulary: Vocabulary, note: Callable[[str], None], try_fast: bool) -> None:
        self._vocabulary = vocabulary
        self._note = note
        self._try_fast = try_fast
        self._random = random.Random(0)
        self._characters = 0
        self._sampled_before = False

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if not texts:
            return []
        self._characters += sum(map(len, texts))
        if self._vocabulary.sentencepiece:
            self._check_conversion(texts)
        elif self._try_fast and self._characters >= FAST_FROM_CHARACTERS and self._fast:
            sample = self._sample(texts)
            try:
                ids = self._encode_fast(sample + texts)
            except BaseException as error:  # a panic in Rust is not an Exception
                self._note(f"fastokens failed on some text ({first_line(error)}), which `tokenizers` encoded instead.")
            else:
                if not _same(ids[: len(sample)], self._vocabulary.encode(sample)):
                    raise FastEncoderDiffers
                return ids[len(sample) :]
        return self._vocabulary.encode(texts)

    @cached_property
    def _fast(self) -> Any:
        try:
            import fastokens

            return fastokens.Tokenizer.from_json_str(self._vocabulary.tokenizer.to_str())
        except BaseException as error:
            self._note(f"encoding with `tokenizers`, which is slower: fastokens is not usable ({first_line(error)}).")
            return None

    @cached_property
    def _misread_names(self) -> list[str]:
        """The names of special and byte tokens that fastokens encodes otherwise than `tokenizers` does.

        It takes a name for the token, where it should be text, when the vocabulary lacks the name's characters.
        """
        probes = {"<0x": "a <0x41> b"}
        for name in self._vocabulary.special_tokens.values():
            probes[name] = f"a {name} b"
        texts = list(probes.values())
        results = zip(probes, self._flat_batch(texts), self._vocabulary.encode(texts), strict=True)
        return [name for name, fast, reference in results if not np.array_equal(fast, reference)]

    def _encode_fast(self, texts: list[str]) -> list[np.ndarray]:
        """Encode with fastokens, except for the texts that hold a name which it misreads."""
        ids = self._flat_batch(texts)
        unsafe = [index for index, text in enumerate(texts) if any(name in text for name in self._misread_names)]
        for index, exact in zip(unsafe, self._vocabulary.encode([texts[index] for index in unsafe]), strict=True):
            ids[index] = exact
        return ids

    def _flat_batch(self, texts: list[str]) -> list[np.ndarray]:
        as_text = not self._vocabulary.parses_special_tokens
        flat, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=as_text)
        ids = np.frombuffer(flat, np.uint32)
        return [ids[start:end] for start, end in itertools.pairwise(np.frombuffer(offsets, np.uint64).tolist())]

    def _check_conversion(self, texts: list[str]) -> None:
        """Tell the user if the saved tokenizer.json encodes otherwise than the SentencePiece original."""
        sample = self._sample(texts)
        if not _same(self._vocabulary.encode_as_saved(sample), self._vocabulary.encode(sample)):
            self._note(
                "the shards hold sentencepiece's ids, but on some text AutoTokenizer will give others, because "
                "`tokenizers` cannot express this model exactly. For exact ids, use tokenizer/tokenizer.model."
            )

    def _sample(self, texts: list[str]) -> list[str]:
        """Pick excerpts of a batch to compare on. The first batch gets more, and text that often goes wrong."""
        if self._sampled_before:
            sample: list[str] = []
            n_excerpts = _LATER_EXCERPTS
        else:
            sample = [*_PROBES, f"a {self._vocabulary.eos_token} b"]
            n_excerpts = _FIRST_EXCERPTS
        self._sampled_before = True
        for text in self._random.choices(texts, k=n_excerpts):
            start = self._random.randint(0, max(0, len(text) - _EXCERPT_CHARACTERS))
            sample.append(text[start : start + _EXCERPT_CHARACTERS])
        return sample


def _same(left: list[np.ndarray], right: list[np.ndarray]) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(left, right, strict=True))
