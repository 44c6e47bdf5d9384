"""A rank that hangs ends the whole job, by name. One that is slow for a good reason does not."""

import contextlib
import functools
import signal
import time
from pathlib import Path

import psutil
import pytest
from pytest import approx
from support import faults, probes
from support.cases import slow
from support.faults import Fault
from support.jobs import Job, free_port, wait_until
from support.runs import curve, rows, saved_steps, settings, start, words

import tinyds
from tinyds.runtime.stall import judge
from tinyds.runtime.stall.judge import Judge, RankReport, Stall

LIMIT = 2  # seconds
WATCHED = {"stall_minutes": LIMIT / 60, "eval_steps": 0}
stops = faults.sends(signal.SIGSTOP)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def processes_of(job):
    """The ranks, and then their watchdogs."""
    ranks = [psutil.Process(process.pid) for process in job.processes]
    wait_until(lambda: all(rank.children() for rank in ranks), "the watchdogs")
    return ranks, [rank.children()[0] for rank in ranks]


def stalled(job, processes, rank, cause):
    """See the job end whole, with one error that names `rank`. Returns its output."""
    ranks, watchdogs = processes
    # faulthandler reads the stacks of running threads with no lock, which can crash a rank as it is being ended.
    assert set(job.wait().statuses) <= {1, -signal.SIGKILL, -signal.SIGSEGV}, job.output
    wait_until(lambda: all(map(has_ended, watchdogs)), "the watchdogs to end")
    errors = [line for line in job.output.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1 and "Traceback" not in job.output, job.output
    assert errors[0].startswith(f"error: rank {rank} (pid {ranks[rank].pid} ") and cause in errors[0], job.output
    return job.output


def test_a_hung_rank_is_named_however_it_hangs(data, undisturbed, tmp_path):
    """The jobs spend their time waiting, so they run side by side."""
    cases = [
        ("fsdp", 2, Fault("after the loss", [5], stops, rank=0), judge.STOPPED),  # and with it the store
        ("z2", 2, Fault("after the loss", [5], faults.hang_holding_the_gil, rank=1), judge.HOLDS_GIL),
        ("ddp", 3, Fault("after the loss", [5], faults.hang, rank=1), judge.BEHIND),
    ]
    jobs = [start(data, tmp_path / engine, engine, ranks, [fault], **WATCHED) for engine, ranks, fault, _ in cases]
    known = [processes_of(job) for job in jobs]
    outputs = [stalled(job, each, case[2].rank, case[3]) for job, each, case in zip(jobs, known, cases, strict=True)]
    assert "rank 1, in step 5 (innermost" in outputs[0] and "in hang_holding_the_gil" in outputs[1]
    assert "ranks 0, 2, in step 5 (innermost" in outputs[2] and "in hang\n" in outputs[2]
    assert (tmp_path / "ddp/.tinyds-ended").read_text() == "stall" and saved_steps(tmp_path / "ddp") == [2, 4]
    start(data, tmp_path / "ddp").succeed()
    assert curve(tmp_path / "ddp") == approx(curve(undisturbed), abs=1e-4)


def test_a_rank_that_hangs_while_starting_evaluating_or_saving_is_named_too(data, tmp_path):
    cases = {
        "in step 1": Fault("after loading a batch", [1], faults.hang, rank=1),
        "evaluating step 4": Fault("after the validation", [4], faults.hang, rank=1),
        "saving step 4": Fault("after writing the weights", [2], faults.hang, rank=1),
    }
    chosen = WATCHED | {"eval_steps": 4}
    jobs = [start(data, tmp_path / where, "ddp", faults=[fault], **chosen) for where, fault in cases.items()]
    known = [processes_of(job) for job in jobs]
    for job, processes, where in zip(jobs, known, cases, strict=True):
        assert f"{where} (innermost" in stalled(job, processes, 1, judge.BEHIND)


class EvaluatesSlowly(tinyds.Callback):
    def on_evaluation(self, event):
        time.sleep(2 * LIMIT)


class FlushesSlowly:
    """The final weights take their time, on a disk that is slow enough for that."""

    def install(self, rank):
        def fsync(original, descriptor):
            if Path(f"/proc/self/fd/{descriptor}").resolve().match("*final*/model.safetensors"):
                print("flushing slowly", flush=True)
                time.sleep(2 * LIMIT)
            return original(descriptor)

        faults.wrap("os:fsync", fsync)
        faults.Constant("tinyds.core.files", "_SLOWEST_DISK_BYTES_PER_SECOND", 1000).install(rank)


@pytest.mark.slow
def test_a_callbacks_own_evaluation_and_a_large_files_flush_are_no_stall(data, tmp_path):
    planted = [faults.WithCallback(EvaluatesSlowly()), FlushesSlowly()]
    job = start(data, tmp_path, faults=planted, **WATCHED | {"eval_steps": 8})
    assert "flushing slowly" in job.succeed().output


def test_a_rank_that_never_joins_is_not_waited_for(data, tmp_path):
    one_of_two = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    at_once = faults.Constant("tinyds.runtime.distributed", "_LEAST_JOINING_MINUTES", 0)
    job = Job("train", *words(settings(data, tmp_path, **WATCHED)), faults=[at_once], environment=one_of_two)
    job.fail(1, "rank 0 has waited 2 s for the others to join")


@pytest.mark.parametrize(("engine", "ranks", "changes"), [("z2", 2, {}), *slow(("fsdp", 4, {"fsdp_shard_size": 2}))])
def test_no_group_times_out_before_the_stall_watch_speaks(engine, ranks, changes, data, tmp_path):
    chosen = {"stall_minutes": 90, "max_steps": 1, "per_device_train_batch_size": 3, "save_steps": 0} | changes
    job = start(data, tmp_path, engine, ranks, [probes.GroupTimeouts()], **chosen).succeed()
    (minutes,) = probes.reported(job, "timeouts")
    assert len(minutes) > 4 and min(minutes) > 90


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "fault", "cause"),
    [
        ("single", Fault("after the loss", [3], faults.hang), "no progress for 2 s."),
        ("single", Fault("after the loss", [3], faults.hang_holding_the_gil), judge.HOLDS_GIL),
        ("z3", Fault("after the loss", [3], faults.hang, rank=0), judge.BEHIND),
        ("z1", Fault("after loading a batch", [3], faults.hang, rank=1), judge.BEHIND),
        ("fsdp", Fault("after a step", [4], faults.hang, rank=1), judge.BEHIND),
        ("fsdp", Fault("after logging metrics", [4], faults.hang, rank=0), judge.BEHIND),  # while rank 1 saves
        ("fsdp", Fault("after the loss", [3], faults.hang_holding_the_gil, rank=0), judge.HOLDS_GIL),
        ("z2", Fault("after the loss", [1], stops, rank=1), judge.STOPPED),
        ("z2", Fault("while copying the state", [2], stops, rank=1), judge.STOPPED),
        ("ddp", Fault("after the validation", [8], stops, rank=0), judge.STOPPED),
        ("z3", Fault("while copying the state", [2], faults.hang, rank=1), judge.BEHIND),
        ("fsdp", Fault("while committing", [2], faults.hang, rank=0), judge.BEHIND),
        ("single", Fault("while writing the final model", [8], faults.hang), "no progress for 2 s."),
    ],
)
def test_a_hung_rank_is_named_wherever_it_hangs(engine, fault, cause, data, tmp_path):
    job = start(data, tmp_path, engine, faults=[fault], **WATCHED)
    stalled(job, processes_of(job), fault.rank, cause)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 2])
def test_a_node_that_stops_answering_is_named_and_the_others_end(frozen, data, tmp_path):
    job = start(data, tmp_path, "ddp", 3, max_steps=10**6, **WATCHED)
    ranks, watchdogs = processes_of(job)
    wait_until(lambda: saved_steps(tmp_path), "a checkpoint")
    watchdogs[frozen].suspend()
    ranks[frozen].suspend()
    wait_until(lambda: all(has_ended(rank) for rank in ranks if rank is not ranks[frozen]), "the others to end")
    ranks[frozen].kill()  # as a launcher would
    wait_until(lambda: all(map(has_ended, watchdogs)), "the watchdogs to end")
    assert f"error: rank {frozen} (pid {ranks[frozen].pid} " in job.wait().output and judge.SILENT in job.output
    assert job.output.count("error: ") == 1 and "innermost call first" in job.output


def _compile_slowly(seconds, result):
    import torch

    torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(seconds) or graph.forward)(torch.ones(1))
    return result


def _computes(seconds, result):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass
    return result


def _writes_slowly(seconds, result):
    for _ in range(round(10 * seconds)):
        Path("/dev/null").write_bytes(bytes(1 << 20))
        time.sleep(0.1)
    return result


@pytest.mark.slow
def test_a_compiler_that_hangs_has_only_a_grace_period(data, tmp_path):
    hangs = Fault("after the loss", [3], functools.partial(_compile_slowly, 1000))
    job = start(
        data,
        tmp_path,
        faults=[hangs, faults.Constant("tinyds.runtime.stall.watch", "_COMPILING_SECONDS", 1)],
        **WATCHED,
    )
    assert "in step 3, compiling" in stalled(job, processes_of(job), 0, "no progress for 2 s.")


@pytest.mark.slow
def test_what_may_be_slow_is_no_stall_and_neither_is_a_suspended_job(data, tmp_path):
    long = 1.5 * LIMIT
    computes, writes, compiles = (
        functools.partial(each, long) for each in (_computes, _writes_slowly, _compile_slowly)
    )
    reasons = [
        [Fault("after loading a batch", [1], computes, 1), Fault("after the validation", [4], writes, 0)],
        [Fault("while committing", [2], writes), Fault("after the loss", [6], compiles)],
        [Fault("after the loss", [3], faults.takes(LIMIT / 4), None), Fault("after a step", [5], stops, None)],
    ]
    chosen = WATCHED | {"eval_steps": 4, "per_device_train_batch_size": 1}  # six micro-batches
    jobs = [start(data, tmp_path / str(n), "ddp", faults=planted, **chosen) for n, planted in enumerate(reasons)]
    ranks, watchdogs = processes_of(jobs[2])
    wait_until(lambda: all(has_ended(rank) or rank.status() == psutil.STATUS_STOPPED for rank in ranks), "the stop")
    for also_stopped in ([], watchdogs):  # as by Ctrl-Z, and then as by Slurm
        for process in also_stopped:
            process.suspend()
        time.sleep(long)
    for process in [*watchdogs, *ranks]:
        process.resume()
    for job in jobs:
        job.succeed()
    assert all(map(has_ended, watchdogs))


@pytest.mark.parametrize(
    "engine", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow), pytest.param("z3", marks=pytest.mark.slow)]
)
def test_a_straggler_shows_in_the_metrics(engine, data, tmp_path):
    straggles = Fault("after the loss", range(99), faults.takes(0.4), rank=1)
    chosen = {"max_steps": 6, "save_steps": 0, "per_device_train_batch_size": 6, "stall_minutes": None}
    start(data, tmp_path, engine, faults=[straggles], **chosen).succeed()
    last = rows(tmp_path)[-1]
    assert last["perf/slowest_rank"] == 1 and 0.2 < last["perf/straggler_wait_share"] <= 1


def verdict(*reports, seconds=11):
    """What is made of reports that stay the same, with a limit of 10 seconds."""
    deciding = Judge(10)
    for _ in range(seconds):
        for rank, fields in enumerate(reports):
            deciding.hear(rank, RankReport("", **{"milestones": 5, "in_grace_period": False} | fields))
        if stall := deciding.after(1):
            return stall
    return None


def test_a_hung_gpu_is_told_from_those_that_wait_for_it():
    waits = {"collectives_issued": 9, "collectives_started": 7}
    assert verdict(waits, waits | {"collectives_started": 6}, waits) == Stall([1], judge.GPU_BEHIND)
    assert verdict(waits, waits) == Stall([0, 1], judge.ALL_ALIKE)
    assert verdict(waits, waits, seconds=9) is None


def test_a_grace_period_covers_only_those_that_may_be_waiting_for_it():
    assert verdict({"in_grace_period": True}, {}, {"milestones": 6}, seconds=99) is None
    assert verdict({"in_grace_period": True, "milestones": 6}, {}) == Stall([1], judge.BEHIND)


def test_computing_at_start_up_is_progress_for_a_while_but_only_on_the_rank_that_is_waited_for():
    computes, ahead = {"is_computing_at_start": True}, {"collectives_issued": 1}
    assert verdict(computes, ahead, seconds=599) is None
    assert verdict(computes, ahead, seconds=601) == Stall([0], judge.BEHIND)
    assert verdict({}, ahead | computes) == Stall([0], judge.BEHIND)


def test_many_ranks_at_one_place_are_listed_once():
    reports = {rank: RankReport("", activity="in step 3", stack=["  waiting"]) for rank in range(64)}
    reports[9] = reports[9]._replace(stack=[])
    waiting, _, hung = judge.whereabouts(reports).splitlines()
    assert waiting.startswith("ranks 0-8, 10-63, in step 3") and hung.startswith("rank 9, in step 3: it gave no stack")
