"""The facts about packed data, a checkpoint or a run."""

import itertools
import math
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tinyds.core import console
from tinyds.core.errors import UserError, first_line
from tinyds.core.files import inside
from tinyds.data.manifest import MANIFEST, read_job_record
from tinyds.data.packed import PackedFolder
from tinyds.data.stored import fetch_metadata
from tinyds.runs.checkpoint import CHECKSUMS, OPTIMIZER_PREFIX, STATE, Checkpoint, Damaged, FinalModel
from tinyds.runs.directory import best_step
from tinyds.runs.locate import final_model_at, run_of
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.stored import fetch_saved
from tinyds.storage.bucket import Bucket
from tinyds.storage.urls import location_of, storage_url
from tinyds.sweeps.folder import LOG, SweepFolder
from tinyds.tokenization.byte_level import without_cut_characters
from tinyds.tokenization.chat.marks import decoded_conversations


def local_copy(name: str) -> Path:
    """The path that an argument names. For a URL, that is its copy in the cache, with the small files fetched."""
    url = storage_url(name)
    if url is None:
        return Path(name).expanduser()
    if Bucket(url).head(MANIFEST):
        return fetch_metadata(url).path
    return fetch_saved(url, "packed data, a checkpoint or a run folder")


def expanded(paths: list[Path]) -> list[Path]:
    """Put each sweep's trials in its place. Its other files, which `SWEEP/*` brings along, are left out."""
    found = []
    for path in paths:
        sweep = SweepFolder(path)
        if sweep.is_sweep:
            trials = [path / trial.name for trial in sweep.record().trials]
            found += [trial for trial in trials if RunFolder(trial).is_run]
        elif not _is_a_sweeps_by_product(path):
            found.append(path)
    if not found:
        raise UserError(f"{paths[0]} is part of a sweep, and holds no run. Give a sweep in which a trial has started.")
    return found


def _is_a_sweeps_by_product(path: Path) -> bool:
    """Whether this is one of a sweep's files, or the folder of a trial that ended before it became a run."""
    is_empty_trial = (path / LOG).is_file() and not RunFolder(path).is_run
    return SweepFolder(path.parent).is_sweep and (path.is_file() or is_empty_trial)


def describe(path: Path, blocks: int) -> dict[str, Any]:
    if (path / MANIFEST).exists():
        return _packed(PackedFolder(location_of(path)), blocks)
    if (path / STATE).exists() or any(path.glob(f"{OPTIMIZER_PREFIX}*.safetensors")):
        return _checkpoint(Checkpoint(path))
    if (path / CHECKSUMS).exists() or (path.name == "final" and run_of(str(path))):
        return _final(final_model_at(path))
    if (run := RunFolder(path)).is_run:
        return _run(run)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give packed data, a checkpoint or a run folder.")
    if (path / "config.json").exists():
        raise UserError(f"{path} is a plain model, with no record of its training. `tinyds eval` measures it.")
    raise UserError(f"{path} is not packed data, a checkpoint or a run folder. For a folder of runs, give {path}/*")


def _packed(folder: PackedFolder, blocks: int) -> dict[str, Any]:
    manifest = folder.manifest
    damage = folder.damage(checked_tokens=math.inf)
    for warning in folder.warnings:
        console.warn(warning)
    count_blocks = math.ceil if folder.is_chat else math.floor
    splits = {
        name: split.model_dump()
        | {"blocks": count_blocks(split.tokens / manifest.block_size), "shards": len(split.shards)}
        for name, split in manifest.splits.items()
    }
    decoded = [] if damage or not folder.has("train") else _decoded_blocks(folder, blocks)
    facts = {"kind": "data", "path": str(folder.path), "chat": folder.is_chat, "pairs": folder.has_pairs}
    facts |= manifest.model_dump()
    record = read_job_record(folder.path)
    examples = record.model_dump()["examples"] if record else {}
    return facts | {"splits": splits, "removed_examples": examples, "decoded_blocks": decoded, "damage": damage}


def decoder_of(folder: PackedFolder) -> Tokenizer:
    """The folder's tokenizer, opened without transformers, which takes seconds to import."""
    try:
        tokenizer = Tokenizer.from_file(str(inside(folder.tokenizer_path, "tokenizer.json")))
    except Exception as error:  # tokenizers raises bare Exception
        raise UserError(f"cannot open {folder.tokenizer_path}: {first_line(error)}. Run prep again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _decoded_blocks(folder: PackedFolder, blocks: int) -> list[list[Any]]:
    """Decode the first blocks. Each is a list of conversations, or of texts that are split where a document ends."""
    tokenizer = decoder_of(folder)
    stream, size = folder.stream("train"), folder.manifest.block_size
    starts = range(0, min(len(stream), blocks * size), size)
    if folder.is_chat:
        return [decoded_conversations(stream.read(start, start + size), tokenizer) for start in starts]
    decoded = []
    for start in starts:
        ids = without_cut_characters(stream.read(start, start + size).tolist(), tokenizer)
        ends = [-1, *(at for at, token in enumerate(ids) if token == folder.manifest.eos_id), len(ids)]
        decoded.append([tokenizer.decode(ids[after + 1 : end]) for after, end in itertools.pairwise(ends)])
    return decoded


def _checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    facts = {"kind": "checkpoint", "path": str(checkpoint.path), "damage": checkpoint.damage()}
    try:
        state = checkpoint.state()
    except Damaged:
        return facts
    run = run_of(str(checkpoint.path))
    progress = run.with_results(state.progress) if run else state.progress
    return facts | {
        "step": progress.step,
        "steps": state.settings["training.max_steps"],
        "train_loss": progress.loss,
        "eval_loss": progress.eval_losses.get(progress.step),
        "train_seconds": progress.train_seconds,
        "settings": state.settings,
    }


def _final(final: FinalModel) -> dict[str, Any]:
    damage, edits = final.verify()
    return {"kind": "model", "path": str(final.path), "damage": damage + edits}


def _run(run: RunFolder) -> dict[str, Any]:
    settings, steps, status = run.settings(), run.checkpoints.steps(), run.status()
    progress, last = status.progress, status.latest
    checkpoints = {
        step: _checkpoint(run.checkpoints.at(step)) | {"eval_loss": progress.eval_losses.get(step), "settings": None}
        for step in steps
    }
    best = best_step([step for step in steps if not checkpoints[step]["damage"]], progress)
    final = _final(run.final_model()) if run.finished_at() else None
    return {
        "kind": "run",
        "path": str(run.path),
        "step": status.step,
        "steps": settings.get("training.max_steps"),
        "finished": status.is_finished and status.step >= (settings.get("training.max_steps") or 0),
        "diverged_at": status.divergence.step if status.divergence else None,
        "spikes": [spike.model_dump() for spike in progress.spike_watch.spikes],
        "train_loss": last.get("train/loss"),
        "eval_loss": last.get("eval/loss"),
        "best_eval_loss": progress.eval_losses[best] if best else None,
        "best_step": best,
        "tokens_per_second": last.get("perf/tokens_per_second"),
        "train_seconds": last.get("perf/train_seconds"),
        "checkpoints": list(checkpoints.values()),
        "set_aside": [str(path) for path in run.checkpoints.set_aside()],
        "final": final,
        "damage": final["damage"] if final else [],
        "settings": settings,
    }
