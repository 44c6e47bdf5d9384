"""DPO follows trl's DPOTrainer, on every engine, alone and with LoRA."""

import json
import math
import shutil

import pytest
import torch
from pytest import approx
from support import chats, reference
from support.cases import slow
from support.runs import checkpoint, curve, settings, start, stories, words
from transformers import AutoConfig, AutoModelForCausalLM

import tinyds
from tinyds.data.order import SampleOrder

BETA, STEPS, BATCH = 0.3, 4, 4
FIGURES = {
    "loss": "loss",
    "rewards/chosen": "rewards/chosen",
    "rewards/rejected": "rewards/rejected",
    "rewards/margin": "rewards/margins",
    "rewards/accuracy": "rewards/accuracies",
}


def rows_of(count, seed):
    sentences = iter(story.partition(". ")[0] for story in stories(3 * count, seed))
    return [
        {"prompt": next(sentences), "chosen": f" {next(sentences)}", "rejected": f" no {next(sentences)}"}
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def pairs(stock_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("pairs") / "packed"
    return tinyds.prep(
        rows_of(60, 0), out=out, preferences=True, tokenizer=stock_model, block_size=128, validation=rows_of(9, 1)
    )


def chosen_settings(base, **others):
    training = {"max_steps": STEPS, "global_batch_size": BATCH, "learning_rate": 1e-3, "weight_decay": 0}
    training |= {"lr_scheduler_type": "constant", "warmup_steps": 0, "eval_steps": 0, "adam_epsilon": 1e-4}
    return {"model": {"model.pretrained": base}, "loss.type": "dpo", "loss.beta": BETA} | training | others


def by_trl(model, base, pairs, folder, frozen=None):
    """Train with trl's loss, on each step's pairs in a padded batch. Returns the figures by tag."""
    import datasets
    import trl

    arguments = trl.DPOConfig(
        folder, beta=BETA, bf16=False, use_cpu=True, report_to="none", gradient_checkpointing=False
    )
    dataset = datasets.Dataset.from_list(rows_of(1, 0))
    trainer = trl.DPOTrainer(
        model, frozen, arguments, train_dataset=dataset, processing_class=reference.tokenizer_of(base)
    )
    figures = {}

    def loss_on(batch, mode):
        examples = []
        for (chosen, is_scored), (rejected, _) in batch:
            given = is_scored.index(True)
            examples.append(
                {"prompt_ids": chosen[:given], "chosen_ids": chosen[given:], "rejected_ids": rejected[given:]}
            )
        loss = trainer.compute_loss(model.train(mode == "train"), trainer.data_collator(examples))
        logged = trainer._metrics[mode] | {"loss": [loss.item()]}
        for ours, theirs in FIGURES.items():
            figures.setdefault(f"{mode}/{ours}", []).append(logged[theirs][-1])
        return loss

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, betas=(0.9, 0.95), eps=1e-4, weight_decay=0)
    blocks = chats.blocks_of(pairs)
    order = SampleOrder([len(blocks)], [1], seed=42)
    for step in range(STEPS):
        sides = [side for number in range(step * BATCH, (step + 1) * BATCH) for side in blocks[order[number][1]]]
        loss_on(zip(sides[::2], sides[1::2], strict=True), "train").backward()
        figures.setdefault("train/grad_norm", []).append(torch.nn.utils.clip_grad_norm_(trained, 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    loss_on(chats.pairs_of(pairs, "validation"), "eval")
    return figures


def assert_follows(run, figures):
    for tag, values in figures.items():
        assert curve(run, tag)[-len(values) :] == approx(values, abs=1e-5, rel=1e-4 * tag.endswith("norm")), tag


def relay(pairs, run, engines, **chosen):
    for leg, engine in enumerate(engines, 1):
        changes = {"stop_at_step": leg * STEPS // len(engines), "per_device_train_batch_size": 1 + leg % 2}
        start(pairs, run, engine, gradient_checkpointing=leg == 2, **chosen | changes).succeed()


@pytest.mark.parametrize("engines", [["z3", "single"], *slow(["fsdp", "z2", "ddp", "z1"], ["single", "z2_offload"])])
def test_dpo_follows_trl_on_any_engine_and_across_a_resume(engines, stock_model, pairs, tmp_path):
    model, frozen = (AutoModelForCausalLM.from_pretrained(stock_model) for _ in range(2))
    figures = by_trl(model, stock_model, pairs, tmp_path / "trl", frozen)
    assert figures["train/loss"][0] == approx(math.log(2)) and figures["eval/rewards/margin"][0] > 0.1
    relay(pairs, tmp_path / "run", engines, **chosen_settings(stock_model))
    assert_follows(tmp_path / "run", figures)
    results = tinyds.evaluate(tmp_path / "run")
    assert [results[name] for name in FIGURES] == approx([figures[f"eval/{name}"][0] for name in FIGURES], abs=1e-5)
    assert results["pairs"] == 9


@pytest.mark.parametrize("engines", [["single", "fsdp"], *slow(["z3", "z2", "ddp", "z3"])])
def test_under_lora_the_base_is_the_reference_and_no_copy_is_held(engines, stock_model, pairs, tmp_path, cli):
    import peft

    chosen = chosen_settings(stock_model, **{"lora.rank": 2})
    assert (
        json.loads(cli("plan", "--json", *words(settings(pairs, tmp_path / "run", **chosen)))[1])["teacher_parameters"]
        == 0
    )
    untrained = tinyds.train(settings(pairs, tmp_path / "start", **chosen | {"max_steps": 1, "learning_rate": 1e-30}))
    adapter = tinyds.export(untrained.run, tmp_path / "adapter", adapter=True)
    base = AutoModelForCausalLM.from_pretrained(stock_model)
    figures = by_trl(
        peft.PeftModel.from_pretrained(base, adapter, is_trainable=True), stock_model, pairs, tmp_path / "trl"
    )
    relay(pairs, tmp_path / "run", engines, **chosen)
    assert_follows(tmp_path / "run", figures)


def saved_model(kind, stock_model, folder, **fields):
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
    config = AutoConfig.for_model(kind, vocab_size=301, bos_token_id=0, eos_token_id=0, **sizes | fields)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    reference.tokenizer_of(stock_model).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["gpt2", *slow("bloom")])  # one has dropout, and the other runs each side alone
def test_a_named_reference_and_other_architectures_follow_trl(kind, stock_model, pairs, tmp_path):
    base = saved_model(kind, stock_model, tmp_path / "base")
    model, frozen = map(AutoModelForCausalLM.from_pretrained, (base, stock_model))
    figures = by_trl(model, base, pairs, tmp_path / "trl", frozen)
    tinyds.train(settings(pairs, tmp_path / "run", **chosen_settings(base, **{"loss.reference": stock_model})))
    assert_follows(tmp_path / "run", figures)


@pytest.mark.parametrize("tuning", [{}, {"lora.rank": 2}])
def test_in_bf16_the_rewards_start_at_zero_even_if_the_template_adds_tokens(tuning, stock_model, tmp_path):
    data = tinyds.prep(
        rows_of(30, 0), out=tmp_path / "data", preferences=True, chat=True, tokenizer=stock_model, block_size=128
    )
    chosen = chosen_settings(stock_model, precision="bf16", max_steps=2, **tuning)
    tinyds.train(settings(data, tmp_path / "run", **chosen))
    for tag in ("train/rewards/chosen", "train/rewards/rejected", "eval/rewards/margin"):
        first, *_, last = curve(tmp_path / "run", tag)
        assert first == approx(0, abs=1e-6) and last != approx(0, abs=1e-4), tag


@pytest.mark.parametrize("tuning", [{"model.rms_norm_eps": 0.01}, {"lora.rank": 2}])
def test_eval_builds_the_reference_as_training_did(tuning, stock_model, tmp_path):
    flags = {"preferences": True, "chat": True, "tokenizer": stock_model, "block_size": 128, "validation": 0.2}
    data = tinyds.prep(rows_of(30, 0), out=tmp_path / "data", **flags)
    result = tinyds.train(settings(data, tmp_path / "run", **chosen_settings(stock_model, max_steps=2, **tuning)))
    assert tinyds.evaluate(result.run)["loss"] == approx(result.results["eval"]["loss"], abs=1e-6)


def test_dropout_that_a_model_reads_from_its_config_is_off_too(stock_model, pairs, tmp_path):
    base = saved_model("falcon", stock_model, tmp_path / "base", hidden_dropout=0.3, attention_dropout=0.3)
    tinyds.train(settings(pairs, tmp_path / "run", **chosen_settings(base, max_steps=1)))
    assert curve(tmp_path / "run", "train/rewards/chosen") == approx([0], abs=1e-6)


def test_a_loss_of_ones_own_may_take_pairs(stock_model, pairs, tmp_path):
    from tinyds.losses.dpo import DirectPreference, sides_of

    class Squared(DirectPreference):
        def __call__(self, model, batch, reference):
            rewards = model(batch).sum_by_document() - reference(batch).sum_by_document()
            chosen, rejected = sides_of(batch, rewards)
            return (chosen - rejected - 1 / self.beta).square().sum()

    chosen = settings(pairs, tmp_path, **chosen_settings(stock_model, **{"loss.type": ...}))
    tinyds.train(chosen, loss=Squared)
    first, last = curve(tmp_path, "eval/loss")
    assert first == approx(1 / BETA**2) and last < first


def test_what_would_be_wrong_is_refused(stock_model, pairs, data, undisturbed, tmp_path, cli):
    chosen = chosen_settings(stock_model)
    branch = {"model": {}, "resume_from_checkpoint": checkpoint(undisturbed, 2), "global_batch_size": 12}
    for folder, changes, complaint in [
        (pairs, {"loss.type": ..., "loss.beta": ...}, "holds preference pairs"),
        (
            data,
            {"loss.type": ..., "loss.beta": ..., "data.eval_path": pairs, "data.seq_len": 128},
            "holds preference pairs",
        ),
        (data, {}, "needs preference pairs"),
        ({str(pairs): 1, str(data): 1}, {}, "needs preference pairs"),
        (pairs, {"model": {}}, "Name that with model.pretrained"),
        (pairs, branch, "has been trained with cross_entropy"),
        (pairs, {"sequence_parallel_size": 2}, "needs each pair on one rank"),
        (pairs, {"model.attention_dropout": 0.1}, "runs without dropout"),
    ]:
        status, _, errors = cli("plan", *words(settings(folder, tmp_path, **chosen | changes)))
        assert status == 2 and complaint in errors, errors
    status, _, errors = cli("eval", stock_model, "--data", pairs)
    assert status == 2 and "whose loss.type is dpo" in errors


def test_a_resume_needs_the_reference_as_it_was(stock_model, pairs, tmp_path, cli):
    base = shutil.copytree(stock_model, tmp_path / "base")
    chosen = settings(pairs, tmp_path / "run", **chosen_settings(base))
    tinyds.train(chosen | {"training.stop_at_step": 1})
    shutil.rmtree(base)
    status, _, errors = cli("train", *words(chosen))
    assert status == 2 and "loss.reference" in errors
    saved_model("llama", stock_model, base, **{"hidden_size": 20, "intermediate_size": 35, "num_hidden_layers": 3})
    status, _, errors = cli("train", *words(chosen))
    assert status == 2 and "have changed since step 1" in errors
    status, _, errors = cli("eval", tmp_path / "run")
    assert status == 2 and "has changed since" in errors
    tinyds.train(chosen | {"loss.reference": str(stock_model), "training.stop_at_step": 2})
    assert tinyds.train(chosen).finished
    assert tinyds.evaluate(tmp_path / "run")["reference"] == str(stock_model)


def test_a_reference_that_its_run_may_prune_is_refused(stock_model, pairs, data, tmp_path, cli):
    paused = tinyds.train(settings(data, tmp_path / "paused", {"model.pretrained": stock_model}, stop_at_step=1))
    command = ["plan", *words(settings(pairs, tmp_path / "run", **chosen_settings(paused.run)))]
    status, _, errors = cli(*command)
    assert status == 2 and "--allow prunable-model" in errors
    assert cli(*command, "--allow", "prunable-model")[0] == 0
    copy = tinyds.export(paused.run, tmp_path / "copy")
    assert cli("plan", *words(settings(pairs, tmp_path / "run", **chosen_settings(copy))))[0] == 0
