"""training.skip_steps, and the report of a spike that leads to it."""

import json
import random
import re
import shlex

import pytest
from pytest import approx
from support import reference
from support.cases import slow
from support.runs import checkpoint, curve, saved_steps, settings, start, stories, words

import tinyds
from tinyds.runs.divergence import LossWatch
from tinyds.runs.spikes import SpikeWatch


@pytest.mark.parametrize(
    ("first", "second"), [("single", "single"), *slow(("fsdp", "single"), ("z1", "ddp"), ("z2", "z3"), ("z3", "fsdp"))]
)
def test_those_steps_make_no_update_and_move_no_sample(first, second, stock_model, data, tmp_path):
    skipped = [1, 2, 5, 8]  # so a run starts, saves, pauses, resumes and ends on one
    chosen = {"model": {"model.pretrained": stock_model}, "skip_steps": skipped}
    start(data, tmp_path, first, stop_at_step=5, **chosen).succeed()
    start(data, tmp_path, second, **chosen).succeed()
    figures, model = reference.plain_loop(stock_model, data, skip_steps=skipped)
    assert curve(tmp_path) == approx(figures["train/loss"], rel=1e-4)
    assert curve(tmp_path, "train/left_out_steps") == [1, 2, 2, 2, 3, 3, 3, 4]
    expected = reference.split_loss(model, reference.tokens_of(data, "validation"), 32)
    assert curve(tmp_path, "eval/loss")[-1] == approx(expected, rel=1e-4)


def test_a_step_that_is_in_the_checkpoint_cannot_be_left_out(finished, data, tmp_path):
    branch = {"resume_from_checkpoint": checkpoint(finished, 4), "skip_steps": 4}
    for chosen in (settings(data, finished, skip_steps=[3], max_steps=9), settings(data, tmp_path / "new", **branch)):
        with pytest.raises(tinyds.UserError, match="which has learnt from it"):
            tinyds.train(chosen)


def spikes_in(losses):
    spikes = SpikeWatch()
    for step, loss in enumerate(losses, 1):
        spikes.observe(step, loss)
    return [spike.steps for spike in spikes.spikes]


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_a_spike_is_named_and_noise_or_a_lasting_shift_is_none(noise):
    draw = random.Random(0)
    losses = [3 + 8 / (1 + step / 30) + draw.gauss(0, noise) for step in range(3000)]
    assert spikes_in(losses) == []
    assert spikes_in([*losses, *(loss + 4 for loss in losses[-100:])]) == []
    for step in (500, 2000, 2001):
        losses[step - 1] += 0.4 + 10 * noise
    assert spikes_in(losses) == [[500], [2000, 2001]]


def test_a_divergence_starts_at_its_first_bad_step_though_later_ones_were_left_out():
    watch = LossWatch()
    for step in (*range(1, 33), 35, 36):
        watch.observe(step, 4.0 if step < 32 else 80.0)
    assert watch.divergence.step == 32


def test_a_retry_leaves_out_every_spike_since_its_checkpoint_up_to_the_runs_end(data, tmp_path, capsys):
    observe = SpikeWatch.observe

    def with_spikes(watch, step, loss):
        return observe(watch, step, 9.0 if step in (12, 17, 19) else 4.0)

    chosen = {"max_steps": 20, "save_steps": 15, "skip_steps": [20, 30]}
    with pytest.raises(tinyds.UserError, match="has 30, and the run ends at step 20"):
        tinyds.train(settings(data, tmp_path / "run", **chosen))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SpikeWatch, "observe", with_spikes)
        tinyds.train(settings(data, tmp_path / "run", **chosen, allow=["ignored-setting"]))
    errors = capsys.readouterr().err
    retries = re.findall(r"run-without-(\d+) 'training.skip_steps=.(.*?), 20, 30.'", errors)
    assert retries == [("12", "12"), ("17", "17"), ("19", "17, 19")] and "has 30, and the run ends at step 20" in errors


def test_planted_junk_is_reported_found_left_out_and_cleaned_by_the_printed_commands(data, tmp_path, cli):
    draw = random.Random(0)
    texts = stories(220, 0)
    texts[200] = "".join(draw.choices("#$%&@^~", k=90))
    flags = {"tokenizer": data / "tokenizer", "block_size": 32, "validation": 0}
    packed, run = tinyds.prep(texts, out=tmp_path / "dirty", **flags), tmp_path / "my run"
    chosen = {"max_steps": 80, "global_batch_size": 4, "save_steps": 5, "save_total_limit": 1, "sample_prompts": []}
    status, _, errors = cli("train", *words(settings(packed, run, per_device_train_batch_size=4, **chosen)))
    junk_steps = json.loads(cli("inspect", run, "--find", texts[200], "--json")[1])["steps"]
    spikes = json.loads(cli("inspect", run, "--json")[1])["spikes"]
    assert status == 0 and spikes and {spike["steps"][0] for spike in spikes} <= set(junk_steps)

    step = max(spikes, key=lambda spike: spike["loss"] - spike["loss_before"])["steps"][0]
    _, look, _, retry = errors.partition(f"the loss spiked at step {step},")[2].splitlines()[:4]
    worst = json.loads(cli(*shlex.split(look)[1:], "--json")[1])["samples"][0]
    assert worst["text"][10:20] in texts[200] and (step - 1) // 5 * 5 in saved_steps(run)
    assert cli(*shlex.split(retry)[1:])[0] == 0
    found = json.loads(cli("inspect", f"{run}-without-{step}", "--find", texts[200], "--json")[1])
    left_out = found["left_out_steps"]
    assert step in left_out and found["steps"] == sorted(set(junk_steps) - set(left_out))

    clean = tinyds.prep(texts, out=tmp_path / "clean", filter=lambda record: "#" not in record["text"], **flags)
    tinyds.export(tinyds.train(settings(clean, tmp_path / "again", max_steps=1)).run, tmp_path / "model")
    assert "- clean:\n    lambda: 1\n" in (tmp_path / "model/README.md").read_text()
