"""Trains the tokenizers `spm:N` and `bpe:N`, on a bounded sample of the training split."""

import heapq
import io
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import xxhash
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tinyds.core.errors import UserError
from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.tokenization.byte_level import byte_level
from tinyds.tokenization.vocabulary import END_OF_TEXT, Vocabulary

SAMPLE_BYTES = 10_000_000
SCANNED_CHARACTERS = 4_000_000_000
_MAX_SIZE = 1 << 20
_MIN_SIZE = {"bpe": 257, "spm": 260}  # every byte and EOS; for spm also <unk>, the space and one more character
# SentencePiece skips a sentence of over 4,192 bytes, and no passage is that long.
_PASSAGE = re.compile(r".{1,1000}(?:\n|\Z)|.{1,1000}(?= )|.{1,1000}", re.DOTALL)


class TokenizerRequest(NamedTuple):
    kind: str
    size: int


def parse_request(name: str) -> TokenizerRequest | None:
    """Parse `spm:N` or `bpe:N`. Returns None for any other name, which is that of an existing tokenizer."""
    kind, colon, size = name.lower().partition(":")
    if not colon or kind not in _MIN_SIZE:
        return None
    if not (size.isdecimal() and _MIN_SIZE[kind] <= int(size) <= _MAX_SIZE):
        raise UserError(
            f"{option('tokenizer')} {name}: the size must be a whole number from {_MIN_SIZE[kind]} to {_MAX_SIZE}, "
            f"since every byte needs an id. Try {kind}:8192."
        )
    return TokenizerRequest(kind, int(size))


def train_vocabulary(request: TokenizerRequest, texts: Iterable[str], observer: Observer) -> Vocabulary:
    passages = sample_passages(texts)
    observer.stage(f"Training {request.kind}:{request.size}")
    train = _train_spm if request.kind == "spm" else _train_bpe
    tokenizer = train(passages, request.size)
    reached = tokenizer.get_vocab_size()
    if reached < request.size:
        raise UserError(
            f"the training text yields only {reached:,} tokens, fewer than {request.kind}:{request.size} asks for. "
            f"Use {option('tokenizer')} {request.kind}:{reached}, or more text."
        )
    return Vocabulary(tokenizer, {}, observer.note)


def sample_passages(texts: Iterable[str]) -> list[str]:
    """Sample the corpus evenly, by keeping the passages with the highest hashes. That needs no count of them."""
    kept: list[tuple[int, bytes]] = []
    kept_bytes = 0
    scanned = 0
    floor = 0  # the highest hash that has been dropped
    for text in texts:
        for passage in map(str.encode, _PASSAGE.findall(text)):
            rank = xxhash.xxh3_64_intdigest(passage, seed=1)
            if rank >= floor:
                heapq.heappush(kept, (rank, passage))
                kept_bytes += len(passage)
            while kept_bytes > SAMPLE_BYTES or len(kept) > SAMPLE_BYTES // 20:
                floor, dropped = heapq.heappop(kept)
                kept_bytes -= len(dropped)
        scanned += len(text)
        if scanned > SCANNED_CHARACTERS:
            break
    return [passage.decode() for _, passage in sorted(kept)]


def _train_bpe(passages: list[str], size: int) -> Tokenizer:
    tokenizer = byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(passages, trainer)
    return tokenizer


def _train_spm(passages: list[str], size: int) -> Tokenizer:
    from sentencepiece import SentencePieceTrainer

    from tinyds.tokenization.sentencepiece_model import convert

    alphabet_size = max(1, (size - _MIN_SIZE["spm"]) // 2)  # leaves half of the free ids for merges
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(_without_rare_characters(passages, alphabet_size)),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=1.0,
        # The defaults would discard newlines and indentation, and rewrite characters.
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        unk_id=0,
        eos_id=1,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return convert(model.getvalue(), lossless=True)


def _without_rare_characters(passages: list[str], alphabet_size: int) -> list[str]:
    """Break passages at their rare characters, which are left to byte fallback.

    SentencePiece insists on a piece for 98% of all characters, which a small vocabulary cannot give Chinese.
    It also drops any sentence that holds ▅, which it uses itself.
    """
    counts = Counter("".join(passages))
    common = {character for character, _ in counts.most_common(alphabet_size)} - {"▁", "▅", "\0"}
    run = re.compile(f"[ {re.escape(''.join(sorted(common)))}]+")
    # The lone space keeps the trainer from refusing a sample that is left empty.
    return [" ", *(part for passage in passages for part in run.findall(passage))]
