"""Checks that a plan's data, held-out sets, ranks and disk suit its model, and warns of what looks unwise."""

import math
import shlex
import shutil
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tinyds.config.resolve import LENGTH_KEYS, Config
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.formatting import size
from tinyds.data.manifest import TOKENIZER
from tinyds.data.packed import Corpus, PackedFolder, TokenStream, check_blocks_stay_whole, has_ids_of, undivided_folders
from tinyds.losses.base import Loss
from tinyds.models.pretrained import listed
from tinyds.models.spec import ModelSpec
from tinyds.models.split_trial import obstacle_to_splitting
from tinyds.planning.plan import DataPlan, Plan
from tinyds.runs.run_folder import RunFolder
from tinyds.tokenization.tokenizer import DEFAULT_TEMPLATE, Tokenizer, open_tokenizer, same_tokenizer

_SPLITS = ("validation", "test", "train")  # the first of these that a folder has is scored

MANY_EPOCHS = 4  # past about this many passes, repeated data is worth much less than new data


def check_data(data: DataPlan, model: ModelSpec) -> None:
    for stream in data.corpus.train:
        if not stream.samples(data.seq_len):
            raise UserError(f"{stream.folder.path} holds less than one sequence. Lower data.seq_len, or leave it out.")
    for stream in (*data.corpus.train, *data.held_out.values()):
        if stream.folder.is_chat:
            check_blocks_stay_whole(stream.folder, data.seq_len, context=None)
    if data.mask_documents and not model.traits.separates_documents:
        raise UserError(
            f"a {model.name} model would ignore data.mask_documents, and attend across documents. "
            "Turn it off, or choose an architecture such as llama, qwen3 or gpt2."
        )


def check_pairs(config: Config, loss: Loss, data: DataPlan, guard: Guard) -> None:
    """Refuse pairs under a loss that would learn their rejected answers too, and a loss of pairs on other data."""
    name = config.settings.loss.type
    if not loss.takes_pairs:
        for stream in (*data.corpus.train, *data.held_out.values()):
            if stream.folder.has_pairs:
                raise UserError(
                    f"{stream.folder.path} holds preference pairs, whose rejected answers the loss {name} would take "
                    "for good ones. Use --config dpo, or loss.type=dpo."
                )
        return
    for folder in data.corpus.folders:
        if not folder.has_pairs:
            raise UserError(
                f"the loss {name} needs preference pairs, and {folder.path} holds none. Pack them with "
                "`tinyds prep PAIRS --preferences`."
            )
    if config.settings.training.sequence_parallel_size > 1:
        raise UserError(f"the loss {name} needs each pair on one rank, so training.sequence_parallel_size must be 1.")
    for key, value in config.settings.flat().items():
        is_dropout = key.startswith("model.") and key.endswith(("dropout", "pdrop", "layerdrop", "jitter_noise"))
        if loss.has_reference and is_dropout and value and config.stated(key) and not config.sources[key].is_record:
            guard.refuse(
                "ignored-setting", f"{key} has no effect, as the loss {name} runs without dropout", "Remove it"
            )


def check_returned_losses(model: ModelSpec, data: DataPlan, has_own_count: bool, guard: Guard) -> None:
    """Refuse to leave out a loss that a user's model returns, or to take it over the wrong tokens."""
    calling = model.structure.calling
    if calling.unexplained:
        guard.refuse(
            "unused-loss",
            f"{model.name} returns {listed(calling.unexplained)} with a gradient, which tinyds would not train on",
            "Return one scalar loss that has all that is to be trained on, and detach whatever is only for a log",
        )
    if calling.own_loss is None:
        return
    if calling.own_loss.ignored is None and any(folder.is_chat for folder in data.corpus.folders):
        raise UserError(
            f"the loss that {model.name} returns would score the users' turns too. Have it take targets, and pass over "
            "those that are -100."
        )
    if has_own_count:
        raise UserError(
            f"the loss that {model.name} returns is a mean over tokens, and loss.type counts something else. Move the "
            "model's term into that loss."
        )


def check_ranks_run_alike(model: ModelSpec, data: DataPlan, engine: str, ranks: int) -> None:
    """Refuse a model that would have each rank skip different modules, and so wait for different exchanges."""
    if ranks == 1:
        return
    skipping = [name for name in model.fields_read if name.endswith("layerdrop") and vars(model.config).get(name)]
    if skipping:
        raise UserError(
            f"model.{skipping[0]} has each rank skip different blocks, which they must all run to stay in step. Set "
            "it to 0, or train in one process."
        )
    lengths_differ = data.has_chats and not model.traits.separates_documents
    if engine.startswith("z3") and lengths_differ and model.traits.calls_follow_the_length:
        raise UserError(
            f"{model.name} calls its modules more often for a longer conversation, and ZeRO-3 needs all ranks to make "
            "the same calls. Use ZeRO-2."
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


def _check_templates(data: DataPlan, guard: Guard) -> None:
    """Refuse a chat template that was added after packing. The model would be saved with it, and trained on another."""
    for folder in data.corpus.folders:
        recorded, name = folder.manifest.tokenizer_sha256, f"{TOKENIZER}/{DEFAULT_TEMPLATE}"
        if folder.is_chat and recorded and name not in recorded and (folder.path / name).exists():
            problem = f"{folder.path / name} would replace the template that its conversations were packed with"
            guard.refuse("unchecked-tokenizer", problem, "Remove it, or pack them again with it as --chat-template")


def check_data_settings(data: DataPlan, guard: Guard) -> None:
    _check_templates(data, guard)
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


def check_lr_multipliers(patterns: Iterable[str], model: ModelSpec, guard: Guard) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in model.trained_roles):
            problem = f"{pattern} in training.lr_multipliers matches no parameter that is trained"
            example = next(iter(model.trained_roles))
            guard.refuse("ignored-setting", problem, f"A pattern must match a whole name, such as {example}")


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


def held_out_streams(paths: Sequence[str], corpus: Corpus, tokenizer: Tokenizer) -> dict[str, TokenStream]:
    """The split to score in each folder, under a name that no other folder and no source of a mixture has."""
    sources = corpus.streams("validation") if len(corpus.folders) > 1 else {}
    folders = {folder.path.resolve(): folder for folder in map(PackedFolder, paths)}
    for source in sources.values():  # which is scored already
        folders.pop(source.folder.path.resolve(), None)
    names = [path.name for path in folders]
    streams: dict[str, TokenStream] = {}
    for number, (name, folder) in enumerate(zip(names, folders.values(), strict=True), 1):
        folder.require_intact()
        _require_same_ids(folder, corpus.primary, tokenizer)
        distinct = f"{name}-{number}" if names.count(name) > 1 else name
        while distinct in sources or distinct in streams:
            distinct += "-eval"
        streams[distinct] = _untrained_split(folder, corpus)
    return streams


def _require_same_ids(folder: PackedFolder, training: PackedFolder, tokenizer: Tokenizer) -> None:
    if not (has_ids_of(training, folder) and same_tokenizer(tokenizer, open_tokenizer(folder.tokenizer_path))):
        raise UserError(
            f"{folder.path}, in data.eval_path, was packed with another tokenizer than {training.path}. Pack it again: "
            f"tinyds prep YOUR_TEXT --tokenizer {shlex.quote(str(training.tokenizer_path))} --out NEW_FOLDER"
        )


def _untrained_split(folder: PackedFolder, corpus: Corpus) -> TokenStream:
    split = next(filter(folder.has, _SPLITS), _SPLITS[0])
    stream = folder.stream(split)
    trained_on = {shard.sha256 for source in corpus.train for shard in source.folder.manifest.splits["train"].shards}
    if any(shard.sha256 in trained_on for shard in folder.manifest.splits[split].shards):
        raise UserError(
            f"{folder.path}, in data.eval_path, is not held out: data.path trains on the tokens of its {split} split. "
            "Give another folder, or pack this one with a validation split of its own."
        )
    return stream


def check_splitting(size: int, ranks: int, model: ModelSpec, data: DataPlan) -> None:
    """Refuse a split over `size` ranks that does not fit the job, or that would change the model's results."""
    if size == 1:
        return
    if ranks % size:
        raise UserError(
            f"training.sequence_parallel_size {size} must divide the {ranks} rank(s). Run on a multiple of {size} "
            "ranks (`tinyds plan` takes --world-size), or set training.sequence_parallel_size=1."
        )
    if data.seq_len < size:
        raise UserError(
            f"a sequence of {data.seq_len} token(s) cannot be split over {size} ranks. Lower "
            "training.sequence_parallel_size, or raise data.seq_len."
        )
    if data.has_chats and not model.traits.separates_documents:
        raise UserError(
            f"a {model.name} model runs each conversation alone, so training.sequence_parallel_size must be 1."
        )
    if obstacle := obstacle_to_splitting(model, data.seq_len, size, data.corpus.primary.manifest.vocab_size):
        raise UserError(
            f"training.sequence_parallel_size cannot split the sequences of this {model.name} model, because "
            f"{obstacle}. Set it to 1, or choose an architecture such as llama, qwen3 or gpt2, with sdpa attention."
        )


def checkpoint_bytes(plan: Plan) -> int:
    return plan.workload.state.weights + plan.workload.state.moments


def disk_bytes(plan: Plan) -> int:
    """The run's most disk: the checkpoints that are kept, the best, the one being written, and the final model."""
    steps = plan.steps - plan.start.position.step
    checkpoints = math.ceil(steps / (plan.training.save_steps or plan.steps))
    if plan.training.save_total_limit:
        checkpoints = min(checkpoints, plan.training.save_total_limit + 2)
    if plan.training.keep_steps:
        checkpoints += steps // plan.training.keep_steps
    return checkpoints * checkpoint_bytes(plan) + 4 * plan.model.size.parameters


def data_cache_bytes(plan: Plan) -> int:
    """The disk that each node needs for the data that is in object storage."""
    streams = [(folder, split) for folder in plan.data.corpus.folders for split in folder.shards]
    streams += [(stream.folder, stream.split) for stream in plan.data.held_out.values()]
    return sum(
        folder.mirror.objects[shard.file].size
        for folder, split in streams
        if folder.mirror
        for shard in folder.manifest.splits[split].shards
    )


def warnings_about(plan: Plan) -> list[str]:
    schedule, found = plan.schedule, []
    if schedule.warmup_steps > plan.steps and schedule.lr_scheduler_type != "constant":
        found.append(
            f"the warmup of {schedule.warmup_steps:,} steps is longer than the run of {plan.steps:,}, so the "
            "learning rate never reaches its peak. Lower training.warmup_steps."
        )
    if plan.training.precision == "bf16" and rounds_its_alibi_bias(plan.model):
        found.append(
            f"{plan.model.name} rounds its ALiBi bias to bf16, which blurs attention late in a long sequence. Use "
            "model.model_type=mpt, or training.precision=fp32."
        )
    corpus = plan.data.corpus
    is_the_presets_length = plan.data.has_chats and plan.stated.isdisjoint(LENGTH_KEYS) and len(corpus.folders) == 1
    starts = plan.start.position.starts(corpus.identity(), plan.data.seq_len).values()
    for stream, weight, start in zip(corpus.train, corpus.weights, starts, strict=True):
        taken = start.taken + plan.epochs * plan.data.samples * weight / sum(corpus.weights)
        passes = taken / stream.samples(plan.data.seq_len)
        if passes > MANY_EPOCHS and not is_the_presets_length:
            found.append(
                f"the run makes {passes:,.1f} passes (epochs) over {stream.folder.path}, so the model may memorize "
                "it. Pack more text, or shorten the run."
            )
    run = RunFolder(plan.training.output_dir)
    nearest = next(path for path in (run.path.absolute(), *run.path.absolute().parents) if path.exists())
    needed = disk_bytes(plan) - len(run.checkpoints.steps()) * checkpoint_bytes(plan)
    if needed > (free := shutil.disk_usage(nearest).free):
        found.append(
            f"checkpoints need {size(needed)} of disk, and {nearest} has {size(free)} free. Free some, or lower "
            "training.save_total_limit."
        )
    return found
