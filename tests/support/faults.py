"""Things that go wrong, at an exact point in a real run."""

import errno
import functools
import importlib
import itertools
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

STEP = "tinyds.engine.base:Engine.train_step"


@dataclass
class Fault:
    """Passes the result of the given calls of `target` through `effect`, on one rank or (None) on all."""

    target: str
    calls: object
    effect: Callable
    rank: int | None = 0

    def install(self, rank):
        if self.rank not in (rank, None):
            return
        module, _, path = self.target.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        original, numbers = getattr(owner, name), itertools.count(1)

        def faulty(*args, **kwargs):
            result = original(*args, **kwargs)
            return self.effect(result) if next(numbers) in self.calls else result

        setattr(owner, name, faulty)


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


def poisoned_losses(*calls, rank=0, effect=not_a_number):
    return Fault("tinyds.model.objective:fused_loss", calls, effect, rank)


class FileSizeLimit:
    """The kernel itself refuses the writes, as on a full disk."""

    def install(self, rank):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))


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
