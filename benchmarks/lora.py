"""LoRA on conversations, beside trl's SFTTrainer with peft: scored tokens a second, memory, and a checkpoint's size."""

import argparse
import json
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

import tinyds
from benchmarks.chat import docstring_conversations
from benchmarks.contest import ON_GPU, Clock, Contestant, Turn, quiet, take_turns
from benchmarks.trainers import PRECISION, SEED
from tinyds.core.console import say, show_table
from tinyds.engines.base import Engine
from tinyds.runtime.hardware import DTYPES

RANK, LEARNING_RATE, WARMUP = 8, 1e-3, 1
STEPS_PER_TURN = 20 if ON_GPU else 2
TRL_ARGUMENTS: dict[str, Any] = {  # of every run of trl
    "max_steps": 1000,
    "bf16": PRECISION == "bf16",
    "fp16": PRECISION == "fp16",
    "use_cpu": not ON_GPU,
    "seed": SEED,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
_FASTEST = {"gradient_checkpointing": False, "model_init_kwargs": {"dtype": DTYPES[PRECISION]}}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "trl's defaults": {},
    **{
        f"trl, packed in {length:,}": _FASTEST
        | {"packing": True, "max_length": length, "per_device_train_batch_size": 1024 // length}
        for length in (256, 1024)
    },
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks lora", description=__doc__)
    parser.add_argument("source", nargs="?", help="JSON lines of instruction, input and output (default: docstrings)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(arguments)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    rows = read_exchanges(Path(args.source)) if args.source else docstring_conversations()
    with tempfile.TemporaryDirectory(prefix="tinyds-bench-") as folder:
        scratch = Path(folder)
        with quiet():
            tinyds.prep(rows, out=scratch / "data", chat=True, tokenizer=args.model)
        contestants = [Contestant(with_trl, scratch, args.model, rows, each) for each in TRL_SETTINGS.values()]
        ours, *theirs = take_turns([Contestant(with_tinyds, scratch, args.model), *contestants], WARMUP, args.rounds)
        small, full = (_checkpoint_bytes(scratch, args.model, rank) for rank in (RANK, None))

    table = [
        (name, f"{_rate(turns):,.0f}", f"{turns[-1].peak_bytes / 1e6:,.0f}", f"{_rate(ours) / _rate(turns):.2f}")
        for name, turns in zip((*TRL_SETTINGS, "tinyds"), (*theirs, ours), strict=True)
    ]
    show_table((PRECISION, "scored tokens/s", "peak MB", "tinyds is this much faster"), table)
    say(f"a checkpoint is {small / 1e6:,.1f} MB, {small / full:.1%} of the {full / 1e6:,.0f} MB of full tuning")


def read_exchanges(path: Path) -> list[dict[str, str]]:
    records = map(json.loads, path.read_text("utf-8").splitlines())
    return [
        {"prompt": f"{each['instruction']}\n\n{each.get('input', '')}".strip(), "completion": each["output"]}
        for each in records
    ]


def _rate(turns: Sequence[Turn]) -> float:
    return sum(turn.result[0] for turn in turns) / sum(turn.seconds for turn in turns)


def _settings(scratch: Path, model: str, rank: int | None, steps: int) -> dict[str, Any]:
    training = {"learning_rate": LEARNING_RATE, "precision": PRECISION, "seed": SEED, "global_batch_size": 1}
    training |= {"max_steps": steps, "eval_steps": 0, "eval_on_start": False, "save_steps": 0}
    training |= {"output_dir": str(scratch / f"run-{rank}-{steps}")}
    return {"model.pretrained": model, "lora.rank": rank, "data.path": str(scratch / "data"), "training": training}


def _checkpoint_bytes(scratch: Path, model: str, rank: int | None) -> int:
    with quiet():
        paused = tinyds.train(_settings(scratch, model, rank, steps=2) | {"training.stop_at_step": 1})
    return sum(path.stat().st_size for path in paused.model.iterdir())


def with_tinyds(clock: Clock, scratch: Path, model: str) -> None:
    """Time the whole loop of `tinyds train`."""
    train_step, scored = Engine.train_step, []

    def step_and_pause(engine: Engine, step: int, batch: Any, *others: Any) -> Any:
        result = train_step(engine, step, batch, *others)
        scored.append(batch.divisor)
        if step % STEPS_PER_TURN == 0:
            clock.end_turn(sum(scored[-STEPS_PER_TURN:]))
        return result

    with mock.patch.object(Engine, "train_step", step_and_pause), mock.patch("tinyds.core.console.warn"):
        tinyds.train(_settings(scratch, model, RANK, steps=1000))


def with_trl(clock: Clock, scratch: Path, model: str, rows: list[dict[str, str]], changes: dict[str, Any]) -> None:
    import datasets
    import peft
    import trl

    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    scored = []

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: dict[str, Any], *others: Any) -> Any:
            scored.append(int((inputs["labels"][:, 1:] != -100).sum()))
            return super().training_step(model, inputs, *others)

    class Pause(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if len(scored) % STEPS_PER_TURN == 0:
                clock.end_turn(sum(scored[-STEPS_PER_TURN:]))

    turns = {"prompt": "user", "completion": "assistant"}
    dataset = [{key: [{"role": role, "content": row[key]}] for key, role in turns.items()} for row in rows]
    arguments = trl.SFTConfig(
        tempfile.mkdtemp(dir=scratch),
        learning_rate=LEARNING_RATE,
        **TRL_ARGUMENTS,
        dataloader_pin_memory=ON_GPU,
        **changes,
    )
    lora = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    Counting(
        model, arguments, train_dataset=datasets.Dataset.from_list(dataset), peft_config=lora, callbacks=[Pause()]
    ).train()
