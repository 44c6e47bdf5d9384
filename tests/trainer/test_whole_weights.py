"""The mean of a run's checkpoints, and the weights that a callback reads."""

from pathlib import Path

import pytest
import torch
from pytest import approx
from support import faults
from support.cases import slow
from support.runs import checkpoint, curve, settings, start
from support.tuning import tensors_in
from transformers import AutoModelForCausalLM

import tinyds


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}])
def test_an_average_is_the_mean_of_the_last_checkpoints_whole_weights(lora, stock_model, data, tmp_path):
    run = tinyds.train(settings(data, tmp_path / "run", model={"model.pretrained": stock_model, **lora})).run
    members = [tensors_in(tinyds.export(checkpoint(run, step), tmp_path / str(step))) for step in (4, 6, 8)]
    out = tinyds.export(run, tmp_path / "mean", average=3)
    torch.testing.assert_close(tensors_in(out), {name: sum(each[name] for each in members) / 3 for name in members[0]})
    assert "the mean of those at steps 4, 6, 8" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--average", 5], "has 4 checkpoints, too few"),
        (["--average", 0], "at least 1"),
        (["--average", 2, "--best"], "Keep one"),
        (["--adapter"], "has no LoRA matrices"),
        (["--adapter", "--gguf"], "is for a whole model"),
    ],
)
def test_an_export_that_cannot_be_made_is_refused(flags, phrase, undisturbed, tmp_path, cli):
    status, _, errors = cli("export", undisturbed, "--out", tmp_path / "out", *flags)
    assert status == 2 and phrase in errors and not list(tmp_path.iterdir())


class ReadsWeights(tinyds.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_step(self, event):
        if event.step % 2 == 0:
            event.log({"mine/norm": event.weights()["model.layers.1.mlp.up_proj.weight"].norm()})

    def on_evaluation(self, event):
        weights = event.weights()
        torch.save(weights, Path(self.folder, f"{event.step}.pt"))
        for tensor in weights.values():  # which must be a copy
            tensor.zero_()


@pytest.mark.parametrize(
    ("engine", "lora"),
    [("single", {}), ("fsdp", {"lora.rank": 2}), ("z3", {}), *slow(("ddp", {}), ("z2", {"lora.rank": 2}))],
)
def test_a_callback_logs_its_own_figures_and_reads_the_whole_weights(engine, lora, stock_model, data, tmp_path):
    run, planted = tmp_path / "run", [faults.WithCallback(ReadsWeights(tmp_path))]
    start(data, run, engine, model={"model.pretrained": stock_model, **lora}, faults=planted).succeed()
    saved = [tensors_in(tinyds.export(checkpoint(run, step), tmp_path / str(step))) for step in (2, 4, 6, 8)]
    assert curve(run, "mine/norm") == approx(
        [each["model.layers.1.mlp.up_proj.weight"].norm().item() for each in saved]
    )
    final = AutoModelForCausalLM.from_pretrained(run / "final")
    torch.testing.assert_close(torch.load(tmp_path / "8.pt"), final.state_dict(), atol=0, rtol=0)
    assert final.model.norm.weight.all()


def test_a_callback_cannot_replace_the_runs_own_figures(data, tmp_path):
    class Overwrites(tinyds.Callback):
        def on_evaluation(self, event):
            event.log({"train/loss": 0})

    with pytest.raises(tinyds.UserError, match="cannot log under 'train/loss'"):
        tinyds.train(settings(data, tmp_path), callbacks=[Overwrites()])
    assert min(curve(tmp_path)) > 1
