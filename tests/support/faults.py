"""Things that go wrong, at a named point in a real run."""

import ctypes
import errno
import functools
import importlib
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

_WRITER = "tinyds.runs.writer"


def _always(*_):
    return True


def _in_training(*_):
    import torch

    return torch.is_grad_enabled()


# Each point is the return of a function, in the calls whose arguments pass a test.
POINTS = {
    "after a step": ("tinyds.engines.base:Engine.train_step", _always),
    "after loading a batch": ("tinyds.data.loader:Loader.batch", _always),
    "after the loss": ("tinyds.models.language_model:summed_loss", _in_training),
    "after logging metrics": ("tinyds.runs.metrics:MetricsFile.append", _always),
    "while copying the state": ("tinyds.runtime.sharding:Sharding.collect", _always),
    "after writing the weights": (f"{_WRITER}:save_file", lambda _, path: path.name.startswith("model")),
    "after writing all tensors": (f"{_WRITER}:CheckpointWriter._write_share", _always),
    "while committing": (f"{_WRITER}:checksums_file", _always),
    "before pruning": ("pathlib:Path.rename", lambda path, _: path.suffix == ".partial"),
    "while pruning": ("pathlib:Path.rename", lambda _, path: path.suffix == ".pruned"),
    "after the validation": ("tinyds.trainer.evaluator:evaluate_split", _always),
    "while writing the final model": ("shutil:copyfile", lambda _, path: path.suffix == ".safetensors"),
    "while exporting": ("tinyds.publish.export:model_card", _always),
    "between the results files": ("tinyds.trainer.session:write_json", lambda path, _: path.name.startswith("eval")),
}
_current = threading.local()  # the step that a thread is training or saving


def wrap(target, wrapper):
    """Replace the function at `module:path` with `wrapper(original, *args, **kwargs)`."""
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@functools.cache
def _follow_the_step():
    def training(original, loader, step):
        _current.step = step
        return original(loader, step)

    def saving(original, writer, weights, moments, state):
        _current.step = state.progress.step
        return original(writer, weights, moments, state)

    def concluding(original, watch, last_step, loss_at):  # which loads batches past the end
        original(watch, last_step, loss_at)
        _current.step = last_step

    wrap("tinyds.runs.divergence:LossWatch.conclude", concluding)
    wrap("tinyds.data.loader:Loader.batch", training)
    wrap(f"{_WRITER}:CheckpointWriter._write", saving)


@dataclass
class Fault:
    """Passes the result at one of POINTS through `effect`, in the given steps, on one rank or (None) on all."""

    point: str
    steps: Collection[int]
    effect: Callable
    rank: int | None = 0

    def install(self, rank):
        if self.rank not in (rank, None):
            return
        _follow_the_step()
        target, is_the_call = POINTS[self.point]

        def faulty(original, *args, **kwargs):
            result = original(*args, **kwargs)
            is_due = getattr(_current, "step", None) in self.steps and is_the_call(*args)
            return self.effect(result) if is_due else result

        wrap(target, faulty)


def _signal(numbers, result):
    for number in numbers:
        os.kill(os.getpid(), number)
    return result


def sends(*numbers):
    return functools.partial(_signal, numbers)


kill = sends(signal.SIGKILL)


def not_a_number(loss):
    return loss * float("nan")


def overflow(loss):
    return loss * 1e30


def hang(_):
    time.sleep(1000)


def hang_holding_the_gil(_):
    while True:  # a signal ends each sleep
        ctypes.PyDLL(None).sleep(1000)


def _pause(seconds, result):
    time.sleep(seconds)
    return result


def takes(seconds):
    return functools.partial(_pause, seconds)


def crash(_):
    raise ZeroDivisionError("the fault that was planted")


def full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def exhaust_memory(_):
    import torch

    torch.empty(2**60, dtype=torch.uint8)


def _touch(path, result):
    path.touch()
    return result


def touches(path):
    return functools.partial(_touch, path)


def _wait_for(path, result):
    while not path.exists():
        time.sleep(0.01)
    return result


def waits_for(path):
    return functools.partial(_wait_for, path)


def poisoned_steps(*steps, rank=0, effect=not_a_number):
    return Fault("after the loss", steps, effect, rank)


@dataclass
class FileSizeLimit:
    """The kernel itself refuses the writes, as on a full disk."""

    n_bytes: int = 40_000

    def install(self, rank):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (self.n_bytes, self.n_bytes))


@dataclass
class Constant:
    """Shortens a wait that is fixed in a module."""

    module: str
    name: str
    value: float

    def install(self, rank):
        setattr(importlib.import_module(self.module), self.name, self.value)


class DeepSpeedAcceptsFp16:
    """DeepSpeed refuses fp16 on most CPUs for its speed, not its arithmetic."""

    def install(self, rank):
        from deepspeed.accelerator import get_accelerator

        get_accelerator().is_fp16_supported = lambda: True


class DeepSpeedRefusesFp16:
    def install(self, rank):
        from deepspeed.accelerator import get_accelerator

        get_accelerator().is_fp16_supported = lambda: False


class CountsGraphs:
    """torch.compile traces as usual, then prints each graph's function in place of generating code for it."""

    def install(self, rank):
        import torch
        from torch._dynamo.symbolic_convert import InstructionTranslator

        def backend(graph, inputs):
            if rank == 0:
                print("graph of", InstructionTranslator.current_tx().f_code.co_name, flush=True)
            return graph.forward

        torch.compile = functools.partial(torch.compile, backend=backend)


class NoCompiler:
    def install(self, rank):
        from torch._inductor import config

        config.cpp.cxx = ("/no/such/compiler",)


@dataclass
class WithCallback:
    callback: object

    def install(self, rank):
        wrap("tinyds.api:train", functools.partial(_with_callback, self.callback))


def _with_callback(callback, original, *args, **kwargs):
    return original(*args, **kwargs, callbacks=[callback])
