"""A user's loss is named in the settings or given from Python, and is tried before anything is allocated."""

import functools
import json

import pytest
import torch.nn.functional as F
from pytest import approx
from support import reference
from support.jobs import ROOT
from support.losses import LOSSES, MeanOfSequences, plain_mean_of_sequences
from support.runs import checkpoint, curve, edit_state, settings, start, words

import tinyds

FOCAL = ROOT / "examples/focal_loss.py"


@pytest.fixture
def plan(data, tmp_path, cli):
    return lambda *extra: cli("plan", *words(settings(data, tmp_path / "run")), *extra)


def test_the_example_follows_its_plain_loop_and_its_model_stays_stock(stock_model, data, tmp_path):
    def plain_focal(model, windows):
        losses = F.cross_entropy(model(windows[:, :-1]).logits.mT, windows[:, 1:], reduction="none")
        return ((1 - (-losses).exp()) ** 8 * losses).mean()

    chosen = {"model.pretrained": stock_model, "loss.type": f"{FOCAL}:focal", "loss.gamma": "8"}
    result = tinyds.train(settings(data, tmp_path, model=chosen))
    assert curve(tmp_path) == approx(
        reference.plain_loop(stock_model, data, loss_of=plain_focal)[0]["train/loss"], abs=1e-5
    )
    assert len(curve(tmp_path, "train/cross_entropy")) == 8
    assert tinyds.evaluate(result.model)["loss"] == approx(result.results["eval"]["loss"])  # with no trust asked for


def test_a_loss_with_its_own_count_is_divided_by_that_of_the_whole_step(stock_model, data, tmp_path):
    chosen = {"model.pretrained": stock_model, "loss.type": f"{LOSSES}:MeanOfSequences", "loss.scale": 2}
    for engine, pause in (("single", 2), ("fsdp", 4), ("z2", 6), ("z3", None)):
        start(data, tmp_path / "named", engine, model=chosen, stop_at_step=pause).succeed()
    tinyds.train(settings(data, tmp_path / "given", model={"model.pretrained": stock_model}), loss=MeanOfSequences(2))
    figures, _ = reference.plain_loop(stock_model, data, loss_of=plain_mean_of_sequences)
    for run in (tmp_path / "named", tmp_path / "given"):
        assert curve(run) == approx(figures["train/loss"], abs=1e-5)
        assert [2 * each for each in curve(run, "train/unscaled")] == approx(figures["train/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("how", "phrase"),
    [
        ("mean", "the loss is a tensor of shape []. Return a value for each token"),
        ("nothing", "the loss is a NoneType"),
        ("mean term", "the loss's term spread is a tensor of shape []"),
        ("taken name", "a term named 'loss'"),
        ("normalized", "the loss depends on how the batch is split"),
        ("hardest", "the loss depends on how the batch is split"),
        ("by size", "the loss depends on how the batch is split"),
        ("batch term", "the term centred depends on how the batch is split"),
        ("counting", "changes from call to call"),
        ("mapped mean", "map_logits must return a value for each token"),
        ("detached", "has no gradient"),
        ("raises", 'losses.py", line'),
    ],
)
def test_a_wrong_loss_is_refused_with_what_was_found(how, phrase, plan):
    status, _, errors = plan(f"loss.type={LOSSES}:by_how", f"loss.how={how}")
    assert status == 2 and phrase in errors and "tinyds/planning" not in errors


def test_a_loss_of_whole_sequences_is_refused_only_if_they_are_split(plan):
    chosen = (f"loss.type={LOSSES}:by_how", "loss.how=by sequence", "--world-size", 2)
    assert plan(*chosen)[0] == 0
    assert "depends on the rest of each sequence" in plan(*chosen, "training.sequence_parallel_size=2")[2]


@pytest.mark.parametrize(
    ("extra", "phrase"),
    [
        (["loss.type=focal"], "or your own as FILE.py:NAME"),
        (["loss.type=nowhere.py:focal"], "loss.type names nowhere.py, and there is no such file"),
        ([f"loss.type={FOCAL}:focal", "loss.gama=1"], "Did you mean gamma"),
        ([f"loss.type={FOCAL}:focal", "loss.z_loss=1"], "loss.z_loss has no effect"),
        ([f"loss.type={LOSSES}:by_how"], "Add loss.how=VALUE"),
        (["loss.zloss=1"], "Did you mean z_loss"),
    ],
)
def test_a_mistake_in_naming_a_loss_is_explained(extra, phrase, plan):
    status, _, errors = plan(*extra)
    assert status == 2 and phrase in errors


@pytest.mark.parametrize("engine", ["single", "fsdp"])
def test_an_exception_in_a_later_step_shows_the_users_traceback(engine, data, tmp_path):
    job = start(data, tmp_path, engine, **{"loss.type": f"{LOSSES}:fails_later_on_the_last_rank"}).wait()
    assert 0 not in job.statuses and 'raise KeyError("a mistake of mine")' in job.output


def test_a_loss_may_follow_the_step_and_leave_the_head_unused(data, tmp_path):
    chosen = {"loss.type": f"{LOSSES}:annealed_without_the_head", "model.tie_word_embeddings": False}
    start(data, tmp_path, "ddp", max_steps=3, **chosen).succeed()
    assert curve(tmp_path) == approx([size / step for step, size in enumerate(curve(tmp_path, "train/size"), 1)])


def test_a_loss_on_another_scale_recovers_from_a_spike(data, tmp_path):
    def spiking(model, batch):
        return -model(batch).logprobs() * (160 if 12 <= model.step < 16 else 16)

    result = tinyds.train(settings(data, tmp_path, max_steps=24, save_steps=0, eval_steps=0), loss=spiking)
    assert result.results["train"]["divergence"]["recovered"] and not result.diverged


def test_a_functions_own_default_wins_over_that_of_a_built_in_setting(data, tmp_path):
    seen = set()

    def loss(model, batch, z_loss=0.25, weight=1.0):
        seen.add((z_loss, weight))
        return -model(batch).logprobs()

    tinyds.train(settings(data, tmp_path, stop_at_step=1), loss=functools.partial(loss, weight=3.0))
    tinyds.train(settings(data, tmp_path, stop_at_step=2, **{"loss.z_loss": 0}), loss=loss)
    assert seen == {(0.25, 3.0), (0, 1.0)}


def test_a_changed_loss_is_named_and_a_finished_run_refuses_it(data, tmp_path, cli):
    source = tmp_path / "mine.py"
    source.write_text(FOCAL.read_text())
    chosen = words(settings(data, tmp_path / "run", max_steps=2, **{"loss.type": f"{source}:focal"}))
    assert cli("train", *chosen, "training.stop_at_step=1")[0] == 0
    source.write_text(source.read_text().replace("1e-6", "0.000002"))
    assert "mine.py:focal, has changed since step 1" in cli("train", *chosen)[2]
    assert cli("train", *chosen)[0] == 0
    assert "loss.gamma was 2.0, and is now 3.0" in cli("train", *chosen, "loss.gamma=3")[2]
    source.write_text(FOCAL.read_text())
    assert cli("train", *chosen)[0] == 2


def test_a_runs_files_alone_run_no_loss_optimizer_or_schedule(data, tmp_path, cli):
    marker, source = tmp_path / "ran", tmp_path / "theirs.py"
    source.write_text(f"open({str(marker)!r}, 'w').close()\n{FOCAL.read_text()}")
    tinyds.train(settings(data, tmp_path / "run", stop_at_step=2, **{"loss.type": f"{source}:focal"}))
    marker.unlink()
    assert "--trust-remote-code" in cli("plan", "--config", tmp_path / "run/config.yaml")[2]

    def name_code_everywhere(state):
        planted = dict.fromkeys(("loss.type", "training.optim", "training.lr_scheduler_type"), f"{source}:focal")
        return state | {"defaults": {"*": planted}, "settings": state["settings"] | planted}

    edit_state(checkpoint(tmp_path / "run", 2), name_code_everywhere)
    branch = settings(data, tmp_path / "branch", resume_from_checkpoint=checkpoint(tmp_path / "run", 2))
    assert json.loads(cli("plan", "--json", *words(branch))[1])["settings"]["loss.type"]["value"] == "cross_entropy"
    assert not marker.exists()
