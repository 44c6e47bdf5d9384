"""Sweeps: their grids, their trials as real processes, resuming them, and the manual's examples."""

import csv
import json
import os
import re
import shlex
import signal
import statistics
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pytest import approx
from support.jobs import ROOT, Job, wait_until
from support.runs import TINY_MODEL, curve, rows, saved_steps, settings, stories, words

import tinyds
from tinyds.sweeps import plot, runner, slots
from tinyds.sweeps.grid import folder_name, parse_grid

RATE, SEED = "training.learning_rate", "training.seed"
BRIEF = {"max_steps": 2, "save_steps": 0, "eval_steps": 0, "sample_prompts": [], "global_batch_size": 2}


def shared(data, **changes):
    return settings(data, ..., **changes)


def table(out):
    return list(csv.DictReader((out / "results.csv").read_text().splitlines()))


@pytest.fixture
def trained(monkeypatch):
    """Runs a sweep's trials in this process, and draws nothing. Lists the runs that were started."""
    started = []

    def run(trials, *_):
        for folder, train in trials:
            started.append(folder.name)
            yield "started", folder
            train()
            yield "ended", folder

    monkeypatch.setattr(runner, "TrialRunner", lambda: SimpleNamespace(run=run, close=lambda: None))
    monkeypatch.setattr(plot, "save_figure", lambda *_: None)
    return started


def test_trials_are_ordinary_runs_and_one_that_diverges_or_fails_is_a_row(data, undisturbed, tmp_path, cli):
    out = tmp_path / "sweep"
    (out / "learning_rate=0.02_seed=1" / "final").mkdir(parents=True)
    (out / "learning_rate=0.02_seed=1" / "final" / "mine.txt").touch()  # training refuses to overwrite this
    given = words(shared(data, max_skipped_steps=2, sample_prompts=[]))
    grid = ["--grid", f"{RATE}=1e-2,2e-2,1e30", "--grid", f"{SEED}=42,1"]
    status, output, errors = cli("sweep", *given, *grid, "--out", out, "--jobs", 2, "--plot", tmp_path / "plot.pdf")
    assert (out / "results.csv").exists(), errors

    found = {(float(row[RATE]), int(row[SEED])): row for row in table(out)}
    statuses = ["finished", "finished", "failed", "finished", "diverged", "diverged"]
    assert [found[point]["status"] for point in sorted(found)] == statuses
    assert status == 1 and "1 of 6 trials failed" in errors and "not a tinyds run" in found[0.02, 1]["error"]
    ordinary = found[0.01, 42]
    assert curve(Path(ordinary["run"])) == approx(curve(undisturbed), abs=1e-4)
    assert float(ordinary["eval_loss"]) == approx(curve(undisturbed, "eval/loss")[-1], abs=1e-4)
    plan = json.loads(cli("plan", *given, "--json")[1])
    assert all(int(ordinary[name]) == plan[name] for name in ("parameters", "tokens", "flops"))

    losses = [float(found[0.01, seed]["eval_loss"]) for seed in (42, 1)]
    assert f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}" in output and "2 diverged" in output
    best_first = [float(row["eval_loss"]) for row in table(out)[:3]]
    assert best_first == sorted(best_first)
    assert (out / "results.png").read_bytes()[1:4] == b"PNG" and (tmp_path / "plot.pdf").read_bytes()[:4] == b"%PDF"
    assert cli("inspect", *out.glob("learning_rate=0.01*"), out / "results.csv")[0] == 0
    assert "tinyds.sweeps" not in str(commands_below(os.getpid()))


def commands_below(pid):
    return [child.cmdline() for child in psutil.Process(pid).children(recursive=True) if is_alive(child)]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def long_sweep(data, out, *flags):
    """Start a sweep of two endless trials, one at a time. Also returns the first run and the sweep's processes."""
    given = words(shared(data, max_steps=10**6, save_steps=0, eval_steps=0))
    job = Job("sweep", *given, "--grid", f"{SEED}=42,1", "--out", out, "--jobs", 1, *flags)
    run = out / "seed=42"
    metrics = run / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 2, "two steps")
    return job, run, psutil.Process(job.processes[0].pid).children(recursive=True)


@pytest.mark.slow
def test_sigterm_saves_a_trial_on_two_ranks_and_the_same_sweep_resumes_it(data, undisturbed, tmp_path, trained):
    job, run, processes = long_sweep(data, tmp_path, "--ranks", 2)
    os.kill(job.processes[0].pid, signal.SIGTERM)
    assert "The same command resumes" in job.succeed().output
    assert len(processes) == 5 and not any(map(is_alive, processes))  # the server, and two ranks with watchdogs
    assert [row["status"] for row in table(tmp_path)] == ["unfinished", "not started"]
    assert "FSDP2" in (run / "train.log").read_text() and curve(run)[:2] == approx(curve(undisturbed)[:2], abs=1e-4)

    (step,) = saved_steps(run)
    given = shared(data, max_steps=10**6, stop_at_step=step + 1)
    result = tinyds.sweep(given, grid={SEED: [42]}, out=tmp_path)
    assert not result.finished and [row["step"] for row in rows(run)] == list(range(1, step + 2))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["sweep", "server", "everything by Ctrl-C"])
def test_trials_save_and_end_whatever_ends_the_sweep(victim, data, tmp_path):
    job, run, processes = long_sweep(data, tmp_path)
    sweep = psutil.Process(job.processes[0].pid)
    if victim == "everything by Ctrl-C":
        for process in (*processes, sweep):
            process.send_signal(signal.SIGINT)
    else:
        (sweep if victim == "sweep" else sweep.children()[0]).kill()
    statuses = job.wait().statuses
    wait_until(lambda: not any(map(is_alive, processes)), "the trials to end")
    assert saved_steps(run) == [rows(run)[-1]["step"]] and not (tmp_path / "seed=1").exists()
    assert statuses == [{"sweep": -signal.SIGKILL, "server": 1}.get(victim, 0)]


@pytest.mark.slow
def test_a_killed_trial_is_a_row_and_the_next_one_runs(data, tmp_path):
    job, _, processes = long_sweep(data, tmp_path, "--ranks", 2, "--ds_config", "z2")
    processes[0].children()[-1].kill()  # a rank, and not its watchdog
    wait_until((tmp_path / "seed=1" / "metrics.jsonl").exists, "the next trial")
    job.processes[0].terminate()
    assert job.wait().statuses == [1]
    failed = next(row for row in table(tmp_path) if row[SEED] == "42")
    assert failed["status"] == "failed" and not any(map(is_alive, processes))


def test_a_sweep_trains_only_what_is_new_and_keeps_its_earlier_results(data, tmp_path, trained):
    given = shared(data, **BRIEF)
    tinyds.sweep(given, grid={RATE: [0.01]}, out=tmp_path)
    tinyds.sweep(given | {"training.logging_steps": 2}, grid={RATE: ["1e-2", 0.02]}, out=tmp_path)
    result = tinyds.sweep(given, grid={SEED: [42, 0], RATE: [0.02]}, out=tmp_path)
    assert trained == ["learning_rate=0.01", "learning_rate=0.02", "seed=0_learning_rate=0.02"]
    assert sorted((row[RATE], row[SEED]) for row in result.rows) == [(0.01, 42), (0.02, 0), (0.02, 42)]
    assert result.finished and len(table(tmp_path)) == 3

    with pytest.raises(tinyds.UserError, match=r"training.weight_decay was 0.1, and is now 0.0"):
        tinyds.sweep(given | {"training.weight_decay": 0}, grid={RATE: [0.03]}, out=tmp_path)


def test_trials_with_another_batch_or_other_data_are_not_ranked_together(data, other_data, tmp_path, trained):
    def sweep(rate, micro):
        chosen = shared(tmp_path / "data", **BRIEF | {"global_batch_size": ..., "per_device_train_batch_size": micro})
        return tinyds.sweep(chosen, grid={RATE: [rate]}, out=tmp_path / "sweep")

    (tmp_path / "data").symlink_to(data)
    sweep(0.01, micro=2)
    with pytest.raises(tinyds.UserError, match=r"global_batch_size was 2, and is now 16.*incomparable-trials"):
        sweep(0.02, micro=16)
    (tmp_path / "data").unlink()
    (tmp_path / "data").symlink_to(other_data)
    with pytest.raises(tinyds.UserError, match="the data has other content"):
        sweep(0.02, micro=2)
    with pytest.raises(tinyds.UserError, match="1,000 at most"):
        tinyds.sweep(grid={RATE: range(10**5), SEED: range(10**5)}, out=tmp_path / "large")
    assert len(trained) == 1


def test_a_swept_length_replaces_the_shared_one_and_is_met_within_a_step(data, tmp_path, trained):
    given, step = shared(data, **BRIEF), 2 * 32
    (row,) = tinyds.sweep(given, grid={"training.max_flops": [3e7]}, out=tmp_path / "flops").rows
    hidden, mlp = TINY_MODEL["model.hidden_size"], TINY_MODEL["model.intermediate_size"]
    per_token = 6 * (2 * (4 * hidden**2 + 3 * hidden * mlp) + 301 * hidden) + 12 * 2 * hidden * 32
    assert row["flops"] == row["tokens"] * per_token and 0 <= 3e7 - row["flops"] < step * per_token
    (row,) = tinyds.sweep(given, grid={"training.tokens_per_parameter": [0.02]}, out=tmp_path / "ratio").rows
    assert 0 <= row["tokens"] - 0.02 * row["parameters"] < step


def test_the_table_and_csv_outlive_a_missing_matplotlib(data, tmp_path, trained, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "tinyds.sweeps.plot")
    status, output, errors = cli("sweep", *words(shared(data, **BRIEF)), "--grid", f"{SEED}=0", "--out", tmp_path)
    assert status == 0 and errors.startswith("warning: cannot plot") and "pip install matplotlib" in errors
    assert f"{float(table(tmp_path)[0]['eval_loss']):.4f}" in output


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--grid model.num_attention_heads=2,3", "trial num_attention_heads=3:"),
        ("--grid training.max_flops=1e9,10", "one step takes"),
        ("--grid training.lr=1,2", "Did you mean training.learning_rate?"),
        ("--grid training.learning_rate=0.01,1e-2", "twice"),
        ("--grid training.seed=0 --grid training.seed=1", "twice"),
        ("--grid training.seed=0,", "lacks a key or a value"),
        ("--grid training.max_steps=1 --grid training.max_tokens=9", "Sweep one of them"),
        ("--grid training.seed=0 training.output_dir=elsewhere", "Leave training.output_dir out"),
        ("--grid training.seed=0 --push", "tinyds export --push"),
        ("--grid training.seed=0 --plot loss.doc", ".pdf"),
        ("--grid training.seed=0 --ranks 5", "cannot be split over 5 ranks"),
        ("--grid training.seed=0 --jobs 0", "--jobs must be at least 1"),
    ],
)
def test_a_mistake_in_any_trial_is_found_before_one_starts(arguments, phrase, data, tmp_path, trained, cli):
    status, _, errors = cli("sweep", *words(shared(data)), *arguments.split(), "--out", tmp_path / "sweep")
    assert status == 2 and phrase in errors
    assert trained == [] and not (tmp_path / "sweep").exists()


def test_a_sweep_overwrites_nobody_elses_results(data, finished, tmp_path, trained):
    (tmp_path / "results.csv").write_text("mine")
    for out in (tmp_path, finished):
        with pytest.raises(tinyds.UserError, match="Choose another `out`"):
            tinyds.sweep(shared(data), grid={SEED: [0]}, out=out)
    assert (tmp_path / "results.csv").read_text() == "mine" and trained == []


def test_grid_values_are_read_as_settings_are_and_name_folders_that_stay_inside_the_sweep():
    grid = parse_grid(["model.tied_layers={},{2: 0, 3: 1}", "data.path=007,../b", f"{RATE}=3e-4, 1"])
    assert grid == {"model.tied_layers": [{}, {2: 0, 3: 1}], "data.path": ["007", "../b"], RATE: [3e-4, 1]}
    assert folder_name({"data.path": "../b c", "training.max_flops": 3e12}) == "path=..-b-c_max_flops=3e12"


def test_trials_get_the_gpus_that_are_visible_and_free(monkeypatch):
    listing = "GPU-a, 3, 80000\nGPU-b, 40000, 80000\nGPU-c, 500, 80000\nGPU-d, [N/A], [N/A]\nGPU-e, 0, 80000\n"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,1,2,3,0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 5)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: SimpleNamespace(uuid="ebcda"[index]))
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(stdout=listing))

    def gpus(trials, ranks, jobs=None):
        return ["".join(slot.gpus) for slot in slots.slots_for(trials, ranks, jobs, on_gpu=True, bytes_per_rank=0)]

    assert gpus(9, ranks=1) == ["4", "2", "3", "0"] and gpus(2, ranks=1) == ["4", "2"]
    assert gpus(9, ranks=2) == ["42", "30"] and gpus(9, ranks=2, jobs=3) == ["42", "30", "42"]


def test_trials_share_the_cores_as_far_as_the_memory_allows(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(slots, "_cores", lambda: 8)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10e9))

    def threads(trials, ranks=1, memory=0):
        return [slot.threads for slot in slots.slots_for(trials, ranks, None, on_gpu=False, bytes_per_rank=memory)]

    assert threads(20) == [1] * 8 and threads(20, ranks=2) == [1] * 4
    assert threads(2) == threads(20, memory=4e9) == [4, 4]


@pytest.mark.slow
def test_the_manuals_sweeps_run_at_reduced_size(data, tmp_path, trained, cli, monkeypatch):
    def blocks(language):
        return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/how-to/sweep.md").read_text(), re.DOTALL | re.M)

    monkeypatch.chdir(tmp_path)
    Path("small.yaml").write_text(blocks("yaml")[0])
    Path("my.txt").write_text("\n<|endoftext|>\n".join(stories(300, 0)))
    reduced = "data.seq_len=16 training.global_batch_size=2 training.eval_steps=0 training.sample_prompts=[]"
    smaller = {"bpe:512": "bpe:300 my.txt --block-size 128", "200e3": "64", "sweep": f"sweep {reduced}"}
    smaller |= {"3e-3,1e-2": "1e-2", "8,16,32,64,128": "8,16", "1e11,3e11,1e12": "1e7"}
    commands = "".join(blocks("sh")).replace("\\\n", "")
    for full, small in smaller.items():
        assert full in commands
        commands = commands.replace(full, small)
    outcomes = [cli(*shlex.split(command)[1:]) for command in commands.splitlines()]
    assert [(status, errors) for status, _, errors in outcomes] == [(0, "")] * 5
    assert "at the edge" in outcomes[2][1] and json.loads(Path("runs/scaling/scaling.json").read_text())["budgets"]
    assert len(Path("all.csv").read_text().splitlines()) == 1 + 4 + 2
    exec(blocks("python")[0].replace(": 50", ": 1"))
    assert [row["status"] for row in table(Path("runs/seeds"))] == ["finished"] * 2
