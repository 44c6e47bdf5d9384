"""What a run evaluates: step 0, held-out sets and tasks, on capped and on all tokens."""

import json
import shutil

import pytest
from pytest import approx
from support import reference
from support.cases import slow
from support.jobs import ROOT
from support.pretend_cuda import PretendCuda
from support.runs import curve, rows, settings, start, stories, write_jsonl
from support.tasks import figures, write_tasks
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import tinyds
from tinyds.models.folder import open_model

SHORT = {"max_steps": 2, "warmup_steps": 1, "eval_steps": 1, "per_device_train_batch_size": ..., "sample_prompts": []}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"), items=30)


def assert_tasks_logged(row, model, data, files, limit=None):
    tokenizer = AutoTokenizer.from_pretrained(data / "tokenizer")
    expected = {
        f"tasks/{path.stem}/{name}": value
        for path in files
        for name, value in figures(model, tokenizer, path, limit).items()
    }
    assert {tag: value for tag, value in row.items() if tag.startswith("tasks/")} == approx(expected, rel=1e-3)


def tensorboard_steps(run, tag):
    classic = event_accumulator.EventAccumulator(str(run / "tensorboard")).Reload()
    served = plugin_event_accumulator.EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in classic.Scalars(tag)] == [event.step for event in served.Tensors(tag)]
    return [event.step for event in classic.Scalars(tag)]


@pytest.mark.parametrize(("engine", "ranks"), [("z3", 2), *slow(("fsdp", 3), ("ddp", 2))])
def test_every_engine_scores_tasks_and_held_out_sets_exactly(
    engine, ranks, data, other_data, stock_model, files, tmp_path
):
    chosen = {"model": {"model.pretrained": stock_model}, "eval_tasks": list(map(str, files)), **SHORT}
    job = start(data, tmp_path, engine, ranks, **chosen | {"data.eval_path": other_data, "eval_steps": 0}).succeed()
    assert "warning" not in job.output
    first, _, last = rows(tmp_path)
    for row, folder in ((first, stock_model), (last, tmp_path / "final")):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert_tasks_logged(row, model, data, files)
        for tag, packed in (("eval/loss", data), ("eval/loss/shouting", other_data)):
            assert row[tag] == approx(reference.split_loss(model, reference.tokens_of(packed, "validation"), 32), 1e-5)
    results = json.loads((tmp_path / "eval_results.json").read_text())
    assert results["tasks"]["pairs"]["loss"] == last["tasks/pairs/loss"]
    assert results["held_out"]["shouting"]["loss"] == last["eval/loss/shouting"]


def test_tasks_are_scored_on_a_gpu_in_bf16(data, stock_model, files, tmp_path):
    chosen = SHORT | {"precision": "bf16", "torch_compile": False, "max_steps": 1, "eval_tasks": files[0]}
    job = start(data, tmp_path, faults=[PretendCuda()], model={"model.pretrained": stock_model}, **chosen).succeed()
    model, tokenizer = (kind.from_pretrained(stock_model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert "H100" in job.output
    assert rows(tmp_path)[0]["tasks/choices/loss"] == approx(figures(model, tokenizer, files[0])["loss"], abs=1e-2)


def test_your_own_model_is_scored_within_the_length_that_it_trains_on(data, files, tmp_path):
    model = {"model.module": f"{ROOT}/tests/support/own_models.py:Quirky"}
    result = tinyds.train(settings(data, tmp_path, model=model, eval_tasks=files[:2], **SHORT))
    assert_tasks_logged(
        result.history[-1], open_model(str(result.model), True, print).model.module, data, files[:2], limit=32
    )
    afterwards = tinyds.evaluate(tmp_path, tasks=files[0], trust_remote_code=True)["tasks"]["choices"]
    assert afterwards == approx(result.results["eval"]["tasks"]["choices"]) and afterwards["cut_items"]


def test_step_0_is_logged_once_and_evaluating_changes_no_training(data, other_data, undisturbed, files, tmp_path):
    chosen = settings(data, tmp_path, eval_on_start=True, eval_tasks=files[2], **{"data.eval_path": other_data})
    tinyds.train(chosen | {"training.stop_at_step": 1, "training.eval_tasks": files[0]})
    shutil.rmtree(tmp_path / "checkpoints")  # as if it had been killed before its first save
    for marker in (".tinyds-saved", ".tinyds-ended"):
        (tmp_path / marker).unlink()
    tinyds.train(chosen | {"training.stop_at_step": 2})
    tinyds.train(chosen)
    assert [row["step"] for row in rows(tmp_path)] == list(range(9)) and "tasks/choices/loss" not in rows(tmp_path)[0]
    for tag in ("eval/loss", "eval/loss/shouting", "tasks/pairs/accuracy"):
        assert tensorboard_steps(tmp_path, tag) == [0, 4, 8]
    assert curve(tmp_path) == approx(curve(undisturbed), abs=1e-6) and rows(undisturbed)[0]["step"] == 1


def test_step_0_of_a_pretrained_model_can_be_left_out(data, stock_model, tmp_path):
    chosen = settings(data, tmp_path, model={"model.pretrained": stock_model}, eval_on_start=False, **SHORT)
    assert [row["step"] for row in tinyds.train(chosen).history] == [1, 2]


def test_capped_and_full_losses_are_told_apart(data, other_data, undisturbed, tmp_path, capsys):
    tinyds.train(settings(data, tmp_path, max_eval_tokens=64, **SHORT, **{"data.eval_path": other_data}))
    output, (first, last) = capsys.readouterr().out, rows(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    for suffix, packed in (("", data), ("/shouting", other_data)):
        tokens = reference.tokens_of(packed, "validation")
        assert (first[f"eval/tokens{suffix}"], last[f"eval/tokens{suffix}"]) == (64, len(tokens) - 1)
        assert first[f"eval/capped_loss{suffix}"] == first[f"eval/loss{suffix}"]
        assert last[f"eval/full_loss{suffix}"] == last[f"eval/loss{suffix}"]
        middle = (len(tokens) + 30) // 32 // 2 * 32
        capped = sum(reference.split_loss(model, tokens[at : at + 33], 32) for at in (0, middle)) / 2
        assert last[f"eval/capped_loss{suffix}"] == approx(capped, rel=1e-5)
        assert f"(full, {len(tokens) - 1:,} tokens; capped {last[f'eval/capped_loss{suffix}']:.4f})" in output
        assert tensorboard_steps(tmp_path, f"eval/capped_loss{suffix}") == [1, 2]
        assert tensorboard_steps(tmp_path, f"eval/full_loss{suffix}") == [2]
    assert output.count("(capped, 64 tokens)") == 2
    assert curve(undisturbed, "eval/full_loss") == curve(undisturbed, "eval/loss")
    assert not curve(undisturbed, "eval/capped_loss")


def test_data_with_no_validation_split_can_be_watched_or_trained_on_but_not_both(data, foreign_data, files, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", stories(40, 7))
    whole = tinyds.prep(text, out=tmp_path / "whole", tokenizer=data / "tokenizer", block_size=32, validation=0)

    def train(name, training_data, *held_out, **changes):
        return tinyds.train(
            settings(training_data, tmp_path / name, **SHORT, **{"data.eval_path": held_out}, **changes)
        )

    watching = train("watching", data, whole).results["eval"]["held_out"]["whole"]
    assert watching["tokens"] == len(reference.tokens_of(whole, "train")) - 1
    result = train("training", whole, data, eval_tasks=files[2])
    assert {"eval/loss/packed", "tasks/pairs/loss"} <= result.history[0].keys()
    assert (
        "eval/loss" not in result.history[-1] and (tinyds.export(result.run, tmp_path / "out") / "README.md").exists()
    )
    with pytest.raises(tinyds.UserError, match="is not held out"):
        train("both", whole, shutil.copytree(whole, tmp_path / "copy"))
    with pytest.raises(tinyds.UserError, match="packed with another tokenizer"):
        train("foreign", data, foreign_data)


def test_held_out_sets_and_sources_never_share_a_tag(data, other_data, tmp_path):
    twins = [shutil.copytree(data, tmp_path / side / "twin") for side in "ab"]
    namesake = shutil.copytree(data, tmp_path / "shouting")
    chosen = {"data.path": {str(data): 1, str(other_data): 1}, "data.eval_path": [*twins, namesake, other_data]}
    last = tinyds.train(settings(data, tmp_path / "run", max_eval_tokens=64, **SHORT) | chosen).history[-1]
    losses = {tag.removeprefix("eval/loss/"): loss for tag, loss in last.items() if tag.startswith("eval/loss/")}
    assert losses.pop("shouting") != losses["packed"] and "eval/capped_loss/shouting" in last
    assert losses == dict.fromkeys(["packed", "twin-1", "twin-2", "shouting-eval"], losses["packed"])
