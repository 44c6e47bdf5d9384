"""Two nodes under torchrun, each in a network namespace and with a disk of its own. They share only a store."""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import runs
from support.jobs import ROOT, wait_until
from support.store import assert_always_resumable, running_server, whole_folders

pytestmark = pytest.mark.slow
_ADDRESSES = {"store": "10.77.0.1", "left": "10.77.0.2", "right": "10.77.0.3"}
_TIMEOUT = 600


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def network():
    """A namespace for each host, joined by a bridge in the store's. The machine's own network is not touched."""
    names = {host: f"tinyds-{uuid.uuid4().hex[:8]}-{host}" for host in _ADDRESSES}
    with contextlib.ExitStack() as stack:
        try:
            for name in names.values():
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names["store"], "link", "add", "eth0", "type", "bridge")
            for host in ("left", "right"):
                ip("-n", names["store"], "link", "add", host, "type", "veth", "peer", "eth0", "netns", names[host])
                ip("-n", names["store"], "link", "set", host, "master", "eth0", "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"this machine does not allow network namespaces: {error}")
        for host, name in names.items():
            ip("-n", name, "address", "add", f"{_ADDRESSES[host]}/24", "dev", "eth0")
            for interface in ("eth0", "lo"):
                ip("-n", name, "link", "set", interface, "up")
        yield names


def enter(namespace):
    """Move this thread, and the threads that it starts, into a network namespace."""
    with open(f"/run/netns/{namespace}") as file:  # noqa: PTH123
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


class Node:
    """Its disk is a tmpfs that only it sees, at the same path as the other node's. That vanishes with the node."""

    def __init__(self, namespace, number, environment, disk, log, arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
        launcher += [f"--master-addr={_ADDRESSES['left']}", "--master-port=29500", "-m", "tinyds", "train"]
        script = f'mount -t tmpfs none {shlex.quote(str(disk))} && cd {shlex.quote(str(disk))} && exec "$@"'
        variables = {"GLOO_SOCKET_IFNAME": "eth0", "TINYDS_CACHE": f"{disk}/cache", "PYTHONPATH": str(ROOT)}
        self.log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(  # `ip netns exec` gives it a mount namespace too
                ["ip", "netns", "exec", namespace, "sh", "-c", script, "sh", *launcher, *arguments],
                env=os.environ | environment | variables,
                stdout=file,
                stderr=file,
            )

    def vanish(self):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        self.process.wait()


def test_two_nodes_vanish_during_an_upload_and_two_empty_ones_finish_the_run(data, undisturbed, tmp_path):
    if not shutil.which("ip"):
        pytest.skip("this needs iproute2")
    (disk := tmp_path / "disk").mkdir()
    with network() as names, contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1, initializer=enter, initargs=(names["store"],)) as inside:
            server = inside.submit(stack.enter_context, running_server(_ADDRESSES["store"])).result()
        store = server.new_bucket(tmp_path)
        words = runs.words(runs.settings(store.upload(data, "data"), f"{store.url}/run"))

        def start(engine):
            arguments, nodes = [*runs.ENGINES[engine], *words], []
            for number, host in enumerate(("left", "right")):
                log = tmp_path / f"{engine}-{host}.log"
                nodes.append(Node(names[host], number, store.environment(host), disk, log, arguments))
                stack.callback(nodes[-1].vanish)
            return nodes

        def fail_the_last_checkpoints_weights(method, key):
            return 503 if "step-00000008/optimizer" in key else None

        def has_step_8_in_part():
            assert all(node.process.poll() is None for node in first), first[0].log.read_text()
            return any("step-00000008/model" in key for key in store.objects())

        store.spoil = fail_the_last_checkpoints_weights
        first = start("fsdp")
        wait_until(has_step_8_in_part, "the last upload")
        for node in first:
            node.vanish()
        newest = max(whole_folders(store.objects("run/"))).rstrip("/")
        assert newest < "checkpoints/step-00000008"

        store.spoil = lambda method, key: None
        second = start("z3")
        assert [node.process.wait(_TIMEOUT) for node in second] == [0, 0], second[0].log.read_text()
    assert f"from {store.url}/run/{newest}" in second[0].log.read_text()
    assert not list(disk.iterdir())
    run = store.download("run")
    assert runs.curve(run) == pytest.approx(runs.curve(undisturbed), abs=1e-4)
    runs.assert_each_step_once(run, 8)
    assert_always_resumable(store.history, "run")
