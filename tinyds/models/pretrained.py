"""Loads a saved model's weights, and accounts for every one that is missing or left over."""

import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from tinyds.config.bare_weights import has_config, is_weights_file
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError, first_line
from tinyds.models.adapter import Model, ModelAdapter
from tinyds.models.base import joined, trained_weights
from tinyds.models.config import ModelConfig, pretrained_config
from tinyds.models.experts import experts_implementation
from tinyds.models.files import check_class, needs_trust, own_class_of
from tinyds.models.parameters import saved_buffers
from tinyds.models.skeleton import adapt_stock, skeleton
from tinyds.models.weights import StoredWeights
from tinyds.runs.locate import base_of, earlier_finals, locate_weights, places_of_base
from tinyds.runs.state import Base

# Masks and tables that older releases of transformers stored, and that a model now computes.
_STORED_BUFFERS = (r"\.(attn|attention)\.(masked_)?bias$", r"\.inv_freq$", r"\.position_ids$", r"\.causal_mask$")
_NAMES_SHOWN = 5


def open_weights(source: str) -> StoredWeights:
    """A model's whole weights. A checkpoint that holds only what trains is joined to its base."""
    base = base_of(source)
    if base is None:
        return StoredWeights.in_files(source)
    _, frozen = find_base(base, places_of_base(source), needed_by=source)
    return joined(source, trained_weights(source), frozen, base)


def find_base(base: Base, places: Sequence[str], needed_by: str) -> tuple[str, StoredWeights]:
    """The first of `places` that has the weights which a run was trained on top of, and those weights."""
    if not base.names:
        return base.source, StoredWeights(base.source, {})
    changed = []
    for place in dict.fromkeys([*places, *(final for each in places for final in earlier_finals(each))]):
        try:
            source = locate_weights(place)
            stored = converted_weights(source) if base.is_converted else open_weights(source)
        except UserError:
            continue
        if stored.sha256(base.names.values()) == base.sha256:
            return source, stored
        changed += [source] if stored.names else []
    problem = (
        f"the weights in {changed[0]} are not those that the run began with" if changed else f"{places[0]} is gone"
    )
    raise UserError(
        f"{needed_by} holds only what was trained, and needs its base, but {problem}. Put the base back as it was in "
        f"{base.source}, or resume the run with its new place in model.pretrained."
    )


def converted_weights(source: str) -> StoredWeights:
    """A stock model's weights as transformers names and shapes them, where its files have them otherwise."""
    return StoredWeights.in_memory(source, _loaded_by_transformers(source, "auto")[0].state_dict())


def weights_for(model: Model, source: str) -> StoredWeights:
    """The weights that a stock skeleton is to be given."""
    stored = open_weights(source)
    if stored.covers(model):
        return stored
    if not has_config(source):
        missing = [name for name, _ in model.named_parameters() if not stored.name_for(model, name)]
        raise UserError(
            f"{source} lacks the weights {listed(missing)} of a {type(model).__name__}. Name the class that it was "
            "saved from with model.module, or its architecture with model.model_type and its sizes."
        )
    return converted_weights(source)


def pretrained_weights(model: Model, source: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Read a saved model's weights under the names and shapes of the skeleton `model`."""
    stored = weights_for(model, source)
    for name, parameter in model.named_parameters():
        tensor = None
        if stored_name := stored.name_for(model, name):
            tensor = _with_rows_for_new_tokens(stored.tensor(stored_name), parameter.shape, model.config.vocab_size)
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


def _with_rows_for_new_tokens(stored: torch.Tensor, shape: torch.Size, vocab_size: int | None) -> torch.Tensor:
    """Grow an embedding, or a head's weight or bias, to the model's vocabulary.

    A new row is the mean of the others, so its token starts unlikely and the model's other predictions hardly change.
    """
    if not (stored.ndim and shape == (vocab_size, *stored.shape[1:]) and len(stored) < shape[0]):
        return stored
    mean = stored.mean(0, dtype=torch.float32).to(stored.dtype)
    return torch.cat([stored, mean.expand(shape[0] - len(stored), *shape[1:])])


@torch.no_grad()
def load_into(model: Model, source: str, may_lack: bool, grows_to: int | None = None) -> tuple[list[str], list[str]]:
    """Load saved weights into a user's own model. Returns the names of those that are missing, and left over.

    `grows_to` is the model's vocabulary, if the saved one may be smaller.
    """
    stored, state = open_weights(source), model.state_dict(keep_vars=True)
    loaded = set()
    for name, tensor in state.items():
        if stored_name := stored.name_for(model, name):
            value = _with_rows_for_new_tokens(stored.tensor(stored_name), tensor.shape, grows_to)
            if value.shape != tensor.shape:
                raise UserError(f"{name} has the shape {list(tensor.shape)}, but {list(value.shape)} in {source}.")
            tensor.copy_(value)
            loaded.add(tensor)
    missing = [name for name, tensor in state.items() if tensor not in loaded]
    if missing and not (may_lack and loaded):
        raise UserError(f"{source} lacks the weights {listed(missing)}.")
    return missing, _without_stored_buffers(stored.unused_by(model))


def unused_weights(model: Model, source: str) -> list[str]:
    """The names of the weights of `source` that the skeleton `model` would leave out."""
    stored = open_weights(source)
    if stored.covers(model):
        return _without_stored_buffers(stored.unused_by(model))
    loaded, unused = _loaded_by_transformers(source, "auto")
    kept = model.state_dict().keys()
    return _without_stored_buffers([*unused, *(name for name, _ in loaded.named_parameters() if name not in kept)])


def load_pretrained(source: str, guard: Guard, dtype: torch.dtype = torch.float32) -> Model:
    """Load a saved model whole."""
    stored = open_weights(source)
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
        config, loader = pretrained_config(source), AutoModelForCausalLM
        weights: dict[str, Any] = {"pretrained_model_name_or_path": source, "trust_remote_code": False}
        if base_of(source) or is_weights_file(source):  # which transformers cannot read
            loader, state = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], dict(open_weights(source).items())
            weights = {"pretrained_model_name_or_path": None, "config": config, "state_dict": state}
        model, report = loader.from_pretrained(
            **weights,
            dtype=dtype,
            use_kernels=False,  # on a GPU, transformers would download kernels from the Hub, and run them
            attn_implementation=None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported by name
            **experts_implementation(config),
        )
    except pickle.UnpicklingError as error:
        raise UserError(
            f"cannot load the weights of {source}: its file holds pickled objects, which could run code. Save its "
            "state dict alone, as safetensors."
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, SafetensorError) as error:
        raise UserError(f"cannot load the weights of {source}: {first_line(error)}.") from error
    if base_of(source):
        model.generation_config = GenerationConfig.from_pretrained(source)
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
    if stored.names:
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
