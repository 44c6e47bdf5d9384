"""Looks inside the ranks of a real run. Each probe is passed among a job's faults, and prints what it finds."""

import importlib
import json
import os
import re

import torch

from support.faults import wrap


def report(label, value):
    os.write(1, f"probe {label}: {json.dumps(value)}\n".encode())


def reported(job, label):
    return [json.loads(text) for text in re.findall(rf"probe {label}: (.*)", job.output)]


def stored_elements(tensors):
    """How many fp32 elements the distinct storages behind the tensors hold."""
    return (
        sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())
        // 4
    )


class Holdings:
    """What each rank stores after a step."""

    def __init__(self, step=2):
        self.step = step

    def install(self, rank):
        def step(original, engine, number, *args):
            result = original(engine, number, *args)
            parameters = list(engine.module.parameters())
            weights = [p.to_local() if hasattr(p, "to_local") else p for p in parameters]  # FSDP2's shards
            weights += [p.ds_tensor for p in parameters if hasattr(p, "ds_tensor")]  # ZeRO-3's
            moments = [moment for each in engine.optimizer.moments.values() for moment in each.values()]
            masters = [piece.weight for piece in engine.sharding.pieces.values()]
            if number == self.step:
                held = {"weights": weights, "masters": masters, "moments": moments}
                report("holdings", {name: stored_elements(tensors) for name, tensors in held.items()})
            return result

        wrap("tinyds.engines.base:Engine.train_step", step)


class MlpPasses:
    """How often a Llama's MLPs start to run in each training step."""

    def install(self, rank):
        passes = []

        def forward(original, *args):
            passes.append(1)
            return original(*args)

        def step(original, *args):
            passes.clear()
            result = original(*args)
            report("mlp passes", len(passes))
            return result

        wrap("transformers.models.llama.modeling_llama:LlamaMLP.forward", forward)
        wrap("tinyds.engines.base:Engine.train_step", step)


class MovesWeights:
    """Gives the master weights new storage before the first step, as another release of a library might."""

    def install(self, rank):
        def step(original, engine, *args):
            if hasattr(engine.module, "zero_optimization_stage"):
                zero = engine.module.optimizer
                tensors = getattr(zero, "single_partition_of_fp32_groups", None) or zero.fp32_partitioned_groups_flat
            else:
                tensors = [getattr(parameter, "_local_tensor", parameter) for parameter in engine.module.parameters()]
            for tensor in tensors:
                tensor.data = tensor.data.clone()
            return original(engine, *args)

        wrap("tinyds.engines.base:Engine.train_step", step)


class WeightCasts:
    """Counts the casts of fp32 matrices among the operations of the pretend GPU."""

    def install(self, rank):
        from support.pretend_cuda import operations

        def dispatch(original, mode, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
                operations["cast of a matrix"] += args[0].ndim == 2
            return original(mode, function, types, args, kwargs)

        wrap("support.pretend_cuda:_Rules.__torch_dispatch__", dispatch)


class RunsOutOfMemory:
    """A Llama's training pass fails on one rank, when it is given more sequences than `most`."""

    def __init__(self, most, rank):
        self.most, self.rank = most, rank

    def install(self, rank):
        def forward(original, mlp, hidden):
            if mlp.training and len(hidden) > self.most:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return original(mlp, hidden)

        if rank == self.rank:
            wrap("transformers.models.llama.modeling_llama:LlamaMLP.forward", forward)


class Sets:
    """Changes a module's constant, so that a tiny model takes the path of a large one."""

    def __init__(self, module, name, value):
        self.module, self.name, self.value = module, name, value

    def install(self, rank):
        module = importlib.import_module(self.module)
        assert hasattr(module, self.name)
        setattr(module, self.name, self.value)


class Activations:
    """The bytes that a training step keeps for its backward passes, and the largest mask that it gives SDPA."""

    def install(self, rank):
        mask_sizes = [0]

        def attention(original, *args, attn_mask=None, **options):
            mask_sizes.append(0 if attn_mask is None else attn_mask.numel())
            return original(*args, attn_mask=attn_mask, **options)

        def step(original, engine, *args):
            kept = []
            mask_sizes[1:] = []
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x):
                result = original(engine, *args)
            weights = list(engine.module.parameters())
            elements = stored_elements(kept + weights) - stored_elements(weights)
            report("activations", {"bytes": 4 * elements, "largest_mask": max(mask_sizes)})
            return result

        wrap("torch.nn.functional:scaled_dot_product_attention", attention)
        wrap("tinyds.engines.base:Engine.train_step", step)


class GroupTimeouts:
    """The timeout of each of rank 0's process groups after a step, in minutes."""

    def install(self, rank):
        def step(original, *args):
            result = original(*args)
            groups = torch.distributed.distributed_c10d._world.pg_map
            timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]
            report("timeouts", [timeout.total_seconds() / 60 for timeout in timeouts])
            return result

        if rank == 0:
            wrap("tinyds.engines.base:Engine.train_step", step)


class Recipients:
    """The ranks to which each rank sends anything in an all-to-all, as Muon and saves do."""

    def install(self, rank):
        def all_to_all(original, received, sent, received_sizes, sent_sizes, **options):
            report("recipients", [[rank, other] for other, size in enumerate(sent_sizes) if size])
            return original(received, sent, received_sizes, sent_sizes, **options)

        wrap("torch.distributed:all_to_all_single", all_to_all)


class SdpaCalls:
    """Each kind of call of SDPA: whether it trains, whether it has a mask, and whether it may use cuDNN."""

    def install(self, rank):
        def attention(original, query, key, value, attn_mask=None, **options):
            kind = [torch.is_grad_enabled(), attn_mask is not None, torch.backends.cuda.cudnn_sdp_enabled()]
            if query.is_cuda:
                report("sdpa", kind)
            return original(query, key, value, attn_mask, **options)

        wrap("torch.nn.functional:scaled_dot_product_attention", attention)
