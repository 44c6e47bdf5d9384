"""A tokenizer made ready for packing, and saved so that AutoTokenizer makes of it what it makes of the original."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors

from tinyds.core.errors import UserError
from tinyds.core.files import flush_to_disk, write_json, write_text
from tinyds.tokenization.model_class import open_with_its_class
from tinyds.tokenization.tokenizer import PLAIN_CLASS, PROBES, TOKENIZER_CONFIG, TOKENIZER_JSON, token_name

END_OF_TEXT = "<|endoftext|>"
_USUAL_EOS = (
    END_OF_TEXT,
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<EOS>",
    "[EOS]",
    "<|eos|>",
    "<｜end▁of▁sentence｜>",
    "[SEP]",
)
_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")

# These keys say where a tokenizer came from, or repeat what tokenizer.json holds.
_LEFT_OUT = {
    *("tokenizer_class", "processor_class", "name_or_path", "backend", "is_local", "local_files_only"),
    *("added_tokens_decoder", "add_bos_token", "add_eos_token", "model_specific_special_tokens"),
}
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


class Vocabulary:
    """A tokenizer with its BOS and EOS settled, and with padding, truncation and dropout turned off.

    `tokenizer` is changed in place. `config` is its tokenizer_config.json, if it has one.
    If it was converted from a SentencePiece model, `sentencepiece` is the original, and does the encoding.
    `class_folder` is the folder that it came from, if transformers opens that with the class of a particular model.
    """

    class_folder: Path | None = None

    def __init__(
        self, tokenizer: Tokenizer, config: dict[str, Any], note: Callable[[str], None], sentencepiece: Any = None
    ) -> None:
        self.tokenizer = tokenizer
        self.sentencepiece = sentencepiece
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None

        self._config = config
        self.note = note
        self._post_processor = tokenizer.post_processor
        self._added_tokens = list(tokenizer.get_added_tokens_decoder().values())
        self._roles = _named_tokens(tokenizer, config)
        self.eos_token = self._roles.setdefault("eos_token", _usual_eos(tokenizer))
        appended = tokenizer.token_to_id(self.eos_token) is None
        tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in self._roles.values()])
        ids = tokenizer.get_vocab()
        self.eos_id = ids[self.eos_token]
        if appended:
            note(f"the tokenizer has no EOS, so {self.eos_token} is appended as id {self.eos_id}.")

        self.bos_id = _added_bos(tokenizer)
        if self.bos_id is not None:
            self._roles.setdefault("bos_token", str(tokenizer.id_to_token(self.bos_id)))
        self.named_bos_id = ids.get(self._roles.get("bos_token", ""))  # whether or not the tokenizer adds it
        self.unk_id = ids.get(self._roles.get("unk_token", ""))
        _add_only_bos(tokenizer, self.bos_id)
        self.special_tokens = _special_tokens(tokenizer)
        keep_special_text_ordinary(tokenizer)

        self.size: int = max(ids.values()) + 1
        self.dtype: Literal["uint16", "uint32"] = "uint16" if self.size <= 1 << 16 else "uint32"
        self.bos_ids = np.array([] if self.bos_id is None else [self.bos_id], np.uint32)
        self.eos_ids = np.array([self.eos_id], np.uint32)

    def __getstate__(self) -> dict[str, Any]:
        """For a worker. `tokenizers` does not pickle how it treats the text of special tokens."""
        return self.__dict__ | {"note": None, "parses": self.parses_special_tokens}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parses = state.pop("parses")
        self.__dict__.update(state, note=lambda text: None)
        self.tokenizer.encode_special_tokens = not parses

    def parse_special_tokens(self) -> None:
        """From now on, encode the text of a special token, such as "</s>", as that token's id."""
        self.tokenizer.encode_special_tokens = False

    @property
    def parses_special_tokens(self) -> bool:
        return not self.tokenizer.encode_special_tokens

    @property
    def chat_template(self) -> Any:
        """The template's text, a list of named ones, or None."""
        return self._config.get("chat_template")

    def for_chat(self, template: str | None, special_tokens: Sequence[str]) -> "Vocabulary":
        """A copy with another chat template and more special tokens.

        It encodes as transformers' class for it does, because that is what `apply_chat_template` uses.
        """
        pipeline, config = self._as_given(), self._config | self._roles
        if self.class_folder and (opened := open_with_its_class(self.class_folder)):
            pipeline, config = opened.pipeline, config | opened.config | {"eos_token": self.eos_token}
        pipeline.add_special_tokens([self.eos_token] if pipeline.token_to_id(self.eos_token) is None else [])
        pipeline.add_special_tokens([AddedToken(name, normalized=False) for name in special_tokens])
        if template:
            config["chat_template"] = template
        return Vocabulary(pipeline, config, self.note)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Encode each text with the tokenizer's own library, adding no BOS or EOS."""
        if self.sentencepiece is None:
            return self.encode_as_saved(texts)
        threads = int(os.environ.get("RAYON_NUM_THREADS") or -1)
        encoded = [np.array(ids, np.uint32) for ids in self.sentencepiece.encode(texts, num_threads=threads)]
        # sentencepiece never finds a special token in text, so the converted tokenizer takes the texts that hold one.
        names = self.special_tokens.values() if self.parses_special_tokens else ()
        holding = [index for index, text in enumerate(texts) if any(name in text for name in names)]
        for index, ids in zip(holding, self.encode_as_saved([texts[index] for index in holding]), strict=True):
            encoded[index] = ids
        return encoded

    def encode_as_saved(self, texts: list[str]) -> list[np.ndarray]:
        """Encode as the saved tokenizer.json will, even where a SentencePiece original exists."""
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        """Turn ids back into text, with the special tokens among them."""
        return self.tokenizer.decode([int(index) for index in ids], skip_special_tokens=False)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.eos_id} {self.tokenizer.to_str()}".encode()).hexdigest()

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each id stands for. Decoding ids one by one would miscount partial characters."""
        byte_level = "ByteLevel" in str(self.tokenizer.decoder) + str(self.tokenizer.pre_tokenizer)
        model = self.tokenizer.model
        continuation = model.continuing_subword_prefix if isinstance(model, models.WordPiece) else None
        lengths = np.zeros(self.size, np.int64)
        for token, index in self.tokenizer.get_vocab(with_added_tokens=False).items():
            if byte_level:
                lengths[index] = len(token)
            elif continuation:  # a WordPiece token stands for a space too, unless it continues a word
                lengths[index] = len(f" {token}".removeprefix(f" {continuation}").encode())
            elif re.fullmatch("<0x..>", token):
                lengths[index] = 1
            else:
                lengths[index] = len(token.replace("▁", " ").encode())
        for index, added in self.tokenizer.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        pipeline = self._as_given()
        config = self._config | self._roles
        if self.class_folder and (opened := open_with_its_class(self.class_folder)):
            config = self._config | opened.config | {"eos_token": self.eos_token}
            if opened.pipeline.token_to_id(self.eos_token) is None:
                opened.pipeline.add_special_tokens([self.eos_token])
            if same_ids(pipeline, opened.pipeline):
                pipeline = opened.pipeline
            else:
                self.note(
                    f"transformers' {opened.class_name} encodes some text otherwise than the tokenizer's own files "
                    "say. The shards and the saved tokenizer both follow the files."
                )
        save_tokenizer(folder, pipeline, config)
        if self.sentencepiece:
            (folder / "tokenizer.model").write_bytes(self.sentencepiece.serialized_model_proto())
            flush_to_disk(folder / "tokenizer.model")

    def _as_given(self) -> Tokenizer:
        """A copy of the tokenizer that adds and matches special tokens as it did before it was made ready."""
        pipeline = Tokenizer.from_str(self.tokenizer.to_str())
        pipeline.add_tokens(self._added_tokens)
        pipeline.post_processor = self._post_processor
        if any(pipeline.id_to_token(index) != name for index, name in _added_to_text(pipeline)):
            pipeline.post_processor = self.tokenizer.post_processor  # it would add an id that is not its token's
        return pipeline


def _named_tokens(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """The config's special tokens that the vocabulary has."""
    names = {role: token_name(config.get(role)) for role in _TOKEN_ROLES}
    return {role: name for role, name in names.items() if name and tokenizer.token_to_id(name) is not None}


def _special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {index: token.content for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def _usual_eos(tokenizer: Tokenizer) -> str:
    """Guess the EOS from the usual names.

    Special tokens come first: RoBERTa ends with </s>, but has GPT-2's EOS among its ordinary tokens.
    """
    special = _special_tokens(tokenizer).values()
    present = [name for name in _USUAL_EOS if tokenizer.token_to_id(name) is not None]
    return min(present, key=lambda name: name not in special, default=END_OF_TEXT)


def _added_to_text(tokenizer: Tokenizer) -> list[tuple[int, str]]:
    """The id and the name of each token that the tokenizer puts before or after a text."""
    encoding = tokenizer.encode("")
    return list(zip(encoding.ids, encoding.tokens, strict=False))


def _added_bos(tokenizer: Tokenizer) -> int | None:
    """The id that the tokenizer puts before a text, if it does."""
    encoding = tokenizer.encode("a")
    is_added = encoding.special_tokens_mask
    if not (is_added and is_added[0] and not all(is_added)):
        return None
    bos_id, name = encoding.ids[0], encoding.tokens[0]
    own_id = tokenizer.token_to_id(name)
    if tokenizer.id_to_token(bos_id) is None or own_id not in (None, bos_id):
        in_vocabulary = "has no such id" if own_id is None else f"gives that token id {own_id}"
        raise UserError(
            f"the tokenizer starts each text with the BOS {name} as id {bos_id}, but its vocabulary {in_vocabulary}. "
            "Correct the id under post_processor in its tokenizer.json."
        )
    return bos_id


def _add_only_bos(tokenizer: Tokenizer, bos_id: int | None) -> None:
    """Have the tokenizer add this BOS and nothing else: prep itself ends each document with the EOS."""
    start = [] if bos_id is None else [(tokenizer.id_to_token(bos_id), bos_id)]
    if tokenizer.num_special_tokens_to_add(is_pair=False) != len(start):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*(name for name, _ in start), "$A"], special_tokens=start
        )


def keep_special_text_ordinary(tokenizer: Tokenizer) -> None:
    """Have the name of a special token, such as "</s>", encoded as ordinary text when a document holds it."""
    tokenizer.encode_special_tokens = True
    # That stops the search for added tokens, but a Unigram model still finds "</s>" among its own pieces.
    special = _special_tokens(tokenizer)
    found = [
        text for index, text in sorted(special.items()) if index in tokenizer.encode(text, add_special_tokens=False).ids
    ]
    if found:
        pattern = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in found)
        breaker = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        before = tokenizer.pre_tokenizer
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([before, breaker]) if before else breaker


def save_tokenizer(folder: Path, pipeline: Tokenizer, config: dict[str, Any]) -> None:
    """Write tokenizer.json and its config, in a form that needs no tokenizer class of a particular model."""
    fields = {key: value for key, value in config.items() if key not in _LEFT_OUT and not key.endswith("_file")}
    fields = {
        "clean_up_tokenization_spaces": False,
        "padding_side": "right",  # migrations.py relies on this key being there
        **_without_unknown_tokens(fields, pipeline),
        "tokenizer_class": PLAIN_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_text(folder / TOKENIZER_JSON, pipeline.to_str())
    write_json(folder / TOKENIZER_CONFIG, dict(sorted(fields.items())))


def _without_unknown_tokens(config: dict[str, Any], pipeline: Tokenizer) -> dict[str, Any]:
    """Give special tokens as text, less those that have no id: transformers would add them, beyond the model's ids."""

    def known(token: Any) -> str | None:
        name = token_name(token)
        return name if name and pipeline.token_to_id(name) is not None else None

    kept: dict[str, Any] = {}
    for key, value in config.items():
        if key in _TOKEN_LISTS and isinstance(value, dict):
            kept[key] = {role: name for role, token in value.items() if (name := known(token))}
        elif key in _TOKEN_LISTS:  # transformers 4 takes a list only under the older name
            names = [*kept.get(_TOKEN_LISTS[0], []), *filter(None, map(known, value or []))]
            kept[_TOKEN_LISTS[0]] = list(dict.fromkeys(names))
        elif not (key.endswith("_token") and token_name(value)):
            kept[key] = value
        elif known(value):
            kept[key] = known(value)
    return kept


def same_ids(first: Tokenizer, second: Tokenizer) -> bool:
    """Whether two pipelines have one vocabulary, and give the same ids for ordinary text."""

    def ids(pipeline: Tokenizer) -> list[list[int]]:
        return [pipeline.encode(text, add_special_tokens=False).ids for text in PROBES]

    return first.get_vocab() == second.get_vocab() and ids(first) == ids(second)
