"""Checks that the data suits the model and the batch."""

from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.data.boundaries import undivided_folders
from tinyds.data.checks import check_blocks_stay_whole
from tinyds.models.checks import check_conversations_stay_apart
from tinyds.models.spec import ModelSpec
from tinyds.planning.plan import DataPlan, Plan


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
    blocks = model.structure.blocks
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
