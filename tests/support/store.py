"""An S3 server on loopback (moto) whose requests a test can watch and spoil, and machines that share no disk."""

import contextlib
import hashlib
import io
import itertools
import json
import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

KEY_ID, SECRET, TOKEN = "dummy-key-id-4711", "dummy/secret-4712", "dummy-token-4713"
_CODES = {
    403: "AccessDenied",
    404: "NoSuchKey",
    501: "NotImplemented",
    429: "TooManyRequests",
    500: "InternalError",
    503: "SlowDown",
}
_numbers = itertools.count()


def _backend():
    return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


class Server:
    """Each request goes through its bucket's `spoil`, and is then served alone."""

    def __init__(self, host):
        self._moto = create_backend_app("s3")
        self.lock = threading.RLock()
        self.http = make_server(host, 0, self._serve, threaded=True)
        self.endpoint = f"http://{host}:{self.http.server_port}"
        self.buckets = {}

    def new_bucket(self, folder):
        bucket = TestBucket(self, f"bucket-{next(_numbers)}", folder)
        _backend().create_bucket(bucket.name, "us-east-1")
        self.buckets[bucket.name] = bucket
        return bucket

    def _serve(self, environ, respond):
        name, _, key = environ["PATH_INFO"][1:].partition("/")
        method, bucket = environ["REQUEST_METHOD"], self.buckets.get(name)
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        if environ["QUERY_STRING"] == "delete":
            method, key = "DELETE", body.decode().partition("<Key>")[2].partition("</Key>")[0]
        if bucket and (status := bucket.spoil(method, key) or bucket.vet(environ)):
            status, code = status if isinstance(status, tuple) else (status, _CODES[status])
            respond(f"{status} Spoilt", [("Content-Type", "application/xml")])
            # As S3 does for a bad signature, this quotes the request.
            return [f"<Error><Code>{code}</Code><Message>{KEY_ID} {TOKEN}</Message></Error>".encode()]
        with self.lock:
            answer = list(self._moto(environ, respond))
            if bucket:
                bucket.requests.append((method, key))
                if method not in ("GET", "HEAD") and not key.endswith(".tinyds-lease"):
                    bucket.history.append(bucket.objects())
        return answer


@contextlib.contextmanager
def running_server(host="127.0.0.1"):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(host)
    thread = threading.Thread(target=server.http.serve_forever, args=(0.05,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.http.shutdown()
        thread.join()


class TestBucket:
    """Its own methods reach into the server, so they do not depend on the client that is being tested."""

    __test__ = False

    def __init__(self, server, name, folder):
        self._server = server
        self._folder = folder
        self.name = name
        self.url = f"s3://{name}"
        self.spoil = lambda method, key: None  # may return a status to answer with, alone or with its code
        self.vet = lambda environ: None  # likewise, and may change the request
        self.requests = []
        self.history = []  # every state that the bucket has been in, each of which a kill could have left

    def objects(self, prefix=""):
        with self._server.lock:
            keys = _backend().get_bucket(self.name).keys
            return {key.removeprefix(prefix): keys[key].value for key in list(keys) if key.startswith(prefix)}

    def put(self, key, content):
        with self._server.lock:
            _backend().put_object(self.name, key, content)

    def delete(self, prefix):
        with self._server.lock:
            for name in self.objects(prefix):
                _backend().delete_object(self.name, prefix + name)

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def download(self, prefix):
        folder = self._folder / f"download-{next(_numbers)}" / quote(prefix, safe="")
        for name, content in self.objects(f"{prefix}/").items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def cache(self, machine):
        return self._folder / f"cache-of-{machine}"

    def environment(self, machine):
        """Every address that a client could turn to is this server's, those of the metadata services included."""
        endpoint = self._server.endpoint
        return {
            "TINYDS_CACHE": str(self.cache(machine)),
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": TOKEN,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": f"{endpoint}/{self.name}/metadata",
            "GOOGLE_BASE_URL": endpoint,
            "GOOGLE_BEARER_TOKEN": TOKEN,
            "GCE_METADATA_HOST": endpoint.removeprefix("http://"),
            "GCE_METADATA_IP": endpoint.removeprefix("http://"),
            "GCE_METADATA_ROOT": endpoint.removeprefix("http://"),
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
            "AZURE_STORAGE_TOKEN": TOKEN,
            "AZURE_MSI_ENDPOINT": f"{endpoint}/{self.name}/metadata",
        }

    def machines(self, *names, **timing):
        """For a job's `faults`: rank N runs on the Nth machine, or all on the only one."""
        return Machines(names, [self.environment(name) for name in names], **timing)


@dataclass
class Machines:
    names: tuple
    environments: list
    lease_seconds: float = 60
    patience_seconds: float = 120

    def install(self, rank):
        from tinyds.storage import bucket, lease, output

        os.environ.update(self.environments[rank % len(self.names)])
        if len(self.names) > 1:
            name = self.names[rank]
            os.environ.update(LOCAL_RANK=str(self.names[:rank].count(name)))
            os.environ.update(LOCAL_WORLD_SIZE=str(self.names.count(name)))
        bucket.RETRY_SECONDS = 0.2 if self.patience_seconds < 10 else bucket.RETRY_SECONDS
        lease.LEASE_SECONDS = self.lease_seconds
        lease._RENEWALS_IN_A_LEASE = self.lease_seconds / 0.25
        output.PATIENCE_SECONDS = self.patience_seconds
        output.RETRY_PAUSE_SECONDS = 0.05


def whole_folders(objects):
    """The folders that have their checksums. Each must then have every file that those list, unchanged."""
    folders = [name.removesuffix("checksums.sha256") for name in objects if name.endswith("/checksums.sha256")]
    for folder in folders:
        for line in objects[f"{folder}checksums.sha256"].decode().splitlines():
            checksum, name = line.split("  ")
            assert hashlib.sha256(objects[folder + name]).hexdigest() == checksum, folder + name
    return folders


def assert_always_resumable(history, prefix):
    """Wherever the run had been cut off, the store would have been sound, and no worse than before."""
    newest = 0
    for state in history:
        run = {
            key.removeprefix(f"{prefix}/"): content for key, content in state.items() if key.startswith(f"{prefix}/")
        }
        folders = whole_folders(run)
        step = max((int(folder[-9:-1]) for folder in folders if folder.startswith("checkpoints/")), default=0)
        assert step >= newest
        newest = step
        if step:
            assert f'{{"step": {step},'.encode() in run["metrics.jsonl"]
        if "train_results.json" in run:
            assert "final/" in folders
            finished = f"checkpoints/step-{json.loads(run['train_results.json'])['step']:08}"
            weights = [name for name in run if name.startswith("final/model")]
            assert all(run[name] == run[name.replace("final", finished)] for name in weights)
    assert newest
