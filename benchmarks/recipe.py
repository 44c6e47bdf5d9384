"""How much sooner the presets `fast` and `speedrun` reach the validation loss of a tuned GPT-2 with AdamW."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tinyds
from benchmarks.contest import quiet, spread, workspace
from tinyds.core.console import say

BASELINE_TOKENS = 800_000
BASELINE = {
    "model": {"model_type": "gpt2", "n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 256, "activation": "gelu"},
    **dict.fromkeys(("model.attn_pdrop", "model.embd_pdrop", "model.resid_pdrop"), 0.0),
    "training.learning_rate": 4e-3,  # with the batch, the best of 12 settings on TinyStories
    "training.global_batch_size": 4,
    "training.max_tokens": BASELINE_TOKENS,
}
PRESETS = ("fast", "speedrun")
GROWTH = 1.15


class Run(NamedTuple):
    loss: float  # on the validation split, at the end
    seconds: float  # of training, compilation included
    tokens: int

    def __str__(self) -> str:
        return f"{self.loss:.3f} in {self.seconds:.1f} s, on {self.tokens:,} tokens"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks recipe", description=__doc__)
    parser.add_argument("sources", nargs="*", help="anything that prep takes (default: the built-in corpus)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-tokens", type=int, default=40_000, help="the shortest run of a preset that is tried")
    args = parser.parse_args(arguments)
    gains: dict[str, list[float]] = {preset: [] for preset in PRESETS}
    with workspace(*args.sources) as scratch:
        for seed in range(args.seeds):
            baseline = trained(scratch, BASELINE | {"training.seed": seed})
            say(f"seed {seed}: baseline {baseline}")
            for preset in PRESETS:
                run = first_to_match(baseline, scratch, preset, seed, args.first_tokens)
                say(f"seed {seed}: {preset} {run}")
                gains[preset].append(baseline.seconds / run.seconds if run.loss <= baseline.loss else 0)
    for preset in PRESETS:
        say(f"{preset}, times sooner: {spread(gains[preset], '.1f')}")


def first_to_match(baseline: Run, scratch: Path, preset: str, seed: int, tokens: int) -> Run:
    """Train for longer and longer. The schedule decays towards a known end, so each length is a run of its own."""
    while True:
        run = trained(scratch, {"training.seed": seed, "training.max_tokens": tokens}, preset)
        if run.loss <= baseline.loss or run.seconds > baseline.seconds:
            return run
        tokens = round(tokens * GROWTH)


def trained(scratch: Path, settings: dict[str, Any], *config: str) -> Run:
    common = {"eval_steps": 0, "save_steps": 0, "sample_prompts": [], "output_dir": str(scratch / "run")}
    with quiet():
        data = {"path": str(scratch / "data"), "seq_len": 256}
        results = tinyds.train({"data": data, "training": common} | settings, config=config).results
    shutil.rmtree(scratch / "run")
    return Run(results["eval"]["loss"], results["train"]["train_seconds"], settings["training.max_tokens"])
