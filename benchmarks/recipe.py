"""How much sooner `--config fast` reaches the validation loss of a tuned GPT-2 with AdamW."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
GROWTH = 1.15


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks recipe", description=__doc__)
    parser.add_argument("sources", nargs="*", help="anything that prep takes (default: the built-in corpus)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-tokens", type=int, default=80_000, help="the shortest run of fast that is tried")
    args = parser.parse_args(arguments)
    gains = []
    with workspace(*args.sources) as scratch:
        for seed in range(args.seeds):
            target, slow = trained(scratch, BASELINE | {"training.seed": seed})
            # The schedule decays towards a known end, so each length is a run of its own.
            tokens = args.first_tokens
            while True:
                loss, quick = trained(scratch, {"training.seed": seed, "training.max_tokens": tokens}, "fast")
                if loss <= target or quick > slow:
                    break
                tokens = round(tokens * GROWTH)
            say(
                f"seed {seed}: baseline {target:.3f} in {slow:.1f} s; "
                f"fast {loss:.3f} in {quick:.1f} s, on {tokens:,} tokens"
            )
            gains.append(slow / quick if loss <= target else 0)
    say(f"times sooner: {spread(gains, '.1f')}")


def trained(scratch: Path, settings: dict[str, Any], *config: str) -> tuple[float, float]:
    """The final validation loss, and the seconds of training, compilation included."""
    common = {"eval_steps": 0, "save_steps": 0, "sample_prompts": [], "output_dir": str(scratch / "run")}
    with quiet():
        data = {"path": str(scratch / "data"), "seq_len": 256}
        results = tinyds.train({"data": data, "training": common} | settings, config=config).results
    shutil.rmtree(scratch / "run")
    return results["eval"]["loss"], results["train"]["train_seconds"]
