"""Stand-ins for what a cluster does differently: NFS's cache, a disk with no locks, a GPU for each task, a busy Hub."""

import errno
import fcntl
import os
import pathlib
import signal
import socket
import time
from dataclasses import dataclass

import psutil
import pytest
import torch
from pytest import approx
from support import faults
from support.faults import Constant, Fault
from support.hub import Hub
from support.jobs import Job, wait_until
from support.pretend_cuda import PretendCuda
from support.runs import ENGINES, curve, saved_steps, settings, start, words

import tinyds
from tinyds.core import locks
from tinyds.publish import hub as uploading

SHORT_LEASE = Constant("tinyds.core.locks", "LEASE_SECONDS", 2)


@dataclass
class RemembersNotFound:
    """On ranks but the first, nothing in `folder` can be opened until `seconds` after the first attempt."""

    folder: pathlib.Path
    seconds: float

    def install(self, rank):
        attempts = []

        def open_through_the_cache(original, path, *args, **kwargs):
            if path.is_relative_to(self.folder):
                attempts.append(time.monotonic())
                if attempts[-1] - attempts[0] < self.seconds:
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
            return original(path, *args, **kwargs)

        if rank:
            faults.wrap("pathlib:Path.open", open_through_the_cache)


def test_the_first_launch_waits_until_every_node_sees_the_run_folder(data, tmp_path):
    start(data, tmp_path / "run", "ddp", faults=[RemembersNotFound(tmp_path / "run", 1)], max_steps=2).succeed()
    assert saved_steps(tmp_path / "run") == [2]


@dataclass
class NoFlock:
    number: int = errno.ENOLCK
    host: str | None = None

    def refuse(self, *_):
        raise OSError(self.number, os.strerror(self.number))

    def install(self, rank):
        fcntl.flock = self.refuse
        if self.host:
            socket.gethostname = lambda: self.host


@pytest.mark.slow
def test_with_no_flock_a_live_job_on_another_node_keeps_its_folder_and_a_dead_one_does_not(data, undisturbed, tmp_path):
    hangs = Fault("after a step", [5], faults.hang)
    first = start(data, tmp_path, faults=[NoFlock(host="one"), SHORT_LEASE, hangs])
    wait_until(lambda: 4 in saved_steps(tmp_path), "a checkpoint")
    elsewhere = [NoFlock(errno.ENOSYS, host="another"), SHORT_LEASE]
    start(data, tmp_path, faults=elsewhere).fail(2, "another job is training")
    first.processes[0].kill()
    first.wait()
    assert "resuming" in start(data, tmp_path, faults=elsewhere).succeed().output
    assert curve(tmp_path) == approx(curve(undisturbed)) and not list(tmp_path.glob("*.lease*"))


@pytest.mark.slow
def test_a_suspended_job_whose_lease_was_taken_ends_when_it_wakes(data, tmp_path):
    stops = Fault("after a step", [3], faults.sends(signal.SIGSTOP))
    hangs = Fault("after a step", [3], faults.hang)
    first = start(data, tmp_path, faults=[NoFlock(host="one"), SHORT_LEASE, stops, hangs])
    process = psutil.Process(first.processes[0].pid)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the stop")
    waits = Fault("after a step", [5], faults.waits_for(tmp_path / "go"))
    second = start(data, tmp_path, faults=[NoFlock(host="another"), SHORT_LEASE, waits])
    wait_until(lambda: 4 in saved_steps(tmp_path), "the second job")
    process.resume()
    first.fail(1, "another job took")
    (tmp_path / "go").touch()
    second.succeed()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_prep_and_export_work_with_no_flock(number, data, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", NoFlock(number).refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)
    packed = tinyds.prep(["one", "two"], out=tmp_path / "packed", tokenizer=data / "tokenizer")
    exported = tinyds.export(undisturbed, tmp_path / "out")
    assert (packed / "manifest.json").exists() and (exported / "model.safetensors").exists()
    assert not list(tmp_path.rglob("*.lease*"))


class SeesOneGpu:
    def install(self, rank):
        def set_device(original, device):
            assert device in (0, torch.device("cuda", 0)), f"there is no GPU {device}"
            original(device)

        os.environ["SLURM_LOCALID"] = str(rank)
        torch.cuda.device_count = lambda: 1
        faults.wrap("torch.cuda:set_device", set_device)


@pytest.mark.parametrize("engine", ["z3", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_each_rank_may_see_only_its_own_gpu(engine, data, undisturbed, tmp_path):
    chosen = {"stop_at_step": 2, "torch_compile": False}
    start(data, tmp_path, engine, faults=[PretendCuda(), SeesOneGpu()], **chosen).succeed()
    assert curve(tmp_path) == approx(curve(undisturbed)[:2], abs=1e-4)


def test_torchrun_is_still_refused_more_ranks_than_gpus(data, tmp_path):
    train = ("train", *ENGINES["ddp"], *words(settings(data, tmp_path)))
    job = Job(*train, ranks=2, faults=[PretendCuda(), SeesOneGpu()], environment={"TORCHELASTIC_RUN_ID": "x"})
    job.fail(2, "2 ranks were started on a machine with 1 GPU")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub-home") as server:
        monkeypatch.setenv("HF_TOKEN", server.environment["HF_TOKEN"])
        for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(uploading, "_RETRY_SECONDS", (0, 0))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("scopes", "repository", "refusal"),
    [
        ({"tester": "repo.content.read"}, "model", "can only read"),
        ({"tester": "discussion.write"}, "model", "can only read"),
        ({"tester": "repo.write"}, "model", None),
        ({"tester": "repo.write", "lab": "repo.content.read"}, "lab/model", "only to tester"),
        ({"Lab/Model": "repo.write"}, "lab/model", None),
        ({"lab/other": "repo.write"}, "lab/model", "only to lab/other"),
    ],
)
def test_a_fine_grained_token_must_be_able_to_write_to_the_repository(scopes, repository, refusal, hub):
    scoped = [{"entity": {"name": name}, "permissions": [right]} for name, right in scopes.items()]
    hub.token_rights = {"role": "fineGrained", "fineGrained": {"global": ["post.write"], "scoped": scoped}}
    if refusal:
        with pytest.raises(tinyds.UserError, match=refusal):
            uploading.writable_repository(repository, private=True)
    else:
        assert uploading.writable_repository(repository, private=True).endswith("/model")


def test_a_busy_hub_is_asked_again_and_never_holds_up_a_resume(hub, data, tmp_path, capsys):
    def train(failures, **changes):
        hub.failures, hub.token_checks = failures, 0
        tinyds.train(settings(data, tmp_path / "model", max_steps=4, push_to_hub=True, **changes))
        return hub.token_checks

    with pytest.raises(tinyds.TinydsError, match="cannot reach the Hub"):
        train([503] * 3)
    assert train([429, 503], stop_at_step=1) == 3
    assert train([503] * 3, stop_at_step=2) == 0
    assert train([503] * 3, stop_at_step=3, hub_model_id="renamed") == 3
    assert "warning: cannot reach the Hub" in capsys.readouterr().err
    assert train([], hub_model_id="renamed") == 1 and "model.safetensors" in hub.files
