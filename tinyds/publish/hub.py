"""Uploads to the Hugging Face Hub."""

import fnmatch
import glob
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import validate_repo_id

from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import TinydsError, UserError, first_line
from tinyds.tokenization.tokenizer import DEFAULT_TEMPLATE, NAMED_TEMPLATES, TOKENIZER_FILES

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that can write."
# The files of a model. Any that a push does not replace would be read as part of the new one.
_MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*", "*.gguf", "model.pth", "*.py"),
    *("generation_config.json", "adapter_config.json", "chat_template.json", DEFAULT_TEMPLATE, NAMED_TEMPLATES),
    *TOKENIZER_FILES,
)
_RETRY_SECONDS = (1, 3, 9)
_LONGEST_RETRY_SECONDS = 60


def writable_repository(name: str, private: bool) -> str:
    """Check that a model may go to a repository, and return its full name. Nothing is created."""
    try:
        validate_repo_id(name)
    except ValueError as error:
        raise UserError(f"{name!r} cannot name a Hub repository. Use NAME or OWNER/NAME.") from error
    if not get_token():
        raise UserError(f"pushing needs a Hugging Face token. {_LOG_IN}")
    account = _account()
    token = account.get("auth", {}).get("accessToken", {})
    writable = _writable_scopes(token)
    if token.get("role") == "read" or writable == []:
        raise UserError(f"your Hugging Face token can only read. {_LOG_IN}")
    owner, _, repository = name.rpartition("/")
    owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
    if owner and owner.lower() not in map(str.lower, owners):
        raise UserError(f"your token cannot write to {name}. Choose a repository under {' or '.join(owners)}.")
    roles = {organization["name"].lower(): organization.get("roleInOrg") for organization in account.get("orgs", [])}
    if roles.get(owner.lower()) in ("read", "no_access"):
        raise UserError(f"you may only read in {owner}. Ask for write access there, or choose another repository.")
    owner = owner or account["name"]
    full_name = f"{owner}/{repository}"
    if writable and not {owner.lower(), full_name.lower(), ""} & {scope.lower() for scope in writable}:
        raise UserError(
            f"your fine-grained token cannot write to {full_name}, but only to {', '.join(writable)}. Give it write "
            "access there, or choose another repository."
        )
    try:
        _files_in(full_name, private)
    except UserError:
        raise
    except Exception as error:
        raise TinydsError(f"cannot ask the Hub about {full_name}: {first_line(error)}. Try again later.") from error
    return full_name


def _files_in(repository: str, private: bool) -> list[str]:
    """A repository's files, or none if it does not exist. A public one is refused for a model that is to be private."""
    try:
        found = HfApi().model_info(repository)
    except HfHubHTTPError as error:
        if error.response.status_code == 404:
            return []
        raise
    if private and not found.private:
        raise UserError(
            f"{repository} exists and is public, so everybody would get this model. If you mean that, add "
            "--public to `tinyds export`, or training.hub_private_repo=false to `tinyds train`. Or choose "
            "another repository."
        )
    return [file.rfilename for file in found.siblings or ()]


def _account() -> dict[str, Any]:
    """Ask the Hub whose token this is. It limits that question strictly, so a busy cluster is often told to wait."""
    delays = list(_RETRY_SECONDS)
    while True:
        try:
            return HfApi().whoami()
        except Exception as error:  # the HTTP client's errors share no base class with the Hub's
            response = error.response if isinstance(error, HfHubHTTPError) else None
            if response is not None and response.status_code in (401, 403):
                raise UserError(f"the Hub refused your token. {_LOG_IN}") from error
            if not delays:
                raise TinydsError(
                    f"cannot reach the Hub to check your token: {first_line(error)}. Go on without pushing, and upload "
                    "later with `tinyds export --push`."
                ) from error
            asked = "" if response is None else response.headers.get("Retry-After", "")
        time.sleep(max(delays.pop(0), min(int(asked) if asked.isdecimal() else 0, _LONGEST_RETRY_SECONDS)))


def _writable_scopes(token: dict[str, Any]) -> list[str] | None:
    """The accounts and models that a fine-grained token can write to ("" if unnamed). None for other tokens."""
    if token.get("role") != "fineGrained":
        return None
    rights = token.get("fineGrained") or {}
    scopes = [*rights.get("scoped", []), {"permissions": rights.get("global", [])}]
    return [
        scope.get("entity", {}).get("name", "")
        for scope in scopes
        if any(right.startswith("repo.") and right.endswith(".write") for right in scope.get("permissions", []))
    ]


def upload(folder: Path, repository: str, private: bool, exported_with: Sequence[str]) -> None:
    """Make the folder the repository's model. Other files, such as a licence, stay."""
    try:
        api = HfApi()
        stale = [name for name in _files_in(repository, private) if _is_a_models(name) and not (folder / name).exists()]
        api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=repository,
            folder_path=folder,
            commit_message="Upload a model trained with tinyds",
            delete_patterns=list(map(glob.escape, stale)) or None,
        )
    except UserError:
        raise
    except Exception as error:
        words = [*exported_with, "--out", "NEW_FOLDER", "--push", repository, *([] if private else ["--public"])]
        raise TinydsError(
            f"the upload to {repository} failed: {first_line(error)}. The model is safe on disk. Try again with: "
            f"tinyds export {shlex.join(words)}"
        ) from error


def _is_a_models(name: str) -> bool:
    """Whether a file is part of the repository's own model. One in a folder is another's, such as a checkpoint's."""
    patterns = [pattern for pattern in _MODEL_FILES if pattern.count("/") == name.count("/")]
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def push(folder: Path, repository: str, private: bool, exported_with: Sequence[str], guard: Guard) -> None:
    """Upload an export. `exported_with` are the arguments of `tinyds export` that would make it again."""
    again = [*exported_with, *(f"--allow={name}" for name in sorted(guard.lifted))]
    upload(folder, repository, private, again)
    console.say(f"Pushed to {repository}.")
