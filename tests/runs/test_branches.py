"""A branch goes on from a checkpoint with other data, another length or another batch, and loses nothing."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import reference
from support.jobs import Job
from support.runs import checkpoint, curve, saved_steps, settings, start, words
from transformers import AutoConfig, AutoModelForCausalLM

import tinyds
from tinyds.data.order import DataPosition, SampleOrder

SIZES = {"a": 17, "b": 40, "c": 5}


@pytest.mark.parametrize("seed", range(20))
def test_through_any_branches_each_source_gives_every_sample_once_a_pass(seed):
    draw, position, mixture = random.Random(seed), DataPosition(), None
    given = {name: [] for name in SIZES}
    for _ in range(6):
        if mixture is None or draw.random() < 0.7:
            position = position.leaving(mixture, 8) if mixture else position
            mixture = [(name, draw.choice([1, 2, 0.3])) for name in draw.sample(list(SIZES), draw.randint(1, 3))]
        names, weights = zip(*mixture, strict=True)
        order = SampleOrder([SIZES[name] for name in names], weights, 0, list(position.starts(mixture, 8).values()))
        batch, last = draw.randint(1, 7), position.step + draw.randint(1, 9)
        for step in range(position.step + 1, last + 1):
            for row in range(batch):
                source, index = order[position.first_sample_of(step, batch) + row]
                given[names[source]].append(index)
        position = position.at(last, batch, 8)
    assert position.tokens == 8 * sum(map(len, given.values()))
    for name, indices in given.items():
        passes = [indices[first : first + SIZES[name]] for first in range(0, len(indices), SIZES[name])]
        assert all(len(set(each)) == len(each) for each in passes)


def test_a_larger_batch_goes_on_with_the_next_samples_and_the_optimizers_state(data, undisturbed, tmp_path):
    parent = checkpoint(undisturbed, 4)
    result = tinyds.train(settings(data, tmp_path, resume_from_checkpoint=parent, global_batch_size=20, stop_at_step=5))
    tokens = reference.tokens_of(data)
    order = SampleOrder([(len(tokens) - 1) // 32], [1], seed=42)
    windows = torch.stack([tokens[order[number][1] * 32 :][:33] for number in range(48, 68)])
    model = AutoModelForCausalLM.from_pretrained(parent)
    loss = reference.stock_loss(model, windows)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    assert curve(tmp_path) == approx([loss.item()]) and curve(tmp_path, "train/tokens_seen") == [68 * 32]
    before, after = (load_file(each / "optimizer.safetensors") for each in (parent, result.model))
    name = "model.norm.weight.exp_avg"
    torch.testing.assert_close(after[name], 0.9 * before[name] + 0.1 * model.model.norm.weight.grad)


def test_a_branch_is_the_same_on_any_engine_and_then_holds_to_its_own_settings(data, other_data, undisturbed, tmp_path):
    mixture = {str(other_data): 1, str(data): 2}
    changes = {"resume_from_checkpoint": checkpoint(undisturbed, 4), "global_batch_size": 6, "data.seq_len": 48}
    changes |= {"per_device_train_batch_size": 1, "model.max_position_embeddings": 2048, "model.rope_theta": 2e4}
    changes |= {"max_steps": ..., "max_tokens": 4 * 12 * 32 + 4 * 6 * 48}
    tinyds.train(settings(mixture, tmp_path / "alone", **changes))
    for engine, ranks, step in (("z3", 2, 5), ("fsdp", 3, 7), ("z2", 2, 8)):
        start(mixture, tmp_path / "relay", engine, ranks, stop_at_step=step, **changes).succeed()
    assert curve(tmp_path / "relay") == approx(curve(tmp_path / "alone"), abs=1e-4)
    assert curve(tmp_path / "relay", "train/tokens_seen")[3:] == [changes["max_tokens"]]
    with pytest.raises(tinyds.UserError, match="the data has other content"):
        tinyds.train(settings(data, tmp_path / "alone", **changes))

    second = {"training.resume_from_checkpoint": checkpoint(tmp_path / "alone", 6), "training.global_batch_size": 4}
    tinyds.train(second | {"training.output_dir": tmp_path / "second"}, config=tmp_path / "alone/config.yaml")
    lineage = (tinyds.export(tmp_path / "second", tmp_path / "out") / "README.md").read_text().partition("Lineage")[2]
    assert lineage.index(" run/checkpoints/step-00000004") < lineage.index(" alone/checkpoints/step-00000006")


def test_a_branch_keeps_its_tokenizer_seed_and_shape(data, foreign_data, undisturbed, tmp_path):
    for source, change, phrase in [
        (foreign_data, {}, "another tokenizer"),
        (data, {"seed": 1}, "seed was 42"),
        (data, {"model.num_hidden_layers": 3}, "num_hidden_layers was 2"),
    ]:
        with pytest.raises(tinyds.UserError, match=phrase):
            tinyds.train(settings(source, tmp_path, resume_from_checkpoint=checkpoint(undisturbed, 4), **change))


def test_a_released_checkpoint_branches(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "example"))
    branch = {"resume_from_checkpoint": "run/checkpoints/step-00000003", "output_dir": "branch", "cooldown_steps": 2}
    result = tinyds.train({"training": branch | {"engine": "single"}}, config="run/config.yaml")
    assert result.step == 5 and curve(result.run)[0] == approx(
        json.loads(Path("expected.json").read_text())[3], abs=1e-4
    )


def test_a_cooldown_falls_from_the_checkpoints_own_learning_rate(data, undisturbed, tmp_path, cli):
    cooling = settings(data, tmp_path, resume_from_checkpoint=checkpoint(undisturbed, 4), cooldown_steps=5)
    for pause in (["training.stop_at_step=6"], []):
        assert cli("train", *words(cooling), *pause)[::2] == (0, "")
    at_the_branch = curve(undisturbed, "train/learning_rate")[3]
    assert curve(tmp_path, "train/learning_rate") == approx([at_the_branch * left / 5 for left in (4, 3, 2, 1, 0)])
    assert "already finished" in cli("train", "--config", tmp_path / "config.yaml")[1]
    for parent, phrase in ((None, "is for a branch"), (checkpoint(undisturbed, 8), "nothing to cool down")):
        chosen = settings(data, tmp_path / "other", resume_from_checkpoint=parent, cooldown_steps=5)
        assert phrase in cli("plan", *words(chosen))[2]


def test_a_jump_in_the_learning_rate_gets_a_warning(data, undisturbed, tmp_path, cli):
    def warnings(**changes):
        return cli("plan", *words(settings(data, tmp_path, **changes)))[2]

    assert warnings(resume_from_checkpoint=checkpoint(undisturbed, 6)) == ""
    longer = warnings(resume_from_checkpoint=checkpoint(undisturbed, 6), max_steps=20)
    assert "jumps from 0.0025 at step 6 to 0.00821" in longer
    doubled = {"global_batch_size": ..., "gradient_accumulation_steps": 12}
    assert "keeps its parent's global batch of 12" in warnings(
        resume_from_checkpoint=checkpoint(undisturbed, 6), **doubled
    )


def test_one_processs_config_branches_on_two_ranks_and_with_a_longer_context(undisturbed, tmp_path):
    branch = [f"training.resume_from_checkpoint={checkpoint(undisturbed, 6)}", f"training.output_dir={tmp_path}"]
    longer = ["data.seq_len=64", "training.global_batch_size=2"]  # which the parent's micro-batch would not divide
    Job("train", "--config", undisturbed / "config.yaml", *branch, *longer, ranks=2).succeed()
    assert AutoConfig.from_pretrained(undisturbed / "final").max_position_embeddings == 32
    assert AutoConfig.from_pretrained(tmp_path / "final").max_position_embeddings == 64


def test_a_branch_lengthens_learnt_positions(data, tmp_path):
    gpt2 = {"model.model_type": "gpt2", "model.n_embd": 8, "model.n_layer": 1, "model.n_head": 1}
    parent = tinyds.train(settings(data, tmp_path / "short", model=gpt2, stop_at_step=1)).model
    longer = {"resume_from_checkpoint": parent, "data.seq_len": 48, "learning_rate": 0, "stop_at_step": 2}
    branch = tinyds.train(settings(data, tmp_path / "long", model=gpt2, **longer)).model
    before, after = (AutoModelForCausalLM.from_pretrained(each).transformer.wpe.weight for each in (parent, branch))
    assert (len(before), len(after)) == (32, 48) and torch.equal(after[:32], before)


def test_keep_steps_saves_branch_points_that_outlast_pruning_and_the_setting(data, tmp_path):
    tinyds.train(settings(data, tmp_path, keep_steps=3, save_total_limit=1, stop_at_step=7))
    tinyds.train(settings(data, tmp_path, save_total_limit=1))
    assert saved_steps(tmp_path) == [3, 6, 8]
