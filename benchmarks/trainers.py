"""The same GPT-2, from the same weights, on the same batches: under tinyds, a plain loop, and Trainer."""

import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import tinyds
from benchmarks import plain_loop
from benchmarks.contest import DEVICE, ON_GPU, Clock
from tinyds.core.files import bundled
from tinyds.runtime.hardware import choose_precision, native_precision
from tinyds.runtime.launcher import Launch
from tinyds.trainer.meter import Meter

SEQ_LEN, LEARNING_RATE, SEED = 1024, 6e-4, 0
STEPS_PER_TURN = 10 if ON_GPU else 1
PRECISION = choose_precision(os.environ.get("PRECISION") or "auto", native_precision(DEVICE))
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    vocabulary: int
    batch: int

    def __str__(self) -> str:
        return f"{self.width} x {self.layers}, vocabulary {self.vocabulary:,}, batch {self.batch}"

    def save_model(self, scratch: Path) -> Any:
        sizes = {"n_embd": self.width, "n_layer": self.layers, "n_head": self.heads, "vocab_size": self.vocabulary}
        config = transformers.GPT2Config(activation_function="gelu", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **sizes)
        torch.manual_seed(SEED)
        model = transformers.GPT2LMHeadModel(config)
        model.save_pretrained(scratch / "model")
        return model


def batches(scratch: Path, size: int) -> Iterator[torch.Tensor]:
    return plain_loop.batches(scratch / "data", size, SEQ_LEN, SEED)


def settings(scratch: Path, batch: int, ranks: int = 1, **training: Any) -> dict[str, Any]:
    constants = {"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "weight_decay": 0, "seed": SEED}
    constants["precision"] = PRECISION
    sizes = {"global_batch_size": batch, "per_device_train_batch_size": batch // ranks, "max_steps": 1000}
    output = {"eval_steps": 0, "eval_on_start": False, "save_steps": 0, "output_dir": str(scratch / "run")}
    return {
        "model.pretrained": str(scratch / "model"),
        "training.allow": ["unchecked-tokenizer"],  # the weights are random, and have no tokenizer
        "data.path": str(scratch / "data"),
        "training": constants | sizes | output | training,
    }


def with_tinyds(clock: Clock, chosen: dict[str, Any], ds_config: str | None = None) -> None:
    """Time the whole loop of `tinyds train`, its logging included. Each contestant gets a run folder of its own."""
    run = Path(chosen["data.path"]).with_name(f"run-{os.environ.get('MASTER_PORT', os.getpid())}")
    record = Meter.record

    def record_and_pause(meter: Meter, result: Any) -> None:
        record(meter, result)
        if meter.step % STEPS_PER_TURN == 0:
            clock.end_turn(result.reading.loss)

    with mock.patch.object(Meter, "record", record_and_pause), mock.patch("tinyds.core.console.warn"):
        tinyds.train(chosen | {"training.output_dir": str(run)}, ds_config=ds_config)


def with_a_plain_loop(clock: Clock, scratch: Path, batch: int, mode: str) -> None:
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    model = transformers.GPT2LMHeadModel.from_pretrained(scratch / "model")
    loop = plain_loop.PlainLoop(model, DEVICE, PRECISION, mode, LEARNING_RATE, padded=ON_GPU)
    for step, windows in enumerate(batches(scratch, batch), 1):
        loss = loop.step([windows])
        if step % STEPS_PER_TURN == 0:
            clock.end_turn(loss.item())


def with_trainer(clock: Clock, scratch: Path, batch: int) -> None:
    """Under the same ds_config, with the same share of the cores."""
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # DeepSpeed builds an op with ninja
    launch = Launch.from_environment()
    torch.set_num_threads(launch.thread_share() or torch.get_num_threads())
    windows = torch.cat(list(itertools.islice(batches(scratch, batch), 100)))

    class Timed(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
            assert self.is_deepspeed_enabled and self.args.world_size == launch.size
            targets = inputs["labels"]
            self.loss = model(inputs["input_ids"], labels=targets, shift_labels=targets, use_cache=False).loss
            return self.loss

        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(windows)

    class Pause(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            for buffer in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{os.environ['MASTER_PORT']}_*"):
                buffer.unlink(missing_ok=True)  # mapped by now, and DeepSpeed would leave it behind
            clock.end_turn(trainer.loss.item())

    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir=scratch),
        deepspeed=str(bundled("ds_configs") / "z2.json"),
        per_device_train_batch_size=batch // launch.size,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        optim="adamw_torch_fused",
        bf16=PRECISION == "bf16",
        use_cpu=not ON_GPU,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=ON_GPU,
    )
    model = transformers.GPT2LMHeadModel.from_pretrained(scratch / "model")
    rows = [{"input_ids": window[:-1], "labels": window[1:]} for window in windows]
    trainer = Timed(model, arguments, train_dataset=rows, callbacks=[Pause()])
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
