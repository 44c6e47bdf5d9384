"""DPO beside trl's DPOTrainer, on the same pairs in the same steps: pairs a second, memory, and the losses."""

import argparse
import itertools
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import tinyds
from benchmarks.chat import LLAMA, docstring_conversations
from benchmarks.contest import ON_GPU, Clock, Contestant, Turn, quiet, speed_ups, spread, take_turns
from benchmarks.lora import RANK, TRL_ARGUMENTS, read_exchanges
from benchmarks.trainers import PRECISION, SEED
from tinyds.core.console import say, show_table
from tinyds.data.order import SampleOrder
from tinyds.data.packed import PackedFolder
from tinyds.engines.base import Engine
from tinyds.tokenization.chat import marks

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE, LEARNING_RATE, WARMUP = 1024, 1e-5, 1
STEPS_PER_TURN = 20 if ON_GPU else 2
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "trl's defaults": {},
    "trl, no recomputing": {"gradient_checkpointing": False},
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks dpo", description=__doc__)
    parser.add_argument("source", nargs="?", help="JSON lines of instruction, input and output (default: docstrings)")
    parser.add_argument("--model", help=f"such as {CHAT_MODEL} (default: a small Llama with that one's tokenizer)")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--blocks", type=int, default=1, help="in a step. One holds about as many pairs as trl's batch")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(arguments)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    rows = read_exchanges(Path(args.source)) if args.source else docstring_conversations()
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f"Well. {following['completion']}"}
        for row, following in itertools.pairwise(rows)
    ]
    with tempfile.TemporaryDirectory(prefix="tinyds-bench-") as folder:
        scratch = Path(folder)
        model = args.model or _small_llama(scratch / "model")
        with quiet():
            flags = {"preferences": True, "chat": True, "block_size": BLOCK_SIZE, "allow": "much-skipped"}
            tinyds.prep(pairs, out=scratch / "data", tokenizer=model, **flags)
        job = (scratch, model, args.blocks, args.lora)
        contestants = [
            Contestant(with_tinyds, *job),
            *(Contestant(with_trl, *job, each) for each in TRL_SETTINGS.values()),
        ]
        ours, *theirs = take_turns(contestants, WARMUP, args.rounds)
        steps = itertools.islice(
            _steps(scratch, args.blocks), WARMUP * STEPS_PER_TURN, (WARMUP + args.rounds) * STEPS_PER_TURN
        )
        n_pairs = sum(map(len, steps))

    def row(name: str, turns: Sequence[Turn]) -> tuple[str, ...]:
        gap = max(abs(one.result[0] - other.result[0]) for one, other in zip(ours, turns, strict=True))
        rate, peak = n_pairs / sum(turn.seconds for turn in turns), turns[-1].peak_bytes
        figures = (f"{rate:,.2f}", f"{peak / 1e6:,.0f}")
        if turns is ours:
            return name, *figures, "", "", ""
        return name, *figures, spread(speed_ups(ours, turns)), f"{ours[-1].peak_bytes / peak:.2f}", f"{gap:.1e}"

    say(f"{n_pairs / args.rounds / STEPS_PER_TURN:.1f} pairs a step; the last loss is {ours[-1].result[0]:.4f}")
    header = (PRECISION, "pairs/s", "peak MB", "tinyds: times as fast", "share of the memory", "losses differ by")
    show_table(header, itertools.starmap(row, zip((*TRL_SETTINGS, "tinyds"), (*theirs, ours), strict=True)))


def _small_llama(folder: Path) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    torch.manual_seed(SEED)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **LLAMA)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def with_tinyds(clock: Clock, scratch: Path, model: str, blocks: int, lora: bool) -> None:
    """Time the whole loop of `tinyds train`."""
    train_step = Engine.train_step

    def step_and_pause(engine: Engine, step: int, *others: Any) -> Any:
        result = train_step(engine, step, *others)
        if step % STEPS_PER_TURN == 0:
            clock.end_turn(result.reading.loss)
        return result

    training = {"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "warmup_steps": 0, "adam_beta2": 0.999}
    training |= {"precision": PRECISION, "seed": SEED, "global_batch_size": blocks, "max_steps": 1000}
    training |= {"eval_steps": 0, "eval_on_start": False, "save_steps": 0, "output_dir": str(scratch / "run")}
    settings = {"model.pretrained": model, "lora.rank": RANK if lora else None, "data.path": str(scratch / "data")}
    with mock.patch.object(Engine, "train_step", step_and_pause), mock.patch("tinyds.core.console.warn"):
        tinyds.train(settings | {"training": training}, config="dpo")


def _steps(scratch: Path, blocks: int) -> Iterator[list[dict[str, list[int]]]]:
    """The pairs of each of tinyds's steps, as trl's collator takes them."""
    stream = PackedFolder(scratch / "data").stream("train")
    order = SampleOrder([stream.samples(BLOCK_SIZE)], [1], SEED)
    for first in itertools.count(0, blocks):
        starts = (order[number][1] * BLOCK_SIZE for number in range(first, first + blocks))
        sides = [side for start in starts for side in marks.conversations_in(stream.read(start, start + BLOCK_SIZE))]
        yield list(map(_example, sides[::2], sides[1::2]))


def _example(chosen: np.ndarray, rejected: np.ndarray) -> dict[str, list[int]]:
    is_given = marks.has(marks.UNSCORED, chosen)
    return {
        "prompt_ids": marks.ids_of(chosen[: is_given.argmin()]).tolist(),
        "chosen_ids": chosen[~is_given].tolist(),
        "rejected_ids": rejected[~marks.has(marks.UNSCORED, rejected)].tolist(),
    }


def with_trl(clock: Clock, scratch: Path, model: str, blocks: int, lora: bool, changes: dict[str, Any]) -> None:
    import datasets
    import peft
    import trl

    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    losses = []

    class OnTheSameSteps(trl.DPOTrainer):
        def get_train_dataloader(self) -> Any:
            steps = list(itertools.islice(_steps(scratch, blocks), 50 * STEPS_PER_TURN))
            return torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=self.data_collator)  # type: ignore[arg-type]

        def training_step(self, *arguments: Any) -> Any:
            losses.append(super().training_step(*arguments))
            return losses[-1]

    class Pause(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if len(losses) % STEPS_PER_TURN == 0:
                clock.end_turn(losses[-1].item())

    arguments = trl.DPOConfig(
        tempfile.mkdtemp(dir=scratch),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        **TRL_ARGUMENTS,
        **changes,
    )
    unused = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    adapters = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    OnTheSameSteps(model, args=arguments, train_dataset=unused, peft_config=adapters, callbacks=[Pause()]).train()
