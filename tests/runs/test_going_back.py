"""A run can always go back: divergence, the best checkpoint, pruning and the final model."""

import json
import math
import random
import shlex
import shutil

import pytest
from pytest import approx
from support import reference
from support.cases import slow
from support.jobs import Job
from support.runs import as_the_first_release_saved, checkpoint, curve, flip_a_byte, saved_steps, settings, start, words
from transformers import AutoModelForCausalLM

import tinyds
from tinyds.runs.divergence import LossWatch

QUICK = {"per_device_train_batch_size": 12, "lr_scheduler_type": "constant", "sample_prompts": []}


def watched(losses, uniform_loss=math.inf):
    watch = LossWatch()
    for step, loss in enumerate(losses, 1):
        watch.observe(step, loss, uniform_loss)
    return watch


def suggested_arguments(output, skips=False):
    commands = [line for line in output.splitlines() if " train --config " in line]
    command = shlex.split(commands[-1 if skips else -2])
    return command[command.index("train") :]


@pytest.mark.parametrize("noise", [0.02, 0.3, 0.8])
def test_noise_and_single_spikes_are_no_divergence(noise):
    for seed in range(5):
        draw = random.Random(seed)
        losses = [3 + 8 / (1 + step / 30) + draw.gauss(0, noise) + 6 * (step % 500 == 499) for step in range(5000)]
        assert watched(losses).divergence is None


def test_a_slow_divergence_is_dated_from_before_the_loss_began_to_climb():
    divergence = watched([3.0] * 100 + [3 + 0.02 * step for step in range(200)]).divergence
    assert divergence.last_good_step <= 113 and 148 <= divergence.step <= 152


def test_a_loss_that_comes_back_has_recovered():
    assert watched([3.0] * 20 + [math.nan, 9, 9, 5]).has_diverged
    assert not watched([3.0] * 20 + [math.nan, 9, 9, 5, 3, 3, 3]).has_diverged


def test_a_loss_that_falls_back_only_to_that_of_guessing_has_not_recovered():
    collapsed = [8.3, 8.3, 30, 30, 30] + [8.3] * 20
    assert watched(collapsed, uniform_loss=8.3).has_diverged
    assert not watched([*collapsed, 8.1, 7.9], uniform_loss=8.3).has_diverged


@pytest.mark.parametrize(("save_steps", "limit"), [(5, 2), *slow((1, 1))])
def test_a_divergence_is_named_and_its_command_recovers(save_steps, limit, data, tmp_path, cli):
    run = tmp_path / "my run"
    common = QUICK | {"max_steps": 30, "save_steps": save_steps, "eval_steps": 12, "save_total_limit": limit}
    common["max_skipped_steps"] = 30  # how many gradients overflow at such a rate depends on the CPU's rounding
    tinyds.train(settings(data, run, stop_at_step=15, **common))
    status, output, errors = cli("train", *words(settings(data, run, learning_rate=30, **common)))
    assert status == 3 and "Finished" not in output and 15 in saved_steps(run) and len(saved_steps(run)) <= limit + 2
    assert errors.count("warning: the run diverged at step 17") == 2  # when it happens, and at the end
    assert "DIVERGED at step 17" in cli("inspect", run)[1] and "diverged" in cli("eval", run)[2]
    assert tinyds.train(settings(data, run, learning_rate=30, **common)).diverged
    for ruined in (run, checkpoint(run, 30), shutil.copytree(run / "final", tmp_path / "copy")):
        assert "--allow diverged" in cli("export", ruined, "--out", tmp_path / "out")[2]
    tinyds.export(checkpoint(run, 15), tmp_path / "sound")
    assert "diverged at step 17" in (tinyds.export(run, tmp_path / "out", allow="diverged") / "README.md").read_text()
    assert "--allow diverged" in cli("export", tmp_path / "out", "--out", tmp_path / "again")[2]
    assert "diverged" in cli("eval", tmp_path / "copy", "--data", data)[2]

    assert f"tinyds inspect '{run}' --step 17 --rank\n" in errors
    assert cli(*suggested_arguments(errors, skips=True))[0] == 0
    assert len(curve(*tmp_path.glob("my run-without-*"))) == 13

    status, output, errors = cli(*suggested_arguments(errors))
    tinyds.train(settings(data, tmp_path / "calm", **common))
    assert status == 0 and "Finished" in output and "diverged" not in errors
    assert curve(tmp_path / "my run-retry") == approx(curve(tmp_path / "calm")[15:], abs=1e-4)


def test_a_divergence_that_the_first_release_did_not_record_is_found_in_its_log(data, tmp_path, cli):
    common = QUICK | {"max_steps": 18, "save_steps": 4, "logging_steps": 4, "eval_steps": 0}
    tinyds.train(settings(data, tmp_path, stop_at_step=8, **common))
    tinyds.train(settings(data, tmp_path, stop_at_step=16, learning_rate=30, **common))
    as_the_first_release_saved(checkpoint(tmp_path, 16))
    assert "DIVERGED" in cli("inspect", tmp_path)[1]
    errors = cli("train", *words(settings(data, tmp_path, save_total_limit=1, **common)))[2]
    assert "go back to step-00000004" in errors and 4 in saved_steps(tmp_path)


def test_a_run_that_stops_being_finite_gives_a_command_for_its_ranks(data, tmp_path):
    run = tmp_path / "run"
    tinyds.train(settings(data, run, stop_at_step=2))
    job = start(data, run, "z2", learning_rate=1e30, max_skipped_steps=2).fail(3, "diverged", "--nproc-per-node 2")
    assert "ZeRO-2" in Job(*suggested_arguments(job.output), ranks=2).succeed().output
    assert curve(tmp_path / "run-retry")[-1] < curve(run)[0]


def test_a_last_step_that_ruins_the_model_is_a_divergence_too(data, finished, cli):
    status, _, errors = cli("train", *words(settings(data, finished, max_steps=9, learning_rate=30, **QUICK)))
    assert status == 3 and "go back to step-00000008" in errors
    strict = json.loads((finished / "eval_results.json").read_text(), parse_constant=pytest.fail)
    assert strict["perplexity"] is None


@pytest.fixture(scope="module")
def overfitted(data, other_data, tmp_path_factory):
    """A run whose validation loss falls and then rises, because it is over other text."""
    folder = tmp_path_factory.mktemp("overfitted")
    train, validation = data.parent / "0.jsonl", other_data.parent / "text.jsonl"
    packed = tinyds.prep(train, out=folder / "data", tokenizer=data / "tokenizer", block_size=32, validation=validation)
    changes = {"max_steps": 24, "eval_steps": 1, "save_steps": 20, "save_total_limit": 1, "max_eval_tokens": 64}
    return tinyds.train(settings(packed, folder / "run", **QUICK, **changes)).run


def test_the_best_step_has_a_checkpoint_and_best_uses_it(overfitted, tmp_path, cli):
    losses = curve(overfitted, "eval/loss")[:-1]
    best = 1 + losses.index(min(losses))
    found = json.loads(cli("inspect", overfitted, "--json")[1])
    assert best < 20 and saved_steps(overfitted) == [best, 24]
    assert (found["best_step"], found["best_eval_loss"]) == (best, min(losses))
    assert json.loads(cli("eval", overfitted, "--best", "--json")[1])["model"] == str(checkpoint(overfitted, best))
    assert tinyds.generate(overfitted, best=True, seed=0) == tinyds.generate(checkpoint(overfitted, best), seed=0)
    assert cli("export", overfitted, "--best", "--out", tmp_path)[0] == 0
    assert tinyds.evaluate(tmp_path, data=overfitted.parent / "data") == tinyds.evaluate(overfitted, best=True) | {
        "model": str(tmp_path)
    }
    assert "not a run folder" in cli("eval", tmp_path, "--best")[2]


def test_the_last_step_is_ranked_on_the_same_tokens_as_the_others(overfitted, cli):
    tokens = reference.tokens_of(overfitted.parent / "data", "validation")
    middle = math.ceil((len(tokens) - 1) / 32) // 2 * 32
    model = AutoModelForCausalLM.from_pretrained(overfitted / "final")
    capped = [reference.split_loss(model, tokens[start : start + 33], 32) for start in (0, middle)]
    found = json.loads(cli("inspect", overfitted, "--json")[1])
    assert found["checkpoints"][-1]["eval_loss"] == approx(sum(capped) / 2)
    assert found["eval_loss"] == approx(reference.split_loss(model, tokens, 32))


def test_a_checkpoint_that_was_saved_only_as_the_best_goes_once_it_is_not(data, tmp_path):
    tinyds.train(settings(data, tmp_path, eval_steps=1, save_steps=4, **QUICK))
    assert saved_steps(tmp_path) == [4, 8]


def test_a_mixtures_validation_loss_has_its_weights_at_every_step(data, other_data, tmp_path):
    tinyds.train(settings({str(data): 3, str(other_data): 1}, tmp_path, max_eval_tokens=128))
    first, second = (curve(tmp_path, f"eval/loss/{folder.name}") for folder in (data, other_data))
    assert curve(tmp_path, "eval/loss") == approx([0.75 * a + 0.25 * b for a, b in zip(first, second, strict=True)])


def test_pruning_touches_nothing_outside_the_run_and_nobody_elses_files(data, finished, tmp_path):
    (checkpoint(finished, 2) / "notes.txt").write_text("mine")
    (finished / "checkpoints/step-by-step").mkdir()
    archive = checkpoint(finished, 4).rename(tmp_path / "archive")
    checkpoint(finished, 4).symlink_to(archive)
    checkpoint(finished, 1).with_suffix(".pruned").symlink_to(archive)
    before = sorted(archive.iterdir())
    tinyds.train(settings(data, finished, max_steps=12, save_total_limit=1))
    assert saved_steps(finished) == [4, 8, 12] and (finished / "checkpoints/step-by-step").is_dir()
    assert sorted(archive.iterdir()) == before
    assert [path.read_text() for path in finished.rglob("notes.txt")] == ["mine"]


def test_extending_a_finished_run_keeps_the_finished_model(data, finished, undisturbed):
    for steps in (12, 16):
        tinyds.train(settings(data, finished, max_steps=steps, save_total_limit=1))
    assert saved_steps(finished) == [8, 12, 16]
    for kept, original in [
        ("final-step-00000008/model.safetensors", "final/model.safetensors"),
        ("final-step-00000008.eval_results.json", "eval_results.json"),
    ]:
        assert (finished / kept).read_bytes() == (undisturbed / original).read_bytes()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_damaged_final_model_is_named_never_shipped_and_written_again(has_checksums, data, finished, tmp_path, cli):
    weights = finished / "final/model.safetensors"
    intact = weights.read_bytes()
    flip_a_byte(weights)
    if not has_checksums:  # as the first release wrote it
        (finished / "final/checksums.sha256").unlink()
    for command in (["inspect", finished], ["inspect", finished / "final"], ["generate", finished / "final"]):
        status, _, errors = cli(*command)
        assert status == 1 and "final/model.safetensors does not match" in errors
    status, output, errors = cli("export", finished, "--out", tmp_path / "out")
    assert status == 0 and "step-00000008" in output and "does not match" in errors
    tinyds.train(settings(data, finished))
    assert weights.read_bytes() == intact and len(curve(finished, "eval/loss")) == 2


def test_an_edit_to_the_final_models_settings_is_named_and_used(finished, tmp_path, cli):
    (finished / "final/generation_config.json").write_text('{"max_length": 77}')
    status, _, errors = cli("export", finished, "--out", tmp_path / "out")
    assert status == 0 and "generation_config.json has changed" in errors
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["max_length"] == 77


def test_a_checkpoint_linked_to_an_archive_that_is_gone_is_named(data, finished, tmp_path, cli):
    shutil.rmtree(checkpoint(finished, 8))
    checkpoint(finished, 8).symlink_to(tmp_path / "unmounted")
    status, _, errors = cli("train", *words(settings(data, finished, max_steps=9)))
    assert status == 0 and "step-00000008" in errors and saved_steps(finished) == [2, 4, 6, 8, 9]
