"""Writes a model as a plain `transformers` folder."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig

from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.files import write_files
from tinyds.core.locks import LockHeld, locked
from tinyds.core.options import option
from tinyds.models.files import config_file_of, opens_as_stock, own_class_of
from tinyds.models.folder import config_json, own_config_files
from tinyds.models.own.saved import record_in, source_files_in
from tinyds.models.pretrained import load_pretrained, open_weights
from tinyds.models.weights import write_weights
from tinyds.publish.adapter import PeftAdapter
from tinyds.publish.average import mean_of
from tinyds.publish.model_card import adapter_card, model_card
from tinyds.runs.checkpoint import DIVERGENCE
from tinyds.runs.locate import base_of, divergence_behind, last_checkpoints, locate_model
from tinyds.runs.model_tokenizer import files_of_model


def export(
    model: str | Path,
    out: Path,
    guard: Guard,
    dtype: str = "float32",
    pth: bool = False,
    best: bool = False,
    trust_remote_code: bool = False,
    gguf_type: str | None = None,
    is_for_the_hub: bool = False,
    adapter: bool = False,
    average: int | None = None,
) -> str:
    """Write the model, its tokenizer and a model card to `out`, which appears whole or not at all.

    With a `gguf_type`, the folder also gets a model.gguf.
    Returns where the model was read from. No code that the model brings is run.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not empty. Choose another {option('out')}, or remove it.")
    sources = last_checkpoints(model, average) if average else [locate_model(model, best)]
    source = sources[-1]
    peft_adapter = PeftAdapter(source) if adapter else None
    is_own = record_in(source) or (trust_remote_code and own_class_of(source))
    if divergence := next(filter(None, map(divergence_behind, sources)), None):
        problem = f"{source} is from after its run diverged, at step {divergence.step:,}"
        guard.refuse("diverged", problem, f"Export an earlier checkpoint, such as the one that {option('best')} gives")
    if is_own and not adapter:
        refuse_a_stock_type(config_file_of(source), guard)
    if is_own and is_for_the_hub and not adapter:
        refuse_to_publish(source_files_in(source), guard)
    tokenizer_files = files_of_model(source)
    gguf = None
    if gguf_type:
        from tinyds.publish.gguf.file import GgufExport

        gguf = GgufExport.checked(source, bool(is_own), gguf_type, guard)
    with scratch_folder(out.resolve()) as scratch:
        partial = scratch / "model"
        partial.mkdir()
        if peft_adapter:
            state = {name: _cast(name, tensor, dtype) for name, tensor in peft_adapter.tensors().items()}
            peft_adapter.write(state, partial, is_for_the_hub)
            write_files(partial, {"README.md": adapter_card(source).encode()})
        else:
            whole = _whole_folder(sources, scratch / "model-whole")
            if gguf:
                dataclasses.replace(gguf, source=whole).write(partial / "model.gguf", guard)
            if is_own:
                state = _write_own(sources, whole, dtype, partial)
            else:
                state = _write_stock(sources, whole, dtype, partial, guard)
        write_files(partial, tokenizer_files)
        if divergence:
            write_files(partial, {DIVERGENCE: divergence.model_dump_json().encode()})
        if pth:
            with (partial / "model.pth").open("wb") as file:  # given a path, torch would not say why a write failed
                torch.save(state, file)
        for path in partial.glob("*.safetensors"):
            path.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
        partial.replace(out.resolve())
    return f"the mean of {', '.join(Path(each).name for each in sources)}" if average else source


def _whole_folder(sources: list[str], scratch: Path) -> str:
    """A folder that transformers can read the weights from. A mean, or a checkpoint and its base, is written first."""
    if len(sources) == 1 and not base_of(sources[0]):
        return sources[0]
    scratch.mkdir()
    write_weights(mean_of(sources).items(), scratch)
    shutil.copyfile(Path(sources[-1]) / "config.json", scratch / "config.json")
    return str(scratch)


def refuse_a_stock_type(fields: Mapping[str, Any], guard: Guard) -> None:
    """Refuse the config.json of a user's own model, if transformers would take it for a stock one."""
    if opens_as_stock(fields):
        guard.refuse(
            "stock-class",
            f"from_pretrained would open this export as a stock {fields['model_type']}, without any change that your "
            "code makes to one",
            "Set model.module to a subclass of transformers' class, in a file of its own",
        )


def refuse_to_publish(source_files: Collection[str], guard: Guard) -> None:
    if source_files:
        problem = f"pushing this model publishes its source: {', '.join(sorted(source_files))}"
        problem += ", and its arguments in config.json"
        guard.refuse("publish-source", problem, "Check that those files hold nothing private")


def _write_stock(sources: list[str], whole: str, dtype: str, folder: Path, guard: Guard) -> dict[str, torch.Tensor]:
    """Have transformers write the weights, under the names that its other releases read. Returns the state dict."""
    loaded = load_pretrained(whole, guard, getattr(torch, dtype))
    for name, parameter in loaded.named_parameters():
        if not parameter.isfinite().all():
            raise _too_large(name, dtype)
    # transformers loads generation configs that it refuses to save, so that file is copied with the tokenizer's.
    loaded.generation_config = GenerationConfig()
    loaded.save_pretrained(folder)
    class_name = type(loaded).__name__
    card = model_card(f"{class_name}, {loaded.num_parameters():,} parameters", sources)
    write_files(folder, {"config.json": config_json(loaded.config, class_name, dtype), "README.md": card.encode()})
    return loaded.state_dict()


def _write_own(sources: list[str], whole: str, dtype: str, folder: Path) -> dict[str, torch.Tensor]:
    """Copy the tensors under the module's own keys, with its source. Returns the state dict."""
    source = sources[-1]
    state = {name: _cast(name, tensor, dtype) for name, tensor in open_weights(whole).items()}
    if not state:
        raise UserError(f"{source} has no safetensors files to export.")
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    fields = config_file_of(source) | {"dtype": dtype}
    title = ", ".join(map(str, fields.get("architectures") or ["A model"]))
    card = model_card(title, sources, record_in(source), brings_its_class=own_class_of(source) is not None)
    config = own_config_files(fields)
    if opens_as_stock(fields):  # which the user has allowed
        config = {"config.json": json.dumps(fields, indent=2, sort_keys=True).encode()}
    write_files(folder, source_files_in(source) | config | {"README.md": card.encode()})
    return state


def _cast(name: str, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    cast = tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor
    if not torch.equal(cast.isfinite(), tensor.isfinite()):
        raise _too_large(name, dtype)
    return cast


def _too_large(name: str, dtype: str) -> UserError:
    return UserError(f"{name} does not fit in {dtype}. Export in bfloat16 or float32.")


@contextlib.contextmanager
def scratch_folder(destination: Path) -> Iterator[Path]:
    """A folder to work in, beside `destination`. If a kill leaves it behind, the next attempt clears it."""
    scratch = destination.with_name(f"{destination.name}.tinyds-partial")
    scratch.mkdir(parents=True, exist_ok=True)
    lock = contextlib.ExitStack()
    try:
        lock.enter_context(locked(scratch / "lock"))
    except LockHeld:
        raise UserError(
            f"another export is writing {destination}. Wait for it, or choose another {option('out')}."
        ) from None
    with lock:
        try:
            for leftover in scratch.glob("model*"):
                shutil.rmtree(leftover)
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
