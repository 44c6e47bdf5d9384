"""What a CPU can show of the path that GPUs take, and (`make test-gpu`) what only a GPU can."""

import re
import subprocess
import sys
import types
import warnings

import pytest
import torch
from pytest import approx
from support import faults, reference
from support.cases import slow
from support.jobs import ROOT, Job
from support.runs import ENGINES, curve, settings, start, words

import tinyds
from tinyds.engines.base import Engine
from tinyds.runs.writer import CheckpointWriter
from tinyds.runtime import hardware
from tinyds.runtime.device import choose_device
from tinyds.runtime.launcher import Launch
from tinyds.tracking.report import LeaderReport
from tinyds.trainer import meter
from tinyds.trainer.evaluator import Evaluator


@pytest.mark.parametrize(
    ("capability", "chosen"), [((6, 0), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")]
)
def test_auto_precision_follows_the_compute_capability(capability, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    assert hardware.native_precision(torch.device("cuda")) == chosen
    assert hardware.choose_precision("auto", chosen, disabled=[chosen]) == "fp32"
    if chosen != "bf16":
        with pytest.raises(tinyds.UserError, match=r"training\.precision=auto"):
            hardware.require_precision("bf16", torch.device("cuda"))


def test_mfu_is_against_the_cards_own_dense_peak():
    peaks = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H100 PCIe": 756e12, "NVIDIA A100-SXM4-40GB": 312e12}
    peaks |= {"Tesla T4": 65e12, "NVIDIA L4": 121e12, "NVIDIA RTX A1000": None, "NVIDIA A100 MIG 1g.5gb": None}
    assert {name: hardware.peak_flops(name, "fp16") for name in peaks} == peaks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux passes a peak on")
def test_peak_memory_is_the_process_own_and_not_its_parents():
    ballast = 1_000_000_000
    child = "import torch, tinyds.runtime.hardware as h; print(h.peak_memory_bytes(torch.device('cpu')))"
    parent = f"import subprocess, sys; held = b'x' * {ballast}; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 0 < int(subprocess.check_output([sys.executable, "-c", parent])) < ballast


def test_ranks_share_out_the_cores_unless_the_user_chose(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(32), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert Launch(0, 4, 0, 4).thread_share() is None
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "set by torchrun, as was the 1")
    assert Launch(0, 4, 0, 4).thread_share() == 4


@pytest.mark.parametrize(
    ("slurm", "allowed", "tasks", "threads"),
    [
        ({"SLURM_CPUS_PER_TASK": "4"}, 4, 4, 4),  # pinned
        ({"SLURM_CPUS_ON_NODE": "16"}, 4, 4, 4),
        ({"SLURM_CPUS_PER_TASK": "2"}, 32, 4, 2),  # not pinned
        ({"SLURM_CPUS_PER_TASK": "2"}, 32, 1, 2),
        ({"SLURM_CPUS_PER_TASK": "8"}, 8, 4, 4),  # two hyperthreads to a core
        ({"SLURM_CPUS_PER_TASK": "8", "TORCHELASTIC_RUN_ID": "one task starts all the ranks"}, 8, 4, 2),
    ],
)
def test_a_slurm_task_uses_the_cores_that_are_its_own(slurm, allowed, tasks, threads, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(allowed), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    assert Launch(0, tasks, 0, tasks).thread_share() == threads


@pytest.fixture
def machine_with_a_gpu(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0: Tesla V100\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def old_driver():
    warnings.warn(
        "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Up", stacklevel=1
    )
    return False


@pytest.mark.parametrize(
    ("is_available", "cause"),
    [
        (old_driver, "driver on your system is too old (found version 12040)"),
        (lambda: False, "a build for CPUs only"),
        (lambda: True, "no kernels for the Tesla V100 (sm_70)"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run_unless_the_cpu_was_chosen(
    is_available, cause, machine_with_a_gpu, data, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"])
    status, _, errors = cli("train", *words(settings(data, tmp_path / "run")))
    assert status == 2 and cause in errors and "make setup CUDA=cu126" in errors
    for variable, value in (("CUDA_VISIBLE_DEVICES", ""), ("DS_ACCELERATOR", "cpu")):
        with monkeypatch.context() as chosen:
            chosen.setenv(variable, value)
            assert choose_device() == torch.device("cpu")


def test_make_setup_installs_the_pinned_torch_in_the_build_that_is_asked_for(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "bin/python").chmod(0o755)
    calls = subprocess.check_output(["make", "-s", "-C", ROOT, "setup", "CUDA=cu126", f"VENV={tmp_path}"], text=True)
    torch_first, then_the_rest = calls.splitlines()
    assert re.search(r"whl/cu126 torch==[\d.]+\+cu126$", torch_first) and "--editable" in then_the_rest


def test_throughput_counts_all_of_a_steps_time_but_not_evaluating_or_saving(data, tmp_path, monkeypatch):
    """On a clock that moves only where this test moves it."""
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(meter, "time", clock)

    def takes(seconds, owner, name):
        original = getattr(owner, name)

        def slow(*args):
            clock.now += seconds
            return original(*args)

        monkeypatch.setattr(owner, name, slow)

    takes(2, Engine, "train_step")
    takes(1, LeaderReport, "step_done")
    takes(100, Evaluator, "validation")
    takes(100, CheckpointWriter, "save")
    assert tinyds.train(settings(data, tmp_path)).results["train"]["train_seconds"] == 8 * 3
    assert curve(tmp_path, "perf/tokens_per_second")[1:] == approx([12 * 32 / 3] * 7)


def test_masked_documents_compile_nothing_after_the_first_step(data, tmp_path):
    chosen = {"data.mask_documents": True, "torch_compile": True, "save_steps": 0}
    output = start(data, tmp_path, faults=[faults.CountsGraphs()], **chosen).succeed().output
    first_step, _, later_steps = output.partition("step 1/8")
    assert "graph of" in first_step and "step 8/8" in later_steps and "graph of" not in later_steps


@pytest.mark.parametrize("engine", ["fsdp", *slow("ddp", "single", "z2", "z3")])
def test_a_block_compiles_once_and_as_one_graph(engine, data, undisturbed, tmp_path):
    job = start(data, tmp_path, engine, faults=[faults.CountsGraphs()], torch_compile=True, save_steps=0).succeed()
    assert job.output.count("graph of forward") == 1 and "graph of torch_dynamo_resume" not in job.output, job.output
    assert curve(tmp_path) == approx(curve(undisturbed), abs=1e-4)


def test_with_no_compiler_the_run_goes_on_uncompiled(data, undisturbed, tmp_path):
    arguments = words(settings(data, tmp_path / "run", torch_compile=True))
    job = Job("train", *arguments, faults=[faults.NoCompiler()], environment={"TORCHINDUCTOR_CACHE_DIR": tmp_path})
    assert "runs uncompiled" in job.succeed().output
    assert curve(tmp_path / "run") == curve(undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["z2", "fsdp"])
def test_really_compiled_the_story_recipe_keeps_its_curve(engine, data, tmp_path):
    small = {"model": {"model.hidden_size": 16}, "extra": ["--config", "stories-alibi"], "data.seq_len": 32}
    for compiled in (True, False):
        job = start(data, tmp_path / str(compiled), engine, torch_compile=compiled, **small).succeed()
        assert "uncompiled" not in job.output
    assert curve(tmp_path / "True") == approx(curve(tmp_path / "False"), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "precision", "compiled"),
    [
        *((engine, "fp32", False) for engine in ENGINES),
        *((engine, "fp16", False) for engine in ("single", "fsdp", "z2", "z3")),
        *((engine, "auto", True) for engine in ("ddp", "fsdp", "z2", "z3_offload")),
    ],
)
def test_on_a_gpu_each_engine_follows_a_plain_loop_and_resumes(
    engine, precision, compiled, data, stock_model, tmp_path
):
    assert torch.cuda.is_available(), "these tests need a GPU"
    ranks = 1 if engine == "single" else min(2, torch.cuda.device_count())
    chosen = {"precision": precision, "torch_compile": compiled, "tf32": False, "loss_scale": 256}
    for pause in ([4] if not compiled else []) + [None]:
        job = start(
            data, tmp_path, engine, ranks, model={"model.pretrained": stock_model}, stop_at_step=pause, **chosen
        )
        assert "x CPU" not in job.succeed().output and "uncompiled" not in job.output
    expected = reference.plain_loop(stock_model, data)[0]["train/loss"]
    assert curve(tmp_path) == approx(expected, abs=1e-4 if precision == "fp32" else 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "compiled"), [("single", True), ("fsdp", True), ("z2_offload", False)])
def test_on_a_gpu_masks_and_windows_with_recomputation_give_the_cpus_curve(engine, compiled, data, tmp_path):
    assert torch.cuda.is_available(), "these tests need a GPU"
    chosen = {"model.model_type": "mistral", "model.sliding_window": 20, "model.hidden_size": 128, "max_steps": 4}
    chosen |= {"data.mask_documents": True, "data.seq_len": 256, "global_batch_size": 4, "learning_rate": 1e-3}
    on_cpu = words(settings(data, tmp_path / "cpu", **chosen))
    Job("train", *on_cpu, environment={"CUDA_VISIBLE_DEVICES": ""}).succeed()
    chosen |= {"precision": "auto", "loss_scale": 256, "torch_compile": compiled, "gradient_checkpointing": True}
    ranks = 1 if engine == "single" else min(2, torch.cuda.device_count())
    start(data, tmp_path / "gpu", engine, ranks, per_device_train_batch_size=..., **chosen).succeed()
    for tag in ("train/loss", "eval/loss"):
        assert curve(tmp_path / "gpu", tag) == approx(curve(tmp_path / "cpu", tag), abs=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "compiled"), [("fsdp", True), ("z3", False)])
def test_on_two_gpus_split_sequences_give_the_curve_of_one(engine, compiled, data, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("splitting a sequence takes two GPUs")
    chosen = {"data.mask_documents": True, "model.hidden_size": 64, "gradient_checkpointing": True, "tf32": False}
    start(data, tmp_path / "one", torch_compile=False, **chosen).succeed()
    start(data, tmp_path / "two", engine, sequence_parallel_size=2, torch_compile=compiled, **chosen).succeed()
    for tag in ("train/loss", "eval/loss"):
        assert curve(tmp_path / "two", tag) == approx(curve(tmp_path / "one", tag), abs=1e-3)


@pytest.mark.gpu
def test_on_a_gpu_flex_attention_passes_its_check_from_ampere_on():
    """In a process of its own, because ranks cannot be forked once CUDA has started."""
    script = """if True:
        import torch
        from tinyds.kernels.attention_cuda import flex_obstacle
        obstacle = flex_obstacle(torch.device("cuda"), torch.float16, 64)
        assert (obstacle is None) == (torch.cuda.get_device_capability() >= (8, 0)), obstacle
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["single", "fsdp", "z2", "z3_offload"])
def test_on_a_gpu_muon_learns_and_an_fp16_overflow_is_skipped(engine, data, tmp_path):
    assert torch.cuda.is_available(), "these tests need a GPU"
    chosen = {"optim": "muon", "precision": "fp16", "loss_scale": 256, "torch_compile": False}
    start(data, tmp_path, engine, 1, faults=[faults.poisoned_steps(1, effect=faults.overflow)], **chosen).succeed()
    assert curve(tmp_path, "train/loss_scale") == [128] * 8 and curve(tmp_path)[-1] < curve(tmp_path)[0] - 0.1
