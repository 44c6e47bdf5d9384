"""Five steps on one engine, with a pause and a resume, and then an evaluation, against a plain loop in fp32."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import tinyds
from benchmarks.card.stage import Context, Figures, require, require_compiled_on_a_gpu
from benchmarks.plain_loop import EAGER, PlainLoop, batches
from tinyds.config.resolve import load_config
from tinyds.runtime.device import choose_device
from tinyds.runtime.launcher import Launch

_STEPS, _PAUSE = 5, 2
_BATCH, _MICRO_BATCH = 8, 2
_LEARNING_RATE, _SEED = 2e-3, 0
_HEAD_WIDTH = 64  # so that attention takes the kernels that a real model's does
_TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 5e-3}  # for each step's loss, and the validation loss


def with_a_resume(context: Context, engine: str) -> Iterator[Figures]:
    launch = Launch.from_environment()
    on_gpu = choose_device(launch.local_rank, launch.local_size).type == "cuda"
    heads, seq_len = (4, 256) if on_gpu else (1, 32)
    start = context.scratch / f"{engine}-start-{launch.rank}"
    model = _saved_model(start, context.data, heads)
    chosen = {
        "model.pretrained": str(start),
        "data.seq_len": seq_len,
        "training.max_steps": _STEPS,
        "training.global_batch_size": _BATCH,
        "training.per_device_train_batch_size": _MICRO_BATCH,
        "training.learning_rate": _LEARNING_RATE,
        "training.lr_scheduler_type": "constant",
        "training.weight_decay": 0,
        "training.seed": _SEED,
        "training.tf32": False,
        "training.eval_steps": _STEPS,
        "training.sample_prompts": ["The"],
        "training.sample_tokens": 4,
    }
    ds_config = engine if engine.startswith("z") else None
    if not ds_config:
        chosen["training.engine"] = engine
    settings = context.settings(engine, chosen)
    tinyds.train(settings | {"training.stop_at_step": _PAUSE}, ds_config=ds_config)
    result = tinyds.train(settings, ds_config=ds_config)
    if launch.rank > 0:
        return

    run = Path(result.run)
    training = load_config([run / "config.yaml"]).settings.training
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses, validation_loss = [row.get("train/loss") for row in rows], rows[-1]["eval/loss"]
    yield {"ranks": launch.size, "precision": training.precision, "compiled": training.torch_compile, "losses": losses}
    require(result.steps_trained == _STEPS - _PAUSE, f"the resume trained {result.steps_trained} steps")
    require(None not in losses, "a step's gradient was not finite")

    loop = PlainLoop(model, torch.device("cpu"), "fp32", EAGER, _LEARNING_RATE, padded=False)
    windows = itertools.islice(batches(context.data, _BATCH, seq_len, _SEED), _STEPS)
    expected = [loop.step([batch]).item() for batch in windows]
    errors = [ours - plain for ours, plain in zip(losses, expected, strict=True)]
    errors.append(validation_loss - loop.validation_loss(context.data, seq_len))
    error = torch.tensor(errors).abs().max().item()  # which, unlike Python's max, keeps a NaN
    yield {
        "plain_losses": expected,
        "validation_loss": validation_loss,
        "loss_error": error,
        "summary": f"{launch.size} rank(s) in {training.precision}; a loss is off by {error:.0e} at most",
    }
    require(error < _TOLERANCES[training.precision], f"a loss differs from the plain loop's by {error:.2g}")
    require_compiled_on_a_gpu(context, on_gpu, training.torch_compile)


def _saved_model(folder: Path, data: Path, heads: int) -> LlamaForCausalLM:
    tokenizer, width = AutoTokenizer.from_pretrained(data / "tokenizer"), heads * _HEAD_WIDTH
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": heads}
    torch.manual_seed(_SEED)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
