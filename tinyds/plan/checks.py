"""Checks that the data suits the model and the batch."""

import shlex

from tinyds.allow import Guard
from tinyds.data.boundaries import undivided_folders
from tinyds.data.packed import Corpus, PackedFolder
from tinyds.data.tokenizer import Tokenizer, open_tokenizer, same_tokenizer, tokenizer_folder
from tinyds.data.tokenizer_files import tokenizer_files
from tinyds.errors import UserError
from tinyds.model.files import config_file_of
from tinyds.model.probe import Traits
from tinyds.model.spec import ModelSpec
from tinyds.plan.plan import DataPlan, Plan

_MOST_SPARE_ROWS = 512  # by which models pad their vocabulary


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


def check_conversations_stay_apart(folder: PackedFolder, traits: Traits, name: str) -> None:
    if folder.is_chat and not traits.separates_documents:
        raise UserError(
            f"a {name} model would attend across the conversations that {folder.path} packs into each block. Choose "
            "an architecture such as llama, qwen3 or gpt2, which keeps them apart by their position_ids."
        )


def check_data(data: DataPlan, model: ModelSpec) -> None:
    for stream in data.corpus.train:
        if not stream.samples(data.seq_len):
            raise UserError(f"{stream.folder.path} holds less than one sequence. Lower data.seq_len, or leave it out.")
    for stream in (*data.corpus.train, *data.held_out.values()):
        if stream.folder.is_chat:
            check_blocks_stay_whole(stream.folder, data.seq_len, context=None)
        check_conversations_stay_apart(stream.folder, model.traits, model.name)
    if data.mask_documents and not model.traits.separates_documents:
        raise UserError(
            f"a {model.name} model would ignore data.mask_documents, and attend across documents. "
            "Turn it off, or choose an architecture such as llama, qwen3 or gpt2."
        )


def check_ranks_run_alike(model: ModelSpec, engine: str, ranks: int) -> None:
    """Refuse a model that would have each rank skip different modules, and so wait for different exchanges."""
    if ranks == 1:
        return
    skipping = [name for name in model.fields_read if name.endswith("layerdrop") and vars(model.config).get(name)]
    if skipping:
        raise UserError(
            f"model.{skipping[0]} has each rank skip different blocks, which they must all run to stay in step. Set "
            "it to 0, or train in one process."
        )
    blocks = model.anatomy.blocks if model.anatomy else ()
    for path in sorted(model.traits.sometimes_skipped):
        if path in blocks:
            raise UserError(
                f"{model.name} does not always run its block {path}, and all ranks must run the same blocks to stay in "
                "step. Run it and multiply its output by zero, or train in one process."
            )
        if engine.startswith("z3") and not any(path.startswith(f"{block}.") for block in blocks):
            raise UserError(
                f"{model.name} does not always run {path}, which is outside its blocks, and ZeRO-3 needs all ranks to "
                "run the same ones. Use FSDP2 or ZeRO-2."
            )


def rounds_its_alibi_bias(model: ModelSpec) -> bool:
    """Whether the model keeps that bias in the working precision, which blurs attention late in a long sequence."""
    return model.config.model_type == "bloom" or bool(getattr(model.config, "alibi", False))


def check_data_settings(data: DataPlan, guard: Guard) -> None:
    for folder in (*data.corpus.folders, *(stream.folder for stream in data.held_out.values())):
        for warning in folder.warnings:
            guard.warn(warning)
    undivided = undivided_folders(data.corpus, data.mask_before) if data.mask_documents else []
    for folder in undivided:
        problem = f"data.mask_documents has no effect on {folder.path}: no EOS or BOS divides its tokens into documents"
        if len(undivided) == len(data.corpus.train):
            guard.refuse("ignored-setting", problem, "Pack it with the documents apart, or turn that off")
        else:  # such as one book among the sources
            guard.warn(f"{problem}.")


def check_shard_size(shard_size: int, ranks: int) -> None:
    if ranks % shard_size:
        raise UserError(f"training.fsdp_shard_size {shard_size} must divide the {ranks} rank(s).")


def too_little_data(plan: Plan) -> str | None:
    """Why the data cannot fill one batch. That stops training but not planning, which a sample of the data serves."""
    if plan.data.samples >= plan.batch.size:
        return None
    return (
        f"the training data holds {plan.data.samples:,} sequence(s) of {plan.data.seq_len:,} tokens, too few for one "
        f"batch of {plan.batch.size:,}. Pack more text, or lower training.global_batch_size or data.seq_len."
    )


def tokenizer_of(corpus: Corpus, expected: str | None = None) -> Tokenizer:
    """Open the corpus's tokenizer. All its folders must share it, and it must match any that is `expected`."""
    primary = corpus.primary
    tokenizer = open_tokenizer(primary.tokenizer_path)
    for folder in corpus.folders:
        if folder is primary:
            continue
        packed_with = open_tokenizer(folder.tokenizer_path)
        _require_tokenizer(str(primary.tokenizer_path), tokenizer, folder, packed_with)
        if not has_ids_of(primary, folder):
            raise UserError(
                f"{primary.path} and {folder.path} differ in vocabulary or EOS. Pack both with one tokenizer."
            )
        if folder.is_chat and packed_with.chat_template not in (None, tokenizer.chat_template):
            raise UserError(f"{primary.path} and {folder.path} have different chat templates. Pack both with one.")
    if expected:
        _require_tokenizer(expected, open_tokenizer(expected), primary, tokenizer)
    return tokenizer


def has_ids_of(training: PackedFolder, other: PackedFolder) -> bool:
    """Whether a model for one folder has the ids and the EOS of another. Chat data may have added tokens."""
    ours, theirs = training.manifest, other.manifest
    fits = theirs.vocab_size <= ours.vocab_size if training.is_chat else theirs.vocab_size == ours.vocab_size
    return fits and theirs.eos_id == ours.eos_id


def check_models_tokenizer(model: str, data: PackedFolder, packed_with: Tokenizer, guard: Guard) -> None:
    """Refuse data that was packed for another model. Weights with no tokenizer pass if their rows fit the data's."""
    try:
        its_own = open_tokenizer(model)
    except UserError as error:
        rows, ids = config_file_of(model).get("vocab_size"), data.manifest.vocab_size
        if tokenizer_files(tokenizer_folder(model)):
            problem = f"the data's tokenizer cannot be compared with the model's: {str(error).removesuffix('.')}"
            guard.refuse("unchecked-tokenizer", problem, "Mend the model's tokenizer files")
        elif isinstance(rows, int) and rows > ids + _MOST_SPARE_ROWS:
            problem = f"{model} has no tokenizer, and {rows:,} token ids where {data.path} has {ids:,}"
            guard.refuse("unchecked-tokenizer", problem, "Put its tokenizer beside it, and pack the text with that")
        else:
            guard.warn(f"{model} has no tokenizer, so the data's is taken for its own.")
        return
    _require_tokenizer(model, its_own, data, packed_with)


def _require_tokenizer(name: str, expected: Tokenizer, data: PackedFolder, packed_with: Tokenizer) -> None:
    if not same_tokenizer(expected, packed_with):
        raise UserError(
            f"{data.path} was packed with another tokenizer than that of {name}. Pack the text again: "
            f"tinyds prep YOUR_TEXT --tokenizer {shlex.quote(name)} --out NEW_FOLDER"
        )
