"""Opens tokenizers, and tells whether two are the same."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tinyds.errors import UserError, first_line

Tokenizer = Any  # whatever AutoTokenizer returns


def open_tokenizer(name: str | Path) -> Tokenizer:
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(name), trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise every kind, bare Exception included
        raise UserError(f"cannot open a tokenizer from {name}: {first_line(error)}.") from error
    # Given a model's folder with no tokenizer in it, transformers makes up an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{name} holds no tokenizer. Put the tokenizer's files beside the model.")
    return tokenizer


def same_tokenizer(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether ids mean the same to both. Special tokens that only one has appended, such as a pad, do not count."""
    for one, other in ((first, second), (second, first)):
        vocabulary, size, added = other.get_vocab(), len(other), one.get_added_vocab()
        for token, number in one.get_vocab().items():
            if vocabulary.get(token) != number and not (token in added and number >= size):
                return False
    return True


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The prompt as prep would encode it. With no BOS, an empty prompt is the EOS that precedes every document."""
    ids = tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True)
    bos = tokenizer.bos_token_id
    adds_bos = bos is not None and tokenizer.encode("a")[:1] == [bos]
    if adds_bos:
        return [bos, *ids]
    return ids or [tokenizer.eos_token_id]
