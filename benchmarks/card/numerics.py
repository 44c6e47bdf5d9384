"""One step's loss and gradients through the real engine, against stock transformers in fp32."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.card.stage import Context, Figures, require
from tinyds.config.resolve import load_config
from tinyds.data.loader import Batcher, StepBatch
from tinyds.engines.base import Readout
from tinyds.kernels import loss_cpu, loss_cuda
from tinyds.planning.make import make_plan
from tinyds.planning.plan import Plan
from tinyds.runtime.distributed import World, joined
from tinyds.runtime.hardware import Machine, fast_matrix_products
from tinyds.trainer import setup, summary

# By the width of a head: a preset, and what cuts it to two blocks of its real width, or of one head on a CPU.
_MODELS = {
    64: ("gpt2-124m", {"n_layer": 2, "n_embd": 768, "n_head": 12}, {"n_embd": 64, "n_head": 1}),
    128: ("fast", {"depth": 12, "num_hidden_layers": 2}, {"hidden_size": 128, "num_attention_heads": 1}),
}
_PATHS = {
    "causal": {},
    "FlexAttention": {"data.mask_documents": True},
    "fallback": {"data.mask_documents": True, "training.torch_compile": False},
}
# The largest relative error of the loss, and of any parameter's gradient. A wrong mask gives errors near 1.
_TOLERANCES = {"fp32": (1e-5, 1e-3), "fp16": (1e-3, 4e-2), "bf16": (1e-3, 6e-2)}
_LOSS_CHUNKS = 2.4  # several, of which the last is not full
# How each attention kernel shows in a profile. Without max-autotune, Inductor has templates only for FlexAttention.
_KERNELS = {
    "_scaled_dot_product_cudnn": "SDPA's cuDNN kernel",
    "_scaled_dot_product_flash": "SDPA's flash kernel",
    "_scaled_dot_product_efficient": "SDPA's memory-efficient kernel",
    "_scaled_dot_product_attention_math": "SDPA's math kernel",
    "triton_tem_": "FlexAttention",
    "_CausalAttention": "matrix products in bands",
}


def against_stock(context: Context, head_width: int, path: str) -> Iterator[Figures]:
    with joined(patience_minutes=None) as world:
        plan = _plan(context, world.device, head_width, path)
        announced = summary.attention_kernel(plan, world.device)
        yield {"precision": plan.training.precision, "compiled": plan.training.torch_compile, "announced": announced}

        torch.manual_seed(0)
        stock = AutoModelForCausalLM.from_config(copy.deepcopy(plan.model.config), attn_implementation="eager")
        windows_BT, documents = _random_text(plan)
        with fast_matrix_products(world.device, tf32=False):
            loss, gradients, kernels = _step_of_tinyds(plan, world, stock, windows_BT)
            stock_loss = _backward_of_stock(stock.to(world.device), documents)

    errors = {name: _relative_error(gradients[name], each.grad) for name, each in stock.named_parameters()}
    worst = max(errors, key=errors.__getitem__)
    loss_error = abs(loss / stock_loss - 1)
    ran = " and ".join(kernels) + (f" ({announced})" if "FlexAttention " in announced else "")
    yield {
        "attention": kernels,
        "tokens": plan.tokens_per_step,
        "loss": loss,
        "loss_error": loss_error,
        "gradient_error": errors[worst],
        "summary": f"{ran}; the loss is off by {loss_error:.0e}, a gradient by {errors[worst]:.0e}",
    }
    for_the_loss, for_a_gradient = _TOLERANCES[plan.training.precision]
    require(loss_error < for_the_loss, f"the loss is {loss}, where stock transformers gives {stock_loss}")
    require(errors[worst] < for_a_gradient, f"the gradient of {worst} is off by {errors[worst]:.1%}")
    _check_the_kernel(path, kernels, announced, world.device, plan.training.torch_compile)


def _plan(context: Context, device: torch.device, head_width: int, path: str) -> Plan:
    on_gpu = device.type == "cuda"
    preset, model, smaller = _MODELS[head_width]
    chosen = {"model": model | {"vocab_size": 50_257}, "training.max_grad_norm": 0, **_PATHS[path]}
    if not on_gpu:
        chosen |= {"model": model | smaller | {"vocab_size": 8_209}, "data.seq_len": 256}

    def with_sequences(count: int) -> Plan:
        batch = {"training.global_batch_size": count, "training.per_device_train_batch_size": count}
        config = load_config([preset], None, context.settings("numerics", chosen | batch | {"training.max_steps": 1}))
        return make_plan(config, Machine.of(device, ranks=1, ranks_per_node=1))

    plan = with_sequences(1)
    chunk = loss_cuda.chunk_tokens(plan.model.config.vocab_size, on_gpu) if on_gpu else loss_cpu.CHUNK_TOKENS
    return with_sequences(math.ceil(_LOSS_CHUNKS * chunk / plan.data.seq_len))


def _random_text(plan: Plan) -> tuple[np.ndarray, list[np.ndarray]]:
    """Windows of tokens, and the same cut into the parts that must not see each other, each with its last target."""
    draw, seq_len, eos = np.random.default_rng(0), plan.data.seq_len, plan.data.mask_after
    first_ordinary_id = len(plan.data.tokenizer)
    windows_BT = draw.integers(first_ordinary_id, plan.model.config.vocab_size, (plan.batch.size, seq_len + 1))
    documents = []
    for row, window_T in enumerate(windows_BT):
        starts = []
        if eos is not None:  # from one document in the first row to many short ones in the last
            starts = sorted(set(draw.integers(1, seq_len, row**2).tolist()))
            window_T[[start - 1 for start in starts]] = eos
        documents += [window_T[start : end + 1] for start, end in itertools.pairwise([0, *starts, seq_len])]
    return windows_BT, documents


def _step_of_tinyds(
    plan: Plan, world: World, stock: Any, windows_BT: np.ndarray
) -> tuple[float, dict[str, Tensor], list[str]]:
    """The loss, the gradients and the attention kernels of a step from the stock model's weights."""
    engine = setup.build_engine(plan, world)
    engine.restore((name, None, weight) for name, weight in stock.named_parameters())
    batcher = Batcher(plan.batch.size, plan.data.seq_len, plan.data.mask_after, world.device)
    batch = StepBatch([batcher.collate(list(windows_BT)).to(world.device)], plan.tokens_per_step)
    with mock.patch.object(engine.optimizer, "update") as update:  # so the weights stay as they are
        engine.train_step(1, batch, 0.0, Readout())  # which compiles, and tries kernels that it may not use
        with torch.profiler.profile() as profile:
            reading = engine.train_step(2, batch, 0.0, Readout()).reading
    require(reading.grad_norm is not None, "the gradient is not finite")
    kernels = {label for event in profile.events() for mark, label in _KERNELS.items() if mark in event.name}
    gradients, _ = update.call_args.args
    return reading.loss, gradients, sorted(kernels)


def _backward_of_stock(model: Any, documents: Sequence[np.ndarray]) -> float:
    """Run each document alone, and leave the gradient of the mean loss on the model."""
    tokens, mean = sum(len(document) - 1 for document in documents), 0.0
    for document in documents:
        ids = torch.from_numpy(document).to(model.device)
        logits = model(ids[None, :-1], use_cache=False).logits[0]
        loss = F.cross_entropy(logits, ids[1:], reduction="sum") / tokens
        loss.backward()
        mean += loss.item()
    return mean


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    error = (actual.flatten() - expected.flatten()).double().norm() / expected.double().norm()
    return error.nan_to_num(math.inf).item()


def _check_the_kernel(path: str, kernels: list[str], announced: str, device: torch.device, compiled: bool) -> None:
    ran = f"{' and '.join(kernels) or 'no known kernel'} ran, and the start-up summary says: {announced}"
    suits_flex = compiled and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if path == "causal":
        require(len(kernels) == 1 and kernels[0] in announced, ran)
    elif path == "FlexAttention" and suits_flex:
        require(kernels == ["FlexAttention"], ran)
    else:
        require(bool(kernels) and not {"FlexAttention", "SDPA's cuDNN kernel"} & set(kernels), ran)
