"""A user's optimizer and schedule give a plain loop's curve on every engine, and resume across them."""

import functools
import json
import runpy

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import reference
from support.cases import slow
from support.jobs import ROOT, Job
from support.optimizers import OPTIMIZERS, Odd, halving
from support.runs import checkpoint, curve, settings, start, words

import tinyds


def assert_follows(run, stock_model, data, optim, **options):
    figures, model = reference.plain_loop(stock_model, data, optim=optim, **options)
    assert curve(run) == approx(figures["train/loss"], abs=1e-5)
    weights = {name: each for path in run.glob("final/*.safetensors") for name, each in load_file(path).items()}
    torch.testing.assert_close(weights, dict(model.named_parameters()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "stops",
    [
        [("single", 1, 1), ("fsdp", 2, 3), ("z2", 2, 5), ("z3", 2, 7), ("ddp", 2, None)],
        *slow([("z1", 3, 2), ("z3_offload", 3, 4), ("z2_offload", 2, 6), ("fsdp", 3, None)]),
    ],
)
def test_state_of_any_shape_resumes_across_engines(stops, stock_model, data, tmp_path):
    chosen = {"model.pretrained": stock_model, "training.optim": f"{OPTIMIZERS}:Odd", "training.optim_args.pull": 0.5}
    chosen |= {"training.lr_scheduler_type": f"{OPTIMIZERS}:halving", "training.matrix_lr_multiplier": 0.5}
    for engine, ranks, pause in stops:
        changes = {"stop_at_step": pause, "weight_decay": 0.2, "warmup_steps": ...}
        assert "warning" not in start(data, tmp_path, engine, ranks, model=chosen, **changes).succeed().output
    optim = functools.partial(Odd, lr=1, pull=0.5, weight_decay=0.2)
    assert_follows(tmp_path, stock_model, data, optim, schedule=halving, matrix_lr_multiplier=0.5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("SGD", {"momentum": 0.9}), ("Adafactor", {}), ("AdamW", {}), ("NAdam", {"weight_decay": 0.01})],
)
def test_torchs_own_get_their_own_weight_decay_and_resume_from_the_record(name, arguments, stock_model, data, tmp_path):
    chosen = {
        "model.pretrained": stock_model,
        "training.optim": f"torch.optim:{name}",
        "training.optim_args": arguments,
    }
    tinyds.train(settings(data, tmp_path, model=chosen, stop_at_step=3))
    tinyds.train(settings(data, tmp_path, model=chosen, stop_at_step=5))
    tinyds.train({"model.trust_remote_code": True}, config=tmp_path / "config.yaml")

    def on_all_parameters(groups):
        return getattr(torch.optim, name)([each for group in groups for each in group["params"]], **arguments)

    assert_follows(tmp_path, stock_model, data, on_all_parameters)


def test_python_gives_the_example_and_a_schedule_under_a_stated_warmup(stock_model, data, tmp_path):
    lion = runpy.run_path(ROOT / "examples/lion.py")["Lion"]
    chosen = settings(data, tmp_path, model={"model.pretrained": stock_model}, max_grad_norm=0.5)
    chosen |= {
        "training.optim": functools.partial(lion, beta1=0.8),
        "training.lr_scheduler_type": lambda step, _: 1 / step,
    }
    tinyds.train(chosen)
    optim = functools.partial(lion, lr=1, beta1=0.8)
    assert_follows(tmp_path, stock_model, data, optim, schedule=lambda step, _: min(1, step / 2) / step)


def test_an_optimizers_noise_is_the_same_on_any_ranks(data, tmp_path):
    noisy = {"optim": f"{OPTIMIZERS}:Variant", "optim_args": {"how": "noisy"}, "learning_rate": 1, "max_steps": 3}
    tinyds.train(settings(data, tmp_path / "one", **noisy))
    start(data, tmp_path / "two", "fsdp", **noisy).succeed()
    assert curve(tmp_path / "two") == approx(curve(tmp_path / "one"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_on_two_nodes_each_has_its_owners(engine, stock_model, data, tmp_path):
    chosen = {"model.pretrained": stock_model, "training.optim": "torch.optim:Adafactor", "training.engine": engine}
    for pause in (3, None):
        arguments = words(settings(data, tmp_path, model=chosen, stop_at_step=pause, per_device_train_batch_size=3))
        Job("train", *arguments, ranks=4, nodes=2).succeed()
    assert_follows(tmp_path, stock_model, data, torch.optim.Adafactor)


def test_a_cooldown_starts_from_the_rate_of_an_own_schedule(data, tmp_path):
    chosen = settings(
        data, tmp_path / "run", optim="torch.optim:Adafactor", lr_scheduler_type=f"{OPTIMIZERS}:halving", stop_at_step=4
    )
    tinyds.train(chosen)
    branch = {"resume_from_checkpoint": checkpoint(tmp_path / "run", 4), "cooldown_steps": 2, "max_steps": ...}
    branch["optim"] = "torch.optim._adafactor:Adafactor"  # by another path
    tinyds.train(settings(data, tmp_path / "branch", **branch))
    assert curve(tmp_path / "branch", "train/learning_rate") == approx([0.01 / 4 / 2, 0])


def test_values_that_were_chosen_for_another_optimizer_are_left_behind(undisturbed, data, tmp_path, cli):
    for config in ("fast", undisturbed / "config.yaml"):
        chosen = [f"data.path={data}", f"training.output_dir={tmp_path}", "training.optim=torch.optim:SGD"]
        planned = json.loads(cli("plan", "--json", "--config", config, *chosen)[1])["settings"]
        assert [planned[f"training.{name}"]["value"] for name in ("weight_decay", "embedding_lr_multiplier")] == [0, 1]


def test_a_stated_decay_of_zero_replaces_the_optimizers_own(stock_model, data, tmp_path):
    chosen = {"model.pretrained": stock_model, "training.optim": "torch.optim:AdamW", "training.weight_decay": 0}
    tinyds.train(settings(data, tmp_path, model=chosen, stop_at_step=2))
    tinyds.train({"model.trust_remote_code": True}, config=tmp_path / "config.yaml")
    assert_follows(tmp_path, stock_model, data, functools.partial(torch.optim.AdamW, weight_decay=0))


def test_plan_counts_the_state_that_the_optimizer_keeps(data, tmp_path, cli):
    for arguments, copies in (({}, 1), ({"momentum": 0.9}, 2)):
        chosen = settings(data, tmp_path, optim="torch.optim:SGD", optim_args=arguments)
        plan = json.loads(cli("plan", "--json", *words(chosen))[1])
        assert plan["checkpoint_bytes"] == 4 * copies * plan["parameters"]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"optim": "torch.optim:LBFGS"}, "needs a closure"),
        ({"optim": f"{OPTIMIZERS}:Variant", "optim_args": {"how": "closure"}}, "needs a closure"),
        ({"optim": f"{OPTIMIZERS}:Variant", "optim_args": {"how": "global norm"}}, "must treat each alone"),
        ({"optim": f"{OPTIMIZERS}:Variant", "optim_args": {"how": "hidden state"}}, "a checkpoint would not hold"),
        ({"optim": f"{OPTIMIZERS}:Variant", "optim_args": {"how": "raises"}}, 'optimizers.py", line'),
        ({"optim": f"{OPTIMIZERS}:Variant", "weight_decay": 0.1}, "takes no weight_decay"),
        ({"optim": f"{OPTIMIZERS}:Variant", "optim_args": {"how": "slow copy"}}, "would not hold, in slow"),
        ({"optim": "torch.nn:Linear"}, "must be a subclass of torch.optim.Optimizer"),
        ({"optim": "torch.optim:SGD", "optim_args": {"momentun": 1}}, "Did you mean momentum"),
        ({"optim": "torch.optim:SGD", "optim_args": {"lr": 1}}, "Set training.learning_rate"),
        ({"optim": "torch.optim:Adam", "adam_beta2": 0.99}, "adam_beta2 has no effect"),
        ({"optim": "sgd"}, "or your own as FILE.py:NAME"),
        ({"optim_args": {"momentum": 1}}, "no effect on the built-in adamw"),
        ({"lr_scheduler_type": f"{OPTIMIZERS}:negative"}, "gave -0.25 for step 5 of 8"),
        ({"lr_scheduler_type": f"{OPTIMIZERS}:counting"}, "gave two multipliers"),
        ({"lr_scheduler_type": "math:sqrt"}, "It is called as (step, steps)"),
        ({"lr_scheduler_type": f"{OPTIMIZERS}:halving", "min_lr_ratio": 0.1}, "min_lr_ratio has no effect"),
    ],
)
def test_a_wrong_optimizer_or_schedule_is_refused_by_the_plan(changes, phrase, data, tmp_path, cli):
    status, _, errors = cli("plan", *words(settings(data, tmp_path, **changes)))
    assert status == 2 and phrase in errors
