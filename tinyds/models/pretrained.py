"""Reads a saved model's weights, and accounts for every one that is missing or left over."""

import filecmp
import json
import pickle
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from tinyds.core.allow import Guard
from tinyds.core.errors import UserError, first_line
from tinyds.models.adapter import Model, ModelAdapter
from tinyds.models.config import ModelConfig, pretrained_config
from tinyds.models.experts import experts_implementation
from tinyds.models.files import check_class, needs_trust, own_class_of
from tinyds.models.parameters import saved_buffers
from tinyds.models.skeleton import adapt_stock, skeleton

# Masks and tables that older releases of transformers stored, and that a model now computes.
_STORED_BUFFERS = (r"\.(attn|attention)\.(masked_)?bias$", r"\.inv_freq$", r"\.position_ids$", r"\.causal_mask$")
_NAMES_SHOWN = 5


class StoredWeights:
    """The safetensors files of a folder or a Hub repository, read one tensor at a time."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.files = _files_by_name(source)

    def tensor(self, name: str) -> torch.Tensor:
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(name)

    def name_for(self, model: Model, name: str) -> str | None:
        """The stored name of one of the model's tensors. A base model's lack the prefix."""
        candidates = (name, name.removeprefix(f"{getattr(model, 'base_model_prefix', '')}."))
        return next((candidate for candidate in candidates if candidate in self.files), None)

    def covers(self, model: Model) -> bool:
        """Whether the model's parameters can be read as they are. If not, transformers has to convert them."""
        return all(self.name_for(model, name) for name, _ in model.named_parameters())

    def unused_by(self, model: Model) -> list[str]:
        """The stored tensors that a model which they cover has no place for. A tied copy counts if it differs."""
        used = {self.name_for(model, name) for name, _ in model.named_buffers()}
        first_names: dict[torch.Tensor, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if stored_name := self.name_for(model, name):
                first = first_names.setdefault(parameter, stored_name)
                if first == stored_name or torch.equal(self.tensor(first), self.tensor(stored_name)):
                    used.add(stored_name)
        return [name for name in self.files if name not in used]

    def equal(self, other: "StoredWeights") -> bool:
        if not self.files or self.files.keys() != other.files.keys():
            return False
        pairs = {(path, other.files[name]) for name, path in self.files.items()}
        if all(filecmp.cmp(*pair, shallow=False) for pair in pairs):
            return True
        return all(torch.equal(self.tensor(name), other.tensor(name)) for name in self.files)


def pretrained_weights(model: Model, source: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Read a saved model's weights under the names and shapes of the skeleton `model`."""
    stored = StoredWeights(source)
    whole = None if stored.covers(model) else _loaded_by_transformers(source, torch.float32)[0].state_dict()
    for name, parameter in model.named_parameters():
        tensor = stored.tensor(stored.name_for(model, name) or name) if whole is None else whole.get(name)
        if tensor is not None:
            tensor = _with_rows_for_new_tokens(tensor, parameter.shape, model)
        if tensor is None or tensor.shape != parameter.shape:
            found = "nothing" if tensor is None else list(tensor.shape)
            raise UserError(
                f"the model settings give {name} the shape {list(parameter.shape)}, but {source} has {found}. "
                "Remove the settings that change the pretrained model's shape."
            )
        yield name, tensor
    for name in saved_buffers(model):
        if stored_name := stored.name_for(model, name):
            yield name, stored.tensor(stored_name)


def _with_rows_for_new_tokens(stored: torch.Tensor, shape: torch.Size, model: Model) -> torch.Tensor:
    """Grow an embedding, or a head's weight or bias, to the model's vocabulary.

    A new row is the mean of the others, so its token starts unlikely and the model's other predictions hardly change.
    """
    vocab_size = getattr(getattr(model, "config", None), "vocab_size", None)
    if not (stored.ndim and shape == (vocab_size, *stored.shape[1:]) and len(stored) < shape[0]):
        return stored
    mean = stored.mean(0, dtype=torch.float32).to(stored.dtype)
    return torch.cat([stored, mean.expand(shape[0] - len(stored), *shape[1:])])


@torch.no_grad()
def load_into(model: Model, source: str, may_lack: bool) -> tuple[list[str], list[str]]:
    """Load saved weights into a user's own model. Returns the names of those that are missing, and left over."""
    stored, state = StoredWeights(source), model.state_dict(keep_vars=True)
    loaded = set()
    for name, tensor in state.items():
        if stored_name := stored.name_for(model, name):
            value = _with_rows_for_new_tokens(stored.tensor(stored_name), tensor.shape, model)
            if value.shape != tensor.shape:
                raise UserError(f"{name} has the shape {list(tensor.shape)}, but {list(value.shape)} in {source}.")
            tensor.copy_(value)
            loaded.add(tensor)
    missing = [name for name, tensor in state.items() if tensor not in loaded]
    if missing and not (may_lack and loaded):
        raise UserError(f"{source} lacks the weights {listed(missing)}, in safetensors files.")
    return missing, _without_stored_buffers(stored.unused_by(model))


def unused_weights(model: Model, source: str) -> list[str]:
    """The names of the weights of `source` that the skeleton `model` would leave out."""
    stored = StoredWeights(source)
    if stored.covers(model):
        return _without_stored_buffers(stored.unused_by(model))
    loaded, unused = _loaded_by_transformers(source, "auto")
    kept = model.state_dict().keys()
    return _without_stored_buffers([*unused, *(name for name, _ in loaded.named_parameters() if name not in kept)])


def load_pretrained(source: str, guard: Guard, dtype: torch.dtype = torch.float32) -> Model:
    """Load a saved model whole."""
    stored = StoredWeights(source)
    model, unused = _loaded_by_transformers(source, dtype)
    with torch.no_grad():  # some architectures' initialization rescales a weight even after it was loaded
        for name, parameter in model.named_parameters():
            if stored_name := stored.name_for(model, name):
                parameter.copy_(stored.tensor(stored_name))
    if has_distinct_head(model.config, stored):
        model.config.tie_word_embeddings = False  # transformers has kept the two apart, and so must a later reader
    check_class(source, type(model).__name__, guard)
    refuse_unused(adapt_stock(model), source, _without_stored_buffers(unused), guard)
    return model


def _loaded_by_transformers(source: str, dtype: torch.dtype | str) -> tuple[Model, list[str]]:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would download kernels from the Hub, and run them
            attn_implementation=None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported by name
            **experts_implementation(pretrained_config(source)),
        )
    except pickle.UnpicklingError as error:
        raise UserError(
            f"cannot load the weights of {source}: its file holds pickled objects, which could run code. Save its "
            "state dict alone, as safetensors."
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError) as error:
        raise UserError(f"cannot load the weights of {source}: {first_line(error)}.") from error
    if report["missing_keys"]:
        raise UserError(f"{source} lacks the weights {listed(report['missing_keys'])}.")
    if mismatched := [name for name, *_ in report["mismatched_keys"]]:
        raise UserError(f"in {source}, the shapes of {listed(mismatched)} are not those that its config.json gives.")
    return model, list(report["unexpected_keys"])


def has_distinct_head(config: ModelConfig, stored: StoredWeights) -> bool:
    """Whether a config says that the head is tied to the embeddings, and yet the weights hold one that differs."""
    if not getattr(config, "tie_word_embeddings", False):
        return False
    model = skeleton(config, {})
    head = model.get_output_embeddings()
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if head and each is head.weight]
    if stored.files:
        tensors = [stored.tensor(each) for name in names if (each := stored.name_for(model, name))]
    else:
        state = _loaded_by_transformers(stored.source, "auto")[0].state_dict()
        tensors = [state[name] for name in names]
    return any(not torch.equal(tensors[0], other) for other in tensors[1:])


def _without_stored_buffers(names: list[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in _STORED_BUFFERS)]


def about_unused(model: Model, source: str, names: list[str]) -> str:
    return f"{source} has weights that this {type(model).__name__} does not use: {listed(names)}"


def refuse_unused(model: ModelAdapter, source: str, names: list[str], guard: Guard) -> None:
    if not names:
        return
    problem = about_unused(model.module, source, names)
    if (own_class := own_class_of(source)) and model.is_stock:
        raise UserError(f"{problem}. {needs_trust(source, f'its own class, {own_class}')}")
    guard.refuse("unused-weights", problem, "Check that its config.json, or your class, describes the saved model")


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _NAMES_SHOWN
    return ", ".join(ordered[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _files_by_name(source: str) -> dict[str, str]:
    """The safetensors file of each stored name; empty for a model that has none."""

    def fetch(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False)

    try:
        files = ["model.safetensors"]
        if not fetch(files[0]):
            index = fetch("model.safetensors.index.json")
            files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())) if index else []
        stored: dict[str, str] = {}
        for name in files:
            if Path(name).name != name or not (path := fetch(name)):
                raise UserError(f"{source} names the weights file {name!r}, which is not in it.")
            with safe_open(path, "pt") as file:
                stored |= dict.fromkeys(file.keys(), path)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"cannot read the weights of {source}: {first_line(error)}. Fetch them again.") from error
    return stored
