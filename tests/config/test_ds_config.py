"""The ds_config that people already have."""

import json
import subprocess
import sys

import pytest
import torch
from pytest import approx
from support import faults
from support.cases import slow
from support.runs import TINY_MODEL, curve, settings, start

import tinyds
from tinyds import UserError
from tinyds.config.resolve import load_config
from tinyds.optim.schedule import Schedule
from tinyds.planning.make import make_plan
from tinyds.runtime.hardware import Machine

ADAMW = {"type": "AdamW", "params": {"lr": 0.01}}
AUTO_BATCH = dict.fromkeys(
    ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
)


@pytest.fixture
def planned(data, tmp_path):
    def plan(ds_config, yaml="", ranks=2, **training):
        (tmp_path / "ds.json").write_text(json.dumps(ds_config))
        (tmp_path / "mine.yaml").write_text(yaml or "{}")
        overrides = {**TINY_MODEL, "data.path": str(data), "training": {"output_dir": str(tmp_path), **training}}
        config = load_config([tmp_path / "mine.yaml"], tmp_path / "ds.json", overrides)
        return make_plan(config, Machine.of(torch.device("cpu"), ranks, ranks))

    return plan


@pytest.mark.parametrize("warmup_type", [{}, {"warmup_type": "linear"}])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02}),
        ("WarmupDecayLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02, "total_num_steps": 20}),
        ("WarmupCosineLR", {"total_num_steps": 20}),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1, "total_num_steps": 20}),
    ],
)
def test_schedules_follow_deepspeeds_own_classes(kind, params, warmup_type, planned):
    from deepspeed.runtime import lr_schedules

    params = params | warmup_type | {"warmup_num_steps": 6}
    blocks = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}, "scheduler": {"type": kind, "params": params}}
    plan = planned(blocks, **{} if "total_num_steps" in params else {"max_steps": 20})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    theirs = getattr(lr_schedules, kind)(optimizer, **params)
    for step in range(1, plan.steps + 1):
        # WarmupCosineLR counts its decay from one iteration earlier than the others do.
        theirs.step(step - 1 if kind == "WarmupCosineLR" and step > 6 else step)
        if (kind, step) != ("WarmupCosineLR", 6):
            assert plan.schedule.learning_rate_at(step) == approx(optimizer.param_groups[0]["lr"]), step
    assert plan.steps == 20


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("cosine", [0.5, 1, 0.8682, 0.55, 0.2318, 0.1]),
        ("linear", [0.5, 1, 0.775, 0.55, 0.325, 0.1]),
        ("constant", [1] * 6),
        ("constant_with_warmup", [0.5, 1, 1, 1, 1, 1]),
        ("warmup_stable_decay", [0.5, 1, 1, 1, 0.55, 0.1]),
    ],
)
def test_our_own_schedules(kind, expected):
    lengths = {"max_steps": 6, "warmup_steps": 2, "decay_steps": 2}
    schedule = Schedule(1, kind, warmup_type="linear", warmup_min_ratio=0, min_lr_ratio=0.1, **lengths)
    assert [schedule.learning_rate_at(step) for step in range(1, 7)] == approx(expected, abs=1e-4)


def test_every_auto_is_filled(planned):
    buckets = ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
    plan = planned(
        AUTO_BATCH
        | {
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
            "fp16": {"enabled": "auto"},
            "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
            "scheduler": {
                "type": "WarmupDecayLR",
                "params": dict.fromkeys(
                    ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
                ),
            },
            "zero_optimization": {"stage": 3, **dict.fromkeys(buckets, "auto")},
            "steps_per_print": 7,
        },
        "training: {learning_rate: 0.3, adam_beta2: 0.8, warmup_steps: 3, max_grad_norm: 2, precision: bf16}",
        global_batch_size=12,
        gradient_accumulation_steps=2,
    )
    assert plan.zero.content(plan.batch) == {
        "train_batch_size": 12,
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 2,
        "bf16": {"enabled": True},
        "fp16": {"enabled": False},
        "zero_optimization": {"stage": 3, **dict(zip(buckets, (400, 360, 200), strict=True))},
        "steps_per_print": 7,
        "data_types": {"grad_accum_dtype": "fp32"},
    }
    assert (plan.schedule.learning_rate, plan.training.adam_beta2, plan.schedule.warmup_steps) == (0.3, 0.8, 3)


def test_explicit_values_are_honoured_and_omitted_ones_are_deepspeeds(planned):
    plan = planned(
        {
            "train_batch_size": 16,
            "train_micro_batch_size_per_gpu": 2,
            "gradient_clipping": 0,
            "fp16": {"enabled": True, "initial_scale_power": 12},
            "optimizer": {"type": "Adam", "params": {"lr": 0.002, "eps": 1e-7}},
        }
    )
    assert (plan.batch.accumulation, plan.training.max_grad_norm) == (4, 0)
    assert (plan.training.precision, plan.training.loss_scale) == ("fp16", 4096)
    assert (plan.schedule.learning_rate, plan.training.adam_epsilon) == (0.002, 1e-7)
    assert (plan.training.adam_beta2, plan.training.weight_decay) == (0.999, 0)


@pytest.mark.parametrize(
    ("content", "yaml", "message"),
    [
        ({"gradient_cliping": 1}, "", "gradient_cliping. Did you mean gradient_clipping"),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "", "Did you mean overlap_comm"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"devise": "cpu"}}}, "", "Did you mean device"),
        ({"zero_optimization": {"stage": 2, "reduce_bucket_size": "big"}}, "", "reduce_bucket_size"),
        ({"zero_optimization": {"stage": 4}}, "", "0, 1, 2 or 3"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "", "CPU only"),
        ({"bf16": {"enable": True}}, "", "Did you mean enabled"),
        ({"bf16": True}, "", "must be a block"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "", "both bf16 and fp16"),
        ({"optimizer": {"type": "Muon"}}, "", "training.optim=muon"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "", "standard AdamW"),
        ({"optimizer": {"type": "Adam", "params": {"weight_dacay": 0.1}}}, "", "Did you mean weight_decay"),
        ({"torch_autocast": {"enabled": True, "dtype": "float32"}}, "", "bfloat16 or float16"),
        ({"data_types": {"grad_accum_dtype": "fp8"}}, "", "fp32, bf16 or fp16"),
        ({"steps_per_print": 0}, "", "steps_per_print must be a number above 0"),
        ({"scheduler": {"type": "OneCycle"}}, "", "OneCycle is not supported"),
        (
            {"gradient_clipping": 2},
            "training: {max_grad_norm: 1}",
            r"mine\.yaml sets .* to 1, but .*ds\.json sets .* to 2",
        ),
        ({"fp16": {"enabled": True}}, "training: {bf16: true}", "precision to bf16, but .* to fp16"),
        (
            {"scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 9}}},
            "training: {num_train_epochs: 1}",
            "num_train_epochs",
        ),
    ],
)
def test_a_mistake_in_a_ds_config_is_named(content, yaml, message, planned):
    with pytest.raises(UserError, match=message):
        planned(content, yaml)


@pytest.mark.parametrize(
    ("content", "precision"),
    [
        ({"bfloat16": {"enabled": True}}, "bf16"),
        (
            {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}, "zero_optimization": {"stage": 1}},
            "bf16",
        ),
        *slow(
            ({"torch_autocast": {"enabled": True, "dtype": "float16"}, "zero_optimization": {"stage": 2}}, "fp16"),
            ({"zero_optimization": {"stage": 2, "cpu_offload": True, "round_robin_gradients": True}}, "fp32"),
            (
                {
                    "zero_optimization": {
                        "stage": 3,
                        "sub_group_size": 999,
                        "stage3_gather_fp16_weights_on_model_save": True,
                    }
                },
                "fp32",
            ),
        ),
    ],
)
def test_old_spellings_and_treacherous_combinations_train_correctly(content, precision, data, undisturbed, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(content))
    chosen = {"precision": precision if precision == "fp32" else ..., "loss_scale": 128, "save_steps": 0}
    job = start(
        data, tmp_path / "run", tmp_path / "ds.json", faults=[faults.DeepSpeedAcceptsFp16()], **chosen
    ).succeed()
    assert f"CPU, {precision}" in job.output
    assert curve(tmp_path / "run") == approx(curve(undisturbed), abs=1e-4 if precision == "fp32" else 1e-2)


@pytest.mark.parametrize(
    ("content", "training", "expected"),
    [
        ({"optimizer": ADAMW, "scheduler": {"type": "WarmupLR"}}, {}, []),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}}, {}, []),
        ({"optimizer": {"type": "Adam", "params": {"lr": "auto", "weight_decay": 0.1}}}, {}, ["norms and biases too"]),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, {}, ["needs stage 3"]),
        ({"fp16": {"initial_scale_power": 200}}, {}, ["ignoring fp16.initial_scale_power"]),
    ],
)
def test_a_result_that_is_not_deepspeeds_gets_a_warning(content, training, expected):
    warnings = load_config(overrides={"ds_config": content, "training": training}).warnings
    assert len(warnings) == len(expected)
    assert all(phrase in warning for phrase, warning in zip(expected, warnings, strict=True))


@pytest.mark.parametrize(
    ("content", "training", "schedule"),
    [
        ({"optimizer": ADAMW}, {}, "constant"),
        ({"optimizer": ADAMW}, {"warmup_steps": 3}, "constant_with_warmup"),
        ({"optimizer": ADAMW}, {"lr_scheduler_type": "linear"}, "linear"),
        ({"optimizer": ADAMW, "train_batch_size": "auto"}, {}, "cosine"),
    ],
)
def test_with_no_scheduler_the_rate_is_constant_unless_the_file_is_a_trainers(content, training, schedule):
    config = load_config(overrides={"ds_config": content, "training": training})
    assert config.settings.training.lr_scheduler_type == schedule


def test_fp32_accumulation_raises_stage_1_under_any_of_its_names(planned):
    content = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "float32"}, "zero_optimization": True}
    assert planned(content).zero.stage == 2


def test_numbers_in_a_ds_config_mean_the_same_in_quotes_or_as_floats(planned):
    def ds_config(spelt):
        scheduler = {"warmup_min_lr": spelt(0.001), "warmup_max_lr": spelt(0.01), "warmup_num_steps": spelt(4)}
        return {
            "train_batch_size": spelt(8),
            "fp16": {"enabled": True, "loss_scale": spelt(0), "initial_scale_power": spelt(12)},
            "optimizer": {"type": "Adam", "params": {"betas": [spelt(0.8), spelt(0.9)]}},
            "scheduler": {"type": "WarmupLR", "params": scheduler},
            "zero_optimization": {"stage": spelt(2), "reduce_bucket_size": spelt(500)},
        }

    yaml = "training: {global_batch_size: 8, adam_beta1: 0.8}"
    plain, *others = (planned(ds_config(spelt), yaml) for spelt in (lambda number: number, str, float))
    assert plain.training.loss_scale == 4096
    for plan in others:
        assert (plan.as_settings(), plan.zero) == (plain.as_settings(), plain.zero)


def test_a_runs_config_yaml_gives_its_ds_config_again(data, tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy.yaml"
    tinyds.train(settings(data, run, max_steps=1), ds_config="z3")
    recorded = json.loads((run / "ds_config.json").read_text())
    assert recorded["zero_optimization"]["stage"] == 3

    def plan_from(config, ds_config=None, **training):
        loaded = load_config([config], ds_config, {"training": training})
        return make_plan(loaded, Machine.of(torch.device("cpu"), 1, 1))

    copy.write_text((run / "config.yaml").read_text())
    plan = plan_from(copy)
    assert (plan.zero.content(plan.batch), plan.warnings) == (recorded, ())
    assert plan_from(copy, "z1").zero.stage == 1
    elsewhere = plan_from(copy, engine="single")
    assert (elsewhere.zero, elsewhere.warnings) == (None, ())
    copy.write_text(copy.read_text().replace("max_grad_norm: 0.5", "max_grad_norm: 2"))
    assert plan_from(copy).zero.content(plan.batch) == recorded | {"gradient_clipping": 2}

    # As the first release stored it, with the ds_config only in a file of its own.
    without_section = (run / "config.yaml").read_text().partition("ds_config:")[0]
    for path in (run / "config.yaml", copy):
        path.write_text(without_section)
    assert plan_from(run / "config.yaml").zero.content(plan.batch) == recorded
    assert "does not say which ZeRO stage" in plan_from(copy).warnings[0]


def test_a_ds_config_that_merely_lies_beside_a_yaml_file_is_not_used(tmp_path):
    (tmp_path / "config.yaml").write_text("training: {engine: zero}")
    (tmp_path / "ds_config.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert load_config([tmp_path / "config.yaml"]).ds_config.stage == 2


def test_fp16_that_deepspeed_cannot_run_offers_auto(data, tmp_path):
    start(data, tmp_path, "z2", precision="fp16", faults=[faults.DeepSpeedRefusesFp16()]).fail(
        2, "training.precision=auto"
    )


@pytest.mark.slow
def test_planning_for_zero_does_not_import_mlflow_or_keep_a_program_from_it():
    program = "import sys, tinyds.config.ds_config.validate; assert 'mlflow' not in sys.modules; import mlflow"
    subprocess.run([sys.executable, "-c", program], check=True)
