"""A tracker's process. It reads the run's log from standard input, and writes what goes wrong to standard output.

Its first line of input is an introduction, and each later one is a step's scalars, its samples, or the run's ending.
Input that stops without an ending means that the trainer was killed.
"""

import contextlib
import json
import os
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Callable

from tinyds.core.errors import cause_of
from tinyds.tracking.trackers.base import Deadlines, Ending, RunDescription
from tinyds.tracking.trackers.sender import Sender

_CLIENTS = {
    "wandb": "tinyds.tracking.trackers.wandb_client:WandbClient",
    "mlflow": "tinyds.tracking.trackers.mlflow_client:MlflowTrackingClient",
}


def main(tracker: str) -> None:
    # A scheduler signals every process of a job, and the trainer still has a step to log after that.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)
    to_trainer = os.dup(1)
    os.dup2(2, 1)  # what the libraries print is not for the trainer to read

    def complain(problem: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(to_trainer, f"{json.dumps(problem)}\n".encode())

    threading.excepthook = lambda failed: _on_thread_error(failed, complain)
    try:
        introduction = json.loads(sys.stdin.readline())
        run = RunDescription(**introduction["run"])
        client = pkgutil.resolve_name(_CLIENTS[tracker])(run)
        _supervise(Sender(client, run.folder / f"{tracker}.json", complain), introduction["deadlines"], complain)
    except Exception as error:
        complain(cause_of(error))
    os._exit(0)  # an orderly exit would wait for the client's threads, and for its server


def _on_thread_error(failed: threading.ExceptHookArgs, complain: Callable[[str], None]) -> None:
    if failed.exc_value:
        complain(cause_of(failed.exc_value))


def _supervise(sender: Sender, limits: dict[str, float], complain: Callable[[str], None]) -> None:
    """Run the sender until it is done or, once training has ended, until it hangs or is out of time."""
    deadlines = Deadlines(**limits)
    reading = threading.Thread(target=_read_log, args=(sender,), daemon=True)
    sending = threading.Thread(target=sender.run, daemon=True)
    reading.start()
    sending.start()
    last_seen_training = time.monotonic()
    has_hung = False
    while sending.is_alive():
        sending.join(0.1)
        is_hanging = sender.seconds_in_call() > deadlines.call_seconds
        if is_hanging and not has_hung:
            complain(f"it has not answered for {deadlines.call_seconds:g} seconds")
            has_hung = True
        if reading.is_alive():
            last_seen_training = time.monotonic()
        elif is_hanging:
            return
        elif time.monotonic() - last_seen_training > deadlines.exit_seconds:
            complain(f"it was not done {deadlines.exit_seconds:g} seconds after the last step")
            return


def _read_log(sender: Sender) -> None:
    ending: Ending = "failed"
    for line in sys.stdin:
        if not line.endswith("\n"):  # cut short by a kill
            break
        entry = json.loads(line)
        if "ending" in entry:
            ending = entry["ending"]
            break
        sender.add(entry)
    sender.end(ending)


if __name__ == "__main__":
    main(sys.argv[1])
