"""The errors that tinyds reports as one message, with no traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable

_REMEDIES = {
    errno.ENOSPC: "The disk is full: free some space",
    errno.EDQUOT: "Your share of the disk is full: free some space, or have the quota raised",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another file system",
    errno.EROFS: "Choose a folder on a disk that can be written",
    errno.EACCES: "Give yourself permission, or choose another folder",
    errno.EPERM: "Give yourself permission, or choose another folder",
    errno.ENOENT: "Check the path, and that nothing moves or deletes it",
    errno.ESTALE: "Check that the shared disk is mounted, and that nothing moves or deletes the folder",
    errno.EIO: "The disk or its connection has failed: check it",
    errno.EMFILE: "Raise the limit on open files (ulimit -n)",
    errno.ENOMEM: "Free some memory",
    errno.ENOLCK: "Choose a folder on a file system that has locks",
}
# A URL's user and password, which may hold slashes, and its query, which may hold a signature.
_CREDENTIALS = re.compile(r"""(\b\w\w+:/+)[^\s/@:]*(?::\S*)?@|(\b\w\w+:/[^\s?]*\?)[\w-]+=[^\s'"]*""")
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRONG_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES)


class TinydsError(Exception):
    """A failure whose message names the cause and the way out, such as a full disk."""

    exit_status = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_credentials(each) if isinstance(each, str) else each for each in args))


class UserError(TinydsError):
    """A mistake in the command, the settings or the input."""

    exit_status = 2


def without_credentials(message: str) -> str:
    """Hide the credentials in any URL that a message quotes."""
    return _CREDENTIALS.sub(lambda found: f"{found[1]}***@" if found[1] else f"{found[2]}***", message)


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that is most like `name`, if any is close."""
    return next(iter(difflib.get_close_matches(name, list(known), n=1)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence (with its leading space) that offers the nearest known name, or nothing if none is near."""
    close = nearest(name, known)
    return f" Did you mean {close}?" if close else ""


def system_error_behind(error: BaseException) -> OSError | None:
    """The operating system's error, if that is what `error` is or reports."""
    if isinstance(error, OSError) and error.errno:
        return error
    # Libraries written in Rust, such as safetensors and tokenizers, give only its number.
    if number := re.search(r"\(os error (\d+)\)", str(error)):
        return OSError(int(number[1]), os.strerror(int(number[1])))
    earlier = error.__cause__ or error.__context__  # torch.save fails again as it closes the file
    found = system_error_behind(earlier) if earlier else None
    return found if found and is_disk_full(found) else None


def is_disk_full(error: BaseException) -> bool:
    """Whether a write failed for lack of space, which includes a quota or a limit on file size."""
    return isinstance(error, OSError) and error.errno in _OUT_OF_ROOM


def cause_of(error: BaseException) -> str:
    """Why something failed, in a few words and with no full stop."""
    system_error = system_error_behind(error)
    if system_error is None:
        return first_line(error)
    where = f"{system_error.filename}: " if system_error.filename else ""
    return f"{where}{system_error.strerror}"


def explained(error: OSError, attempt: str = "") -> TinydsError:
    """Turn the operating system's error into a message with its cause and remedy. `attempt` says what was tried."""
    remedy = _REMEDIES.get(error.errno or 0, "Check the disk and the path")
    message = f"{cause_of(error)}. {remedy}, then run the same command."
    if attempt:
        return TinydsError(f"cannot {attempt}: {message}")
    return UserError(message) if error.errno in _WRONG_PATH else TinydsError(message)


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
