"""The GPU branches of every engine, on a pretend device: where tensors are, when the host waits, and what is sent."""

import json

import pytest
import torch
from pytest import approx
from support import probes
from support.cases import slow
from support.faults import Fault
from support.jobs import Job
from support.losses import LOSSES
from support.pretend_cuda import T4, PretendCuda
from support.runs import curve, settings, start, stories, words

import tinyds

H100 = PretendCuda()
SHORT = {"max_steps": 3, "eval_steps": 0, "save_steps": 0, "sample_prompts": [], "torch_compile": False}


@pytest.fixture
def second_step(data, tmp_path):
    """Runs three steps on two pretend H100s, and returns what rank 0 saw of the second."""

    def run(engine, micro_batches, planted=(), **changes):
        ranks = 1 if engine == "single" else 2
        batch = {"per_device_train_batch_size": 1, "global_batch_size": ranks * micro_batches, "precision": "bf16"}
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        job = start(data, out, engine, faults=[H100, *planted], **SHORT | batch | changes).succeed()
        return next(step for step in probes.reported(job, "step") if step["number"] == 2)

    return run


@pytest.mark.parametrize("engine", ["fsdp", *slow("single", "ddp", "z1", "z2", "z3", "z2_offload", "z3_offload")])
def test_each_engine_keeps_its_tensors_on_the_right_device_through_a_resume(engine, data, undisturbed, tmp_path):
    for pause in (4, None):
        job = start(data, tmp_path, engine, faults=[H100], torch_compile=False, stop_at_step=pause, save_steps=0)
        assert "H100" in job.succeed().output
    for tag in ("train/loss", "eval/loss"):
        assert curve(tmp_path, tag) == approx(curve(undisturbed, tag), abs=1e-4)


@pytest.mark.parametrize("engine", ["fsdp", *slow("single", "z2_offload")])
def test_a_t4_trains_masked_documents_in_fp16_with_muon_and_recomputation(engine, data, tmp_path):
    chosen = SHORT | {"data.mask_documents": True, "optim": "muon", "gradient_checkpointing": True, "loss_scale": 256}
    chosen |= {"per_device_train_batch_size": ..., "model.num_key_value_heads": 1}
    job = start(data, tmp_path / "t4", engine, faults=[T4], precision="auto", **chosen).succeed()
    assert "Tesla T4, fp16" in job.output
    tinyds.train(settings(data, tmp_path / "cpu", **chosen))
    assert curve(tmp_path / "t4") == approx(curve(tmp_path / "cpu"), abs=1e-2)
    scored = Job("eval", tmp_path / "cpu", "--json", faults=[T4]).succeed()
    assert json.loads(scored.output)["loss"] == approx(curve(tmp_path / "cpu", "eval/loss")[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("engine", "most", "changes"),
    [
        ("single", 1, {"optim": "muon", "log_layer_norms": True}),
        ("single", 1, {"loss.type": f"{LOSSES}:focal_with_z_loss"}),
        ("fsdp", 1, {"precision": "fp16", "loss_scale": 256}),
        ("z2", 6, {}),
        *slow(
            ("ddp", 1, {"data.mask_documents": True}),
            ("z2", 6, {"precision": "fp16", "loss_scale": 256, "optim": "muon"}),
            (
                "single",
                1,
                {"model": {"model.model_type": "opt", "model.hidden_size": 16, "model.num_attention_heads": 2}},
            ),
            ("single", 1, {"model.attn_implementation": "eager", "data.mask_documents": True}),
            ("fsdp", 1, {"fsdp_reshard_after_forward": True}),
            ("z1", 6, {}),
        ),
    ],
)
def test_the_host_seldom_waits_for_the_device_whatever_the_accumulation(engine, most, changes, second_step):
    """Every step here is also logged."""
    waits = second_step(engine, micro_batches=4, **changes)["waits"]
    assert 1 <= sum(waits.values()) <= most, waits


@pytest.mark.parametrize(("engine", "changes"), [("single", {}), *slow(("fsdp", {"lora.rank": 2}))])
def test_a_step_of_dpo_waits_for_the_device_once(engine, changes, second_step, stock_model, tmp_path_factory):
    rows = [{"prompt": story[:9], "chosen": " found it.", "rejected": " hid."} for story in stories(60, 0)]
    pairs = tinyds.prep(
        rows, out=tmp_path_factory.mktemp("pairs"), preferences=True, tokenizer=stock_model, block_size=64
    )
    chosen = {"model": {"model.pretrained": stock_model}, "loss.type": "dpo", "data.path": pairs} | changes
    waits = second_step(engine, micro_batches=2, **chosen)["waits"]
    assert sum(waits.values()) == 1, waits


@pytest.mark.parametrize(
    ("engine", "changes", "once"),
    [
        ("fsdp", {}, True),
        ("z2", {"optim": "muon"}, True),
        *slow(
            ("ddp", {"optim": "muon"}, True),
            ("z1", {}, True),
            ("fsdp", {"fsdp_reshard_after_forward": True}, False),
            ("z2", {"zero_reduce_every_micro_batch": True}, False),
            ("z3", {}, False),
        ),
    ],
)
def test_a_step_sends_what_plan_says_and_once_if_it_can(engine, changes, once, second_step, data, tmp_path, cli):
    wide = {"model.hidden_size": 64, "model.intermediate_size": 256, "logging_steps": 0} | changes
    traffic = [second_step(engine, count, **wide)["traffic"] for count in (1, 4)]
    one, four = (sum(each.values()) for each in traffic)
    assert four / one == approx(1, abs=0.01) if once else four / one > 2

    chosen = settings(data, tmp_path / "planned", per_device_train_batch_size=1, global_batch_size=8, **wide)
    plan = json.loads(cli("plan", *words(chosen), "training.precision=bf16", "--gpu", "--world-size", 2, "--json")[1])
    if engine != "ddp":  # whose all-reduce is made in C++, out of this device's sight
        assert four == approx(plan["bytes_exchanged_per_step"][engine], rel=0.1), traffic


@pytest.mark.slow
def test_replicas_across_nodes_exchange_only_their_shards_gradients(data, tmp_path, cli):
    chosen = SHORT | {"model.hidden_size": 64, "fsdp_shard_size": 2, "per_device_train_batch_size": 1}
    job = start(data, tmp_path / "run", "fsdp", 4, faults=[H100], **chosen).succeed()
    arguments = words(settings(data, tmp_path / "planned", **chosen))
    plan = json.loads(cli("plan", *arguments, "--gpu", "--world-size", 4, "--json")[1])
    sent = sum(probes.reported(job, "step")[2]["traffic"].values())
    assert sent == approx(plan["bytes_exchanged_per_step"]["fsdp"], rel=0.05)


@pytest.mark.parametrize(
    ("changes", "announced", "with_cudnn"),
    [
        ({}, "SDPA's", {(True, False)}),
        (
            {"model.model_type": "mistral", "model.sliding_window": 8},
            "SDPA on each segment, as FlexAttention needs training.torch_compile",
            set(),
        ),
    ],
)
def test_only_a_steps_plain_causal_attention_may_use_cudnn(changes, announced, with_cudnn, data, tmp_path):
    chosen = {"max_steps": 1, "save_steps": 0, "torch_compile": False, "precision": "bf16"} | changes
    job = start(data, tmp_path, faults=[H100, probes.SdpaCalls()], **chosen).succeed()
    calls = probes.reported(job, "sdpa")
    assert {trains for trains, _, _ in calls} == {True, False}  # which is validation, and sampling
    assert {(trains, masked) for trains, masked, cudnn in calls if cudnn} == with_cudnn
    assert f"attention  {announced}" in job.output


def test_split_sequences_add_no_wait_and_send_what_plan_says(second_step, data, tmp_path, cli):
    """One key head is repeated for the two ranks, and recomputation exchanges everything again."""
    chosen = {"sequence_parallel_size": 2, "gradient_checkpointing": True, "data.mask_documents": True}
    chosen |= {"model.num_key_value_heads": 1, "per_device_train_batch_size": ..., "global_batch_size": 2}
    step = second_step("fsdp", 1, **chosen)
    assert sum(step["waits"].values()) == 1, step["waits"]
    arguments = words(settings(data, tmp_path / "planned", precision="bf16", **chosen))
    whole, split = (
        json.loads(cli("plan", *arguments, size, "--gpu", "--world-size", 2, "--json")[1])["bytes_exchanged_per_step"]
        for size in ("training.sequence_parallel_size=1", "training.sequence_parallel_size=2")
    )
    assert step["traffic"]["alltoall_base_"] == split["fsdp"] - whole["fsdp"] > 0


@pytest.mark.slow
def test_weights_are_cast_and_the_head_is_padded_once_a_step(second_step):
    counting = [probes.WeightCasts()]
    assert second_step("single", 4, counting)["operations"]["constant_pad_nd"] == 1
    casts = [second_step("single", count, counting)["operations"]["cast of a matrix"] for count in (1, 4)]
    assert casts == [2 * 7 + 2] * 2  # two blocks, the embedding and the head


@pytest.mark.slow
def test_muon_launches_no_more_elementwise_kernels_for_more_layers(second_step):
    def launches(layers):
        operations = second_step("single", 1, optim="muon", **{"model.num_hidden_layers": layers})["operations"]
        return {name: count for name, count in operations.items() if "lerp" in name}

    assert launches(2) == launches(4) == {"_foreach_lerp_": 3, "_foreach_lerp": 3}  # three shapes of matrix


def adds_a_host_tensor(loss):
    return loss + torch.zeros(1)


def reads_back(loss):
    loss.item()
    return loss


def test_the_pretend_device_catches_a_planted_mistake(second_step, data, tmp_path):
    job = start(data, tmp_path / "run", faults=[H100, Fault("after the loss", [1], adds_a_host_tensor)], **SHORT).wait()
    assert job.statuses == [1] and "to be on the same device" in job.output
    waits = second_step("single", 4, [Fault("after the loss", [2], reads_back)])["waits"]
    assert waits["test_pretend_gpu.py:reads_back"] == 4
