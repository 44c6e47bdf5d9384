"""Checks that packed folders suit each other, a tokenizer and a length of sequence."""

import shlex

from tinyds.core.errors import UserError
from tinyds.data.packed import Corpus, PackedFolder
from tinyds.tokenization.tokenizer import Tokenizer, open_tokenizer, same_tokenizer


def sequence_length(asked: int | None, is_stated: bool, corpus: Corpus, context: int | None) -> int:
    """The length that was asked for, or else the data's block size, at most the model's context.

    Blocks of conversations cannot be cut, so their size overrules a length that the user has not stated.
    """
    chat_folders = [folder for folder in corpus.folders if folder.is_chat]
    if chat_folders and not (asked and is_stated):
        asked = max(folder.manifest.block_size for folder in chat_folders)
    for folder in chat_folders:
        check_blocks_stay_whole(folder, asked or 0, context)
    if asked and context and asked > context:
        raise UserError(
            f"a sequence of {asked:,} tokens is longer than the model's context of {context:,}. Shorten it, or "
            "raise model.max_position_embeddings, or whatever your own class calls that."
        )
    block_size = corpus.primary.manifest.block_size
    return asked or min(block_size, context or block_size)


def check_blocks_stay_whole(folder: PackedFolder, seq_len: int, context: int | None) -> None:
    """Refuse a length of sequence, or a context, that would cut a chat folder's conversations."""
    block_size = folder.manifest.block_size
    if context and block_size > context:
        problem, size = f"the model's context is {context:,}", min(context, seq_len)
    elif seq_len % block_size:
        problem, size = f"sequences of {seq_len:,} would cut them", seq_len
    else:
        return
    raise UserError(
        f"{folder.path} holds conversations in blocks of {block_size:,} tokens, and {problem}. Pack them again with "
        f"--block-size {size}."
    )


def tokenizer_of(corpus: Corpus, expected: str | None = None) -> Tokenizer:
    """Open the corpus's tokenizer. All its folders must share it, and it must match any that is `expected`."""
    primary = corpus.primary
    tokenizer = open_tokenizer(primary.tokenizer_path)
    for folder in corpus.folders:
        if folder is primary:
            continue
        packed_with = open_tokenizer(folder.tokenizer_path)
        require_tokenizer(str(primary.tokenizer_path), tokenizer, folder, packed_with)
        if not has_ids_of(primary, folder):
            raise UserError(
                f"{primary.path} and {folder.path} differ in vocabulary or EOS. Pack both with one tokenizer."
            )
        if folder.is_chat and packed_with.chat_template not in (None, tokenizer.chat_template):
            raise UserError(f"{primary.path} and {folder.path} have different chat templates. Pack both with one.")
    if expected:
        require_tokenizer(expected, open_tokenizer(expected), primary, tokenizer)
    return tokenizer


def has_ids_of(training: PackedFolder, other: PackedFolder) -> bool:
    """Whether a model for one folder has the ids and the EOS of another. Chat data may have added tokens."""
    ours, theirs = training.manifest, other.manifest
    fits = theirs.vocab_size <= ours.vocab_size if training.is_chat else theirs.vocab_size == ours.vocab_size
    return fits and theirs.eos_id == ours.eos_id


def require_tokenizer(name: str, expected: Tokenizer, data: PackedFolder, packed_with: Tokenizer) -> None:
    if not same_tokenizer(expected, packed_with):
        raise UserError(
            f"{data.path} was packed with another tokenizer than that of {name}. Pack the text again: "
            f"tinyds prep YOUR_TEXT --tokenizer {shlex.quote(name)} --out NEW_FOLDER"
        )
