"""Every key of a ds_config is translated, passed on and tested, ignored with a warning, or refused."""

import json
import typing

import pytest
from pydantic import BaseModel
from pytest import approx
from support import faults
from support.runs import curve, start

from tinyds import UserError
from tinyds.config.ds_config.file import DsConfig
from tinyds.config.ds_config.keys import RULES, Fate, KeyReview
from tinyds.config.resolve import load_config

STAGE_3_TUNING = {
    "prefetch_bucket_size": 500,
    "param_persistence_threshold": 30,
    "model_persistence_threshold": 50,
    "max_live_parameters": 900,
    "max_reuse_distance": 900,
    "gather_16bit_weights_on_model_save": True,
}
# Between them, these give each key that is passed on a value other than its default.
PASSED_ON = {
    "stage-2": {
        "zero_optimization": {
            "stage": 2,
            "contiguous_gradients": False,
            "reduce_scatter": False,
            "reduce_bucket_size": 500,
            "use_multi_rank_bucket_allreduce": False,
            "allgather_partitions": False,
            "allgather_bucket_size": 500,
            "overlap_comm": True,
            "round_robin_gradients": True,
            "parameter_alignment": False,
            "ignore_unused_parameters": False,
        },
        "steps_per_print": 1,
        "wall_clock_breakdown": True,
        "memory_breakdown": True,
        "dump_state": True,
        "log_level": "warning",
        "disable_python_gc": True,
        "timers": {"throughput": {"enabled": True, "synchronized": False}},
        "comms_logger": {
            "enabled": True,
            "prof_all": False,
            "prof_ops": ["all_reduce"],
            "verbose": True,
            "debug": True,
        },
        "flops_profiler": {
            "enabled": True,
            "recompute_fwd_factor": 1,
            "profile_step": 2,
            "module_depth": 1,
            "top_modules": 2,
            "detailed": False,
            "output_file": "profile.txt",
        },
    },
    "stage-3": {
        "zero_optimization": {
            "stage": 3,
            **{f"stage3_{name}": value for name, value in STAGE_3_TUNING.items()},
            "stage3_allgather_sequential": True,
            "stage3_use_all_reduce_for_fetch_params": True,
            "sub_group_size": 999,
            "memory_efficient_linear": False,
            "override_module_apply": False,
            "log_trace_cache_warnings": True,
            "enable_sanity_checks": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": False},
            "offload_param": {"device": "cpu", "pin_memory": False},
        },
    },
    "other-names-in-fp16": {
        "fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 7},
        "zero_optimization": {
            "stage": 3,
            **{name: value for name, value in STAGE_3_TUNING.items() if not name.startswith("gather")},
            "allgather_sequential": True,
            "use_all_reduce_for_fetch_params": True,
            "stage3_gather_fp16_weights_on_model_save": True,
            "cpu_offload": True,
            "cpu_offload_param": True,
            "cpu_offload_use_pin_memory": True,
        },
    },
    "bf16": {
        "bf16": {"enabled": True, "immediate_grad_update": True},
        "torch_autocast": {"enabled": True, "dtype": "bfloat16"},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu"},
            "retain_gpu_grad_partition_until_step": True,
            "gather_16bit_weights_on_model_save": True,
        },
    },
}
SWITCHED_ON = {"enabled": True}
IGNORED = {
    "autotuning": SWITCHED_ON,
    "hybrid_engine": SWITCHED_ON,
    **dict.fromkeys(["tensorboard", "wandb", "csv_monitor", "comet", "expert_parallel"], SWITCHED_ON),
    "activation_checkpointing": {"partition_activations": True},
    "checkpoint": {"use_node_local_storage": True},
    "aio": {"queue_depth": 16},
    "quantization": {"subchannel": SWITCHED_ON},
    "deterministic_mode": True,
    "prescale_gradients": True,
    "fp16.consecutive_hysteresis": True,
    "data_types.buffer_dtype": "bf16",
    "data_types.grad_acum_dtype": "bf16",
    "zero_optimization.zero_hpz_partition_size": 2,
    "zero_optimization.zero_quantized_weights": True,
    "zero_optimization.zero_quantized_gradients": True,
    "zero_optimization.stage3_module_granularity_threshold": 1000,
    "zero_optimization.offload_optimizer.nvme_path": "scratch",
}


def nested(values):
    content = {}
    for path, value in values.items():
        *blocks, name = path.split(".")
        block = content
        for each in blocks:
            block = block.setdefault(each, {})
        block[name] = value
    return content


def paths_in(content, prefix=""):
    for name, value in content.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from paths_in(value, f"{prefix}{name}.")


def looked_up_by_deepspeed():
    """DeepSpeed keeps no list of the keys that it reads from plain dicts, so this records which it asks for."""
    from deepspeed.runtime.config import DeepSpeedConfig

    asked = set()

    class Recorder(dict):
        prefix = ""

        def get(self, key, default=None):
            asked.add(self.prefix + key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(self.prefix + key)
            return super().__contains__(key)

        def keys(self):
            return self

    content = Recorder(train_micro_batch_size_per_gpu=1)
    for name in ("data_types", "torch_autocast", "timers", "flops_profiler"):
        content[name] = Recorder()
        content[name].prefix = f"{name}."
    DeepSpeedConfig(content)
    return asked


def fields_of(schema, prefix):
    for name, field in schema.model_fields.items():
        yield from (f"{prefix}.{spelling}" for spelling in (name, field.alias) if spelling)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from fields_of(kind, f"{prefix}.{name}")


def test_every_key_that_deepspeed_defines_has_a_rule():
    from deepspeed.comm.config import CommsLoggerConfig
    from deepspeed.runtime.config import _REMOVED_ZERO_CONFIG_KEYS
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from deepspeed.utils.config import DeepSpeedThroughputTimerConfig

    schemas = {
        "zero_optimization": DeepSpeedZeroConfig,
        "bf16": DeepSpeedBF16Config,
        "fp16": DeepSpeedFP16Config,
        "comms_logger": CommsLoggerConfig,
        "timers.throughput": DeepSpeedThroughputTimerConfig,
    }
    defined = looked_up_by_deepspeed() | {f"zero_optimization.{name}" for name in _REMOVED_ZERO_CONFIG_KEYS}
    defined |= {path for block, schema in schemas.items() for path in fields_of(schema, block)}
    dropped_whole = tuple(f"{path}." for path, rule in RULES.items() if rule.fate in (Fate.IGNORED, Fate.REFUSED))
    assert {path for path in defined if not path.startswith(dropped_whole)} - RULES.keys() == set()

    read_outside_its_config = {"sequence_parallel_size", "data_parallel_size"}
    assert {path for path in RULES if not path.startswith(dropped_whole)} - defined <= read_outside_its_config


def test_every_key_that_is_passed_on_is_trained_with():
    trained_with = {path for content in PASSED_ON.values() for path in paths_in(content)}
    assert {path for path, rule in RULES.items() if rule.fate is Fate.PASSED_ON} - trained_with == set()


@pytest.mark.parametrize("name", PASSED_ON)
def test_keys_that_are_passed_on_train_as_one_process_does(name, data, undisturbed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = PASSED_ON[name]
    (tmp_path / "ds.json").write_text(json.dumps(content))
    is_16_bit = "16" in name
    chosen = {"precision": ... if is_16_bit else "fp32", "save_steps": 0, "zero_reduce_every_micro_batch": True}
    job = start(data, "run", "ds.json", faults=[faults.DeepSpeedAcceptsFp16()], **chosen).succeed()
    assert "warning: ds.json" not in job.output
    given = set(paths_in(json.loads((tmp_path / "run/ds_config.json").read_text())))
    assert {path for path in paths_in(content) if not path.startswith("torch_autocast")} <= given
    assert curve(tmp_path / "run") == approx(curve(undisturbed), abs=1e-2 if is_16_bit else 1e-4)
    norms = curve(undisturbed, "train/grad_norm")
    assert curve(tmp_path / "run", "train/grad_norm") == approx(norms, rel=3e-2 if is_16_bit else 1e-3)


def test_ignored_keys_are_each_named_and_change_nothing(data, undisturbed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text(json.dumps(nested(IGNORED | {"zero_optimization.stage": 3})))
    job = start(data, "run", "ds.json", save_steps=0).succeed()
    warnings = " ".join(line for line in job.output.splitlines() if line.startswith("warning: ds.json: ignoring"))
    assert [path for path in IGNORED if path not in warnings] == []
    assert "Did you mean grad_accum_dtype?" in warnings
    assert curve(tmp_path / "run") == approx(curve(undisturbed), abs=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ds.json", "run"]
    assert (tmp_path / "run/final/config.json").is_file()


@pytest.mark.parametrize("fate", [Fate.IGNORED, Fate.REFUSED])
def test_each_key_that_does_not_work_is_named_and_withheld(fate):
    for path in (path for path, rule in RULES.items() if rule.fate is fate):
        review = KeyReview(DsConfig.of(nested({path: 7, "bf16.enabled": False}), "ds.json"))
        assert path in " ".join(review.errors if fate is Fate.REFUSED else review.warnings)
        assert path not in paths_in(review.kept)
        assert fate is Fate.REFUSED or not review.errors


def test_comments_and_what_is_switched_off_are_harmless(tmp_path):
    (tmp_path / "ds.json").write_text(
        """{
        "_comment": "for small runs", "_comment": "twice", "//": "too", "$schema": "x", "description": "mine",
        "zero_optimization": {"comment": "a", "stage": 2, "offload_param": null, "zero_quantized_weights": false,
                              "zero_hpz_partition_size": 1, "mics_shard_size": -1},
        "scheduler": {"type": "WarmupLR", "params": {"#": "short", "warmup_num_steps": 3}},
        "tensorboard": {"enabled": false, "output_path": "logs"}, "autotuning": {"enabled": false},
        "amp": {"enabled": "auto", "opt_level": "auto"}, "elasticity": {"enabled": false, "max_gpus": 8},
        "activation_checkpointing": {"partition_activations": false, "number_checkpoints": null},
        "zero_allow_untested_optimizer": true, "dataloader_drop_last": true,
        "quantization": {"subchannel": {"enabled": false, "modules": ["mlp"]}},
        "sparse_gradients": false, "prescale_gradients": false, "gradient_predivide_factor": 1.0
        }"""
    )
    config = load_config(ds_config=tmp_path / "ds.json")
    assert (config.warnings, config.settings.training.warmup_steps) == ([], 3)
    assert KeyReview(config.ds_config).kept.keys() == {"zero_optimization", "scheduler"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gradient_cliping": 1}, "Did you mean gradient_clipping"),
        ({"timers": {"throughput": {"enable": True}}}, "timers.throughput.enable. Did you mean enabled"),
        ({"amp": SWITCHED_ON}, "amp is not supported"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow is not supported"),
        ({"compile": {"deepcompile": True}}, "compile.deepcompile = true is not supported"),
    ],
)
def test_what_zero_refuses_is_a_warning_on_an_engine_that_does_not_use_it(content, message):
    with pytest.raises(UserError, match=message):
        load_config(overrides={"ds_config": content})
    assert message in load_config(overrides={"ds_config": content, "training.engine": "fsdp"}).warnings[0]
