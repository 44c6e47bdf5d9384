"""Every key that a ds_config may have, what tinyds does with it, and the review of a file by those rules.

Any other key is unknown. A test holds the table to the installed DeepSpeed, and another trains with each key that is
passed on.
"""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from tinyds.config.ds_config.file import DsConfig, unknown_key, without_autos
from tinyds.config.ds_config.translate import LARGEST_SCALE_POWER
from tinyds.config.schema import TrainingSettings
from tinyds.core.formatting import shown


class Fate(Enum):
    TRANSLATED = "becomes one of our settings"
    PASSED_ON = "goes to DeepSpeed"
    IGNORED = "is dropped, with a warning"
    REFUSED = "is an error"


class KeyRule(NamedTuple):
    """What happens to a key. That of an ignored or refused block covers the keys inside it."""

    fate: Fate
    reason: str = ""
    off: tuple[Any, ...] = ()  # values that ask for nothing, and are dropped in silence
    choices: tuple[Any, ...] = ()  # if given, the only values that are passed on


def _translated(names: str) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), KeyRule(Fate.TRANSLATED))


def _passed_on(names: str) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), KeyRule(Fate.PASSED_ON))


def _one_of(names: str, choices: tuple[Any, ...], reason: str) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), KeyRule(Fate.PASSED_ON, reason, choices=choices))


def _ignored(names: str, reason: str, off: tuple[Any, ...] = (False,)) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), KeyRule(Fate.IGNORED, reason, off))


def _refused(names: str, reason: str, off: tuple[Any, ...] = (False,)) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), KeyRule(Fate.REFUSED, reason, off))


def _inside(block: str, rules: dict[str, KeyRule]) -> dict[str, KeyRule]:
    return {f"{block}.{name}": rule for name, rule in rules.items()}


_OWN_OPTIMIZER = "it needs DeepSpeed's own optimizer"
_OWN_CHECKPOINTS = "tinyds writes its own checkpoints"
_OWN_LOGS = "tinyds logs to the run's own metrics.jsonl and tensorboard/, and to the trackers in training.report_to"
_OWN_DATA = "tinyds loads and orders the data itself"
_FP32_STATE = "master weights and optimizer state are always fp32"
_NOT_SPLIT = "tinyds has no tensor, pipeline or expert parallelism"
_NO_NVME = "offload goes to the CPU only"
_PRECISION = "training.precision decides every type"
_REMOVED = "DeepSpeed has removed that feature"
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
FP32_NAMES = ("fp32", "float32", "float", "torch.float32")
_DTYPES = (*FP32_NAMES, "bf16", "bfloat16", "torch.bfloat16", "fp16", "float16", "half", "torch.float16")

_TOP_LEVEL = {
    **_translated("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"),
    **_translated("sequence_parallel_size"),
    **_translated("optimizer scheduler"),  # translate.py has the keys inside these two
    **_passed_on("zero_optimization bf16 fp16 torch_autocast data_types timers comms_logger flops_profiler"),
    **_passed_on("steps_per_print wall_clock_breakdown memory_breakdown dump_state disable_python_gc"),
    **_one_of("log_level", _LOG_LEVELS, f"the levels are {', '.join(_LOG_LEVELS)}"),
    **_passed_on("communication_data_type"),
    **_ignored("zero_allow_untested_optimizer", "tinyds brings its own optimizer", off=(True, False)),
    **_ignored("zero_force_ds_cpu_optimizer", "tinyds brings its own optimizer"),
    **_ignored("activation_checkpointing", "training.gradient_checkpointing=true is what recomputes activations"),
    **_ignored("wandb", "training.report_to=wandb is what logs to Weights & Biases"),
    **_ignored("tensorboard csv_monitor comet", _OWN_LOGS),
    **_ignored("autotuning", "tinyds sizes the micro-batch itself, and `tinyds plan` compares the stages"),
    **_ignored("hybrid_engine", "that engine is for generating text during RLHF"),
    **_ignored("checkpoint datastates_ckpt nebula", _OWN_CHECKPOINTS),
    **_ignored("aio", _NO_NVME),
    **_ignored("dataloader_drop_last", _OWN_DATA, off=(True, False)),
    **_ignored("data_efficiency", _OWN_DATA),
    **_ignored("compile", "training.torch_compile does the compiling"),
    **_ignored("quantization weight_quantization", _PRECISION),
    **_ignored("deterministic_mode", "tinyds does not switch a GPU to its deterministic kernels"),
    **_ignored("prescale_gradients", "ZeRO averages the gradients in its own way, to the same result"),
    **_ignored("gradient_predivide_factor", "ZeRO averages the gradients in its own way, to the same result", off=(1,)),
    **_ignored("pipeline tensor_parallel expert_parallel use_data_before_expert_parallelism", _NOT_SPLIT),
    **_ignored("data_parallel_size", "it is the number of ranks, divided by sequence_parallel_size"),
    **_ignored("seq_parallel_communication_data_type", "communication_data_type decides how gradients are sent"),
    **_ignored("vocabulary_size", "model.vocab_size sets the vocabulary"),
    **_ignored("disable_allgather", "ZeRO does not read it"),
    **_ignored("bfloat16", "the file also has bf16, which is its newer name"),
    **_ignored("sparse_gradients graph_harvesting", _REMOVED),
    **_refused("amp", "DeepSpeed has removed it in favour of the bf16 and fp16 blocks"),
    **_refused("compression_training quantize_training eigenvalue sparse_attention", _REMOVED),
    **_refused("elasticity curriculum_learning progressive_layer_drop", _REMOVED),
    **_refused("managed_gradient_accumulation", "DeepSpeed must count the micro-batches", off=(True,)),
    **_refused("gradient_allreduce_op", "the loss would depend on the number of ranks", off=("mean", "avg")),
    # These switch on a block whose other keys do nothing without them.
    **_refused("tensor_parallel.autotp_size", _NOT_SPLIT, off=(0, 1)),
    **_refused("data_efficiency.enabled", _OWN_DATA),
    **_refused("compile.deepcompile", "training.torch_compile does the compiling"),
}

_ZERO = {
    **_passed_on(
        """
        stage offload_optimizer offload_param cpu_offload cpu_offload_param cpu_offload_use_pin_memory
        contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions
        allgather_bucket_size overlap_comm round_robin_gradients parameter_alignment ignore_unused_parameters
        retain_gpu_grad_partition_until_step sub_group_size memory_efficient_linear override_module_apply
        log_trace_cache_warnings enable_sanity_checks stage3_gather_fp16_weights_on_model_save
        """
    ),
    **_passed_on(  # each has two names
        """
        prefetch_bucket_size stage3_prefetch_bucket_size
        param_persistence_threshold stage3_param_persistence_threshold
        model_persistence_threshold stage3_model_persistence_threshold
        max_live_parameters stage3_max_live_parameters
        max_reuse_distance stage3_max_reuse_distance
        gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save
        use_all_reduce_for_fetch_params stage3_use_all_reduce_for_fetch_params
        allgather_sequential stage3_allgather_sequential
        """
    ),
    **_ignored(
        "leaf_module module_granularity_threshold stage3_module_granularity_threshold",
        "tinyds has ZeRO-3 gather one block of the model at a time",
    ),
    **_ignored("load_from_fp32_weights", _OWN_CHECKPOINTS, off=(True,)),
    **_ignored("elastic_checkpoint pipeline_loading_checkpoint", _OWN_CHECKPOINTS),
    **_ignored("save_muon_momentum_buffer_in_memory", _NO_NVME),
    **_ignored(
        "zero_hpz_partition_size",
        "ZeRO++ is not supported; training.engine=fsdp with training.fsdp_shard_size shards inside each node",
        off=(0, 1),
    ),
    **_ignored(
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param",
        "ZeRO++ is not supported, so weights and gradients are exchanged unquantized",
    ),
    **_ignored("legacy_stage1 mics_hierarchical_params_gather", _REMOVED),
    **_ignored("mics_shard_size", _REMOVED, off=(-1, 0)),
    **_refused("zenflow reflow", _OWN_OPTIMIZER, off=()),  # even an empty block switches these on
    **_refused("compute_grad_norm", "the norm is how a bad step is found", off=(True,)),
}
_OFFLOAD = {
    **_one_of("device", ("none", "cpu"), _NO_NVME),
    **_passed_on("pin_memory"),
    **_ignored("nvme_path buffer_count", _NO_NVME),
}
_OFFLOAD_PARAM = _OFFLOAD | _ignored("buffer_size max_in_cpu", _NO_NVME)
_OFFLOAD_OPTIMIZER = {
    **_OFFLOAD,
    **_ignored("pipeline_read pipeline_write fast_init", _NO_NVME),
    **_ignored("cpuadam_cores_perc", _OWN_OPTIMIZER),
    **_refused("ratio", _OWN_OPTIMIZER, off=(1,)),
    **_refused("super_offload", _OWN_OPTIMIZER),
}
_BF16 = {
    **_translated("enabled"),
    **_passed_on("immediate_grad_update"),
    **_ignored("check_grad_overflow", "a step that is not finite is always skipped", off=(True,)),
    **_refused("bf16_master_weights_and_grads bf16_optimizer_states", _FP32_STATE),
}
_FP16 = {
    **_translated("enabled loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"),
    **_passed_on("auto_cast"),
    **_ignored("consecutive_hysteresis", "overflows are counted until the loss scale next grows"),
    **_refused("fp16_master_weights_and_grads", _FP32_STATE),
}
_AUTOCAST = _translated("enabled dtype") | _ignored("lower_precision_safe_modules", _PRECISION)
_DATA_TYPES = {
    **_one_of("grad_accum_dtype", _DTYPES, "gradients add up in fp32, bf16 or fp16"),
    **_ignored("param_dtype buffer_dtype keep_in_fp32_modules", _PRECISION),
}
_PROFILER = _passed_on("enabled recompute_fwd_factor profile_step module_depth top_modules detailed output_file")

# By dotted path.
RULES: dict[str, KeyRule] = {
    **_TOP_LEVEL,
    **_inside("zero_optimization", _ZERO),
    **_inside("zero_optimization.offload_param", _OFFLOAD_PARAM),
    **_inside("zero_optimization.offload_optimizer", _OFFLOAD_OPTIMIZER),
    **_inside("bf16", _BF16),
    **_inside("fp16", _FP16),
    **_inside("torch_autocast", _AUTOCAST),
    **_inside("data_types", _DATA_TYPES),
    **_inside("timers", _passed_on("throughput throughput.enabled throughput.synchronized")),
    **_inside("comms_logger", _passed_on("enabled prof_all prof_ops verbose debug")),
    **_inside("flops_profiler", _PROFILER),
}
# DeepSpeed passes over an unknown key in these blocks, so files that work have them. Elsewhere one is an error.
LENIENT_BLOCKS = ("torch_autocast", "data_types", "timers", "flops_profiler")


def keys_inside(block: str) -> list[str]:
    """The names that the table has directly inside a block. The top level is the block with no name."""
    return [path.rpartition(".")[2] for path in RULES if path.rpartition(".")[0] == block]


def untranslated(content: Mapping[str, Any], block: str = "") -> dict[str, Any]:
    """A ds_config less the keys that the settings hold, so that those can be edited with no disagreement."""
    kept = {}
    for name, value in content.items():
        rule = RULES.get(block + name)
        if rule and rule.fate is Fate.TRANSLATED:
            continue
        inner = untranslated(value, f"{block}{name}.") if isinstance(value, Mapping) else value
        if inner != {}:
            kept[name] = inner
    return kept


class KeyReview:
    """`kept` holds the keys that are translated or passed on. `errors` and `warnings` name the others."""

    def __init__(self, file: DsConfig) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._file = file
        self._ignored: dict[str, list[str]] = defaultdict(list)  # the keys, by reason
        self.kept = self._review_block("")
        for reason, paths in self._ignored.items():
            self.warnings.append(f"{file.origin}: ignoring {', '.join(paths)}: {reason}.")

    def _review_block(self, block: str) -> dict[str, Any]:
        """Review each key of the block at a dotted path, and return those that are kept."""
        kept = {}
        known = keys_inside(block)
        content = self._file.block(*block.split(".")) if block else self._file.content
        for name, value in content.items():
            path = f"{block}.{name}" if block else name
            if name not in known:
                self._note_unknown(block, name, value)
            elif RULES[path].fate in (Fate.IGNORED, Fate.REFUSED):
                self._note_dropped(path, value)
            elif keys_inside(path):
                if inner := self._review_block(path):
                    kept[name] = inner
            elif not RULES[path].choices:
                kept[name] = value
            elif _lower_case(value) in (*RULES[path].choices, "auto"):
                kept[name] = _lower_case(value)
            else:
                self._refuse(path, value)
        return kept

    def _note_unknown(self, block: str, name: str, value: Any) -> None:
        message = unknown_key(f"{block}." if block else "", name, keys_inside(block))
        is_off_block = isinstance(value, Mapping) and value.get("enabled") is False
        if block in LENIENT_BLOCKS or is_off_block or value == "auto":
            self.warnings.append(f"{self._file.origin}: ignoring the {message}")
        else:
            self.errors.append(f"{self._file.origin}: {message}")

    def _note_dropped(self, path: str, value: Any) -> None:
        """Name an ignored or refused key, unless it asks for nothing."""
        rule = RULES[path]
        if _is_off(value, rule):
            return
        if rule.fate is Fate.REFUSED:
            self._refuse(path, value)
            return
        self._ignored[rule.reason].append(path)
        for name in keys_inside(path):
            if isinstance(value, Mapping) and name in value:
                self._note_dropped(f"{path}.{name}", value[name])

    def _refuse(self, path: str, value: Any) -> None:
        what = path if isinstance(value, Mapping) else f"{path} = {shown(value)}"
        self.errors.append(f"{self._file.origin}: {what} is not supported, because {RULES[path].reason}. Remove it.")


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _is_off(value: Any, rule: KeyRule) -> bool:
    """Whether a value asks for nothing. A block does so if it is not enabled, or if all that it holds is off."""
    if not isinstance(value, Mapping):
        return value == "auto" or _lower_case(value) in rule.off
    if not rule.off:
        return False
    if "enabled" in value:
        return value["enabled"] in (False, "auto")
    return all(_is_off(item, rule) if isinstance(item, Mapping) else not item for item in without_autos(value).values())


def differences(file: DsConfig, training: TrainingSettings) -> list[str]:
    """A warning for each difference that applies, given the final settings."""
    found = []
    params = file.block("optimizer", "params")
    if training.weight_decay and params.get("weight_decay") == training.weight_decay:
        found.append(
            "weight_decay applies to matrices and embeddings only, where DeepSpeed would decay norms and biases too. "
            'To accept that, write "auto" and set training.weight_decay.'
        )
    power = file.block("fp16").get("initial_scale_power")
    if isinstance(power, int) and power > LARGEST_SCALE_POWER:
        found.append(f"ignoring fp16.initial_scale_power: a scale of 2 to the power of {power} overflows any loss.")
    if file.stage < 3 and file.block("zero_optimization", "offload_param").get("device") == "cpu":
        found.append(f"zero_optimization.offload_param has no effect at stage {file.stage}. It needs stage 3.")
    return [f"{file.origin}: {difference}" for difference in found]
