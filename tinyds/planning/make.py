"""From the layered settings to a plan. Every mistake that can be found before an engine is built is found here."""

from collections.abc import Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import Any

from tinyds.config.batch import Batch, count_steps, split_batch, token_budget, whole_steps
from tinyds.config.ds_config.resolve import ZeroConfig, resolve_zero_config
from tinyds.config.kept import defaults_to_keep, with_kept_defaults
from tinyds.config.resolve import DEFAULT, LENGTH_KEYS, SCHEDULER, Config
from tinyds.config.schema import ResolvedTraining, TrainingSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.data.packed import Corpus, document_start_id, sequence_length, tokenizer_of
from tinyds.data.tasks import encode_task, read_tasks
from tinyds.engines.layouts import Layout, layouts_of
from tinyds.models.checks import check_models_tokenizer
from tinyds.models.config import context_of
from tinyds.models.spec import ModelSpec
from tinyds.planning import branch, checks, recipe
from tinyds.planning.code import changed_code, load_own_code, require_trust_in_a_record
from tinyds.planning.frozen import plan_frozen_model, with_saved_reference
from tinyds.planning.loss import plan_loss, try_own_loss
from tinyds.planning.model import CONTEXT_ORIGIN, plan_model, with_trained_context
from tinyds.planning.optimizer import plan_optimizer, try_own_schedule, with_own_schedule
from tinyds.planning.plan import DERIVED, DataPlan, Plan, Start, layout_engine, schedule_for, usable_context
from tinyds.planning.workload import Workload, candidate_batches, fit
from tinyds.runs.locate import branch_point, state_so_far
from tinyds.runs.state import TrainerState
from tinyds.runtime.hardware import Machine, choose_precision
from tinyds.tokenization.tokenizer import Tokenizer

_LENGTHS_IN_STEPS = ("warmup_steps", "decay_steps", "logging_steps", "eval_steps", "save_steps")


def make_plan(config: Config, machine: Machine) -> Plan:
    """Work out, in this order: where the run goes on from, its model and data, how it is run, and its optimizer."""
    output_dir, branch_from = config.settings.training.output_dir, config.settings.training.resume_from_checkpoint
    corpus = Corpus(config.settings.data.path)
    tokenizer = tokenizer_of(corpus, expected=config.settings.model.tokenizer_name)
    saved = state_so_far(output_dir, branch_from)
    has_own_state = (state_so_far(output_dir, branch_from=None) if branch_from else saved) is not None
    if saved:
        config = with_kept_defaults(config, saved.defaults, saved.settings)
    training, warnings = config.settings.training, list(config.warnings)
    guard = Guard(training.allow, warnings.append, has_begun=has_own_state)
    model_guard = Guard(training.allow, warnings.append, has_begun=saved is not None)  # a branch has its parent's
    for refusal in config.refusals:
        guard.refuse(*refusal)
    require_trust_in_a_record(config, has_own_state)

    config = recipe.with_context(config)
    config = with_trained_context(config, corpus, saved)
    model = plan_model(config, corpus.primary, tokenizer, saved, model_guard)
    data = _data(config, corpus, tokenizer, model)
    seq_len, width = data.seq_len, model.config.hidden_size
    context, vocabulary = usable_context(model, seq_len), model.config.vocab_size
    tasks = tuple(encode_task(task, tokenizer, context, vocabulary) for task in read_tasks(training.eval_tasks))
    start = _start(None if has_own_state else branch_from, saved, data, guard)
    code = load_own_code(config)
    if saved:
        warnings += [f"{change} since step {saved.progress.step:,}." for change in changed_code(code, saved)]
    config = with_saved_reference(config, saved)
    loss, loss_settings = plan_loss(config, code.get("loss.type"), guard)
    checks.check_pairs(config, loss, data, guard)
    teacher = plan_frozen_model(config, loss, model, data, saved, guard)
    if teacher:
        checks.check_data(data, teacher.spec)
    if "loss.type" in code:
        loss = try_own_loss(loss, loss_settings.type, model, teacher, data, training.sequence_parallel_size > 1, guard)
    checks.check_returned_losses(model, data, loss.own_count is not None, guard)
    own_optimizer, config = plan_optimizer(config, code.get("training.optim"), model, guard)
    config = with_own_schedule(config, code.get(SCHEDULER), guard)
    checks.check_data_settings(data, guard)
    if config.stated("training.lr_multipliers"):
        checks.check_lr_multipliers(training.lr_multipliers, model, guard)
    if saved and start.is_new_branch:
        branch.check_repository(training, saved, guard)

    engine = _engine(config, machine.ranks)
    precision = _precision(config, model, machine, saved, warnings)
    compiled = machine.on_gpu if training.torch_compile == "auto" else training.torch_compile
    if compiled and data.has_documents_apart and not model.traits.separates_documents:
        warnings.append(f"{model.name} runs each conversation alone, in ever new shapes, so it is not compiled.")
        compiled = False
    zero, zero_warnings = _zero(config, engine, precision, model)
    for spec in (model, teacher.spec) if teacher else (model,):
        checks.check_ranks_run_alike(spec, data, layout_engine(engine, zero), machine.ranks)
        checks.check_splitting(training.sequence_parallel_size, machine.ranks, spec, data)
    workload = Workload(
        model,
        teacher,
        seq_len,
        data.has_documents_apart,
        precision,
        own_optimizer or training.optim,
        training.gradient_checkpointing,
        compiled,
        machine,
        loss.has_reference and not teacher,
    )
    if saved is None:  # a run that has begun keeps its length
        config = recipe.with_chat_passes(config, data.samples, width)
    parameters, flops_per_token = model.size.trained_parameters, workload.flops_per_token
    budget = token_budget(config.settings.training, data.samples * seq_len, parameters, flops_per_token)
    config = recipe.with_batch(config, float(budget) if budget else None, width, seq_len, data.samples)
    config = recipe.with_chat_batch(config, data.samples)
    kept_batch = _batch_to_keep(saved, model, start)
    layout, batch = _layout_and_batch(config, workload, layout_engine(engine, zero), kept_batch)
    warnings += zero_warnings + _batch_warnings(config, batch, kept_batch, start)

    steps = _lengths(training, budget, batch, seq_len, start)["max_steps"]
    _check_skip_steps(training.skip_steps, steps, saved, guard)
    config = recipe.with_rates(config, steps, batch.size * seq_len, width)
    derived: dict[str, Any] = {"engine": engine, "precision": precision, "torch_compile": compiled}
    derived |= batch.as_settings() | _layout_settings(layout, training, machine)
    derived |= _lengths(config.settings.training, budget, batch, seq_len, start)
    if training.eval_on_start is None:
        derived["eval_on_start"] = bool(model.settings.pretrained)
    values = dict(config.settings.training) | derived
    resolved = ResolvedTraining.model_validate(values | {"cooldown_steps": None})  # it has become a schedule
    if SCHEDULER in code:
        try_own_schedule(code[SCHEDULER], resolved.max_steps)
    if saved:
        branch.check_learning_rate(config, schedule_for(resolved, code), saved, guard)

    allowed = tuple(sorted({*training.allow, *guard.lifted, *model_guard.lifted}))
    return Plan(
        machine=machine,
        model=model,
        lora=config.settings.lora,
        teacher=teacher,
        loss=loss,
        loss_settings=loss_settings,
        own_optimizer=own_optimizer,
        code=MappingProxyType(code),
        data=data,
        start=start,
        training=resolved.model_copy(update={"allow": allowed}),
        zero=zero,
        defaults=defaults_to_keep(config, saved.defaults if saved else {}, not_from=[CONTEXT_ORIGIN]),
        tasks=tasks,
        origins=dict.fromkeys((f"loss.{name}" for name, _ in loss_settings), DEFAULT) | _origins(config, values),
        stated=frozenset(filter(config.stated, config.sources)),
        given=MappingProxyType(config.given()),
        warnings=tuple(warnings),
    )


def _layout_and_batch(config: Config, workload: Workload, engine: str, kept_batch: int | None) -> tuple[Layout, Batch]:
    """The layout and the micro-batch that fit in memory, of those that the settings leave open."""
    training, machine, seq_len = config.settings.training, workload.machine, workload.seq_len
    batch = split_batch(config, machine.ranks, seq_len, kept_batch)
    batches = candidate_batches(batch, workload, training)
    layouts = layouts_of(engine, training, machine)
    checks.check_shard_size(layouts[0].shard_size, machine.ranks)
    return fit(workload, layouts, batches)


def _data(config: Config, corpus: Corpus, tokenizer: Tokenizer, model: ModelSpec) -> DataPlan:
    settings = config.settings.data
    seq_len = sequence_length(settings.seq_len, config.stated("data.seq_len"), corpus, context_of(model.config))
    mask_before = document_start_id(corpus, tokenizer) if settings.mask_documents else None
    held_out = checks.held_out_streams(settings.eval_path, corpus, tokenizer)
    data = DataPlan(corpus, tokenizer, seq_len, settings.mask_documents, mask_before, settings.eval_path, held_out)
    checks.check_data(data, model)
    return data


def _start(branch_from: str | None, saved: TrainerState | None, data: DataPlan, guard: Guard) -> Start:
    """Where the run starts. A branch's new data must have its parent's tokenizer."""
    start = branch.start_of(saved, branch_from, data)
    if saved and start.is_new_branch and saved.data != data.corpus.identity():
        parent = branch_point(start.lineage[-1].checkpoint).path
        check_models_tokenizer(str(parent), data.corpus.primary, data.tokenizer, guard)
    return start


def _precision(config: Config, model: ModelSpec, machine: Machine, saved: TrainerState | None, notes: list[str]) -> str:
    """The stated precision, or else the machine's. A model with ALiBi gets fp32, unless its run began in 16 bits."""
    asked = config.settings.training.precision
    disabled = config.ds_config.disabled_precisions if config.ds_config else ()
    native = choose_precision(asked, machine.native_precision, disabled)
    if asked != "auto" or native == "fp32" or not checks.rounds_its_alibi_bias(model):
        return native
    if saved and saved.settings["training.precision"] != "fp32":
        return native
    notes.append(f"{model.name} would round its ALiBi bias to {native}, so it trains in fp32, which is slower.")
    return "fp32"


def _origins(config: Config, training: dict[str, Any]) -> dict[str, str]:
    """Where each setting came from, given the final values of the training settings."""
    origins = {key: config.origin(key) for key in config.settings.flat()}
    for name, given in config.settings.training:
        if training[name] != given:
            origins[f"training.{name}"] = DERIVED
    if config.settings.data.seq_len is None:
        origins["data.seq_len"] = DERIVED
    return origins


def _batch_to_keep(saved: TrainerState | None, model: ModelSpec, start: Start) -> int | None:
    """The global batch of the run that is being resumed, if there is one."""
    if saved is None or branch.model_changes(saved, model, start):
        return None
    return saved.settings["training.global_batch_size"]


def _lengths(
    training: TrainingSettings, budget: Fraction | None, batch: Batch, seq_len: int, start: Start
) -> dict[str, Any]:
    """The run's length and its intervals, in whole steps. A cooldown brings its own length and schedule."""
    cooldown = branch.cooldown(training.cooldown_steps, start) if training.cooldown_steps else {}
    steps = cooldown.get("max_steps") or training.max_steps or 0
    if budget and not cooldown:
        position = start.position
        # Epochs are passes over the present data. The other lengths count every token since the first step.
        is_in_epochs = not (training.max_tokens or training.max_flops or training.tokens_per_parameter)
        spent = position.sample * seq_len if is_in_epochs else position.tokens
        steps = position.step + max(0, count_steps(training, budget - spent, batch.size * seq_len))
    length = {key.removeprefix("training."): None for key in LENGTH_KEYS} | {"max_steps": steps}
    return length | {name: whole_steps(getattr(training, name), steps) for name in _LENGTHS_IN_STEPS} | cooldown


def _check_skip_steps(skip_steps: Sequence[int], steps: int, saved: TrainerState | None, guard: Guard) -> None:
    """A step past the end is a slip, which would train on the one that was meant. A parent's may lie there."""
    inherited = saved.settings["training.skip_steps"] if saved else []
    if beyond := [step for step in skip_steps if step > steps and step not in inherited]:
        problem = f"training.skip_steps has {beyond[0]}, and the run ends at step {steps}"
        guard.refuse("ignored-setting", problem, "Correct that, or remove it")


def _batch_warnings(config: Config, batch: Batch, kept: int | None, start: Start) -> list[str]:
    """Warn if a stated micro-batch has changed a preset's global batch, or has not changed that of a branch."""
    training = config.settings.training
    factors = (training.per_device_train_batch_size, training.gradient_accumulation_steps)
    if start.is_new_branch and all(factors) and factors != (batch.micro, batch.accumulation):
        return [f"the branch keeps its parent's global batch of {kept}. To change it, set training.global_batch_size."]
    if kept or not training.per_device_train_batch_size or training.global_batch_size in (None, batch.size):
        return []
    return [
        f"a micro-batch of {batch.micro} on {batch.data_ranks} data-parallel rank(s) does not divide the global batch "
        f"of {training.global_batch_size} ({config.origin('training.global_batch_size')}), so that becomes "
        f"{batch.size}."
    ]


def _zero(config: Config, engine: str, precision: str, model: ModelSpec) -> tuple[ZeroConfig | None, list[str]]:
    if config.ds_config is None:
        return None, []
    if engine != "zero":
        return None, [f"the engine is {engine}, so the ZeRO settings in {config.ds_config.origin} are unused."]
    max_grad_norm = config.settings.training.max_grad_norm
    return resolve_zero_config(config.ds_config, max_grad_norm, precision, model.config.hidden_size)


def _layout_settings(layout: Layout, training: TrainingSettings, machine: Machine) -> dict[str, Any]:
    """The settings that give a layout. Those of other engines stay as stated, or else take the least memory."""
    stated_shard_size = machine.ranks_per_node if training.fsdp_shard_size == "node" else training.fsdp_shard_size
    values = {
        "fsdp_shard_size": stated_shard_size or machine.ranks,
        "fsdp_reshard_after_forward": training.fsdp_reshard_after_forward is not False,
        "zero_reduce_every_micro_batch": training.zero_reduce_every_micro_batch is not False,
    }
    return values | layout.as_settings()


def _engine(config: Config, ranks: int) -> str:
    asked = config.settings.training.engine
    if asked == "single" and ranks > 1:
        raise UserError(f"engine single cannot run on {ranks} ranks. Set training.engine=auto.")
    if asked != "auto":
        return asked
    if config.ds_config:
        return "zero"
    return "fsdp" if ranks > 1 else "single"
