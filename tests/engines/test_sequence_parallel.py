"""Splitting each sequence over ranks changes no loss, and a model for which it would is refused."""

import json
import shutil

import pytest
import torch
from pytest import approx
from support import faults, probes, reference, tasks
from support.faults import Fault
from support.jobs import ROOT, Job
from support.runs import TINY_MODEL, curve, rows, settings, start, words
from transformers import AutoConfig, AutoModelForCausalLM

import tinyds
from tinyds.models import split_trial

# Two ranks divide both kinds of head, four need the keys repeated, and three need idle heads.
GROUPED = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
WINDOWED = GROUPED | {"model_type": "mistral", "intermediate_size": 35, "sliding_window": 7, "initializer_range": 0.1}
EXPERTS = GROUPED | {"model_type": "olmoe", "intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
SHARDED_ENGINES = ["ddp", "fsdp", "z1", "z2", "z3", "z2_offload", "z3_offload"]
SPLIT_MODELS = ROOT / "tests/support/split_models.py"


def as_settings(fields):
    return {f"model.{name}": value for name, value in fields.items()}


def assert_same_curves(run, expected, tags=("train/loss", "train/grad_norm", "eval/loss"), tolerance=1e-4):
    for tag in tags:
        assert curve(expected, tag), tag
        assert curve(run, tag) == approx(curve(expected, tag), abs=tolerance), tag


@pytest.fixture
def plan(data, tmp_path, cli):
    """Runs `tinyds plan`, by default for two ranks that share each sequence."""

    def run(*flags, ranks=2, **changes):
        chosen = settings(data, tmp_path / "planned", **{"sequence_parallel_size": 2} | changes)
        return cli("plan", *words(chosen), "--world-size", ranks, *flags)

    return run


def test_a_run_that_changes_its_split_and_engine_follows_a_plain_loop(data, other_data, tmp_path):
    """With masked documents, a window and Muon. Three ranks divide neither the heads nor the 32 tokens."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**WINDOWED, vocab_size=301))
    model.save_pretrained(tmp_path / "start")
    reference.tokenizer_of(data / "tokenizer").save_pretrained(tmp_path / "start")
    chosen = {"model": {"model.pretrained": tmp_path / "start"}, "optim": "muon", "per_device_train_batch_size": ...}
    chosen |= {"data.mask_documents": True, "data.eval_path": other_data, "max_eval_tokens": 160}
    chosen |= {"eval_on_start": False, "eval_steps": 2, "save_steps": 0}
    chosen |= {"eval_tasks": tasks.write_tasks(tmp_path / "tasks", items=4)[0]}

    run = tmp_path / "split"
    legs = [("ddp", 2, 2, 1), ("single", 1, 1, 2), ("fsdp", 4, 2, 4), ("z3", 3, 3, 6), ("z2", 4, 4, 8)]
    for engine, ranks, split, last_step in legs:
        leg = {"sequence_parallel_size": split, "stop_at_step": last_step, "gradient_checkpointing": split != 4}
        start(data, run, engine, ranks, **chosen | leg).succeed()

    loss_of = reference.document_by_document(json.loads((data / "manifest.json").read_text())["eos_id"])
    expected, _ = reference.plain_loop(model, data, "muon", loss_of=loss_of)
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(run, tag) == approx(expected[tag], abs=1e-4), tag
    tinyds.train(settings(data, tmp_path / "alone", **chosen))
    evaluated = [tag for tag in rows(tmp_path / "alone")[-1] if tag.startswith(("eval/loss", "eval/tokens", "tasks/"))]
    assert {"eval/loss/shouting", "tasks/choices/loss"} <= set(evaluated)
    assert_same_curves(run, tmp_path / "alone", [*evaluated, "train/tokens_seen"])


def test_the_ds_configs_key_splits_sequences_and_its_batch_counts_groups(data, undisturbed, tmp_path):
    batch = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}
    content = batch | {"sequence_parallel_size": 2, "zero_optimization": {"stage": 1}}
    (tmp_path / "ds.json").write_text(json.dumps(content))
    run, unset = tmp_path / "run", {"global_batch_size": ..., "per_device_train_batch_size": ..., "save_steps": 0}
    job = start(data, run, str(tmp_path / "ds.json"), **unset).succeed()
    assert "4 per device x 3 accumulation x 1 group of 2 ranks" in job.output and "ignoring" not in job.output
    assert_same_curves(run, undisturbed)
    recorded = json.loads((run / "ds_config.json").read_text())
    assert {key: recorded[key] for key in (*batch, "sequence_parallel_size")} == batch | {"sequence_parallel_size": 2}
    last = rows(run)[-1]
    assert last["perf/tokens_per_second"] == approx(last["perf/steps_per_second"] * 12 * 32)


def test_the_balancing_loss_of_experts_is_that_of_whole_sequences(data, tmp_path):
    model = as_settings(EXPERTS | {"router_aux_loss_coef": 0.5, "initializer_range": 0.2})
    chosen = {"model": model, "data.seq_len": 31, "max_steps": 3, "per_device_train_batch_size": 6, "save_steps": 0}
    tinyds.train(settings(data, tmp_path / "alone", **chosen))
    start(data, tmp_path / "split", "fsdp", sequence_parallel_size=2, **chosen).succeed()
    tags = ["train/loss", "train/grad_norm", "train/balance_loss", "experts/max_load"]
    assert_same_curves(tmp_path / "split", tmp_path / "alone", tags)


def score_only_the_start(batch):
    for micro_batch in batch.micro_batches:
        micro_batch.targets_BT[:, 5:] = -100
    return batch._replace(divisor=12 * 5)


def test_a_rank_whose_part_has_no_scored_token_changes_nothing(data, stock_model, tmp_path):
    def loss_of(model, windows):
        return reference.stock_loss(model, windows[:, :6])

    planted = [Fault("after loading a batch", range(1, 9), score_only_the_start, rank=None)]
    chosen = {"model": {"model.pretrained": stock_model}, "per_device_train_batch_size": 6, "save_steps": 0}
    start(data, tmp_path, "z2", faults=planted, sequence_parallel_size=2, **chosen).succeed()
    expected, _ = reference.plain_loop(stock_model, data, loss_of=loss_of)
    for tag in ("train/loss", "train/grad_norm"):
        assert curve(tmp_path, tag) == approx(expected[tag], abs=1e-4)


def test_a_rank_keeps_about_half_the_activations_and_makes_no_dense_mask(data, tmp_path):
    chosen = {"model": as_settings(WINDOWED), "data.seq_len": 1024, "data.mask_documents": True, "max_steps": 1}
    chosen |= {"global_batch_size": 1, "per_device_train_batch_size": 1, "sample_prompts": []}
    jobs = [
        start(data, tmp_path / str(ranks), "ddp", ranks, [probes.Activations()], sequence_parallel_size=ranks, **chosen)
        for ranks in (1, 2)
    ]
    (alone,), split = (probes.reported(job.succeed(), "activations") for job in jobs)
    assert len(split) == 2
    for rank in split:
        assert rank["bytes"] < 0.6 * alone["bytes"]
        assert 0 < rank["largest_mask"] <= 128 * (128 + 7)


DENSE_LLAMA_4 = {"model_type": "llama4_text", "num_local_experts": 1, "moe_layers": [], "floor_scale": 16}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1] * 3, "long_factor": [4] * 3}


@pytest.mark.parametrize(
    ("model", "phrase"),
    [
        ({"model_type": "mpt", "d_model": 16, "n_heads": 2, "n_layers": 1}, "other results in parts"),
        ({"model_type": "bloom", "hidden_size": 16, "n_head": 2, "n_layer": 1}, "other results in parts"),
        (GROUPED | {"model_type": "lfm2", "full_attn_idxs": [1], "intermediate_size": 8}, "other results in parts"),
        ({"model_type": "mamba", "hidden_size": 8, "num_hidden_layers": 1}, "other results in parts"),
        (GROUPED | DENSE_LLAMA_4, "attn_temperature_tuning"),
        (GROUPED | {"attn_implementation": "eager"}, "eager attention"),
        (GROUPED | {"module": f"{SPLIT_MODELS}:Echoing"}, "other results in parts"),
        (GROUPED | {"module": f"{SPLIT_MODELS}:Regularized"}, "auxiliary loss"),
        (GROUPED | {"module": f"{SPLIT_MODELS}:SkipsAttention"}, "does not always run model.layers.1.self_attn"),
        ({"module": f"{ROOT}/examples/encoder_lm.py:EncoderLM", "width": 8, "layers": 1}, "position_ids"),
    ],
)
def test_a_model_for_which_splitting_would_be_wrong_is_refused(model, phrase, plan):
    status, _, errors = plan(model=as_settings(model))
    assert status == 2 and "sequence_parallel_size cannot split" in errors and phrase in errors, errors


def test_a_rope_that_changes_with_the_length_is_refused_only_where_it_changes(plan, monkeypatch):
    """The change comes long after the last of the tokens that the trial can afford."""
    monkeypatch.setattr(split_trial, "_TRIAL_FLOPS", 0)
    lengths = {"max_position_embeddings": 1024, "original_max_position_embeddings": 256}
    phi = GROUPED | lengths | {"model_type": "phi3", "intermediate_size": 8, "rope_parameters": LONG_ROPE}
    assert plan(model=as_settings(phi), **{"data.seq_len": 32})[0] == 0
    status, _, errors = plan(model=as_settings(phi), **{"data.seq_len": 512})
    assert status == 2 and "changes with the length" in errors, errors


@pytest.mark.parametrize(
    ("ranks", "changes", "phrase"),
    [
        (3, {}, "sequence_parallel_size 2 must divide the 3 rank(s)"),
        (1, {}, "--world-size"),
        (2, {"sequence_parallel_size": 0}, "sequence_parallel_size cannot be 0"),
        (2, {"data.seq_len": 1}, "1 token(s) cannot be split over 2 ranks"),
        (4, {"global_batch_size": 3}, "cannot be split over 2 groups of 2 sequence-parallel ranks. Use 2 or 4"),
    ],
)
def test_a_split_that_does_not_fit_the_ranks_says_why(ranks, changes, phrase, plan):
    status, _, errors = plan(ranks=ranks, **changes)
    assert status == 2 and phrase in errors, errors


def test_plan_counts_groups_in_the_batch_and_a_part_of_each_sequence_in_memory(plan):
    long = {"data.seq_len": 1024, "global_batch_size": 4, "per_device_train_batch_size": 1}
    whole, split = (json.loads(plan("--json", ranks=4, sequence_parallel_size=size, **long)[1]) for size in (1, 2))
    assert (whole["gradient_accumulation_steps"], split["gradient_accumulation_steps"]) == (1, 2)
    assert (split["sequence_parallel_size"], split["tokens"], split["flops"]) == (2, whole["tokens"], whole["flops"])
    assert split["memory_bytes_per_rank"]["ddp"] < whole["memory_bytes_per_rank"]["ddp"]
    # Half of four tensors and of their gradients: in 2 micro-batches, 2 layers, 512 tokens, 20 values and 4 bytes.
    in_attention = 4 * 2 * 2 * 512 * 20 * 4
    assert split["bytes_exchanged_per_step"]["ddp"] == whole["bytes_exchanged_per_step"]["ddp"] + in_attention
    assert "splits each sequence over 2 ranks, which each take 512 tokens" in plan(ranks=4, **long)[1]


@pytest.mark.slow
@pytest.mark.parametrize("engine", SHARDED_ENGINES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_every_engine_follows_one_process(engine, precision, tolerance, data, undisturbed, tmp_path):
    chosen = {"precision": precision, "gradient_checkpointing": precision == "bf16", "save_steps": 0}
    chosen |= {"fsdp_reshard_after_forward": precision == "bf16", "zero_reduce_every_micro_batch": precision == "bf16"}
    start(data, tmp_path, engine, sequence_parallel_size=2, **chosen).succeed()
    assert_same_curves(tmp_path, undisturbed, ["train/loss", "eval/loss"], tolerance)
    assert curve(tmp_path, "train/grad_norm") == approx(curve(undisturbed, "train/grad_norm"), rel=2 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 32}
        | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0),
        GROUPED | {"model_type": "nanochat", "intermediate_size": 16},
        GROUPED | {"model_type": "gemma3_text", "intermediate_size": 16, "head_dim": 8, "sliding_window": 5},
        GROUPED | {"model_type": "cohere", "intermediate_size": 16},  # whose loss is not fused
        GROUPED | {"module": f"{ROOT}/examples/gated_llama.py:GatedLlama", "intermediate_size": 16},
        GROUPED
        | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 8, "router_aux_loss_coef": 0.5},
    ],
    ids=["gpt2", "nanochat", "gemma3", "cohere", "own", "experts"],
)
def test_other_architectures_follow_one_process_on_three_ranks(model, data, tmp_path):
    chosen = {"model": as_settings(model), "per_device_train_batch_size": 6, "save_steps": 0}
    tinyds.train(settings(data, tmp_path / "alone", **chosen))
    split = {"sequence_parallel_size": 3, "gradient_checkpointing": True}
    start(data, tmp_path / "split", "z3", 3, **chosen | split).succeed()
    assert_same_curves(tmp_path / "split", tmp_path / "alone")


@pytest.mark.slow
def test_with_dropout_a_resume_on_the_same_split_is_bit_identical(data, tmp_path):
    chosen = {"model": TINY_MODEL | {"model.attention_dropout": 0.2}, "sequence_parallel_size": 2, "save_steps": 4}
    start(data, tmp_path / "whole", "ddp", **chosen).succeed()
    start(data, tmp_path / "paused", "ddp", stop_at_step=3, gradient_checkpointing=True, **chosen).succeed()
    shutil.copy(tmp_path / "paused/config.yaml", tmp_path)
    Job("train", "--config", tmp_path / "config.yaml", ranks=2).succeed()
    assert curve(tmp_path / "paused") == curve(tmp_path / "whole")


@pytest.mark.slow
def test_compiled_blocks_follow_one_process_and_compile_nothing_after_the_first_step(data, undisturbed, tmp_path):
    chosen = {"torch_compile": True, "gradient_checkpointing": True, "sequence_parallel_size": 2, "save_steps": 0}
    job = start(data, tmp_path, "fsdp", faults=[faults.CountsGraphs()], **chosen).succeed()
    first_step, _, later_steps = job.output.partition("step 1/8")
    assert "graph of" in first_step and "step 8/8" in later_steps and "graph of" not in later_steps
    assert_same_curves(tmp_path, undisturbed)
