"""Tiny runs, and what they leave behind."""

import hashlib
import json
import random
import re
from pathlib import Path

from support.jobs import Job

ENGINES = {
    "single": ["training.engine=single"],
    "ddp": ["training.engine=ddp"],
    "fsdp": ["training.engine=fsdp"],
    **{name: ["--ds_config", name] for name in ("z1", "z2", "z3", "z2_offload", "z3_offload")},
}
# Widths that two and three ranks do not both divide, so that shards are uneven.
TINY_MODEL = {
    "model.hidden_size": 20,
    "model.intermediate_size": 35,
    "model.num_hidden_layers": 2,
    "model.num_attention_heads": 2,
    "model.tie_word_embeddings": True,
}
TINY_TRAINING = {
    "training.max_steps": 8,
    "training.global_batch_size": 12,
    "training.per_device_train_batch_size": 2,
    "training.learning_rate": 0.01,
    "training.warmup_steps": 2,
    "training.max_grad_norm": 0.5,
    "training.precision": "fp32",
    "training.logging_steps": 1,
    "training.eval_steps": 4,
    "training.save_steps": 2,
    "training.save_total_limit": None,
    "training.sample_tokens": 3,
}


def stories(count, seed):
    draw = random.Random(seed)
    who, does = ["the cat", "a dog", "my aunt", "the old fox", "Zoë"], ["found", "lost", "painted", "wanted", "hid"]
    what = ["a red ball", "two boats", "the moon", "some bread", "an empty jar"]

    def sentence():
        return f"{draw.choice(who)} {draw.choice(does)} {draw.choice(what)}."

    return [" ".join(sentence() for _ in range(draw.randint(1, 6))) for _ in range(count)]


def write_jsonl(path, documents):
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    return path


def settings(data, out, model=TINY_MODEL, **training):
    """A setting given as ... is left out."""
    chosen = {**model, **TINY_TRAINING, "data.path": data, "training.output_dir": out}
    chosen |= {key if "." in key else f"training.{key}": value for key, value in training.items()}
    return {key: str(value) if isinstance(value, Path) else value for key, value in chosen.items() if value is not ...}


def words(chosen):
    def typed(value):
        """In YAML, where a number may be a key."""
        return value if isinstance(value, str) else re.sub(r'"(\d+)":', r"\1:", json.dumps(value))

    return [f"{key}={typed(value)}" for key, value in chosen.items()]


def start(data, out, engine="single", ranks=None, faults=(), extra=(), **changes):
    ranks = ranks or (1 if engine == "single" else 2)
    arguments = [*ENGINES.get(engine, ["--ds_config", engine]), *extra, *words(settings(data, out, **changes))]
    return Job("train", *arguments, ranks=ranks, faults=faults)


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def curve(run, tag="train/loss"):
    return [row[tag] for row in rows(run) if tag in row]


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-" + "[0-9]" * 8))


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:08}"


def edit_state(checkpoint, edit):
    """Replace a checkpoint's trainer state with what `edit` makes of it, and mend the checksum."""
    path, checksums = checkpoint / "trainer_state.json", checkpoint / "checksums.sha256"
    before = path.read_bytes()
    path.write_text(json.dumps(edit(json.loads(before))))
    old, new = (hashlib.sha256(content).hexdigest() for content in (before, path.read_bytes()))
    checksums.write_text(checksums.read_text().replace(old, new))


def as_the_first_release_saved(checkpoint):
    """Leave in a checkpoint's trainer state only the fields that the stored example of format 1 has."""
    example = json.loads(next(Path(__file__).parents[1].glob("stored/format-1/run/checkpoints/*/trainer*")).read_text())

    def with_the_examples_fields(state):
        progress = {key: state["progress"][key] for key in example["progress"]}
        return {key: state[key] for key in example} | {"format_version": 1, "progress": progress}

    edit_state(checkpoint, with_the_examples_fields)


def flip_a_byte(path, at=-5):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def assert_each_step_once(run, steps):
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    expected = list(range(1, steps + 1))
    assert [row["step"] for row in rows(run)] == expected
    classic = event_accumulator.EventAccumulator(str(run / "tensorboard")).Reload()
    served = plugin_event_accumulator.EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in classic.Scalars("train/learning_rate")] == expected
    assert [event.step for event in served.Tensors("train/learning_rate")] == expected
