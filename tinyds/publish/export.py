"""Writes a model as a plain `transformers` folder."""

import contextlib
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
from tinyds.models.pretrained import StoredWeights, load_pretrained
from tinyds.publish.model_card import model_card
from tinyds.runs.checkpoint import DIVERGENCE
from tinyds.runs.locate import divergence_behind, locate_model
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
) -> str:
    """Write the model, its tokenizer and a model card to `out`, which appears whole or not at all.

    With a `gguf_type`, the folder also gets a model.gguf.
    Returns the folder or Hub name that the model was read from. No code that the model brings is run.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not empty. Choose another {option('out')}, or remove it.")
    source = locate_model(model, best)
    is_own = record_in(source) or (trust_remote_code and own_class_of(source))
    if divergence := divergence_behind(source):
        problem = f"{source} is from after its run diverged, at step {divergence.step:,}"
        guard.refuse("diverged", problem, f"Export an earlier checkpoint, such as the one that {option('best')} gives")
    if is_own:
        refuse_a_stock_type(config_file_of(source), guard)
    if is_own and is_for_the_hub:
        refuse_to_publish(source_files_in(source), guard)
    tokenizer_files = files_of_model(source)
    gguf = None
    if gguf_type:
        from tinyds.publish.gguf.file import GgufExport

        gguf = GgufExport.checked(source, bool(is_own), gguf_type, guard)
    with scratch_folder(out.resolve()) as scratch:
        partial = scratch / "model"
        partial.mkdir()
        if gguf:
            gguf.write(partial / "model.gguf", guard)
        state = _write_own(source, dtype, partial) if is_own else _write_stock(source, dtype, partial, guard)
        write_files(partial, tokenizer_files)
        if divergence:
            write_files(partial, {DIVERGENCE: divergence.model_dump_json().encode()})
        if pth:
            with (partial / "model.pth").open("wb") as file:  # given a path, torch would not say why a write failed
                torch.save(state, file)
        for path in partial.glob("*.safetensors"):
            path.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
        partial.replace(out.resolve())
    return source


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


def _write_stock(source: str, dtype: str, folder: Path, guard: Guard) -> dict[str, torch.Tensor]:
    """Have transformers write the weights, under the names that its other releases read. Returns the state dict."""
    loaded = load_pretrained(source, guard, getattr(torch, dtype))
    for name, parameter in loaded.named_parameters():
        if not parameter.isfinite().all():
            raise _too_large(name, dtype)
    # transformers loads generation configs that it refuses to save, so that file is copied with the tokenizer's.
    loaded.generation_config = GenerationConfig()
    loaded.save_pretrained(folder)
    class_name = type(loaded).__name__
    card = model_card(f"{class_name}, {loaded.num_parameters():,} parameters", source)
    write_files(folder, {"config.json": config_json(loaded.config, class_name, dtype), "README.md": card.encode()})
    return loaded.state_dict()


def _write_own(source: str, dtype: str, folder: Path) -> dict[str, torch.Tensor]:
    """Copy the tensors under the module's own keys, with its source. Returns the state dict."""
    stored, state = StoredWeights(source), {}
    if not stored.files:
        raise UserError(f"{source} has no safetensors files to export.")
    for name in stored.files:
        tensor = stored.tensor(name)
        state[name] = tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor
        if not torch.equal(state[name].isfinite(), tensor.isfinite()):
            raise _too_large(name, dtype)
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
    fields = config_file_of(source) | {"dtype": dtype}
    title = ", ".join(map(str, fields.get("architectures") or ["A model"]))
    card = model_card(title, source, record_in(source), brings_its_class=own_class_of(source) is not None)
    config = own_config_files(fields)
    if opens_as_stock(fields):  # which the user has allowed
        config = {"config.json": json.dumps(fields, indent=2, sort_keys=True).encode()}
    write_files(folder, source_files_in(source) | config | {"README.md": card.encode()})
    return state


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
