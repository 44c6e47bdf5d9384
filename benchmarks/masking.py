"""A training step with document masks or a sliding window, beside one with plain causal attention."""

import argparse
from collections.abc import Sequence

from benchmarks.contest import ON_GPU, Contestant, median_seconds, speed_ups, spread, take_turns, workspace
from benchmarks.trainers import PRECISION, STEPS_PER_TURN, with_tinyds
from tinyds.core.console import say, show_table
from tinyds.data.packed import PackedFolder

SEQ_LEN, WINDOW = 2048, 256
BATCH = 16 if ON_GPU else 2
MISTRAL = {  # a Llama that can have a window
    "model_type": "mistral",
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "sliding_window": None,
}
VARIANTS = {
    "plain causal": {},
    "documents masked": {"data.mask_documents": True},
    f"window of {WINDOW}": {"model.sliding_window": WINDOW},
}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks masking", description=__doc__)
    parser.add_argument("sources", nargs="*", help="anything that prep takes (default: the built-in corpus)")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(arguments)
    with workspace(*args.sources) as scratch:
        split = PackedFolder(scratch / "data").manifest.splits["train"]
        say(f"{PRECISION}, {BATCH} x {SEQ_LEN:,} tokens, documents of {split.tokens // split.documents:,} on average")
        training = {"per_device_train_batch_size": BATCH, "max_steps": 1000, "precision": PRECISION, "eval_steps": 0}
        common = {"model": MISTRAL, "data.path": str(scratch / "data"), "data.seq_len": SEQ_LEN, "training": training}
        results = take_turns(
            [Contestant(with_tinyds, common | changes) for changes in VARIANTS.values()], 2, args.rounds
        )
    tokens = STEPS_PER_TURN * BATCH * SEQ_LEN
    rows = [
        [name, f"{tokens / median_seconds(turns):,.0f}", spread(speed_ups(turns, results[0]))]
        for name, turns in zip(VARIANTS, results, strict=True)
    ]
    show_table(("attention", "tokens/s", "against plain causal"), rows)
