"""URLs in object storage, and the folders in this machine's cache that stand for them. Nothing here uses the network.

CACHE/copies/s3/BUCKET/KEY      what was fetched to be read. It never holds anything that the store did not
CACHE/listings/s3/BUCKET/KEY    empty stand-ins, with the names and sizes of objects that other machines will read
CACHE/outputs/s3/BUCKET/KEY     what a job writes, and uploads. Only the job with the lease touches it
CACHE/unsent/s3/BUCKET/KEY      work that could not be uploaded, because the output had gone on elsewhere
"""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tinyds.core.errors import UserError
from tinyds.runtime.launcher import Launch

# By scheme, the variables that decide which store a bucket's name refers to.
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_SCHEME = "|".join(_ENDPOINT_VARIABLES)
_MIRROR = (
    rf"(copies|listings|outputs(-\d+)?)/(?P<scheme>{_SCHEME})(-[0-9a-f]{{8}})?"  # a store's folder, inside the cache
)

# One slash is enough, since Path("s3://bucket") keeps only one. Colons allow for a chain, as in simplecache::s3://.
_URL = re.compile(r"[a-z][a-z0-9+.:-]+:/", re.IGNORECASE)
NOT_A_PATH = "it is a URL, and only a local path will do here. Give a local path"
NOT_A_STORE = "it is a URL, but not of object storage. Give a local path, or text that starts s3://, gs:// or az://"


def is_storage_url(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(f"({_SCHEME})://", name))


def is_plain_name(name: str) -> bool:
    """Whether a name with slashes stays inside any folder that it is joined to."""
    return not {"", ".", ".."}.intersection(name.split("/")) and not re.search(r"[\x00-\x1f\x7f]", name)


def problem_with(url: str) -> str | None:
    """Why a storage URL cannot be used."""
    bucket, _, key = url.partition("://")[2].rstrip("/").partition("/")
    if re.search(r"[:@]", bucket) or re.search(r"\?.*=", url):
        return "a URL must hold no credentials or options, since it is recorded. Put them in the environment"
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket, re.ASCII):
        return "it names no bucket. Write it as s3://BUCKET/PATH"
    if key and not is_plain_name(key):
        return "object storage has no `.`, `..` or `//` in its paths. Write the path out plainly"
    return None


@dataclass(frozen=True)
class StorageUrl:
    scheme: str
    bucket: str
    key: str  # with no slash at either end, and empty for a whole bucket

    @classmethod
    def parse(cls, url: str) -> "StorageUrl":
        if problem := problem_with(url):
            raise UserError(f"cannot use {url}: {problem}.")
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.rstrip("/").partition("/")
        return cls(scheme, bucket, key)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "StorageUrl":
        return replace(self, key=f"{self.key}/{name}".strip("/"))

    @property
    def parent(self) -> "StorageUrl":
        return replace(self, key=self.key.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def copy_path(self) -> Path:
        return self._path_in(cache_folder() / "copies")

    @property
    def listing_path(self) -> Path:
        return self._path_in(cache_folder() / "listings")

    @property
    def output_path(self) -> Path:
        return self._path_in(outputs_folder())

    @property
    def unsent_path(self) -> Path:
        return self._path_in(cache_folder() / "unsent")

    def _path_in(self, tree: Path) -> Path:
        endpoint = [os.environ.get(name) for name in _ENDPOINT_VARIABLES[self.scheme]]
        if self.scheme == "s3" and "AWS_PROFILE" in os.environ and "AWS_ACCESS_KEY_ID" not in os.environ:
            endpoint.append(os.environ["AWS_PROFILE"])  # which may name an endpoint
        suffix = f"-{hashlib.sha256(repr(endpoint).encode()).hexdigest()[:8]}" if any(endpoint) else ""
        return tree / f"{self.scheme}{suffix}" / self.bucket / self.key


def cache_folder() -> Path:
    default = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/tinyds"
    # Unlike Path's, these functions do not raise for a user with no home.
    return Path(os.path.realpath(os.path.expanduser(os.environ.get("TINYDS_CACHE") or default)))  # noqa: PTH111


def outputs_folder() -> Path:
    """Each node of a job has its own, so that they stay apart even if the cache is on a shared disk."""
    launch = Launch.from_environment()
    nodes_first_rank = launch.rank - launch.local_rank
    return cache_folder() / (f"outputs-{nodes_first_rank}" if nodes_first_rank > 0 else "outputs")


def url_of(path: str | os.PathLike[str]) -> StorageUrl | None:
    """The URL that a name is, or that a path in the cache stands for."""
    if is_storage_url(path):
        return StorageUrl.parse(str(path))
    if not Path(path).is_relative_to(cache_folder()):
        return None
    match Path(path).relative_to(cache_folder()).parts:
        case (tree, store, bucket, *key) if found := re.fullmatch(_MIRROR, f"{tree}/{store}"):
            return StorageUrl(found["scheme"], bucket, "/".join(key))
    return None


def location_of(path: str | os.PathLike[str]) -> str:
    """The name that a user knows a path by, and that means the same on another machine: its URL, if it has one."""
    return str(path) if is_url(path) else str(url_of(path) or path)


def with_urls(message: str) -> str:
    """Show each path in the cache as its URL, in text for people. Such a path may be in any library's error."""
    if not any(tree in message for tree in ("/copies/", "/listings/", "/outputs")):
        return message
    return re.sub(f"{re.escape(str(cache_folder()))}/{_MIRROR}/", r"\g<scheme>://", message)


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def problem_with_location(name: str) -> str | None:
    """Why a name is neither a path nor a usable URL in object storage."""
    if is_storage_url(name):
        return problem_with(name)
    return NOT_A_STORE if is_url(name) else None


def storage_url(name: str | os.PathLike[str]) -> StorageUrl | None:
    """The place in object storage that an argument names, or None for a path. Any other URL is refused."""
    if problem := problem_with_location(os.fspath(name)):
        raise UserError(f"cannot use {os.fspath(name)}: {problem}.")
    return StorageUrl.parse(os.fspath(name)) if is_url(name) else None


def local_path(path: str | os.PathLike[str]) -> Path:
    """The path that an argument names. A URL is refused, where Path would make a folder's name of it."""
    if is_url(path):
        raise UserError(f"cannot use {os.fspath(path)}: {NOT_A_PATH}.")
    return Path(path).expanduser()
