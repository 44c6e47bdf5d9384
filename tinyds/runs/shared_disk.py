"""Checks that all ranks see the run folder that rank 0 has just made."""

import contextlib
import os
import time
from pathlib import Path

from tinyds.core import console
from tinyds.core.errors import UserError
from tinyds.runtime.distributed import World

PATIENCE_SECONDS = 70  # an NFS client remembers for up to 60 s that a name was not there
_WARN_AFTER_SECONDS = 3
_RETRY_SECONDS = 0.5


def require_shared(marker: Path, token: str, world: World) -> None:
    """Wait until every rank reads `token` in the file `marker`. Raises if one never does."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    tries = 0
    while not all(sees := world.gather(_reads(marker, token))):
        problem = f"rank {sees.index(False)} does not see the {marker.parent} that rank 0 writes to"
        if world.max(int(time.monotonic() > deadline)):
            raise UserError(f"{problem}. Put training.output_dir on a file system that all nodes share.")
        tries += 1
        if tries == _WARN_AFTER_SECONDS / _RETRY_SECONDS:
            console.warn(f"{problem}. Waiting up to {PATIENCE_SECONDS} s, as NFS may need.")
        time.sleep(_RETRY_SECONDS)
        # Opening a folder makes NFS ask whether it has changed, and if so forget the names that it had missed there.
        for folder in reversed(marker.absolute().parents):
            with contextlib.suppress(OSError):
                os.scandir(folder).close()


def _reads(marker: Path, token: str) -> bool:
    try:
        return marker.read_text() == token
    except OSError:  # which includes a stale handle, if an earlier job's marker has been replaced
        return False
