"""The trace counts a real step, and with it the plan and the choice of kernels are held to what a card would meet."""

import json
import subprocess
import sys

import pytest
from pytest import approx
from support.jobs import ROOT

from benchmarks.trace.before_torch import obstacle

pytestmark = pytest.mark.skipif(obstacle() is not None, reason=str(obstacle()))
MODELS = {
    "gpt2-124m": ["--config=gpt2-124m", "data.seq_len=1024"],
    "depth 12": ["--config=fast", "model.depth=12", "training.global_batch_size=256"],
    "depth 20": ["--config=fast", "model.depth=20", "training.global_batch_size=512"],
}
TWO_BLOCKS = [*MODELS["depth 12"], "model.num_hidden_layers=2"]


@pytest.fixture
def run_trace(data, tmp_path):
    def run(*arguments):
        common = [f"data.path={data}", f"training.output_dir={tmp_path}/run", "model.vocab_size=50257"]
        command = [sys.executable, "-m", "benchmarks", "trace", *common, "training.max_steps=100", *arguments]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert not (tmp_path / "run").exists()
        return result

    return run


@pytest.fixture
def traced(run_trace):
    def figures(*arguments):
        result = run_trace("--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return figures


def attention_kernels(figures):
    return " ".join(kernel["name"] for kernel in figures["kernels"] if kernel["kind"] == "attention")


def assert_the_plan_is_close_and_not_below(figures):
    assert 1 <= figures["planned_bytes"] / figures["peak_bytes"] <= 1.1


@pytest.mark.slow
def test_on_two_nodes_the_counts_are_those_on_paper_and_muon_stays_in_its_node(traced):
    figures = traced(*MODELS["depth 20"], "model.num_hidden_layers=3", "--world-size=16")
    width, tokens = 1280, 512 * 2048 // 16
    in_blocks, in_the_head = 3 * 12 * width**2, 50_304 * width  # which is padded
    flops = {(row["part"], row["kind"]): row["flops"] for row in figures["parts"]}
    assert flops["model", "product"] == approx(6 * in_blocks * tokens, rel=1e-3)
    assert flops["loss", "product"] == approx(6 * in_the_head * tokens, rel=1e-3)
    assert flops["model", "attention"] == 14 * 3 * width * 2048 // 2 * tokens
    assert figures["breaks"] == 0 and "cudnn" in attention_kernels(figures) and "cuDNN" in figures["attention"]
    assert 0.3 < figures["modelled_mfu"] < 0.6

    def sent(part, where):
        return sum(row[where] for row in figures["collectives"] if row["part"] == part)

    assert sent("optimizer", "between_nodes_bytes") == 0 < sent("optimizer", "sent_bytes")
    a_shards_gradient = 4 * (in_blocks + 2 * 50_257 * width) / 8
    assert sent("model", "between_nodes_bytes") == approx(a_shards_gradient, rel=0.01)
    assert_the_plan_is_close_and_not_below(figures)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "compiled", "kernel", "said"),
    [
        ("t4", True, "efficient", "as FlexAttention would not use the tensor cores of the Tesla T4"),
        ("h100", False, "efficient", "as FlexAttention needs training.torch_compile"),
        ("h100", True, "triton_tem_", "FlexAttention"),
    ],
)
def test_masks_get_flex_attention_only_from_ampere_on_and_never_cudnn(card, compiled, kernel, said, traced):
    chosen = ["data.mask_documents=true", f"training.torch_compile={compiled}", "training.global_batch_size=2"]
    figures = traced(*TWO_BLOCKS, f"--card={card}", *chosen)
    kernels = attention_kernels(figures)
    assert kernel in kernels and "cudnn" not in kernels and ("triton_tem_" in kernels) == (kernel == "triton_tem_")
    assert figures["attention"].endswith(said) and figures["planned_bytes"] >= figures["peak_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("model", MODELS)
def test_the_plan_is_within_a_tenth_of_the_traced_peak_and_never_below(model, ranks, compiled, traced):
    figures = traced(*MODELS[model], f"--world-size={ranks}", f"training.torch_compile={compiled}")
    assert_the_plan_is_close_and_not_below(figures)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [["--card=t4", "--world-size=2"], ["training.torch_compile=false"]])
def test_so_it_is_for_masks_without_flex_attention(machine, traced):
    assert_the_plan_is_close_and_not_below(traced(*MODELS["depth 12"], "data.mask_documents=true", *machine))


@pytest.mark.slow
def test_the_table_calls_its_times_modelled_and_zero_is_refused(run_trace):
    lines = run_trace(*TWO_BLOCKS).stdout.splitlines()
    timed = [line for line in lines if " ms" in line]
    assert len(timed) == 3 and all("modelled" in line for line in timed)
    refused = run_trace(*TWO_BLOCKS, "--ds_config=z2")
    assert refused.returncode == 2 and "ZeRO and DDP" in refused.stderr
