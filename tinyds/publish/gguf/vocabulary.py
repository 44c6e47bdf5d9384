"""Writes a tokenizer into a GGUF file: its tokens, the ids that start and end text, and its chat template."""

import json

from gguf import GGUFWriter, TokenType
from jinja2 import TemplateError

from tinyds.publish.gguf.pipeline import SPACE_MARK, scheme_of
from tinyds.tokenization.byte_level import byte_of_fallback
from tinyds.tokenization.tokenizer import Tokenizer, prompt_ids

MAX_STOP_IDS = 3  # the file has a field each for the end of the text, of a turn and of a message
# llama.cpp needs at least one merge, and bpe:257 has none. Byte-level text never holds these characters.
_IDLE_MERGE = f"{SPACE_MARK} {SPACE_MARK}"


def add_tokenizer(writer: GGUFWriter, tokenizer: Tokenizer, vocab_size: int, stop_ids: list[int]) -> None:
    """`vocab_size` is the model's, which may be padded. `stop_ids` are those that end what the model writes."""
    scheme = scheme_of(tokenizer)
    is_sentencepiece = scheme.pre_tokenizer is None
    tokens, types = _tokens(tokenizer, vocab_size, is_sentencepiece)
    if scheme.pre_tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(scheme.pre_tokenizer)
        writer.add_token_merges([f"{left} {right}" for left, right in scheme.merges] or [_IDLE_MERGE])
    else:
        scores = _scores([(left + right).replace(" ", SPACE_MARK) for left, right in scheme.merges])
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(token, 0.0) for token in tokens])
        writer.add_add_space_prefix(scheme.adds_space_prefix)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_ids(writer, tokenizer, tokens, stop_ids)


def _tokens(tokenizer: Tokenizer, vocab_size: int, is_sentencepiece: bool) -> tuple[list[str], list[TokenType]]:
    """The text and the type of every id that the model has."""
    names = {index: name for name, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder

    def entry(index: int) -> tuple[str, TokenType]:
        if index not in names:
            return f"[PAD{index}]", TokenType.UNUSED
        name = names[index]
        if index in added:
            return name, TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        if is_sentencepiece and byte_of_fallback(name):
            return name, TokenType.BYTE
        return name.replace(" ", SPACE_MARK) if is_sentencepiece else name, TokenType.NORMAL

    entries = [entry(index) for index in range(vocab_size)]
    return [text for text, _ in entries], [kind for _, kind in entries]


def _scores(merged: list[str]) -> dict[str, float]:
    """Recover SentencePiece's scores from the piece that each merge makes. The highest score is merged first.

    A piece has a merge for each way to halve it. Those of different pieces are mixed only if their scores were equal.
    """
    last_rank = {piece: rank for rank, piece in enumerate(merged)}
    scores: dict[str, float] = {}
    tie_start, tie_end = 0, -1
    for rank, piece in enumerate(merged):
        if rank > tie_end:
            tie_start = rank
        tie_end = max(tie_end, last_rank[piece])
        scores[piece] = -float(tie_start)
    return scores


def _add_special_ids(writer: GGUFWriter, tokenizer: Tokenizer, tokens: list[str], stop_ids: list[int]) -> None:
    chat = _example_chat(tokenizer)
    # Templates write the EOS by name, so it stays the tokenizer's own. llama.cpp also stops at the other two.
    eos_id, *others = sorted(stop_ids, key=lambda index: (index != tokenizer.eos_token_id, tokens[index] not in chat))
    writer.add_eos_token_id(eos_id)
    for add_id, index in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add_id(index)

    # Without a BOS, llama.cpp would take some ordinary token for it. Every document but the first follows an EOS.
    prefix = prompt_ids(tokenizer, "a")[: -len(tokenizer.encode("a", add_special_tokens=False))]
    bos_id = next(index for index in (*prefix, tokenizer.bos_token_id, eos_id) if index is not None)
    writer.add_bos_token_id(bos_id)
    # llama.cpp would add the BOS to a conversation too, though the template's conversations may have none.
    writer.add_add_bos_token(bool(prefix) and (not chat or chat.startswith(tokens[bos_id])))
    writer.add_add_eos_token(False)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)

    if templates := tokenizer.chat_template:
        by_name = templates if isinstance(templates, dict) else {"default": templates}
        provided = {"bos_token": tokens[bos_id], "eos_token": tokens[eos_id]}
        writer.add_chat_template(
            [{"name": name, "template": _with_variables(text, tokenizer, provided)} for name, text in by_name.items()]
        )


def _example_chat(tokenizer: Tokenizer) -> str:
    """One exchange in the tokenizer's template. Empty if it has none, or one that needs more than that."""
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except (ValueError, TypeError, TemplateError):
        return ""


def _with_variables(template: str, tokenizer: Tokenizer, provided: dict[str, str]) -> str:
    """Have a template set any variable such as `pad_token` to which llama.cpp would give another value, or none."""
    values = dict.fromkeys(provided, "") | tokenizer.special_tokens_map
    lines = [
        f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in values.items()
        if name in template and value != provided.get(name)
    ]
    return "".join(lines) + template
