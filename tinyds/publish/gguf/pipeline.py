"""Matches the steps of a tokenizer to one of the two that llama.cpp has: byte-level BPE, or SentencePiece's BPE."""

import json
from dataclasses import dataclass, field
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from tinyds.tokenization.tokenizer import Tokenizer

Step = dict[str, Any]

SPACE_MARK = "▁"
_ADVICE = "The tokenizers spm:N, bpe:N and gpt2 convert exactly"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# llama.cpp reads no pattern from the file, only a name. The key is the patterns that split text into words, in turn,
# and whether a word that is a token is taken whole, without merging.
_PRE_TOKENIZERS = {
    ((_GPT2_PATTERN,), False): "gpt-2",
    ((r"\p{N}", _GPT2_PATTERN), False): "smollm",
    ((_LLAMA3_PATTERN,), True): "llama-bpe",
    ((_LLAMA3_PATTERN,), False): "dbrx",
    ((_LLAMA3_PATTERN.replace("{1,3}", ""),), False): "qwen2",
}


@dataclass
class TokenizerScheme:
    """How llama.cpp is to tokenize, and where it would then depart from the tokenizer."""

    merges: list[tuple[str, str]] = field(default_factory=list)
    pre_tokenizer: str | None = None  # llama.cpp's name for it. SentencePiece has none
    adds_space_prefix: bool = False
    changes_chats: bool = False  # whether every turn of a conversation would get other ids
    obstacles: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # those that leave ordinary text alone

    def refuse(self, feature: str) -> None:
        self.obstacles.append(f"llama.cpp cannot follow the tokenizer's {feature}. {_ADVICE}")

    def note(self, difference: str) -> None:
        self.differences.append(f"{difference}, so such text gets other ids. {_ADVICE}")


def scheme_of(tokenizer: Tokenizer) -> TokenizerScheme:
    scheme = TokenizerScheme()
    if not hasattr(tokenizer, "backend_tokenizer"):
        scheme.refuse(f"class, {type(tokenizer).__name__}")
        return scheme
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    model = pipeline["model"]
    if model["type"] != "BPE":
        scheme.refuse(f"{model['type']} model")
        return scheme

    scheme.merges = [(left, right) for left, right in model["merges"]]
    normalizers = _steps(pipeline["normalizer"], "normalizers")
    splitters = _steps(pipeline["pre_tokenizer"], "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in splitters):
        _read_byte_level(scheme, model, normalizers, splitters)
    else:
        _read_sentencepiece(scheme, model, normalizers, splitters)
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            scheme.refuse(option)
    # llama.cpp looks for an added token's very text, before it does anything about spaces.
    changes_spaces = any(step["type"] in ("Prepend", "Replace") for step in normalizers)
    for option in ("lstrip", "rstrip", "single_word", *(["normalized"] if changes_spaces else [])):
        if names := [token["content"] for token in pipeline["added_tokens"] if token[option]]:
            scheme.refuse(f"option {option} on the token {names[0]}")
    return scheme


def _steps(step: Step | None, key: str) -> list[Step]:
    """Flatten a normalizer or a pre-tokenizer, whose sequences list their parts under `key`."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [each for part in step[key] for each in _steps(part, key)]
    return [step]


def _read_byte_level(scheme: TokenizerScheme, model: Step, normalizers: list[Step], splitters: list[Step]) -> None:
    for step in normalizers:
        if step["type"] == "NFC":
            scheme.note(
                "llama.cpp does not join a letter and a separate accent, as the tokenizer's NFC normalizer does"
            )
        else:
            scheme.refuse(f"{step['type']} normalizer")
    if any(step.get("add_prefix_space") for step in splitters):
        scheme.refuse("add_prefix_space")
    if model["unk_token"] and not model["vocab"].keys() >= set(ByteLevel.alphabet()):
        scheme.refuse("unk_token, which stands for the bytes that it lacks")

    patterns = tuple(pattern for pattern in map(_pattern_of, splitters) if pattern)
    scheme.pre_tokenizer = _PRE_TOKENIZERS.get((patterns, model["ignore_merges"]))
    if splitters[-1]["type"] != "ByteLevel":
        scheme.refuse(f"{splitters[-1]['type']} pre-tokenizer after ByteLevel")
    elif scheme.pre_tokenizer is None and (patterns, not model["ignore_merges"]) in _PRE_TOKENIZERS:
        scheme.refuse("ignore_merges")
    elif scheme.pre_tokenizer is None:
        scheme.refuse(f"pre-tokenizer, which splits words by {', then '.join(patterns) or 'nothing'}")


def _pattern_of(step: Step) -> str | None:
    """The pattern whose matches a pre-tokenizer isolates. One that does something else is described by its type."""
    if step["type"] == "ByteLevel":
        return _GPT2_PATTERN if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return r"\p{N}"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and "Regex" in step["pattern"]:
        return step["pattern"]["Regex"]
    return step["type"]


def _read_sentencepiece(scheme: TokenizerScheme, model: Step, normalizers: list[Step], splitters: list[Step]) -> None:
    pieces = model["vocab"].keys()
    marks_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    is_marked = marks_spaces in normalizers or any(step["type"] == "Metaspace" for step in splitters)
    space, other_space = (SPACE_MARK, " ") if is_marked else (" ", SPACE_MARK)  # the pieces of spm:N hold real spaces

    for step in normalizers:
        if step == {"type": "Prepend", "prepend": space}:
            scheme.adds_space_prefix = True
        elif step != marks_spaces:
            scheme.refuse(f"{step['type']} normalizer")
    # Splitting between words changes nothing when no piece spans two.
    spans_words = any(space in (left + right).lstrip(space) for left, right in scheme.merges)
    for step in splitters:
        if step["type"] == "Metaspace" and step["replacement"] == SPACE_MARK and not step["split"]:
            if step["prepend_scheme"] != "never":
                scheme.adds_space_prefix = True
                scheme.changes_chats = step["prepend_scheme"] == "first"
                scheme.note(
                    "llama.cpp puts a space even before text that starts with one or follows a special token, where "
                    "the tokenizer's Metaspace step may not"
                )
        elif _pattern_of(step) != f"{space}*[^{space}]+|{space}+" or spans_words:
            scheme.refuse(f"{step['type']} pre-tokenizer")

    if not (model["byte_fallback"] and all(f"<0x{byte:02X}>" in pieces for byte in range(256))):
        scheme.refuse("lack of byte_fallback")
    elif model["ignore_merges"]:
        scheme.refuse("ignore_merges, or user-defined symbols")
    elif other_space in pieces:
        scheme.refuse(f"separate pieces for a space and for {SPACE_MARK}")
    elif not _merges_every_pair(scheme.merges, model["vocab"]):
        scheme.refuse("merges, which do not join every two pieces that spell another, as SentencePiece's do")


def _merges_every_pair(merges: list[tuple[str, str]], pieces: dict[str, int]) -> bool:
    listed = set(merges)
    halves = (
        (piece[:cut], piece[cut:]) for piece in {left + right for left, right in merges} for cut in range(1, len(piece))
    )
    return all((left, right) in listed for left, right in halves if left in pieces and right in pieces)
