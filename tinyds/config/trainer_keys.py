"""`transformers.TrainingArguments` keys that are not ours: translated, passed over with a warning, or refused."""

import importlib.util
from typing import Any, get_args

from tinyds.config.schema import TrackerName
from tinyds.core.errors import UserError, did_you_mean

_RENAMED = {"activation_checkpointing": "gradient_checkpointing", "evaluation_strategy": "eval_strategy"}
_ADAMW = ("adamw_torch", "adamw_torch_fused")
_SWITCHES = ("true", "false", "yes", "no", "on", "off")
_TRACKERS = get_args(TrackerName)
_NO_TRACKER = ("tensorboard", "none", "false", "")  # TensorBoard is always on

# These cannot change the trained weights.
HARMLESS = frozenset(
    """
    accelerator_config activation_checkpointing_kwargs average_tokens_across_devices batch_eval_metrics bf16_full_eval
    dataloader_drop_last dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers
    ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug disable_tqdm do_eval do_predict
    enable_jit_checkpoint eval_accumulation_steps eval_delay eval_do_concat_batches
    eval_use_gather_object fp16_full_eval gradient_checkpointing_kwargs greater_is_better hub_always_push hub_strategy
    hub_token include_for_metrics include_num_input_tokens_seen include_tokens_per_second label_names
    length_column_name liger_kernel_config local_rank log_level log_level_replica log_on_each_node logging_dir
    logging_first_step logging_nan_inf_filter metric_for_best_model overwrite_output_dir per_device_eval_batch_size
    prediction_loss_only project remove_unused_columns restore_callback_states_from_checkpoint
    save_on_each_node save_only_model save_safetensors skip_memory_metrics torch_compile_backend torch_compile_mode
    torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id use_cache use_liger_kernel
    """.split()  # noqa: SIM905
)

# These can, unless they are off. Each has its way out.
CONSEQUENTIAL = {
    "auto_find_batch_size": "Set per_device_train_batch_size; `tinyds plan` estimates its memory",
    "data_seed": "seed decides the order of the data",
    "deepspeed": "Pass the file with --ds_config",
    "fsdp": "Set engine: fsdp",
    "fsdp_config": "See the fsdp_ settings",
    "full_determinism": "Remove it; runs on CPU already repeat exactly",
    "group_by_length": "Remove it; packed sequences have one length",
    "hub_revision": "Remove it; uploads go to the main branch",
    "ignore_data_skip": "Remove it; resuming at the right place takes no time",
    "label_smoothing_factor": "Remove it",
    "load_best_model_at_end": "Remove it; the best checkpoint is kept, and `tinyds export --best` takes it",
    "lr_scheduler_kwargs": "Set min_lr_ratio or decay_steps",
    "neftune_noise_alpha": "Remove it",
    "no_cuda": "Set CUDA_VISIBLE_DEVICES to nothing",
    "optim_target_modules": "Remove it",
    "parallelism_config": "Set engine",
    "train_sampling_strategy": "Remove it; samples come in a random order",
    "use_cpu": "Set CUDA_VISIBLE_DEVICES to nothing",
}


def translate_trainer_keys(values: dict[str, Any], origin: str) -> tuple[dict[str, Any], list[str]]:
    """Rewrite flat `values` in our own settings. Also returns warnings about what was ignored."""
    others = {key: value for key, value in values.items() if not key.startswith("training.")}
    names = {key.removeprefix("training."): value for key, value in values.items() if key not in others}
    training = {_RENAMED.get(name, name): value for name, value in names.items()}

    _translate_precision(training, origin)
    warnings = _translate_strategies(training, origin) + _translate_trackers(training, origin)
    if training.get("optim") in _ADAMW:
        training["optim"] = "adamw"
    if training.get("optim_args", {}) in (None, ""):  # Trainer's words for none
        del training["optim_args"]
    ratio = training.pop("warmup_ratio", None)
    if ratio is not None and not training.get("warmup_steps"):
        if not isinstance(ratio, int | float) or not 0 <= ratio < 1:
            raise UserError(f"{origin}: training.warmup_ratio must be at least 0 and below 1, not {ratio}.")
        training["warmup_steps"] = ratio
    if training.get("max_steps") == -1:  # Trainer's word for "unset"
        del training["max_steps"]
    if str(training.get("resume_from_checkpoint")).lower() in _SWITCHES:  # a run always resumes
        del training["resume_from_checkpoint"]
    if training.get("resume_from_checkpoint") == "":  # as a script's empty variable gives
        training["resume_from_checkpoint"] = None
    if not training.pop("do_train", True):
        raise UserError(f"{origin}: training.do_train is false. To evaluate without training, use `tinyds eval`.")

    ignored = []
    for name in [name for name in training if name in HARMLESS or name in CONSEQUENTIAL]:
        value = training.pop(name)
        is_on = value and value != "random"  # the sampling strategy that tinyds has
        if is_on and name in CONSEQUENTIAL:
            raise UserError(
                f"{origin}: training.{name} is a TrainingArguments key that tinyds does not implement, and it could "
                f"change the result. {CONSEQUENTIAL[name]}."
            )
        ignored.append(name)
    if ignored:
        warnings.append(
            f"{origin}: ignoring TrainingArguments keys that tinyds does not implement and that cannot change the "
            f"result: {', '.join(ignored)}."
        )
    return others | {f"training.{name}": value for name, value in training.items()}, warnings


def _translate_precision(training: dict[str, Any], origin: str) -> None:
    switches = {name: training.pop(name) for name in ("bf16", "fp16") if name in training}
    if not all(isinstance(on, bool) for on in switches.values()):
        raise UserError(f"{origin}: training.bf16 and training.fp16 take true or false. Or set training.precision.")
    asked: set[str] = {name for name, is_on in switches.items() if is_on}
    if training.get("precision", "auto") != "auto":
        asked.add(str(training["precision"]))
    if len(asked) > 1:
        raise UserError(f"{origin} asks for both {' and '.join(sorted(asked))}. Keep one.")
    if asked:
        training["precision"] = asked.pop()
    elif switches:
        training.setdefault("precision", "fp32")


def _translate_strategies(training: dict[str, Any], origin: str) -> list[str]:
    warnings = []
    for action in ("logging", "eval", "save"):
        strategy = training.pop(f"{action}_strategy", "steps")
        if strategy in ("no", False):  # YAML reads a bare no as false
            training[f"{action}_steps"] = 0
        elif strategy in ("epoch", "best"):
            warnings.append(f"{origin}: {action}_strategy {strategy} is not implemented, so {action}_steps applies.")
        elif strategy != "steps":
            raise UserError(f"{origin}: training.{action}_strategy takes steps, epoch or no, not {strategy}.")
    return warnings


def _translate_trackers(training: dict[str, Any], origin: str) -> list[str]:
    """Make report_to a list of our trackers. Trainer knows others, so a name that is not ours is only a warning."""
    if "report_to" not in training:
        return []
    given = training["report_to"]
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    names = [str(item).strip().lower() for item in items]
    training["report_to"] = [
        tracker for tracker in _TRACKERS if tracker in names or ("all" in names and importlib.util.find_spec(tracker))
    ]
    return [
        f"{origin}: ignoring {name} in training.report_to, which takes {' and '.join(_TRACKERS)}."
        f"{did_you_mean(name, _TRACKERS)}"
        for name in names
        if name not in (*_TRACKERS, *_NO_TRACKER, "all")
    ]
