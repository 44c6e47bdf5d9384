"""The objects under one URL. This is the only module that imports obstore."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from tinyds.core.errors import TinydsError, UserError, first_line, without_credentials
from tinyds.storage.urls import StorageUrl, is_plain_name

# A request is not tried for much longer than this, so that it cannot land after its job's lease has run out.
RETRY_SECONDS = 10.0
# obstore counts that time from a request's start, and a file's may be slow. So those are limited by their number.
_FILE_RETRIES = 14
_FILE_RETRY_TIMEOUT = timedelta(minutes=10)
PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000  # S3's limit
_PARTS_AT_ONCE = 6
_DOWNLOAD_ATTEMPTS = 3
_SETTINGS = {
    "s3": "AWS_PROFILE, or AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and any AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_PROFILE_LIFETIME = timedelta(minutes=10)  # boto3 renews temporary credentials at least this long before they end
_OTHER_THAN_EC2 = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)


class StoreError(TinydsError):
    """A request failed, even when it was tried again."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}. {remedy}".strip())
        self.problem = without_credentials(problem)


class StoreRefusal(StoreError, UserError):
    """The store answered, and the mistake is in the URL, the credentials or the permissions."""


class NotImplementedByStore(StoreRefusal):
    """The store does not know a kind of request."""


class StoredObject(NamedTuple):
    size: int
    etag: str
    version: str | None
    modified: datetime  # by the store's clock

    @classmethod
    def of(cls, meta: Any) -> "StoredObject":
        return cls(meta["size"], meta["e_tag"] or "", meta["version"], meta["last_modified"])


class Bucket:
    """Every name is relative to `url`. Errors and throttling are retried, and then raised as StoreError."""

    def __init__(self, url: StorageUrl) -> None:
        self.url = url

    def at(self, folder: str) -> "Bucket":
        return Bucket(self.url / folder)

    def listing(self) -> dict[str, StoredObject]:
        """The objects in the folder and below it. A key that merely begins like the folder's name is not in it."""
        with self._request("list"):
            found = self._client().list(self.url.key or None).collect()
        start = f"{self.url.key}/".lstrip("/")
        named = {meta["path"].removeprefix(start): meta for meta in found if meta["path"].startswith(start)}
        # Consoles make an empty object for each folder, whose name a file could not share with the folder.
        folders = {str(parent) for name in named for parent in Path(name).parents}
        return {
            name: StoredObject.of(meta) for name, meta in named.items() if is_plain_name(name) and name not in folders
        }

    def head(self, name: str) -> StoredObject | None:
        try:
            with self._request("read", name), contextlib.suppress(FileNotFoundError):
                return StoredObject.of(self._client().head(self._key(name)))
        except StoreRefusal:  # the answer to a HEAD has no body, and so names no cause
            with self._request("read", name):
                self._client().get(self._key(name))
            raise
        return None

    def read(self, name: str) -> tuple[bytes, StoredObject] | None:
        response = self._get(name, for_files=False)
        if response is None:
            return None
        found = StoredObject.of(response.meta)
        with self._request("read", name):
            return bytes(response.bytes()), found

    def read_listed(self, name: str) -> bytes:
        if found := self.read(name):
            return found[0]
        raise self._vanished(name)

    def write(self, name: str, content: bytes) -> None:
        with self._request("write", name):
            self._client().put(self._key(name), content)

    def swap(self, name: str, content: bytes, expected: StoredObject | None) -> bool:
        """Write an object only if it is still as `expected`, or for None still absent. Returns whether it was."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        mode: Any = "create"
        if expected:  # Google goes by the version, and the others by the ETag
            mode = {"e_tag": expected.etag} | ({"version": expected.version} if expected.version else {})
        with self._request("write", name), contextlib.suppress(AlreadyExistsError, PreconditionError):
            self._client().put(self._key(name), content, mode=mode)
            return True
        return False

    def delete(self, name: str) -> None:
        with self._request("delete", name):
            try:
                self._client().delete(self._key(name))
            except FileNotFoundError:
                if self._is_listed(name):
                    raise

    def copy(self, name: str, new_name: str) -> None:
        """Have the store copy an object of up to 5 GB, which never leaves it."""
        with self._request("copy", name):
            self._client(for_files=True).copy(self._key(name), self._key(new_name))

    def upload(self, name: str, read: Callable[[int], bytes], size: int, at_the_end: Callable[[], None]) -> str:
        """Upload `size` bytes from `read`, and return the ETag. If either function raises, no object appears."""
        part_bytes = max(PART_BYTES, -(-size // _MOST_PARTS))
        failures: list[Exception] = []

        def parts() -> Iterator[bytes]:
            try:
                for start in range(0, size, part_bytes):
                    yield read(min(part_bytes, size - start))
                at_the_end()
            except Exception as error:  # obstore would report it as one of its own
                failures.append(error)
                raise

        content: bytes | Iterable[bytes] = parts() if size > part_bytes else b"".join(parts())
        try:
            with self._request("write", name):
                client = self._client(for_files=True)
                put = client.put(self._key(name), content, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
        except StoreError as error:
            raise (failures[0] if failures else error) from None
        return put["e_tag"] or ""

    def download(self, name: str, path: Path) -> str | None:
        """Write an object to `path`, and return its ETag, or None if it is not there."""
        attempts_left = _DOWNLOAD_ATTEMPTS
        while True:
            response = self._get(name, for_files=True)
            if response is None:
                return None
            etag = StoredObject.of(response.meta).etag
            try:
                with path.open("wb") as file:
                    file.writelines(self._chunks(name, response))
                return etag
            except StoreError:  # a long download outlasts the time in which obstore would take it up again
                attempts_left -= 1
                if not attempts_left:
                    raise

    def download_listed(self, name: str, path: Path) -> None:
        if self.download(name, path) is None:
            raise self._vanished(name)

    def _get(self, name: str, for_files: bool) -> Any:
        """Start to read an object, or return None if it is not there. A 404 counts only if the listing agrees."""
        for attempt in range(_DOWNLOAD_ATTEMPTS):
            time.sleep(attempt * RETRY_SECONDS / 20)
            with self._request("read", name), contextlib.suppress(FileNotFoundError):
                return self._client(for_files).get(self._key(name))
            if not self._is_listed(name):
                return None
        problem = f"cannot read {self.url / name}: the store lists it, but answered 404"
        raise StoreError(problem, "Run the same command when it is back.")

    def _is_listed(self, name: str) -> bool:
        key = self._key(name)
        with self._request("list"):
            beside = self._client().list_with_delimiter(key.rpartition("/")[0] or None)["objects"]
        return any(meta["path"] == key for meta in beside)

    def _vanished(self, name: str) -> StoreError:
        return StoreError(f"{self.url / name} was deleted while this job was using it", "Run the same command.")

    def _chunks(self, name: str, response: Any) -> Iterator[bytes]:
        with self._request("read", name):
            yield from response.stream(PART_BYTES)

    def _key(self, name: str) -> str:
        return (self.url / name).key

    def _client(self, for_files: bool = False) -> Any:
        variables = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        return _client(self.url.scheme, self.url.bucket, for_files, RETRY_SECONDS, variables, os.getpid())

    @contextlib.contextmanager
    def _request(self, verb: str, name: str = "") -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # Its text is never chained: an answer may quote the request, with the key's id and the session's token.
            raise _explained(str(error), f"cannot {verb} {self.url / name}", self.url.scheme) from None


@functools.lru_cache(maxsize=16)
def _client(scheme: str, bucket: str, for_files: bool, retry_seconds: float, *_also_decided_by: object) -> Any:
    """A client that takes its credentials and its endpoint from the environment, or from a profile in ~/.aws."""
    from obstore.store import from_url

    profile = _from_aws_profile() if scheme == "s3" else {}
    # obstore does not know this variable, and would ask the instance's metadata service all the same.
    asks_ec2 = scheme == "s3" and not profile and not any(map(os.environ.get, _OTHER_THAN_EC2))
    if asks_ec2 and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise StoreRefusal(f"there are no credentials for s3://{bucket}", f"Set {_SETTINGS[scheme]}.")
    timeouts: Any = {"timeout": "1day", "read_timeout": "2min"} if for_files else {"timeout": "10s"}
    options: Any = timeouts | {"allow_http": True}  # only an endpoint that the user gives can be plain HTTP
    longest_pause = timedelta(seconds=retry_seconds / 8)
    backoff = {"init_backoff": longest_pause / 50, "max_backoff": longest_pause, "base": 2}
    retries: Any = {"max_retries": 30, "retry_timeout": timedelta(seconds=retry_seconds), "backoff": backoff}
    if for_files:
        retries |= {"max_retries": _FILE_RETRIES, "retry_timeout": _FILE_RETRY_TIMEOUT}
    return from_url(f"{scheme}://{bucket}", client_options=options, retry_config=retries, **profile)


def _from_aws_profile() -> dict[str, Any]:
    """A client's arguments from AWS's own files, which obstore does not read. Keys in the environment come first."""
    files = [Path(os.environ.get(name) or default) for name, default in _AWS_FILES.items()]
    has_profile = os.environ.get("AWS_PROFILE") or any(os.path.isfile(os.path.expanduser(file)) for file in files)  # noqa: PTH111, PTH113
    if not has_profile or os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE"):
        return {}
    try:
        from boto3 import Session
        from botocore.exceptions import BotoCoreError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise StoreRefusal("reading an AWS profile needs boto3", "Run `pip install 'tinyds[aws]'`.") from None
    try:
        session = Session()
        arguments = {"credential_provider": Boto3CredentialProvider(session, ttl=_PROFILE_LIFETIME)}
        endpoint = session.client("s3").meta.endpoint_url
    except (BotoCoreError, ValueError) as error:  # a parser's error may quote a key
        cause = first_line(error) if "could not be found" in str(error) else "it gives no credentials"
        raise StoreRefusal(f"cannot use the AWS profile: {cause}", "Check AWS_PROFILE and ~/.aws.") from None
    return arguments if ".amazonaws.com" in endpoint else arguments | {"endpoint": endpoint}


def _explained(text: str, attempt: str, scheme: str) -> StoreError:
    check = f"Check the URL, the permissions, and {_SETTINGS[scheme]}."
    if odd_key := re.search(r'invalid path: .*?Path "(.*?)"', text):
        remedy = "Delete or rename that object."
        return StoreRefusal(f"{attempt}: it holds the key {odd_key[1]!r}, which no file can be named", remedy)
    if "RequestTimeTooSkewed" in text or "Request date header too old" in text:
        return StoreRefusal(f"{attempt}: this machine's clock is too far from the store's", "Set the clock right.")
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z.]{1,60})</Code>", text)
        problem = f"{attempt}: the store answered {status[1]}{f' ({code[1]})' if code else ''}"
        if status[1] == "501":
            return NotImplementedByStore(problem, "It lacks a part of the protocol that tinyds needs.")
        if status[1] < "500" and status[1] not in ("408", "429"):
            return StoreRefusal(problem, check)
        return StoreError(problem, "Run the same command when it is back.")
    if "HTTP error" in text:
        cause = "timed out" if re.search("timed ?out", text, re.IGNORECASE) else "failed"
        whose = "for credentials" if re.search(r"/latest/|/computeMetadata/|/oauth2/", text) else "to the store"
        return StoreError(f"{attempt}: the connection {whose} {cause}", f"Check the network, and {_SETTINGS[scheme]}.")
    return StoreRefusal(f"{attempt}: {first_line(ValueError(_without_secrets(text)))}", check)


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if re.match(r"(AWS|GOOGLE|AZURE)_.*(KEY|SECRET|TOKEN)", name) and len(value) > 3:
            text = text.replace(value, "***")
    return text
