"""A saved model's tensors by name, read one at a time, and written in shards. No code in a file is ever run."""

import filecmp
import functools
import hashlib
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from tinyds.config.bare_weights import is_weights_file
from tinyds.config.reading import read_mapping
from tinyds.core.errors import UserError, first_line, system_error_behind
from tinyds.core.heartbeat import heartbeat

NamedTensors = Iterator[tuple[str, Tensor]]
Reader = Callable[[], Tensor]

_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 10**9
# The keys under which training scripts save a state dict, and the arguments of its class, beside other things.
_STATE_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
_ARGUMENT_KEYS = ("model_args", "model_config", "config", "args", "params", "hyper_parameters")
_CONFIG_CLASS = re.compile(r"(Config|Args|Namespace|[Pp]arameters|Params)$")


class StoredWeights:
    def __init__(self, source: str, readers: Mapping[str, Reader], files: Iterable[str] = ()) -> None:
        """`files` are given if they alone decide the tensors."""
        self.source = source
        self._readers = readers
        self._files = sorted(files)

    @classmethod
    def in_files(cls, source: str) -> "StoredWeights":
        """Those of a file, or of the safetensors files of a folder or a Hub repository, which may have none."""
        try:
            files = [source] if is_weights_file(source) else _safetensors_files(source)
            readers = {name: reader for file in files for name, reader in _readers_in(file).items()}
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(f"cannot read the weights of {source}: {first_line(error)}. Fetch them again.") from error
        # torch.compile puts this into the name of whatever it wraps.
        return cls(source, {name.replace("_orig_mod.", ""): reader for name, reader in readers.items()}, files)

    @classmethod
    def in_memory(cls, source: str, tensors: Mapping[str, Tensor]) -> "StoredWeights":
        return cls(source, {name: functools.partial(tensors.__getitem__, name) for name in tensors})

    @property
    def names(self) -> list[str]:
        return list(self._readers)

    def tensor(self, name: str) -> Tensor:
        return self._readers[name]()

    def items(self) -> NamedTensors:
        for name in self._readers:
            heartbeat.beat()
            yield name, self.tensor(name)

    def name_for(self, model: nn.Module, name: str) -> str | None:
        """The stored name of one of the model's tensors. A base model's lack the prefix, and a wrapper adds one."""
        candidates = (
            name,
            name.removeprefix(f"{getattr(model, 'base_model_prefix', '')}."),
            f"module.{name}",
            f"model.{name}",
        )
        return next((candidate for candidate in candidates if candidate in self._readers), None)

    def covers(self, model: nn.Module) -> bool:
        """Whether the model's parameters can be read as they are. If not, transformers has to convert them."""
        return all(self.name_for(model, name) for name, _ in model.named_parameters())

    def unused_by(self, model: nn.Module) -> list[str]:
        """The stored tensors that a model which they cover has no place for. A tied copy counts if it differs."""
        used = {self.name_for(model, name) for name, _ in model.named_buffers()}
        first_names: dict[Tensor, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if stored_name := self.name_for(model, name):
                first = first_names.setdefault(parameter, stored_name)
                if first == stored_name or torch.equal(self.tensor(first), self.tensor(stored_name)):
                    used.add(stored_name)
        return [name for name in self.names if name not in used]

    def equal(self, other: "StoredWeights") -> bool:
        if not self.names or set(self.names) != set(other.names):
            return False
        if self._files and len(self._files) == len(other._files):
            pairs = zip(self._files, other._files, strict=True)
            if all(filecmp.cmp(*pair, shallow=False) for pair in pairs):
                return True
        return all(torch.equal(self.tensor(name), other.tensor(name)) for name in self.names)

    def sha256(self, names: Iterable[str]) -> str:
        """A digest of some of the tensors. It does not depend on the files that they are in."""
        digest = hashlib.sha256()
        for name in sorted(set(names)):
            heartbeat.beat()
            if name in self._readers:
                tensor = self.tensor(name)
                digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
                digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _safetensors_files(source: str) -> list[str]:
    def fetch(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False)

    if single := fetch("model.safetensors"):
        return [single]
    index, files = fetch(_INDEX), []
    for name in sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())) if index else []:
        if Path(name).name != name or not (path := fetch(name)):
            raise UserError(f"{source} names the weights file {name!r}, which is not in it.")
        files.append(path)
    return files


def _readers_in(file: str) -> dict[str, Reader]:
    if is_weights_file(file) and not file.lower().endswith(".safetensors"):
        state = _state_dict_in(file)
        return {name: state[name].detach for name in state}
    with safe_open(file, "pt") as opened:
        return {name: functools.partial(_read_safetensor, file, name) for name in opened.keys()}  # noqa: SIM118


def _read_safetensor(file: str, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:  # anew, to let go of the last tensor's pages
        return opened.get_tensor(name)


class _SavedConfig:
    """Takes the place of a pickled config's class, and only holds its fields."""


def _unpickled(file: str) -> Any:
    """What `torch.save` wrote, if that is only tensors, plain data and configs, whose own classes are never run."""
    try:
        is_zip = zipfile.is_zipfile(file)
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_zip else []
        with torch.serialization.safe_globals([(_SavedConfig, name) for name in classes if _CONFIG_CLASS.search(name)]):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{file} holds a pickled {found[1]}, and loading that could run code. Save the state dict alone, with "
                "torch.save(model.state_dict(), FILE)."
            ) from error
        raise UserError(f"{file} is damaged, or is not a file that torch.save wrote. Fetch it again.") from error


def _state_dict_in(file: str) -> Mapping[str, Tensor]:
    saved = _unpickled(file)
    entries = saved if isinstance(saved, Mapping) else {}
    for candidate in (saved, *(entries.get(key) for key in _STATE_KEYS)):
        if isinstance(candidate, Mapping) and candidate and all(map(torch.is_tensor, candidate.values())):
            return candidate
    found = f" It has {', '.join(map(str, list(entries)[:8]))}." if entries else ""
    raise UserError(f"{file} holds no state dict, alone or under a key such as model or state_dict.{found}")


def arguments_saved_with(source: str) -> dict[str, Any]:
    """The arguments that a training script saved with a file of weights. Some may not be its model's."""
    if not is_weights_file(source) or source.lower().endswith(".safetensors"):
        return {}
    saved, path = _unpickled(source), Path(source)
    entries = dict(saved) if isinstance(saved, Mapping) else {}
    entries = {key: vars(each) if isinstance(each, _SavedConfig) else each for key, each in entries.items()}
    meta = path.with_name(f"meta{path.stem.removeprefix('model')}.json")  # nanochat's model_000100.pt has one
    if meta.is_file():
        entries = dict(read_mapping(meta)) | entries
    arguments: Mapping[str, Any] = next(
        (entries[key] for key in _ARGUMENT_KEYS if isinstance(entries.get(key), Mapping)), {}
    )
    return {
        name: value
        for name, value in arguments.items()
        if isinstance(value, int | float | str | list | tuple | dict | None)
    }


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> list[str]:
    """Write tensors as transformers does, holding one shard at a time. Returns the files' names."""
    shards: list[list[str]] = []
    total_bytes = 0
    for shard in _in_shards(tensors):
        try:
            save_file(shard, folder / f"shard-{len(shards)}", metadata={"format": "pt"})
        except SafetensorError as error:
            raise system_error_behind(error) or OSError(str(error)) from error
        shards.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    files = []
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        ending = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = (folder / f"shard-{number}").rename(folder / f"model{ending}.safetensors")
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        files.append(path.name)
        weight_map |= dict.fromkeys(names, path.name)
    if len(shards) == 1:
        return files
    (folder / _INDEX).write_text(
        json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
    )
    return [*files, _INDEX]


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    n_bytes = 0
    for name, tensor in tensors:
        if n_bytes >= _SHARD_BYTES:
            yield shard
            shard, n_bytes = {}, 0
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)  # safetensors refuses two that share memory
        n_bytes += tensor.nbytes
    yield shard
